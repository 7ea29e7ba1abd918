"""The one timer behind every figure."""

import math
import multiprocessing
import statistics
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

# The four linears of one Llama-3.1-8B block, as N×K.
LAYER_SET = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
COLD_BYTES = 300e6  # Six times an H100's L2 cache.
# An H100's measured ceilings, from which the floors are computed.
BYTES_PER_SECOND, FLOAT8_FLOPS, BF16_FLOPS = 3.1e12, 1474e12, 772e12


def parse_shape(text):
    n, k = text.split("x")
    return int(n), int(k)


def copies_of(make_weight, weight_bytes):
    """So many weights that none is still in the cache when its turn comes again."""
    return [make_weight() for _ in range(max(2, int(COLD_BYTES // weight_bytes) + 1))]


def device_times(contenders, rounds=7):
    """Median µs a call for each `name: (call, weights)`, from CUDA graph replays.

    Contenders take turns, because a card that throttles would otherwise favour whoever runs first.
    """
    graphs = {name: _captured(call, weights) for name, (call, weights) in contenders.items()}
    samples = {name: [] for name in graphs}
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(rounds):
        for name, graph in graphs.items():
            graph.replay()  # Keeps the card busy while the timed replays are being launched.
            start.record()
            graph.replay()
            graph.replay()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) * 1e3 / 2 / len(contenders[name][1]))
    return {name: statistics.median(times) for name, times in samples.items()}


def _captured(call, weights):
    call(weights[0])
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for weight in weights:
            call(weight)
        graph.capture_end()
    return graph


def host_times(contenders, calls, rounds=9, until_done=False):
    """Median µs that the CPU spends in each `name: call`. Work queued on a GPU is waited for only `until_done`."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            call()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            if until_done:
                torch.cuda.synchronize()
            samples[name].append((time.perf_counter() - start) * 1e6 / calls)
    return {name: statistics.median(times) for name, times in samples.items()}


def kernel_table(call, calls=1, is_on_cpu=False):
    """Markdown of a call's wall time under the profiler, and of its longest kernels, or on a CPU its longest ops."""
    with profile(activities=[ProfilerActivity.CPU if is_on_cpu else ProfilerActivity.CUDA]) as profiler:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if not is_on_cpu:
            torch.cuda.synchronize()
        wall = (time.perf_counter() - start) * 1e6
    events, micros, launches = profiler.events(), Counter(), Counter()
    for name, spent in ((e.name, e.self_cpu_time_total) for e in events) if is_on_cpu else _kernels_and_gaps(events):
        micros[name] += spent
        launches[name] += 1
    rows = (f"| {name[:72]} | {launches[name] / calls:g} | {us / calls:.0f} |" for name, us in micros.most_common(18))
    whole = f"| Whole call | | {wall / calls:.0f} |"
    return "\n".join(["", "| Kernel | Count | µs |", "|---|--:|--:|", whole, *rows, ""])


def _kernels_and_gaps(events):
    """A kernel that is launched early waits for the one before, so each is charged from that one's end."""
    kernels = sorted((e.time_range.end, e.time_range.start, e.name) for e in events if e.device_type == DeviceType.CUDA)
    last_end = min((start for _, start, _ in kernels), default=0)
    for end, start, name in kernels:
        if start > last_end:
            yield "Idle", start - last_end
        yield name, end - max(start, last_end)
        last_end = end


def prepare_together_measure_alone(prepare, jobs, processes, deadline=math.inf):
    """`{job's index: prepare(job)()}`, with the compiling in parallel and each measurement alone on the card.

    No job is begun after `deadline` seconds.
    """
    context = multiprocessing.get_context("spawn")
    processes, end = min(processes, len(jobs)), time.monotonic() + deadline
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        waiting, all_prepared, card = manager.Queue(), manager.Barrier(processes), manager.RLock()
        for job in [*enumerate(jobs), *[None] * processes]:
            waiting.put(job)
        shares = [pool.submit(_work, prepare, waiting, end, all_prepared, card) for _ in range(processes)]
        return {index: result for share in shares for index, result in share.result().items()}


def _tune_alone(card):
    """Peers tune as they compile, and must have the card to themselves for it.

    Triton would time each of torchao's thousand block kernels for 125 ms, far longer than their medians need.
    """
    import triton.testing
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def alone(bench):
        def locked(*args, **kwargs):
            with card:
                return bench(*args, **kwargs)

        return locked

    do_bench = alone(triton.testing.do_bench)

    def briefly(call, **options):
        call()  # Compiles it, which needs no card.
        return do_bench(call, **options | {"warmup": 1, "rep": 8})

    triton.testing.do_bench, CachingAutotuner.bench = briefly, alone(CachingAutotuner.bench)


@torch.no_grad()
def _work(prepare, waiting, end, all_prepared, card):
    try:
        _tune_alone(card)
        measurements = {index: prepare(job) for index, job in iter(waiting.get, None) if time.monotonic() < end}
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    finally:
        all_prepared.wait()
    with card:
        results = {index: measure() for index, measure in measurements.items()}
        torch.cuda.empty_cache()
    return results
