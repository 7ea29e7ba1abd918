"""Turning a model's weights into Float8Tensors, and back."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import nn

from ..core import hardware
from ..core.formats import FORMATS
from ..core.scheme import ATTENTION_PARTS, QuantParams, is_plain
from ..core.specs import checked_mm_config, is_emulated
from ..models.offloading import check_not_offloaded
from ..models.slots import FilterFn, WeightSlot, check_model, local_part, memory_key
from ..nn import simulated
from ..nn.base import ManagedLayer
from ..tensor import Float8Tensor
from . import experts, parts, selection, sharded
from .attention import restore_attention_
from .config import Config
from .load_guard import set_load_hook_
from .report import QuantizeReport
from .save_guard import update_guards_
from .torchao_configs import AOBaseConfig, checked_config


def quantize_(model: nn.Module, config: AOBaseConfig, filter_fn: FilterFn | None = None) -> QuantizeReport:
    """Quantize, in place, the weights of a model's nn.Linear, Conv1D and nn.MultiheadAttention layers, and experts.

    Output heads, tied weights, mixture-of-experts routers and embeddings are left dense. If `filter_fn(module,
    name)` or the config's `targets` are given, they alone decide. Every layer is checked before the first is changed.

    If the model has DTensor parameters, every rank of their mesh must make this call.
    """
    check_model(model)
    config = checked_config(config)
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn must be None or a function of (module, name); got {filter_fn!r}")
    selection.warn_of_unused_patterns(model, config)
    chosen, bytes_before = selection.select(model, config, filter_fn), model_bytes(model)
    check_not_offloaded(model, [slot.module for slot in chosen.slots], "quantize")
    empty = tuple(slot.name for slot in chosen.slots if not slot.is_coded and slot.weight.is_meta)
    apply_(model, config, chosen)
    return QuantizeReport(chosen.names, chosen.skipped, bytes_before, model_bytes(model), empty)


def dequantize_(model: nn.Module) -> None:
    """Replace, in place, every float8 weight with the dense tensor that it stands for.

    It also drops all static scales, and undoes `quantize_attention_`.
    """
    check_model(model)
    check_not_offloaded(model, [module for module in model.modules() if _holds_float8(module)], "dequantize")
    restore_attention_(model)
    for module in list(model.modules()):
        parts.clear_activations_(module)
        if "weight" in parts.quantizers_of(module):
            simulated.decode_weight_(module)
    slots = [
        WeightSlot(name, module, attribute)
        for name, module in model.named_modules()
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if isinstance(local_part(parameter), Float8Tensor)
    ]
    _replace(slots, lambda slot: nn.Parameter(_dequantized(slot.weight), slot.weight.requires_grad))
    update_hooks_(model)


def _holds_float8(module: nn.Module) -> bool:
    own = (local_part(parameter) for parameter in module.parameters(recurse=False))
    return bool(parts.quantizers_of(module)) or any(isinstance(parameter, Float8Tensor) for parameter in own)


def model_bytes(model: nn.Module) -> int:
    """The size of a model's parameters and buffers on this rank."""
    tensors = {memory_key(t): local_part(t) for t in itertools.chain(model.parameters(), model.buffers())}
    return sum(
        sum(inner.nbytes for inner in tensor._inner_tensors) if isinstance(tensor, Float8Tensor) else tensor.nbytes
        for tensor in tensors.values()
        if not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided
    )


def apply_(model: nn.Module, config: Config, chosen: selection.Selection) -> None:
    """A weight that is already quantized is kept. The activation settings of all that is chosen are replaced."""
    slots, specs = chosen.slots, config._specs
    problems = (f"Cannot quantize {slot.name}: {problem}" for slot in slots if (problem := _problem(slot, config)))
    if problem := sharded.problem_on_any_rank(model, slots, config, next(problems, None)):
        raise ValueError(f"{problem}. The model is unchanged.")
    unset = {name: QuantParams(spec) for name, spec in specs.items()}
    has_plain_weights = "weight" in specs and is_plain(specs["weight"])
    for slot in slots:
        if isinstance(slot.module, ManagedLayer):
            slot.module.before_quantize_()
        if "weight" in specs and not has_plain_weights and not slot.is_quantized:
            parts.code_weight_(slot, QuantParams(dataclasses.replace(specs["weight"], dynamic=False)))
    in_tensors = [slot for slot in slots if not slot.is_coded and (has_plain_weights or slot.is_quantized)]
    _replace(in_tensors, lambda slot: nn.Parameter(_quantized(slot, config), requires_grad=False))
    for slot in slots:
        parts.set_activations_(slot, unset)
    for attention in chosen.attention.values():
        spec = chosen.attention_spec
        parts.set_attention_(attention, {} if spec is None else dict.fromkeys(ATTENTION_PARTS, QuantParams(spec)))
    update_hooks_(model)


