"""Telling which layers a product belongs to, from where its codes lie in memory.

The running module cannot tell that: a compiled graph calls none, and a fused one multiplies by several layers' weights.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from ..core.formats import DENSE_DTYPES
from ..models.attention_switch import min_tokens_of
from ..models.slots import local_part
from ..tensor import Float8Tensor
from .calls import running_modules


class Layer(NamedTuple):
    """A line of the report."""

    name: str
    owner: Hashable = None  # Tells apart the layers of two models that were not given.
    has_original: bool = False


class Piece(NamedTuple):
    """The rows of a product's weight that belong to one layer."""

    layer: Layer
    rows: slice
    view: Hashable  # Equal for the same part of that layer's weight.
    original: torch.Tensor | None = None


class _Stored(NamedTuple):
    """Where a weight's codes lie in their storage. It holds no tensor, so that the weight can be freed."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, codes: torch.Tensor) -> "_Stored":
        return cls(int(codes.storage_offset()), tuple(codes.shape), codes.stride())

    @property
    def end(self) -> int:
        return self.start + 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def has_gaps(self) -> bool:
        return self.end - self.start != torch.Size(self.shape).numel()

    def rows_within(self, weight: "_Stored") -> range:
        """The rows of this matrix that are part of `weight`."""
        count, step = self.shape[0], self.strides[0]
        if weight.has_gaps:  # They may hold another layer's codes.
            return range(count if (self.start, self.end) == (weight.start, weight.end) else 0)
        first_end = self.end - (count - 1) * step
        if step == 0:
            return range(count if weight.start <= self.start and first_end <= weight.end else 0)
        return range(max(0, -((self.start - weight.start) // step)), min(count, (weight.end - first_end) // step + 1))


class _Held(NamedTuple):
    layer: Layer
    stored: _Stored
    original: torch.Tensor | None


class Weights:
    def __init__(self, model: nn.Module | None, original: nn.Module | Mapping[str, torch.Tensor] | None) -> None:
        self._model = model
        self._originals = {} if model is None else _originals(model, original)
        self._held: weakref.WeakKeyDictionary[torch.UntypedStorage, list[_Held]] = weakref.WeakKeyDictionary()
        self._numbers: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._next_number = itertools.count(1)

    def pieces(self, codes: torch.Tensor) -> Iterator[Piece]:
        """The pieces cover the matrix `codes`. A fused GEMM has several."""
        codes = codes if codes.untyped_storage() in self._held else _expert_copied_to(codes)
        storage, matrix, done = codes.untyped_storage(), _Stored.of(codes), 0
        if storage not in self._held:  # Also after the model has moved, or a weight was brought back from offloading.
            self._look_through_models()
        found = [(matrix.rows_within(held.stored), held) for held in self._held.get(storage, [])]
        for rows, (layer, stored, original) in sorted(found, key=lambda pair: (pair[0].start, -len(pair[0]))):
            if rows and rows.start == done:
                view = _Stored.of(codes[done : rows.stop])
                view = view._replace(start=view.start - stored.start)
                dense = None if original is None else _same_view(original, stored, view)
                yield Piece(layer, slice(done, rows.stop), view, dense)
                done = rows.stop
        if done < len(codes):
            yield Piece(self._unheld_layer(codes), slice(done, None), _Stored.of(codes[done:]))

    def _look_through_models(self) -> None:
        for model in [*running_modules()[:1], *([] if self._model is None else [self._model])]:
            keys_at = defaultdict(list)
            for key, weight in _float8_weights(model):
                keys_at[weight.qdata.untyped_storage(), _Stored.of(weight.qdata)].append(key)
            found = defaultdict(list)
            for (storage, stored), keys in keys_at.items():  # Tied weights have several keys.
                given = [self._originals[key] for key in keys if model is self._model and key in self._originals]
                name = " = ".join(self._name(model, key) for key in keys)
                found[storage].append(_Held(Layer(name, id(model), bool(given)), stored, given[0] if given else None))
            self._held.update(found if model is self._model else {s: found[s] for s in found if s not in self._held})

    def _name(self, model: nn.Module, key: str) -> str:
        """The name is that in `quantize_`'s report. A model that was not given is named by its class."""
        kind, path = type(getattr(model, "_orig_mod", model)).__name__, f".{key}".removesuffix(".weight")
        return (path[1:] or kind) if model is self._model else kind + path.rstrip(".")

    def _unheld_layer(self, codes: torch.Tensor) -> Layer:
        """Name a weight that no model holds: a copy that a module made of its own, or a bare tensor."""
        storage, size, running = codes.untyped_storage(), "×".join(map(str, codes.shape)), running_modules()
        if running and any("." not in key for key, _ in _float8_weights(running[-1])):
            for model in [*([] if self._model is None else [self._model]), running[0]]:
                for name, module in model.named_modules():
                    if module is running[-1]:
                        return Layer(self._name(model, uncompiled(f"{name}.<{size} copy>".lstrip("."))), id(model))
        if storage not in self._numbers:
            self._numbers[storage] = next(self._next_number)
        return Layer(f"weight {self._numbers[storage]} ({size})")


