"""What compressed-tensors 0.21, vLLM 0.35 and SGLang 1.0 make of a folder of ours, by their source."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from ..core.scheme import Float8Spec, adjusts_scales, is_plain
from ..models.tables import OUTPUT_HEAD
from ..quantization.report import grouped_names

_LIBRARY, _VLLM, _SGLANG, _SERVERS = "compressed-tensors", "vLLM", "SGLang", "vLLM and SGLang"

# A server runs these siblings as one layer, whose scheme it may look up under any of the names on the left.
_JOINED = {
    ("qkv_proj",): ("q_proj", "k_proj", "v_proj"),
    ("gate_up_proj",): ("gate_proj", "up_proj"),
    ("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"): ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkvz",): ("in_proj_qkv", "in_proj_z"),
    ("in_proj_ba",): ("in_proj_b", "in_proj_a"),
}
_EXPERT = re.compile(r"(?P<stack>(.+\.)?experts)\.\d+\.\w+")
_NAMES_OF_EXPERTS = "0.gate_proj", "0.up_proj", "0.down_proj"  # SGLang asks for these, whatever the files say.


class ModuleInfo(NamedTuple):
    """A linear layer, embedding or attention module, quantized or not."""

    name: str
    kind: str  # "Linear", "Embedding", "Conv1D", or an attention module's class.
    specs: Mapping[str, Float8Spec]
    shape: Sequence[int] = ()  # The weight's. Attention has none.
    refusal: str | None = None  # What compressed-tensors cannot do, if this module is quantized.


class Joined(NamedTuple):
    """Layers that a server runs as one."""

    names: list[str]
    members: list[ModuleInfo]
    is_experts: bool

    @property
    def is_uniform(self) -> bool:
        return all(member.specs == self.members[0].specs for member in self.members)


def joined_layers(modules: Sequence[ModuleInfo]) -> Iterator[Joined]:
    stacks, owners = defaultdict(list), defaultdict[str, dict[str, ModuleInfo]](dict)
    for module in (module for module in modules if module.kind == "Linear"):
        if match := _EXPERT.fullmatch(module.name):
            stacks[match["stack"]].append(module)
        else:
            owner, dot, leaf = module.name.rpartition(".")
            owners[owner + dot][leaf] = module
    for stack, members in stacks.items():
        yield Joined([f"{stack}.{name}" for name in _NAMES_OF_EXPERTS], members, is_experts=True)
    for prefix, children in owners.items():
        for names, leaves in _JOINED.items():
            if all(leaf in children for leaf in leaves):
                yield Joined([prefix + name for name in names], [children[leaf] for leaf in leaves], is_experts=False)


def is_output_head(module: ModuleInfo) -> bool:
    """To a server it is no linear layer, and has a scheme only if a target names it."""
    return module.name.rpartition(".")[2] == OUTPUT_HEAD


def warn_of_other_readers(modules: Sequence[ModuleInfo], in_groups: Sequence[str], unscaled: Sequence[str]) -> None:
    """The last two name attention modules: those that a group targets, and those that lack the others' scales."""
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for module in (module for module in modules if module.specs):
        troubles = [(_LIBRARY, _why_not_portable(module, part, spec)) for part, spec in module.specs.items()]
        for reader, trouble in dict.fromkeys([*troubles, _why_not_served(module)]):
            if trouble:
                names[reader, trouble].append(module.name)
    for joined in joined_layers(modules):
        reader, trouble = _why_not_joined(joined)
        if trouble:
            names[reader, trouble] += (member.name for member in joined.members)
    names[_LIBRARY, "cannot run attention that lacks the scales which others have"] += unscaled
    readers = _SERVERS if unscaled else _SGLANG  # vLLM passes over a group only if its target is a class.
    names[readers, 'cannot load these scales of attention; use attention="tensor" in every layer'] += in_groups
    for (reader, trouble), affected in names.items():
        if affected:
            message = f"f8sub can load this checkpoint, but {reader} {trouble}: {', '.join(grouped_names(affected))}"
            warnings.warn(message, stacklevel=5)


def _why_not_portable(module: ModuleInfo, part: str, spec: Float8Spec) -> str | None:
    if module.refusal:
        return module.refusal
    if spec.dtype != torch.float8_e4m3fn:
        return "knows only e4m3, and gives wrong results for e5m2"
    if spec.actorder:
        return "0.21 and later refuse activation ordering"
    width = module.shape[0 if part == "output" and module.kind == "Linear" else 1] if module.shape else 0
    if width % (spec.group_size or 1):
        return "cannot run blocks or groups with ragged K, where PerRow would do"
    if spec.group_size and not spec.dynamic and part != "weight":
        return "cannot run static groups of activations"
    if spec.mx_rule == "floor" and spec.dynamic:
        return "rounds the MX scales of activations up, whatever mx_rule says"
    return "computes its scales without amax_lower, amax_upper and rounds_up" if adjusts_scales(spec) else None


def _why_not_served(module: ModuleInfo) -> tuple[str, str | None]:
    weight, cast = module.specs.get("weight"), module.specs.get("input")
    if not module.shape:
        return _SERVERS, None
    if weight is None or "output" in module.specs:
        return _SERVERS, "cannot quantize outputs, or the input of a dense weight"
    if module.kind != "Linear":
        return _SERVERS, f"cannot run a float8 {module.kind}; leave it out with ignore"
    if any(spec.dtype != torch.float8_e4m3fn or not is_plain(spec) for spec in module.specs.values()):
        return _SERVERS, "know only symmetric e4m3, without activation ordering"
    if weight.group_size and not weight.mx_rule:
        return _SERVERS, "cannot run weights in groups, except as MX"
    if cast is not None and not cast.dynamic and (weight.block_structure or weight.mx_rule or cast.group_size):
        return _SERVERS, "cannot run static activations with blocks or groups; use PerTensor, or a dynamic config"
    if _EXPERT.fullmatch(module.name):
        return _why_no_expert(weight, cast)
    if cast is None and (weight.block_structure or weight.mx_rule):
        return _SGLANG, "cannot run weight-only blocks or MX; use PerRow"
    return _SGLANG, "cannot run an output head in blocks" if weight.block_structure and is_output_head(module) else None


def _why_no_expert(weight: Float8Spec, cast: Float8Spec | None) -> tuple[str, str | None]:
    if weight.mx_rule:
        return _SGLANG, "cannot run MX experts; use dynamic PerRow"
    if cast is None:
        return _SERVERS, "cannot run weight-only experts; use dynamic PerRow"
    strategies = weight.strategy, cast.strategy
    if weight.strategy != "block" and strategies not in (("tensor", "tensor"), ("channel", "token")):
        return _SERVERS, "cannot run experts whose weights and inputs differ in granularity; use dynamic PerRow"
    is_dynamic_tensor = strategies == ("tensor", "tensor") and cast.dynamic
    return _VLLM, "may have no kernel for dynamic PerTensor experts; use PerRow" if is_dynamic_tensor else None


def _why_not_joined(joined: Joined) -> tuple[str, str | None]:
    if not joined.is_uniform:
        return _SERVERS, "run these layers as one, and need one scheme for them all"
    weight = joined.members[0].specs.get("weight")
    rows = weight.block_structure[0] if weight and weight.block_structure else 1
    inner = [m for m in joined.members if not m.name.endswith(("down_proj", "w2"))] if joined.is_experts else None
    is_ragged = any(member.shape[0] % rows for member in inner or joined.members[:-1])
    return _SERVERS, "join these layers, whose rows are no whole number of blocks; use PerRow" if is_ragged else None
