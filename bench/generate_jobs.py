"""The contenders of `generate.py`. Each gets ready, yields once, and then yields its figures as (name, value)."""

import functools
import os
import tempfile
import time

import torch

COMMON = {"max_position_embeddings": 16384, "dtype": "bfloat16", "eos_token_id": None, "bos_token_id": None}
MODELS = {
    "8B": (
        "Llama",
        {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
        | {"num_attention_heads": 32, "num_key_value_heads": 8},
    ),
    "Experts": (
        "Qwen3Moe",
        {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 12, "vocab_size": 151936}
        | {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
        | {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
    ),
    "7B": (
        "Qwen2",
        {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
        | {"num_attention_heads": 28, "num_key_value_heads": 4},
    ),
}
MODELS["Experts×2"] = MODELS["Experts"][0], MODELS["Experts"][1] | {"num_hidden_layers": 24}
PROMPT, FEW, MANY = 256, 8, 136  # A token's time is the difference between two calls, over that of their lengths.


def config_of(name, **more):
    import transformers

    family, sizes = MODELS[name]
    return getattr(transformers, f"{family}Config")(architectures=[f"{family}ForCausalLM"], **sizes, **COMMON, **more)


def random_model(name):
    """Embeddings are large, so that tokens differ enough to choose different experts."""
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config_of(name))
    model.to_empty(device="cuda").model.rotary_emb = type(model.model.rotary_emb)(model.config).cuda()
    for key, parameter in model.named_parameters():
        parameter.data.normal_(mean=float("norm" in key), std=1 if "embed" in key else 0.02)
    return model.eval()


def quantized(name):
    import f8sub

    f8sub.quantize_(model := random_model(name), f8sub.Float8DynamicConfig(granularity=f8sub.PerRow()))
    torch.cuda.empty_cache()
    return model


def call_seconds(model, batch, prompt, new, **options):
    ids = torch.randint(100_000, (batch, prompt), device="cuda")
    mask = torch.ones_like(ids)
    if cache := options.get("past_key_values"):
        cache.reset()
    torch.cuda.synchronize()
    start = time.perf_counter()
    tokens = model.generate(ids, attention_mask=mask, max_new_tokens=new, **options).tolist()
    seconds = time.perf_counter() - start
    if len(tokens[0]) != prompt + new:
        raise RuntimeError(f"{len(tokens[0]) - prompt} tokens were made in place of {new}")
    return seconds


def best_ms(seconds, *arguments, rounds=3, **options):
    return 1e3 * min(seconds(*arguments, **options) for _ in range(rounds))


def token_ms(seconds, batch, prompt=PROMPT, rounds=3, **options):
    few, many = (best_ms(seconds, batch, prompt, new, rounds=rounds, **options) for new in (FEW, MANY))
    return (many - few) / (MANY - FEW)


def shared_figures(seconds):
    yield "A token at batch 1", token_ms(seconds, 1)
    yield "A token at batch 32", token_ms(seconds, 32)
    yield "First token after 4096", best_ms(seconds, 1, 4096, 1, rounds=6)
    yield "A token after 8192", token_ms(seconds, 1, 8192, rounds=2)
    yield "A call of 32 tokens, a token", best_ms(seconds, 1, PROMPT, 32, rounds=5) / 32


def f8sub_fused(name):
    """It builds its model only when it is asked for figures, so that nothing else compiles during its first call."""
    os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp()
    import f8sub

    config_of(name)
    yield
    f8sub.fuse_(model := quantized(name))
    seconds, weights = functools.partial(call_seconds, model), torch.cuda.memory_allocated()
    yield "First call, s", seconds(1, PROMPT, 32)
    yield from shared_figures(seconds)
    yield "A token with top-p", token_ms(seconds, 1, do_sample=True, top_p=0.9)
    yield "A token with top-p and no top-k", token_ms(seconds, 1, do_sample=True, top_p=0.9, top_k=0)
    yield "First token after a new length near 4096", 1e3 * min(seconds(1, 4096 - less, 1) for less in (3, 5, 7))
    torch.cuda.reset_peak_memory_stats()
    seconds(32, 16, 512)
    config = model.config
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    cache = 32 * 528 * config.num_hidden_layers * config.num_key_value_heads * head_size * 4
    yield "Peak MB beyond weights and cache", (torch.cuda.max_memory_allocated() - weights - cache) / 1e6
    yield "GB read for a token", bytes_read(model) / 1e9


def bytes_read(model):
    """At batch 1, without the cache."""
    total = 0
    for key, weight in model.named_parameters():
        size = sum(part.nbytes for part in (weight.qdata, weight.scale)) if hasattr(weight, "qdata") else weight.nbytes
        share = model.config.num_experts_per_tok / len(weight) if weight.dim() == 3 else "embed" not in key
        total += size * share
    return total


def compiled_static(make_model, name):
    """transformers' fastest loop. One cache serves every call, so that its CUDA graph is recorded once."""
    import transformers

    seconds = functools.partial(call_seconds, model := make_model(name))
    cache = transformers.StaticCache(model.config, max_cache_len=PROMPT + MANY)
    seconds(1, PROMPT, FEW, past_key_values=cache)
    seconds(1, 4096, 1)
    torch.cuda.empty_cache()
    yield
    yield "A token at batch 1", token_ms(seconds, 1, rounds=2, past_key_values=cache)
    yield "First token after 4096", best_ms(seconds, 1, 4096, 1)


def randomize_vllm(model):
    """vLLM's dummy weights are nearly zero, which a GPU multiplies with less power, and so faster."""
    for key, parameter in model.named_parameters():
        if parameter.dtype == torch.float8_e4m3fn:
            for part in parameter.data.unbind() if parameter.dim() == 3 else [parameter.data]:
                part.copy_(torch.randn_like(part, dtype=torch.bfloat16).mul_(100).clamp_(-448, 448))
        elif "scale" not in key:
            parameter.data.normal_(mean=float("norm" in key), std=1 if "embed" in key else 0.02)
        elif "weight" in key:
            parameter.data.fill_(2e-4)


def float8(strategy, **more):
    is_dynamic = strategy in ("token", "group")
    return {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy, "dynamic": is_dynamic, **more}


CHECKPOINTS = {
    "rows": {"weights": float8("channel"), "input_activations": float8("token")},
    "blocks": {
        "weights": float8("block", block_structure=[128, 128]),
        "input_activations": float8("group", group_size=128),
    },
}


def vllm_timer(name, scheme, batch, cache_gib, **options):
    """Starts vLLM in this process, on a float8 checkpoint. Returns a function like `call_seconds`."""
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    os.environ |= {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_LOGGING_LEVEL": "ERROR"}
    os.environ["VLLM_USE_DEEP_GEMM"] = str(int(scheme == "blocks"))
    from vllm import LLM, SamplingParams

    groups = {"all": {"targets": ["Linear"], **CHECKPOINTS[scheme]}}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}
    config = config_of(name, quantization_config=settings | {"ignore": ["lm_head", "re:.*mlp.gate$"]})
    config.save_pretrained(folder := tempfile.mkdtemp())
    engine = LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=8448,
        max_num_seqs=batch,
        max_num_batched_tokens=8448,
        gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=int(cache_gib * 2**30),
        **options,
    )
    engine.apply_model(randomize_vllm)

    def seconds(batch, prompt, new):
        prompts = [{"prompt_token_ids": ids} for ids in torch.randint(100_000, (batch, prompt)).tolist()]
        sampling = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        engine.generate(prompts, sampling, use_tqdm=False)
        return time.perf_counter() - start

    return seconds


def vllm_float8(name):
    """Stock vLLM on a PerRow checkpoint."""
    graphs = {"cudagraph_capture_sizes": [1, 32]}
    seconds = vllm_timer(name, "rows", 32, 2 if name == "8B" else 1, compilation_config=graphs)
    seconds(32, PROMPT, FEW)
    torch.cuda.empty_cache()
    yield
    yield from shared_figures(seconds)


JOBS = {
    "vLLM": vllm_float8,
    "bf16": functools.partial(compiled_static, random_model),
    "quantize_": functools.partial(compiled_static, quantized),
    "f8sub": f8sub_fused,
}
