"""Small folders for vLLM, and what f8sub's own model says of them."""

import numpy as np
import torch
from models import decoder, mixture, token_ids
from support import uneven

import f8sub
from f8sub import Float8DynamicConfig, Float8StaticConfig, Float8WeightOnlyConfig, MXFP8Config, PerBlock, PerRow

PROMPTS = [list(range(first, 255, 43)) for first in (3, 11, 19, 27, 35)]
BLOCKS = PerBlock([128, 128])
CONFIGS = {
    "rows": Float8DynamicConfig(PerRow()),
    "tensor": Float8DynamicConfig(),
    "static": Float8StaticConfig(),
    "blocks": Float8DynamicConfig(BLOCKS),
    "mx": MXFP8Config(),
    "weight-only": Float8WeightOnlyConfig(BLOCKS),
}
# Two ranks cut a block in each direction, and share the one head of k and v.
SIZES = {"hidden_size": 384, "intermediate_size": 384, "num_attention_heads": 6, "num_key_value_heads": 1}
_JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_STACKS = {"w13_": "gate_up_proj", "w2_": "down_proj"}


def small(model_type="llama", **options):
    """Its weights differ in size from block to block, so a scale in the wrong place shows."""
    sizes = SIZES | {"head_dim": 64} | options
    if model_type in ("qwen3_moe", "qwen2_moe", "mixtral"):
        model = mixture(model_type, **sizes | {"moe_intermediate_size": 384})
    else:
        model = decoder(model_type, **sizes)
    for name, parameter in model.named_parameters():
        if name.endswith("_proj.weight"):
            parameter.data.mul_(2 ** (uneven(*parameter.shape, block=64).abs().log2().clamp(-3, 3) / 2))
        elif parameter.dim() == 1:
            parameter.data.add_(torch.randn_like(parameter) / 8)
    return model


def mixed():
    """One layer has an MLP, and the other has experts."""
    return small("qwen3_moe", num_hidden_layers=2, mlp_only_layers=[0])


def saved(model, folder, config=None):
    if config is not None:
        f8sub.quantize_(model, config)
    if isinstance(config, Float8StaticConfig):
        f8sub.calibrate_(model, [token_ids(32, batch=2)])
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def logprobs_of(model, ids):
    """The prompt goes first and then one token, as in vLLM, since a scale for a whole tensor depends on its tokens."""
    ids = torch.tensor([ids], device=model.device)
    prompt = model(ids[:, :-2])
    logits = torch.cat([prompt.logits[0], model(ids[:, -2:-1], past_key_values=prompt.past_key_values).logits[0]])
    return logits.float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].cpu()


def errors(answer, model):
    return (torch.tensor(answer["logprobs"]) - torch.stack([logprobs_of(model, ids) for ids in answer["ids"]])).abs()


def assert_same_logprobs(answer, model):
    """In float32. A last bit can round an activation to the next code, which moves the rest of that prompt a little."""
    by_prompt = errors(answer, model).amax(1)
    assert by_prompt.median() < 1e-5 and by_prompt.max() < 0.1, by_prompt


def weights_of(model, names):
    """What the model holds for each of these weights of vLLM's, as a list of sections."""
    parameters = dict(model.named_parameters())
    found = {}
    for name in names:
        owner, dot, leaf = name.replace("block_sparse_moe", "mlp").rpartition(".")
        if leaf in _STACKS:
            stack = parameters[f"{owner}.{_STACKS[leaf]}"].dequantize(torch.float32)
            found[name] = list(stack.chunk(2 if leaf == "w13_" else 1, 1))
        else:
            leaves = [leaf] if f"{name}.weight" in parameters else _JOINED.get(leaf, [leaf])
            found[name] = [parameters[f"{owner}{dot}{own}.weight"].dequantize(torch.float32) for own in leaves]
    return found


def assert_same_weights(answer, model):
    """One rank holds all of the model's float8 values, bit for bit."""
    (held,) = [rank["weights"] for rank in answer["ranks"]]
    count = sum(p.numel() for p in model.parameters() if isinstance(p, f8sub.Float8Tensor))
    assert count == sum(values.size for values in held.values()) > 0
    for name, sections in weights_of(model, held).items():
        np.testing.assert_array_equal(held[name], torch.cat(sections, -2).cpu(), err_msg=name)
