"""A vLLM platform for tests. PyPI's wheel has the Python of vLLM's CPU platform, but none of its C++.

Attention is computed here in plain torch, and Triton's interpreter runs the bookkeeping kernels of the newer releases.
The scheduler, the loaders, the ranks, the compiler and the server are vLLM's own.
"""

import torch

# vLLM looks these up or calls them, but greedy decoding with no custom ops uses no result of theirs.
UNUSED = ["init_cpu_memory_env", "get_scheduler_metadata", "cpu_topk_topp_exact", "silu_and_mul", "gelu_and_mul"]
UNUSED += ["gelu_tanh_and_mul"]
# vLLM chooses among its C++ kernels by these. They are hidden, so that it takes the same paths on every processor.
EXTENSIONS = "amx", "avx512"


def activate():
    plain = {name: value for name, value in torch.cpu.get_capabilities().items() if not name.startswith(EXTENSIONS)}
    torch.cpu.get_capabilities = lambda: plain
    for op in compute_slot_mapping_kernel_impl, cpu_attn_reshape_and_cache, cpu_attention_with_kv_cache:
        setattr(torch.ops._C, op.__name__, op)
    for name in UNUSED:
        setattr(torch.ops._C, name, lambda *arguments: torch.zeros(0))
    torch.ops._moe_C.topk_softmax = topk_softmax
    return "cpu_platform_class.Platform"


def topk_softmax(weights, choices, sources, logits, renormalizes, *others):
    chosen = logits.float().softmax(-1).topk(weights.shape[1])
    weights.copy_(chosen.values / chosen.values.sum(-1, keepdim=True) if renormalizes else chosen.values)
    choices.copy_(chosen.indices)


def compute_slot_mapping_kernel_impl(query_starts, positions, block_table, slots, block_size):
    for request, (start, end) in enumerate(zip(query_starts[:-1], query_starts[1:], strict=True)):
        own = positions[start:end]
        slots[start:end] = block_table[request][own // block_size] * block_size + own % block_size


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *others):
    """A cache is [blocks, heads, block size, head size]."""
    size, tokens = key_cache.shape[2], (slots >= 0).nonzero()[:, 0]
    for cache, states in (key_cache, key), (value_cache, value):
        cache.transpose(1, 2)[slots[tokens] // size, slots[tokens] % size] = states[tokens]


def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, out, query_starts, lengths, scale, causal, alibi, window, block_table, cap, *others
):
    size, group = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    for request, length in enumerate(lengths.tolist()):
        tokens, seen = slice(*query_starts[request : request + 2].tolist()), torch.arange(length)
        places = block_table[request][seen // size].long(), seen % size
        keys, values = (c.transpose(1, 2)[places].repeat_interleave(group, 1).float() for c in (key_cache, value_cache))
        scores = torch.einsum("qhd,khd->hqk", query[tokens].float(), keys) * scale
        scores = torch.tanh(scores / cap) * cap if cap else scores
        is_future = seen > seen[length - scores.shape[1] :, None]
        out[tokens] = torch.einsum("hqk,khd->qhd", scores.masked_fill(is_future, -torch.inf).softmax(-1), values)
