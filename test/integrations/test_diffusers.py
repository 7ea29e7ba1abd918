"""diffusers' models and pipelines, through every door."""

import copy
import json
import pickle
import re
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from denoisers import FLUX, SETTINGS, WAN, denoise, denoiser, inputs_for
from folders import contents
from models import float8_names, t5
from torch import nn

import f8sub
from f8sub import Float8SchemeConfig, Float8Spec, PerRow, load_pretrained, quantize_, save_pretrained
from f8sub.cli import main
from f8sub.models.diffusion import DENOISERS

pytestmark = pytest.mark.usefixtures("without_gradients")
slow = pytest.mark.slow
ROWS, WEIGHTS = f8sub.Float8DynamicConfig(PerRow()), "diffusion_pytorch_model.safetensors"
UNEVEN = Float8Spec(symmetric=False)


@pytest.fixture
def dense(tmp_path):
    denoiser().bfloat16().save_pretrained(tmp_path / "dense")
    return tmp_path / "dense"


def error(actual, expected):
    return (actual.float() - expected.float()).norm() / expected.float().norm()


def tensors_in(folder):
    files = [safetensors.torch.load_file(file) for file in Path(folder).glob("*.safetensors")]
    return {
        name: (t.dtype, t.shape, bytes(t.flatten().view(torch.uint8).numpy())) for f in files for name, t in f.items()
    }


def scheme_in(folder):
    config = json.loads((folder / "config.json").read_text())
    return config["quantization_config"], config["dtype"]


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@slow
@pytest.mark.parametrize("name", DENOISERS)
def test_the_layers_that_meet_every_token_are_quantized_and_no_others(name):
    model, row, has_tokens = denoiser(name), DENOISERS[name], {}
    for key, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(lambda _, args, key=key: has_tokens.update({key: args[0].dim() == 3}))
    expected = denoise(model)
    report = quantize_(nn.Sequential(model), ROWS)
    repeated = [key for key, m in model.named_modules() if type(m).__name__ in model._no_split_modules]
    assert {key.partition(".")[0] for key in repeated} == set(row.blocks)
    assert float8_names(model) == {key for key in has_tokens if has_tokens[key] and key.startswith(row.blocks)}
    modulating = {key.split(".")[3] for key, why in report.skipped.items() if why == "modulation by the timestep"}
    assert modulating == set(row.modulation)
    assert not any(set(key.split(".")) & set(model._keep_in_fp32_modules or ()) for key in float8_names(model))
    assert 0 < error(denoise(model), expected) < 0.05


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("name", SETTINGS)
def test_every_door_gives_the_same_model_and_the_same_folder(name, tmp_path):
    dense, kind = tmp_path / "dense", type(model := denoiser(name))
    model.save_pretrained(tmp_path / "float32")
    kind.from_pretrained(tmp_path / "float32", dtype=torch.bfloat16).save_pretrained(dense, max_shard_size="20KB")
    model = kind.from_pretrained(dense, dtype=torch.bfloat16)
    assert torch.equal(denoise(load_pretrained(dense, dtype="bfloat16")), denoise(model))
    quantize_(model, ROWS)
    save_pretrained(model, tmp_path / "ours", max_shard_size="20KB")
    model.save_pretrained(tmp_path / "own")
    loaded = load_pretrained(dense, ROWS, dtype=torch.bfloat16)
    save_pretrained(loaded, tmp_path / "loaded")
    save_pretrained(load_pretrained(tmp_path / "ours"), tmp_path / "again")
    assert main(["quantize", str(dense), str(tmp_path / "shell")]) == 0
    f8sub.save_model(model, tmp_path / "file")
    f8sub.load_model(fresh := denoiser(name), tmp_path / "file")

    folders = [tmp_path / door for door in ("ours", "own", "loaded", "again", "shell")]
    for other in loaded, fresh, *map(load_pretrained, folders):
        assert type(other) is kind and not other.training and float8_names(other) == float8_names(model)
        assert torch.equal(denoise(other), denoise(model))
        assert "quantization_config" not in {*other.config, *model.config}
    for folder in folders[1:]:
        assert tensors_in(folder) == tensors_in(folders[0]) and scheme_in(folder) == scheme_in(folders[0])
    with pytest.raises(ValueError, match="Unknown quantization type"):  # So it cannot take codes for values.
        kind.from_pretrained(tmp_path / "ours")


