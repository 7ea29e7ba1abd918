"""`f8sub quantize`'s peak memory on a generated 5 GB checkpoint, and on one with a tenth as many layers (Linux)."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

# The kernel's own high-water mark. getrusage would start from that of this process.
MEASURED = """
import re, sys, f8sub.cli
if sys.argv[1:] and f8sub.cli.main(sys.argv[1:]):
    sys.exit(1)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def generate(folder, layers):
    """A Llama of width 2048 with Llama 3's vocabulary, so that its embedding alone takes 525 MB. Returns its bytes."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "vocab_size": 128256}
    config = LlamaConfig(num_hidden_layers=layers, architectures=["LlamaForCausalLM"], dtype="bfloat16", **sizes)
    config.save_pretrained(folder)
    with torch.device("meta"):
        state = LlamaForCausalLM(config).state_dict()
    weight_map = {name: f"part-{index // 9}.safetensors" for index, name in enumerate(state)}
    for shard in set(weight_map.values()):
        names = [name for name in state if weight_map[name] == shard]
        save_file({name: torch.randn(state[name].shape, dtype=torch.bfloat16) for name in names}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return 2 * sum(tensor.numel() for tensor in state.values())


def peak_bytes(*arguments):
    run = subprocess.run([sys.executable, "-c", MEASURED, *map(str, arguments)], stdout=subprocess.PIPE, check=True)
    return 1024 * int(run.stdout.split()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where there is room for 12 GB (default: the temporary folder)")
    options = parser.parse_args()
    bare = peak_bytes()
    print(f"A bare import peaks at {bare / 1e6:.0f} MB.\n")
    print("| layers | source, GB | granularity | peak above the import, MB | s |\n|--:|--:|---|--:|--:|")
    for layers in 3, 30:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            source, destination = Path(folder, "dense"), Path(folder, "float8")
            size = generate(source, layers)
            for granularity in "tensor", "row", "block":
                start = time.perf_counter()
                peak = peak_bytes("quantize", source, destination, "--granularity", granularity, "--overwrite")
                cells = layers, f"{size / 1e9:.2f}", granularity, f"{(peak - bare) / 1e6:.0f}"
                print("|", " | ".join(map(str, cells)), f"| {time.perf_counter() - start:.0f} |", flush=True)


if __name__ == "__main__":
    main()
