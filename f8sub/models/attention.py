"""What f8sub knows of transformers' attention modules."""

import inspect

from torch import nn

KEY_PROJECTIONS = ("k_proj", "v_proj", "qkv_proj", "kv_b_proj")  # A module that has one is attention.


def uses_attention_table(module: nn.Module) -> bool:
    """Whether its forward code takes the attention function from transformers' table, by its config."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names and hasattr(module, "config")


def is_attention(module: nn.Module) -> bool:
    has_projections = any(name in module._modules for name in KEY_PROJECTIONS)
    return "attention" in type(module).__name__.lower() and (has_projections or uses_attention_table(module))


def head_counts(attention: nn.Module) -> dict[str, int]:
    """For q, k and v. Empty if the module has no config to tell."""
    config = getattr(attention, "config", None)
    queries = getattr(config, "num_attention_heads", None)
    shared = getattr(config, "num_key_value_heads", None) or queries
    return {"q": queries, "k": shared, "v": shared} if queries and shared else {}
