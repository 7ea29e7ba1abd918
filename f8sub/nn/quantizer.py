"""Simulating in plain torch what no Float8Tensor holds: zero points, column orders and activations outside a GEMM."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..core import numerics
from ..core.formats import FORMATS, SMALLEST_SCALE
from ..core.grid import Grid
from ..core.scheme import ATTENTION_PARTS, LAYER_PARTS, Float8Spec, QuantParams, axes_of, rule_of, stored_shape
from ..ops.static_scale import for_format


class Float8Quantizer(nn.Module):
    """Rounds one part of a layer to float8, and back. `shape` is that of the part as a matrix; see `axes_of`."""

    scale: Any
    zero_point: Any
    g_idx: Any
    is_bound = False  # Whether its attention module is known to have the hook `bind_cache_scales`.

    def __init__(self, name: str, part: QuantParams, shape: Sequence[int], device: torch.device) -> None:
        super().__init__()
        self.part, self.spec = name, part.spec
        self.is_set = bool(part.spec.dynamic) or part.scale is not None
        self.observe: Callable[[torch.Tensor], None] | None = None  # While it is set, nothing is rounded.
        is_stored, cells = not part.spec.dynamic, stored_shape(part.spec, name, shape)
        unset = {
            "scale": torch.zeros(cells, dtype=torch.float32) if is_stored else None,
            "zero_point": torch.zeros(cells, dtype=torch.float32) if is_stored and not part.spec.symmetric else None,
            "g_idx": torch.zeros(shape[1], dtype=torch.int32) if part.spec.actorder else None,
        }
        for key, default in unset.items():
            tensor = default if getattr(part, key) is None else getattr(part, key)
            self.register_buffer(key, None if tensor is None else tensor.to(device))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        matrix = x.detach().reshape(-1, x.shape[-1])
        if self.observe is not None:
            self.observe(matrix)
            return x
        self.check_is_set()
        stored = self.scale, self.zero_point
        scale, zero = fit_range(*cell_range(matrix, self.spec, self.part), self.spec) if self.spec.dynamic else stored
        rounded = self.decode(self.encode(matrix, scale, zero), scale, zero, x.dtype).view(x.shape)
        return rounded + (x - x.detach()) if x.requires_grad else rounded  # Gradients pass straight through.

    def encode(self, matrix: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor | None) -> torch.Tensor:
        scaled = matrix.float() * self._spread(numerics.reciprocal(scale, rule_of(self.spec)), matrix.shape)
        scaled = scaled if zero is None else scaled + self._spread(zero, matrix.shape)
        largest = FORMATS[self.spec.dtype].largest
        return torch.where(matrix.isfinite(), scaled.clamp(-largest, largest), torch.nan).to(self.spec.dtype)

    def decode(
        self, codes: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor | None, dtype: torch.dtype
    ) -> torch.Tensor:
        values = codes.float() if zero is None else codes.float() - self._spread(zero, codes.shape)
        return numerics.saturated(values * self._spread(scale.float(), codes.shape), dtype)

    def _spread(self, stored: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        axes = axes_of(self.spec, self.part)
        cells = stored.reshape(Grid(axes).scale_shape(shape))
        return numerics.spread(cells, shape, axes) if self.g_idx is None else cells.index_select(1, self.g_idx)

    def check_is_set(self) -> None:
        if not self.is_set:
            raise RuntimeError(
                f"This layer's static {self.part} scale is not set yet. Run f8sub.calibrate_(model, batches), or load "
                "a calibrated state dict."
            )

    def set_(self, scale: torch.Tensor, zero: torch.Tensor | None) -> None:
        shape = (-1, 1, 1) if self.spec.strategy == "attn_head" else self.scale.shape
        self.scale, self.zero_point = scale.reshape(shape), None if zero is None else zero.reshape(shape)
        self.is_set = True

    def _apply(self, fn: Any, *args: Any, **kwargs: Any) -> "Float8Quantizer":
        """Scales stay float32 in a model of any dtype, so they travel as integers."""

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            bits = fn(tensor.view(torch.int32))
            return bits.view(tensor.dtype) if bits.dtype == torch.int32 else tensor.to(bits.device)  # Module.type

        return super()._apply(moved, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if self.scale is not None and f"{prefix}scale" in state_dict and not self.scale.is_meta:
            self.is_set = bool(self.scale.any())

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        if self.part in ATTENTION_PARTS and not self.spec.dynamic and not self.is_bound:
            _await_upgrade(self)

    def extra_repr(self) -> str:
        return repr(self.spec)


def cell_range(matrix: torch.Tensor, spec: Float8Spec, part: str) -> tuple[torch.Tensor, torch.Tensor]:
    """How far each cell reaches below zero, and above it."""
    axes = axes_of(spec, part)
    return numerics.cell_amax(matrix.clamp(max=0), axes), numerics.cell_amax(matrix.clamp(min=0), axes)


def fit_range(below: torch.Tensor, above: torch.Tensor, spec: Float8Spec) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The scale and zero point for a `cell_range`. A zero point is itself a code, so that zero stays exact."""
    if spec.symmetric:
        return numerics.scale_for(torch.maximum(below, above), spec.dtype, rule_of(spec)), None
    largest = FORMATS[spec.dtype].largest
    scale = numerics.scale_for(below / 2 + above / 2, spec.dtype)
    zero = torch.where(scale > SMALLEST_SCALE, below / scale - largest, 0)
    return scale, zero.clamp(-largest, largest).to(spec.dtype).float()


