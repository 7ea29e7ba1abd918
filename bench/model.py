"""Times a transformers Llama of Llama-3.1-8B's shape, with random weights and PerRow scales. Prints Markdown.

Each pair of a contender and a workload compiles in a process of its own, all at once and with empty caches. A pair is
timed, alone on the card, as soon as it is ready. When the last contender of a workload has been timed, the others are
timed again straight after it, and those are the figures in the table.
"""

import argparse
import contextlib
import fcntl
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
import traceback
from importlib.metadata import version
from pathlib import Path

import numpy

CONTENDERS = ["bf16", "torchao", "f8sub", "fused"]
WORKLOADS = {
    "decode": CONTENDERS,
    "decode32": ["bf16", "torchao", "fused"],
    "prefill": ["bf16", "torchao", "fused"],
}
FIGURES = {
    "decode": "decode, batch 1",
    "decode32": "decode, batch 32",
    "prefill": "prefill, 4096 tokens",
    "eager": "eager decode, batch 1",
}
WORST_LOGIT_ERROR = 0.3  # Unrelated logits are 1.4 apart.


class Card:
    """A lock that keeps measurements apart from Inductor's tuning in other processes, as each skews the other."""

    def __init__(self, path):
        self.path, self.seconds_waited = path, 0.0

    @contextlib.contextmanager
    def held(self, mode):
        with open(self.path, "a") as file:
            start = time.perf_counter()
            fcntl.flock(file, mode)
            self.seconds_waited += time.perf_counter() - start
            yield

    @contextlib.contextmanager
    def shared_for_tuning(self):
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner

        bench = CachingAutotuner.bench
        CachingAutotuner.bench = self.held(fcntl.LOCK_SH)(bench)
        yield
        CachingAutotuner.bench = bench


