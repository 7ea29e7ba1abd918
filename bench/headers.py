"""Times `open_checkpoint` and `f8sub inspect` on the largest real folders, and on hard ones near the limits.

The files are sparse, so they take little disk. Each case is opened in a new process. With `--prices`, the limit on
time is lifted, and each line also shows what the prices in `f8sub/checkpoint/limits.py` add up to.
"""

import argparse
import contextlib
import io
import itertools
import json
import math
import multiprocessing
import random
import resource
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from f8sub import open_checkpoint
from f8sub.checkpoint.budget import Budget
from f8sub.cli import main as run_command

BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
IN_BLOCKS = {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [128, 128]}}
TORCHAO = {"quant_method": "torchao"}
NAME = "model.layers.{layer}.mlp.experts.{expert}.w{matrix}"
LONG_NAME = "language_model.model.layers.{layer}.block_sparse_moe.experts.{expert}.w{matrix}"
KIMI_IGNORES = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
BESIDE_EXPERTS = [
    *(f"self_attn.{name}" for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")),
    *(f"shared_experts.{name}_proj" for name in ("gate", "up", "down")),
    *("self_attn.q_a_layernorm", "self_attn.kv_a_layernorm", "input_layernorm", "post_attention_layernorm", "gate"),
]
SIZES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}


def compressed(*targets, **settings):
    return {"quant_method": "compressed-tensors", "config_groups": {"FP8_BLOCK": list(targets)}, **settings}


def quark(layers):
    return {"quant_method": "quark", "global_quant_config": IN_BLOCKS, "layer_quant_config": layers}


def layer_names(layers, experts, name=NAME):
    places = itertools.product(range(layers), range(experts), (1, 2, 3))
    return [name.format(layer=layer, expert=expert, matrix=matrix) for layer, expert, matrix in places]


def descriptions(count):
    data = ({"_type": "Float8Tensor", "_data": {"block_size": [128, 128 + number]}} for number in range(count))
    return {f"old.{number}.weight": json.dumps(entry) for number, entry in enumerate(data)}


class Case(NamedTuple):
    """By default, a folder is just under the limit on time."""

    layers: int = 100
    experts: int = 990
    settings: dict = BLOCKS
    name: str = NAME
    files: int = 100
    shapes: int = 1  # Of the weights.
    stack: tuple[int, ...] = ()  # The dimensions before those of a matrix.
    has_scales: bool = True  # Otherwise the weights are dense.
    dense_layers: list[str] = []  # In each of the layers.
    metadata: dict = {}  # Of the first file.
    is_shuffled: bool = False
    damage: tuple[bytes, bytes] = b"", b""  # A replacement at the end of the last header.


