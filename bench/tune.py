"""Times candidate tiles, cast included, to fit the rules in f8sub/kernels/tiles.py.

A sweep is `RULE:GRANULARITY:TOKENS:field=a,b:...`. RULE is small_m, pipeline or portable; the fields are those of its
tile, and the others keep the rule's choice. Example:

    python bench/tune.py small_m:PerRow:1,16:fold=1,2:stages=3,5 pipeline:blocks:1024:piece=64:pieces=2,3
"""

import argparse
import functools
import itertools
import os
import sys
from unittest import mock

import peers
import torch
import torch.nn.functional as F
from timer import LAYER_SET, copies_of, device_times, parse_shape, prepare_together_measure_alone
from triton.runtime.errors import OutOfResources

from f8sub import Float8MMConfig
from f8sub.kernels import tiles
from f8sub.ops import plans


@functools.lru_cache(maxsize=8)
def cold_weights(granularity, backend, n, k):
    dense = torch.randn(n, k, dtype=torch.bfloat16, device="cuda")
    return copies_of(peers.ours(None, dense, granularity, Float8MMConfig(backend=backend))[1], n * k)


def prepare(job):
    rule_name, granularity, token_counts, changes, shapes = job
    rule = getattr(tiles, f"for_{rule_name}")

    def with_tile(action, tokens, n, k):
        x = torch.randn(tokens, k, dtype=torch.bfloat16, device="cuda")
        weights = cold_weights(granularity, "triton" if rule_name == "portable" else "gluon", n, k)
        plans.forget()
        with (
            mock.patch.object(tiles, f"for_{rule_name}", lambda *problem: rule(*problem)._replace(**changes)),
            mock.patch.object(tiles, "streams", lambda *problem: rule_name == "small_m"),
        ):
            return action(x, weights)

    def error(x, weights):
        expected = x[-64:] @ weights[0][-512:].dequantize().T
        return ((F.linear(x, weights[0])[-64:, -512:] - expected).norm() / expected.norm()).item()

    def time(x, weights):
        return device_times({0: (lambda weight: F.linear(x, weight), weights)}, rounds=3)[0]

    try:
        errors = [with_tile(error, tokens, *shape) for tokens in token_counts for shape in shapes]
        failure = None if all(error < 0.03 for error in errors) else f"wrong results: {errors}"
    except (OutOfResources, RuntimeError) as refusal:
        failure = " ".join(str(refusal).split())[-160:]
    if failure:
        print(granularity, changes, failure, file=sys.stderr)
        return dict
    return lambda: {tokens: [with_tile(time, tokens, *shape) for shape in shapes] for tokens in token_counts}


def jobs_of(sweep, shapes):
    rule, granularity, tokens, *fields = sweep.split(":")
    values = {name: map(int, listed.split(",")) for name, listed in (field.split("=") for field in fields)}
    return [
        (rule, granularity, list(map(int, tokens.split(","))), dict(zip(values, choice, strict=True)), shapes)
        for choice in itertools.product(*values.values())
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweeps", nargs="+")
    parser.add_argument("--shapes", nargs="+", type=parse_shape, default=LAYER_SET, metavar="NxK")
    options = parser.parse_args()
    jobs = [job for sweep in options.sweeps for job in jobs_of(sweep, options.shapes)]
    results = prepare_together_measure_alone(prepare, jobs, min(os.cpu_count(), 16))
    rows = [
        (granularity, tokens, sum(times), times, " ".join([rule, *(f"{name}={to}" for name, to in changes.items())]))
        for index, (rule, granularity, _, changes, _) in enumerate(jobs)
        for tokens, times in results[index].items()
    ]
    print("granularity tokens | µs for", *(f"{n}×{k}" for n, k in options.shapes), "| sum | tile")
    for granularity, tokens, total, times, tile in sorted(rows):
        print(granularity, tokens, "|", *(f"{time:.1f}" for time in times), f"| {total:.1f} |", tile)


if __name__ == "__main__":
    main()
