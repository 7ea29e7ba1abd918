"""Times the grouped product of a mixture of experts, cast included, beside torch's grouped products, as Markdown."""

import argparse
import os

import peers
import torch
from timer import copies_of, device_times, parse_shape, prepare_together_measure_alone

from f8sub import Float8DynamicConfig, Float8Tensor, MXFP8Config, PerBlock, PerRow


def quantized_experts(dense, granularity):
    if granularity == "weight-only":
        return Float8Tensor.from_hp(dense, PerRow())
    if granularity == "MXFP8":
        return Float8Tensor.from_hp(dense, PerBlock([1, 32]), mx_rule="ceil", activation=MXFP8Config().activation)
    config = Float8DynamicConfig(peers.GRANULARITIES[granularity])
    blocks = PerBlock(list(dense.shape[1:])) if granularity == "PerTensor" else config.granularity[1]
    return Float8Tensor.from_hp(dense, blocks, activation=config.activation)


def contenders_for(rows, experts, shape, granularities):
    """Each row goes to a random expert, so that tiles are ragged and, with few rows, some experts idle."""
    torch.manual_seed(0)
    x, dense = (
        torch.randn(size, dtype=torch.bfloat16, device="cuda") for size in ((rows, shape[1]), (experts, *shape))
    )
    offsets = torch.randint(experts, (rows,)).bincount(minlength=experts).cumsum(0).to("cuda", torch.int32)
    x_codes = Float8Tensor.from_hp(x)

    def grouped(weight):
        return torch._grouped_mm(x, weight.mT, offsets)

    def scaled(weight):
        scales = x_codes.scale.squeeze(-1), weight.scale.squeeze(-1)
        return torch._scaled_grouped_mm(x_codes.qdata, weight.qdata.mT, *scales, offsets, out_dtype=x.dtype)

    contenders = {name: (grouped, quantized_experts(dense, name)) for name in granularities}
    contenders["bf16 `_grouped_mm`"] = grouped, dense
    contenders["`_scaled_grouped_mm`, no cast"] = scaled, quantized_experts(dense, "PerRow")
    expected = grouped(dense).float()
    for name, (call, weight) in contenders.items():
        if not (error := (call(weight) - expected).norm() / expected.norm()) < 0.05:
            raise RuntimeError(f"{name} is off by {error:.1%} at {rows} rows")
    return {name: (call, copies_of(weight.clone, weight.numel())) for name, (call, weight) in contenders.items()}


def prepare(job):
    contenders_for(*job)  # To compile. They are too large to keep.
    return lambda: device_times(contenders_for(*job))


def main():
    everything = [*peers.GRANULARITIES, "MXFP8", "weight-only"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[8, 512, 4096, 32768])
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--shape", type=parse_shape, default=(1536, 2048), metavar="NxK")
    parser.add_argument("--granularity", nargs="+", choices=everything, default=everything)
    options = parser.parse_args()
    jobs = [(rows, options.experts, options.shape, options.granularity) for rows in options.rows]
    results = prepare_together_measure_alone(prepare, jobs, os.cpu_count())
    columns = [results[index] for index in range(len(jobs))]
    print(f"| µs and speed-up, rows | {' | '.join(map(str, options.rows))} |\n|---|" + "--:|" * len(jobs))
    for name in columns[0]:
        cells = (f"{times[name]:.0f} ({times['bf16 `_grouped_mm`'] / times[name]:.2f})" for times in columns)
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
