"""Times `generate` by the wall clock on random weights, beside vLLM's float8 and compiled bf16. Prints Markdown.

The peers get ready side by side, each in its own process. Then every job is timed in turn, alone on the card.
"""

import argparse
import multiprocessing
import sys
import time
import traceback
from collections import defaultdict

from generate_jobs import JOBS, MODELS
from timer import BYTES_PER_SECOND

DEFAULT_JOBS = [
    "vLLM:8B",
    "bf16:8B",
    "quantize_:8B",
    "vLLM:Experts",
    "bf16:Experts",
    "f8sub:8B",
    "f8sub:Experts",
    "f8sub:7B",
]
TOKEN = "A token at batch 1"


def work(contenders, contender, model, pipe):
    try:
        figures = contenders[contender](model)
        next(figures)
        pipe.send("ready")
        pipe.recv()
        for figure in figures:
            pipe.send(figure)
    except Exception:
        traceback.print_exc(limit=-6)
    pipe.send(None)


def measure(contenders, jobs, patience):
    context, running, start = multiprocessing.get_context("spawn"), {}, time.monotonic()
    for job in jobs:
        ours, theirs = context.Pipe()
        running[job] = context.Process(target=work, args=(contenders, *job, theirs)), ours
        running[job][0].start()
    for job, (process, pipe) in list(running.items()):
        if not (pipe.poll(max(0, start + patience - time.monotonic())) and pipe.recv()):
            print(*job, "did not get ready", flush=True)
            process.kill()
            del running[job]
    print(f"Ready after {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
    figures = defaultdict(lambda: defaultdict(dict))
    for (contender, model), (process, pipe) in running.items():
        pipe.send("go")
        while pipe.poll(patience) and (figure := pipe.recv()):
            print(f"{contender}, {model}, {figure[0]}: {figure[1]:.3f}", file=sys.stderr, flush=True)
            figures[model][figure[0]][contender] = figure[1]
        process.kill()
        process.join()
    return figures


def print_table(model, figures):
    peers = [name for name in JOBS if name != "f8sub" and any(name in row for row in figures.values())]
    print(f"\n| {model}, ms | f8sub |", *(f"{peer} | over {peer} |" for peer in peers))
    print("|---|" + "--:|" * (1 + 2 * len(peers)))
    for name, row in figures.items():
        ours = row.get("f8sub", float("nan"))
        cells = (f"{row[peer]:.2f} | {row[peer] / ours:.2f} |" if peer in row else "| |" for peer in peers)
        print(f"| {name} | {ours:.2f} |", *cells)
    if read := figures.get("GB read for a token", {}).get("f8sub"):
        speed = read * 1e3 / figures[TOKEN]["f8sub"]
        print(f"\nAt batch 1 that is {speed:.0f} GB/s, and {speed * 1e9 / BYTES_PER_SECOND:.0%} of the floor's speed.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = [f"{contender}:{model}" for contender in JOBS for model in MODELS]
    parser.add_argument("--jobs", nargs="+", choices=names, default=DEFAULT_JOBS, metavar="CONTENDER:MODEL")
    parser.add_argument("--patience", type=float, default=300, help="seconds after which a job is given up")
    options = parser.parse_args()
    for model, figures in measure(JOBS, [tuple(job.split(":")) for job in options.jobs], options.patience).items():
        print_table(model, figures)


if __name__ == "__main__":
    main()
