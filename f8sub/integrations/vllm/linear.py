"""vLLM's linear layers and output heads in float8."""

import functools
import weakref
from collections.abc import Callable, Hashable

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, LinearMethodBase, RowParallelLinear

from ... import ops
from ...core.specs import Prologue
from ...ops.gemm.description import recipe_from_text
from . import parameters
from .incoming import IncomingWeight
from .shard import Shard, Span
from .sources import Source, is_weight
from .warm_up import Run, WarmUp


class Float8LinearMethod(LinearMethodBase):
    """The layer's own loader cuts the rows, of the codes and of the scales alike. So every kind of layer is exact."""

    def __init__(self, source: Source, is_dummy: bool, before_loading: Callable[[], None], warm_up: WarmUp) -> None:
        self.warm_up = warm_up
        self.source, self.is_dummy, self.before_loading, self.is_loaded = source, is_dummy, before_loading, False

    def create_weights(
        self,
        layer: LinearBase,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **others: object,
    ) -> None:
        width, heights = input_size_per_partition, output_partition_sizes
        columns = Span(layer.tp_rank * width if width < input_size else 0, width, input_size)
        self.shard = Shard(self.source, heights, sum(heights) < output_size, columns)
        self.incoming = IncomingWeight[Hashable](self.source, input_size, not self.is_dummy)
        self.recipe = self.shard.recipe(params_dtype)
        # vLLM keeps each parameter's loader in a table whose keys are weak references to the layers.
        self._layer: LinearBase = weakref.proxy(layer)
        parameters.create_(layer, "", self.shard, self._loader_for)
        self.warm_up.expect()

    def _loader_for(self, leaf: str) -> parameters.Loader:
        def load(param: nn.Parameter, loaded_weight: Tensor, loaded_shard_id: Hashable = None) -> None:
            self.before_loading()
            held = self._layer.weight
            if param.is_meta:  # Before a reload, vLLM counts the elements that each call would copy.
                codes = loaded_weight.to("meta", held.dtype) if is_weight(leaf) else None
            else:
                codes = self.incoming.receive(loaded_shard_id, leaf, loaded_weight, param.device)
            if codes is not None:
                self._copy(held, codes.view(held.dtype), loaded_shard_id)

        return load

    def _copy(self, target: nn.Parameter, whole: Tensor, shard_id: Hashable) -> None:
        self._layer.weight_loader(target, whole, *(() if shard_id is None else [shard_id]))

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        if self.is_loaded and self.incoming.is_empty:
            return
        sections = self.incoming.take_scales()
        by_row = parameters.parameter(
            self.shard.blank_rows(is_dummy=self.is_dummy and not self.is_loaded), output_dim=0
        )
        for shard_id, scales in sections.items():
            self._copy(by_row, self.shard.by_row(scales), shard_id)
        parameters.finish_(layer, "", self.shard, by_row.data, self.shard.static_scale(sections.values()))
        if not self.is_loaded:
            self.warm_up.add(*self._once_folded(layer))
        self.is_loaded = True

    def _once_folded(self, layer: LinearBase) -> tuple[str, Tensor, Run | None]:
        """How the layer usually runs after `folding`. A wrong guess only costs the time to compile."""
        if not isinstance(layer, ColumnParallelLinear | RowParallelLinear):
            return self.recipe, layer.weight, None
        recipe, is_last = recipe_from_text(self.recipe), isinstance(layer, RowParallelLinear)
        if recipe.cast is not None and (not is_last or layer.prefix.endswith("down_proj")):
            recipe = recipe._replace(prologue=Prologue("silu_mul") if is_last else Prologue("rms_norm", 1e-6))
        text = recipe.to_text()
        return text, layer.weight, functools.partial(_run_on_anything, layer, text, is_last and layer.tp_size == 1)

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.linear(x, layer.static_scale, layer.weight, layer.cell_scale, bias, None, self.recipe)

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> nn.Module:
        self.source.refuse("is float8, and vLLM ties it to a dense embedding")


def _run_on_anything(layer: LinearBase, text: str, adds: bool, tokens: int) -> None:
    recipe, (features, width) = recipe_from_text(text), layer.weight.shape
    new, prologue = functools.partial(layer.weight.new_empty, dtype=recipe.out_dtype), recipe.prologue
    x = new(tokens, 2 * width if prologue and prologue.is_gate else width)
    norm_weight = new(width) if prologue and not prologue.is_gate else None
    operands = x, layer.static_scale, layer.weight, layer.cell_scale, layer.bias, norm_weight, text
    if adds:
        ops.residual_linear(new(tokens, features), *operands)
    else:
        ops.linear(*operands)
