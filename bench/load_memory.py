"""The peak memory of quantizing while loading, on a generated 2.4 GB checkpoint (Linux)."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from conversion import generate

LOADS = {
    "from_pretrained": "AutoModelForCausalLM.from_pretrained(folder, quantization_config=F8subConfig(config))",
    "load_pretrained": "load_pretrained(folder, config)",
}
# Every dense weight is read once, so that those which are only mapped count too.
MEASURED = """
import json, re, sys, torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM
from f8sub import *

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

folder, config, bare = sys.argv[1], Float8DynamicConfig(PerRow()), peak()
model = {load}
sum(float(weight.detach().max()) for weight in model.parameters() if type(weight) is not Float8Tensor)
print(json.dumps([model.get_memory_footprint(), 2 * max(map(torch.numel, model.parameters())), peak() - bare]))
"""


def main():
    print("| MB | Dense files | Float8 model | Largest dense tensor | Peak above the import |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        size = generate(Path(folder), layers=10)
        for name, load in LOADS.items():
            command = [sys.executable, "-c", MEASURED.format(load=load), folder]
            figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            print(f"| `{name}` |", *(f"{count / 1e6:.0f} |" for count in (size, *figures)), flush=True)


if __name__ == "__main__":
    main()