Quantizers = dict[str, Float8Quantizer]


def quantizers_of(module: nn.Module, parts: Sequence[str] = (*LAYER_PARTS, *ATTENTION_PARTS)) -> Quantizers:
    children = {part: module._modules.get(f"{part}_quantizer") for part in parts}
    return {part: child for part, child in children.items() if isinstance(child, Float8Quantizer)}


def static_qkv_quantizers(attention: nn.Module) -> Quantizers:
    return {part: q for part, q in quantizers_of(attention, ATTENTION_PARTS).items() if not q.spec.dynamic}


def fits_cache(quantizer: Float8Quantizer) -> bool:
    """Whether its scales suit a cache's codes, which have no zero point and e4m3's range."""
    return quantizer.spec.symmetric and quantizer.spec.dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def cache_scale(quantizer: Float8Quantizer | None, heads: int, code_dtype: torch.dtype) -> torch.Tensor | None:
    """None means dynamic scales, which also stand in for those that do not fit."""
    if quantizer is None or not fits_cache(quantizer):
        return None
    if quantizer.scale.numel() not in (1, heads):
        raise ValueError(
            f"This layer has {quantizer.scale.numel()} stored {quantizer.part} scales, and caches {heads} heads. For a "
            'model whose heads are sharded, calibrate with attention="tensor".'
        )
    return for_format(quantizer.scale.contiguous(), quantizer.spec.dtype, code_dtype)


class TakesScales:
    """A KV cache that can use an attention module's static scales."""

    def with_scales(self, layer_idx: int | None, quantizers: Quantizers) -> "TakesScales":
        """A view of this cache whose updates of that layer use these quantizers."""
        raise NotImplementedError


def bind_cache_scales(
    attention: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """A pre-hook that gives one call a view of the cache with this module's scales, and changes nothing in the cache.

    transformers tells a cache only a layer's index. Saved models name this hook, so it cannot move.
    """
    scales = getattr(attention, "layer_idx", None), static_qkv_quantizers(attention)

    def bound(argument: object) -> object:
        return argument.with_scales(*scales) if isinstance(argument, TakesScales) else argument

    return tuple(bound(argument) for argument in args), {name: bound(argument) for name, argument in kwargs.items()}


def update_hook_(attention: nn.Module) -> None:
    """Leave the module with `bind_cache_scales` if it has static q, k or v scales, and else without it."""
    for key in [key for key, hook in attention._forward_pre_hooks.items() if hook is bind_cache_scales]:
        del attention._forward_pre_hooks[key], attention._forward_pre_hooks_with_kwargs[key]
    if quantizers := static_qkv_quantizers(attention):
        attention.register_forward_pre_hook(bind_cache_scales, with_kwargs=True)
    for quantizer in quantizers.values():
        quantizer.is_bound = True
        _unbound.discard(quantizer)


_unbound: weakref.WeakSet[Float8Quantizer] = weakref.WeakSet()
_searched: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_upgrade_handles: list[RemovableHandle] = []


def _await_upgrade(quantizer: Float8Quantizer) -> None:
    """An old pickle may lack `bind_cache_scales`. A quantizer cannot reach its parent, but torch's global hook can."""
    _unbound.add(quantizer)
    _searched.clear()
    if not _upgrade_handles:
        _upgrade_handles.append(nn.modules.module.register_module_forward_pre_hook(upgrade_old_pickles))


def upgrade_old_pickles(model: nn.Module, args: tuple[object, ...]) -> None:
    """A global pre-hook that completes an old model at its first call. It reads no tensor, and leaves when done."""
    if torch.compiler.is_compiling():
        return
    if isinstance(model, Hashable) and model not in _searched:  # Other models must not pay for a search on each call.
        _searched.add(model)
        for module in model.modules():
            if any(quantizer in _unbound for quantizer in static_qkv_quantizers(module).values()):
                update_hook_(module)
    while _upgrade_handles and not _unbound:
        _upgrade_handles.pop().remove()
