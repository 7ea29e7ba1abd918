"""How each golden file is used. The writer stored what these return, so their results must not change."""

import contextlib
import copy
import dataclasses
from pathlib import Path

import torch
import torch.distributed as dist

import f8sub

GOLDEN = Path(__file__).parent / "881695d"
PREFILLED = 3  # The tokens that a pickled cache holds.


def unpickled(name):
    return completed(torch.load(GOLDEN / f"{name}.pt", weights_only=False))


def completed(loaded):
    """A later transformers adds attributes in its constructors, which no pickle of its classes has, dense or not."""
    if type(loaded).__module__.startswith("transformers.models."):
        with torch.device("meta"):
            fresh = dict(type(loaded)(copy.deepcopy(loaded.config)).named_modules())
        for path, module in loaded.named_modules():
            if type(module) is type(fresh.get(path)):
                vars(module).update(vars(fresh[path]) | vars(module))
    return loaded


@torch.no_grad()
def logits(model, ids):
    return model(ids, use_cache=False).logits


@torch.no_grad()
def continued(model, ids, cache):
    """The logits of the tokens that the cache lacks, decoded one at a time."""
    steps = ids[:, int(cache.get_seq_length()) :].split(1, dim=1)
    return torch.cat([model(step, past_key_values=cache).logits for step in steps], dim=1)


def cached(model, ids):
    return continued(model, ids, f8sub.Float8KVCache(model.config))


def step(model, x):
    """The output and the gradients of a training step."""
    x = x.clone().requires_grad_()
    out = model(x)
    return [out.detach(), *torch.autograd.grad(out, [x, *model.parameters()], x.detach().flip(0))]


@contextlib.contextmanager
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


@torch.no_grad()
def run(program, inputs):
    """Programs may write to their inputs and buffers."""
    return list(program.module()(*copy.deepcopy(inputs)))


def ops_of(program):
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    named = [str(part) for graph in graphs for node in graph.nodes for part in (node.target, *node.args[:1])]
    return {name.split(".")[1] for name in named if name.startswith("f8sub.")}


def members(value):
    """A dataclass as plain values, which open without f8sub."""
    if dataclasses.is_dataclass(value):
        return {field.name: members(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: members(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [members(item) for item in value]
    return value if isinstance(value, str | int | float | None) else repr(value)


def settings():
    """One of each kind, away from its defaults."""
    from f8sub.training import TrainingRecipe

    mm_config = f8sub.Float8MMConfig(use_fast_accum=True, pad_inner_dim=True, backend="reference")
    groups = f8sub.Float8Spec("group", group_size=16, symmetric=False, actorder=True)
    tokens = f8sub.Float8Spec("token", dynamic=True, amax_upper=4.0, rounds_up=True)
    configs = {
        "dynamic": f8sub.Float8DynamicConfig(f8sub.PerRow(), activation_value_ub=2.0, mm_config=mm_config),
        "blocks": f8sub.Float8DynamicConfig(f8sub.PerBlock([128, 128]), targets=torch.nn.Linear),
        "static": f8sub.Float8StaticConfig(f8sub.PerRow(), attention="attn_head", ignore="re:.*down_proj"),
        "mx": f8sub.MXFP8Config(mx_rule="floor"),
    }
    return {
        **configs,
        **{f"{name}_activation": config.activation for name, config in configs.items()},
        "weight_only": f8sub.Float8WeightOnlyConfig(f8sub.PerTensor(), weight_dtype=torch.float8_e5m2),
        "scheme": f8sub.Float8SchemeConfig(groups, tokens, f8sub.Float8Spec()),
        "spec": groups,
        "mm_config": mm_config,
        "recipe": TrainingRecipe("rowwise", stochastic_rounding=True, mm_config=mm_config),
    }
