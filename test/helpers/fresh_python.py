"""Running a script as a user would: in a new process, and without the tests' setting for Triton."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def python_path(*folders):
    """A PYTHONPATH with these folders before the present ones."""
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))


def run_python(*parts, cwd, path=ROOT, **variables):
    """Fails unless the script succeeds. It imports f8sub from `path`."""
    script = cwd / "script.py"
    script.write_text("\n".join(map(textwrap.dedent, parts)), encoding="utf-8")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    environment["PYTHONPATH"] = python_path(path)
    result = subprocess.run([sys.executable, script], cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def marks_of(script):
    """Returns the models that an example downloads, and the marks of its test."""
    downloads = set(re.findall(r'from_pretrained\(\s*"([\w-]+/[\w.-]+)"', script))
    is_plain = not re.search("transformers|diffusers|_pretrained|Float8KVCache|cli", script)
    return downloads, [pytest.mark.hub] * bool(downloads) + [pytest.mark.once] * is_plain


def compiled_kernels(script, *arguments):
    """Runs a script of test/kernels that compiles for a described card, and returns what it says of each kernel."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": python_path(ROOT / "test/helpers", ROOT)}
    # Users would see Triton's warnings about a setting that we leave to it.
    command = [sys.executable, "-W", "error::UserWarning:triton.knobs", ROOT / "test/kernels" / script, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]