def work(contender, name, options, folder, pipe):
    """A job's process. It compiles, and then does what the pipe asks."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / f"{contender}-{name}")
    os.environ["TRITON_CACHE_DIR"] = str(folder / f"{contender}-{name}" / "triton")
    try:
        import torch
        from model_workloads import Steps

        torch.set_grad_enabled(False)
        card = Card(folder / "card")
        workload = Steps(contender, name, options)
        pipe.send(("device", torch.cuda.get_device_name() if options.device == "cuda" else "CPU"))
        with card.shared_for_tuning():
            seconds = workload.compile() - card.seconds_waited
        pipe.send(("compiled", seconds, torch._dynamo.utils.calculate_time_spent()["total_wall_time"]))
        while True:
            request = pipe.recv()
            with workload.real_weights(), card.held(fcntl.LOCK_EX):
                pipe.send(("bytes", workload.weight_bytes()))
                if request == "profile":
                    pipe.send(("kernels", workload.top_kernels()))
                else:
                    for figure in workload.measure():
                        pipe.send(("figure", *figure))
            pipe.send(("done",))
    except Exception:
        pipe.send(("failed", traceback.format_exc()))


class Results:
    """Prints each message of a job as it arrives, and the tables at the end."""

    def __init__(self):
        self.start = time.monotonic()
        self.device = "no device"
        self.seconds, self.floors, self.logits, self.compile_seconds, self.bytes = {}, {}, {}, {}, {}

    def say(self, job, text):
        print(f"- {time.monotonic() - self.start:.0f} s, {' '.join(job)}: {text}", flush=True)

    def take(self, job, message):
        contender, workload = job
        match message:
            case "device", name:
                self.device = name
            case "compiled", seconds, in_compiler:
                self.compile_seconds[contender, workload] = seconds
                self.say(job, f"first call {seconds:.1f} s, {in_compiler:.1f} s of it in torch.compile")
            case "bytes", count:
                self.bytes[contender] = count
            case "figure", figure, seconds, floor, logits:
                self.seconds[contender, figure], self.floors[figure] = seconds, floor
                self.logits[contender, figure] = logits
                self.say((contender, figure), f"{seconds * 1e3:.3f} ms")
            case "kernels", kernels:
                print(f"\n| {contender} {workload}: kernel | calls a step | µs a step |\n|---|--:|--:|")
                print(*(f"| {name[:70]} | {calls:.0f} | {total:.1f} |" for name, calls, total in kernels), sep="\n")
                print(flush=True)
            case "failed", why:
                self.say(job, f"FAILED\n```\n{why[-1500:]}\n```")

    def logit_error(self, contender, figure):
        ours, theirs = self.logits.get((contender, figure)), self.logits.get(("bf16", figure))
        if ours is not None and theirs is not None:
            error = numpy.linalg.norm(ours - theirs) / numpy.linalg.norm(theirs)
            return f"{error:.1%}" + ("" if error < WORST_LOGIT_ERROR else " WRONG")

    def print_tables(self, options):
        def table(title, rows):
            filled = [(label, [cell(name, key) or "" for name in options.contenders]) for label, cell, key in rows]
            if lines := [f"| {label} | {' | '.join(cells)} |" for label, cells in filled if any(cells)]:
                print(f"\n| {title} | {' | '.join(options.contenders)} |\n|---|" + "--:|" * len(options.contenders))
                print(*lines, sep="\n", flush=True)

        def each_figure(cell):
            return [(label, cell, figure) for figure, label in FIGURES.items()]

        def time_and_share(contender, figure):
            seconds = self.seconds.get((contender, figure))
            return seconds and f"{seconds * 1e3:.2f} ({self.floors[figure] / seconds:.0%})"

        def speed_up_over(peer):
            def cell(contender, figure):
                ours, theirs = self.seconds.get((contender, figure)), self.seconds.get((peer, figure))
                return ours and theirs and f"{theirs / ours:.2f}"

            return cell

        def compile_time(contender, workload):
            ours, dense = (self.compile_seconds.get((name, workload)) for name in (contender, "bf16"))
            return ours and f"{ours:.0f}" + (f" ({ours / dense:.2f}×)" if dense else "")

        def size(contender, _):
            ours, dense = self.bytes.get(contender), self.bytes.get("bf16")
            return ours and f"{ours / 1e9:.3g}" + (f" ({ours / dense:.3f}×)" if dense else "")

        versions = [f"{name} {version(name)}" for name in ("torch", "transformers", "torchao")]
        print(f"\n{self.device}", *versions, f"{options.layers}{' tiny' * options.tiny} layers", sep=", ")
        table("ms (share of an H100's float8 floor)", each_figure(time_and_share))
        for peer in "torchao", "bf16":
            table(f"speed-up over {peer}", each_figure(speed_up_over(peer)))
        table("logits, distance from bf16's", each_figure(self.logit_error))
        others = [("quantized layers, GB", size, None)]
        table("", others + [(f"cold compile, {workload}, s", compile_time, workload) for workload in WORKLOADS])


def requests_after(jobs, options):
    """What follows once each job of a workload has been timed. `jobs` is in the order of that timing."""
    again = [(job, "measure") for job in jobs[:-1]]
    # Last, because the profiler leaves a process slower to launch kernels.
    return again + [(job, "profile") for job in jobs if options.profile and job[0] in ("f8sub", "fused")]


def supervise(pipes, results, options):
    """Hands the card to one job at a time, until all is done or the deadline has passed."""
    compiling, arrived, open_workloads = set(pipes), [], {workload for _, workload in pipes}
    first_turns, later_turns, on_card = [], [], None
    while True:
        for workload in open_workloads - {workload for _, workload in compiling}:
            open_workloads.remove(workload)
            later_turns += requests_after([job for job in arrived if job[1] == workload], options)
        while on_card is None and (first_turns or later_turns):
            job, request = (first_turns or later_turns).pop(0)
            with contextlib.suppress(KeyError, OSError):  # The job has failed meanwhile.
                pipes[job].send(request)
                on_card = job
        if on_card is None and not compiling:
            return
        seconds_left = results.start + options.deadline - time.monotonic()
        if seconds_left <= 0:
            for job in [*compiling, *(job for job, _ in first_turns), *filter(None, [on_card])]:
                results.say(job, "missed the deadline")
            return
        ready = multiprocessing.connection.wait(pipes.values(), seconds_left)
        for job in [job for job, pipe in pipes.items() if pipe in ready]:
            try:
                message = pipes[job].recv()
            except (EOFError, OSError):
                message = "failed", "Its process ended."
            results.take(job, message)
            if message[0] == "compiled":
                arrived.append(job)
                first_turns.append((job, "measure"))
            if message[0] in ("compiled", "failed"):
                compiling.discard(job)
            if message[0] in ("done", "failed") and on_card == job:
                on_card = None
            if message[0] == "failed":
                del pipes[job]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, help="32, or 2 with --tiny")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--deadline", type=float, default=600, help="seconds after which to print what there is")
    parser.add_argument("--profile", action="store_true", help="print the top kernels of f8sub's compiled steps")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a narrow model and short runs, to try the script")
    options = parser.parse_args()
    options.layers = options.layers or (2 if options.tiny else 32)
    if options.device == "cpu" and not options.tiny:
        parser.error("--device cpu needs --tiny")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"  # The processes fill the cores.

    jobs = [(c, workload) for workload in options.workloads for c in WORKLOADS[workload] if c in options.contenders]
    context, results, pipes, processes = multiprocessing.get_context("spawn"), Results(), {}, []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            for job in dict.fromkeys(jobs):
                pipes[job], far_end = context.Pipe()
                processes.append(context.Process(target=work, args=(*job, options, Path(folder), far_end)))
                processes[-1].start()
                far_end.close()  # Else a crash would not show as the pipe's end.
            supervise(pipes, results, options)
        finally:
            for process in processes:
                process.kill()
            results.print_tables(options)


if __name__ == "__main__":
    main()
