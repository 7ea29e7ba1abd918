"""Times one decoding step's attention on a GPU, beside torch's bf16 kernels, as Markdown."""

import argparse

import torch
import torch.nn.functional as F
from timer import copies_of, device_times, parse_shape
from torch.nn.attention import SDPBackend, sdpa_kernel

from f8sub import Float8Tensor

SHAPES = [(16, 8192), (1, 32768), (1, 131072), (1, 2048), (16, 512), (1, 512)]


def caches(batch, keys, key_heads, head_size, is_float8):
    """Keys and values, for so many layers that none stays in the L2 cache."""

    def states():
        dense = torch.randn(batch, key_heads, keys, head_size, device="cuda", dtype=torch.bfloat16)
        return Float8Tensor.from_hp(dense) if is_float8 else dense

    return copies_of(lambda: (states(), states()), batch * key_heads * keys * head_size * (2 if is_float8 else 4))


def contenders(batch, keys, heads=32, key_heads=8, head_size=128):
    query = torch.randn(batch, heads, 1, head_size, device="cuda", dtype=torch.bfloat16)
    float8, dense = (caches(batch, keys, key_heads, head_size, is_float8) for is_float8 in (True, False))

    def ours(mask):
        return lambda cache: F.scaled_dot_product_attention(query, *cache, mask, enable_gqa=True)

    def theirs(backend):
        return sdpa_kernel(backend)(lambda cache: F.scaled_dot_product_attention(query, *cache, enable_gqa=True))

    return {
        "bf16 cuDNN": (theirs(SDPBackend.CUDNN_ATTENTION), dense),
        "bf16 flash": (theirs(SDPBackend.FLASH_ATTENTION), dense),
        "f8sub": (ours(None), float8),
        "f8sub, masked": (ours(torch.ones(batch, 1, 1, keys, device="cuda", dtype=torch.bool)), float8),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", type=parse_shape, default=SHAPES, metavar="BATCHxKEYS")
    parser.add_argument("--heads", type=int, default=32)
    parser.add_argument("--key-heads", type=int, default=8)
    parser.add_argument("--head-size", type=int, default=128)
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; µs a call\n")
    for index, (batch, keys) in enumerate(options.shapes):
        times = device_times(contenders(batch, keys, options.heads, options.key_heads, options.head_size))
        if index == 0:
            print(f"| batch × keys | {' | '.join(times)} | speed-up | TB/s |\n{'|---' * (len(times) + 3)}|")
        speed_up = min(times["bf16 cuDNN"], times["bf16 flash"]) / times["f8sub"]
        rate = 2 * batch * options.key_heads * keys * (options.head_size + 4) / times["f8sub"] / 1e6
        cells = " | ".join(f"{time:.1f}" for time in times.values())
        print(f"| {batch} × {keys} | {cells} | {speed_up:.2f}× | {rate:.2f} |", flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        main()
