"""Times forward plus backward of the layer set on a GPU, beside bf16 and torchao's compiled float8 training.

f8sub runs eagerly. Times are wall-clock, so they include the host's. Prints Markdown.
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
def step(layer, x, grad):
    out = layer(x)
    return out, *torch.autograd.grad(out, (x, layer.weight), grad)


def labelled_dense_step(layer, x, grad):
    for phase, left, right in zip(PHASES[3:], (x, grad, grad.T), (layer.weight, layer.weight.T, x.T), strict=True):
        with record_function(f"bf16.{phase}"):
            F.linear(left, right)


def phase_times(call, repeats=5):
    """Device µs under each label. A kernel may start while it waits for the one before, and that is counted once."""
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
    on_device = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    times, last_end = collections.Counter(), 0
    for event in sorted(on_device, key=lambda event: event.time_range.end):
        if (phase := event.name.partition(".")[2]) in PHASES:
            times[phase] += (event.time_range.end - max(event.time_range.start, last_end)) / repeats
            last_end = event.time_range.end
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


def checked_layers(names, x, grad):
    """Each contender's layer, all on one weight, after a step whose results are near the dense layer's."""
    dense = nn.Linear(x.shape[1], grad.shape[1], bias=False, device=x.device, dtype=x.dtype)
    expected, layers = step(dense, x, grad), {}
    for name in names:
        layer = nn.Linear(dense.in_features, dense.out_features, bias=False, device="meta")
        layer.weight = dense.weight
        layers[name] = CONTENDERS[name](layer)
        for actual, exact in zip(step(layers[name], x, grad), expected, strict=True):
            if not (error := (actual - exact).norm() / exact.norm()) < 0.09:
                raise RuntimeError(f"{name} is off by {error:.1%}")
    return layers


def prepare(job):
    names, tokens, (n, k), has_details = job
    x, grad = (torch.randn(tokens, width, dtype=torch.bfloat16, device="cuda") for width in (k, n))
    layers = checked_layers(names, x.requires_grad_(), grad)
    calls = {name: functools.partial(step, layer, x, grad) for name, layer in layers.items()}

    def measure():
        results = {name: {"time": time} for name, time in host_times(calls, 8, rounds=5, until_done=True).items()}
        for name in names if has_details else ():
            results[name]["saved"] = saved_bytes(layers[name], x)
            if name == "bf16":
                results[name] |= phase_times(functools.partial(labelled_dense_step, layers[name], x, grad))
            elif name in SCALINGS:
                results[name] |= phase_times(calls[name])
        return results

    return measure


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|")


def print_header(*cells):
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def print_layer_set(results):
    totals = {
        name: sum((collections.Counter(one[name]) for one in results), collections.Counter()) for name in results[0]
    }
    dense = totals["bf16"]
    print_header("", "µs", "speed-up", "µs of each layer", "saved MB", "of bf16's")
    for name, total in totals.items():
        each = ", ".join(f"{one[name]['time']:.0f}" for one in results)
        saved = f"{total['saved'] / 1e6:.0f}", f"{total['saved'] / dense['saved']:.3f}"
        print_row(name, f"{total['time']:.0f}", f"{dense['time'] / total['time']:.2f}", each, *saved)
    print_header("device µs", *PHASES)
    for name in ("bf16", *SCALINGS):
        if name in totals:
            print_row(name, *(f"{totals[name][phase]:.0f}" if totals[name][phase] else "" for phase in PHASES))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--shapes", type=parse_shape, nargs="+", default=LAYER_SET, metavar="NxK")
    parser.add_argument("--squares", type=int, nargs="*", default=[1024, 2048, 3072, 4096], help="to find min_features")
    parser.add_argument("--without", nargs="*", default=[], choices=list(CONTENDERS)[1:])
    options = parser.parse_args()
    names = [name for name in CONTENDERS if name not in options.without]
    eager = [name for name in names if name in ("bf16", *SCALINGS)]
    jobs = [(names, options.tokens, shape, True) for shape in options.shapes]
    jobs += [(eager, options.tokens, (size, size), False) for size in options.squares]
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU")
    results = prepare_together_measure_alone(prepare, jobs, processes=8)

    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "triton", "torchao"))
    print(f"{torch.cuda.get_device_name()}, {versions}, {options.tokens} tokens")
    print_layer_set([results[index] for index in range(len(options.shapes))])
    print_header("square layer", "bf16 µs", *(f"{name} speed-up" for name in eager[1:]))
    for index, size in enumerate(options.squares, len(options.shapes)):
        dense, *others = (results[index][name]["time"] for name in eager)
        print_row(size, f"{dense:.0f}", *(f"{dense / time:.2f}" for time in others))


if __name__ == "__main__":
    main()
