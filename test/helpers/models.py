"""transformers models that are built from a config, and real ones from the hub."""

import os
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from huggingface_hub import errors, hf_hub_download
from support import uneven

from f8sub import Float8Tensor

VOCABULARY = 256
# 192 and 320 leave ragged blocks of 128.
_SIZES = {"hidden_size": 192, "intermediate_size": 320, "num_attention_heads": 4, "num_key_value_heads": 2}
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}


def decoder(model_type="llama", **options):
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | _TOKENS | {"num_hidden_layers": 2} | options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


_DEEPSEEK = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
MIXTURES = {
    **{name: {"num_local_experts": 4} for name in ("mixtral", "phimoe", "gpt_oss", "granitemoe", "llama4_text")},
    **{name: {"num_experts": 4} for name in ("qwen3_moe", "olmoe")},
    "qwen2_moe": {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "deepseek_v3": _DEEPSEEK | {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32},
    "glm4_moe": _DEEPSEEK,
    "jetmoe": {"num_local_experts": 4, "kv_channels": 32},
}


def mixture(model_type, **options):
    """One layer with four experts of uneven size. With 192 rows, a block of 128 would hold both gate and up."""
    sizes = {"num_hidden_layers": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 192, "intermediate_size": 192}
    model = decoder(model_type, **sizes | MIXTURES[model_type] | options)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 3 or name.endswith("proj_bias"):
            sizes = 2 ** torch.linspace(-1, 1, 4).view(-1, *[1] * (parameter.dim() - 1))
            parameter.data.copy_(uneven(*parameter.shape[1:], block=32) * torch.randn(parameter.shape) * sizes / 200)
    return model


def expert_names(model):
    return {name.removesuffix(".weight") for name, parameter in model.named_parameters() if parameter.dim() == 3}


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=192, n_head=4, n_layer=2, **_TOKENS)).eval()


def t5():
    sizes = {"d_model": 192, "d_ff": 320, "d_kv": 48, "num_heads": 4, "num_layers": 1, "vocab_size": VOCABULARY}
    config = transformers.T5Config(**sizes, feed_forward_proj="gated-gelu", decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config).eval()


def llava():
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(text_config=decoder().config, vision_config=vision | {"image_size": 32})
    return transformers.LlavaForConditionalGeneration(config).eval()


ARCHITECTURES = {
    "llama": decoder,
    "tied": lambda: decoder(tie_word_embeddings=True),
    "qwen3": lambda: decoder("qwen3"),
    "phi3": lambda: decoder("phi3"),
    "mixtral": lambda: decoder("mixtral", num_local_experts=2),
    "neox": lambda: decoder("gpt_neox"),
    "gpt2": gpt2,
    "t5": t5,
    "llava": llava,
}


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def token_ids(count, device="cpu", batch=1):
    return torch.randint(2, VOCABULARY, (batch, count)).to(device)


def float8_names(model):
    """The layers whose weight is a Float8Tensor, named as in a report."""
    parameters = model.named_parameters(remove_duplicate=False)
    return {name.removesuffix(".weight") for name, parameter in parameters if isinstance(parameter, Float8Tensor)}


def located(name):
    """What to give `from_pretrained`: a copy in the folder F8SUB_TEST_MODELS if there is one, or else the name."""
    folder = os.environ.get("F8SUB_TEST_MODELS")
    if folder and (copy := Path(folder, name.rpartition("/")[2])).is_dir():
        return str(copy)
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError as error:
        if isinstance(error.__cause__, errors.LocalEntryNotFoundError):
            pytest.skip("huggingface.co cannot be reached, and the model is not cached")
        raise
    return name


def smollm2_folder():
    """The files are asked for by name, as `from_pretrained` does, since a mirror of the hub may not list them."""
    if Path(name := located("HuggingFaceTB/SmolLM2-135M-Instruct")).is_dir():
        return name
    for file in "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json":
        hf_hub_download(name, file)
    return str(Path(hf_hub_download(name, "model.safetensors")).parent)
