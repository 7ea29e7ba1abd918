"""`save_model` and `load_model`: the parameters, buffers and quantizers of any module."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple, cast

import torch
from torch import nn

from ..core.formats import dtype_name
from ..core.scheme import ATTENTION_PARTS, Float8Spec, QuantParams
from ..models.attention import head_counts, is_attention
from ..models.offloading import check_not_on_disk
from ..models.slots import WeightSlot, check_model
from ..nn import simulated
from ..nn.base import ManagedLayer
from ..nn.quantizer import Float8Quantizer, quantizers_of
from ..quantization import parts
from ..quantization.quantize import update_hooks_
from ..quantization.report import grouped_names
from ..tensor import Float8Tensor
from . import module_file
from .documents import CheckpointError
from .folders import PathOrId
from .module_file import ModuleFile

_QUANTIZER_TENSORS = QuantParams._fields[1:]
_MOST_NAMES = 5  # Of each kind of difference, in an error.
_META = torch.device("meta")


class _Place(NamedTuple):
    """Where a module holds a parameter or a buffer."""

    owner: nn.Module
    attribute: str

    @property
    def tensor(self) -> torch.Tensor:
        is_coded = self.attribute == "weight" and "weight" in quantizers_of(self.owner)
        return getattr(self.owner, "codes" if is_coded else self.attribute)

    @property
    def is_unlisted(self) -> bool:
        """Whether it is a buffer that a state dict leaves out."""
        return self.attribute in self.owner._non_persistent_buffers_set


def save_model(module: nn.Module, file: PathOrId) -> None:
    """Write a module's parameters, buffers and scales to one safetensors file, which appears whole or not at all.

    Args:
        module: Any module, quantized or not.
        file: Its name. A file that is already there is replaced.
    """
    modules = _modules_of(module)
    check_not_on_disk(module)
    places = _places_in(modules)
    for name, place in places.items():
        if reason := _why_not_savable(place.tensor):
            raise ValueError(f"Cannot save {name}, which {reason}. Nothing was written.")
    schemes = {}
    for name, owner in modules.items():
        if type(owner).get_extra_state is not nn.Module.get_extra_state:
            raise ValueError(f"{name or 'The module'} has extra state; use torch.save(module.state_dict(), file)")
        if isinstance(owner, Float8Quantizer) and not owner.is_set:
            raise ValueError(f"{name} is not calibrated; run f8sub.calibrate_(module, batches) first")
        if quantizers := quantizers_of(owner):
            schemes[name] = {part: quantizer.spec for part, quantizer in quantizers.items()}
    unlisted = {name for name, place in places.items() if place.is_unlisted}
    module_file.write(file, {name: place.tensor for name, place in places.items()}, unlisted, schemes)


def load_model(module: nn.Module, file: PathOrId, *, device: torch.device | str | int | None = None) -> None:
    """Give a module the tensors that `save_model` wrote, in their dtypes. The same layers become float8.

    If the file does not match the module, the error says what differs, and nothing is changed.

    Args:
        module: Of the same structure as the saved one. It may be dense, quantized, or on the meta device.
        file: Written by `save_model`.
        device: Where the tensors go. By default each goes where the module has it, or from meta to the CPU.
    """
    modules = {name: owner for name, owner in _modules_of(module).items() if not isinstance(owner, Float8Quantizer)}
    places, saved = _places_in(modules), ModuleFile(file)
    _check_loadable(modules, places)
    _check_match(modules, places, saved)
    target = None if device is None else torch.empty(0, device=device).device
    tensors = saved.read()  # All of it comes before the first change, since a read can fail.

    for owner in modules.values():
        parts.clear_activations_(owner)
        if "weight" in quantizers_of(owner):
            simulated.decode_weight_(owner)
    _assign_({name: place for name, place in places.items() if _takes(place, tensors.get(name))}, tensors, target)
    for owner, name in {modules[name]: name for name in saved.schemes}.items():
        _add_quantizers_(owner, name, saved.schemes[name], tensors)
    for owner in dict.fromkeys(modules.values()):
        if isinstance(owner, ManagedLayer):
            owner.after_calibrate_()
    update_hooks_(modules[""])
    _warn_of_tensors_left_on_meta(modules)


def _modules_of(module: nn.Module) -> dict[str, nn.Module]:
    """Each module under each of its names, as they would be without torch.compile's wrappers."""
    check_model(module)
    named = module.named_modules(remove_duplicate=False)
    return {".".join(step for step in name.split(".") if step != "_orig_mod"): owner for name, owner in named}


