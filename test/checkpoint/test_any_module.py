"""`save_model` and `load_model`. To write the golden files of a new version, run this file."""

import copy
import json
import os
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from models import ARCHITECTURES, decoder, mixture, token_ids
from torch import nn

import f8sub
from f8sub import Float8SchemeConfig, Float8Spec, Float8Tensor, PerBlock, PerGroup, PerRow, load_model, save_model
from f8sub.checkpoint import module_file
from f8sub.checkpoint.tensor_files import Stored
from f8sub.nn.packing import as_one
from f8sub.training import convert_

pytestmark = pytest.mark.usefixtures("without_gradients")
SAVED, IDS = Path(__file__).parent / "saved", torch.arange(12).view(2, 6)
ROWS, UNEVEN = f8sub.Float8DynamicConfig(PerRow()), Float8Spec(symmetric=False)
CONFIGS = {
    "dense": None,
    "tensor": f8sub.Float8DynamicConfig(activation_value_ub=3.0, mm_config=f8sub.Float8MMConfig(emulate=True)),
    "row": ROWS,
    "block": f8sub.Float8DynamicConfig(PerBlock([128, 128])),
    "e5m2": f8sub.Float8WeightOnlyConfig(PerGroup(16), weight_dtype=torch.float8_e5m2),
    "mx": f8sub.MXFP8Config(mx_rule="floor"),
    "static": f8sub.Float8StaticConfig(),
    "float8 tie": f8sub.Float8WeightOnlyConfig(targets=["embed", "head"]),
    "parted tie": f8sub.Float8WeightOnlyConfig(targets="head"),
    "zero points": Float8SchemeConfig(UNEVEN, UNEVEN, UNEVEN, targets=["Linear", "Embedding"]),
    "column order": Float8SchemeConfig(Float8Spec("group", group_size=16, actorder=True)),
    "outputs": Float8SchemeConfig(Float8Spec("channel"), output=Float8Spec("token", dynamic=True)),
}


class Net(nn.Module):
    """It has a tie, a layer under two names, and buffers of every kind."""

    def __init__(self, width=32, positions=8):
        super().__init__()
        self.embed, self.head = nn.Embedding(16, width), nn.Linear(width, 16, bias=False)
        self.head.weight = self.embed.weight
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.again, self.norm = self.layers[0], nn.BatchNorm1d(6).eval()
        self.register_buffer("positions", torch.randn(positions, width), persistent=False)

    def forward(self, ids):
        x = self.embed(ids) + self.positions[: ids.shape[1]]
        for layer in *self.layers, self.again:
            x = self.norm(layer(x).tanh())
        return self.head(x)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def quantized(model, *configs, batch=IDS):
    for config in filter(None, configs):
        f8sub.quantize_(model, config)
    specs = [item for config in filter(None, configs) for item in config._specs.items()]
    if any(spec.actorder if part == "weight" else not spec.dynamic for part, spec in specs):
        f8sub.calibrate_(model, [batch])
    return model


def on_meta(build):
    with torch.device("meta"):
        return build()


def described(model):
    """The classes, the layout and settings of each tensor, and the ties."""
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    firsts, tensors = {}, {}
    for name, tensor in sorted(named, key=lambda item: item[0]):
        settings = (repr(tensor), tensor.activation, tensor.mm_config) if isinstance(tensor, Float8Tensor) else None
        tie = isinstance(tensor, nn.Parameter) and firsts.setdefault(id(tensor), name)
        tensors[name] = tensor.dtype, tensor.shape, tensor.stride(), tensor.device, settings, tie
    return {name: type(module) for name, module in model.named_modules()}, tensors


def check_round_trip(saved, loaded, file, run=lambda model: model(IDS)):
    save_model(saved, file)
    load_model(loaded, file)
    assert torch.equal(run(loaded), run(saved))
    save_model(loaded, again := file.with_name("again"))
    assert again.read_bytes() == file.read_bytes()


TARGETS = {
    "dense": Net,
    "meta": lambda: on_meta(Net),
    "float8": lambda: quantized(Net(), f8sub.Float8StaticConfig(PerRow())),
    "simulated": lambda: quantized(Net(), CONFIGS["zero points"]),
}


