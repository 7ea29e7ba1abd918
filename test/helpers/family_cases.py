"""A tiny model of each family that `fuse_` knows."""

import dataclasses
import functools
import importlib

import torch
import transformers
from models import VOCABULARY
from torch import nn

WINDOW = {"sliding_window": 6}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
DENSE_FIRST = {"mlp_only_layers": [0]}
BIASES = {"attention_bias": True, "mlp_bias": True}
IMAGE_TOKEN = 1  # `token_ids` gives none below 2.

# A config takes those of these that it has.
_SETTINGS = {
    "vocab_size": VOCABULARY,
    "hidden_size": 192,
    "intermediate_size": 320,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 48,
    "initializer_range": 0.05,  # Attention is sharp enough to show a wrong angle.
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "moe_topk"], 2),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 64),
    **dict.fromkeys(["n_group", "topk_group", "n_shared_experts", "first_k_dense_replace"], 1),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim", "index_head_dim"], 32),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "qk_rope_head_dim"], 16),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "index_n_heads"], 2),
}
_LATENT = {"num_key_value_heads": 4, "head_dim": 16}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_SPARSE_SECOND = {"mlp_layer_types": ["dense", "sparse"]}


def rope(kind="default", **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **parameters}}


def three_axes(*sections, **parameters):
    return rope(mrope_section=list(sections or (8, 8, 8)), **parameters)


def _config(cls, **options):
    fields = {field.name for field in dataclasses.fields(cls)}
    return cls(**{name: value for name, value in _SETTINGS.items() if name in fields} | options)


def text_config(model_type, **options):
    return _config(transformers.CONFIG_MAPPING[model_type], **options)


def causal(model_type, **options):
    return lambda: transformers.AutoModelForCausalLM.from_config(text_config(model_type, **options))


def part(path, config, **options):
    """The decoder inside a larger model, or one layer of it."""

    def build():
        folder, name = path.split(".")
        cls = getattr(importlib.import_module(f"transformers.models.{folder}.modeling_{folder}"), name)
        configs = importlib.import_module(f"transformers.models.{folder}.configuration_{folder}")
        settings = _config(getattr(configs, config), attn_implementation="sdpa", **options)
        return OneLayer(cls, settings) if name.endswith("Layer") else cls(settings)

    return build


class OneLayer(nn.Module):
    """It stands for a decoder whose inputs are not text."""

    def __init__(self, cls, config):
        super().__init__()
        self.config, self.embed_tokens, self.layer = config, nn.Embedding(VOCABULARY, 192), cls(config, 0)

    def forward(self, ids):
        x = self.embed_tokens(ids)
        angles = (torch.arange(ids.shape[1])[:, None] / torch.arange(1, 25)).repeat(1, 1, 2).to(x)
        positions = torch.arange(ids.shape[1])[None]
        return self.layer(
            x, attention_mask=None, position_ids=positions, position_embeddings=(angles.cos(), angles.sin())
        )


_FACTORS = {"short_factor": [1.5] * 12, "long_factor": [4.0] * 12}

# These run on a GPU too, so they have the same widths.
COMMON = {
    "llama": causal("llama", **BIASES),
    "mistral": causal("mistral", **WINDOW),
    "ministral": causal("ministral", **ALTERNATING),
    "ministral3": causal(
        "ministral3",
        max_position_embeddings=16,
        **rope("yarn", factor=4.0, original_max_position_embeddings=4, llama_4_scaling_beta=0.5),
    ),
    "qwen2": causal("qwen2", **QWEN_WINDOW),
    "qwen3": causal("qwen3", **QWEN_WINDOW),
    "gemma2": causal("gemma2", **WINDOW, final_logit_softcapping=2.0),
    "gemma2 with soft caps": causal("gemma2", **WINDOW, attn_logit_softcapping=0.5, attn_implementation="eager"),
    "gemma3": causal("gemma3_text", **ALTERNATING, final_logit_softcapping=2.0),
    "phi3": causal("phi3", **WINDOW, partial_rotary_factor=0.5),
    "olmo2": causal("olmo2"),
    "granite": causal(
        "granite", residual_multiplier=0.3, logits_scaling=2.0, embedding_multiplier=3.0, attention_multiplier=0.1
    ),
    "smollm3": causal("smollm3", no_rope_layer_interval=2),
    "glm4": causal("glm4"),
    "qwen3_moe": causal("qwen3_moe", **DENSE_FIRST, norm_topk_prob=True),
    "mixtral": causal("mixtral", **WINDOW, intermediate_size=64),
}

# The prompt has 9 tokens, so the steps cross position 12.
ROPES = {
    "linear": causal("llama", **rope("linear", factor=4.0)),
    "dynamic": causal("llama", max_position_embeddings=12, **rope("dynamic", factor=4.0)),
    "yarn": causal(
        "llama", max_position_embeddings=48, **rope("yarn", factor=4.0, original_max_position_embeddings=12)
    ),
    "longrope": causal(
        "llama",
        max_position_embeddings=48,
        **rope(
            "longrope", factor=4.0, original_max_position_embeddings=12, short_factor=[1.5] * 24, long_factor=[4.0] * 24
        ),
    ),
    "llama3": causal(
        "llama",
        **rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=12),
    ),
    "phi3 past its short factors": causal(
        "phi3",
        max_position_embeddings=32,
        original_max_position_embeddings=8,
        **rope("longrope", partial_rotary_factor=0.5, **_FACTORS),
    ),
}

