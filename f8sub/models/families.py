"""The decoder families that `fuse_` knows, by the exact names of transformers' classes.

A row says that the class's forward computes what its value describes, and no more. test/models/test_families.py holds
each row to the installed transformers.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeVar

from ..core.specs import PrologueKind

Row = TypeVar("Row")


def _named(suffix: str, rows: Mapping[Row, str]) -> dict[str, Row]:
    return {prefix + suffix: row for row, prefixes in rows.items() for prefix in prefixes.split()}


class Layer(NamedTuple):
    """A layer is x += factor × after(block(before(x))), for `self_attn` and then for `mlp`."""

    attention_norms: tuple[str | None, str | None] = ("input_layernorm", None)  # Before, and after.
    mlp_norms: tuple[str | None, str | None] = ("post_attention_layernorm", None)
    factor: str | None = None  # The attribute that holds it.
    dropouts: tuple[str, ...] = ()


_AFTER_ATTENTION = "post_attention_layernorm"
LAYERS = _named(
    "DecoderLayer",
    {
        Layer(): "Llama Mistral Ministral Ministral3 Qwen2 Qwen3 Gemma SmolLM3 Glm Qwen3Moe Mixtral DeepseekV3 GptOss "
        "Qwen2VL Qwen2_5_VL Qwen3VLText",
        Layer(dropouts=("resid_attn_dropout", "resid_mlp_dropout")): "Phi3",
        Layer(factor="residual_multiplier"): "Granite",
        Layer((None, _AFTER_ATTENTION), (None, "post_feedforward_layernorm")): "Olmo2",
        Layer(
            ("input_layernorm", _AFTER_ATTENTION), ("pre_feedforward_layernorm", "post_feedforward_layernorm")
        ): "Gemma2 Gemma3",
        Layer(("input_layernorm", "post_self_attn_layernorm"), (_AFTER_ATTENTION, "post_mlp_layernorm")): "Glm4",
    },
)


class Attention(NamedTuple):
    """The module gives its input to its projections, and reads nothing else of it but its shape.

    If it `is_usual`, the rest is the norms `q_norm` and `k_norm`, RoPE, the cache, attention and `o_proj`.
    """

    is_usual: bool = True
    projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    norm: Literal["each head", "all heads"] | None = None
    is_interleaved: bool = False
    rope_switch: str | None = None  # The attribute that says whether this layer has RoPE.
    soft_cap: str | None = None  # The attribute that holds it.
    scales_queries: bool = False  # By their position, as Llama 4 does.


ATTENTIONS = _named(
    "Attention",
    {
        Attention(): "Llama Mistral Ministral Qwen2 Gemma Granite Mixtral Qwen2VL Qwen2_5_VL",
        Attention(norm="each head"): "Qwen3 Qwen3Moe Gemma3 Qwen3VLText",
        Attention(norm="all heads"): "Olmo2",
        Attention(projections=("qkv_proj",)): "Phi3",
        Attention(is_interleaved=True): "Glm Glm4",
        Attention(rope_switch="use_rope"): "SmolLM3",
        Attention(soft_cap="attn_logit_softcapping"): "Gemma2",
        Attention(scales_queries=True): "Ministral3",
    },
)


class Norm(NamedTuple):
    kind: PrologueKind
    eps: str = "variance_epsilon"  # The attribute that holds it.


# "Fused" is the class that a pickle of an earlier release has, here and for MLPs.
NORMS = _named(
    "RMSNorm",
    {
        Norm("rms_norm"): "Fused Llama Mistral Ministral Ministral3 Qwen2 Qwen3 Phi3 Granite SmolLM3 Glm Glm4 Qwen3Moe "
        "Mixtral DeepseekV3 Qwen2VL Qwen2_5_VL Qwen3VLText",
        Norm("rms_norm_float32"): "Olmo2 GptOss",
        Norm("rms_norm_plus_one", "eps"): "Gemma Gemma2 Gemma3",
    },
)


class Mlp(NamedTuple):
    """The module is down_proj(activation(gate) × up)."""

    projections: tuple[str, ...] = ("gate_proj", "up_proj")
    activation: str = "act_fn"


MLPS = _named(
    "MLP",
    {
        Mlp(): "Fused Llama Mistral Ministral Ministral3 Qwen2 Qwen3 Gemma Gemma2 Gemma3 Olmo2 Granite SmolLM3 Qwen3Moe "
        "DeepseekV3 Qwen3VLText Qwen3_5 Qwen3_5Moe",
        Mlp(("gate_up_proj",), "activation_fn"): "Phi3 Glm Glm4",
    },
)

ACTIVATIONS: dict[str, PrologueKind] = {"SiLU": "silu_mul", "SiLUActivation": "silu_mul", "GELUTanh": "gelu_mul"}

# Experts that follow transformers' experts interface. The value says whether their gate is `act_fn(gate) × up`.
EXPERTS = _named("Experts", {True: "Qwen3Moe Mixtral DeepseekV3 Qwen3_5Moe", False: "GptOss"})

# Blocks that are only `experts` and the router `gate`.
MIXTURES = _named("SparseMoeBlock", {True: "Qwen3Moe Mixtral"})


class Router(NamedTuple):
    """The module takes the largest `top_k` of a softmax."""

    normalizes: str | None = None  # The attribute that says whether their sum is made one. Without it, it is.
    gives_float32: bool = False


ROUTERS = _named("TopKRouter", {Router("norm_topk_prob"): "Qwen3Moe", Router(gives_float32=True): "Mixtral"})

# These caches need only keys, values and a layer's index. The value has the kinds of layer that the fast loop serves.
CACHES = {
    "DynamicCache": ("DynamicLayer", "DynamicSlidingWindowLayer"),
    "StaticCache": ("StaticLayer", "StaticSlidingWindowLayer"),
    "Float8KVCache": ("Float8Layer",),
}

# These implementations compute plain attention under the model's masks.
PLAIN_ATTENTION = ("sdpa", "eager", "flash_attention_2", "flash_attention_3", "flex_attention")

# What `GenerationConfig.get_generation_mode` reads.
GENERATION_MODE_SETTINGS = [
    "constraints",
    "force_words_ids",
    "num_beams",
    "num_beam_groups",
    "do_sample",
    "top_k",
    "penalty_alpha",
    "use_mtp",
    "prompt_lookup_num_tokens",
    "assistant_early_exit",
    "dola_layers",
]

EMBEDDINGS = {"Embedding": True} | _named("TextScaledWordEmbedding", {True: "Gemma Gemma2 Gemma3"})

# In training, a module with one of these attributes above zero is random.
NOISE = ("attention_dropout", "jitter_noise", "p")


class Stack(NamedTuple):
    """The module is `embed_tokens`, its `layers` under causal masks with angles from `rotary_emb`, and `norm`."""

    windows: Literal["none", "all layers", "by layer type"] = "none"  # Which layers have `config.sliding_window`.
    embedding_factor: str | None = None  # The attribute that holds it.
    has_rope_by_layer_type: bool = False
    has_three_axes: bool = False  # Of position: time, height and width.


STACKS = _named(
    "Model",
    {
        Stack(): "Llama Gemma Olmo2 Glm Glm4",
        Stack("all layers"): "Mistral Ministral3 Phi3 Qwen3Moe Mixtral",
        Stack("by layer type"): "Ministral Qwen2 Qwen3 Gemma2 SmolLM3",
        Stack("by layer type", has_rope_by_layer_type=True): "Gemma3Text",
        Stack(embedding_factor="embedding_multiplier"): "Granite",
        Stack("by layer type", has_three_axes=True): "Qwen2VLText Qwen2_5_VLText",
        Stack(has_three_axes=True): "Qwen3VLText",
    },
)


class Head(NamedTuple):
    """After the prompt, the model is its decoder and `lm_head`. The fields name settings of its config."""

    soft_cap: str | None = None
    divisor: str | None = None
    restarts_at: str | None = None  # Past so many tokens, the model drops its cache and starts again.


HEADS = _named(
    "ForCausalLM",
    {
        Head(): "Llama Mistral Ministral Ministral3 Qwen2 Qwen3 Gemma Olmo2 SmolLM3 Glm Glm4 Qwen3Moe Mixtral",
        Head(soft_cap="final_logit_softcapping"): "Gemma2 Gemma3",
        Head(divisor="logits_scaling"): "Granite",
        Head(restarts_at="original_max_position_embeddings"): "Phi3",
    },
) | _named("ForConditionalGeneration", {Head(): "Llava Gemma3 Mistral3 Qwen2VL Qwen2_5_VL Qwen3VL"})
