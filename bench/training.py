"""Times forward plus backward of the layer set on a GPU, beside bf16 and torchao's compiled float8 training.

A step is every layer's forward, then one backward through all. f8sub runs eagerly, and times are wall-clock, so they
include the host's. Prints Markdown.
"""

import argparse
import collections
import functools
import sys
from importlib.metadata import version

import torch
import torch.nn.functional as F
from timer import LAYER_SET, host_times, parse_shape, prepare_together_measure_alone
from torch import nn
from torch.profiler import DeviceType, ProfilerActivity, profile, record_function

from f8sub import Float8MMConfig
from f8sub.training import TrainingRecipe, convert_

SCALINGS = "tensorwise", "rowwise", "mxfp8"
PHASES = "cast_input", "cast_weight", "cast_gradient", "output", "input_gradient", "weight_gradient"
SQUARE_LAYERS = 8  # In one step, as in a model, so that starting the backward pass is not charged to a single layer.


def ours(layer, scaling, is_fast=False):
    convert_(layer, TrainingRecipe(scaling, mm_config=Float8MMConfig(use_fast_accum=is_fast)), min_features=0)
    return layer


def torchao(layer, is_fast=False):
    """Tensorwise. By default it accumulates fast in forward, and precisely in backward."""
    from torchao.float8 import Float8GemmConfig, Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(
        gemm_config_output=Float8GemmConfig(use_fast_accum=is_fast), emulate=layer.weight.is_cpu
    )
    torch._dynamo.config.recompile_limit = 256
    return torch.compile(convert_to_float8_training(layer, config=config), fullgraph=True, dynamic=False)


CONTENDERS = {
    "bf16": lambda layer: layer,
    **{scaling: functools.partial(ours, scaling=scaling) for scaling in SCALINGS},
    "torchao": torchao,
    "tensorwise, fast forward": functools.partial(ours, scaling="tensorwise", is_fast=True),
    "torchao, fast forward": functools.partial(torchao, is_fast=True),
}


@torch.enable_grad()
def step(cases):
    """The outputs, then the inputs' gradients, then the weights'. A case is (layer, x, the output's gradient)."""
    layers, inputs, grads = zip(*cases, strict=True)
    outputs = [layer(x) for layer, x, _ in cases]
    return *outputs, *torch.autograd.grad(outputs, [*inputs, *(layer.weight for layer in layers)], grads)


def labelled_dense_step(cases):
    for layer, x, grad in cases:
        for phase, left, right in zip(PHASES[3:], (x, grad, grad.T), (layer.weight, layer.weight.T, x.T), strict=True):
            with record_function(f"bf16.{phase}"):
                F.linear(left, right)


def phase_times(call, repeats=4):
    """µs for which kernels run under each label. One may start while it waits for another, which is counted once."""
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
    on_device = [
        (e.time_range.end, e.time_range.start, e.name) for e in profiler.events() if e.device_type == DeviceType.CUDA
    ]
    labels = sorted(event for event in on_device if event[2].partition(".")[2] in PHASES)
    times, last_end = collections.Counter(), 0
    for end, start, _ in sorted(set(on_device) - set(labels)):
        label = next((name for label_end, _, name in labels if label_end >= end - 0.5), "")
        times[label.partition(".")[2]] += (end - max(start, last_end)) / repeats
        last_end = end
    return times


def saved_bytes(layer, x):
    """All that waits for backward, apart from the weight itself."""
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        layer(x)
    return sum(size for address, size in sizes.items() if address != layer.weight.data_ptr())


