"""Times the layer set with float8 outputs from the kernel, beside a product followed by a cast, as Markdown."""

import argparse
import functools
import json
import os
import sys

import peers
import torch
from layer_set import random_operands
from timer import LAYER_SET, copies_of, device_times, prepare_together_measure_alone

from f8sub import linear
from f8sub.core.grid import WHOLE, Axis
from f8sub.ops.casts import cast


def contenders_for(x):
    scale, seed = torch.ones(1, device="cuda"), torch.ones(1, dtype=torch.int64, device="cuda")

    def then_cast(axes, static_scale, weight):
        return cast(linear(x, weight), axes, torch.float8_e4m3fn, static_scale=static_scale)

    contenders = {
        "given scale, fused": lambda weight: linear(x, weight, out_scale=scale),
        "given scale, then a cast": functools.partial(then_cast, (Axis(WHOLE), Axis(WHOLE)), scale),
    }
    for group in 16, 32, 128:
        contenders[f"1×{group}, fused"] = functools.partial(linear, x, out_group_size=group)
        contenders[f"1×{group}, then a cast"] = functools.partial(then_cast, (Axis(1), Axis(group)), None)
    contenders["1×32, fused, stochastic"] = functools.partial(linear, x, out_group_size=32, seed=seed)
    return contenders | {"bf16 output": functools.partial(linear, x)}


def prepare(job):
    granularity, tokens, (n, k) = job
    x, dense = random_operands(tokens, n, k)
    make_weight, contenders = peers.ours(x, dense, granularity)[1], contenders_for(x)
    for call in contenders.values():
        call(make_weight())

    def measure():
        weights = copies_of(make_weight, n * k)
        times = device_times({name: (call, weights) for name, call in contenders.items()}, rounds=5)
        print(json.dumps([*job, [round(time, 1) for time in times.values()]]), file=sys.stderr)
        return times

    return measure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 256, 4096])
    parser.add_argument("--granularity", choices=peers.GRANULARITIES, default="PerRow")
    options = parser.parse_args()
    jobs = [(options.granularity, tokens, shape) for tokens in options.tokens for shape in LAYER_SET]
    results = prepare_together_measure_alone(prepare, jobs, min(os.cpu_count(), 16))
    print(f"| µs, tokens | {' | '.join(map(str, options.tokens))} |\n|---|" + "--:|" * len(options.tokens))
    for name in results[0]:
        totals = (sum(results[i][name] for i, job in enumerate(jobs) if job[1] == tokens) for tokens in options.tokens)
        print(f"| {name} | {' | '.join(f'{total:.1f}' for total in totals)} |")


if __name__ == "__main__":
    main()
