"""The tensor class: what it holds, and how torch reaches its op tables."""

import copy
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .. import ops
from .._torch import (
    DisableTorchFunctionSubclass,
    forbid_data_access,
    is_functional,
    is_traceable_wrapper_subclass_type,
    make_wrapper_subclass,
    never_compile,
    share_static_address,
    tree_map,
    unwrap_inputs_quickly,
)
from ..core import formats, hardware, numerics
from ..core.granularity import Granularity, PerRow, grid_for
from ..core.grid import Axis, Grid
from ..core.specs import ActivationSpec, Float8MMConfig, MxRule, ScaleRule, check_mx_rule
from . import aliases, dispatch, signatures, tracing
from .address import Address, refuse_reading
from .checks import check_per_dimension, checked_activation_scale, checked_grid, checked_mx_rule, checked_settings

_PER_ROW = PerRow()
_ABSENT: Any = None


class StaticScale(NamedTuple):
    """A weight holds this for its input. `static_scales` says how it follows the weight through ops."""

    scale: torch.Tensor  # [cells], or [experts, cells].
    grid: Grid  # One axis, along K.


class Float8Tensor(torch.Tensor):
    """Float8 codes and scales that stand for the dense tensor `code * scale`.

    Args:
        qdata: The codes.
        scale: One float32, or MX's float8_e8m0fnu, for each block, with as many dimensions as `qdata`. Edge blocks
            may be short.
        block_size: One int for each dimension.
        dtype: The dtype of the dense tensor that this one stands for.
        block_offset: For each dimension, how far into its block the first element lies.
        activation: How products cast their dense operand: the `activation` of a config or of another
            Float8Tensor. None leaves it dense.
        activation_scale: With a static `activation`, its float32 scale: one, or one for each group along K. A 3-D
            weight may have a row of them for each expert. Without it the scale is unset, until `calibrate_` or a
            write sets it.
        mm_config: How products are computed.
        mx_rule: How a dense write chooses MX scales: "ceil" or "floor". By default as `activation` does, or "ceil".
    """

    qdata: torch.Tensor
    scale: torch.Tensor
    activation: ActivationSpec | None
    mm_config: Float8MMConfig
    activation_scale: torch.Tensor | None
    mx_rule: MxRule | None  # None for float32 scales.
    _grid: Grid
    _activation_grid: Grid | None
    _whole: tuple[torch.Tensor, torch.Tensor, Grid] | None = None  # What a view shares MX scales with. See `fitting`.

    def __new__(
        cls,
        qdata: torch.Tensor,
        scale: torch.Tensor = _ABSENT,
        block_size: Sequence[int] = _ABSENT,
        dtype: torch.dtype = torch.float32,
        *,
        block_offset: Sequence[int] | None = None,
        activation: ActivationSpec | None = None,
        activation_scale: torch.Tensor | None = None,
        mm_config: Float8MMConfig | None = None,
        mx_rule: MxRule | None = None,
        requires_grad: bool = False,
    ) -> "Float8Tensor":
        if isinstance(qdata, Float8Tensor) and scale is None and block_size is None:
            # accelerate remakes a parameter as `type(parameter)(value, requires_grad=...)`.
            return torch.nn.Parameter(qdata, requires_grad)  # type: ignore[return-value]
        grid = checked_grid(qdata, scale, block_size, block_offset)
        qdata, scale = native_codes(qdata.detach(), scale.detach())
        settings = checked_settings(dtype, activation, mm_config)
        tensor = fresh(qdata, scale, grid, *settings, activation_scale, mx_rule=mx_rule)
        return tensor.requires_grad_() if requires_grad else tensor  # type: ignore[return-value]

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    @classmethod
    def from_hp(
        cls,
        tensor: torch.Tensor,
        granularity: Granularity = _PER_ROW,
        *,
        float8_dtype: torch.dtype = torch.float8_e4m3fn,
        activation: ActivationSpec | None = None,
        mm_config: Float8MMConfig | None = None,
        mx_rule: MxRule | None = None,
    ) -> "Float8Tensor":
        """Quantize a high-precision tensor. With an `mx_rule`, the scales are MX's one-byte powers of two."""
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"from_hp takes a torch.Tensor, not {type(tensor).__name__}")
        if isinstance(tensor, Float8Tensor):
            raise ValueError("This tensor is already quantized; to quantize it again, call dequantize() first")
        formats.check_code_dtype(float8_dtype, "float8_dtype")
        check_mx_rule(mx_rule)
        settings = checked_settings(tensor.dtype, activation, mm_config)
        grid = grid_for(granularity, tensor.dim())
        blocks = [axis.block for axis in grid.axes]
        codes, scale = native_codes(*ops.quantize(tensor.detach(), blocks, float8_dtype, mx_rule))
        return fresh(codes, scale, grid, *settings, mx_rule=mx_rule)

    @classmethod
    def empty(
        cls,
        size: Sequence[int],
        granularity: Granularity = _PER_ROW,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        float8_dtype: torch.dtype = torch.float8_e4m3fn,
        activation: ActivationSpec | None = None,
        mm_config: Float8MMConfig | None = None,
        mx_rule: MxRule | None = None,
    ) -> "Float8Tensor":
        """Return a destination for `copy_`. It reads as zeros, and the first write to each block sets its scale."""
        if not isinstance(size, list | tuple) or not all(isinstance(n, int | torch.SymInt) and n >= 0 for n in size):
            raise ValueError(f"size must be a tuple of ints ≥ 0; got {size!r}")
        dtype = dtype or torch.get_default_dtype()
        formats.check_code_dtype(float8_dtype, "float8_dtype")
        check_mx_rule(mx_rule)
        settings = checked_settings(dtype, activation, mm_config)
        grid = grid_for(granularity, len(size))
        scale = torch.zeros(grid.scale_shape(size), dtype=torch.float32, device=device)
        codes = scale.new_zeros(tuple(size), dtype=hardware.dtype_on(scale.device, float8_dtype))
        return fresh(codes, scale.to(ScaleRule(mx_rule=mx_rule).scale_dtype), grid, *settings, mx_rule=mx_rule)

    @property
    def block_size(self) -> tuple[int, ...]:
        """For each dimension, how many neighbouring elements share a scale."""
        return self._grid.block_size(self.qdata.shape)

    @property
    def block_offset(self) -> tuple[int, ...]:
        """For each dimension, how far into its block the first element lies."""
        return self._grid.block_offset

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Return the dense tensor, computed in float32 and rounded to `dtype` (by default this tensor's)."""
        dtype = dtype or self.dtype
        formats.check_dense_dtype(dtype, "dtype")
        return numerics.dequantize(self.qdata, self.scale, self._grid.axes, dtype)

    def refine(self, block_size: Sequence[int]) -> "Float8Tensor":
        """Return a copy with the same values and smaller blocks, each of which lies inside one present block."""
        shape = self.qdata.shape
        check_per_dimension(block_size, "block_size", shape, smallest=1)
        axes = []
        for axis, size, block in zip(self._grid.axes, shape, block_size, strict=True):
            if (refined := axis.refined(size, int(block))) is None:
                raise ValueError(
                    f"Cannot refine blocks of {self.block_size} to {tuple(block_size)}: each new size must divide the "
                    "present one. A size of 1 always works."
                )
            axes.append(refined)
        scale = numerics.regrid(formats.movable(self.scale), shape, self._grid.axes, axes)
        return self._owning(self.qdata.clone(), scale.clone(), Grid(tuple(axes)))

    # torch asks these of every weight on every compiled call, and `__torch_function__` would triple their cost.
    def size(self, dim: Any = None) -> Any:
        with DisableTorchFunctionSubclass():
            return super().size() if dim is None else super().size(dim)

    def stride(self, dim: Any = None) -> Any:
        with DisableTorchFunctionSubclass():
            return super().stride() if dim is None else super().stride(dim)

    @property
    def _static(self) -> StaticScale | None:
        if self.activation_scale is None or self._activation_grid is None:
            return None
        return StaticScale(self.activation_scale, self._activation_grid)

    def _static_through(self, op: Callable[[torch.Tensor], torch.Tensor]) -> StaticScale | None:
        static = self._static
        return None if static is None else StaticScale(op(static.scale), static.grid)

    @property
    def _inner_tensors(self) -> list[torch.Tensor]:
        return [self.qdata, self.scale] + ([] if self.activation_scale is None else [self.activation_scale])

    def _like(
        self,
        qdata: torch.Tensor,
        scale: torch.Tensor,
        grid: Grid,
        dtype: torch.dtype | None = None,
        static: StaticScale | None = None,
    ) -> "Float8Tensor":
        """The result has other codes and scales, and this tensor's settings. By default it aliases the static scale."""
        static = static or self._static_through(torch.ops.aten.alias.default)
        settings = dtype or self.dtype, self.activation, self.mm_config, static
        return wrap(qdata, scale, grid, *settings, mx_rule=self.mx_rule)

    def _owning(
        self,
        qdata: torch.Tensor,
        scale: torch.Tensor,
        grid: Grid,
        dtype: torch.dtype | None = None,
        static: StaticScale | None = None,
    ) -> "Float8Tensor":
        """This is `_like` for new, unshared codes and scales, which may be `movable`. It copies the static scale."""
        if (static := static or self._static) is not None:
            static = StaticScale(static.scale.to(qdata.device, copy=True), static.grid.unshared())
        scale = formats.stored(_laid_out_like(qdata, formats.movable(scale)), self.scale.dtype)
        return self._like(qdata, scale, grid.unshared(), dtype, static)

    def __repr__(self) -> str:  # type: ignore[override]
        offset = f", block_offset={self.block_offset}" if any(self.block_offset) else ""
        mx = f", mx_rule={self.mx_rule!r}" if self.mx_rule else ""
        kind = "weight-only" if self.activation is None else "static" if self.activation.is_static else "dynamic"
        return (
            f"Float8Tensor(shape={tuple(self.shape)}, {formats.dtype_name(self.qdata.dtype)} as "
            f"{formats.dtype_name(self.dtype)}, block_size={self.block_size}{offset}{mx}, "
            f"{kind}, device={self.device})"
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            # Below this level SDPA is already one of several fused ops, so its handler is traced too.
            if torch.compiler.is_compiling() and func is not torch.nn.functional.scaled_dot_product_attention:
                return func(*args, **kwargs)
            handler = dispatch.FUNCTIONS.get(func)
            if handler is not None:
                return handler(func, *args, **kwargs)
            result = func(*args, **kwargs)
            return result if args and result is args[0] else _released_from_base(result)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(other is not cls and is_traceable_wrapper_subclass_type(other) for other in types):
            return NotImplemented  # DTensor and pending collectives unwrap themselves first.
        with DisableTorchFunctionSubclass():
            return dispatch.run_op(func, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        if type(self.qdata) is not torch.Tensor:
            tracing.refuse_written_view(self.qdata)
            if is_functional(self.qdata):
                aliases.check_graph()
        return self._flattened

    @functools.cached_property  # torch's guards flatten each weight twice before every compiled call.
    def _flattened(self) -> tuple[list[str], tuple[Any, ...]]:
        share_static_address(self, self._inner_tensors)  # Dynamo flattens a tensor just before it meets the parts.
        with DisableTorchFunctionSubclass():
            metadata = self._grid, self.dtype, self.activation, self.mm_config, self.mx_rule
        if self.activation_scale is None:
            return ["qdata", "scale"], metadata
        return ["qdata", "scale", "activation_scale"], (*metadata, self._activation_grid)

    @functools.cached_property
    def _signature(self) -> str:
        """This names the settings for Dynamo. It is empty for a tensor that a graph computes, which is no input."""
        if type(self.qdata) is not torch.Tensor:
            return ""
        settings = signatures.Settings(self._grid, self.activation, self.mm_config, self._activation_grid)
        return signatures.sign(settings)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        for cached in _CACHED:
            self.__dict__.pop(cached, None)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], metadata: tuple[Any, ...], outer_size: Any, outer_stride: Any
    ) -> "Float8Tensor":
        static = StaticScale(inner["activation_scale"], metadata[5]) if "activation_scale" in inner else None
        grid, dtype, activation, mm_config, mx_rule = metadata[:5]
        parts = inner["qdata"], inner["scale"], grid, dtype, activation, mm_config, static
        return wrap(*parts, mx_rule=mx_rule, size=outer_size, strides=outer_stride)

    def _stable_hash_for_caching(self) -> str:
        """Return this tensor's part in the key of torch.compile's cache on disk."""
        aliases.check_graph()  # A graph that is found there is not traced.
        layouts = [(t.shape, t.stride(), t.storage_offset(), t.dtype, t.device) for t in self._inner_tensors]
        described = repr((layouts, self.__tensor_flatten__()[1], self.requires_grad, self.is_inference()))
        return hashlib.sha256(tracing.source_digest() + described.encode()).hexdigest()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Float8Tensor":
        # Copies of inner tensors share storage wherever the originals did, so the grid's sharing still holds.
        static = self._static_through(lambda scale: copy.deepcopy(scale, memo))
        copied = self._like(copy.deepcopy(self.qdata, memo), copy.deepcopy(self.scale, memo), self._grid, None, static)
        memo[id(self)] = copied
        copied.__dict__.update(copy.deepcopy(self._attributes(), memo))
        return copied.requires_grad_(self.requires_grad)  # type: ignore[return-value]

    def _attributes(self) -> dict[str, Any]:
        """Others may have set attributes on this object, such as nn.Parameter's mark."""
        self._clear_non_serializable_cached_data()
        return {name: value for name, value in self.__dict__.items() if name not in FIELDS + _CACHED}

    def data_ptr(self) -> Address:  # type: ignore[override]
        """Return the address of the codes, in a form that can be compared and not read through."""
        return Address(self.qdata.data_ptr())

    const_data_ptr = data_ptr  # type: ignore[assignment]

    def untyped_storage(self) -> torch.UntypedStorage:
        storage = super().untyped_storage()
        storage.data_ptr = refuse_reading  # type: ignore[method-assign]  # safetensors asks the storage.
        if type(self.qdata) is not torch.Tensor:  # Dynamo empties a fake's storage to match, which torch would refuse.
            storage.resize_ = lambda size: None  # type: ignore[method-assign]
        return storage


FIELDS = tuple(Float8Tensor.__annotations__)
_CACHED = ("_flattened", "_signature")
never_compile(Float8Tensor.__torch_function__, Float8Tensor.__torch_dispatch__)
unwrap_inputs_quickly(Float8Tensor)


def fresh(
    qdata: torch.Tensor,
    scale: torch.Tensor,
    grid: Grid,
    dtype: torch.dtype,
    activation: ActivationSpec | None,
    mm_config: Float8MMConfig,
    activation_scale: torch.Tensor | None = None,
    *,
    mx_rule: MxRule | None = None,
) -> Float8Tensor:
    """This is `wrap` for a tensor whose static scale, if it has one, starts where its K axis does."""
    static = None
    activation_scale = checked_activation_scale(activation_scale, activation, qdata, grid)
    if activation is not None and activation_scale is not None:
        static = StaticScale(activation_scale, Grid((Axis(activation.k_block),)))
    return wrap(qdata, scale, grid, dtype, activation, mm_config, static, mx_rule=mx_rule)


def wrap(
    qdata: torch.Tensor,
    scale: torch.Tensor,
    grid: Grid,
    dtype: torch.dtype,
    activation: ActivationSpec | None,
    mm_config: Float8MMConfig,
    static: StaticScale | None = None,
    *,
    mx_rule: MxRule | None = None,
    size: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Float8Tensor:
    """The caller knows that the codes, the scales and the grid fit together."""
    if torch.compiler.is_dynamo_compiling():
        in_graph = None if static is None else (static.scale, tracing.plain_grid(static.grid))
        settings = dtype, tracing.spec_fields(activation), tracing.spec_fields(mm_config), in_graph, mx_rule
        return _wrap_in_graph(qdata, scale, tracing.plain_grid(grid), *settings)
    tensor = make_wrapper_subclass(
        Float8Tensor,
        qdata.shape if size is None else size,
        strides=qdata.stride() if strides is None else strides,
        storage_offset=qdata.storage_offset(),
        dtype=dtype,
        device=qdata.device,
        storage_size=0,  # Whoever takes the storage then finds nothing to read.
    )
    forbid_data_access(tensor)  # Else C++ that asks no dispatcher, such as to_dlpack, gets a null pointer.
    fields = tensor.__dict__  # Nothing is cached yet, so `__setattr__` would only add time.
    fields["qdata"], fields["scale"], fields["_grid"] = qdata, scale, grid
    fields["activation"], fields["mm_config"] = _interned(activation, mm_config)
    fields["activation_scale"], fields["_activation_grid"] = static or (None, None)
    fields["mx_rule"] = checked_mx_rule(mx_rule, scale, activation)
    return tensor


@functools.lru_cache(maxsize=256)
def _interned(*settings: Any) -> tuple[Any, ...]:
    """Equal settings become one object, so that torch.compile's guards and the caches of plans compare no fields."""
    return settings


@torch.compiler.allow_in_graph
def _wrap_in_graph(
    qdata: torch.Tensor,
    scale: torch.Tensor,
    grid: Any,
    dtype: torch.dtype,
    activation: list[tuple[str, Any]],
    mm_config: list[tuple[str, Any]],
    static: Any,
    mx_rule: MxRule | None,
) -> Float8Tensor:
    """Dynamo cannot trace the making of a wrapper, but it can record a call whose arguments are plain values."""
    grid, activation, static = tree_map(tracing.constant, (grid, activation, static))
    settings = ActivationSpec(**dict(activation)) if activation else None, Float8MMConfig(**dict(mm_config))
    static = static and StaticScale(static[0], Grid.from_plain(*static[1]))
    return wrap(qdata, scale, Grid.from_plain(*grid), dtype, *settings, static, mx_rule=mx_rule)


def has_values(tensor: torch.Tensor) -> bool:
    """Python cannot look at the elements on the meta device, under a tracer, or during graph capture."""
    return type(tensor) is torch.Tensor and not tensor.is_meta and not hardware.is_capturing(tensor)


def native_codes(codes: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes take their device's format, if that can hold all their values."""
    if hardware.dtype_on(codes.device, codes.dtype) == codes.dtype:
        return codes, scale
    return formats.to_twin(codes, scale) if formats.fits_twin(codes, scale) else (codes, scale)


def _laid_out_like(codes: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """With their dimensions in the codes' order in memory, the scales allow every view that the codes do."""
    if codes.is_contiguous():
        return scale.contiguous()
    order = codes.dim_order()
    return scale.permute(order).contiguous().movedim(tuple(range(len(order))), order)


def _released_from_base(result: Any) -> Any:
    """Module.to swaps a parameter for its converted copy, which torch refuses while a view holds on to it."""
    if isinstance(result, Float8Tensor):
        return result.detach() if result._is_view() and result.grad_fn is None else result
    if type(result) in (tuple, list) and result and isinstance(result[0], Float8Tensor):
        return type(result)(map(_released_from_base, result))
    return result
