"""Times one token on the CPU, beside torchao's weight-only linear and bf16. Prints Markdown."""

import peers
import torch
from timer import LAYER_SET, host_times

SMALL_LAYERS = [(1536, 576), (576, 1536)]  # SmolLM2-135M's MLP.


@torch.no_grad()
def main():
    granularities = [*peers.GRANULARITIES, "weight-only"]
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print(f"| N×K | bf16, ms | torchao, ms | {' | '.join(granularities)} |\n|---|" + "--:|" * (2 + len(granularities)))
    for n, k in SMALL_LAYERS + LAYER_SET:
        x, dense = torch.randn(1, k, dtype=torch.bfloat16), torch.randn(n, k, dtype=torch.bfloat16)
        adapters = [peers.bf16(x, dense, None), peers.torchao(x, dense, "weight-only", compiled=False)]
        adapters += [peers.ours(x, dense, granularity) for granularity in granularities]
        bf16, torchao, *ours = host_times(peers.ready_calls(adapters), calls=2**25 // (n * k) + 1, rounds=5).values()
        cells = " | ".join(f"{time / 1e3:.2f} ({torchao / time:.1f}×)" for time in ours)
        print(f"| {n}×{k} | {bf16 / 1e3:.2f} | {torchao / 1e3:.2f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
