"""vLLM's linear layers and output heads in float8."""

import weakref
from collections.abc import Callable, Hashable

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase

from ... import ops
from . import parameters
from .incoming import Columns, IncomingWeight
from .sources import Source, is_weight


class Float8LinearMethod(LinearMethodBase):
    """The layer's own loader cuts the rows, of the codes and of the scales alike. So every kind of layer is exact."""

    def __init__(self, source: Source, is_from_files: bool, before_loading: Callable[[], None]) -> None:
        self.source, self.is_from_files, self.before_loading = source, is_from_files, before_loading

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        weight_loader: parameters.Loader,
        **others: object,
    ) -> None:
        shape = sum(output_partition_sizes), input_size_per_partition
        columns = Columns(layer.tp_rank * shape[1] if shape[1] < input_size else 0, shape[1], input_size)  # type: ignore[operator, arg-type]
        is_cut = shape[0] < output_size
        self.weight = weight = IncomingWeight(self.source, output_partition_sizes, is_cut, columns, self.is_from_files)
        self.recipe = weight.recipe(params_dtype)
        # vLLM keeps each parameter's loader in a table whose keys are weak references to the layers.
        self._layer, self._cut_and_copy = weakref.ref(layer), weakref.WeakMethod(weight_loader)
        parameters.create_(layer, "", weight, shape, self._loader_for, input_dim=1, output_dim=0)

    def _loader_for(self, leaf: str) -> parameters.Loader:
        def load(param: nn.Parameter, loaded_weight: Tensor, loaded_shard_id: Hashable = None) -> None:
            if param.is_meta:  # Before a reload, vLLM counts the elements that each call would copy.
                if is_weight(leaf):
                    self._copy(self._layer().weight, loaded_weight.to("meta", param.dtype), loaded_shard_id)  # type: ignore[union-attr, arg-type]
                return
            self.before_loading()
            if (codes := self.weight.receive(loaded_shard_id, leaf, loaded_weight, param.device)) is not None:
                held = self._layer().weight  # type: ignore[union-attr]
                self._copy(held, codes.view(held.dtype), loaded_shard_id)  # type: ignore[arg-type]

        return load

    def _copy(self, target: nn.Parameter, whole: Tensor, shard_id: Hashable) -> None:
        self._cut_and_copy()(target, whole, *(() if shard_id is None else [shard_id]))  # type: ignore[misc]

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        weight = self.weight
        if weight.is_unchanged:
            return
        by_row, inputs = parameters.parameter(weight.unset_scales(len(layer.get_parameter("weight"))), output_dim=0), []
        for shard_id, scales in weight.take_scales():
            self._copy(by_row, scales.by_row, shard_id)
            inputs.append(scales.input)
        parameters.finish_(layer, "", weight, by_row.data, weight.static_grid and weight.input_scale(inputs))

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.linear(x, layer.static_scale, layer.weight, layer.cell_scale, bias, None, self.recipe)

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> nn.Module:
        self.source.refuse("is float8, and vLLM ties it to a dense embedding")
