"""Setting static scales from the activations of sample batches."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import Any, Literal

import torch
from torch import nn

from .._torch import tree_map_only
from ..core import numerics
from ..core.grid import WHOLE, Axis
from ..core.scheme import ATTENTION_PARTS
from ..models.attention import observing_attention
from ..models.slots import check_model, device_of, expert_slots, local_part
from ..models.tables import IN_PLACE_EXPERTS
from ..nn.base import ManagedLayer
from ..nn.quantizer import Float8Quantizer, cell_range, fit_range
from ..ops.static_scale import observer
from ..tensor import Float8Tensor
from . import parts
from .report import grouped_names


class _Statistic:
    """The amax of each batch, combined over the batches. It is negative where no value was seen."""

    def __init__(
        self, name: str = "", freeze: Callable[[torch.Tensor], None] = lambda total: None, total: Any = None
    ) -> None:
        self.name, self.freeze, self.total = name, freeze, total
        self._in_batch: torch.Tensor | None = None

    def add(self, magnitudes: torch.Tensor) -> None:
        self._in_batch = magnitudes if self._in_batch is None else torch.maximum(self._in_batch, magnitudes)

    def end_batch(self, rate: float | None) -> None:
        latest, self._in_batch = self._in_batch, None
        if self.total is None or latest is None:
            self.total = latest if self.total is None else self.total
        elif rate is None:
            self.total = torch.maximum(self.total, latest)
        else:  # An expert's average moves only in the batches that reach it.
            is_unseen = torch.minimum(self.total, latest) < 0
            self.total = torch.where(is_unseen, torch.maximum(self.total, latest), self.total.lerp(latest, rate))


def calibrate_(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    observer: Literal["minmax", "moving_average"] = "minmax",
    averaging_constant: float = 0.01,
) -> None:
    """Run `batches` through the model, and set every static scale from what it saw. After an error, none is changed.

    Args:
        model: One that was quantized with `Float8StaticConfig`, or with a scheme that has static activations.
        batches: Each is a tensor, a tuple of arguments or a mapping of keywords. They are moved to the model's device.
        observer: "minmax" covers every value seen. "moving_average" follows each batch's extremes, and clips outliers.
        averaging_constant: How far the moving average goes towards each new batch.
    """
    check_model(model)
    if isinstance(batches, torch.Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be an iterable of batches, not a {type(batches).__name__}; for one, pass [batch]"
        )
    if observer not in ("minmax", "moving_average"):
        raise ValueError(f'observer must be "minmax" or "moving_average"; got {observer!r}')
    if not isinstance(averaging_constant, Real) or not 0 < averaging_constant <= 1:
        raise ValueError(f"averaging_constant must be above 0 and at most 1; got {averaging_constant!r}")

    with ExitStack() as stack:
        inputs, ranges = _WeightInputs(model, stack), _watch_quantizers(model, stack)
        if not inputs.by_storage and not ranges:
            raise ValueError("This model has no static scales; call quantize_(model, Float8StaticConfig()) first")
        for context in torch.no_grad(), _evaluating(model), torch.compiler.set_stance("force_eager"):
            stack.enter_context(context)
        count = 0
        for batch in batches:
            _run(model, batch)
            count += 1
            for statistic in (*inputs.by_storage.values(), *ranges):
                statistic.end_batch(float(averaging_constant) if observer == "moving_average" else None)
    statistics = inputs.by_weight() + ranges
    _check(statistics, count)
    for statistic in statistics:
        with torch.inference_mode(False), torch.no_grad():  # Else no later load could write to the new buffers.
            statistic.freeze(statistic.total)
    for module in model.modules():
        if isinstance(module, ManagedLayer):
            module.after_calibrate_()


def _run(model: nn.Module, batch: Any) -> None:
    device = device_of(model)
    batch = tree_map_only(torch.Tensor, lambda t: t.to(device), dict(batch) if isinstance(batch, Mapping) else batch)
    if isinstance(batch, dict):
        model(**batch)
    elif isinstance(batch, tuple | list):
        model(*batch)
    elif isinstance(batch, torch.Tensor):
        model(batch)
    else:
        raise TypeError(f"A batch must be a tensor, a tuple or a mapping, not a {type(batch).__name__}; tokenize text")


def _check(statistics: list[_Statistic], batches: int) -> None:
    if not batches:
        raise ValueError("batches is empty; calibration needs at least one")
    way_out = "or take their static scales away, with quantize_(model, Float8DynamicConfig(targets=[...]))"
    faults: dict[str, Callable[[Any], Any]] = {
        f"No batch reached {{}}. Add batches that do, {way_out}": lambda total: total is None,
        "{} met NaN or infinity. Repair the model or the batches": lambda total: not total.isfinite().all(),
        f"{{}} met only zeros. Add other batches, {way_out}": lambda total: not (total > 0).any(),
    }
    for message, has_fault in faults.items():
        if names := [statistic.name for statistic in statistics if has_fault(statistic.total)]:
            raise ValueError(f"{message.format(', '.join(grouped_names(names)))}. No scale was changed.")


def _without_zeros(amax: torch.Tensor) -> torch.Tensor:
    """A group that was always zero would saturate at once, so it takes the others' range, as does an idle expert."""
    return torch.where(amax <= 0, amax.max(), amax)


