"""Reading float8 weights into a model that transformers has loaded with stand-ins for them."""

from collections.abc import Callable, Collection, Sequence
from typing import cast

import torch
from torch import nn

from ...checkpoint.layout import StoredModule
from ...checkpoint.tensor_files import Stored
from ...checkpoint.values import QuantizedWeight, check_finite, read_codes, read_parts
from ...core import hardware
from ...core.scheme import QuantParams, is_plain
from ...core.specs import Float8MMConfig, checked_mm_config, is_emulated
from ...models.slots import WeightSlot, device_of
from ...nn import simulated
from ...quantization import parts, selection
from ...quantization.config import Config
from ...quantization.quantize import apply_
from .load_plan import LoadPlan, holders_of
from .meta_model import as_stored, import_transformers


def fill_(
    model: nn.Module, plan: LoadPlan, config: Config | None, mm_config: Float8MMConfig, device: torch.device | None
) -> None:
    """Each weight goes straight to `device`, or else to where its stand-in is."""
    for place in [device] if device else {parameter.device for parameter in model.parameters()}:
        check_device(place, plan.schemes, mm_config if config is None else checked_mm_config(config.mm_config))
    holders = holders_of(model)
    keys = [*plan.stacks, *(f"{name}.weight" for name, module in plan.modules.items() if module.weight)]
    ties = {key: holders[id(model.get_parameter(key))] for key in keys}

    def stack(key: str) -> None:
        slot = ties[key][0]
        _put_(ties[key], plan.stacks[key].read(slot, device or slot.weight.device, mm_config))

    def module(name: str) -> None:
        slot = WeightSlot(name, model.get_submodule(name), "weight")
        if plan.modules[name].weight is None:
            parts.set_attention_(slot.module, read_parts(plan.modules[name]))
        else:
            read_layer_(slot, ties[slot.key], plan.modules[name], device or device_of(slot.module), mm_config)

    def dense_layer(name: str) -> None:
        slot = WeightSlot(name, model.get_submodule(name), "weight")
        quantize_layer_(slot, plan.dense_layers[name], config, device or slot.weight.device)  # type: ignore[arg-type]

    # Of a tie's two ends, the linear layer has the input's scheme, so it comes last.
    names = sorted(plan.modules, key=lambda name: not isinstance(model.get_submodule(name), nn.Embedding))
    kinds = (stack, plan.stacks), (module, names), (dense_layer, plan.dense_layers)
    steps: list[tuple[Callable[[str], None], str]] = [(read, name) for read, group in kinds for name in group]
    for read, name in import_transformers().logging.tqdm(steps, desc="Loading float8 weights") if steps else ():
        read(name)


def quantize_alone_(slot: WeightSlot, values: torch.Tensor, config: Config) -> None:
    """Give a layer these dense values, as float8."""
    _put_([slot], values)
    apply_(slot.module, config, selection.Selection([slot], {}, None, {}))


def _put_(ends: list[WeightSlot], weight: torch.Tensor) -> None:
    parameter = nn.Parameter(weight, requires_grad=False)
    for end in ends:
        setattr(end.module, end.attribute, parameter)


def quantize_layer_(slot: WeightSlot, stored: Stored, config: Config, device: torch.device) -> None:
    """A GPU casts a whole weight in one kernel. A CPU needs float32 copies, so it takes a few rows at a time."""
    spec, dtype = config._specs["weight"], slot.weight.dtype
    if device.type != "cpu" or (spec.mx_rule and slot.is_transposed):
        values = slot.k_last(check_finite(stored, stored.read().to(device)))
        codes, scale = parts.quantize_matrix(values, spec)
        return _put_([slot], slot.k_last(parts.float8_weight(codes, QuantParams(spec, scale), dtype)))
    weight = QuantizedWeight(stored, as_stored(spec, slot), spec.mx_rule)
    codes, row = torch.empty(stored.shape, dtype=spec.dtype, device=device), 0
    for piece in weight.codes():
        codes[row : row + len(piece)] = piece
        row += len(piece)
    _put_([slot], parts.float8_weight(codes, QuantParams(weight.spec, weight.take_scale()), dtype, slot.is_transposed))


def read_layer_(
    slot: WeightSlot, ends: list[WeightSlot], stored: StoredModule, device: torch.device, mm_config: Float8MMConfig
) -> None:
    found, file = read_parts(stored), cast(Stored, stored.weight)
    specs = {part: value.spec for part, value in found.items()}
    if "weight" in found and is_plain(specs["weight"]):
        codes = read_codes(file, found["weight"]).to(device)
        weight = parts.float8_weight(codes, found["weight"], slot.weight.dtype, slot.is_transposed)
        _put_(ends, parts.with_input(weight, found.get("input"), mm_config))
    if parts.needs_quantizers(slot, specs) and not all(simulated.can_simulate(end.module) for end in ends):
        file.fail("has a scheme that no Float8Tensor holds, which needs a plain nn.Linear or nn.Embedding")
    if "weight" in found and not is_plain(specs["weight"]):
        for end in ends:
            parts.code_weight_(end, found["weight"], read_codes(file, found["weight"]))
    parts.set_activations_(slot, found)


def check_device(device: torch.device, schemes: Sequence[Collection[str]], mm_config: Float8MMConfig) -> None:
    """`schemes` names the quantized parts of each module."""
    gpu, needs_hardware = hardware.describe(device), schemes and not is_emulated(mm_config)
    only_decodes = not any("weight" in names and "input" in names for names in schemes)
    if gpu and needs_hardware and (refusal := hardware.float8_refusal(gpu, only_decodes=only_decodes)):
        raise ValueError(refusal)