@pytest.mark.mostly_slow(quick=16)
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_a_module_comes_back_bit_for_bit(config, target, file):
    saved, loaded = quantized(Net().bfloat16(), config), target()
    check_round_trip(saved, loaded, file)
    assert described(loaded) == described(saved)
    assert not any(weight.requires_grad for weight in loaded.parameters() if isinstance(weight, Float8Tensor))


MODELS = {name: (build, ROWS) for name, build in ARCHITECTURES.items() if name not in ("t5", "qwen3", "neox")} | {
    "attention": (decoder, f8sub.Float8StaticConfig(attention="attn_head")),
    "static experts": (lambda: mixture("mixtral"), f8sub.Float8StaticConfig()),
    "transposed experts": (lambda: mixture("gpt_oss"), CONFIGS["block"]),
    "mx conv1d": (ARCHITECTURES["gpt2"], CONFIGS["mx"]),
}


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("build, config", MODELS.values(), ids=MODELS)
def test_a_transformers_model_loads_on_meta(build, config, file):
    ids = token_ids(48)
    saved = quantized(build(), config, batch=ids)
    loaded = on_meta(lambda: type(saved)(copy.deepcopy(saved.config)).eval())
    check_round_trip(saved, loaded, file, lambda model: model(ids).logits)
    assert described(loaded) == described(saved)


@pytest.mark.slow
@pytest.mark.parametrize("config", [ROWS, CONFIGS["static"]], ids=["row", "static"])
def test_a_fused_model_saves_and_stays_packed(config, file):
    saved, loaded, plain = quantized(decoder(), config), quantized(decoder(), ROWS), decoder()
    for model in saved, loaded:
        f8sub.fuse_(model)
    check_round_trip(saved, loaded, file, lambda model: model(IDS).logits)
    mlp = loaded.model.layers[0].mlp
    assert as_one([mlp.gate_proj.weight.qdata, mlp.up_proj.weight.qdata]) is not None
    load_model(plain, file)
    f8sub.fuse_(plain)
    assert torch.equal(plain(IDS).logits, saved(IDS).logits)


def test_torchs_own_layers_and_a_bare_linear(file):
    x = torch.randn(3, 2, 32)
    for build in lambda: nn.TransformerEncoderLayer(32, 2, 64).eval(), lambda: nn.Linear(32, 8):
        check_round_trip(quantized(build(), ROWS), on_meta(build), file, lambda model: model(x))
    check_round_trip(nn.LSTM(32, 8), on_meta(lambda: nn.LSTM(32, 8)), file, lambda model: model(x)[0])
    bare = quantized(nn.Linear(32, 8), Float8SchemeConfig(UNEVEN, UNEVEN), batch=x)
    check_round_trip(bare, nn.Linear(32, 8), file, lambda model: model(x))


def test_a_slice_keeps_its_place_in_the_blocks(file):
    saved, whole = nn.Linear(40, 5), Float8Tensor.from_hp(torch.randn(32, 96), PerBlock([8, 32]))
    saved.weight = nn.Parameter(whole[3:13:2, 20:60], requires_grad=False)
    check_round_trip(saved, nn.Linear(40, 5), file, lambda model: model.weight.dequantize())


@pytest.mark.slow
def test_wrappers_of_torch_compile_do_not_change_the_names(file):
    saved, loaded = quantized(Net(), ROWS), Net()
    loaded.norm = torch.compile(loaded.norm, backend="eager")
    save_model(torch.compile(saved, backend="eager"), file)
    load_model(loaded, file)
    loaded.norm = loaded.norm._orig_mod
    assert torch.equal(loaded(IDS), saved(IDS))


def test_a_layer_that_was_converted_for_training_becomes_a_plain_one(file):
    convert_(loaded := Net(), min_features=0)
    assert type(loaded.again) is not nn.Linear
    check_round_trip(quantized(Net(), ROWS), loaded, file)
    assert type(loaded.again) is nn.Linear


def test_a_cache_of_another_size_stays_and_a_plain_attribute_on_meta_is_named(file):
    save_model(Net(), file)
    longer = Net(positions=20)
    own, longer.table = longer.positions, torch.empty(2, device="meta")
    with pytest.warns(UserWarning, match="table stayed on the meta device"):
        load_model(longer, file)
    assert longer.positions is own and "positions" not in longer.state_dict()


