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


_INPUT, _AFTER_ATTENTION = "input_layernorm", "post_attention_layernorm"
LAYERS = _named(
    "DecoderLayer",
    {
        Layer(): (
            "Arcee AriaText AXK1 AXK2 BitNet Cosmos3EdgeText Csm Cwm DeepseekOcr2Text DeepseekV2 DeepseekV3 "
            "DeepseekV32 DiffLlama Dots1 Ernie4_5 Ernie4_5_Moe EuroBert ExaoneMoe Gemma Glm Glm4Moe Glm4MoeLite "
            "Glm4vMoeText GptOss HunYuanDenseV1 HunYuanMoEV1 HunYuanVLDenseV1 HYV3 Idefics Laguna Llama Mellum "
            "MiMoV2Flash MiniMaxM2 Ministral Ministral3 Mistral Mistral4 Mixtral MllamaSelfAttention Olmoe PaddleOCR "
            "Qwen2 Qwen2_5_VL Qwen2_5Omni Qwen2Moe Qwen2VL Qwen3 Qwen3Moe Qwen3OmniMoeTalker "
            "Qwen3OmniMoeTalkerCodePredictor Qwen3OmniMoeThinkerText Qwen3VLMoeText Qwen3VLText SeedOss SmolLM3 "
            "SolarOpen Youtu"
        ),
        Layer(dropouts=("resid_attn_dropout", "resid_mlp_dropout")): "Phi3",
        Layer(dropouts=("dropout",)): "Emu3",
        Layer(factor="residual_multiplier"): "Granite Granite4VisionText GraniteSWA",
        Layer(factor="residual_scale"): "MiniCPM3",
        Layer((None, _AFTER_ATTENTION), (None, "post_feedforward_layernorm")): "Olmo2 Olmo3",
        Layer((_INPUT, _AFTER_ATTENTION), ("pre_feedforward_layernorm", "post_feedforward_layernorm")): (
            "Gemma2 Gemma3 TimesFm2_5"
        ),
        Layer((_INPUT, "post_self_attn_layernorm"), (_AFTER_ATTENTION, "post_mlp_layernorm")): (
            "Glm4 Glm4vText GlmImageText GlmOcrText"
        ),
        Layer((_INPUT, "post_norm1"), (_AFTER_ATTENTION, "post_norm2"), "residual_multiplier"): "HyperCLOVAX",
    },
) | _named("Layer", {Layer(): "BltTransformer DeepseekOcr2VisionEncoder PeAudioEncoder"})


class Attention(NamedTuple):
    """The module gives its input to its projections, and reads nothing else of it but its shape.

    If it `is_usual`, the rest is the norms `q_norm` and `k_norm`, RoPE, the cache, attention and `o_proj`.
    """

    is_usual: bool = True
    projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    norm: Literal["each head", "all heads"] | None = None
    norm_switch: str | None = None  # The attribute that says whether this layer has the norms.
    is_interleaved: bool = False
    rope_switch: str | None = None  # The attribute that says whether this layer has RoPE.
    soft_cap: str | None = None  # The attribute that holds it.
    scales_queries: bool = False  # By their position, as Llama 4 does.
    clip: str | None = None  # The setting of its config that clamps q, k and v. With it, attention is not usual.


ATTENTIONS = _named(
    "Attention",
    {
        Attention(): (
            "Arcee AriaText Cosmos3EdgeText Csm Cwm DeepseekOcr2Text DeepseekOcr2Vision Emu3 EuroBert Gemma "
            "Glm4vMoeText GlmImageText Granite Granite4VisionText HyperCLOVAX Llama Ministral Mistral Mixtral "
            "MllamaTextSelf PaddleOCR Qwen2 Qwen2_5_VL Qwen2_5Omni Qwen2Moe Qwen2VL SeedOss SolarOpen"
        ),
        Attention(norm="each head"): (
            "Dots1 Gemma3 HYV3 Mellum Qwen3 Qwen3Moe Qwen3OmniMoeTalkerCodePredictor Qwen3OmniMoeThinkerText "
            "Qwen3VLMoeText Qwen3VLText"
        ),
        Attention(norm="each head", norm_switch="use_qk_norm"): "Glm4Moe",
        Attention(norm="all heads"): "MiniMaxM2 Olmo2 Olmo3",
        Attention(norm="all heads", clip="clip_qkv"): "Olmoe",
        Attention(projections=("qkv_proj",)): "Phi3",
        Attention(is_interleaved=True): "Ernie4_5 Ernie4_5_Moe Glm Glm4",
        Attention(rope_switch="use_rope"): "SmolLM3",
        Attention(soft_cap="attn_logit_softcapping"): "Gemma2",
        Attention(scales_queries=True): "Ministral3",
        Attention(is_usual=False): (
            "BitNet BltSelf Chameleon DiffLlama Doge Ernie4_5_VLMoeText Evolla ExaoneMoe Glm4vText GlmOcrText GptOss "
            "GraniteSWA HunYuanDenseV1 HunYuanMoEV1 HunYuanVLDenseV1 MiMoV2Flash PeAudioEncoder Qwen3_5 Qwen3_5Moe "
            "Qwen3Next Qwen3OmniMoeCode2Wav TimesFm2_5"
        ),
    },
)


