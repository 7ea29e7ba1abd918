"""Finding a model's experts in a checkpoint, float8 or dense, and reading them one at a time."""

import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ...checkpoint.layout import StoredModule
from ...checkpoint.matrices import StoredMatrix, matrices_in
from ...checkpoint.tensor_files import Stored
from ...checkpoint.values import check_finite, read_codes, read_parts
from ...core.scheme import Float8Spec, QuantParams, axes_of, is_plain
from ...core.specs import Float8MMConfig
from ...models.slots import WeightSlot
from ...models.tables import TRANSPOSING_STEP
from ...quantization import experts, parts
from ...quantization.config import Config
from ...tensor import Float8Tensor
from .expert_names import Stack, stack_holding
from .meta_model import MetaModel


class Float8Experts(NamedTuple):
    stack: Stack
    layers: list[list[Any]]  # A StoredModule for each expert and section.

    @property
    def part_names(self) -> Collection[str]:
        return self.layers[0][0].parts.keys()

    def read(self, slot: WeightSlot, device: torch.device, mm_config: Float8MMConfig) -> Float8Tensor:
        casts: list[QuantParams | None] = []

        def sections() -> Iterator[list[experts.Section]]:
            for modules in self.layers:
                found = [_plain_parts(module) for module in modules]
                casts.append(self._input([layer["input"] for layer in found if "input" in layer]))
                pairs = zip(modules, (layer["weight"] for layer in found), strict=True)
                yield [(read_codes(module.weight, part), part.scale) for module, part in pairs]  # type: ignore[misc]

        spec = self.layers[0][0].parts["weight"].spec
        weight = experts.stacked(slot, spec, sections(), len(self.stack.leaves), device)
        cast = casts[0]
        if cast is not None and cast.scale is not None:
            cast = cast._replace(scale=torch.stack([own.scale for own in casts]))  # type: ignore[union-attr, misc]
        return parts.with_input(weight, cast, mm_config)

    def _input(self, casts: list[QuantParams]) -> QuantParams | None:
        """Gate and up meet the same input, so a calibration gives them the same scale."""
        scales = [cast.scale for cast in casts if cast.scale is not None]
        if not all(torch.equal(scale, scales[0]) for scale in scales):
            message = f"Gate and up have different input scales in {self.stack.key}; both take the larger"
            warnings.warn(message, stacklevel=2)
            return casts[0]._replace(scale=torch.stack(scales).amax(0))
        return casts[0] if casts else None


class DenseExperts(NamedTuple):
    stack: Stack
    layers: list[list[StoredMatrix]]  # For each expert and section.
    prefix: str
    tensors: list[str]  # The names of what they are read from.
    spec: Float8Spec  # What they are to become.

    @property
    def part_names(self) -> Collection[str]:
        return ["weight"]

    def read(self, slot: WeightSlot, device: torch.device, mm_config: Float8MMConfig) -> Float8Tensor:
        def expert(index: int) -> torch.Tensor:
            sections = [check_finite(matrix, matrix.read()) for matrix in self.layers[index]]
            return torch.cat(sections).to(device)

        return parts.with_input(experts.quantized(slot, self.spec, expert, device), None, mm_config)


def take_float8_experts(
    modules: dict[str, StoredModule], dense: dict[str, Stored], meta_model: MetaModel
) -> dict[str, Float8Experts]:
    """Take the float8 experts out of `modules`, and return them by their stack's key."""
    found: dict[str, Float8Experts] = {}
    for name, first in list(modules.items()):
        place = stack_holding(name, meta_model.stacks, meta_model.key_of) if name in modules else None
        if place is None or first.weight is None:
            continue
        stack, names = place[0], place[0].names(place[1])
        if stack.key in found or not any(name in sections for sections in names):
            first.weight.fail(f"is one too many for {stack.key}, which has {len(names)} experts")
        _check_scheme(first)
        for other in (other for sections in names for other in sections):
            _check_alike(first, other, modules.get(other), dense, stack)
        found[stack.key] = Float8Experts(stack, [[modules.pop(other) for other in sections] for sections in names])
    for name, stored in dense.items():
        if (key := meta_model.key_of(name)[0]) in found:
            stored.fail(f"is dense, but the files also hold all of {key} as float8")
    return found


