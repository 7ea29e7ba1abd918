"""Times `open_checkpoint` on the largest real folders, and on hard ones near the limits.

The files are sparse, so they take little disk. Each case is opened in a new process.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
LONG_NAME = "language_model.model.layers.{layer}.block_sparse_moe.experts.{expert}.w{matrix}"


def compressed(*targets):
    return {"quant_method": "compressed-tensors", "config_groups": {"FP8_BLOCK": list(targets)}}


def quark(*globs):
    scheme = {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [128, 128]}}
    return {"quant_method": "quark", "layer_quant_config": dict.fromkeys(globs, scheme)}


class Case(NamedTuple):
    """By default, a folder is just under the limit on tensors."""

    layers: int = 100
    experts: int = 999
    settings: dict = BLOCKS
    name: str = "model.layers.{layer}.mlp.experts.{expert}.w{matrix}"
    files: int = 100
    shapes: int = 1  # Of the weights.
    has_scales: bool = True  # Otherwise the weights are dense.
    damage: tuple[bytes, bytes] = b"", b""  # A replacement at the end of the last header.


CASES = {
    "kimi-k2": Case(60, 384, files=60),
    "kimi-k3": Case(92, 896, compressed("Linear"), LONG_NAME, files=92),
    "most-tensors": Case(),
    "fewest-files": Case(files=5),
    "most-files": Case(files=4096),
    "long-names": Case(experts=170, name="x" * 470 + ".{layer}.experts.{expert}.w{matrix}"),
    "wide-names": Case(name="\N{GRINNING FACE}" + "x" * 20 + ".{layer}.experts.{expert}.w{matrix}"),
    "many-shapes": Case(shapes=9_900),
    "all-shapes": Case(shapes=300_000),
    "dense": Case(experts=1999, settings={}, has_scales=False),
    "dense-all-shapes": Case(experts=1999, settings={}, has_scales=False, shapes=600_000),
    "bad-last-entry": Case(files=5, damage=(b'"F32"', b'"F33"')),
    "bad-last-scale": Case(files=5, damage=(b"[16,56]", b"[56,16]")),
    "one-regex": Case(settings=compressed(r"re:.*experts\.\d+\.w\d$")),
    "many-regexes": Case(settings=compressed(*(rf"re:.*layers\.{layer}\.mlp\..*" for layer in range(100)))),
    "many-globs": Case(settings=quark(*(f"*layers.{layer}.mlp.*" for layer in reversed(range(256))))),
}


def tensors_of(case):
    places = itertools.product(range(case.layers), range(case.experts), (1, 2, 3))
    for count, (layer, expert, matrix) in enumerate(places):
        name = case.name.format(layer=layer, expert=expert, matrix=matrix)
        shape = [size - less for size, less in zip((2048, 7168), divmod(count % case.shapes, 1000), strict=True)]
        yield f"{name}.weight", *(("F8_E4M3", 1) if case.has_scales else ("BF16", 2)), shape
        if case.has_scales:
            yield f"{name}.weight_scale", "F32", 4, [math.ceil(size / 128) for size in shape]


def write_folder(folder, case):
    tensors, weight_map = list(tensors_of(case)), {}
    for number in range(case.files):
        header, end, file = {}, 0, folder / f"model-{number + 1:05}-of-{case.files:05}.safetensors"
        first, last = (len(tensors) * edge // case.files for edge in (number, number + 1))
        for name, dtype, itemsize, shape in tensors[first:last]:
            start, end = end, end + itemsize * math.prod(shape)
            header[name], weight_map[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}, file.name
        text = json.dumps(header, separators=(",", ":")).encode()
        if case.damage[0] and last == len(tensors):
            text = case.damage[1].join(text.rsplit(case.damage[0], 1))
        with file.open("wb") as out:
            out.write(len(text).to_bytes(8, "little") + text)
            out.truncate(8 + len(text) + end)
    config = {"dtype": "bfloat16", "quantization_config": case.settings}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": weight_map}, indent=2, sort_keys=True)
    )
    return len(tensors)


def measure(folder):
    from f8sub import open_checkpoint

    before, wall, cpu = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter(), time.process_time()
    try:
        answer = open_checkpoint(folder)
    except ValueError as error:
        answer = error
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    outcome = f"refused: ...{str(answer)[-70:]}" if isinstance(answer, ValueError) else "opened"
    return f"{wall:5.2f} s, {cpu:5.2f} s of CPU, {peak / 1024:3.0f} MiB above the import, {outcome}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    for name in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as folder, multiprocessing.Pool(1, maxtasksperchild=1) as pool:
            count = pool.apply(write_folder, (Path(folder), CASES[name]))
            print(f"{name:<16} {count:>7,} tensors: {pool.apply(measure, (folder,))}", flush=True)


if __name__ == "__main__":
    main()
