"""The script that wrote 881695d/. It was run at commit 881695d, with torch 2.13 and transformers 5.17:

    PYTHONPATH=.:test python -m released.write_golden_files

The files stand for those that users hold, so they are never rewritten. A later release gets a folder of its own.
"""

import copy
import re
import textwrap
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from released import uses
from released.uses import GOLDEN
from torch import nn

import f8sub
from f8sub import Float8KVCache, Float8SchemeConfig, Float8Spec, Float8Tensor, PerRow, quantize_, training

WIDTH = 32
PER_ROW = f8sub.Float8DynamicConfig(PerRow())


def decoder(model_type="llama", **options):
    """Its weights are large and uneven, so that every layer and every scale shows in the logits."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=64, num_hidden_layers=1, **sizes | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        sizes = 0.5 + torch.rand(*parameter.shape[:-1], 1)
        parameter.data = torch.randn_like(parameter) * sizes / 6 + (parameter.dim() == 1)
    return model


def prepared(model, *configs, calibrates=False, fuses=False):
    for config in configs:
        quantize_(model, config)
    if calibrates:
        f8sub.calibrate_(model, [torch.randint(64, (8, 16))])
    if fuses:
        assert not f8sub.fuse_(model).skipped
    return model


def language_models():
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    attention = prepared(decoder(**heads), f8sub.Float8StaticConfig(attention="attn_head"), calibrates=True)
    hookless = copy.deepcopy(attention)
    module = hookless.model.layers[0].self_attn
    assert len(module._forward_pre_hooks) == 1
    module._forward_pre_hooks.clear()  # Earlier pickles have scales and no hook.
    module._forward_pre_hooks_with_kwargs.clear()

    uneven, ordered = Float8Spec(symmetric=False), Float8Spec("group", group_size=16, actorder=True)
    schemes = (
        Float8SchemeConfig(Float8Spec("channel", symmetric=False), uneven, uneven, targets="re:.*up_proj"),
        Float8SchemeConfig(ordered, targets="re:.*down_proj"),
        Float8SchemeConfig(Float8Spec("channel"), output=Float8Spec("token", dynamic=True), targets="re:.*o_proj"),
        Float8SchemeConfig(input=Float8Spec("group", group_size=16), targets="lm_head"),
    )
    embeddings = {
        "simulated": Float8SchemeConfig(Float8Spec("channel"), output=uneven, targets="Embedding"),
        "coded": Float8SchemeConfig(Float8Spec("channel", symmetric=False), output=uneven, targets="Embedding"),
    }
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    return {
        "fused": prepared(decoder(), PER_ROW, fuses=True),
        "fused_static": prepared(decoder(), f8sub.Float8StaticConfig(), calibrates=True, fuses=True),
        "attention_scales": attention,
        "attention_scales_without_hooks": hookless,
        **{name: prepared(decoder(), *schemes, config, calibrates=True) for name, config in embeddings.items()},
        "experts": prepared(decoder("qwen3_moe", **experts), PER_ROW),
        "experts_static": prepared(decoder("qwen3_moe", **experts), f8sub.Float8StaticConfig(), calibrates=True),
    }


def write_models(models, ids):
    outputs = {}
    for name, model in models.items():
        torch.save(model, GOLDEN / f"{name}.pt")
        model = models[name.removesuffix("_without_hooks")]  # Both must use the stored scales.
        outputs[name] = {"logits": uses.logits(model, ids), "cached": uses.cached(model, ids)}
    return outputs


@torch.no_grad()
def write_caches(models, ids):
    outputs = {}
    for name in "fused", "attention_scales":
        for kind, length in ("growing", None), ("preallocated", 8):
            cache = Float8KVCache(models[name].config, max_cache_len=length)
            models[name](ids[:, : uses.PREFILLED], past_key_values=cache)
            torch.save(cache, GOLDEN / f"{name}_{kind}_cache.pt")
            outputs[f"{name}_{kind}"] = uses.continued(models[name], ids, cache)
    return outputs


def write_training(x):
    layers = {
        recipe: training.Float8Linear(WIDTH, WIDTH, recipe=recipe) for recipe in ("tensorwise", "rowwise", "mxfp8")
    }
    layers["column"] = training.ColumnParallelLinear(WIDTH, WIDTH, recipe="rowwise")
    layers["row"] = training.RowParallelLinear(WIDTH, WIDTH)
    torch.save(layers, GOLDEN / "training.pt")
    with uses.one_rank():
        return {name: uses.step(layer, x) for name, layer in layers.items()}


@torch.no_grad()
def write_settings_and_reports(ids, x):
    model = decoder()
    reports = {"quantize": quantize_(model, PER_ROW), "fuse": f8sub.fuse_(model)}
    reports["explain"] = f8sub.explain(x, model.model.layers[0].self_attn.o_proj.weight)
    reports["convert"] = training.convert_(decoder(), min_features=WIDTH)
    with f8sub.verify(model, against="bf16") as reports["verify"]:
        model(ids)
    torch.save(uses.settings(), GOLDEN / "settings.pt")
    torch.save(reports, GOLDEN / "reports.pt")
    return uses.members(reports)


class Program(nn.Module):
    """`function(self, *inputs)`, as a module that holds `parts`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, torch.Tensor):
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, *inputs):
        return tuple(self.function(self, *inputs))