@slow
@pytest.mark.parametrize(
    "config",
    [
        f8sub.Float8DynamicConfig(f8sub.PerBlock([128, 128])),
        f8sub.MXFP8Config(),
        f8sub.Float8WeightOnlyConfig(targets="Linear"),
        f8sub.Float8StaticConfig(),
        Float8SchemeConfig(UNEVEN, UNEVEN),
        Float8SchemeConfig(output=Float8Spec("token", dynamic=True)),
    ],
)
@pytest.mark.filterwarnings("ignore:f8sub can load this checkpoint")
def test_each_kind_of_scheme_is_applied_while_loading_and_survives(config, tmp_path):
    denoiser(WAN).save_pretrained(tmp_path / "dense")
    loaded, model = (load_pretrained(tmp_path / "dense", each) for each in (config, None))
    quantize_(model, config)
    for each in (loaded, model) if "input" in config._specs and not config._specs["input"].dynamic else ():
        f8sub.calibrate_(each, [inputs_for(each)])
    save_pretrained(loaded, tmp_path / "float8")
    for other in loaded, load_pretrained(tmp_path / "float8"):
        assert torch.equal(denoise(other), denoise(model))


@slow
def test_what_the_class_keeps_in_float32_stays_so_at_any_dtype(tmp_path):
    denoiser(WAN).save_pretrained(tmp_path / "dense")
    assert main(["quantize", str(tmp_path / "dense"), str(tmp_path / "float8")]) == 0
    ours = load_pretrained(tmp_path / "float8", dtype=torch.bfloat16, device_map="cpu")
    theirs = type(ours).from_pretrained(tmp_path / "dense", dtype=torch.bfloat16)
    dtypes = [{name: t.dtype for name, t in (*m.named_parameters(), *m.named_buffers())} for m in (ours, theirs)]
    assert dtypes[0] == dtypes[1] and set(dtypes[0].values()) >= {torch.float32, torch.bfloat16}


@slow
def test_a_state_dict_in_which_all_layers_are_float8_still_loads(dense):
    """Earlier releases had no table of denoisers."""
    old = load_pretrained(dense, f8sub.Float8DynamicConfig(PerRow(), targets="Linear"))
    copied, assigned = (load_pretrained(dense, ROWS) for _ in range(2))
    copied.load_state_dict(old.state_dict())
    assigned.load_state_dict(old.state_dict(), assign=True)
    assert torch.equal(denoise(assigned), denoise(old))
    assert torch.equal(copied.proj_out.weight, old.proj_out.weight.dequantize())


@slow
def test_the_quantizer_follows_copies_and_leaves_with_the_float8(dense, tmp_path):
    model = load_pretrained(dense, ROWS)
    pickled, copied = pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    model.dequantize()
    assert b"f8sub" not in pickle.dumps(model)
    for save in type(model).save_pretrained, save_pretrained:
        save(model, folder := tmp_path / save.__module__)
        assert torch.equal(denoise(type(model).from_pretrained(folder, dtype=model.dtype)), denoise(model))
    for index, other in enumerate([pickled, copied]):
        other.save_pretrained(tmp_path / str(index), max_shard_size="20KB")
        assert torch.equal(denoise(load_pretrained(tmp_path / str(index))), denoise(other))


@slow
def test_a_save_that_is_refused_writes_nothing_and_one_that_overwrites_leaves_no_old_shard(dense, tmp_path):
    model, before = load_pretrained(dense, f8sub.Float8StaticConfig()), tensors_in(dense)
    config = (dense / "config.json").read_text()
    with pytest.raises(ValueError, match="not calibrated"):
        model.save_pretrained(dense)
    with pytest.raises(ValueError, match="not empty"):
        save_pretrained(load_pretrained(dense, ROWS), dense)
    assert tensors_in(dense) == before and (dense / "config.json").read_text() == config
    for size in "20KB", "1GB":
        save_pretrained(torch.compile(load_pretrained(dense, ROWS)), dense, overwrite=True, max_shard_size=size)
        assert (dense / WEIGHTS).exists() == (size == "1GB")
    assert sorted(file.name for file in dense.iterdir()) == ["config.json", WEIGHTS]


def test_shards_come_before_a_single_file_that_an_earlier_model_left(dense):
    later = denoiser()
    with torch.no_grad():
        later.proj_out.bias.add_(1)
    later.save_pretrained(dense, max_shard_size="20KB")
    assert (dense / "diffusion_pytorch_model.safetensors").exists()
    assert torch.equal(f8sub.open_checkpoint(dense).read("proj_out.bias"), later.proj_out.bias)
    assert torch.equal(load_pretrained(dense).proj_out.bias, type(later).from_pretrained(dense).proj_out.bias)