def _check_scheme(module: Any) -> None:
    specs = {name: part.spec for name, part in module.parts.items()}
    if "weight" not in specs or "output" in specs:
        _refuse_scheme(module)
    if "input" in specs and not parts.can_cast(axes_of(specs["weight"], "weight")[1], specs["input"]):
        _refuse_scheme(module)


def _plain_parts(module: StoredModule) -> dict[str, QuantParams]:
    found = read_parts(module)
    if not all(is_plain(part.spec) for part in found.values()):
        _refuse_scheme(module)
    return found


def _refuse_scheme(module: Any) -> None:
    module.weight.fail("belongs to an expert, and experts take only schemes that a Float8Tensor holds")


def _check_alike(first: Any, name: str, module: Any, dense: dict[str, Stored], stack: Stack) -> None:
    if module is None:
        fault = "is dense, and one weight cannot be both" if f"{name}.weight" in dense else "is missing"
        first.weight.fail(f"is a float8 part of {stack.key}, but {name}.weight {fault}")
    if f"{name}.bias" in dense:
        module.weight.fail(f"has a bias, for which {stack.key} has no place")
    if module.weight.shape != stack.layer_shape:
        module.weight.fail(f"has shape {list(module.weight.shape)}, but config.json means {list(stack.layer_shape)}")
    if {key: part.spec for key, part in module.parts.items()} != {key: part.spec for key, part in first.parts.items()}:
        module.weight.fail(f"has another scheme than {first.weight.name}, and {stack.key} can have only one")


def dense_experts(
    slots: Iterable[WeightSlot], tensors: dict[str, Stored], meta_model: MetaModel, config: Config
) -> dict[str, DenseExperts]:
    """Those of `slots` that the files hold expert by expert or as one stack, by their stack's key."""
    wanted = {slot.key for slot in slots if slot.is_experts and "weight" in config._specs}
    sources: dict[str, list[Stored]] = {}
    for name, stored in tensors.items():
        if (key := meta_model.key_of(name)[0]) in wanted:
            sources.setdefault(key, []).append(stored)  # type: ignore[arg-type]
    found = {
        key: _dense(meta_model.stacks[key], stored, meta_model, config._specs["weight"])
        for key, stored in sources.items()
    }
    return {key: stack for key, stack in found.items() if stack is not None}


def _dense(stack: Stack, sources: list[Stored], meta_model: MetaModel, spec: Float8Spec) -> DenseExperts | None:
    slot, first, by_name = stack.slot, sources[0], {stored.name: stored for stored in sources}
    if len(sources) == 1 and (transposes := _loads_transposed(first, slot, meta_model)) is not None:
        layers = matrices_in(first, slot.is_transposed != transposes, len(stack.leaves))
        return DenseExperts(stack, layers, slot.module_name, [first.name], spec)
    place = stack_holding(first.name.removesuffix(".weight"), meta_model.stacks, meta_model.key_of)
    if place is None or stack.converter is None:
        return None
    names = [[f"{name}.weight" for name in sections] for sections in stack.names(place[1])]
    is_complete = by_name.keys() == {name for sections in names for name in sections}
    if not is_complete or any(stored.shape != stack.layer_shape for stored in sources):
        return None
    layers = [[by_name[name] for name in sections] for sections in names]
    return DenseExperts(stack, layers, place[1], list(by_name), spec)


def _loads_transposed(stored: Stored, slot: WeightSlot, meta_model: MetaModel) -> bool | None:
    """Whether transformers transposes each expert of a whole stack. None if it does anything else."""
    converter = meta_model.converter_of(stored.name)
    if converter is None:
        return False if stored.shape == slot.shape else None
    step, *others = converter.operations
    if others or type(step).__name__ != TRANSPOSING_STEP or {step.dim0, step.dim1} != {1, 2}:
        return None
    if step.check_dims and stored.shape == slot.shape:
        return False
    return True if stored.shape == (slot.shape[0], slot.shape[2], slot.shape[1]) else None