def _joined(*steps: str) -> str:
    return ".".join(filter(None, steps))


def _places_in(modules: Mapping[str, nn.Module]) -> dict[str, _Place]:
    """A weight with zero points or a column order is in two buffers, and counts as the one `weight`."""
    places: dict[str, _Place] = {}
    for name, owner in modules.items():
        attributes = [key for key, tensor in (owner._parameters | owner._buffers).items() if tensor is not None]
        if "weight" in quantizers_of(owner):
            attributes = ["weight", *(key for key in attributes if key not in ("codes", "pending"))]
        places |= {_joined(name, attribute): _Place(owner, attribute) for attribute in attributes}
    return places


def _why_not_savable(tensor: torch.Tensor) -> str | None:
    if nn.parameter.is_lazy(tensor):
        return "is not initialized yet; call the module once"
    if tensor.is_meta:
        return "is on the meta device, and so offloaded or not loaded; save the module while it is whole"
    if type(tensor) is not Float8Tensor and type(tensor.detach()) is not torch.Tensor:
        return f"is a {type(tensor).__name__}; use torch.save, or torch.distributed.checkpoint for a sharded model"
    return None if tensor.layout == torch.strided else f"has the layout {tensor.layout}; use torch.save"


def _check_loadable(modules: Mapping[str, nn.Module], places: Mapping[str, _Place]) -> None:
    for name, owner in modules.items():
        if hasattr(owner, "_hf_hook") and any(place.tensor.is_meta for place in _places_in({name: owner}).values()):
            raise ValueError(f"accelerate has offloaded {name or 'the module'}; load the file first, and offload then")
    for name, place in places.items():
        if nn.parameter.is_lazy(place.tensor):
            raise ValueError(f"{name} is not initialized yet; call the module once, and load the file then")
        if type(place.tensor.detach()) not in (torch.Tensor, Float8Tensor):
            raise ValueError(f"{name} is a {type(place.tensor).__name__}; load into a plain module, before sharding")


def _check_match(modules: Mapping[str, nn.Module], places: Mapping[str, _Place], saved: ModuleFile) -> None:
    names_by_difference = defaultdict(list)
    for difference, name in _differences(modules, places, saved):
        names_by_difference[difference].append(name)
    lines = []
    for difference, names in names_by_difference.items():
        groups = grouped_names(names)
        more = f", and {len(groups) - _MOST_NAMES} more" if len(groups) > _MOST_NAMES else ""
        lines.append(f"  {difference}: {', '.join(groups[:_MOST_NAMES])}{more}")
    if lines:
        kind = type(modules[""]).__name__
        raise CheckpointError("\n".join([f"{saved.path} does not match this {kind}, which is unchanged.", *lines]))


def _differences(
    modules: Mapping[str, nn.Module], places: Mapping[str, _Place], saved: ModuleFile
) -> Iterator[tuple[str, str]]:
    """Each difference, with the name that has it."""
    left, firsts = dict(saved.headers), dict[_Place, torch.Tensor]()
    for name, place in places.items():
        ours, theirs = place.tensor, left.pop(name, None)
        if place.is_unlisted and (theirs is not None or not ours.is_meta):
            continue
        if theirs is None:
            yield "missing from the file", name
        elif theirs.shape != ours.shape:
            yield f"{list(theirs.shape)} in the file, and {list(ours.shape)} in the module", name
        elif theirs.is_floating_point() != ours.is_floating_point() or theirs.is_complex() != ours.is_complex():
            yield f"{dtype_name(theirs.dtype)} in the file, and {dtype_name(ours.dtype)} in the module", name
        elif firsts.setdefault(place, theirs) is not theirs:
            yield "in a layer that the module uses twice, and the file does not", name
    for name, specs in saved.schemes.items():
        for part, spec in specs.items():
            found = {leaf: left.pop(_quantizer_key(name, part, leaf), None) for leaf in _QUANTIZER_TENSORS}
            if (shape := _shape_of_part(modules.get(name), part, found["scale"])) is None:
                yield f"has a quantizer for its {part} in the file, which this module cannot take", name
                continue
            blank = Float8Quantizer(part, QuantParams(spec), shape, _META)
            has_codes = part != "weight" or isinstance(saved.headers.get(_joined(name, part)), Float8Tensor)
            if not has_codes or any(_layout(getattr(blank, leaf)) != _layout(found[leaf]) for leaf in found):
                yield f"has scales for its {part} in the file that do not fit", name
    yield from (("only in the file", name) for name in left if name not in saved.unlisted)