def pipeline_of(transformer):
    import diffusers

    torch.manual_seed(0)
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2, shift_factor=0.1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.FluxPipeline(scheduler, vae.to(transformer.dtype), None, None, None, None, transformer)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def image_of(pipeline, device="cpu"):
    inputs = inputs_for(pipeline.transformer, device)
    prompt = {"prompt_embeds": inputs["encoder_hidden_states"], "pooled_prompt_embeds": inputs["pooled_projections"]}
    options = {"height": 8, "width": 8, "num_inference_steps": 2, "output_type": "pt"}
    return pipeline(**prompt, **options, generator=torch.Generator().manual_seed(0)).images.cpu()


@slow
def test_a_pipelines_components_by_subfolder(tmp_path, capsys):
    pipeline, source = pipeline_of(denoiser()), tmp_path / "pipeline"
    pipeline.save_pretrained(source)
    t5().save_pretrained(source / "text_encoder_2")
    with pytest.raises(ValueError, match=r"holds a pipeline.*subfolder=.* it has scheduler, transformer, vae\."):
        load_pretrained(source)
    with pytest.raises(TypeError, match=r"pipeline\.transformer, not a FluxPipeline"):
        save_pretrained(pipeline, tmp_path / "nothing")
    assert type(encoder := load_pretrained(source, ROWS, subfolder="text_encoder_2")) is type(t5())
    assert float8_names(encoder)

    pipeline.transformer = load_pretrained(source, ROWS, subfolder="transformer")
    pipeline.save_pretrained(tmp_path / "float8")
    assert main(["quantize", str(source), str(tmp_path / "shell"), "--subfolder", "transformer"]) == 0
    assert tensors_in(tmp_path / "shell") == tensors_in(tmp_path / "float8/transformer")
    parts = {name: load_pretrained(tmp_path / "float8", subfolder=name) for name in ("transformer", "vae")}
    absent = {name: None for name, component in pipeline.components.items() if component is None}
    again = type(pipeline).from_pretrained(tmp_path / "float8", **parts, **absent)
    assert torch.equal(image_of(again), image_of(pipeline))
    assert main(["inspect", str(tmp_path / "shell")]) == 0 and f"{FLUX}, float32" in capsys.readouterr().out


