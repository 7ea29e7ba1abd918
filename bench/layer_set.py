"""Times the layer set on a GPU, beside bf16, compiled torchao, bare `_scaled_mm` and installed peers, as Markdown."""

import argparse
import json
import math
import os
import sys
from importlib.metadata import version

import peers
import torch
from timer import (
    BF16_FLOPS,
    BYTES_PER_SECOND,
    FLOAT8_FLOPS,
    LAYER_SET,
    copies_of,
    device_times,
    host_times,
    parse_shape,
    prepare_together_measure_alone,
)

CONTENDERS = {
    "f8sub": peers.ours,
    "f8sub, fast accumulation": peers.ours_fast,
    "f8sub, static": peers.ours_static,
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
# What the tile rules were not fitted to: Qwen2.5-7B's widths; and Llama's K projection with two shards of its MLP.
UNFITTED_SETS = [(4608, 3584), (37888, 3584), (3584, 18944)], [(1024, 4096), (3584, 4096), (4096, 1792)]
UNFITTED_TOKENS = 3, 100, 1500
LARGE_SETS = {"Llama": LAYER_SET, "Qwen": UNFITTED_SETS[0], "Flux": [(3072, 3072), (12288, 3072), (3072, 12288)]}
# For each granularity: the token counts, our contender and its peer.
LARGE_PRODUCTS = {
    "PerTensor": ((1024, 4096), "f8sub", "torchao"),
    "PerRow": ((1024, 4096), "f8sub", "torchao"),
    "blocks": ((256, 1024, 4096), "f8sub, no cast", "DeepGEMM, no cast"),
}


def floor(granularity, tokens, shapes):
    """In µs."""
    flops = BF16_FLOPS if granularity in ("weight-only", "MXFP8") else FLOAT8_FLOPS
    return 1e6 * sum(n * k for n, k in shapes) * max(1 / BYTES_PER_SECOND, 2 * tokens / flops)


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
    """A job's layers have one K, and so share the cast that torchao tunes. Operands are too large to keep."""
    granularity, tokens, shapes, names = job

    def adapters_for(shape, names):
        x, dense = random_operands(tokens, *shape)
        return {name: adapter for name in names if (adapter := checked_adapter(name, x, dense, granularity))}

    working = {}
    for shape in shapes:
        working[shape] = list(adapters_for(shape, [n for n in names if (n, granularity) != ("torchao", "weight-only")]))
        torch.cuda.empty_cache()
    print(f"compiled {granularity} at {tokens} tokens for {shapes}", file=sys.stderr)

    def time_layer(shape):
        adapters, count = adapters_for(shape, working[shape]).items(), math.prod(shape)
        times = device_times({name: (call, copies_of(make, size * count)) for name, (call, make, size) in adapters})
        print(json.dumps([granularity, tokens, shape, times]), file=sys.stderr)  # The tables show only sums.
        return times

    return lambda: [time_layer(shape) for shape in shapes]


def time_layers(cells, options):
    """`cells` has the contenders for each `(shapes, granularity, tokens)`. Returns `{shape: times}` for each cell."""
    parts = [
        ((shapes, granularity, tokens), (granularity, tokens, [shape for shape in shapes if shape[1] == k], names))
        for (shapes, granularity, tokens), names in cells.items()
        for k in dict.fromkeys(k for _, k in shapes)
    ]
    results = prepare_together_measure_alone(prepare, [job for _, job in parts], options.processes, options.deadline)
    layers = {cell: {} for cell in cells}
    for index, times in results.items():
        cell, (_, _, shapes, _) = parts[index]
        layers[cell].update(zip(shapes, times, strict=True))
    return layers


def print_layer_sets(sets, options):
    """`sets` has the token counts for each tuple of shapes."""
    names = [name for name in CONTENDERS if not any(part in name for part in options.without)]
    cells = [
        (shapes, granularity, tokens)
        for shapes, token_counts in sets.items()
        for granularity in reversed(options.granularity)  # Those with the most peers to compile come first.
        for tokens in token_counts
    ]
    layers = time_layers(dict.fromkeys(cells, names), options)
    for shapes, token_counts in sets.items():
        print("\nµs for", *(f"{n}×{k}" for n, k in shapes), "together, and the floor's share of that time")
        for granularity in options.granularity:
            timed = {tokens: list(layers[shapes, granularity, tokens].values()) for tokens in token_counts}
            print_table(granularity, shapes, {m: times for m, times in timed.items() if len(times) == len(shapes)})


def print_large_products(options):
    """Only one peer is compiled for each product, since compiling takes far longer than timing."""
    rows = [
        (model, (tuple(shapes), granularity, tokens), names)
        for granularity, (token_counts, *names) in LARGE_PRODUCTS.items()
        if granularity in options.granularity
        for model, shapes in LARGE_SETS.items()
        for tokens in token_counts
    ]
    layers = time_layers({cell: names for _, cell, names in rows}, options)
    print("\n| Scales | Widths | Tokens | Peer | f8sub, µs (TFLOP/s) | Peer, µs (TFLOP/s) | Speed-up | By layer |")
    print("|---|---|--:|---|--:|--:|--:|---|")
    for model, (shapes, granularity, tokens), (ours, peer) in rows:
        times = [layers[shapes, granularity, tokens].get(shape, {}) for shape in shapes]
        cells = ["not timed", "", "", ""]
        if all(ours in layer and peer in layer for layer in times):
            operations = 2 * tokens * sum(map(math.prod, shapes))
            totals = [sum(layer[name] for layer in times) for name in (ours, peer)]
            cells = [f"{total:.0f} ({operations / total / 1e6:.0f})" for total in totals]
            cells += [
                f"**{totals[1] / totals[0]:.2f}**",
                " ".join(f"{layer[peer] / layer[ours]:.2f}" for layer in times),
            ]
        print(f"| {granularity} | {model} | {tokens} | {peer} | {' | '.join(cells)} |")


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
    everything = [*peers.GRANULARITIES, "weight-only", "MXFP8"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="*", default=[1, 16, 64, 256, 1024, 4096])
    parser.add_argument("--granularity", nargs="+", choices=everything, default=everything)
    parser.add_argument("--shapes", nargs="+", type=parse_shape, default=LAYER_SET, metavar="NxK")
    parser.add_argument("--unfitted", action="store_true", help="also time shapes that the tile rules never saw")
    parser.add_argument("--large", action="store_true", help="time only large products, each beside its fastest peer")
    parser.add_argument("--without", nargs="+", default=[], metavar="CONTENDER", help="by part of its name")
    parser.add_argument("--eager", action="store_true", help="also time eager calls")
    parser.add_argument("--deadline", type=float, default=math.inf, help="seconds after which no compiling begins")
    parser.add_argument("--processes", type=int, default=min(os.cpu_count(), 16), help="for compiling")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a GPU; bench/cpu.py runs without one.\n")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The processes already fill the cores.

    print(
        torch.cuda.get_device_name(), *(f"{name} {version(name)}" for name in ("torch", "triton", "torchao")), sep=", "
    )
    sets = {tuple(options.shapes): options.tokens} if options.tokens else {}
    sets |= {tuple(shapes): UNFITTED_TOKENS for shapes in UNFITTED_SETS if options.unfitted}
    if options.large:
        print_large_products(options)
    elif sets:
        print_layer_sets(sets, options)
    if options.eager:
        print_host_times()
        print_eager_times()


if __name__ == "__main__":
    main()
