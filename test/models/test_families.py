"""Each row of the table of families, against the installed transformers."""

import copy
import inspect
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
import transformers
from family_cases import COMMON, IMAGE_TOKEN, OTHERS, OTHERS_WITH_VISION, ROPES, WITH_VISION, OneLayer
from models import token_ids
from support import relative_error
from torch import nn

import f8sub
from f8sub.models import families
from f8sub.ops import experts, plans
from f8sub.ops.attention.rotary import ROTATE
from f8sub.ops.attention.step import STEP
from f8sub.ops.gemm.choose import GEMM

pytestmark = pytest.mark.usefixtures("without_gradients")
PROMPT, STEPS = 9, 6
CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"


def pair(build, device="cpu", config_class=f8sub.Float8DynamicConfig):
    """A fused model and its unfused twin."""
    plain = build().eval()
    for name, parameter in plain.named_parameters():
        if parameter.dim() == 1 or name.endswith("bias"):  # Norms start as constants, and biases as zeros.
            parameter.add_(torch.randn_like(parameter) / 4)
        elif parameter.dim() == 3 or name.endswith(("gate.weight", "router.weight")):  # Some start empty, or as zeros.
            parameter.normal_(std=0.05)
    config = config_class(f8sub.PerRow(), ignore="re:.*(vision_tower|vision_model|visual|projector|connector).*")
    f8sub.quantize_(plain.to(device, torch.bfloat16), config)
    fused = copy.deepcopy(plain)
    f8sub.fuse_(fused)
    return fused, plain


@contextmanager
def watched():
    calls = []
    with plans.watching(lambda *call: calls.append(call[:3])):
        yield calls


def assert_close(actual, expected):
    """A GPU sums in another order, which can move an activation to the next code."""
    assert expected.isfinite().all()
    assert relative_error(actual, expected) < (1e-3 if expected.device.type == "cpu" else 2e-2)


def padded(ids):
    mask = torch.ones_like(ids)
    mask[1, :3] = 0
    return mask


def prompt_and_steps(model, ids, steps):
    """The outputs for a padded prompt, and then for one token at a time."""
    if isinstance(model, OneLayer):
        out = model(ids)
        return out[0] if isinstance(out, tuple) else out
    mask, cache, outputs, start = padded(ids), None, [], 0
    kinds = torch.arange(ids.shape[1]).expand_as(ids) % 2  # ERNIE has other experts for the tokens of images.
    has_kinds = "moe_mm_token_type_ids" in inspect.signature(model.forward).parameters
    for end in range(PROMPT, PROMPT + steps + 1):
        options = {CACHE: cache} | ({"moe_mm_token_type_ids": kinds[:, start:end]} if has_kinds else {})
        out = model(ids[:, start:end], attention_mask=mask[:, :end], use_cache=True, **options)
        outputs.append(out.logits if "logits" in out else out.last_hidden_state)
        cache, start = out[CACHE], end
    return torch.cat(outputs, 1)[mask[:, :start].bool()]