_PLAIN = """arcee aria_text bitnet diffllama doge dots1 ernie4_5 ernie4_5_moe gemma glm granitemoe hunyuan_v1_dense
    hunyuan_v1_moe hy_v3 minimax_m2 olmoe phimoe qwen2_moe seed_oss solar_open"""
_WITH_LATENT_ATTENTION = "axk1 axk2 deepseek_v2 deepseek_v3 deepseek_v32 glm4_moe_lite glm_moe_dsa minicpm3 youtu"

OTHERS = {
    **{name: causal(name) for name in _PLAIN.split()},
    **{name: causal(name, **_LATENT) for name in _WITH_LATENT_ATTENTION.split()},
    **{name: causal(name, **ALTERNATING) for name in ("cwm", "olmo3", "gpt_oss", "granite_swa", "exaone_moe")},
    **{name: causal(name, **_HYBRID) for name in ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")},
    **{name: causal(name, **ALTERNATING, **_SPARSE_SECOND) for name in ("mellum", "mimo_v2_flash", "laguna")},
    "qwen3_moe without normalized weights": causal("qwen3_moe", **WINDOW, use_sliding_window=True),
    "gemma2 without soft caps": causal("gemma2", attn_logit_softcapping=None, final_logit_softcapping=None),
    "olmoe with a clamp": causal("olmoe", clip_qkv=0.5),
    "glm4_moe": causal("glm4_moe", head_dim=48),
    "glm4_moe with norms": causal("glm4_moe", head_dim=48, use_qk_norm=True),
    "hyperclovax": causal("hyperclovax", residual_multiplier=0.3, use_post_norm=True),
    "hyperclovax without later norms": causal("hyperclovax", residual_multiplier=0.3, use_post_norm=False),
    "mistral4": part("mistral4.Mistral4Model", "Mistral4Config", num_key_value_heads=4),
    "chameleon": part("chameleon.ChameleonDecoderLayer", "ChameleonConfig"),
    "cosmos3_edge": part("cosmos3_edge.Cosmos3EdgeTextModel", "Cosmos3EdgeTextConfig", **three_axes()),
    "csm": part("csm.CsmDecoderLayer", "CsmConfig"),
    "blt": part("blt.BltTransformerLayer", "BltLocalEncoderConfig"),
    "deepseek_ocr2": part("deepseek_ocr2.DeepseekOcr2TextModel", "DeepseekOcr2TextConfig", **_SPARSE_SECOND),
    "deepseek_ocr2 vision": part("deepseek_ocr2.DeepseekOcr2VisionEncoderLayer", "DeepseekOcr2VisionEncoderConfig"),
    "emu3": part("emu3.Emu3TextModel", "Emu3TextConfig"),
    "ernie4_5_vl_moe": part(
        "ernie4_5_vl_moe.Ernie4_5_VLMoeTextModel",
        "Ernie4_5_VLMoeTextConfig",
        moe_intermediate_size=[64, 64],
        **three_axes(),
    ),
    "eurobert": part("eurobert.EuroBertDecoderLayer", "EuroBertConfig"),
    "evolla": part("evolla.EvollaDecoderLayer", "EvollaConfig", num_hidden_layers=8, aligner_num_add_layers=2),
    "glm4v": part("glm4v.Glm4vTextModel", "Glm4vTextConfig", **three_axes(4, 4, 4, partial_rotary_factor=0.5)),
    "glm4v_moe": part(
        "glm4v_moe.Glm4vMoeTextModel", "Glm4vMoeTextConfig", **three_axes(4, 4, 4, partial_rotary_factor=0.5)
    ),
    "glm_image": part("glm_image.GlmImageTextModel", "GlmImageTextConfig", **three_axes()),
    "glm_ocr": part("glm_ocr.GlmOcrTextModel", "GlmOcrTextConfig", **three_axes()),
    "granite4_vision": part(
        "granite4_vision.Granite4VisionTextDecoderLayer", "Granite4VisionTextConfig", residual_multiplier=0.3
    ),
    "hunyuan_vl": part("hunyuan_vl.HunYuanVLDenseV1DecoderLayer", "HunYuanVLTextConfig"),
    "idefics": part("idefics.IdeficsDecoderLayer", "IdeficsConfig"),
    "mllama": part("mllama.MllamaTextModel", "MllamaTextConfig", cross_attention_layers=[]),
    "paddleocr_vl": part("paddleocr_vl.PaddleOCRTextModel", "PaddleOCRTextConfig", **three_axes()),
    "pe_audio": part("pe_audio.PeAudioEncoderLayer", "PeAudioEncoderConfig"),
    "qwen2_5_omni": part("qwen2_5_omni.Qwen2_5OmniThinkerTextModel", "Qwen2_5OmniTextConfig", **three_axes()),
    "qwen3_omni thinker": part(
        "qwen3_omni_moe.Qwen3OmniMoeThinkerTextModel", "Qwen3OmniMoeTextConfig", **three_axes(), **DENSE_FIRST
    ),
    "qwen3_omni talker": part(
        "qwen3_omni_moe.Qwen3OmniMoeTalkerDecoderLayer",
        "Qwen3OmniMoeTalkerTextConfig",
        shared_expert_intermediate_size=64,
    ),
    "qwen3_omni predictor": part(
        "qwen3_omni_moe.Qwen3OmniMoeTalkerCodePredictorDecoderLayer", "Qwen3OmniMoeTalkerCodePredictorConfig"
    ),
    "qwen3_omni code2wav": part("qwen3_omni_moe.Qwen3OmniMoeCode2WavTransformerLayer", "Qwen3OmniMoeCode2WavConfig"),
    "timesfm2_5": part("timesfm2_5.TimesFm2_5DecoderLayer", "TimesFm2_5Config", num_key_value_heads=4),
}

_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 4}
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 192}
_QWEN_TOWER |= {"patch_size": 4}
_QWEN3_TOWER = _QWEN_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}