def _expert_copied_to(codes: torch.Tensor) -> torch.Tensor:
    """The running module's expert that has these codes, or else `codes`. Decoding gathers a copy for each token."""
    wanted = codes.view(torch.uint8)
    for stack in (weight.qdata for module in running_modules()[-1:] for _, weight in _float8_weights(module)):
        for experts in (stack, stack.mT) if stack.dim() == 3 and stack.device == codes.device else ():
            if experts.shape[1:] == codes.shape:
                raw = experts.view(torch.uint8)
                for index in (raw[:, 0] == wanted[0]).all(1).nonzero().flatten().tolist():
                    if torch.equal(raw[index], wanted):
                        return experts[index]
    return codes


def uncompiled(key: str) -> str:
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def _tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    return itertools.chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))


def _float8_weights(model: nn.Module) -> Iterator[tuple[str, Float8Tensor]]:
    for key, tensor in _tensors(model):
        if isinstance(weight := local_part(tensor), Float8Tensor):
            yield uncompiled(key), weight


def _originals(model: nn.Module, original: nn.Module | Mapping[str, torch.Tensor] | None) -> dict[str, torch.Tensor]:
    """The dense form of as many of the model's float8 weights as `original` has."""
    weights = dict(_float8_weights(model))
    if not weights and any(min_tokens_of(module) is not None for module in model.modules()):
        return {}
    if not weights:
        raise ValueError(f"This {type(model).__name__} has no float8 weight; call quantize_ before verify")
    if original is None:
        return {}
    given = dict(_tensors(original)) if isinstance(original, nn.Module) else original
    found = {name: local_part(given[key]) for key in given if (name := uncompiled(str(key))) in weights}
    if not found:
        raise ValueError(f"original has none of the model's float8 weights, such as {next(iter(weights))!r}")
    for key, dense in found.items():
        if type(dense) not in (torch.Tensor, nn.Parameter) or dense.dtype not in DENSE_DTYPES or dense.is_meta:
            raise ValueError(f"original has no dense values for {key}; take model.state_dict() before quantize_")
        if dense.shape != weights[key].shape:
            raise ValueError(
                f"{key} is {tuple(dense.shape)} in original and {tuple(weights[key].shape)} in the model; give the "
                "weights that it was quantized from, sharded in the same way"
            )
    return {key: dense.detach() for key, dense in found.items()}


def _same_view(original: torch.Tensor, stored: _Stored, view: _Stored) -> torch.Tensor:
    """What `view` would hold if `original` lay in memory as the codes do."""
    if len(stored.shape) > 2 and (step := stored.strides[0]) == torch.Size(stored.shape[1:]).numel():
        index, start = divmod(view.start, step)
        if view.end <= (index + 1) * step:  # Copy one expert, if any, and not all.
            expert = _Stored(0, stored.shape[1:], stored.strides[1:])
            return _same_view(original[index], expert, view._replace(start=start))
    if original.stride() != stored.strides:
        original = original.new_empty_strided(stored.shape, stored.strides, device="cpu").copy_(original)
    return original.as_strided(view.shape, view.strides, original.storage_offset() + view.start)