def update_hooks_(model: nn.Module) -> None:
    """A model has f8sub's hooks only while it needs them, so that a dense one can be unpickled without f8sub."""
    update_guards_(model)
    set_load_hook_(model, experts.keep_dense_experts, bool(experts.float8_stacks(model)))


def _problem(slot: WeightSlot, config: Config) -> str | None:
    if problem := _problem_with_scheme(slot, config):
        return problem
    spec = config._specs.get("weight")
    if spec is None or slot.is_quantized:
        return None
    if problem := sharded.problem_with_sharding(slot):
        return problem
    weight = local_part(slot.weight)
    gpu = hardware.describe(weight.device)
    needs_hardware = is_plain(spec) and not is_emulated(checked_mm_config(config.mm_config))
    # OCP codes are converted exactly for a fnuz card; the reverse is not always possible.
    fnuz = [spec.dtype] if FORMATS[spec.dtype].is_fnuz else []
    only_decodes = "input" not in config._specs
    if (
        gpu is not None
        and needs_hardware
        and (refusal := hardware.float8_refusal(gpu, *fnuz, only_decodes=only_decodes))
    ):
        return refusal
    if weight.is_meta or weight.numel() == 0:
        return None
    if not all(extreme.float().isfinite() for extreme in weight.detach().aminmax()):
        return "its weight holds NaN or infinity; repair it, or leave the layer out with filter_fn"
    return None


def _problem_with_scheme(slot: WeightSlot, config: Config) -> str | None:
    specs = config._specs
    weight, cast, needs_quantizers = specs.get("weight"), specs.get("input"), parts.needs_quantizers(slot, specs)
    if cast is not None and cast.strategy == "attn_head":
        return "attn_head scales are for attention modules; name those in targets"
    if weight is not None and weight.actorder and slot.is_embedding and not slot.is_quantized:
        return "actorder needs input activations, and an embedding has none"
    if needs_quantizers and not simulated.can_simulate(slot.module):
        kind = type(slot.module).__name__
        return f"no Float8Tensor holds this scheme, so it needs a plain nn.Linear or nn.Embedding, not this {kind}"
    is_first_and_dynamic = not slot.is_quantized and not needs_quantizers and (cast is None or cast.dynamic)
    if not slot.is_coded and sharded.is_dtensor(slot.weight) and not is_first_and_dynamic:
        return "its weight is sharded, and takes only a first, symmetric, dynamic scheme; quantize before sharding"
    return None


def _quantized(slot: WeightSlot, config: Config) -> torch.Tensor:
    weight: Any = slot.weight
    specs = config._specs
    if sharded.is_dtensor(weight):
        return sharded.quantized(weight, config, slot.is_transposed)
    if not isinstance(weight, Float8Tensor):
        spec, values = specs["weight"], slot.k_last(weight.detach())  # Kernels want K to be the contiguous axis.
        if slot.is_experts:
            weight = experts.quantized(slot, spec, values.__getitem__, values.device)
        else:
            codes, scale = parts.quantize_matrix(values, spec)
            weight = slot.k_last(parts.float8_weight(codes, QuantParams(spec, scale), weight.dtype))
    cast = specs.get("input")
    if cast is None or (slot.is_embedding and not cast.dynamic):  # Nothing would calibrate an embedding.
        return parts.with_input(weight, None, config.mm_config)
    return parts.with_input(weight, QuantParams(cast), config.mm_config)


def _dequantized(weight: torch.Tensor) -> torch.Tensor:
    local: Any = local_part(weight)
    dense = experts.dequantized(local) if local.dim() == 3 else local.dequantize().contiguous()
    return sharded.with_local(weight, dense) if sharded.is_dtensor(weight) else dense


def _replace(slots: Iterable[WeightSlot], convert: Callable[[WeightSlot], nn.Parameter]) -> None:
    """Each weight is freed before the next is converted. Ties among `slots` survive."""
    tied: dict[Hashable, list[WeightSlot]] = defaultdict(list)
    for slot in slots:
        tied[memory_key(slot.weight), slot.is_transposed].append(slot)
    for group in tied.values():
        parameter = convert(min(group, key=lambda slot: slot.is_embedding))
        for slot in group:
            setattr(slot.module, slot.attribute, parameter)
