"""Calls and models that need transformers' loop get it, `explain_generate` says why, and changes are noticed."""

import copy
import io
from unittest import mock

import pytest
import torch
import transformers
from generation.twins import DETAILS, USUAL, Twins, assert_same_output, counting_loops, shared
from models import gpt2, token_ids
from support import assert_exact

import f8sub
from f8sub import explain_generate
from f8sub.generation.model import fingerprint, read_model

OPTIONS = USUAL | DETAILS | {"max_new_tokens": 3}


def assert_left_to_transformers(models, reason, inputs, new_options=dict):
    path = explain_generate(next(iter(models)), **inputs | OPTIONS | new_options())
    assert (path.loop, path.uses_graphs) == ("transformers", False) and reason in str(path)
    with counting_loops() as loops:
        assert_same_output(*(model.generate(**inputs | OPTIONS | new_options()) for model in models))
    assert loops.call_count == 0


class OwnCache(transformers.DynamicCache):
    pass


CALLS = {
    "beam search": lambda twins: {"num_beams": 2},
    "assistant_model": lambda twins: {"assistant_model": twins.plain},
    "assisted generation": lambda twins: {"prompt_lookup_num_tokens": 2},
    "output_hidden_states": lambda twins: {"output_hidden_states": True},
    "prefill_chunk_size": lambda twins: {"generation_config": transformers.GenerationConfig(prefill_chunk_size=4)},
    "use_cache": lambda twins: {"use_cache": False},
    "is_causal": lambda twins: {"is_causal": False},
    "max_length_q": lambda twins: {"max_length_q": 7},
    "logits_to_keep": lambda twins: {"logits_to_keep": torch.tensor([0])},
    "OwnCache": lambda twins: {"past_key_values": OwnCache()},
    "a column for each token": lambda twins: {"position_ids": torch.arange(9)[None]},
    "custom_generate": lambda twins: {"custom_generate": transformers.GenerationMixin._sample},
}


@pytest.mark.parametrize("reason", CALLS)
def test_calls_that_the_loop_cannot_serve(cpu, reason):
    twins = shared(cpu)
    assert_left_to_transformers(twins, reason, twins.prompt(batch=1), lambda: CALLS[reason](twins))


def doubling(module, args, output):
    return 2 * output


def with_other_positions(model):
    def prepare(*args, **kwargs):
        inputs = transformers.GenerationMixin.prepare_inputs_for_generation(model, *args, **kwargs)
        return inputs | {"position_ids": 2 * inputs["position_ids"]}

    model.prepare_inputs_for_generation = prepare


def with_other_updates(model):
    def update(*args, **kwargs):
        updated = transformers.GenerationMixin._update_model_kwargs_for_generation(model, *args, **kwargs)
        return updated | {"position_ids": updated["position_ids"] + 5}

    model._update_model_kwargs_for_generation = update