class Norm(NamedTuple):
    kind: PrologueKind
    eps: str = "variance_epsilon"  # The attribute that holds it.


# "Fused" is the class that a pickle of an earlier release has, here and for MLPs.
NORMS = _named(
    "RMSNorm",
    {
        Norm("rms_norm"): (
            "Arcee AriaText AXK1 AXK2 BitNet Blt Cosmos3EdgeText Csm Cwm DeepseekOcr2Text DeepseekOcr2Vision "
            "DeepseekV2 DeepseekV3 DeepseekV32 DiffLlama Dots1 Emu3 Ernie4_5 Ernie4_5_Moe EuroBert ExaoneMoe Fused "
            "Glm Glm4 Glm4Moe Glm4MoeLite Glm4v Glm4vMoeText GlmImage GlmOcr Granite Granite4VisionText GraniteSWA "
            "HunYuanDenseV1 HunYuanMoEV1 HunYuanVL HyperCLOVAX HYV3 Idefics Laguna Llama Mellum MiMoV2Flash MiniCPM3 "
            "MiniMaxM2 Ministral Ministral3 Mistral Mistral4 Mixtral MllamaText Olmoe PaddleOCR PeAudioEncoder Phi3 "
            "Qwen2 Qwen2_5_VL Qwen2_5Omni Qwen2Moe Qwen2VL Qwen3 Qwen3Moe Qwen3OmniMoe Qwen3OmniMoeThinkerText "
            "Qwen3VLMoeText Qwen3VLText SeedOss SmolLM3 SolarOpen TimesFm2_5 Youtu"
        ),
        Norm("rms_norm_float32"): "GptOss Olmo2 Olmo3",
        Norm("rms_norm_plus_one", "eps"): "Gemma Gemma2 Gemma3",
    },
)


class Mlp(NamedTuple):
    """The module is down_proj(norm(activation(gate) × up))."""

    projections: tuple[str, ...] = ("gate_proj", "up_proj")
    activation: str = "act_fn"
    norm: str | None = None


MLPS = _named(
    "MLP",
    {
        Mlp(): (
            "AriaSharedExperts AXK1 AXK2 Blt Chameleon Csm Cwm DeepseekOcr2Text DeepseekOcr2Vision DeepseekV2 "
            "DeepseekV3 DeepseekV32 DiffLlama Doge Dots1 Emu3 Ernie4_5 Ernie4_5_Moe Ernie4_5_VLMoe EuroBert Evolla "
            "ExaoneMoe Fused Gemma Gemma2 Gemma3 Glm4Moe Glm4MoeLite Glm4vMoeText GlmMoeDsa Granite "
            "Granite4VisionText GraniteSWA HunYuanDenseV1 HunYuanMoEV1 HunYuanVL HyperCLOVAX HYV3 Idefics Laguna "
            "Llama Mellum MiMoV2Flash MiniCPM3 Ministral Ministral3 Mistral Mistral4 MllamaText Olmo2 Olmo3 PaddleOCR "
            "PeAudioEncoder Qwen2 Qwen2Moe Qwen3 Qwen3_5 Qwen3_5Moe Qwen3Moe Qwen3Next Qwen3OmniMoe "
            "Qwen3OmniMoeTalkerText Qwen3OmniMoeThinkerText Qwen3VLMoeText Qwen3VLText SeedOss SmolLM3 SolarOpen "
            "Youtu"
        ),
        Mlp(("gate_up_proj",), "activation_fn"): "Glm Glm4 Glm4vText GlmImageText GlmOcrText Phi3",
        Mlp(norm="ffn_sub_norm"): "BitNet",
    },
) | {"Qwen3OmniMoeCode2WavMlp": Mlp()}