@slow
def test_only_the_components_files_come_from_the_hub(tmp_path, monkeypatch):
    import huggingface_hub

    remote, snapshot = tmp_path / "remote", tmp_path / "snapshots" / ("a" * 40)
    pipeline_of(denoiser()).save_pretrained(remote, max_shard_size="50KB")

    def download(name, *, revision, allow_patterns, token, **options):
        assert (name, token) == ("some/flux", "secret") and revision in ("v2", snapshot.name)
        for file in (file for pattern in allow_patterns for file in remote.glob(pattern)):
            (target := snapshot / file.relative_to(remote)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    model = load_pretrained("some/flux", ROWS, subfolder="transformer", revision="v2", token="secret")
    assert torch.equal(denoise(model), denoise(load_pretrained(remote / "transformer", ROWS)))
    assert [folder.name for folder in snapshot.iterdir()] == ["transformer"]
    with pytest.raises(ValueError, match="holds a pipeline"):
        load_pretrained("some/flux", revision="v2", token="secret")


def offload_sequentially(pipeline, device):
    """The pipeline would ask accelerate for "cpu:0", where even a dense model fails."""
    if device.type != "cpu":
        return pipeline.enable_sequential_cpu_offload(device=device)
    from accelerate import cpu_offload

    for model in pipeline.transformer, pipeline.vae:
        cpu_offload(model, device)


OFFLOADS = {
    "sequential": offload_sequentially,
    "model": lambda pipeline, device: pipeline.enable_model_cpu_offload(device=device),
    "blocks": lambda pipeline, device: pipeline.enable_group_offload(device, num_blocks_per_group=1),
    "leaves": lambda pipeline, device: pipeline.enable_group_offload(device, offload_type="leaf_level"),
    "streams": lambda pipeline, device: pipeline.enable_group_offload(
        device, offload_type="leaf_level", use_stream=True, record_stream=True
    ),
}


def lora(model):
    """For float8 layers, and for one that stays dense."""
    generator, state = torch.Generator().manual_seed(2), {}
    for name in "transformer_blocks.0.attn.to_v", "single_transformer_blocks.0.proj_out", "x_embedder":
        outputs, inputs = model.get_submodule(name).weight.shape
        for leaf, shape in ("lora_A", (4, inputs)), ("lora_B", (outputs, 4)):
            state[f"transformer.{name}.{leaf}.weight"] = torch.randn(shape, generator=generator) / 4
    return state


@slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", OFFLOADS)
@pytest.mark.parametrize("lora_comes", ["never", "first", "last"])
def test_offloading_changes_no_image(kind, device, lora_comes, dense):
    if device == "cpu" and (kind == "streams" or (kind in ("sequential", "model") and lora_comes == "last")):
        pytest.skip("diffusers needs an accelerator for this")
    model = load_pretrained(dense, f8sub.Float8StaticConfig(PerRow()) if lora_comes == "never" else ROWS)
    if lora_comes == "never":
        f8sub.calibrate_(model, [inputs_for(model)])
    whole, offloaded, adapter = pipeline_of(copy.deepcopy(model)).to(device), pipeline_of(model), lora(model)
    for pipeline in (whole, offloaded) if lora_comes == "first" else ():
        pipeline.load_lora_weights(dict(adapter))
    OFFLOADS[kind](offloaded, torch.device(device))
    for pipeline in (whole, offloaded) if lora_comes == "last" else ():
        pipeline.load_lora_weights(dict(adapter))
    expected = image_of(whole, device)
    assert all(torch.equal(image_of(offloaded, device), expected) for _ in range(2))
    assert float8_names(offloaded.transformer) == float8_names(whole.transformer)


@slow
def test_a_lora_does_what_it_does_to_the_same_weights_held_dense(dense, tmp_path):
    model = load_pretrained(dense, f8sub.Float8WeightOnlyConfig(), dtype=torch.float32)
    ours, theirs, plain = pipeline_of(model), pipeline_of(copy.deepcopy(model).dequantize()), denoise(model)
    adapter = lora(model)
    for pipeline in ours, theirs:
        pipeline.load_lora_weights(dict(adapter), adapter_name="style")
        pipeline.set_adapters("style", 0.7)
    adapted = denoise(model)
    assert error(adapted, denoise(theirs.transformer)) < 1e-5 < 0.1 < error(adapted, plain)
    with pytest.raises(ValueError, match="has an adapter"):
        save_pretrained(model, tmp_path / "adapted")
    ours.unload_lora_weights()
    assert torch.equal(denoise(model), plain)

    ours.load_lora_weights(dict(adapter), adapter_name="style")
    ours.fuse_lora(lora_scale=0.7)
    ours.unload_lora_weights()
    save_pretrained(model, tmp_path / "fused")
    assert "transformer_blocks.0.attn.to_v" in float8_names(model)
    assert error(denoise(load_pretrained(tmp_path / "fused")), adapted) < 0.05


@slow
def test_a_lora_that_widens_the_input_loads(dense):
    """Flux's control LoRAs do so."""
    pipeline = pipeline_of(load_pretrained(dense, ROWS))
    adapter = lora(pipeline.transformer) | {"transformer.x_embedder.lora_A.weight": torch.randn(4, 32)}
    pipeline.load_lora_weights(adapter)
    assert pipeline.transformer.x_embedder.weight.shape == (32, 32)


@slow
def test_copies_that_fuse_qkv_projections_made_are_left_out_with_a_warning(dense, tmp_path):
    model = load_pretrained(dense)
    model.fuse_qkv_projections()
    quantize_(model, ROWS)
    save_pretrained(model, tmp_path / "fused")
    with pytest.warns(UserWarning, match="has no place for .*to_qkv"):
        loaded = load_pretrained(tmp_path / "fused")
    assert torch.equal(denoise(loaded), denoise(load_pretrained(dense, ROWS)))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(folder / WEIGHTS).items()}
    change(tensors)
    safetensors.torch.save_file(tensors, folder / WEIGHTS)


QUERY = "transformer_blocks.0.attn.to_q.weight"


