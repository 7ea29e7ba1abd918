"""Times `open_checkpoint` on a folder of many experts in blocks. Its files are sparse, so they take little disk."""

import argparse
import itertools
import json
import math
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

PROJECTIONS = "gate_proj", "up_proj", "down_proj"
LEAVES = {"weight": ("F8_E4M3", 1, [2048, 7168]), "weight_scale_inv": ("F32", 4, [16, 56])}


def write_folder(folder, layers, experts):
    weight_map = {}
    for layer in range(layers):
        header, end, file = {}, 0, folder / f"model-{layer + 1:05}-of-{layers:05}.safetensors"
        for expert, projection, leaf in itertools.product(range(experts), PROJECTIONS, LEAVES):
            name = f"model.layers.{layer}.mlp.experts.{expert}.{projection}.{leaf}"
            dtype, itemsize, shape = LEAVES[leaf]
            start, end = end, end + itemsize * math.prod(shape)
            header[name], weight_map[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}, file.name
        text = json.dumps(header, separators=(",", ":")).encode()
        with file.open("wb") as out:
            out.write(len(text).to_bytes(8, "little") + text)
            out.truncate(8 + len(text) + end)
    config = {"dtype": "bfloat16", "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    for name, document in {"config.json": config, "model.safetensors.index.json": {"weight_map": weight_map}}.items():
        (folder / name).write_text(json.dumps(document, indent=2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=60)
    parser.add_argument("--experts", type=int, default=384)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        with multiprocessing.Pool(1) as pool:  # Writing must not count toward this process's peak.
            pool.apply(write_folder, (Path(folder), options.layers, options.experts))
        from f8sub import open_checkpoint

        before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
        checkpoint = open_checkpoint(folder)
        seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(f"{len(LEAVES) * len(checkpoint.schemes):,} tensors: {seconds:.1f} s, {peak / 1024:.0f} MiB above the import")


if __name__ == "__main__":
    main()