def linears(self, x):
    return [layer(x) for layer in self.layers]


def fused(self, x):
    return [self.norm(x), self.mlp(self.mlp_norm(x))]


def float8_outputs(self, x):
    options = {"out_group_size": 16}, {"out_scale": 0.01, "seed": 7}, {"out_group_size": 32, "out_mx_rule": "floor"}
    weight, bias = self.layer.weight, self.layer.bias
    return [f8sub.linear(f8sub.linear(x, weight, bias, **option), weight) for option in options]


def experts(self, x, offsets):
    """transformers' own module would export an op of transformers', which a program then needs to load."""
    return [F.grouped_mm(x, stack.mT, offs=offsets) for stack in (self.dynamic, self.static)]


def tensors(self, x):
    written, padded = self.rows.clone(), F.pad(self.mx, (0, 0, 0, 2))
    written[: len(x)].copy_(x)
    return [F.linear(x, written), F.linear(x, padded)]


def quantize(self, x):
    return [Float8Tensor.from_hp(x, PerRow()).dequantize()]


def attention(self, query, keys, values):
    cache = Float8KVCache(self.config)
    cache.update(keys, values, 0)
    cache.update(values.repeat(1, 1, 8, 1), keys.repeat(1, 1, 8, 1), 0)  # This outgrows the first allocation.
    return [F.scaled_dot_product_attention(query, *cache.update(query, query, 0))]


def training_step(self, x):
    out, saved = training.linear_forward(x, self.weight, self.bias, "rowwise")
    return [out, *training.linear_backward(x.flip(0), saved)]


def main_grad(self, x):
    _, saved = training.linear_forward(x, self.weight, None, self.recipe)
    training.linear_backward(x.flip(0), saved, input_grad=False)
    return [self.weight.main_grad.clone()]