@slow
@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda folder: edit_config(folder, _class_name="WanModel"), "has no model 'WanModel'"),
        (lambda folder: edit_config(folder, _class_name="FluxPipeline"), "has no model 'FluxPipeline'"),
        (lambda folder: edit_config(folder, num_layers=2), "lacks what a Flux.* needs: transformer_blocks.1"),
        (lambda folder: edit_config(folder, num_layers=10**9), "limit"),
        (lambda folder: edit_config(folder, in_channels=8), r"has shape \[32, 16\], but its Flux.* needs \[32, 8\]"),
        (lambda folder: edit_config(folder, in_channels="many"), "cannot build a Flux"),
        (lambda folder: (folder / WEIGHTS).unlink(), f"neither {WEIGHTS}"),
        (lambda folder: edit_tensors(folder, lambda t: t[QUERY].fill_(torch.nan)), f"{QUERY} holds NaN"),
        (lambda folder: edit_tensors(folder, lambda t: t.update({QUERY: t[QUERY].char()})), "needs floating-point"),
        (lambda folder: edit_tensors(folder, lambda t: t.update({QUERY: t[QUERY].to(torch.float8_e4m3fn)})), "scheme"),
    ],
)
def test_a_bad_folder_is_refused_with_the_cause(damage, cause, dense, tmp_path, capsys):
    damage(dense)
    with pytest.raises(ValueError, match=cause):
        load_pretrained(dense, ROWS)
    assert main(["quantize", str(dense), str(tmp_path / "out")]) == 2 and not (tmp_path / "out").exists()
    assert re.search(cause, capsys.readouterr().err) and torch.get_default_dtype() == torch.float32


@slow
def test_wrong_arguments(dense, tmp_path, capsys):
    for options, cause in (
        ({"device_map": "auto"}, "enable_group_offload"),
        ({"attn_implementation": "sdpa"}, "attn_implementation can only be given for a model of transformers"),
        ({"devise": "cpu"}, "unexpected keyword argument 'devise'"),
    ):
        with pytest.raises((TypeError, ValueError), match=cause):
            load_pretrained(dense, **options)
    with pytest.raises(TypeError, match="no tokenizer"):
        save_pretrained(load_pretrained(dense), tmp_path / "out", tokenizer=object())
    for options, cause in (["--ignore", "nothing"], "matches no module"), (["--calibration", __file__], "read text"):
        assert main(["quantize", str(dense), str(tmp_path / "out"), *options]) == 2
        assert cause in capsys.readouterr().err


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"_class_name": FLUX}))
    safetensors.torch.save_file({"weight": torch.ones(1)}, tmp_path / WEIGHTS)
    monkeypatch.setitem(sys.modules, "diffusers", None)
    monkeypatch.setitem(sys.modules, "diffusers.models.modeling_utils", None)
    with pytest.raises(ImportError, match=re.escape("pip install 'f8sub[diffusers]'")):
        load_pretrained(tmp_path)


@slow
def test_unfusing_a_lora_warns_of_the_drift(dense):
    pipeline = pipeline_of(model := load_pretrained(dense, ROWS))
    pipeline.load_lora_weights(lora(model))
    pipeline.fuse_lora()
    with pytest.warns(UserWarning, match="drift"):
        pipeline.unfuse_lora()


def test_joining_projections_warns_and_can_be_quantized_again(dense):
    model = load_pretrained(dense, ROWS)
    expected = denoise(model)
    with pytest.warns(UserWarning, match="stays dense.*fuse_qkv_projections"):
        model.fuse_qkv_projections()
    assert "transformer_blocks.0.attn.to_qkv" in quantize_(model, ROWS).quantized
    assert error(denoise(model), expected) < 0.02


@slow
def test_a_model_that_is_offloaded_to_disk_is_refused(tmp_path):
    model = denoiser()
    expected = denoise(model)
    model.enable_group_offload("cpu", offload_type="leaf_level", offload_to_disk_path=str(tmp_path))
    with pytest.raises(ValueError, match="enable group offloading afterwards"):
        quantize_(model, ROWS)
    assert torch.equal(denoise(model), expected)


@pytest.mark.parametrize("kind", ["leaf_level", "block_level"])
@pytest.mark.parametrize("build", [denoiser, t5], ids=["transformer", "text encoder"])
def test_weights_that_are_on_disk_do_not_replace_saved_ones(build, kind, tmp_path):
    hooks = pytest.importorskip("diffusers.hooks")
    model, folder = build(), tmp_path / "saved"
    save_pretrained(model, folder)
    before, disk = contents(folder), str(tmp_path / "offloaded")
    hooks.apply_group_offloading(model, "cpu", offload_type=kind, num_blocks_per_group=1, offload_to_disk_path=disk)
    with pytest.raises(ValueError, match="offloaded to disk; save before"):
        save_pretrained(model, folder, overwrite=True)
    with pytest.raises(ValueError, match="offloaded to disk; save before"):
        f8sub.save_model(model, next(folder.glob("*.safetensors")))
    assert contents(folder) == before
