"""Times the layer set on a GPU, beside bf16, compiled torchao, bare `_scaled_mm` and installed peers, as Markdown."""

import argparse
import itertools
import json
import os
import sys
import time
from importlib.metadata import version

import peers
import torch
from timer import LAYER_SET, copies_of, device_times, host_times, parse_shape, prepare_together_measure_alone

CONTENDERS = {
    "f8sub": peers.ours,
    "f8sub, fast accumulation": peers.ours_fast,
    "f8sub, no cast": peers.our_product,
    "bf16": peers.bf16,
    "torchao": peers.torchao,
    "`_scaled_mm`, no cast": peers.bare_scaled_mm,
    "DeepGEMM, no cast": peers.deep_gemm,
    "GemLite": peers.gemlite,
}
SPEED_UPS = [
    ("f8sub", "torchao"),
    ("f8sub, fast accumulation", "torchao"),
    ("f8sub, no cast", "DeepGEMM, no cast"),
    ("f8sub", "GemLite"),
    ("f8sub", "bf16"),
]
# An H100's measured ceilings: bytes, and operations on float8 and on bf16, in a µs.
BYTES, FLOAT8_OPERATIONS, BF16_OPERATIONS = 3.1e6, 1474e6, 772e6


def floor(granularity, tokens, shapes):
    operations = BF16_OPERATIONS if granularity == "weight-only" else FLOAT8_OPERATIONS
    return sum(n * k for n, k in shapes) * max(1 / BYTES, 2 * tokens / operations)


def random_operands(tokens, n, k):
    return (torch.randn(rows, k, dtype=torch.bfloat16, device="cuda") for rows in (tokens, n))


def checked_adapter(name, x, dense, granularity):
    """None, and a line that says why, for a contender that fails or is wrong."""
    try:
        if adapter := CONTENDERS[name](x, dense, granularity):
            call, make_weight, _ = adapter
            expected = x[-64:] @ dense.T
            error = (call(make_weight())[-64:] - expected).float().norm() / expected.float().norm()
            if not error < 0.05:
                raise RuntimeError(f"it is off by {error:.1%}")
        return adapter
    except Exception as error:
        print(f"- {name}, {granularity}, {len(x)}×{len(dense)}×{x.shape[1]}: {str(error)[:200]!r}", flush=True)
        return None


def prepare(job):
    granularity, tokens, shapes, names = job
    names = [name for name in names if (name, granularity) != ("torchao", "weight-only")]
    layers = []
    for n, k in shapes:
        x, dense = random_operands(tokens, n, k)
        adapters = {name: adapter for name in names if (adapter := checked_adapter(name, x, dense, granularity))}
        torch.cuda.empty_cache()
        layers.append((n * k, adapters))

    print(f"{granularity} at {tokens} tokens is compiled, {time.process_time():.0f} s of CPU in", file=sys.stderr)

    def measure():
        times = [
            device_times({name: (call, copies_of(make, size * count)) for name, (call, make, size) in adapters.items()})
            for count, adapters in layers
        ]
        print(json.dumps([granularity, tokens, shapes, times]), file=sys.stderr)  # Each layer's, and safe from a time-out.
        return times

    return measure


def print_table(granularity, shapes, layer_times):
    """`layer_times` has, for each token count, each layer's times."""
    totals = {
        tokens: {name: sum(layer[name] for layer in layers) for name in set.intersection(*map(set, layers))}
        for tokens, layers in layer_times.items()
    }

    def print_row(title, needed, cell):
        cells = [
            cell(tokens, times) if all(name in times for name in needed) else "" for tokens, times in totals.items()
        ]
        if any(cells):
            print(f"| {title} | {' | '.join(cells)} |")

    print(f"\n| {granularity}, tokens | {' | '.join(map(str, totals))} |\n|---|" + "--:|" * len(totals))
    for name in CONTENDERS:
        print_row(
            name,
            [name],
            lambda tokens, times, name=name: (
                f"{times[name]:.0f} ({floor(granularity, tokens, shapes) / times[name]:.0%})"
            ),
        )
    for ours, peer in SPEED_UPS:
        title = f"**{ours} over {peer.partition(',')[0]}**"
        print_row(title, [ours, peer], lambda _, times, ours=ours, peer=peer: f"{times[peer] / times[ours]:.2f}")


@torch.no_grad()
def print_host_times():
    print("\n| eager call, host µs | f8sub | bf16 | torchao |\n|---|--:|--:|--:|")
    x, dense = random_operands(1, 4096, 4096)
    for granularity in peers.GRANULARITIES:
        adapters = peers.ours(x, dense, granularity), peers.bf16(x, dense, granularity)
        adapters += (peers.torchao(x, dense, granularity, compiled=False),)
        times = host_times(peers.ready_calls(adapters), calls=100)
        print(f"| {granularity} | " + " | ".join(f"{micros:.0f}" for micros in times.values()) + " |")


@torch.no_grad()
def print_eager_times():
    print("\n| eager layer set, one token, wall µs | f8sub | bf16 | ratio |\n|---|--:|--:|--:|")
    layers = [tuple(random_operands(1, n, k)) for n, k in LAYER_SET]
    for granularity in [*peers.GRANULARITIES, "weight-only"]:
        contenders = {}
        for adapter in peers.ours, peers.bf16:
            calls = peers.ready_calls(adapter(x, dense, granularity) for x, dense in layers).values()
            contenders[adapter] = lambda calls=calls: [call() for call in calls]
        ours, bf16 = host_times(contenders, calls=100, until_done=True).values()
        print(f"| {granularity} | {ours:.0f} | {bf16:.0f} | {ours / bf16:.2f} |")


def main():
    everything = [*peers.GRANULARITIES, "weight-only"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="*", default=[1, 16, 64, 256, 1024, 4096])
    parser.add_argument("--granularity", nargs="+", choices=everything, default=everything)
    parser.add_argument("--shapes", nargs="+", type=parse_shape, action="append", metavar="NxK", help="a set; repeatable")
    parser.add_argument("--without", nargs="+", default=[], metavar="CONTENDER", help="by part of its name")
    parser.add_argument("--eager", action="store_true", help="also time eager calls")
    parser.add_argument("--untuned-torchao", action="store_true", help="skip the slow tuning that its config turns on")
    parser.add_argument("--processes", type=int, default=min(os.cpu_count(), 16), help="for compiling")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a GPU; bench/cpu.py runs without one.\n")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The processes already fill the cores.
    if options.untuned_torchao:
        os.environ["UNTUNED_TORCHAO"] = "1"

    print(
        torch.cuda.get_device_name(), *(f"{name} {version(name)}" for name in ("torch", "triton", "torchao")), sep=", "
    )
    names = [name for name in CONTENDERS if not any(part in name for part in options.without)]
    sets = list(map(tuple, options.shapes or [LAYER_SET]))
    if cells := list(itertools.product(options.granularity, options.tokens, sets)):
        jobs = [(*cell, names) for cell in cells]
        times = dict(zip(cells, prepare_together_measure_alone(prepare, jobs, options.processes), strict=True))
        for shapes in sets:
            print("\nµs for", *(f"{n}×{k}" for n, k in shapes), "together, and the floor's share of that time")
            for granularity in options.granularity:
                print_table(granularity, shapes, {m: times[granularity, m, shapes] for m in options.tokens})
    if options.eager:
        print_host_times()
        print_eager_times()


if __name__ == "__main__":
    main()