def _quantizer_key(name: str, part: str, leaf: str) -> str:
    return _joined(name, f"{part}_quantizer", leaf)


def _layout(tensor: torch.Tensor | None) -> tuple[torch.Size, bool] | None:
    return None if tensor is None else (tensor.shape, tensor.is_floating_point())


def _shape_of_part(owner: nn.Module | None, part: str, scale: torch.Tensor | None) -> tuple[int, ...] | None:
    """The shape that a `Float8Quantizer` takes, or None if the module cannot have one."""
    if owner is None:
        return None
    if part in ATTENTION_PARTS:
        heads = head_counts(owner).get(part, 1 if scale is None else scale.numel())
        return (heads, 1) if is_attention(owner) else None
    if not simulated.can_simulate(owner):
        return None
    slot = WeightSlot("", owner, "weight")
    return slot.shape if part == "weight" else (1, slot.widths[part == "output"])


def _takes(place: _Place, saved: torch.Tensor | None) -> bool:
    """A buffer outside the state dict may be a cache, of which the module keeps its own if that has another size."""
    return saved is not None and (place.tensor.is_meta or place.tensor.shape == saved.shape)


def _assign_(places: Mapping[str, _Place], tensors: dict[str, torch.Tensor], device: torch.device | None) -> None:
    """Each tensor leaves `tensors` as it goes to its device. The ends of a tie get one parameter."""
    names_by_tie = defaultdict(list)
    for name, place in places.items():
        own = torch.device("cpu") if place.tensor.is_meta else place.tensor.device
        names_by_tie[id(tensors[name]), device or own].append(name)
    for (_, where), names in names_by_tie.items():
        tensor, parameter = [tensors.pop(name) for name in names][0].to(where), None
        is_float8 = isinstance(tensor, Float8Tensor)
        for owner, attribute in map(places.__getitem__, names):
            if is_float8 and isinstance(owner, ManagedLayer):
                owner.before_quantize_()
            if (held := owner._parameters.get(attribute)) is not None and parameter is None:
                parameter = nn.Parameter(tensor, requires_grad=held.requires_grad and not is_float8)
            setattr(owner, attribute, tensor if held is None else parameter)


def _add_quantizers_(
    owner: nn.Module, name: str, specs: Mapping[str, Float8Spec], tensors: Mapping[str, torch.Tensor]
) -> None:
    found = {
        part: QuantParams(spec, *(tensors.get(_quantizer_key(name, part, leaf)) for leaf in _QUANTIZER_TENSORS))
        for part, spec in specs.items()
    }
    if not found.keys().isdisjoint(ATTENTION_PARTS):
        return parts.set_attention_(owner, found)
    slot = WeightSlot(name, owner, "weight")
    if "weight" in found:
        codes = cast(Float8Tensor, slot.weight)
        stand_in = torch.empty((), dtype=codes.dtype, device=codes.device).expand(codes.shape)
        owner.weight = nn.Parameter(stand_in, requires_grad=False)
        parts.code_weight_(slot, found["weight"], codes.qdata)
    parts.set_activations_(slot, found)


def _warn_of_tensors_left_on_meta(modules: Mapping[str, nn.Module]) -> None:
    attributes = ((name, key, value) for name, owner in modules.items() for key, value in vars(owner).items())
    names = [_joined(name, key) for name, key, value in attributes if isinstance(value, torch.Tensor) and value.is_meta]
    if names:
        warnings.warn(
            f"No file holds what is neither a parameter nor a buffer, so {', '.join(grouped_names(names))} stayed on "
            "the meta device. Build the module under accelerate.init_empty_weights() instead.",
            stacklevel=3,
        )
