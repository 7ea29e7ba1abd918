"""Turning a model's weights into Float8Tensors, and back."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

import torch
from torch import nn

from . import hardware, layers, sharded
from .config import Config, Float8DynamicConfig, Float8WeightOnlyConfig
from .formats import FORMATS
from .from_torchao import register_quantize_module_handler
from .layers import FilterFn, Slot, local_part
from .report import QuantizeReport
from .tensor import Float8Tensor


def quantize_(model: nn.Module, config: Config, filter_fn: FilterFn | None = None) -> QuantizeReport:
    """Quantize, in place, the weights of a model's nn.Linear, Conv1D and nn.MultiheadAttention layers.

    Output heads, tied weights, mixture-of-experts routers and embeddings are left dense. If `filter_fn(module,
    name)` is given, it alone decides. Every layer is checked before the first is changed.

    If the model has DTensor parameters, every rank of their mesh must make this call.
    """
    _check_model(model)
    if not isinstance(config, Config):
        raise TypeError(
            f"config must be an f8sub Float8DynamicConfig(...) or Float8WeightOnlyConfig(...); got {config!r}"
        )
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn must be None or a function of (module, name); got {filter_fn!r}")
    slots, skipped = layers.select(model, filter_fn)
    bytes_before = model_bytes(model)
    _quantize_slots(model, slots, config)
    return QuantizeReport([slot.name for slot in slots], skipped, bytes_before, model_bytes(model))


def dequantize_(model: nn.Module) -> None:
    """Replace, in place, every Float8Tensor parameter with the dense tensor that it stands for."""
    _check_model(model)
    slots = [
        Slot(name, module, attribute)
        for name, module in model.named_modules()
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if isinstance(local_part(parameter), Float8Tensor)
    ]
    _replace(slots, lambda slot: nn.Parameter(_dequantized(slot.weight), slot.weight.requires_grad))


@register_quantize_module_handler(Float8DynamicConfig)
@register_quantize_module_handler(Float8WeightOnlyConfig)
def _quantize_for_torchao(module: nn.Module, config: Config, *, parameter_name: str | None = None) -> nn.Module:
    """torchao's `quantize_` calls this for each module that its filter takes, and looks no further inside."""
    slots = layers.slots_of(module, "")
    if not slots:
        raise ValueError(f"f8sub cannot quantize a {type(module).__name__}; leave it out with filter_fn")
    if parameter_name is not None:  # A pattern in a FqnToConfig also matches biases, which stay dense.
        slots = [slot for slot in slots if slot.attribute == parameter_name]
    elif isinstance(module, nn.MultiheadAttention):
        slots += layers.slots_of(module.out_proj, "out_proj")
    for slot in slots:
        if (reason := layers.why_impossible(slot)) not in (None, layers.ALREADY_QUANTIZED):
            raise ValueError(f"f8sub cannot quantize {slot.name}: {reason}; leave it out with filter_fn")
    _quantize_slots(module, [slot for slot in slots if layers.why_impossible(slot) is None], config)
    return module


def model_bytes(model: nn.Module) -> int:
    """The size of a model's parameters and buffers on this rank."""
    tensors = {layers.memory_key(t): local_part(t) for t in itertools.chain(model.parameters(), model.buffers())}
    return sum(
        tensor.qdata.nbytes + tensor.scale.nbytes if isinstance(tensor, Float8Tensor) else tensor.nbytes
        for tensor in tensors.values()
        if not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided
    )


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}; for a tensor, see Float8Tensor")


def _quantize_slots(model: nn.Module, slots: list[Slot], config: Config) -> None:
    problems = (f"Cannot quantize {slot.name}: {problem}" for slot in slots if (problem := _problem(slot, config)))
    if problem := sharded.problem_on_any_rank(model, slots, config, next(problems, None)):
        raise ValueError(f"{problem}. The model is unchanged.")
    _replace(slots, lambda slot: nn.Parameter(_quantized(slot, config), requires_grad=False))


def _problem(slot: Slot, config: Config) -> str | None:
    if problem := sharded.problem_with_sharding(slot):
        return problem
    weight = local_part(slot.weight)
    gpu = hardware.describe(weight.device)
    mm_config = config.mm_config
    is_emulated = mm_config is not None and (mm_config.emulate or mm_config.backend == "reference")
    # OCP codes are converted exactly for a fnuz card; the reverse is not always possible.
    fnuz = [config.weight_dtype] if FORMATS[config.weight_dtype].is_fnuz else []
    only_decodes = config.activation is None
    if (
        gpu is not None
        and not is_emulated
        and (refusal := hardware.float8_refusal(gpu, *fnuz, only_decodes=only_decodes))
    ):
        return refusal
    if weight.is_meta or weight.numel() == 0:
        return None
    if not all(extreme.float().isfinite() for extreme in weight.detach().aminmax()):
        return "its weight holds NaN or infinity; repair it, or leave the layer out with filter_fn"
    return None


def _quantized(slot: Slot, config: Config) -> torch.Tensor:
    if sharded.is_dtensor(slot.weight):
        return sharded.quantized(slot.weight, config, slot.is_transposed)
    weight = slot.weight.detach()
    quantized = Float8Tensor.from_hp(
        weight.t() if slot.is_transposed else weight,  # Kernels want K to be the contiguous axis.
        config._weight_granularity,
        float8_dtype=config.weight_dtype,
        activation=config.activation,
        mm_config=config.mm_config,
    )
    return quantized.t() if slot.is_transposed else quantized


def _dequantized(weight: torch.Tensor) -> torch.Tensor:
    dense = local_part(weight).dequantize().contiguous()
    return sharded.with_local(weight, dense) if sharded.is_dtensor(weight) else dense


def _replace(slots: Iterable[Slot], convert: Callable[[Slot], nn.Parameter]) -> None:
    """One weight at a time, so that each is freed before the next is converted. Ties among `slots` survive."""
    tied: dict[Hashable, list[Slot]] = defaultdict(list)
    for slot in slots:
        tied[layers.memory_key(slot.weight), slot.is_transposed].append(slot)
    for group in tied.values():
        parameter = convert(group[0])
        for slot in group:
            setattr(slot.module, slot.attribute, parameter)
