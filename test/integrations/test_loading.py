"""`load_pretrained`: the arguments that it shares with `from_pretrained`, and models that need a hand to be built."""

import json

import huggingface_hub
import pytest
import torch
import transformers
from folders import Fixture
from models import byte_tokenizer, decoder, float8_names, mixture, token_ids
from support import assert_exact, relative_error

from f8sub import F8subConfig, Float8DynamicConfig, Float8WeightOnlyConfig, PerRow, load_pretrained, save_pretrained

pytestmark = [pytest.mark.usefixtures("without_gradients"), pytest.mark.filterwarnings("ignore:f8sub can load")]

ROWS, COMMIT = Float8DynamicConfig(PerRow()), "c" * 40


@pytest.mark.parametrize(("given", "dtype"), [("auto", torch.bfloat16), ("float16", torch.float16)])
def test_dtypes_and_kernels_go_by_name(given, dtype, tmp_path):
    model = load_pretrained(Fixture.dense().write(tmp_path), ROWS, dtype=given, attn_implementation="eager")
    outputs = model(token_ids(4), output_attentions=True)
    assert {parameter.dtype for parameter in model.parameters()} == {dtype} and len(outputs.attentions) == 2


def test_bad_arguments(tmp_path):
    Fixture.dense().write(tmp_path)
    for options, message in (
        ({"device": "cpu", "device_map": "cpu"}, "device or device_map, not both"),
        ({"dtype": "int8"}, "dtype"),
        ({"subfolder": "absent"}, "no folder .*absent"),
        ({"attn_implementation": "quick"}, "attn_implementation"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            load_pretrained(tmp_path, **options)


@pytest.mark.parametrize("door", ["folder", "hub", "from_pretrained"])
def test_a_subfolder_is_loaded_and_its_tokenizer_is_saved(door, tmp_path, monkeypatch):
    """The hub is a local cache, in a place that only `cache_dir` names."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "cache/models--owner--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/v1").write_text(COMMIT)
    snapshot, tokenizer = repository / "snapshots" / COMMIT, byte_tokenizer()
    tokenizer.chat_template = "inner"
    decoder().save_pretrained(snapshot / "a/b", max_shard_size="1MB"), tokenizer.save_pretrained(snapshot / "a/b")
    place = {"subfolder": "a/b", "revision": "v1", "cache_dir": tmp_path / "cache"}
    if door == "from_pretrained":
        model = transformers.LlamaForCausalLM.from_pretrained(
            "owner/model", quantization_config=F8subConfig(ROWS), **place
        )
    else:
        model = load_pretrained("owner/model" if door == "hub" else snapshot, ROWS, **place)
    save_pretrained(model, tmp_path / "out")
    assert len(float8_names(model)) == 14 and (tmp_path / "out/chat_template.jinja").read_text() == "inner"


@pytest.mark.parametrize("options", [{"token": "hf_made_up"}, {"local_files_only": True}], ids=["token", "local"])
def test_the_hub_gets_its_arguments_and_the_model_keeps_none(options, tmp_path, monkeypatch):
    snapshot, calls = tmp_path / "models--owner--model/snapshots" / COMMIT, []
    decoder().save_pretrained(snapshot), byte_tokenizer().save_pretrained(snapshot)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **given: calls.append(given) or snapshot)
    model = load_pretrained("owner/model", ROWS, **options)
    save_pretrained(model, tmp_path / "out")
    assert calls and all(options.items() <= call.items() for call in calls)
    assert (tmp_path / "out/tokenizer.json").exists()
    torch.save(model, tmp_path / "model.pt")
    assert b"hf_made_up" not in (tmp_path / "model.pt").read_bytes()


def test_an_unknown_type_runs_as_the_class_that_it_names(tmp_path):
    """Kimi-K2 is such a DeepSeek-V3."""
    mixture("deepseek_v3").save_pretrained(tmp_path / "dense")
    save_pretrained(expected := load_pretrained(tmp_path / "dense", ROWS), tmp_path / "float8")
    file, ids = tmp_path / "float8/config.json", token_ids(6)
    settings = json.loads(file.read_text()) | {"model_type": "newer", "auto_map": {"AutoConfig": "own.Config"}}
    file.write_text(json.dumps(settings))
    with pytest.warns(UserWarning, match="runs as transformers' own DeepseekV3ForCausalLM.*trust_remote_code"):
        model = load_pretrained(file.parent)
    assert_exact(model(ids).logits, expected(ids).logits)
    file.write_text(json.dumps(settings | {"architectures": ["NewerForCausalLM"]}))
    with pytest.raises(ValueError, match="does not know the model_type.*trust_remote_code"):
        load_pretrained(file.parent)


@pytest.mark.slow
def test_norms_that_transformers_keeps_in_float32(tmp_path):
    sizes = {"head_dim": 64, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 32, "moe_intermediate_size": 32}
    layers = {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"]}
    experts = {"n_routed_experts": 2, "num_experts_per_tok": 2, "mlp_layer_types": ["moe", "moe"]}
    config = transformers.DeepseekV4Config(
        vocab_size=256,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        index_n_heads=2,
        **sizes,
        **layers,
        **experts,
    )
    transformers.DeepseekV4ForCausalLM(config).bfloat16().save_pretrained(tmp_path / "dense")
    ids, config = token_ids(8), Float8WeightOnlyConfig()
    expected = load_pretrained(tmp_path / "dense", config, dtype=torch.float32)(ids).logits
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "dense", quantization_config=F8subConfig(config)
    )
    assert model.model.norm.weight.dtype == torch.float32 and model(ids).logits.dtype == torch.bfloat16
    assert relative_error(model(ids).logits, expected) < 0.03
    model.save_pretrained(tmp_path / "float8")
    assert_exact(load_pretrained(tmp_path / "float8")(ids).logits, model(ids).logits)
