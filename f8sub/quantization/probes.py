"""Short runs that show what a module's forward code does, which its structure cannot.

They run on copies that hold no weights, so they cost the same for any model on any device, and change nothing.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..core import numerics
from ..core.specs import Prologue
from ..nn.fused import ATTENTION, MLP, Site

_BATCH = (2, 3)
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class _Sealed:
    """Stands for a norm's output. Any use of its values or its width raises."""

    shape = (*_BATCH, None)
    dtype = torch.float32
    device = torch.device("meta")

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]


def is_llama_norm(norm: nn.Module) -> bool:
    """Whether `norm` computes, bit for bit, what the rms_norm prologue does."""
    eps, weight = getattr(norm, "variance_epsilon", None), norm._parameters.get("weight")
    if not isinstance(eps, float) or weight is None or weight.dim() != 1 or list(norm.state_dict()) != ["weight"]:
        return False

    def agrees(dtype: torch.dtype) -> bool:
        x, gains = _samples(len(weight), dtype)
        gain = gains[0, -1]
        expected = numerics.apply_prologue(x, Prologue("rms_norm", eps), gain)
        return _is_same(_hollow(norm, weight=gain).train()(x), expected)

    return _holds(lambda: agrees(torch.float32) and agrees(torch.bfloat16))


def is_swiglu(layer: Any) -> bool:
    """Whether the layer's MLP is down(SiLU(gate(x)) · up(x)) and no more, and is called with x alone."""
    mlp = layer.mlp
    if set(mlp._modules) != {*MLP.projections, "down_proj", "act_fn"} or mlp._parameters or mlp._buffers:
        return False

    def agrees(dtype: torch.dtype) -> bool:
        gate, up = _samples(64, dtype)
        stand_ins = {"gate_proj": lambda x: gate.clone(), "up_proj": lambda x: up.clone(), "down_proj": torch.neg}
        hidden = numerics.apply_prologue(torch.cat([gate, up], -1), Prologue("silu_mul"), None)
        is_silu = _is_same(_hollow(mlp.act_fn)(gate.clone()), nn.functional.silu(gate))
        return is_silu and _is_same(_hollow(mlp, **stand_ins).train()(_Sealed()), -hidden)

    return _holds(lambda: agrees(torch.float32) and agrees(torch.bfloat16) and _runs(layer, MLP, mlp=lambda x, /: x))


def feeds_only_projections(layer: Any, site: Site) -> bool:
    """Whether the norm's output goes to each of the site's projections, and nowhere else."""
    block, sealed, fed = getattr(layer, site.block), _Sealed(), set()
    widths = [getattr(block, name).weight.shape[0] for name in site.projections]
    outputs = torch.empty(*_BATCH, sum(widths), dtype=torch.float32, device="meta").split(widths, -1)

    def projection(name: str, output: torch.Tensor) -> Callable[[object], torch.Tensor | None]:
        def run(x: object) -> torch.Tensor | None:
            fed.add(name)
            return output if x is sealed else None

        return run

    def runs() -> bool:
        stand_ins = {name: projection(name, output) for name, output in zip(site.projections, outputs, strict=True)}
        return _runs(layer, site, **{site.norm: lambda x, /: sealed, site.block: _hollow(block, **stand_ins)})

    return _holds(runs) and fed == set(site.projections)


def _runs(layer: Any, site: Site, /, **stand_ins: Any) -> bool:
    """Call the layer on the meta device, as transformers would. Blocks without a stand-in are skipped."""
    skipped = {ATTENTION.block: lambda *args, **kwargs: (_skip(*args, **kwargs), None), MLP.block: _skip}
    width = len(getattr(layer, site.norm).weight)
    hidden = torch.empty(*_BATCH, width, dtype=torch.float32, device="meta")
    angles = hidden.new_empty(*_BATCH, getattr(layer.self_attn, "head_dim", 0))
    out = _hollow(layer, **skipped | stand_ins)(hidden, attention_mask=None, position_embeddings=(angles, angles))
    return (out[0] if isinstance(out, tuple) else out).shape == hidden.shape


def _skip(hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    if any(isinstance(argument, _Sealed) for argument in (*args, *kwargs.values())):
        raise TypeError("The norm's output reaches another block")
    return torch.empty_like(hidden_states)


def _hollow(module: nn.Module, **stand_ins: Any) -> Any:
    """A copy in eval mode, with dense meta tensors, no hooks, and `stand_ins` in place of some attributes."""
    hollow = object.__new__(type(module))
    state: dict[str, Any] = {**vars(module), **{table: OrderedDict() for table in _HOOK_TABLES}, "training": False}
    for bound_to_original in ("forward", "_compiled_call_impl"):
        state.pop(bound_to_original, None)
    for table in ("_parameters", "_buffers"):
        state[table] = {name: tensor if tensor is None else _meta(tensor) for name, tensor in state[table].items()}
    children = module._modules.items()
    state["_modules"] = {name: m if m is None else _hollow(m) for name, m in children if name not in stand_ins}
    if hasattr(state.get("config"), "_attn_implementation"):  # Flash kernels do not run on the meta device.
        state["config"] = copy.deepcopy(state["config"])
        state["config"]._attn_implementation = "sdpa"
    vars(hollow).update(state | stand_ins)
    return hollow


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=torch.float32 if tensor.is_floating_point() else tensor.dtype, device="meta")


def _samples(width: int, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """Two inputs, with rows small enough to show an epsilon and large enough to show a clamp."""
    values = torch.randn(2, 1, 4, width, generator=torch.Generator().manual_seed(0), device="cpu")
    return (values * torch.tensor([[1e-3], [30], [1e4], [1]], device="cpu")).to(dtype).unbind()


def _is_same(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return actual.dtype == expected.dtype and torch.equal(actual, expected)


def _holds(check: Callable[[], bool]) -> bool:
    try:
        with torch.no_grad():
            return check()
    except Exception:  # Code that does something else fails on the stand-ins in any number of ways.
        return False