def test_device_says_where_all_goes(file):
    save_model(quantized(Net(), CONFIGS["zero points"]), file)
    load_model(loaded := Net(), file, device="meta")
    assert all(tensor.is_meta for tensor in (*loaded.parameters(), *loaded.buffers()))


@pytest.mark.gpu
def test_tensors_go_to_the_gpu_that_the_module_is_on(file):
    saved = quantized(Net().bfloat16(), ROWS).cuda()
    check_round_trip(saved, Net().cuda(), file, lambda model: model(IDS.cuda()))


class Subclass(nn.Linear):
    pass


def changed(**attributes):
    model = Net()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


@pytest.mark.parametrize(
    "saved, target, difference",
    [
        (Net, lambda: Net(64), r"\[32, 32\] in the file, and \[64, 64\] in the module: layers\.\S+\.weight"),
        (Net, lambda: changed(extra=nn.Linear(2, 2)), "missing from the file: extra.weight, extra.bias"),
        (Net, lambda: changed(head=None), "only in the file: head.weight"),
        (lambda: changed(again=nn.Linear(32, 32)), Net, "uses twice, and the file does not: again.weight"),
        (
            lambda: changed(steps=nn.Buffer(torch.tensor(1))),
            lambda: changed(steps=nn.Parameter(torch.tensor(1.0))),
            "int64 in the file, and float32 in the module: steps",
        ),
        (
            lambda: quantized(Net(), CONFIGS["zero points"]),
            lambda: changed(head=Subclass(32, 16, bias=False)),
            "quantizer for its weight in the file, which this module cannot take: head",
        ),
    ],
)
def test_a_file_that_does_not_match_changes_nothing(saved, target, difference, file):
    save_model(quantized(saved(), ROWS) if saved is Net else saved(), file)
    model = target()
    before = model.state_dict(keep_vars=True), copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=f"(?s)does not match this Net, which is unchanged.*{difference}"):
        load_model(model, file)
    for name, tensor in model.state_dict(keep_vars=True).items():
        assert tensor is before[0][name] and torch.equal(tensor, before[1][name])


