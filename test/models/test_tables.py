"""Each name by which f8sub knows a part of another library exists in the installed release."""

import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from models import decoder, mixture, token_ids
from torch.nn.attention.bias import causal_lower_right
from transformers import core_model_loading, pytorch_utils
from transformers.integrations import moe

from f8sub.models import attention, reading, tables
from f8sub.models.slots import slots_of

RETIRED = {"AriaGroupedExpertsGemm": "AriaExperts"}  # A class of older releases, and the one that took its weights.
PACKAGE = Path(tables.__file__).parents[1]


@pytest.fixture(scope="module")
def modeling():
    """The source of every model, which is read because importing it all takes minutes."""
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    return "\n".join(file.read_text(encoding="utf-8") for file in files)


def source_of(name, modeling):
    """A class with its decorator, or None."""
    start = modeling.find(f"\nclass {name}(")
    return None if start < 0 else modeling[modeling.rfind("\n\n", 0, start + 1) : modeling.find("\n\n\n", start)]


@pytest.mark.parametrize("name", [name for name, row in tables.LAYOUTS.items() if row.kind == "experts"])
def test_each_class_of_experts_exists_and_has_weights_that_we_know(name, modeling):
    if (source := source_of(name, modeling)) is None:
        source = source_of(RETIRED[name], modeling)
        assert "@use_experts_implementation" in source  # It states its own layout.
    held = set(re.findall(r"self\.(\w+) = \(?\s*nn\.Parameter", source))
    assert held and held <= set(tables.EXPERTS.weights)


def test_each_other_row_finds_all_of_its_weights():
    multihead = torch.nn.MultiheadAttention(4, 1)
    modules = [torch.nn.Linear(2, 3), torch.nn.Embedding(2, 3), pytorch_utils.Conv1D(3, 2), multihead.out_proj]
    modules += [multihead, torch.nn.MultiheadAttention(4, 1, kdim=2)]
    found = {(type(module).__name__, slot.attribute) for module in modules for slot in slots_of(module, "")}
    rows = {getattr(kind, "__name__", kind): row for kind, row in tables.LAYOUTS.items() if row.kind != "experts"}
    assert found == {(name, weight) for name, row in rows.items() for weight in row.weights}
    assert [slot.widths for module in modules[:3] for slot in slots_of(module, "")] == [(2, 3)] * 3


def test_the_tables_of_attention_classes_match_their_source(modeling):
    assert all(source_of(name, modeling) for name in attention.LOOK_ALIKES)
    for name, marker in attention.LOOK_ALIKES.items():
        source = source_of(name, modeling)
        assert ("ALL_ATTENTION_FUNCTIONS" in source) == (f"self.{marker} = " in source), name


def test_the_names_of_layers_are_in_use(modeling):
    attributes, classes = set(re.findall(r"self\.(\w+) = ", modeling)), re.findall(r"\nclass (\w+)\(", modeling)
    joined = [name for whole, sections in tables.JOINED_WEIGHTS.items() for name in (whole, *sections)]
    assert {*tables.EXPERTS.weights, *joined, tables.OUTPUT_HEAD, tables.ROUTER} <= attributes
    assert {"gate", "wg", "shared_expert_gate"} <= set(filter(tables.GATE.fullmatch, attributes))
    assert {"MixtralTopKRouter", "JetMoeTopKGating"} <= set(filter(tables.ROUTER_CLASS.search, classes))


def test_experts_state_their_layout_and_take_our_implementations():
    experts = mixture("gpt_oss").get_submodule("model.layers.0.mlp.experts")
    assert (experts.is_transposed, experts.is_concatenated) == (True, False)
    for name in tables.IN_PLACE_EXPERTS:
        experts.config._experts_implementation_internal = name
        assert experts.config._experts_implementation == name
        assert callable(moe.ALL_EXPERTS_FUNCTIONS.get_interface(name, experts.forward))


def test_the_loaders_steps_and_the_base_class_exist():
    for name in {name for steps in tables.STACKING_STEPS for name, _ in steps}:
        assert getattr(core_model_loading, name)(dim=1).dim == 1
    transposing = inspect.signature(getattr(core_model_loading, tables.TRANSPOSING_STEP))
    assert {"dim0", "dim1", "check_dims"} <= transposing.parameters.keys()
    assert callable(getattr(getattr(transformers, tables.PRETRAINED_MODEL), tables.OUTPUT_HEAD_GETTER))


def test_the_output_recorders_hooks_are_recognized():
    model = decoder(num_hidden_layers=1)
    model(token_ids(2), output_hidden_states=True)
    assert {hook.__module__ for m in model.modules() for hook in m._forward_hooks.values()} == {
        reading._OUTPUT_RECORDER
    }


def test_the_foreign_names_in_the_tensors_op_tables_exist():
    source = "".join(
        file.read_text(encoding="utf-8") for file in [*PACKAGE.glob("tensor/*.py"), *PACKAGE.glob("_*.py")]
    )
    ops = re.findall(r'"transformers::(\w+)"', source)
    assert ops and all(hasattr(torch.ops.transformers, name) for name in ops)
    bias = causal_lower_right(2, 3)
    assert f'"{type(bias).__module__}"' in source and callable(bias._dispatch)
