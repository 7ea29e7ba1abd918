"""Every private name of torch's that f8sub uses, so that a release which moves one breaks only this file.

Those that only save time have a public stand-in.
"""

import functools
import importlib.util
import operator
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.exc import TensorifyScalarRestartAnalysis, UnspecializeRestartAnalysis
from torch._dynamo.symbolic_convert import tls as dynamo_state
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._guards import CompileContext
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, UnsupportedFakeTensorException
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass_type
from torch.utils._pytree import tree_map, tree_map_only

__all__ = ["OpOverload", "auto_functionalized", "is_traceable_wrapper_subclass_type", "tree_map", "tree_map_only"]

Found = TypeVar("Found")


def _optional(name: str, stand_in: Found) -> Found:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return stand_in


DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
assert_async = torch._assert_async
disable_current_modes = _disable_current_modes
flash_attention = torch._scaled_dot_product_flash_attention
forbid_data_access = torch._C._set_throw_on_mutable_data_ptr
function_modes = torch.overrides._get_current_function_mode_stack
fused_sdp_choice = torch._fused_sdp_choice
functionalize_unsafe_set = torch._functionalize_unsafe_set
global_hooks = torch.nn.modules.module._global_forward_hooks
global_hooks_always_called = torch.nn.modules.module._global_forward_hooks_always_called
global_pre_hooks = torch.nn.modules.module._global_forward_pre_hooks
is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
scaled_mm = torch._scaled_mm

current_device = _optional("torch._C:_cuda_getDevice", torch.cuda.current_device)
current_raw_stream = _optional("torch._C:_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream)
is_any_autocast_enabled = _optional(
    "torch._C:_is_any_autocast_enabled", lambda: torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
)
is_profiling = _optional("torch.autograd:_profiler_enabled", lambda: True)
mark_static_address = _optional("torch._dynamo:mark_static_address", lambda tensor: None)
_empty_strided_cuda = _optional("torch._C._dynamo.guards:_empty_strided_cuda", None)
_TensorGuards = _optional("torch._C._dynamo.guards:TensorGuards", None)


def allocator(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, strides: Sequence[int] | None = None
) -> Callable[[], torch.Tensor]:
    """On a GPU this is Inductor's own allocation, which skips the dispatcher and uses the current device."""
    strides = torch.empty(shape, device="meta").stride() if strides is None else tuple(strides)
    if device.type == "cuda" and _empty_strided_cuda is not None:
        return functools.partial(_empty_strided_cuda, tuple(shape), strides, dtype)
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def layout_guard(*tensors: torch.Tensor) -> Callable[..., bool]:
    """A check in C++ that other tensors have the types, layouts and devices of these. It may say no for any."""
    if _TensorGuards is None:
        return lambda *others: False
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The dtype in which a GEMM would take this tensor."""
    is_cast = is_any_autocast_enabled() and tensor.is_floating_point() and tensor.dtype != torch.float64
    if is_cast and torch.is_autocast_enabled(kind := tensor.device.type):
        return torch.get_autocast_dtype(kind)
    return tensor.dtype


def has_tangents() -> bool:
    """Whether forward-mode autograd is on."""
    return forward_ad._current_level >= 0


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write to the tensor, or to a view of it."""
    return tensor._version


def is_transformed() -> bool:
    """Whether vmap, jvp or their kin are at work, for which our ops have no rules."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_recorded() -> bool:
    """Whether a tracer other than Dynamo, or a dispatch mode, must see each op."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


def is_traced(x: torch.Tensor) -> bool:
    """Whether a call on x must go through its registered op. Passing the dispatcher by saves host time."""
    if torch.compiler.is_compiling() or type(x) not in (torch.Tensor, torch.nn.Parameter):
        return True
    return x.is_meta or x.is_neg() or is_recorded()  # Kernels would miss a pending negation.


def name_e8m0_for_inductor() -> None:
    """Inductor leaves E8M0's arithmetic to torch, but copies to a graph's input itself, and lacks a C++ type for it."""
    from torch._inductor.codegen.cpp_utils import DTYPE_TO_CPP

    DTYPE_TO_CPP.setdefault(torch.float8_e8m0fnu, "c10::Float8_e8m0fnu")


def add_inductor_pass(op: Callable[..., object], rewrite: Callable[[torch.fx.Graph], None]) -> None:
    """Have Inductor call `rewrite` on a graph for each node of `op` that is still in it, after autograd's split.

    The public hooks are settings. A user's own pass would replace ours there, and ours would change every graph's key.
    """
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

    register = register_graph_pattern(CallFunctionVarArgs(op), pass_dict=pass_patterns[-1])  # type: ignore[arg-type]
    register(lambda match, *arguments, **options: rewrite(match.graph))


def traced_size(size: int | torch.SymInt) -> int | None:
    """The value that a size has in the call that is being compiled, if it does not depend on data. It adds no guard."""
    return size if isinstance(size, int) else size.node.hint


def is_only_holder(tensor: torch.Tensor) -> bool:
    storage = tensor.untyped_storage()  # This object is the second holder.
    return torch._C._storage_Use_Count(storage._cdata) == 2


def finished_work() -> object:
    """A collective that has already finished must still return a handle to wait on."""
    future: torch.futures.Future[None] = torch.futures.Future()
    future.set_result(None)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]


def process_group(group: "torch.distributed.ProcessGroup | str") -> "torch.distributed.ProcessGroup":
    c10d = torch.distributed.distributed_c10d
    return c10d._resolve_process_group(group) if isinstance(group, str) else group  # type: ignore[arg-type]


