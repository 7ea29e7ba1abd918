"""Finding the decoder layers of a quantized model, and giving them f8sub's forward."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ..core.specs import Prologue
from ..generation import add_fast_loop_
from ..models import families, reading
from ..models.fused import FusedAttention, FusedExperts, FusedLayer, FusedMLP
from ..models.reading import Unfusable
from ..models.slots import check_model, local_part
from ..models.subclasses import mix_in_
from ..nn import decoder, packing
from ..nn.fused import FusedLinear, Site
from ..nn.parent import WeakModule
from ..ops.gemm.description import why_x_stays_dense
from ..tensor import Float8Tensor
from .report import grouped_notes

_OWN_FORWARD = "the rest runs its own forward, because"


@dataclass(frozen=True, repr=False)
class FuseReport:
    """Print it for a summary.

    Attributes:
        fused: What was done, by the name of the attention block, MLP, experts, norm or activation.
        skipped: The reason for each one that was left, by name.
        generate: Which loop `generate` takes, and why. It is None for a model without `generate`.
    """

    fused: dict[str, str]
    skipped: dict[str, str]
    generate: str | None = None

    def __repr__(self) -> str:
        lines = [f"Fused {len(self.fused)} of {len(self.fused) + len(self.skipped)} modules"]
        lines += grouped_notes("fused", self.fused) + grouped_notes("skipped", self.skipped)
        return "\n".join(lines + ([f"generate takes {self.generate}"] if self.generate else []))


def fuse_(model: nn.Module) -> FuseReport:
    """Fuse, in place, the decoder layers of a quantized transformers model, and make its `generate` fast.

    q, k and v share one cast and one product, as do gate and up. Norms, activations and residual adds become part of
    the casts and products. Outputs and state_dict keys are kept, and no weight is stored twice.
    """
    check_model(model)
    if not any(isinstance(local_part(parameter), Float8Tensor) for parameter in model.parameters()):
        raise ValueError("This model has no float8 weights to fuse; call quantize_(model, config) first")
    fuser = _Fuser(model)
    with torch.no_grad():
        for name, module in model.named_modules():
            fuser.visit(module, name)
        if not fuser.fused and not fuser.skipped:
            fuser.skipped[type(model).__name__] = "it has no decoder layer, MLP or experts that f8sub's table knows"
        return FuseReport(fuser.fused, fuser.skipped, add_fast_loop_(model))


class _Fuser:
    def __init__(self, model: nn.Module) -> None:
        self.fused: dict[str, str] = {}
        self.skipped: dict[str, str] = {}
        parts = (
            part for module in model.modules() for part in (*module._modules.values(), *module._parameters.values())
        )
        self._owners = Counter(map(id, parts))

    def visit(self, module: nn.Module, name: str) -> None:
        """Parents come before their children."""
        prefix = f"{name}." if name else ""
        if (layer := reading.row_of(families.LAYERS, module)) is not None:
            mix_in_(module, FusedLayer)
            self._attention(module, layer, prefix)
            self._mlp_norms(module, layer, prefix)
        elif "mlp" in module._modules and (
            mixers := [key for key, _ in module.named_children() if key.endswith("attn")]
        ):
            for key in mixers:
                self._lone_attention(module, key, prefix + key)
        elif (mlp := reading.row_of(families.MLPS, module)) is not None:
            self._mlp(module, mlp, name)
        elif (has_usual_gate := reading.row_of(families.EXPERTS, module)) is not None:
            self._experts(module, has_usual_gate, name)
        elif name.rpartition(".")[2] in ("mlp", "experts") and not self._is_around_known_experts(module):
            self.skipped.setdefault(name, f"it is a {type(module).__name__}, {reading.UNKNOWN}")

    def _is_around_known_experts(self, module: nn.Module) -> bool:
        return reading.row_of(families.EXPERTS, module._modules.get("experts")) is not None

    def _attention(self, layer: nn.Module, layer_row: families.Layer, prefix: str) -> None:
        attention, dtype, name = layer.get_submodule("self_attn"), _dtype_of(layer), f"{prefix}self_attn"
        try:
            row = reading.known(families.ATTENTIONS, attention, "it")
            reading.read_stream(layer, layer_row, layer_row.attention_norms, dtype)
            qkv = reading.read_linears(attention, row.projections, dtype)
            self._pack(attention, row.projections, qkv)
        except Unfusable as reason:
            self.skipped[name] = str(reason)
            return
        try:
            reading.read_usual_attention(attention, row, qkv, dtype)
            rest = "query heads share their keys and values"
        except Unfusable as reason:
            rest = f"{_OWN_FORWARD} {reason}"
        self.fused[name] = f"one product for {', '.join(row.projections)}; {rest}"
        self._note_norms(prefix, layer_row.attention_norms, qkv.weights[0])

    def _lone_attention(self, layer: nn.Module, key: str, name: str) -> None:
        attention, unknown = reading.child(layer, key), f"its layer is a {type(layer).__name__}, {reading.UNKNOWN}"
        if (row := reading.row_of(families.ATTENTIONS, attention)) is None or len(row.projections) == 1:
            self.skipped[name] = unknown
            return
        try:
            reading.check_unhooked(attention, "it")
            self._pack(attention, row.projections, reading.read_linears(attention, row.projections, _dtype_of(layer)))
        except Unfusable as reason:
            self.skipped[name] = str(reason)
            return
        mix_in_(attention, FusedAttention)
        self.fused[name] = f"one product for {', '.join(row.projections)}; {_OWN_FORWARD} {unknown}"

    def _mlp_norms(self, layer: nn.Module, row: families.Layer, prefix: str) -> None:
        """The `mlp` itself is visited later, since it is fused in any layer."""
        mlp, dtype = layer.get_submodule("mlp"), _dtype_of(layer)
        if reading.row_of(families.MLPS, mlp) is None and reading.row_of(families.MIXTURES, mlp) is None:
            return
        try:
            block = reading.read_feed_forward(mlp, dtype)
            reading.read_stream(layer, row, row.mlp_norms, dtype)
        except Unfusable as reason:
            self.skipped[prefix + (row.mlp_norms[0] or row.mlp_norms[1] or "")] = str(reason)
            return
        if isinstance(block, decoder.Mixture):
            self.fused[f"{prefix}mlp"] = "one kernel chooses the experts"
            self._note_norms(prefix, row.mlp_norms, None)
        elif self._why_apart(block.gate_up) is None:
            self._note_norms(prefix, row.mlp_norms, block.gate_up.weights[0])

    def _mlp(self, module: nn.Module, row: families.Mlp, name: str) -> None:
        try:
            mlp = reading.read_mlp(module, row, _dtype_of(module))
            self._pack(module, row.projections, mlp.gate_up)
            mix_in_(module, FusedMLP)
        except Unfusable as reason:
            self.skipped[name] = str(reason)
            return
        self.fused[name] = f"one product for {', '.join(row.projections)}"
        if isinstance(mlp.gate, Prologue):
            self.fused[f"{name}.{row.activation}".lstrip(".")] = _place_of_prologue(mlp.down.weights[0])
        else:
            why = "the casts have only SiLU and GELU's tanh form" if row.norm is None else f"{row.norm} follows it"
            self.skipped[f"{name}.{row.activation}".lstrip(".")] = why

    def _experts(self, module: nn.Module, has_usual_gate: bool, name: str) -> None:
        try:
            reading.read_experts(module, has_usual_gate, _dtype_of(module))
            mix_in_(module, FusedExperts)
            self.fused[name] = "a sort, two grouped products and a weighted sum"
        except Unfusable as reason:
            self.skipped[name] = str(reason)

    def _note_norms(self, prefix: str, norms: Sequence[str | None], next_weight: torch.Tensor | None) -> None:
        notes = _place_of_prologue(next_weight), "one kernel with the residual add"
        self.fused |= {prefix + name: note for name, note in zip(norms, notes, strict=True) if name is not None}

    def _why_apart(self, linears: decoder.Linears) -> str | None:
        weights, biases = linears
        if not reading.are_float8(weights):
            return "a projection is not quantized"
        if any(self._owners[id(weight)] > 1 for weight in weights):
            return "it shares a weight with another part of the model"
        return packing.why_apart(weights, biases)

    def _pack(self, block: nn.Module, names: tuple[str, ...], linears: decoder.Linears) -> None:
        """Projections that stay apart get a product each."""
        for name, weight in zip(names, linears.weights, strict=True):
            if type(weight) is not Float8Tensor:
                raise Unfusable(f"{name} is not quantized")
            if self._owners[id(block._modules[name])] > 1:
                raise Unfusable(f"it shares {name} with another part of the model")
        if reason := self._why_apart(linears):
            raise Unfusable(reason)
        if len(names) > 1 and reading.are_float8(linears.weights):
            packing.pack_(linears.weights, linears.biases)
        for name in names:
            linear = block.get_submodule(name)
            linear.__class__ = FusedLinear
            vars(linear).update(site=Site(None, None, names), block=WeakModule(block))


def _dtype_of(module: nn.Module) -> torch.dtype:
    """The dtype of the module's input, which is that of its matrices."""
    return next((parameter.dtype for parameter in module.parameters() if parameter.dim() > 1), torch.float32)


def _place_of_prologue(weight: torch.Tensor | None) -> str:
    has_cast = isinstance(weight, Float8Tensor) and not why_x_stays_dense(weight._grid.axes[1], weight.activation)
    return "part of the next cast" if has_cast else "one kernel, since no cast follows it directly"
