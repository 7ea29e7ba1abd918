"""Times `float8_attention` on a GPU, casts included, beside cuDNN's bf16 and FlashAttention-3. Prints Markdown.

A shape is BATCHxHEADSxKEY_HEADSxTOKENSxSIZE, with a c at its end for causal attention. FlashAttention-3 is the one in
vLLM, if that is installed. Its float8 gets inputs that are already cast.

The first table is from CUDA graph replays. The second is the wall time of eager calls, back to back, until the card has
finished the last. Both take turns through the same copies of the inputs.
"""

import argparse
import itertools
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from timer import copies_of, device_times, host_times
from torch.nn.attention import SDPBackend, sdpa_kernel

import f8sub

SHAPES = ["1x24x24x4608x128", "1x12x12x33024x128", "1x32x8x8192x128c"]
BF16_PEERS = ["cuDNN bf16", "FA3 bf16"]
EAGER_CALLS = 20  # In a row, between two waits for the card.


def flash_attention_3(batch, tokens, is_causal):
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    starts = torch.arange(batch + 1, dtype=torch.int32, device="cuda") * tokens

    def call(inputs):
        flat = (t.transpose(1, 2).flatten(0, 1) for t in inputs)
        out = flash_attn_varlen_func(*flat, tokens, starts, tokens, starts, causal=is_causal, fa_version=3)
        return out.unflatten(0, (batch, tokens)).transpose(1, 2)

    return call


def contenders(batch, heads, key_heads, tokens, size, is_causal):
    def inputs():
        shapes = [(batch, tokens, count, size) for count in (heads, key_heads, key_heads)]
        return [torch.randn(shape, device="cuda", dtype=torch.bfloat16).transpose(1, 2) for shape in shapes]

    def cudnn(inputs):
        return F.scaled_dot_product_attention(*inputs, **options)

    options = {"is_causal": is_causal, "enable_gqa": heads != key_heads}
    dense = copies_of(inputs, 2 * batch * tokens * size * (heads + 2 * key_heads))
    calls = {"f8sub": (lambda inputs: f8sub.float8_attention(*inputs, **options), dense), "cuDNN bf16": (cudnn, dense)}
    if find_spec("vllm"):
        flash, cast = (
            flash_attention_3(batch, tokens, is_causal),
            [[t.to(torch.float8_e4m3fn) for t in q] for q in dense],
        )
        calls |= {"FA3 bf16": (flash, dense), "FA3 float8, no cast": (flash, cast)}
    expected = cudnn(dense[0]).float()
    for name, (call, copies) in calls.items():
        if not (error := (call(copies[0]) - expected).norm() / expected.norm()) < 0.08:
            print(f"{name} is off by {error:.1%}")
    return calls


def eager_times(calls):
    def in_turns(call, copies):
        turns = itertools.cycle(copies)
        return lambda: call(next(turns))

    eager = {name: in_turns(*calls[name]) for name in ("f8sub", *BF16_PEERS) if name in calls}
    return host_times(eager, EAGER_CALLS, until_done=True)


def print_eager(rows):
    print("\nEager calls; µs of wall time a call\n")
    for index, (shape, times) in enumerate(rows):
        peers = [name for name in BF16_PEERS if name in times]
        if index == 0:
            columns = [*times, *(f"over {name}" for name in peers)]
            print(f"| Shape | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
        cells = [f"{time:.0f}" for time in times.values()] + [f"{times[name] / times['f8sub']:.2f}" for name in peers]
        print(f"| {shape} | {' | '.join(cells)} |")


@sdpa_kernel(SDPBackend.CUDNN_ATTENTION)  # Choosing it in each call would add to cuDNN's host time.
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; µs a replayed call, and TFLOP/s\n")
    eager = []
    for index, shape in enumerate(parser.parse_args().shapes):
        batch, heads, key_heads, tokens, size = map(int, shape.removesuffix("c").split("x"))
        calls = contenders(batch, heads, key_heads, tokens, size, is_causal := shape.endswith("c"))
        times = device_times(calls)
        if index == 0:
            print(f"| Shape | {' | '.join(times)} | over cuDNN |\n|---|{'--:|' * (len(times) + 1)}")
        work = (2 if is_causal else 4) * batch * heads * tokens**2 * size / 1e6
        cells = " | ".join(f"{time:.0f} ({work / time:.0f})" for time in times.values())
        print(f"| {shape} | {cells} | {times['cuDNN bf16'] / times['f8sub']:.2f} |", flush=True)
        eager.append((shape, eager_times(calls)))
    print_eager(eager)


if __name__ == "__main__":
    with torch.no_grad():
        main()