def programs(models, x):
    def layer(config):
        layer = nn.Sequential(nn.Linear(WIDTH, WIDTH))
        quantize_(layer, config)
        if isinstance(config, f8sub.Float8StaticConfig):
            f8sub.calibrate_(layer, [x / 2])  # Some of x then saturates.
        return layer[0]

    configs = (
        f8sub.Float8DynamicConfig(),
        f8sub.Float8DynamicConfig(PerRow(), activation_value_ub=1.5),
        f8sub.Float8DynamicConfig(f8sub.PerBlock([128, 128])),
        f8sub.Float8WeightOnlyConfig(weight_dtype=torch.float8_e5m2),
        f8sub.Float8StaticConfig(),
        f8sub.MXFP8Config(),
    )
    yield "linears", Program(linears, layers=nn.ModuleList(map(layer, configs))), (x,)
    for name in "fused", "fused_static":
        block = models[name].model.layers[0]
        parts = {"norm": block.input_layernorm, "mlp_norm": block.post_attention_layernorm, "mlp": block.mlp}
        yield name, Program(fused, **parts, attention=block.self_attn), (x,)
    yield "float8_outputs", Program(float8_outputs, layer=layer(PER_ROW)), (x,)
    dynamic, static = (models[name].model.layers[0].mlp.experts.down_proj for name in ("experts", "experts_static"))
    offsets = torch.tensor([5, 5, 11, 16], dtype=torch.int32)
    yield "experts", Program(experts, dynamic=dynamic.detach(), static=static.detach()), (x, offsets)
    rows, mx = (layer(config).weight.detach() for config in (PER_ROW, f8sub.MXFP8Config()))
    yield "tensors", Program(tensors, rows=rows, mx=mx), (x,)
    yield "quantize", Program(quantize), (x,)
    states = tuple(torch.randn(8, 1, tokens, 16) for tokens in (1, 5, 5))
    yield "attention", Program(attention, config=models["fused"].config), states
    yield "training_step", Program(training_step, weight=torch.randn(WIDTH, WIDTH), bias=torch.randn(WIDTH)), (x,)
    weight, recipe = torch.randn(WIDTH, WIDTH), training.TrainingRecipe("tensorwise", use_main_grad=True)
    weight.main_grad = torch.randn(WIDTH, WIDTH)
    yield "main_grad", Program(main_grad, weight=weight, recipe=recipe), (x,)


@torch.no_grad()
def write_programs(models, x):
    (GOLDEN / "programs").mkdir()
    stored = {}
    for name, module, inputs in programs(models, x):
        is_strict = name == "main_grad"  # Only a strict export sees the attribute, and torch cannot decompose it.
        exported = torch.export.export(module, inputs, strict=is_strict)
        forms = {name: exported}
        if not is_strict and uses.ops_of(decomposed := exported.run_decompositions()) != uses.ops_of(exported):
            forms[f"{name}_decomposed"] = decomposed
        for form, program in forms.items():
            for node in program.graph.nodes:
                for key in "stack_trace", "from_node", "nn_module_stack":  # They are large, and hold local paths.
                    node.meta.pop(key, None)
            program.example_inputs = None
            torch.export.save(program, GOLDEN / f"programs/{form}.pt2")
            stored[form] = {"inputs": inputs, "outputs": list(module(*inputs)), "ops": sorted(uses.ops_of(program))}
    return stored


def write_schemas():
    schemas = sorted(str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("f8sub::"))
    (GOLDEN / "schemas.txt").write_text("".join(f"{schema}\n" for schema in schemas), encoding="utf-8")


def write_examples():
    root = Path(f8sub.__file__).parent.parent
    (GOLDEN / "examples").mkdir()
    for page in root / "README.md", *root.glob("docs/*.md"):
        blocks = re.findall(r"^ *```(\w*)\n(.*?)^ *```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
        if script := "\n".join(textwrap.dedent(code) for language, code in blocks if language == "python"):
            (GOLDEN / f"examples/{page.stem}.py.txt").write_text(script, encoding="utf-8")


def main():
    GOLDEN.mkdir()  # It fails if the files exist.
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)  # This fills empty slots, which would hold scraps of the process's memory.
    ids, x, models = torch.randint(64, (8, 5)), torch.randn(16, WIDTH), language_models()
    f8sub.save_pretrained(models["attention_scales"], GOLDEN / "pretrained")
    stored = {
        "ids": ids,
        "x": x,
        "models": write_models(models, ids),
        "caches": write_caches(models, ids),
        "training": write_training(x),
        "reports": write_settings_and_reports(ids, x),
        "programs": write_programs(models, x),
    }
    torch.save(stored, GOLDEN / "expected.pt")
    write_schemas()
    write_examples()


if __name__ == "__main__":
    main()
