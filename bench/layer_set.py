"""Times the layer set on a GPU, beside bf16, compiled torchao and bare `torch._scaled_mm`. Prints Markdown."""

import argparse
import os
from collections import Counter
from importlib.metadata import version

import peers
import torch
from timer import LAYER_SET, copies_of, device_times, host_times, prepare_together_measure_alone

CONTENDERS = {"f8sub": peers.ours, "bf16": peers.bf16, "torchao": peers.torchao, "_scaled_mm": peers.bare_scaled_mm}


def random_operands(tokens, n, k):
    return (torch.randn(rows, k, dtype=torch.bfloat16, device="cuda") for rows in (tokens, n))


def prepare(job):
    granularity, tokens = job
    names = ["f8sub", "bf16"] if granularity == "weight-only" else CONTENDERS
    layers = []
    for n, k in LAYER_SET:
        x, dense = random_operands(tokens, n, k)
        adapters = {name: adapter for name in names if (adapter := CONTENDERS[name](x, dense, granularity))}
        expected = x @ dense.T
        for name, (call, make_weight, _) in adapters.items():
            error = (call(make_weight()) - expected).float().norm() / expected.float().norm()
            if not error < 0.05:
                raise RuntimeError(f"{name} is off by {error:.1%} for {granularity} at {tokens}×{n}×{k}")
        layers.append((n * k, adapters))

    def measure():
        totals = Counter()
        for elements, adapters in layers:
            cold = {name: (call, copies_of(make, elements * size)) for name, (call, make, size) in adapters.items()}
            totals.update(device_times(cold))
        return totals

    return measure


def print_table(title, tokens, times):
    print(f"\n| {title} | " + " | ".join(map(str, tokens)) + " |\n|---|" + "--:|" * len(tokens))
    names = [name for name in CONTENDERS if any(name in cell for cell in times)]
    for name in names:
        print(
            f"| {name}, µs | " + " | ".join(f"{cell[name]:.0f}" if name in cell else "refused" for cell in times) + " |"
        )
    for name in (name for name in ("torchao", "bf16") if name in names):
        print(f"| speed-up over {name} | " + " | ".join(f"{cell[name] / cell['f8sub']:.2f}" for cell in times) + " |")


@torch.no_grad()
def print_host_times():
    print("\n| eager call, host µs | f8sub | bf16 | torchao |\n|---|--:|--:|--:|")
    x, dense = random_operands(1, 4096, 4096)
    for granularity in peers.GRANULARITIES:
        adapters = peers.ours(x, dense, granularity), peers.bf16(x, dense, granularity)
        adapters += (peers.torchao(x, dense, granularity, compiled=False),)
        times = host_times(peers.ready_calls(adapters), calls=100)
        print(f"| {granularity} | " + " | ".join(f"{time:.0f}" for time in times.values()) + " |")


def main():
    everything = [*peers.GRANULARITIES, "weight-only"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 64, 256, 1024, 4096])
    parser.add_argument("--granularity", nargs="+", choices=everything, default=everything)
    parser.add_argument("--processes", type=int, default=min(os.cpu_count(), 18), help="for compiling")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a GPU; bench/cpu.py runs without one.\n")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The processes already fill the cores.

    print(
        torch.cuda.get_device_name(), *(f"{name} {version(name)}" for name in ("torch", "triton", "torchao")), sep=", "
    )
    jobs = [(granularity, tokens) for granularity in options.granularity for tokens in options.tokens]
    times = dict(zip(jobs, prepare_together_measure_alone(prepare, jobs, options.processes), strict=True))
    for granularity in options.granularity:
        print_table(f"{granularity}, tokens", options.tokens, [times[granularity, tokens] for tokens in options.tokens])
    print_host_times()


if __name__ == "__main__":
    main()