class _WeightInputs:
    """The GEMMs are watched, because attention layers and fused ones use a weight without calling its module.

    A product may take a view of a weight, and weights may share memory. So each storage of scales has one statistic.
    """

    def __init__(self, model: nn.Module, stack: ExitStack) -> None:
        self.by_storage: dict[torch.UntypedStorage, _Statistic] = {}
        self._scales: dict[str, tuple[torch.Tensor, torch.dtype]] = {}
        self._others: list[weakref.ref[torch.UntypedStorage]] = []
        for name, parameter in model.named_parameters():
            weight = local_part(parameter)
            if not isinstance(weight, Float8Tensor) or weight.activation is None or weight.activation_scale is None:
                continue
            if weight is not parameter or weight.is_meta:
                raise ValueError(f"{name} is sharded, offloaded or not loaded; calibrate while the model is whole")
            self._scales[name.removesuffix(".weight")] = weight.activation_scale, weight.activation.dtype
            self.by_storage[weight.activation_scale.untyped_storage()] = _Statistic()
        for slot in expert_slots(model):  # Other implementations multiply by copies of the experts.
            config: Any = getattr(slot.module, "config", None)
            if (chosen := getattr(config, "_experts_implementation", None)) not in (None, *IN_PLACE_EXPERTS):
                stack.callback(setattr, config, "_experts_implementation_internal", chosen)
                config._experts_implementation_internal = "eager"
        stack.callback(observer.reset, observer.set(self._observe))

    def _observe(self, x: torch.Tensor, scale: torch.Tensor, groups: Axis) -> None:
        if (storage := scale.untyped_storage()) not in self.by_storage:
            self._others.append(weakref.ref(storage))
        elif len(x):
            amax = scale.new_full([storage.nbytes() // scale.itemsize], -1)
            _placed_like(scale, amax).copy_(numerics.cell_amax(x, (Axis(WHOLE), groups))[0])
            self.by_storage[storage].add(amax)

    def by_weight(self) -> list[_Statistic]:
        """A weight that is no parameter keeps its own scale. One that did not outlive the batches was a copy."""
        if any(storage() is None for storage in self._others):
            raise ValueError(
                "The model multiplies by a copy of a static weight, such as weight[indices] or weight.to(dtype), whose "
                "input cannot be traced to that weight. Use the weight itself or a slice of it, or give that layer a "
                "dynamic config. No scale was changed."
            )
        statistics = []
        for name, (scale, dtype) in self._scales.items():
            total = self.by_storage[scale.untyped_storage()].total
            own = None if total is None or (_placed_like(scale, total) < 0).all() else _placed_like(scale, total)
            statistics.append(_Statistic(name, functools.partial(_set_scale, scale, dtype), own))
        return statistics


def _set_scale(scale: torch.Tensor, dtype: torch.dtype, amax: torch.Tensor) -> None:
    with torch.inference_mode(scale.is_inference()):
        scale.copy_(numerics.scale_for(_without_zeros(amax), dtype))


def _placed_like(scale: torch.Tensor, flat: torch.Tensor) -> torch.Tensor:
    return flat.as_strided(scale.shape, scale.stride(), scale.storage_offset())


def _watch_quantizers(model: nn.Module, stack: ExitStack) -> list[_Statistic]:
    statistics, attention = [], {}
    for name, module in model.named_modules():
        waiting = {
            part: quantizer
            for part, quantizer in parts.quantizers_of(module).items()
            if not quantizer.spec.dynamic and not (part == "weight" and quantizer.is_set)
        }
        for part, quantizer in waiting.items():
            watch = _watch_order if part == "weight" else _watch_range
            statistics.append(watch(f"the {part} of {name or 'the model'}", module, quantizer))
            stack.callback(setattr, quantizer, "observe", None)
        if waiting.keys() & set(ATTENTION_PARTS):
            attention[name or "The model"] = module
    stack.enter_context(observing_attention(attention))
    return statistics


def _watch_range(name: str, module: nn.Module, quantizer: Float8Quantizer) -> _Statistic:
    def freeze(extremes: torch.Tensor) -> None:
        is_dead = extremes.amax(0) == 0
        below, above = extremes.masked_fill(is_dead, extremes.max())
        quantizer.set_(*fit_range(below, above, quantizer.spec))

    def observe(matrix: torch.Tensor) -> None:
        if matrix.numel():
            statistic.add(torch.stack(cell_range(matrix, quantizer.spec, quantizer.part)))

    statistic, quantizer.observe = _Statistic(name, freeze), observe
    return statistic


def _watch_order(name: str, module: Any, quantizer: Float8Quantizer) -> _Statistic:
    def observe(matrix: torch.Tensor) -> None:
        if matrix.numel():
            statistic.add(matrix.float().square().mean(0))

    statistic, quantizer.observe = _Statistic(name, module.encode_), observe
    return statistic


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, was_training in modes:
            module.training = was_training
