"""Whoever has f8sub installed and does not name it notices nothing."""

import json
import sys
import types
from importlib.metadata import entry_points

import pytest
from served import CONFIGS, saved, small

import _f8sub_vllm

STOCK_START = """
import json, sys
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.plugins import load_general_plugins

before = set(sys.modules)
load_general_plugins()
added = {{name.partition(".")[0] for name in set(sys.modules) - before}}
config = EngineArgs({folder!r}, skip_tokenizer_init=True).create_model_config()
print(json.dumps([sorted(added), "f8sub" in QUANTIZATION_METHODS, config.quantization, "f8sub" in sys.modules]))
"""


def test_the_package_declares_its_entry_point():
    (entry,) = entry_points(group="vllm.general_plugins", name="f8sub")
    assert entry.load() is _f8sub_vllm.register


@pytest.mark.slow
def test_it_imports_nothing_and_claims_no_folder(first_vllm, tmp_path):
    script = STOCK_START.format(folder=str(saved(small(), tmp_path, CONFIGS["rows"])))
    added, is_registered, method, is_imported = json.loads(first_vllm.run_script(script).splitlines()[-1])
    assert set(added) <= {"_f8sub_vllm", "vllm"}
    assert (is_registered, method, is_imported) == (True, "compressed-tensors", False)


def test_it_cannot_stop_a_vllm_that_lacks_its_hooks(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", types.ModuleType("vllm"))
    assert _f8sub_vllm.register() is None


def test_an_old_vllm_is_refused_only_when_f8sub_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", types.SimpleNamespace(__version__="0.25.1"))
    assert _f8sub_vllm._Named.override_quantization_method({"quant_method": "fp8"}, None) is None
    with pytest.raises(RuntimeError, match=r"needs vLLM 0\.26 or later, and this is 0\.25\.1"):
        _f8sub_vllm._Named.from_config({"quant_method": "fp8"})
