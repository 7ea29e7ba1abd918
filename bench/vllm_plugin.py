"""Times vLLM with `--quantization f8sub` beside its own float8, on one checkpoint of random weights. Prints Markdown.

The engines of two cases start side by side, each with empty caches. Then each is timed alone on the card.
"""

import argparse
import functools
import os
import sys
import tempfile
import time
from importlib.util import find_spec

import torch
from generate import measure, print_table
from generate_jobs import FEW, PROMPT, best_ms, token_ms, vllm_timer
from timer import kernel_table

CASES = ["8B rows", "Experts rows", "8B blocks", "Experts×2 rows"]
BATCHES, CACHE_GIB = [1, 32, 128], {"8B": 6.5, "Experts": 1.5, "Experts×2": 2.5}
METHODS = {"vLLM": None, "f8sub": "f8sub"}
OPTIONAL_KERNELS = ["flashinfer", "deep_gemm", "vllm.third_party.deep_gemm"]


def served(quantization, profiles, case):
    os.environ |= {
        name: tempfile.mkdtemp() for name in ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    }
    (model, scheme), start = case.split(), time.perf_counter()
    seconds = vllm_timer(model, scheme, max(BATCHES), CACHE_GIB[model], quantization=quantization)
    seconds(1, PROMPT, FEW)
    start_up = time.perf_counter() - start
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    yield
    yield "Start-up and a first call, s", start_up
    for batch in BATCHES:
        yield f"A token at batch {batch}", token_ms(seconds, batch)
    yield "First token after 4096", best_ms(seconds, 1, 4096, 1, rounds=6)
    yield "Peak GiB beside the cache", torch.cuda.max_memory_allocated() / 2**30 - CACHE_GIB[model]
    for batch, prompt, new in [(1, 16, 50), (32, 1, 20), (128, 1, 20), (1, 4096, 1)] if profiles else []:
        title = f"{quantization or 'vLLM'}, {case}, {batch} × ({prompt} + {new}) tokens"
        table = kernel_table(functools.partial(seconds, batch, prompt, new))
        print(title, table, sep="\n", file=sys.stderr, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--patience", type=float, default=400, help="seconds after which an engine is given up")
    parser.add_argument("--together", type=int, default=2, help="cases whose engines share the card's memory")
    parser.add_argument("--profile", action="store_true", help="also print the time in each kernel")
    options = parser.parse_args()
    engines = {name: functools.partial(served, method, options.profile) for name, method in METHODS.items()}
    for first in range(0, len(options.cases), options.together):
        jobs = [(name, case) for case in options.cases[first : first + options.together] for name in engines]
        for case, figures in measure(engines, jobs, options.patience).items():
            print_table(case, figures)
    print("\nAbsent:", ", ".join(name for name in OPTIONAL_KERNELS if not find_spec(name)) or "nothing")


if __name__ == "__main__":
    main()