def checked_cases(names, tokens, n, k):
    """Each contender's case, all on the same tensors, after a step whose results are near the dense layer's."""
    x, grad = (torch.randn(tokens, width, dtype=torch.bfloat16, device="cuda") for width in (k, n))
    dense = nn.Linear(k, n, bias=False, device=x.device, dtype=x.dtype)
    expected, cases = step([(dense, x.requires_grad_(), grad)]), {}
    for name in names:
        layer = nn.Linear(k, n, bias=False, device="meta")
        layer.weight = dense.weight
        cases[name] = CONTENDERS[name](layer), x, grad
        for actual, exact in zip(step([cases[name]]), expected, strict=True):
            if not (error := (actual - exact).norm() / exact.norm()) < 0.09:
                raise RuntimeError(f"{name} is off by {error:.1%} at {n}×{k}")
    return cases


def prepare(job):
    kind, names, tokens, shapes = job
    by_shape = [checked_cases(names, tokens, *shape) for shape in shapes]
    if kind == "compile":  # It only fills the caches on disk for another job.
        return dict
    cases = {name: [one[name] for one in by_shape] for name in names}
    calls = {name: functools.partial(step, cases[name]) for name in names}

    def measure():
        results = {name: {"time": time} for name, time in host_times(calls, 6, rounds=7, until_done=True).items()}
        for name in names if kind == "set" else ():
            results[name]["saved"] = sum(saved_bytes(layer, x) for layer, x, _ in cases[name])
            results[name]["host"] = host_times({name: calls[name]}, 2, rounds=5)[name]
        for name in {"bf16", *SCALINGS}.intersection(names):
            call = functools.partial(labelled_dense_step, cases[name]) if name == "bf16" else calls[name]
            phases = phase_times(call)
            results[name] |= dict(phases) | {"device": sum(phases.values())}
        return results

    return measure


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|")


def print_header(*cells):
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def print_layer_set(results):
    dense = results["bf16"]
    print_header("", "µs", "speed-up", "host µs", "saved MB", "of bf16's")
    for name, one in results.items():
        saved = f"{one['saved'] / 1e6:.0f}", f"{one['saved'] / dense['saved']:.3f}"
        print_row(name, f"{one['time']:.0f}", f"{dense['time'] / one['time']:.2f}", f"{one['host']:.0f}", *saved)
    print_header("device µs", *PHASES)
    for name, one in results.items():
        if "output" in one:
            print_row(name, *(f"{one[phase]:.0f}" if phase in one else "" for phase in PHASES))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--shapes", type=parse_shape, nargs="+", default=LAYER_SET, metavar="NxK")
    parser.add_argument("--squares", type=int, nargs="*", default=[1024, 2048, 3072, 4096], help="to find min_features")
    parser.add_argument("--without", nargs="*", default=[], choices=list(CONTENDERS)[1:])
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU")
    names, tokens = [name for name in CONTENDERS if name not in options.without], options.tokens
    in_squares = [name for name in names if name in ("bf16", "tensorwise", "rowwise")]
    jobs = [("set", names, tokens, options.shapes)]
    jobs += [("squares", in_squares, tokens, [(size, size)] * SQUARE_LAYERS) for size in options.squares]
    peers = [name for name in names if name.startswith("torchao")]
    ahead = [([name], [shape]) for shape in options.shapes for name in peers][1:] + [(in_squares, options.shapes[::-1])]
    jobs += [("compile", some, tokens, shapes) for some, shapes in ahead]
    results = prepare_together_measure_alone(prepare, jobs, processes=len(jobs))

    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "triton", "torchao"))
    print(f"{torch.cuda.get_device_name()}, {versions}, {tokens} tokens")
    print_layer_set(results[0])
    columns = [(name, measure) for measure in ("time", "device") for name in in_squares[1:]]
    print_header("square layer", "bf16 µs", *(f"{name}, {measure} speed-up" for name, measure in columns))
    for index, size in enumerate(options.squares, 1):
        dense = results[index]["bf16"]
        ratios = (dense[measure] / results[index][name][measure] for name, measure in columns)
        print_row(size, f"{dense['time'] / SQUARE_LAYERS:.0f}", *(f"{ratio:.2f}" for ratio in ratios))


if __name__ == "__main__":
    main()