def _with_vision(model_type, text_type, text, tower, **options):
    def build():
        cls = transformers.CONFIG_MAPPING[model_type]
        decoder = text_config(text_type, **text).to_dict()
        config = cls(text_config=decoder, vision_config=dict(tower), image_token_id=IMAGE_TOKEN, **options)
        return transformers.AutoModelForImageTextToText.from_config(config)

    return build


def _pixels(*shape, **others):
    return lambda ids: (
        {"pixel_values": torch.randn(len(ids), *shape)}
        | {name: torch.tensor([value] * len(ids)) for name, value in others.items()}
    )


def _patches(ids):
    grids, kinds = torch.tensor([[1, 4, 6]] * len(ids)), (ids == IMAGE_TOKEN).int()
    return {"pixel_values": torch.randn(24 * len(ids), 96), "image_grid_thw": grids, "mm_token_type_ids": kinds}


def _gemma_pixels(ids):
    return _pixels(3, 16, 16)(ids) | {"token_type_ids": (ids == IMAGE_TOKEN).long()}


_tiles = _pixels(2, 3, 16, 16, image_sizes=[16, 16])
_llava = functools.partial(_with_vision, vision_feature_layer=-1)
_CLIP = _TOWER | {"patch_size": 8, "model_type": "clip_vision_model"}
_PINS = {"image_grid_pinpoints": [[16, 16]]}

# Each has the model, the tokens of one image, and the inputs that hold an image for each sequence.
WITH_VISION = {
    "llava": (_llava("llava", "llama", {}, _CLIP), 4, _pixels(3, 16, 16)),
    "gemma3": (
        _with_vision(
            "gemma3", "gemma3_text", ALTERNATING | {"final_logit_softcapping": 2.0}, _TOWER, mm_tokens_per_image=4
        ),
        4,
        _gemma_pixels,
    ),
    "qwen2_5_vl": (_with_vision("qwen2_5_vl", "qwen2_5_vl_text", three_axes() | QWEN_WINDOW, _QWEN_TOWER), 6, _patches),
}
OTHERS_WITH_VISION = {
    "llava_next": (_llava("llava_next", "mistral", WINDOW, _CLIP, **_PINS), 10, _tiles),
    "llava_next_video": (_llava("llava_next_video", "llama", {}, _CLIP, **_PINS), 10, _tiles),
    "llava_onevision": (
        _llava("llava_onevision", "qwen2", {}, _CLIP | {"model_type": "siglip_vision_model"}, **_PINS),
        10,
        _tiles,
    ),
    "mistral3": (
        _with_vision("mistral3", "mistral", {}, _TOWER | {"head_dim": 16}),
        4,
        _pixels(3, 16, 16, image_sizes=[16, 16]),
    ),
    "internvl": (_with_vision("internvl", "qwen2", {}, _TOWER), 4, _pixels(3, 16, 16)),
    "idefics3": (_with_vision("idefics3", "llama", {}, _TOWER), 4, _pixels(1, 3, 16, 16)),
    "smolvlm": (_with_vision("smolvlm", "llama", {}, _TOWER), 4, _pixels(1, 3, 16, 16)),
    "qwen2_vl": (
        _with_vision(
            "qwen2_vl",
            "qwen2_vl_text",
            three_axes() | QWEN_WINDOW,
            {"depth": 1, "embed_dim": 32, "hidden_size": 192, "num_heads": 2, "patch_size": 4},
        ),
        6,
        _patches,
    ),
    "qwen3_vl": (_with_vision("qwen3_vl", "qwen3_vl_text", three_axes(), _QWEN3_TOWER), 6, _patches),
    "qwen3_vl_moe": (
        _with_vision("qwen3_vl_moe", "qwen3_vl_moe_text", three_axes() | DENSE_FIRST, _QWEN3_TOWER),
        6,
        _patches,
    ),
}
