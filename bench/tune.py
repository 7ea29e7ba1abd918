"""Times candidate tiles of the Triton product, to fit the rule in f8sub/kernels/tiles.py.

A sweep is `GRANULARITY:TOKENS:field=a,b:...`, over fields of MatmulTile; the others keep the rule's choice. Example:

    python bench/tune.py PerRow:16:features=32,64:unroll=1,2:stages=4,6
"""

import argparse
import functools
import itertools
import os
from unittest import mock

import peers
import torch
from timer import LAYER_SET, copies_of, device_times, prepare_together_measure_alone
from triton.runtime.errors import OutOfResources

from f8sub import Float8MMConfig
from f8sub.backends import choose
from f8sub.kernels import tiles


@functools.lru_cache(maxsize=len(LAYER_SET))
def cold_weights(granularity, n, k):
    dense = torch.randn(n, k, dtype=torch.bfloat16, device="cuda")
    return copies_of(peers.ours(None, dense, granularity, Float8MMConfig(backend="triton"))[1], n * k)


def prepare(job):
    granularity, tokens, changes = job
    rule = tiles.for_matmul

    def time_layer(n, k, is_trial):
        x = torch.randn(tokens, k, dtype=torch.bfloat16, device="cuda")
        weights = cold_weights(granularity, n, k)[: 1 if is_trial else None]
        choose._plans.clear()
        with mock.patch.object(tiles, "for_matmul", lambda *problem: rule(*problem)._replace(**changes)):
            return device_times({0: (lambda weight: torch.nn.functional.linear(x, weight), weights)}, rounds=3)[0]

    try:
        for n, k in LAYER_SET:
            time_layer(n, k, is_trial=True)
    except OutOfResources:
        return lambda: None
    return lambda: [time_layer(n, k, is_trial=False) for n, k in LAYER_SET]


def jobs_of(sweep):
    granularity, tokens, *fields = sweep.split(":")
    values = {name: map(int, listed.split(",")) for name, listed in (field.split("=") for field in fields)}
    return [
        (granularity, int(count), dict(zip(values, choice, strict=True)))
        for choice in itertools.product(*values.values())
        for count in tokens.split(",")
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweeps", nargs="+")
    jobs = [job for sweep in parser.parse_args().sweeps for job in jobs_of(sweep)]
    results = prepare_together_measure_alone(prepare, jobs, min(os.cpu_count(), 16))
    print("granularity tokens | µs for", *(f"{n}×{k}" for n, k in LAYER_SET), "| sum | tile")
    timed = [(*job[:2], sum(times), times, job[2]) for job, times in zip(jobs, results, strict=True) if times]
    for granularity, tokens, total, times, changes in sorted(timed, key=lambda row: row[:3]):
        tile = " ".join(f"{name}={value}" for name, value in changes.items())
        print(granularity, tokens, "|", *(f"{time:.1f}" for time in times), f"| {total:.1f} |", tile)


if __name__ == "__main__":
    main()