def cases():
    dense, small = Case(experts=1590, settings={}, has_scales=False), Case(1, 1, files=1)
    many_groups = {"weights": {"type": "float", "strategy": "block", "block_structure": [128, 128]}}
    kimi_k3 = Case(92, 896, compressed("Linear", ignore=KIMI_IGNORES), LONG_NAME, 96, dense_layers=BESIDE_EXPERTS)
    damaged = Case(experts=800, files=5)
    return {
        "kimi-k2": Case(60, 384, files=60, dense_layers=BESIDE_EXPERTS),
        "kimi-k3": kimi_k3,
        "kimi-k3-regex": kimi_k3._replace(settings=compressed(r"re:.*block_sparse_moe\.experts.*")),
        "kimi-k3-resaved": kimi_k3._replace(files=726),
        "most-tensors": Case(),
        "fewest-files": Case(experts=850, files=5),
        "most-files": Case(experts=430, files=4096),
        "shuffled": Case(experts=500, files=500, is_shuffled=True),
        "long-names": Case(experts=170, name="x" * 470 + ".{layer}.experts.{expert}.w{matrix}"),
        "wide-names": Case(experts=430, name="\N{GRINNING FACE}" + "x" * 20 + ".{layer}.experts.{expert}.w{matrix}"),
        "long-wide-names": Case(experts=115, name="\N{GRINNING FACE}" + "x" * 460 + ".{layer}.{expert}.w{matrix}"),
        "escaped-names": Case(experts=120, name='"' * 200 + ".{layer}.{expert}.w{matrix}"),
        "many-shapes": Case(experts=300, shapes=9_900),
        "all-shapes": Case(shapes=300_000),
        "dense": dense,
        "dense-all-shapes": dense._replace(experts=170, shapes=600_000),
        "dense-16-dimensions": dense._replace(experts=910, stack=(1,) * 14),
        "attention": Case(6_500, 0, files=2, dense_layers=BESIDE_EXPERTS),
        "stacks": Case(120, 1, name="{layer}.{matrix}.experts.up_proj", files=2, stack=(256,)),
        "wide-stacks": Case(
            40, 1, name="\N{GRINNING FACE}" + "x" * 460 + ".{layer}.{matrix}.experts.up_proj", stack=(256,)
        ),
        "dotted-names": Case(experts=40, name="1." * 240 + "{layer}.{expert}.w{matrix}"),
        "small-stacks": Case(400, 20, name="{layer}.{expert}.{matrix}.experts.up_proj", files=2, stack=(1,)),
        "metadata": small._replace(metadata=dict.fromkeys(map(str, range(350_000)), "")),
        "stale-index": damaged._replace(damage=(b"w3.weight_scale", b"w4.weight_scale")),
        "bad-last-dtype": damaged._replace(damage=(b'"F32"', b'"F33"')),
        "bad-last-shape": damaged._replace(damage=(b"[16,56]", b"[16,-6]")),
        "bad-last-scale": damaged._replace(damage=(b"[16,56]", b"[56,16]")),
        "bad-last-byte": damaged._replace(damage=(b"}", b"]")),
        "repeated-key": damaged._replace(experts=180, files=1, damage=(b"w3.weight_scale", b"w2.weight_scale")),
        "large-config": small._replace(settings=BLOCKS | {"extra": [[[]]] * 330_000}),
        "many-names": small._replace(settings=compressed("Linear", ignore=layer_names(100, 999))),
        "many-groups": small._replace(
            settings=compressed(config_groups={str(i): many_groups | {"targets": ["Linear"]} for i in range(4096)})
        ),
        "long-regexes": small._replace(settings=compressed("Linear", ignore=[f"re:(a|{i})" for i in range(2800)])),
        "endless-regex": Case(experts=400, settings=compressed("re:((.|.)*)*(?!)")),
        "one-regex": Case(experts=880, settings=compressed(r"re:.*experts\.\d+\.w\d$")),
        "regex-of-digits": Case(experts=500, settings=compressed(r"re:.*\.[0-9][0-8]*\d*\.w\d$")),
        "many-regexes": Case(
            experts=600, settings=compressed(*(rf"re:.*layers\.{layer}\.mlp\..*" for layer in range(100)))
        ),
        "many-globs": Case(
            experts=680, settings=quark({f"*layers.{layer}.mlp.*": IN_BLOCKS for layer in reversed(range(256))})
        ),
        "quark-names": small._replace(settings=quark(dict.fromkeys(layer_names(100, 300), IN_BLOCKS))),
        "quark-schemes": small._replace(settings=quark({str(i): IN_BLOCKS | {"n": i} for i in range(100_000)})),
        "modelopt-names": small._replace(
            settings={
                "quant_method": "modelopt",
                "quant_algo": "FP8_PB_WO",
                "quantized_layers": dict.fromkeys(layer_names(100, 800), {"quant_algo": "FP8_PB_WO"}),
            }
        ),
        "torchao": small._replace(settings=TORCHAO, metadata=descriptions(30_000)),
        "all-at-once": Case(
            settings=compressed(*(rf"re:.*layers\.{layer}\..*" for layer in range(100)), ignore=layer_names(100, 100)),
            name="model.layers.{layer}.\N{GRINNING FACE}.{expert}.w{matrix}",
            experts=100,
            files=500,
            shapes=9_900,
            is_shuffled=True,
        ),
    }


