"""What we know of other libraries' modules. test/models/test_tables.py checks each name against the installed library.

A class of transformers is given by its name, so that f8sub need not import it.
"""

import re
from typing import Literal, NamedTuple

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear


class Layout(NamedTuple):
    """How a kind of module holds its weights."""

    kind: Literal["linear", "embedding", "experts"]
    weights: tuple[str, ...] = ("weight",)  # A module may have only some of them.
    is_transposed: bool = False  # Whether a matrix is [K, N].
    is_called: bool = True  # Whether the weights are used by calling the module.
    marker: str | None = None  # An attribute that tells the class from others of its name.


EXPERTS = Layout("experts", ("gate_up_proj", "gate_proj", "up_proj", "down_proj", "weight"))
TRANSPOSED_EXPERTS = EXPERTS._replace(is_transposed=True)

# A row holds for subclasses too. Most experts need none, because they state their layout in `is_transposed`.
LAYOUTS: dict[type | str, Layout] = {
    nn.Linear: Layout("linear"),
    nn.Embedding: Layout("embedding"),
    nn.MultiheadAttention: Layout(
        "linear", ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"), is_called=False
    ),
    NonDynamicallyQuantizableLinear: Layout("linear", is_called=False),
    "Conv1D": Layout("linear", is_transposed=True, marker="nf"),
    "AriaGroupedExpertsGemm": TRANSPOSED_EXPERTS,
    "Llama4TextExperts": TRANSPOSED_EXPERTS,
    "InklingSharedExperts": EXPERTS,
    "JetMoeParallelExperts": EXPERTS,
    "LongcatFlashExperts": EXPERTS,
    "Step3p7Experts": EXPERTS,
}

# A weight that joins several layers, and their names in a checkpoint, which llm-compressor uses for every model.
JOINED_WEIGHTS = {"gate_up_proj": ("gate_proj", "up_proj")}

# These implementations of transformers multiply by the experts themselves. Others may gather copies of them.
IN_PLACE_EXPERTS = ("eager", "grouped_mm")

# The (operation, dim) steps by which transformers' loader stacks experts and does nothing else.
STACKING_STEPS = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
TRANSPOSING_STEP = "Transpose"

PRETRAINED_MODEL, DIFFUSERS_MODEL = "PreTrainedModel", "ModelMixin"
OUTPUT_HEAD, OUTPUT_HEAD_GETTER = "lm_head", "get_output_embeddings"

ROUTER = "router"
ROUTER_CLASS = re.compile("Router|(Gating|Mo[eE]Gate)$")  # Not a GatingMLP, or a MoeGatedDeltaNet.
GATE = re.compile("gate|wg|.*_(gate|router)")  # Such a layer is a router only beside experts.
