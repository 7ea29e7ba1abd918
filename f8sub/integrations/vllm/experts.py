"""vLLM's routed experts in float8. vLLM chooses each token's experts, and the block of a fused layer runs them."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase, RoutedExperts

from . import parameters
from .incoming import Columns, IncomingWeight
from .routed import ACTIVATIONS, routed_experts
from .sources import Source, is_weight

GATE_UP, DOWN = "w13_", "w2_"


class Float8ExpertsMethod(FusedMoEMethodBase):
    """A matrix goes by its expert on this rank, and by vLLM's shard id: w1 is gate, w3 is up and w2 is down."""

    def __init__(
        self, moe: FusedMoEConfig, sources: dict[str, Source], is_from_files: bool, before_loading: Callable[[], None]
    ) -> None:
        super().__init__(moe)
        self.sources, self.is_from_files, self.before_loading = sources, is_from_files, before_loading

    def create_weights(
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **others: object,
    ) -> None:
        if cause := _refusal(layer):
            self.sources[DOWN].refuse(f"{cause}, which f8sub's experts in vLLM do not support")
        width, ranks = intermediate_size_per_partition, self.moe.tp_size
        self.own, self._layer = Columns(self.moe.tp_rank * width, width, ranks * width), weakref.ref(layer)
        heights, whole = [width] * (2 if self.moe.is_act_and_mul else 1), Columns(0, hidden_size, hidden_size)
        self.weights = {
            GATE_UP: IncomingWeight(self.sources[GATE_UP], heights, ranks > 1, whole, self.is_from_files),
            DOWN: IncomingWeight(self.sources[DOWN], [hidden_size], False, self.own, self.is_from_files),
        }
        self.recipes = [weight.recipe(params_dtype) for weight in self.weights.values()]
        for prefix, shape in (GATE_UP, (sum(heights), hidden_size)), (DOWN, (hidden_size, width)):
            loader_for = functools.partial(self._loader_for, prefix)
            parameters.create_(layer, prefix, self.weights[prefix], (num_experts, *shape), loader_for)

    def _loader_for(self, prefix: str, leaf: str) -> parameters.Loader:
        def load(
            param: nn.Parameter,
            loaded_weight: Tensor,
            weight_name: str,
            shard_id: str,
            expert_id: int,
            return_success: bool = False,
        ) -> bool:
            layer: RoutedExperts = self._layer()
            if (expert := layer.expert_map_manager.map_global_to_local(expert_id)) < 0:
                return False
            weight, held = self.weights[prefix], getattr(layer, f"{prefix}weight").data
            self.before_loading()
            if weight.source.is_stacked:
                codes = self._from_stack(weight, (expert, shard_id), expert_id)
            elif param.is_meta:  # Before a reload, vLLM counts the elements that each call would copy.
                codes = loaded_weight.to("meta") if is_weight(leaf) else None
            else:
                codes = weight.receive((expert, shard_id), leaf, loaded_weight, param.device)
            if codes is not None:
                own_codes = codes.narrow(1, *weight.columns[:2])
                self._copy(held[expert], own_codes if param.is_meta else own_codes.view(held.dtype), shard_id)
            return True

        load.supports_moe_loading = True  # type: ignore[attr-defined]
        return load

    def _from_stack(self, weight: IncomingWeight, key: tuple[int, str], expert_id: int) -> Tensor | None:
        """vLLM would split a stack's scales as if they were weights, so the files are read instead."""
        if weight.is_loaded:
            weight.source.refuse("cannot be reloaded, because the files hold all its experts in one tensor")
        modules = weight.source.modules
        sections = len(modules) // self.moe.num_experts
        section = int(key[1] == "w3")
        return weight.read(key, modules[expert_id * sections + section]) if section < sections else None

    def _copy(self, target: Tensor, whole: Tensor, shard_id: str) -> None:
        """Copy this rank's rows of one matrix, which may be gate and up together."""
        if shard_id == "w2":
            target.copy_(whole)
            return
        if len(whole) % self.own.total:
            self.sources[GATE_UP].refuse(f"was given {len(whole)} rows for an expert, which has {self.own.total}")
        sections = target.split(self.own.length)[int(shard_id == "w3") :]
        for section, rows in zip(sections, whole.split(self.own.total), strict=False):
            section.copy_(rows.narrow(0, *self.own[:2]))

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        for prefix, weight in self.weights.items():
            if weight.is_unchanged:
                continue
            by_row, inputs = weight.unset_scales(*getattr(layer, f"{prefix}weight").shape[:2]), defaultdict(list)
            for (expert, shard_id), scales in weight.take_scales():  # type: ignore[misc]
                self._copy(by_row[expert], scales.by_row, shard_id)  # type: ignore[has-type]
                inputs[expert].append(scales.input)  # type: ignore[has-type]
            static = weight.static_grid and torch.stack([weight.input_scale(inputs[e]) for e in range(len(by_row))])
            parameters.finish_(layer, prefix, weight, by_row, static)

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's own kernels read one."""

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int64

    def apply(
        self, layer: RoutedExperts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared_experts: object
    ) -> Tensor:
        """vLLM runs the shared experts itself. It chooses -1 for padding, and maps another rank's expert to -1."""
        choices = topk_ids.long()
        if layer.expert_map is not None:
            choices = torch.where(choices < 0, choices, layer.expert_map[choices])
        if layer.apply_router_weight_on_input:
            x, topk_weights = (x * topk_weights).to(x.dtype), torch.ones_like(topk_weights)
        parts = ([getattr(layer, prefix + name) for prefix in self.weights] for name in parameters.PARTS)
        return routed_experts(x, choices, topk_weights, *parts, self.recipes, layer.activation.value)


def _refusal(layer: RoutedExperts) -> str | None:
    moe = layer.moe_config
    if layer.activation.value not in ACTIVATIONS:
        return f"has the activation {layer.activation.value}"
    if any(getattr(layer, f"swiglu_{name}") is not None for name in ("limit", "alpha", "beta")):
        return "has a clamped or shifted activation"
    if moe.has_bias:
        return "has biases"
    if layer.apply_router_weight_on_input and layer.top_k > 1:
        return "weights the inputs of several experts"
    if moe.moe_parallel_config.use_all2all_kernels:
        return "sends tokens between data-parallel ranks"
    if layer.expert_map_manager.num_fused_shared_experts:
        return "holds shared experts among the routed ones"
    return None