def tensors_of(case):
    for count, name in enumerate(layer_names(case.layers, case.experts, case.name)):
        rows, columns = divmod(count % case.shapes, 1000)
        shape, stack = [2048 - rows, 7168 - columns], list(case.stack)
        weight = name if stack and case.has_scales else f"{name}.weight"
        yield weight, "F8_E4M3" if case.has_scales else "BF16", stack + shape
        if case.has_scales:
            yield f"{weight}_scale", "F32", stack + [math.ceil(size / 128) for size in shape]
    for layer, name in itertools.product(range(case.layers), case.dense_layers):
        yield f"{case.name.partition('{')[0]}{layer}.{name}.weight", "BF16", [7168] * (2 - name.endswith("norm"))


def write_folder(folder, name):
    case = cases()[name]
    tensors, weight_map = list(tensors_of(case)), {}
    if case.is_shuffled:
        random.Random(0).shuffle(tensors)
    for number in range(case.files):
        header = {"__metadata__": {"format": "pt"} | (case.metadata if number == 0 else {})}
        end, file = 0, folder / f"model-{number + 1:05}-of-{case.files:05}.safetensors"
        first, last = (len(tensors) * edge // case.files for edge in (number, number + 1))
        # safetensors puts wider dtypes first, so a scale stands far from its weight.
        for name, dtype, shape in sorted(tensors[first:last], key=lambda tensor: -SIZES[tensor[1]]):
            start, end = end, end + SIZES[dtype] * math.prod(shape)
            header[name], weight_map[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}, file.name
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        if case.damage[0] and last == len(tensors):
            text = case.damage[1].join(text.rsplit(case.damage[0], 1))
        with file.open("wb") as out:
            out.write(len(text).to_bytes(8, "little") + text)
            out.truncate(8 + len(text) + end)
    config = {"dtype": "bfloat16", "quantization_config": case.settings}
    (folder / "config.json").write_text(json.dumps(config, separators=(",", ":")))
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": weight_map}, indent=2, sort_keys=True, ensure_ascii=False)
    )
    return len(tensors)


def measure(folder, is_inspected, shows_prices):
    """The seconds, the MiB above the import, and the outcome."""
    prices, errors, outcome = [], io.StringIO(), "opened"
    if shows_prices:
        Budget.spend = lambda budget, seconds, what: prices.append(seconds)
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors):
            _kept = run_command(["inspect", folder]) if is_inspected else open_checkpoint(folder)
    except ValueError as error:
        errors.write(str(error))
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    if cause := errors.getvalue().strip():
        outcome = f"refused: {cause.replace(folder, '')[:150]}"
    return seconds, peak / 1024, f"priced at {sum(prices):.2f} s, " * shows_prices + outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", help="default: all")
    parser.add_argument("--prices", action="store_true")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    print("The median seconds, the slowest run, and the MiB above the import")
    with multiprocessing.Pool(1, maxtasksperchild=1) as pool:
        for name in arguments.cases or pool.apply(case_names):
            with tempfile.TemporaryDirectory() as folder:
                print(f"{name}, {pool.apply(write_folder, (Path(folder), name)):,} tensors")
                for call in "open_checkpoint", "inspect":
                    job = folder, call == "inspect", arguments.prices
                    runs = [pool.apply(measure, job) for _ in range(arguments.runs)]
                    seconds, peaks, outcomes = zip(*runs, strict=True)
                    figures = f"{statistics.median(seconds):5.2f} {max(seconds):5.2f} {max(peaks):4.0f}"
                    print(f"  {call:<15} {figures}  {outcomes[0]}", flush=True)


def case_names():
    """They are made in a worker, as the settings of some would swell each process that is forked from this one."""
    return list(cases())


if __name__ == "__main__":
    main()
