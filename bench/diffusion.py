"""Times compiled blocks of Flux, Wan and ViT-L on random weights, beside bf16 and torchao. Prints Markdown.

Each contender compiles in a process of its own, and is checked against eager bf16. Then each in turn has the card to
itself, and replays a CUDA graph for the same number of seconds, so that all are timed at the card's power limit.
"""

import argparse
import functools
import os
import time
import traceback
from typing import NamedTuple

import torch
from timer import device_times, host_times, kernel_table, prepare_together_measure_alone
from torch import nn

import f8sub

UNFOLDED, WITH_ATTENTION = "f8sub, nothing folded", "f8sub, float8 attention"
CONTENDERS = {
    "Flux": ["bf16", "torchao", "f8sub", WITH_ATTENTION],
    "Wan": ["torchao", WITH_ATTENTION],
    "ViT-L": ["bf16", "torchao", "f8sub"],
}
LARGEST_ERROR = 0.2  # In what the blocks add to their input. Float8's noise is about a third of this.


class Flux(nn.Module):
    """One double and two single blocks, on an image of 1024×1024 and 512 tokens of text."""

    def __init__(self, is_tiny):
        from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock, FluxTransformerBlock

        super().__init__()
        heads, image, text = (2, 128, 80) if is_tiny else (24, 4096, 512)
        kinds, width = (FluxTransformerBlock, FluxSingleTransformerBlock, FluxSingleTransformerBlock), heads * 128
        self.blocks = nn.ModuleList(kind(width, heads, 128) for kind in kinds)
        self.inputs = normal(1, image, width), normal(1, text, width), normal(1, width), rotation(text + image)

    def forward(self, image, text, time_step, angles):
        for block in self.blocks:
            text, image = block(image, text, time_step, angles)
        return image


class Wan(nn.Module):
    """Two blocks of the 1.3B model, on 81 frames of 480×832."""

    def __init__(self, is_tiny):
        from diffusers.models.transformers.transformer_wan import WanTransformerBlock

        super().__init__()
        heads, hidden, video, text = (2, 640, 160, 80) if is_tiny else (12, 8960, 32760, 512)
        width, angles = heads * 128, tuple(part[None, :, None] for part in rotation(video))
        self.blocks = nn.ModuleList(WanTransformerBlock(width, hidden, heads, cross_attn_norm=True) for _ in range(2))
        self.inputs = normal(1, video, width), normal(1, text, width), normal(1, 6, width), angles

    def forward(self, video, *conditions):
        for block in self.blocks:
            video = block(video, *conditions)
        return video


class ViT(nn.Module):
    """Three layers of ViT-L/16, on 64 images of 224×224."""

    def __init__(self, is_tiny):
        from transformers.models.vit.modeling_vit import ViTConfig, ViTLayer

        super().__init__()
        heads, batch = (2, 2) if is_tiny else (16, 64)
        sizes = {"hidden_size": heads * 64, "intermediate_size": heads * 256, "num_attention_heads": heads}
        self.blocks = nn.ModuleList(ViTLayer(ViTConfig(**sizes, attn_implementation="sdpa")) for _ in range(3))
        self.inputs = (normal(batch, 197, heads * 64),)

    def forward(self, patches):
        for block in self.blocks:
            patches = block(patches)
        return patches


MODELS = {"Flux": Flux, "Wan": Wan, "ViT-L": ViT}


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def rotation(tokens):
    angles = (torch.rand(tokens, 64) * 2 * torch.pi).repeat_interleave(2, 1)
    return angles.cos(), angles.sin()


class Job(NamedTuple):
    model: str
    contender: str
    options: argparse.Namespace

    def say(self, news):
        print(f"{self.model}, {self.contender}: {news}", flush=True)


def quantize_(model, contender):
    if contender == "torchao":
        from torchao import quantization as ao

        # Its own setting for Inductor is coordinate descent, which takes minutes.
        config = ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow(), set_inductor_config=False)
        ao.quantize_(model, config)
    elif contender != "bf16":
        f8sub.quantize_(model, f8sub.Float8DynamicConfig(f8sub.PerRow()))
    if contender == WITH_ATTENTION:
        f8sub.quantize_attention_(model, min_tokens=min(1024, model.inputs[0].shape[1]))


def checked_call(job):
    start = time.monotonic()
    torch.manual_seed(0)
    with torch.device("cpu" if job.options.tiny else "cuda"):
        model = MODELS[job.model](job.options.tiny).bfloat16().eval().requires_grad_(False)
    expected = model(*model.inputs).float()
    quantize_(model, job.contender)
    # The processes nearly fill the cores, but torchao has by far the most kernels to compile.
    settings = {"pattern_matcher": job.contender != UNFOLDED, "compile_threads": 4 if job.contender == "torchao" else 1}
    call = functools.partial(torch.compile(model, fullgraph=True, dynamic=False, options=settings), *model.inputs)
    error = ((call() - expected).norm() / (expected - model.inputs[0]).norm()).item()
    if not error <= LARGEST_ERROR:
        raise ValueError(f"its result is {error:.1%} from bf16's")
    job.say(f"ready after {time.monotonic() - start:.0f} s, {error:.1%} from eager bf16")
    return call


def microseconds(job, call):
    if job.options.tiny:
        return host_times({job.contender: call}, calls=1, rounds=1)[job.contender]
    timed = {job.contender: (lambda _: call(), [None])}
    first = device_times(timed, rounds=1)[job.contender]
    return device_times(timed, rounds=round(job.options.seconds * 1e6 / (3 * first)) + 1)[job.contender]


def or_why_not(job, work):
    try:
        return work()
    except Exception:
        job.say(f"failed\n{traceback.format_exc(limit=-4)}")
        return None


def prepare(job):
    call = or_why_not(job, lambda: checked_call(job))

    def measure():
        job.say(f"{(figure := microseconds(job, call)):.0f} µs")
        if job.options.profile:
            or_why_not(job, lambda: print(kernel_table(call, 3, job.options.tiny), flush=True))
        return figure

    return lambda: call and or_why_not(job, measure)


def print_table(figures):
    print("\n| Blocks | Contender | µs | over torchao |\n|---|---|--:|--:|")
    for (model, contender), figure in figures.items():
        peer = figures.get((model, "torchao"))
        cells = f"{figure:.0f}" if figure else "failed", f"{peer / figure:.2f}" if peer and figure else ""
        print(f"| {model} | {contender} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--only", nargs="+", choices=[*CONTENDERS["Flux"], UNFOLDED], help="time these on each model")
    parser.add_argument("--unfolded", action="store_true", help="also time f8sub with a cast for each product")
    parser.add_argument("--profile", action="store_true", help="also list each contender's longest kernels")
    parser.add_argument("--seconds", type=float, default=1.5, help="how long each contender is timed")
    parser.add_argument("--tiny", action="store_true", help="small blocks on the CPU, to check the script")
    options = parser.parse_args()
    jobs = []
    for model in options.models:
        contenders = options.only or CONTENDERS[model]
        contenders = contenders + [UNFOLDED] * (options.unfolded and "f8sub" in contenders)
        jobs += [Job(model, contender, options) for contender in contenders]
    os.environ["OMP_NUM_THREADS"] = "1"
    if options.tiny:
        with torch.no_grad():
            results = {index: prepare(job)() for index, job in enumerate(jobs)}
    else:
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n", flush=True)
        results = prepare_together_measure_alone(prepare, jobs, len(jobs))
    print_table({job[:2]: results[index] for index, job in enumerate(jobs)})


if __name__ == "__main__":
    main()