def rewrite(file, change):
    with safetensors.safe_open(file, "pt") as opened:
        metadata, tensors = opened.metadata(), {name: opened.get_tensor(name).clone() for name in opened.keys()}  # noqa: SIM118
    contents = json.loads(metadata["f8sub"])
    change(metadata, contents, tensors)
    safetensors.torch.save_file(tensors, file, metadata | {"f8sub": json.dumps(contents)})


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda m, c, t: m.update(f8sub_version="2"), "version '2'.*upgrade f8sub"),
        (lambda m, c, t: m.pop("f8sub_version"), "not written by f8sub.save_model"),
        (lambda m, c, t: t.pop("layers.1.weight.scale"), "'layers.1.weight.scale' is missing"),
        (lambda m, c, t: t.update({"layers.1.weight.scale": torch.ones(3, 1)}), "need a scale of shape"),
        (lambda m, c, t: t.update({"layers.1.weight.codes": torch.ones(32, 32)}), "dtype of codes"),
        (lambda m, c, t: t.update({"layers.1.weight.activation_scale": torch.ones(2)}), "does not fit its weight"),
        (lambda m, c, t: t.pop("head.output_quantizer.zero_point"), "scales for its output in the file that do not"),
        (lambda m, c, t: c["float8"][0].update(dtype="save"), "damaged"),
        (lambda m, c, t: c["float8"][0].update(axes=7), "damaged"),
        (lambda m, c, t: c["float8"][0].update(activation=None), "must come together"),
        (lambda m, c, t: c["ties"].update(a="b"), "'b' is missing"),
        (lambda m, c, t: c["quantizers"]["head"]["output"].update(strategy="channel"), "damaged"),
        (lambda m, c, t: c.update(ties=[]), "ties must be an object"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(change, cause, file):
    save_model(quantized(Net(), CONFIGS["static"], Float8SchemeConfig(output=UNEVEN, targets="head")), file)
    rewrite(file, change)
    model = Net()
    before = model(IDS)
    with pytest.raises(ValueError, match=cause):
        load_model(model, file)
    assert torch.equal(model(IDS), before)


def test_a_read_that_fails_half_way_changes_nothing(file, monkeypatch):
    save_model(quantized(Net(), ROWS), file)
    model, read = quantized(Net(), CONFIGS["zero points"]), Stored.read
    before = model(IDS)
    monkeypatch.setattr(Stored, "read", lambda self: self.fail("is lost") if "norm" in self.name else read(self))
    with pytest.raises(ValueError, match="is lost"):
        load_model(model, file)
    assert torch.equal(model(IDS), before)


def test_another_loader_cannot_take_codes_for_values(file):
    save_model(quantized(nn.Linear(32, 8), ROWS), file)
    with pytest.raises(RuntimeError, match=r'Missing key.*"weight"'):
        nn.Linear(32, 8).load_state_dict(safetensors.torch.load_file(file))


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_write_that_fails_leaves_the_old_file(error, file, monkeypatch):
    def fail(descriptor):
        raise error

    file.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        save_model(Net(), file)
    assert file.read_bytes() == b"old" and list(file.parent.iterdir()) == [file]


def test_a_replaced_file_keeps_its_permissions_and_links(file):
    file.touch(0o600)
    (link := file.with_name("link")).symlink_to(file)
    save_model(Net(), link)
    assert link.is_symlink() and file.stat().st_size and file.stat().st_mode & 0o777 == 0o600


class WithExtraState(nn.Module):
    def get_extra_state(self):
        return "note"


def uncalibrated():
    f8sub.quantize_(model := Net(), CONFIGS["column order"])
    return model


@pytest.mark.parametrize(
    "build, cause",
    [
        (lambda: on_meta(Net), "positions, which is on the meta device"),
        (lambda: nn.LazyLinear(3), "not initialized"),
        (lambda: changed(extra=WithExtraState()), "extra has extra state"),
        (lambda: changed(graph=nn.Buffer(torch.eye(2).to_sparse())), "graph, which has the layout"),
        (lambda: changed(roots=nn.Buffer(torch.ones(2, dtype=torch.complex128))), "roots is torch.complex128"),
        (uncalibrated, "weight_quantizer is not calibrated"),
    ],
)
def test_what_cannot_be_saved_is_refused_by_name(build, cause, file):
    with pytest.raises(ValueError, match=cause):
        save_model(build(), file)
    assert not list(file.parent.iterdir())


def test_wrong_arguments(file):
    from accelerate import cpu_offload

    for function in save_model, load_model:
        with pytest.raises(TypeError, match=r"nn\.Module, not OrderedDict"):
            function(Net().state_dict(), file)
        with pytest.raises(ValueError, match="is a folder"):
            function(Net(), file.parent)
    with pytest.raises(ValueError, match="There is no file"):
        load_model(Net(), file)
    save_model(nn.Linear(2, 2), file)
    with pytest.raises(ValueError, match="accelerate has offloaded"):
        load_model(cpu_offload(nn.Linear(2, 2), "cpu"), file)


def golden_model():
    """It has every kind of entry that a file can hold."""
    configs = [
        f8sub.Float8WeightOnlyConfig(PerBlock([8, 16]), targets=["embed", "head"]),
        f8sub.MXFP8Config(targets="again"),
        f8sub.Float8StaticConfig(PerRow(), targets="layers.1"),
        Float8SchemeConfig(Float8Spec("group", group_size=16, actorder=True), UNEVEN, targets="layers.2"),
    ]
    return quantized(Net(), *configs)


@pytest.mark.parametrize("version", range(1, module_file.VERSION + 1))
def test_the_file_of_each_version_opens_and_the_newest_is_what_is_written(version, file):
    golden, model = SAVED / f"version_{version}.safetensors", on_meta(Net)
    load_model(model, golden)
    expected = safetensors.torch.load_file(SAVED / f"version_{version}_output.safetensors")["output"]
    torch.testing.assert_close(model(IDS), expected)
    assert described(model) == described(golden_model())
    save_model(model, file)
    assert version < module_file.VERSION or file.read_bytes() == golden.read_bytes()


if __name__ == "__main__":
    with torch.no_grad():
        torch.manual_seed(0)
        model = golden_model()
        save_model(model, SAVED / f"version_{module_file.VERSION}.safetensors")
        output = {"output": model(IDS)}
        safetensors.torch.save_file(output, SAVED / f"version_{module_file.VERSION}_output.safetensors")
