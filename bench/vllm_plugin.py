"""Times vLLM with `--quantization f8sub` beside its own float8, on one checkpoint of random weights. Prints Markdown.

The two engines of a case start side by side, each with empty caches. Then each is timed alone on the card.
"""

import argparse
import functools
import os
import tempfile
import time
from importlib.util import find_spec

import torch
from generate import measure, print_table
from generate_jobs import FEW, PROMPT, best_ms, token_ms, vllm_timer

CASES = ["8B rows", "8B blocks", "Experts rows"]
BATCHES, CACHE_GIB = [1, 32, 128], 7
OPTIONAL_KERNELS = ["flashinfer", "deep_gemm", "vllm.third_party.deep_gemm"]


def served(quantization, case):
    os.environ |= {
        name: tempfile.mkdtemp() for name in ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    }
    start = time.perf_counter()
    seconds = vllm_timer(*case.split(), BATCHES, CACHE_GIB, quantization)
    seconds(1, PROMPT, FEW)
    start_up = time.perf_counter() - start
    torch.cuda.reset_peak_memory_stats()
    yield
    yield "Start-up and a first call, s", start_up
    for batch in BATCHES:
        yield f"A token at batch {batch}", token_ms(seconds, batch)
    yield "First token after 4096", best_ms(seconds, 1, 4096, 1, rounds=6)
    yield "Peak GiB beside the cache", torch.cuda.max_memory_allocated() / 2**30 - CACHE_GIB


CONTENDERS = {"vLLM": functools.partial(served, None), "f8sub": functools.partial(served, "f8sub")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--patience", type=float, default=300, help="seconds after which an engine is given up")
    options = parser.parse_args()
    for case in options.cases:
        print_table(case, measure(CONTENDERS, [(name, case) for name in CONTENDERS], options.patience)[case])
    print("\nAbsent:", ", ".join(name for name in OPTIONAL_KERNELS if not find_spec(name)) or "nothing")


if __name__ == "__main__":
    main()