def generated(generate, ids, inputs):
    """The logits of `generate`, which is made to choose the last tokens of `ids`."""

    def force(so_far, scores):
        return torch.full_like(scores, -torch.inf).scatter_(1, ids[:, so_far.shape[1], None], 0.0)

    prompt = ids[:, :-STEPS]
    options = {"max_new_tokens": STEPS, "output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    out = generate(prompt, attention_mask=padded(prompt), logits_processor=[force], **options, **inputs)
    assert torch.equal(out.sequences, ids)
    return torch.stack(out.logits)


def rows_in(model, table):
    return [(module, table[type(module).__name__]) for module in model.modules() if type(module).__name__ in table]


def assert_each_row_ran(model, calls):
    """`calls` are those of one forward pass."""
    counts = Counter(operation for operation, _, _ in calls)
    gemms = [(operands.weight, recipe.prologue) for operation, recipe, operands in calls if operation is GEMM]
    prologues = {(weight.data_ptr(), len(weight)): prologue and prologue.kind for weight, prologue in gemms}

    def prologue_of(block, names):
        """This raises unless one product served all these projections."""
        weights = [block.get_submodule(name).weight for name in names]
        return prologues[weights[0].qdata.data_ptr(), sum(map(len, weights))]

    for table in families.ATTENTIONS, families.MLPS:
        for block, row in rows_in(model, table):
            prologue_of(block, row.projections)
    for mlp, row in rows_in(model, families.MLPS):
        activation = type(mlp.get_submodule(row.activation)).__name__
        assert prologue_of(mlp, ["down_proj"]) == families.ACTIVATIONS.get(activation)
    usual = 0
    for layer, row in rows_in(model, families.LAYERS):
        blocks = (layer.self_attn, families.ATTENTIONS, row.attention_norms), (layer.mlp, families.MLPS, row.mlp_norms)
        for block, table, (before, _) in blocks:
            if block_row := table.get(type(block).__name__):
                kind = before and families.NORMS[type(layer.get_submodule(before)).__name__].kind
                assert prologue_of(block, block_row.projections) == kind
        if attention := families.ATTENTIONS.get(type(layer.self_attn).__name__):
            config = layer.self_attn.config
            has_extras = any(name and getattr(config, name) for name in (attention.clip, attention.soft_cap))
            usual += attention.is_usual and config._attn_implementation == "sdpa" and not has_extras
    assert counts[ROTATE] == usual
    assert counts[experts.SPREAD] == len(rows_in(model, families.EXPERTS))
    assert counts[experts.CHOOSE] == len(rows_in(model, families.MIXTURES)) == len(rows_in(model, families.ROUTERS))


def assert_generates_alike(build, ids, inputs):
    """The step kernel rounds unlike SDPA, and in these sharp models each activation code that moves shifts many more.

    Their own eager attention and SDPA differ by 3 to 6% for that reason. Dense activations keep the comparison sharp.
    """
    fused, plain = pair(build, ids.device, f8sub.Float8WeightOnlyConfig if ids.is_cuda else f8sub.Float8DynamicConfig)
    expected = generated(plain.generate, ids, inputs)
    with watched() as calls:
        assert_close(generated(fused.generate, ids, inputs), expected)
    assert sum(operation is STEP for operation, _, _ in calls) == (STEPS - 1) * len(fused.get_decoder().layers)
    if ids.is_cuda:  # A call that is watched replays no graph.
        assert_close(generated(fused.generate, ids, inputs), expected)


def assert_computes_alike(build, device="cpu"):
    (fused, plain), ids = pair(build, device), token_ids(PROMPT + STEPS, device, batch=2)
    assert_close(prompt_and_steps(fused, ids, 4), prompt_and_steps(plain, ids, 4))
    with watched() as calls:
        prompt_and_steps(fused, ids, 0)
    assert_each_row_ran(fused, calls)
    if type(plain).__name__ in families.HEADS and not vars(plain.config).get("clip_qkv"):
        assert_generates_alike(build, ids, {})
    return fused


@pytest.mark.parametrize("name", COMMON)
@pytest.mark.mostly_slow(quick=5)
def test_a_common_family_is_fused_whole(name, device):
    report = f8sub.fuse_(assert_computes_alike(COMMON[name], device))
    assert (report.skipped, report.generate) == ({}, "f8sub's loop")


@pytest.mark.parametrize("name", ROPES)
@pytest.mark.mostly_slow(quick=2)
def test_each_kind_of_rope_is_followed(name, device):
    assert_computes_alike(ROPES[name], device)


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_another_family_is_fused_as_its_rows_say(name):
    assert_computes_alike(OTHERS[name])


def assert_sees_alike(build, image_tokens, images, device="cpu"):
    (fused, _), ids = pair(build, device), token_ids(5 + image_tokens + 2 + STEPS, batch=2)
    ids[:, 5 : 5 + image_tokens] = IMAGE_TOKEN
    inputs = {name: value.to(device) for name, value in images(ids[:, :-STEPS]).items()}
    inputs["pixel_values"], ids = inputs["pixel_values"].bfloat16(), ids.to(device)
    assert_generates_alike(build, ids, inputs)
    with watched() as calls:
        fused(ids[:, :-STEPS], **inputs)
    assert_each_row_ran(fused, calls)


@pytest.mark.parametrize("name", WITH_VISION)
def test_a_vision_language_model_takes_the_fast_loop(name, device):
    assert_sees_alike(*WITH_VISION[name], device)


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS_WITH_VISION)
def test_another_vision_language_model_takes_the_fast_loop(name):
    assert_sees_alike(*OTHERS_WITH_VISION[name])


def test_silu_has_both_of_its_classes():
    fused = assert_computes_alike(causal_with_torchs_silu)
    assert type(fused.model.layers[0].mlp.act_fn) is nn.SiLU


def causal_with_torchs_silu():
    model = COMMON["llama"]()
    model.model.layers[0].mlp.act_fn = nn.SiLU()
    return model


@pytest.mark.slow
def test_each_name_in_a_table_is_a_class_that_these_tests_run():
    builders = [*COMMON.values(), *OTHERS.values(), causal_with_torchs_silu]
    builders += [build for build, _, _ in (WITH_VISION | OTHERS_WITH_VISION).values()]
    with torch.device("meta"):
        met = {type(module).__name__ for build in builders for module in build().modules()}
    tables = {name: table for name, table in vars(families).items() if name.isupper() and isinstance(table, dict)}
    named = {name for table in tables.values() if table is not families.CACHES for name in table}
    assert named - met == {"FusedMLP", "FusedRMSNorm"}  # test/released runs these.


def test_each_cache_has_the_layers_that_its_row_names():
    config = COMMON["ministral"]().config
    caches = (
        transformers.DynamicCache(config=config),
        transformers.StaticCache(config=config, max_cache_len=16),
        f8sub.Float8KVCache(config),
    )
    found = {type(cache).__name__: {type(layer).__name__ for layer in cache.layers} for cache in caches}
    assert found == {name: set(layers) for name, layers in families.CACHES.items()}