ACTIVATIONS: dict[str, PrologueKind] = {"SiLU": "silu_mul", "SiLUActivation": "silu_mul", "GELUTanh": "gelu_mul"}

# Experts that follow transformers' experts interface. The value says whether their gate is `act_fn(gate) × up`.
EXPERTS = _named(
    "Experts",
    {
        True: (
            "AXK1 AXK2 DeepseekOcr2Text DeepseekV2 DeepseekV3 DeepseekV32 Dots1 Ernie4_5_Moe Ernie4_5_VLMoeMoe "
            "ExaoneMoe Glm4Moe Glm4MoeLite Glm4vMoeText GlmMoeDsa GraniteMoe HunYuanMoEV1 HYV3 Laguna Mellum "
            "MiMoV2Flash MiniMaxM2 Mistral4 Mixtral Olmoe Phimoe Qwen2Moe Qwen3_5Moe Qwen3Moe Qwen3Next "
            "Qwen3OmniMoeTalkerText Qwen3OmniMoeThinkerText Qwen3VLMoeText SolarOpen"
        ),
        False: "GptOss",
    },
)

# Blocks that are only `experts` and the router `gate`.
MIXTURES = _named("SparseMoeBlock", {True: "Mellum Mixtral Olmoe Qwen3Moe Qwen3OmniMoeThinkerText Qwen3VLMoeText"})


class Router(NamedTuple):
    """The module takes the largest `top_k` of a softmax."""

    normalizes: str | None = None  # The attribute that says whether their sum is made one. Without it, it is.
    gives_float32: bool = False


ROUTERS = _named(
    "TopKRouter",
    {
        Router("norm_topk_prob"): "Mellum Olmoe Qwen3Moe Qwen3OmniMoeThinkerText",
        Router(): "Qwen3VLMoeText",
        Router(gives_float32=True): "Mixtral",
    },
)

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
NOISE = ("attention_dropout", "residual_dropout", "dropout", "jitter_noise", "p")


class Stack(NamedTuple):
    """The module is `embed_tokens`, its `layers` under causal masks with angles from `rotary_emb`, and `norm`."""

    windows: Literal["none", "all layers", "by layer type"] = "none"  # Which layers have `config.sliding_window`.
    embedding_factor: str | None = None  # The attribute that holds it.
    has_rope_by_layer_type: bool = False
    has_three_axes: bool = False  # Of position: time, height and width.


STACKS = _named(
    "Model",
    {
        Stack(): "Ernie4_5 Gemma Glm Glm4 Llama Olmo2 Olmoe SeedOss",
        Stack("all layers"): "Ministral3 Mistral Mixtral Phi3 Qwen3Moe",
        Stack("by layer type"): "Cwm Gemma2 Ministral Qwen2 Qwen3 SmolLM3",
        Stack("by layer type", has_rope_by_layer_type=True): "Gemma3Text Mellum Olmo3",
        Stack(embedding_factor="embedding_multiplier"): "Granite",
        Stack("by layer type", has_three_axes=True): "Qwen2_5_VLText Qwen2VLText",
        Stack(has_three_axes=True): "Qwen3VLMoeText Qwen3VLText",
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
        Head(): (
            "Cwm Ernie4_5 Gemma Glm Glm4 Llama Mellum Ministral Ministral3 Mistral Mixtral Olmo2 Olmo3 Olmoe Qwen2 "
            "Qwen3 Qwen3Moe SeedOss SmolLM3"
        ),
        Head(soft_cap="final_logit_softcapping"): "Gemma2 Gemma3",
        Head(divisor="logits_scaling"): "Granite",
        Head(restarts_at="original_max_position_embeddings"): "Phi3",
    },
)
HEADS |= _named(
    "ForConditionalGeneration",
    {
        Head(): (
            "Gemma3 Idefics3 InternVL Llava LlavaNext LlavaNextVideo LlavaOnevision Mistral3 Qwen2_5_VL Qwen2VL "
            "Qwen3VL Qwen3VLMoe SmolVLM"
        ),
    },
)
