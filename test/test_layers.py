"""The shape of the package: what may import what, and what is public."""

import ast
import io
import pickletools
import re
import zipfile
from importlib.util import resolve_name
from pathlib import Path

import pytest
import torch
from models import decoder

import f8sub

ROOT = Path(__file__).parent.parent
MODULES = sorted(path.relative_to(ROOT) for path in (ROOT / "f8sub").rglob("*.py"))

# Lowest first. A folder counts as one name.
LAYERS = [
    {"formats", "from_torchao", "grid"},
    {"granularity", "hardware", "numerics", "parent", "specs", "stochastic", "targets"},
    {"kernels", "scheme"},
    {"backends", "quantizer"},
    {"tensor"},
    {"attention"},
    {"config", "functional", "layers", "report", "simulated"},
    {"experts", "parallel", "parts", "quantize", "save_guard", "selection", "sharded"},
    {"attention_states", "calibrate", "fuse", "fusion", "verification"},
    {"checkpoint"},
    {"integrations"},
    {"__init__"},
    {"__main__", "cli", "commands", "training"},
]

# A name may be added here, and never removed.
PUBLIC = {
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
    "PerRow",
    "PerTensor",
    "calibrate_",
    "dequantize_",
    "explain",
    "fuse_",
    "linear",
    "load_pretrained",
    "open_checkpoint",
    "parallel",
    "quantize_",
    "save_pretrained",
    "verify",
}

# What saved tensors and models name, by module.
SAVED = {
    "f8sub.tensor.pickling": ["rebuild"],
    "f8sub.fusion.attention": ["GroupingConfig"],
    "f8sub.fusion.modules": ["DirectLinear", "FusedLinear", "FusedMLP", "FusedRMSNorm", "Site"],
    "f8sub.parent": ["Parent"],
    "f8sub.save_guard": ["SaveGuard"],
    "f8sub.scheme": ["Float8Spec"],
    "f8sub.quantizer": ["Float8Quantizer"],
    "f8sub.simulated": ["CodedEmbedding", "CodedLinear", "SimulatedLinear"],
}


def layer_of(name):
    for index, layer in enumerate(LAYERS):
        if name in layer:
            return index
    pytest.fail(f"f8sub/{name} has no layer: add it to LAYERS in test/test_layers.py")


def imported_parts(path):
    """The top-level parts of f8sub that a module imports, inside its functions too."""
    parts = {module.parts[1].removesuffix(".py") for module in MODULES}
    for node in ast.walk(ast.parse((ROOT / path).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [alias.name for alias in node.names]
            if isinstance(node, ast.ImportFrom):
                origin = resolve_name("." * node.level + (node.module or ""), ".".join(path.parent.parts))
                names = [f"{origin}.{name}" for name in names]
            for package, part, *_ in (f"{name}.".split(".") for name in names):
                if package == "f8sub":
                    yield part if part in parts else "__init__"


@pytest.mark.parametrize("path", MODULES, ids=Path.as_posix)
def test_a_module_imports_from_no_higher_layer(path):
    own = layer_of(path.parts[1].removesuffix(".py"))
    higher = sorted({part for part in imported_parts(path) if layer_of(part) > own})
    assert not higher, f"{path} imports {', '.join(higher)}, from a higher layer"


def test_every_listed_name_exists():
    assert set().union(*LAYERS) <= {path.parts[1].removesuffix(".py") for path in MODULES}


def test_the_public_names_are_the_documented_ones():
    assert sorted(f8sub.__all__) == sorted(PUBLIC)
    pages = "".join(page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    for name in PUBLIC:
        assert hasattr(f8sub, name)
        assert re.search(rf"`(f8sub\.)?{name}\b", pages), f"No page documents {name}"
    for names in re.findall(r"^from f8sub import (\([^)]*\)|.*)", pages, re.MULTILINE):
        assert set(re.findall(r"\w+", names.partition("#")[0])) <= PUBLIC


def test_a_saved_model_names_only_what_stays_in_place():
    model, file = decoder(), io.BytesIO()
    f8sub.quantize_(model, f8sub.Float8DynamicConfig())
    f8sub.fuse_(model)
    uneven = f8sub.Float8Spec(symmetric=False)
    f8sub.quantize_(model, f8sub.Float8SchemeConfig(uneven, uneven, uneven, targets=["lm_head", "Embedding"]))
    f8sub.quantize_(model, f8sub.Float8SchemeConfig(output=uneven, targets="model.layers.0.mlp.down_proj"))
    torch.save(model, file)
    with zipfile.ZipFile(file) as archive:
        opcodes = pickletools.genops(archive.read("archive/data.pkl"))
    named = {name for opcode, name, _ in opcodes if opcode.name == "GLOBAL" and name.startswith("f8sub")}
    assert named == {f"{module} {name}" for module, names in SAVED.items() for name in names}


def test_saved_names_that_the_model_above_lacks_still_resolve():
    from f8sub.attention.scales import offer_scales  # noqa: F401
    from f8sub.experts import keep_dense_experts  # noqa: F401
    from f8sub.fusion.modules import Parent  # Where the first release had it.
    from f8sub.simulated import SimulatedEmbedding  # noqa: F401
    from f8sub.specs import Float8MMConfig  # noqa: F401
    from f8sub.training.linear import Float8Linear  # noqa: F401
    from f8sub.training.parallel import ColumnParallelLinear, RowParallelLinear  # noqa: F401
    from f8sub.training.recipe import TrainingRecipe  # noqa: F401

    assert Parent is f8sub.parent.Parent
