"""Finding the decoder layers of a quantized model, and fusing what is safe to fuse."""

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..models import grouped_attention
from ..models.slots import check_model, local_part
from ..nn import packing
from ..nn.fused import (
    ATTENTION,
    MLP,
    DirectLinear,
    FusedLinear,
    FusedMLP,
    FusedRMSNorm,
    Site,
    WeakModule,
    is_hooked,
    parameters_of,
)
from ..ops.gemm.description import why_x_stays_dense
from ..tensor import Float8Tensor
from . import probes
from .report import grouped_notes


@dataclass(frozen=True, repr=False)
class FuseReport:
    """Print it for a summary.

    Attributes:
        fused: What was done, by the name of the attention block, MLP, norm or activation.
        skipped: The reason for each one that was left, by name.
    """

    fused: dict[str, str]
    skipped: dict[str, str]

    def __repr__(self) -> str:
        lines = [f"Fused {len(self.fused)} of {len(self.fused) + len(self.skipped)} modules"]
        return "\n".join(lines + grouped_notes("fused", self.fused) + grouped_notes("skipped", self.skipped))


def fuse_(model: nn.Module) -> FuseReport:
    """Fuse, in place, the decoder layers of a quantized Llama, Qwen, Mistral or other model that is built like them.

    q, k and v share one cast and one product, as do gate and up. RMSNorm and SiLU·mul become part of the cast that
    follows them. Outputs and state_dict keys are kept, and no weight is stored twice.
    """
    check_model(model)
    if not any(isinstance(local_part(parameter), Float8Tensor) for parameter in model.parameters()):
        raise ValueError("This model has no float8 weights to fuse; call quantize_(model, config) first")
    report = FuseReport({}, {})
    owners = Counter(id(part) for m in model.modules() for part in (*m._modules.values(), *m._parameters.values()))
    layers = {name: m for name, m in model.named_modules() if {ATTENTION.block, MLP.block} <= m._modules.keys()}
    if not layers:
        report.skipped[type(model).__name__] = "it has no decoder layer with a self_attn and an mlp"
    for name, layer in layers.items():
        _fuse_layer(layer, f"{name}." if name else "", owners, report)
    return report


def _fuse_layer(layer: Any, prefix: str, owners: Counter[int], report: FuseReport) -> None:
    def note(name: str, done: str, reason: str | None) -> bool:
        (report.skipped if reason else report.fused)[prefix + name] = reason or done
        return reason is None

    for site in ATTENTION, MLP:
        if not note(site.block, f"one product for {', '.join(site.projections)}", _why_left(layer, site, owners)):
            continue
        projections = _join_projections(layer, site)
        note(site.norm, "part of the next cast", _why_no_cast(projections[0].weight))
        if site is ATTENTION and grouped_attention.group_heads_(layer.self_attn):
            report.fused[prefix + site.block] += "; query heads share their keys and values"
        if site is ATTENTION and not _why_not_float8_linear("o_proj", getattr(layer.self_attn, "o_proj", None)):
            layer.self_attn.o_proj.__class__ = DirectLinear
        if site is MLP and note("mlp.act_fn", "part of the next cast", _why_activation_is_left(layer)):
            layer.mlp.__class__ = FusedMLP
            layer.mlp.silu_type = type(layer.mlp.act_fn)
            layer.post_attention_layernorm.probed_types = type(layer), FusedMLP


def _join_projections(layer: Any, site: Site) -> list[Any]:
    norm, block = getattr(layer, site.norm), getattr(layer, site.block)
    projections = [getattr(block, name) for name in site.projections]
    weights, biases = parameters_of(projections)
    packing.pack_(weights, biases)
    edges = [0, *itertools.accumulate(weight.shape[0] for weight in weights)]
    for projection, columns in zip(projections, itertools.pairwise(edges), strict=True):
        projection.__class__ = FusedLinear
        vars(projection).update(columns=columns, joint_width=edges[-1], site=site, block=WeakModule(block))
    norm.__class__ = FusedRMSNorm
    vars(norm).update(
        site=site, layer=WeakModule(layer), block=WeakModule(block), probed_types=(type(layer), type(block))
    )
    return projections


def _why_left(layer: Any, site: Site, owners: Counter[int]) -> str | None:
    block, norm = layer._modules[site.block], layer._modules.get(site.norm)
    projections = {name: getattr(block, name, None) for name in site.projections}
    for name, projection in projections.items():
        if reason := _why_not_float8_linear(name, projection):
            return reason
    if norm is None:
        return f"the layer has no {site.norm}"
    if is_hooked(norm) or is_hooked(block) or "forward" in vars(layer):
        return f"it or {site.norm} has a hook, or a forward was replaced"
    weights, biases = parameters_of(list(projections.values()))
    if any(owners[id(part)] > 1 for part in (norm, block, *projections.values(), *weights)):
        return "it shares a module or a weight with another part of the model"
    if reason := packing.why_apart(weights, biases):
        return reason
    if sum(weight.shape[0] for weight in weights) == weights[0].shape[1]:
        return "the projections together are as wide as their input, and could not tell it from their output"
    if type(norm) is not FusedRMSNorm and not probes.is_llama_norm(norm):
        return f"{site.norm} does not compute Llama's RMSNorm"
    if not probes.feeds_only_projections(layer, site):
        return f"a trial run could not show that {site.norm} feeds {', '.join(site.projections)} and nothing else"
    return None


def _why_activation_is_left(layer: Any) -> str | None:
    down = getattr(layer.mlp, "down_proj", None)
    if reason := _why_not_float8_linear("down_proj", down) or _why_no_cast(layer.mlp.down_proj.weight):
        return reason
    if not probes.is_swiglu(layer):
        return "the MLP does not compute down(SiLU(gate) · up)"
    return "it has a hook" if is_hooked(layer.mlp.act_fn) else None


def _why_not_float8_linear(name: str, module: Any) -> str | None:
    if module is None:
        return f"it has no {name}"
    if type(module) not in (nn.Linear, FusedLinear):
        return f"{name} is a {type(module).__module__}.{type(module).__name__}, not a plain nn.Linear"
    if is_hooked(module):
        return f"{name} has a hook, or its forward was replaced"
    if type(module.weight) is Float8Tensor:
        return None
    return f"{name} is {'sharded' if isinstance(local_part(module.weight), Float8Tensor) else 'not quantized'}"


def _why_no_cast(weight: Float8Tensor) -> str | None:
    if weight.activation is None:
        return "weight-only layers have no cast for it to join"
    return why_x_stays_dense(weight._grid.axes[1], weight.activation)