OBSTACLES = {
    "the model has a hook": lambda model: model.register_forward_pre_hook(lambda *_: None),
    "embed_tokens has a hook": lambda model: model.model.embed_tokens.register_forward_hook(doubling),
    "layer 1, up_proj has a hook": lambda model: model.model.layers[1].mlp.up_proj.register_forward_hook(doubling),
    "lm_head has a hook": lambda model: model.lm_head.register_forward_hook(doubling),
    "fewer layers": lambda model: model.model.layers.pop(1),
    "prepare_inputs_for_generation": with_other_positions,
    "_update_model_kwargs_for_generation": with_other_updates,
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_an_obstacle_that_appears_between_calls(cpu, reason):
    twins = copy.deepcopy(shared(cpu))
    twins.fused.generate(**(inputs := twins.prompt()), **OPTIONS)
    for model in twins:
        OBSTACLES[reason](model)
    assert_left_to_transformers(twins, reason, inputs)


def test_a_hook_that_is_removed_is_no_obstacle(twins):
    with twins.fused.model.norm.register_forward_hook(doubling):
        assert explain_generate(twins.fused).loop == "transformers"
    twins.check(twins.prompt())


def test_attention_that_is_registered_under_a_usual_name(cpu):
    table, twins = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS, shared(cpu)
    sdpa = table["sdpa"]
    with mock.patch.dict(table._global_mapping, sdpa=lambda m, q, *args, **options: sdpa(m, 9 * q, *args, **options)):
        assert_left_to_transformers(twins, "'sdpa' was replaced", twins.prompt())


def test_gradient_checkpointing(cpu):
    model = copy.deepcopy(shared(cpu).fused)
    model.gradient_checkpointing_enable()
    model.disable_input_require_grads()
    assert "gradient checkpointing" in explain_generate(model.train()).reason


def test_a_model_that_computes_its_cache_anew(cpu):
    twins = Twins(cpu, "phi3", original_max_position_embeddings=8)
    twins.check(twins.prompt(length=4))
    twins.check(twins.prompt(length=9))
    assert "original_max" in explain_generate(twins.fused, **twins.prompt(), **OPTIONS).reason
    cache = f8sub.Float8KVCache(twins.config)  # The model would put a dense cache in its place.
    assert "original_max" in explain_generate(twins.fused, **twins.prompt(9), past_key_values=cache).reason


@pytest.mark.slow
@pytest.mark.parametrize("reason", ["not a plain nn.Linear", "learned prompt"])
def test_an_adapter_is_added_and_removed(cpu, reason):
    peft = pytest.importorskip("peft")
    twins = copy.deepcopy(shared(cpu))
    twins.check(inputs := twins.prompt())

    def adapted(model):
        torch.manual_seed(0)
        if reason == "learned prompt":
            config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        else:
            config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    models = [adapted(model) for model in twins]
    assert_left_to_transformers(models, reason, inputs)
    if reason != "learned prompt":
        for model in models:
            model.unload()
    twins.check(inputs)


def set_bias(model):
    projection = model.model.layers[1].self_attn.o_proj
    projection.bias = torch.nn.Parameter(torch.linspace(-0.1, 0.1, 192).to(model.device, model.dtype))


def swap_weights(model):
    first, second = (layer.mlp.down_proj for layer in model.model.layers)
    first.weight, second.weight = second.weight, first.weight


# A graph would go on with what these replace.
CHANGES = {
    "weight": swap_weights,
    "data": lambda model: setattr(model.lm_head.weight, "data", -model.lm_head.weight.data),
    "bias": set_bias,
    "epsilon": lambda model: setattr(model.model.norm, "variance_epsilon", 0.01),
    "scaling": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 0.5),
    "window": lambda model: setattr(model.config, "sliding_window", 3),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_calls(device, change, request, without_gradients):
    if device.type == "cpu":
        request.getfixturevalue("exact_sums")
    twins = Twins(device, "sliding")
    inputs, held = twins.prompt(), []
    logits, before = twins.fused.generate(**inputs, **OPTIONS).logits, fingerprint(read_model(twins.fused), held)
    assert fingerprint(read_model(twins.fused), []) == before
    for model in twins:
        change(model)
    assert fingerprint(read_model(twins.fused), []) != before
    assert not torch.equal(twins.check(inputs, max_new_tokens=3).logits[1], logits[1])


def test_what_explain_generate_says(cpu):
    twins, other = shared(cpu), gpt2()
    path = explain_generate(twins.fused, token_ids(4), do_sample=True)
    assert str(path) == "f8sub's loop, without CUDA graphs, because the model is not on a GPU"
    assert "call fuse_" in explain_generate(twins.plain).reason
    assert "GPT2LMHeadModel" in explain_generate(other).reason
    other.draft = twins.fused
    assert "GPT2LMHeadModel" in explain_generate(other).reason
    with pytest.raises(TypeError):
        explain_generate("a model")


@pytest.mark.parametrize(
    ("args", "options"),
    [
        ([[[2, 3]]], {}),
        ([torch.tensor([2, 3])], {}),
        ([torch.tensor([[2, 3]])], {"inputs": torch.tensor([[2, 3]])}),
        ([], {"max_new_tokens": 0}),
        ([], {"max_new_token": 3}),
        ([], {"stop_strings": ["a"]}),
        ([], {"past_key_values": ()}),
    ],
    ids=str,
)
def test_bad_arguments_get_transformers_own_errors(cpu, args, options):
    errors = []
    for model in shared(cpu):
        with pytest.raises(Exception) as error:
            model.generate(*args, **options)
        errors.append((error.type, str(error.value), error.value.__context__))
    assert errors[0] == errors[1]


def test_a_saved_model_keeps_the_loop(cpu):
    twins, file = Twins(cpu), io.BytesIO()
    expected = twins.fused.generate(**(inputs := twins.prompt()), **USUAL)
    torch.save(twins.fused, file)
    with counting_loops() as loops:
        assert_exact(torch.load(io.BytesIO(file.getvalue()), weights_only=False).generate(**inputs, **USUAL), expected)
    assert loops.call_count == 1
