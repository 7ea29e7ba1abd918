"""vLLM's routed experts in float8. vLLM chooses each token's experts, and the block of a fused layer runs them."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase, RoutedExperts

from ...ops.gemm.description import recipe_from_text
from . import parameters
from .incoming import IncomingWeight
from .routed import ACTIVATIONS, routed_experts
from .shard import Shard, Span
from .sources import Source, is_weight
from .warm_up import WarmUp

GATE_UP, DOWN = "w13_", "w2_"


class Float8ExpertsMethod(FusedMoEMethodBase):
    """A matrix goes by its expert on this rank, and by vLLM's shard id: w1 is gate, w3 is up and w2 is down."""

    def __init__(
        self,
        moe: FusedMoEConfig,
        sources: dict[str, Source],
        is_dummy: bool,
        before_loading: Callable[[], None],
        warm_up: WarmUp,
    ) -> None:
        super().__init__(moe)
        self.warm_up = warm_up
        self.sources, self.is_dummy, self.before_loading, self.is_loaded = sources, is_dummy, before_loading, False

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
        self.own, self.experts = Span(self.moe.tp_rank * width, width, ranks * width), num_experts
        heights = [width] * (2 if self.moe.is_act_and_mul else 1)
        self.shards = {
            GATE_UP: Shard(self.sources[GATE_UP], heights, ranks > 1, Span(0, hidden_size, hidden_size)),
            DOWN: Shard(self.sources[DOWN], [hidden_size], False, self.own),
        }
        self.recipes = [shard.recipe(params_dtype) for shard in self.shards.values()]
        self.incoming: dict[str, IncomingWeight[tuple[int, str]]] = {}
        self._layer: RoutedExperts = weakref.proxy(layer)
        for prefix, shard in self.shards.items():
            self.incoming[prefix] = IncomingWeight(shard.source, shard.columns.total, not self.is_dummy)
            parameters.create_(layer, prefix, shard, functools.partial(self._loader_for, prefix), num_experts)
        self.warm_up.expect()

    def _loader_for(self, prefix: str, leaf: str) -> parameters.Loader:
        def load(
            param: nn.Parameter,
            loaded_weight: Tensor,
            weight_name: str,
            shard_id: str,
            expert_id: int,
            return_success: bool = False,
        ) -> bool:
            if (expert := self._layer.expert_map_manager.map_global_to_local(expert_id)) < 0:
                return False
            self.before_loading()
            held = self._layer.get_parameter(f"{prefix}weight").data[expert]
            if self.sources[prefix].is_stacked:
                codes = self._from_stack(prefix, (expert, shard_id), expert_id)
            elif param.is_meta:  # Before a reload, vLLM counts the elements that each call would copy.
                codes = loaded_weight.to("meta", held.dtype) if is_weight(leaf) else None
            else:
                codes = self.incoming[prefix].receive((expert, shard_id), leaf, loaded_weight, param.device)
            if codes is not None:
                self._copy(held, self.shards[prefix].columns.of(codes, 1).view(held.dtype), shard_id)
            return True

        vars(load)["supports_moe_loading"] = True
        return load

    def _from_stack(self, prefix: str, key: tuple[int, str], expert_id: int) -> Tensor | None:
        """vLLM would split a stack's scales as if they were weights, so the files are read instead."""
        if self.is_loaded:
            self.sources[prefix].refuse("cannot be reloaded, because the files hold all its experts in one tensor")
        sections, section = len(self.sources[prefix].modules) // self.moe.num_experts, int(key[1] == "w3")
        return self.incoming[prefix].read(key, expert_id * sections + section) if section < sections else None

    def _copy(self, target: Tensor, whole: Tensor, shard_id: str) -> None:
        """Copy this rank's rows of one matrix, which may be gate and up together."""
        if shard_id == "w2":
            target.copy_(whole)
            return
        if len(whole) % self.own.total:
            self.sources[GATE_UP].refuse(f"was given {len(whole)} rows for an expert, which has {self.own.total}")
        sections = target.split(self.own.length)[int(shard_id == "w3") :]
        for section, rows in zip(sections, whole.split(self.own.total), strict=False):
            section.copy_(self.own.of(rows, 0))

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if self.is_loaded and all(incoming.is_empty for incoming in self.incoming.values()):
            return
        for prefix, shard in self.shards.items():
            matrices, by_expert = self.incoming[prefix].take_scales(), defaultdict(list)
            by_row = shard.blank_rows(self.experts, is_dummy=self.is_dummy and not self.is_loaded)
            for (expert, shard_id), scales in matrices.items():
                self._copy(by_row[expert], shard.by_row(scales), shard_id)
                by_expert[expert].append(scales)
            static = [scale for e in range(self.experts) if (scale := shard.static_scale(by_expert[e])) is not None]
            parameters.finish_(layer, prefix, shard, by_row, torch.stack(static) if static else None)
        if not self.is_loaded:
            codes = layer.get_parameter(f"{GATE_UP}weight")
            self.warm_up.add(self.recipes[0], codes, functools.partial(self._run_on_zeros, layer))
        self.is_loaded = True

    def _run_on_zeros(self, layer: RoutedExperts, tokens: int) -> None:
        new, choices = layer.get_parameter(f"{GATE_UP}weight").new_zeros, (tokens, layer.top_k)
        x = new(tokens, self.shards[GATE_UP].columns.total, dtype=recipe_from_text(self.recipes[0]).out_dtype)
        self.apply(layer, x, new(choices, dtype=torch.float32), new(choices, dtype=torch.int64))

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
        parts = ([getattr(layer, prefix + name) for prefix in self.shards] for name in parameters.PARTS)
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
