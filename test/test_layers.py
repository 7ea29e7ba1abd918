"""The shape of the package: what may import what, and what is public."""

import ast
import graphlib
import importlib
import io
import pickletools
import re
import zipfile
from importlib.util import resolve_name
from pathlib import Path

import pytest
import torch
from denoisers import denoiser
from models import decoder, mixture

import f8sub

ROOT = Path(__file__).parent.parent
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "f8sub").rglob("*.py")
}

# A name may be added here, and never removed.
PUBLIC = {
    "F8subConfig",
    "Float8DynamicConfig",
    "Float8KVCache",
    "Float8MMConfig",
    "Float8SchemeConfig",
    "Float8Spec",
    "Float8StaticConfig",
    "Float8Tensor",
    "Float8WeightOnlyConfig",
    "MXFP8Config",
    "PerBlock",
    "PerGroup",
    "PerRow",
    "PerTensor",
    "calibrate_",
    "dequantize_",
    "explain",
    "explain_generate",
    "float8_attention",
    "fuse_",
    "linear",
    "load_model",
    "load_pretrained",
    "open_checkpoint",
    "parallel",
    "quantize_",
    "quantize_attention_",
    "register_with_transformers",
    "save_model",
    "save_pretrained",
    "verify",
}

# What saved tensors and models name, by module. A name that moves needs its old path in f8sub/_moved.py.
SAVED = {
    "f8sub.tensor.pickling": ["rebuild"],
    "f8sub.generation.paths": ["FastGenerate"],
    "f8sub.models.attention_interface": ["Registration"],
    "f8sub.models.attention_processors": ["SwitchedAttention"],
    "f8sub.models.fused": ["FusedAttention", "FusedExperts", "FusedLayer", "FusedMLP"],
    "f8sub.models.subclasses": ["new_instance"],
    "f8sub.nn.fused": ["FusedLinear", "Site"],
    "f8sub.nn.parent": ["WeakModule"],
    "f8sub.integrations.transformers.quantizer": ["F8subConfig", "F8subQuantizer", "memory_footprint"],
    "f8sub.quantization.experts": ["keep_dense_experts"],
    "f8sub.quantization.load_guard": ["check_state_dict"],
    "f8sub.core.scheme": ["Float8Spec"],
    "f8sub.nn.quantizer": ["Float8Quantizer", "bind_cache_scales"],
    "f8sub.nn.simulated": ["CodedEmbedding", "CodedLinear", "SimulatedLinear"],
}

# What the files of earlier releases name.
RELEASED = {
    "attention.scales": ["offer_scales"],
    "backends.choose": ["Explanation"],
    "config": ["Float8DynamicConfig", "Float8SchemeConfig", "Float8StaticConfig", "MXFP8Config"],
    "experts": ["keep_dense_experts"],
    "fuse": ["FuseReport"],
    "fusion.attention": ["GroupingConfig"],
    "fusion.modules": ["DirectLinear", "FusedLinear", "FusedMLP", "FusedRMSNorm", "Parent", "Site"],
    "grid": ["Axis", "Grid"],
    "integrations.kv_cache": ["Float8KVCache"],
    "integrations.kv_layer": ["Float8Layer"],
    "parent": ["Parent"],
    "quantizer": ["Float8Quantizer"],
    "report": ["QuantizeReport"],
    "save_guard": ["SaveGuard"],
    "scheme": ["Float8Spec"],
    "simulated": ["CodedEmbedding", "CodedLinear", "SimulatedEmbedding", "SimulatedLinear"],
    "specs": ["ActivationSpec", "Float8MMConfig"],
    "tensor.pickling": ["rebuild"],
    "training.convert": ["ConvertReport"],
    "training.linear": ["Float8Linear"],
    "training.parallel": ["ColumnParallelLinear", "RowParallelLinear"],
    "training.recipe": ["TrainingRecipe"],
    "verification.report": ["LayerError", "VerifyReport"],
}


def imports_of(module):
    """The modules of f8sub that this one imports, inside its functions too."""
    path = MODULES[module]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), ".".join(path.parent.relative_to(ROOT).parts))
            for name in (f"{origin}.{alias.name}" for alias in node.names if origin in MODULES):
                yield name if name in MODULES else origin


def layer_of(module):
    """A layer is a folder or a file at the package's root."""
    return [*module.split("."), "__init__"][1]


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter({module: set(imports_of(module)) for module in MODULES}).prepare()


def test_imports_go_one_way_through_the_layers_as_contributing_lists_them():
    table = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8").partition("## Layers")[2].partition("\n## ")[0]
    listed = [
        name for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for name in re.findall(r"`(\w+)", cell)
    ]
    assert sorted(listed) == sorted({layer_of(module) for module in MODULES})
    pairs = [(module, other) for module in MODULES for other in imports_of(module)]
    assert [pair for pair in pairs if listed.index(layer_of(pair[0])) < listed.index(layer_of(pair[1]))] == []


def test_each_folder_has_a_folder_of_tests():
    assert {path.parent.name for path in ROOT.glob("f8sub/*/__init__.py")} <= {p.name for p in ROOT.glob("test/*")}


def test_the_public_names_are_the_documented_ones():
    assert sorted(f8sub.__all__) == sorted(PUBLIC)
    pages = "".join(page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    for name in PUBLIC:
        assert hasattr(f8sub, name)
        assert re.search(rf"`(f8sub\.)?{name}\b", pages), f"No page documents {name}"
    for names in re.findall(r"^from f8sub import (\([^)]*\)|.*)", pages, re.MULTILINE):
        assert set(re.findall(r"\w+", names.partition("#")[0])) <= PUBLIC


def test_a_saved_model_names_only_what_stays_in_place():
    model, file = decoder(), io.BytesIO()
    others = torch.nn.ModuleList([mixture("mixtral"), decoder("doge")])
    for part in model, others:
        f8sub.quantize_(part, f8sub.Float8DynamicConfig())
        f8sub.fuse_(part)
    uneven = f8sub.Float8Spec(symmetric=False)
    f8sub.quantize_(model, f8sub.Float8SchemeConfig(uneven, uneven, uneven, targets=["lm_head", "Embedding"]))
    f8sub.quantize_(model, f8sub.Float8SchemeConfig(output=uneven, targets="model.layers.0.mlp.down_proj"))
    f8sub.quantize_(model, f8sub.Float8SchemeConfig(input=f8sub.Float8Spec("tensor"), targets="LlamaAttention"))
    attending = torch.nn.ModuleList([decoder(), denoiser()])
    f8sub.quantize_attention_(attending)
    torch.save([model, others, attending], file)
    with zipfile.ZipFile(file) as archive:
        opcodes = pickletools.genops(archive.read("archive/data.pkl"))
    named = {name for opcode, name, _ in opcodes if opcode.name == "GLOBAL" and name.startswith("f8sub")}
    assert named == {f"{module} {name}" for module, names in SAVED.items() for name in names}


@pytest.mark.parametrize("module", RELEASED)
def test_the_names_in_released_files_still_resolve(module):
    for name in RELEASED[module]:
        assert callable(getattr(importlib.import_module(f"f8sub.{module}"), name))