def differentiable_collective(name: str) -> Callable[..., torch.Tensor]:
    """Later releases of torch say "single" where earlier ones say "tensor"."""
    from torch.distributed import _functional_collectives as collectives

    return getattr(collectives, f"{name}_single_autograd", None) or getattr(collectives, f"{name}_tensor_autograd")


def is_reduced_by_ddp(weight: torch.Tensor) -> bool:
    wrapper = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return wrapper is not None and any(weight is reduced for reduced in wrapper._module_parameters)


def is_composite(op_name: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op_name, torch._C.DispatchKey.CompositeImplicitAutograd)


def is_written_view(tensor: torch.Tensor) -> bool:
    """Whether it is a view, in a graph that is being traced, of memory to which that graph has written."""
    if type(tensor) is not FunctionalTensor or torch._is_functional_tensor_base(tensor.elem):
        return False
    return torch._functionalize_has_data_mutation(tensor.elem)  # type: ignore[attr-defined]


def is_functional(tensor: torch.Tensor) -> bool:
    """Whether AOTAutograd is tracing it, which it does once Dynamo has recorded a graph."""
    return type(tensor) is FunctionalTensor


def graph_inputs() -> list[tuple[torch.Tensor, bool]]:
    """The fake inputs of the graph that is being compiled, and whether torch knows of a write to each."""
    output = getattr(getattr(dynamo_state, "current_tx", None), "output", None)
    nodes = () if output is None else output.graph.find_nodes(op="placeholder")
    values = (node.meta.get("example_value") for node in nodes)
    return [(v, not v.is_inference() and v._version > 0) for v in values if isinstance(v, torch.Tensor)]


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def leave_uncompiled(reason: str) -> NoReturn:
    """Dynamo takes this from a backend as a graph break, and so as an error under `fullgraph`."""
    raise UnsupportedFakeTensorException(reason)


def current_compilation() -> object | None:
    """An object that lasts while torch.compile works on one frame, through all its restarts."""
    return CompileContext.try_get()


class _Restart(UnspecializeRestartAnalysis, TensorifyScalarRestartAnalysis):
    """The first base lets the next trace take another path. The second lets the exception pass through a backend."""


def trace_again(reason: str) -> NoReturn:
    raise _Restart(restart_reason=reason)


def share_static_address(wrapper: torch.Tensor, parts: Sequence[torch.Tensor]) -> None:
    """CUDA graphs read a tensor with this mark in place, and copy any other input before each replay."""
    if mark := vars(wrapper).get("_dynamo_static_input_type"):
        for part in parts:
            vars(part).setdefault("_dynamo_static_input_type", mark)


def unwrap_inputs_quickly(wrapper: type[torch.Tensor]) -> None:
    """Give this class a short path through the function that unwraps the inputs of every compiled call.

    torch 2.11 makes some twenty Python calls for each wrapper there, which for a whole model takes as long as a GPU's
    step. Releases that generate code for it need no help. Any other input takes torch's path.
    """
    package, name = "torch._functorch._aot_autograd", "runtime_unwrap_tensor_subclasses"
    callers = _optional(f"{package}.runtime_wrappers", None)
    if not hasattr(callers, name) or importlib.util.find_spec(f"{package}.subclass_codegen"):
        return
    unwrap_slowly = getattr(callers, name)

    def unwrap(
        inputs: list[object], *, subclass_metas: Sequence[object] | None = None, **options: bool
    ) -> list[object]:
        if subclass_metas is None or wrapper not in map(type, inputs):
            return unwrap_slowly(inputs, subclass_metas=subclass_metas, **options)
        flat: list[object] = []
        for index, value in enumerate(inputs):
            if type(value) is torch.Tensor or type(value) is torch.nn.Parameter:
                flat.append(value)
            elif type(value) is wrapper and (
                parts := getattr(subclass_metas[index], "_f8sub_parts", None) or _parts_getter(subclass_metas[index])
            ):
                flat += parts(value)
            else:
                flat += unwrap_slowly([value], subclass_metas=subclass_metas[index : index + 1], **options)
        return flat

    setattr(callers, name, unwrap)


def _parts_getter(meta: Any) -> Callable[[object], Sequence[object]] | None:
    """There is none if the graph also takes symbolic sizes of this input, or if a part is itself a wrapper."""
    parts = getattr(meta, "attrs", {})
    if len(parts) < 2 or any(hasattr(part, "attrs") for part in parts.values()):
        return None
    if any(type(number) is not int for number in (*meta.outer_size, *meta.outer_stride)):
        return None
    meta._f8sub_parts = operator.attrgetter(*parts)
    return meta._f8sub_parts


def forbid_shallow_copies(wrapper: type[torch.Tensor]) -> torch.library.Library:
    """Make torch refuse `dense.data = wrapped`, which would leave `dense` without memory, while the result lives.

    torch answers its own question before it reaches `__torch_dispatch__`. This key comes earlier, and only tensors
    that dispatch in Python have it.
    """
    op, key = torch.ops.aten._has_compatible_shallow_copy_type.default, "PythonTLSSnapshot"
    for_others = torch.library.get_kernel(op, key)

    def is_compatible(keys: torch._C.DispatchKeySet, first: torch.Tensor, second: torch.Tensor) -> bool:
        if isinstance(first, wrapper) or isinstance(second, wrapper):
            return isinstance(first, wrapper) and isinstance(second, wrapper)
        return for_others.call_boxed(keys, first, second)

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, is_compatible, key, with_keyset=True)
    return library


def never_compile(*functions: Callable[..., object]) -> None:
    """Keep Dynamo out of these functions and all that they call.

    Where it gives up on a function, such as transformers' loop over experts, it goes on to compile each function that
    this one calls. Those of an eager op are not written to be traced.
    """
    for function in functions:
        set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
