"""Every tool's spelling loads to the values and the activation scheme that it means."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from folders import (
    ATTENTION,
    BLOCK,
    CHANNEL,
    GROUPS,
    STATIC,
    TENSOR,
    TOKEN,
    UP,
    Fixture,
    args,
    assert_same_tensors,
    compressed,
    spread,
    tensors_in,
)
from models import decoder, float8_names, llava, token_ids
from support import assert_exact, relative_error, uneven
from torch.utils._python_dispatch import TorchDispatchMode

from f8sub import (
    Float8Spec,
    Float8Tensor,
    Float8WeightOnlyConfig,
    PerBlock,
    PerRow,
    PerTensor,
    load_pretrained,
    open_checkpoint,
    parallel,
    quantize_,
    save_pretrained,
)
from f8sub.quantization import parts

pytestmark = [pytest.mark.usefixtures("without_gradients"), pytest.mark.filterwarnings("ignore:f8sub can load")]

SCALE, E8M0 = torch.tensor(2**-6), torch.float8_e8m0fnu
DYNAMIC, POWERS = Float8Spec(dynamic=True), replace(GROUPS, rounds_up=True)
MX, MX_INPUT = (1, 32), replace(GROUPS, group_size=32, mx_rule="ceil")
PER_TOKEN, PER_GROUP = args("token", dynamic=True), args("group", dynamic=True, group_size=128)


def fp8(**settings):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", **settings}


def blocks(leaf="weight_scale_inv", stored=lambda scale: scale, **settings):
    return Fixture.float8(fp8(weight_block_size=[128, 128], **settings), BLOCK, leaf, stored)


def under_old_name(fixture):
    fixture.config["compression_config"] = fixture.config.pop("quantization_config")
    return fixture


def modelopt(algorithm, block, stored, per_layer=(), has_side_file=False, **settings):
    fixture = Fixture.float8(
        {"quant_method": "modelopt", "quant_algo": algorithm, **settings}, block, stored=stored, per_layer=per_layer
    )
    if has_side_file:
        fixture.files["hf_quant_config.json"] = {"quantization": fixture.config.pop("quantization_config")}
    return fixture


def torchao(granularity, activations=None, **bounds):
    """By torchao's own code."""
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization import Float8Tensor as Theirs
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    fixture = Fixture.dense(hidden_size=256, intermediate_size=384)
    cast = activations and QuantizeTensorToFloat8Kwargs(granularity=activations, **bounds)
    for name in [name for name in fixture.tensors if name.endswith("_proj.weight")]:
        weight = Theirs.from_hp(fixture.tensors[name], granularity=granularity, act_quant_kwargs=cast)
        fixture.tensors[name] = weight
        fixture.weights[name[:-7]] = weight.qdata.float() * spread(weight.scale, weight.shape, weight.block_size)
    fixture.tensors, fixture.metadata = flatten_tensor_state_dict(fixture.tensors)
    fixture.config["quantization_config"] = {"quant_method": "torchao"}
    return fixture


def as_bytes(scale):
    return scale.to(E8M0).view(torch.uint8)


def torchao_mx(mode=None, dtype=torch.float8_e4m3fn, is_swizzled=False):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor, QuantizeTensorToMXKwargs, ScaleCalculationMode
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    fixture = Fixture.dense()
    cast = mode and QuantizeTensorToMXKwargs(dtype, scaling_mode=ScaleCalculationMode[mode])
    for name in [name for name in fixture.tensors if name.endswith("_proj.weight")]:
        values = uneven(*fixture.tensors[name].shape, dtype=torch.bfloat16, block=8) / 32
        fixture.tensors[name] = MXTensor.to_mx(values, dtype, act_quant_kwargs=cast, is_swizzled_scales=is_swizzled)
        fixture.weights[name[:-7]] = MXTensor.to_mx(values, dtype).dequantize(torch.float32)
    fixture.tensors, fixture.metadata = flatten_tensor_state_dict(fixture.tensors)
    fixture.config["quantization_config"] = {"quant_method": "torchao"}
    return fixture


def tensor_groups():
    weights, inputs = args("tensor_group", group_size=64), args("tensor_group", group_size=64, dynamic="local")
    per_layer = {"weight_global_scale": torch.tensor([4096.0]), "input_global_scale": torch.tensor([3.0])}
    return Fixture.float8(
        compressed(weights, inputs), (1, 64), stored=lambda s: (s * 4096).bfloat16(), per_layer=per_layer
    )


def uncompressed():
    fixture = Fixture.float8(compressed(args("channel"), PER_TOKEN, quantization_status="frozen"), CHANNEL)
    fixture.tensors |= {f"{name}.weight": (values * 1.01).bfloat16() for name, values in fixture.weights.items()}
    return fixture


def quark(weight, inputs, block, stored=lambda scale: scale, **options):
    scheme = {
        "weight": weight and {"dtype": "fp8_e4m3", **weight},
        "input_tensors": inputs and {"dtype": "fp8_e4m3", **inputs},
    }
    other = {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [7, 7]}}
    named = {"*self_attn*": scheme, **{f"model.layers.{layer}.mlp.up_proj": scheme for layer in range(2)}}
    settings = {
        "layer_quant_config": named,
        "layer_type_quant_config": {"Linear": scheme},
        "global_quant_config": other,
    }
    return Fixture.float8({"quant_method": "quark", **settings}, block, stored=stored, **options)


FORMATS = {
    "quark static": (
        lambda: quark(*[{"qscheme": "per_tensor"}] * 2, TENSOR, lambda s: s[0, 0], per_layer={"input_scale": SCALE}),
        STATIC,
    ),
    "quark rows": (
        lambda: quark(
            {"qscheme": "per_channel", "ch_axis": 0},
            {"qscheme": "per_channel", "ch_axis": 1, "is_dynamic": True},
            *(CHANNEL, lambda s: s[:, 0]),
        ),
        TOKEN,
    ),
    "quark blocks": (
        lambda: quark(
            {"qscheme": "per_block", "block_size": [128, 128]},
            {"qscheme": "per_group", "group_size": 128, "ch_axis": -1, "is_dynamic": True},
            BLOCK,
        ),
        GROUPS,
    ),
    "sglang's w8a8": (lambda: Fixture.float8({"quant_method": "w8a8_fp8"}, CHANNEL), TOKEN),
    "fmt as torch spells it": (lambda: blocks(fmt="float8_e4m3fn", expert_dtype="fp8_e4m3"), GROUPS),
    "vllm's deepseek v4": (lambda: blocks(quant_method="deepseek_v4_fp8", scale_fmt="e8m0"), POWERS),
    "modelopt block scales": (
        lambda: Fixture.float8(
            {"quant_method": "modelopt_fp8", "quantization": {"quant_algo": "FP8_BLOCK_SCALES"}},
            *(BLOCK, "weight_scale_inv"),
        ),
        GROUPS,
    ),
    "ct static": (
        lambda: Fixture.float8(
            compressed(args(), args()),
            TENSOR,
            stored=lambda s: s[0].bfloat16(),
            per_layer={"input_scale": SCALE[None].bfloat16()},
        ),
        STATIC,
    ),
    "ct channel by group_size": (lambda: Fixture.float8(compressed(args(group_size=-1), PER_TOKEN), CHANNEL), TOKEN),
    "ct groups": (lambda: Fixture.float8(compressed(args(group_size=128, actorder="weight")), (1, 128)), None),
    "ct blocks as text": (
        lambda: Fixture.float8(compressed(args("block", block_structure="128x128"), PER_GROUP), BLOCK),
        GROUPS,
    ),
    "ct preset": (lambda: Fixture.float8(compressed(None, config_groups={"FP8_DYNAMIC": ["Linear"]}), CHANNEL), TOKEN),
    "ct compression_config": (
        lambda: under_old_name(Fixture.float8(compressed(args("channel")), CHANNEL)),
        None,
    ),
    "ct global scales": (tensor_groups, replace(GROUPS, group_size=64)),
    "ct zero zero points": (
        lambda: Fixture.float8(
            compressed(args(symmetric=False)),
            TENSOR,
            per_layer={"weight_zero_point": torch.zeros(1).to(torch.float8_e4m3fn)},
        ),
        None,
    ),
    "ct stale input scale": (
        lambda: Fixture.float8(compressed(args(), PER_TOKEN), TENSOR, per_layer={"input_scale": SCALE}),
        TOKEN,
    ),
    "ct uncompressed": (uncompressed, TOKEN),
    "deepseek": (lambda: blocks(fmt="e4m3"), GROUPS),
    "qwen in bf16": (lambda: blocks(stored=torch.Tensor.bfloat16), GROUPS),
    "ue8m0": (lambda: blocks(stored=lambda s: s.to(E8M0), scale_fmt="ue8m0"), POWERS),
    "ue8m0 as bytes": (lambda: blocks("scale", as_bytes, scale_fmt="ue8m0"), POWERS),
    "ue8m0 as floats": (lambda: blocks(scale_fmt="ue8m0"), POWERS),
    "blocks of 32": (
        lambda: Fixture.float8(fp8(weight_block_size=[32, 32]), (32, 32), "weight_scale_inv"),
        replace(GROUPS, group_size=32),
    ),
    "blocks by default": (lambda: Fixture.float8(fp8(), BLOCK, "weight_scale_inv"), GROUPS),
    "null blocks": (
        lambda: Fixture.float8(
            fp8(weight_block_size=None, activation_scheme="static"),
            TENSOR,
            "weight_scale_inv",
            torch.squeeze,
            {"activation_scale": SCALE},
        ),
        STATIC,
    ),
    "autofp8 static": (
        lambda: Fixture.float8(
            fp8(activation_scheme="static"), TENSOR, stored=torch.squeeze, per_layer={"input_scale": SCALE}
        ),
        STATIC,
    ),
    "autofp8 dynamic": (lambda: Fixture.float8(fp8(ignored_layers=[UP]), TENSOR, stored=torch.squeeze), DYNAMIC),
    "fbgemm": (lambda: Fixture.float8({"quant_method": "fbgemm_fp8"}, CHANNEL), replace(TOKEN, amax_upper=1200)),
    "fbgemm bound": (
        lambda: Fixture.float8({"quant_method": "fbgemm_fp8", "activation_scale_ub": 2.5}, CHANNEL),
        replace(TOKEN, amax_upper=2.5),
    ),
    "modelopt": (lambda: modelopt("FP8", TENSOR, torch.squeeze, {"input_scale": SCALE}), STATIC),
    "modelopt side file": (
        lambda: modelopt("FP8_PER_CHANNEL_PER_TOKEN", CHANNEL, torch.flatten, has_side_file=True),
        TOKEN,
    ),
    "modelopt blocks": (lambda: modelopt("FP8_PB_WO", BLOCK, lambda s: s[:, None, :, None]), None),
    "torchao weight-only": (lambda: torchao(PerRow()), None),
    "torchao tensor": (lambda: torchao(PerTensor(), PerTensor()), DYNAMIC),
    "torchao row": (
        lambda: torchao(PerRow(), PerRow(), hp_value_lb=0.5, hp_value_ub=9.0),
        replace(TOKEN, amax_lower=0.5, amax_upper=9.0),
    ),
    "torchao blocks": (lambda: torchao(PerBlock([128, 128]), PerBlock([1, 128])), GROUPS),
    "ct mx": (
        lambda: Fixture.float8(compressed(None, config_groups={"MXFP8": ["Linear"]}), MX, stored=as_bytes),
        MX_INPUT,
    ),
    "ct mx weight-only": (
        lambda: Fixture.float8(compressed(args(group_size=32, scale_dtype="torch.uint8")), MX, stored=as_bytes),
        None,
    ),
    "mxfp8": (lambda: Fixture.float8({"quant_method": "mxfp8"}, MX, "weight_scale_inv", as_bytes), MX_INPUT),
    "mx as floats": (lambda: Fixture.float8(fp8(weight_block_size=[1, 32], scale_fmt="ue8m0"), MX), MX_INPUT),
    "modelopt mx": (lambda: modelopt("MXFP8", MX, as_bytes), MX_INPUT),
    "torchao mx weight-only": (torchao_mx, None),
    "torchao mx swizzled": (lambda: torchao_mx("RCEIL", is_swizzled=True), MX_INPUT),
    "torchao mx e5m2": (
        lambda: torchao_mx("FLOOR", torch.float8_e5m2),
        replace(MX_INPUT, mx_rule="floor", dtype=torch.float8_e5m2),
    ),
}


@pytest.mark.mostly_slow(quick=5)
@pytest.mark.parametrize(("build", "input_spec"), FORMATS.values(), ids=FORMATS)
def test_a_format_loads_exactly_and_saves_the_same_twice(build, input_spec, tmp_path):
    fixture, ids = build(), token_ids(6)
    folder = fixture.write(tmp_path / "theirs", shards=3)
    model, checkpoint = load_pretrained(folder), open_checkpoint(folder)
    assert float8_names(model) == fixture.weights.keys() == checkpoint.schemes.keys()
    assert (model.dtype, model.training) == (torch.bfloat16, False)
    for name, values in fixture.weights.items():
        layer, read = model.get_submodule(name), checkpoint.read(f"{name}.weight")
        assert_exact(layer.weight.dequantize(torch.float32), values)
        assert_exact(read, layer.weight)
        assert read.activation == layer.weight.activation and not parts.quantizers_of(layer)
        found = parts.parts_of(layer).get("input")
        assert (found and found.spec) == input_spec
        if input_spec == STATIC:
            assert layer.weight.activation_scale.tolist() == read.activation_scale.tolist() == [SCALE]
    for name, parameter in model.named_parameters():
        if not isinstance(parameter, Float8Tensor):
            assert_exact(parameter.data, fixture.tensors[name])

    save_pretrained(model, tmp_path / "first")
    reloaded = load_pretrained(tmp_path / "first")
    assert_exact(reloaded(ids).logits, model(ids).logits)
    save_pretrained(reloaded, tmp_path / "second", max_shard_size="200kB")
    assert_same_tensors(tmp_path / "first", tmp_path / "second")


def test_torchao_entries_under_other_names_than_their_tensors(tmp_path):
    fixture = torchao(PerRow(), PerRow())
    fixture.metadata = {f"renamed.{name}": text for name, text in fixture.metadata.items()}
    assert open_checkpoint(fixture.write(tmp_path)).schemes[UP] == {"weight": Float8Spec("channel"), "input": TOKEN}


@pytest.mark.filterwarnings("ignore:.*is loaded as dense")
def test_mixed_layers_go_by_name_then_regex_then_class(tmp_path):
    groups = {
        "class": {"targets": ["Linear"], "weights": args("channel"), "input_activations": PER_TOKEN},
        "regex": {"targets": ["re:.*mlp"], "weights": args("block", block_structure=[128, 128])},
        "name": {"targets": [UP, "Embedding"], "weights": args()},
    }
    fixture, left = Fixture.dense(tie_word_embeddings=True), "model.layers.1.self_attn.o_proj"
    fixture.config["quantization_config"] = compressed(None, config_groups=groups, format="mixed-precision")
    for name in [name[:-7] for name in fixture.tensors if name.endswith(("proj.weight", "tokens.weight"))]:
        if name != left:
            fixture.quantize(
                name, TENSOR if name in (UP, "model.embed_tokens") else BLOCK if "mlp" in name else CHANNEL
            )
    model = load_pretrained(fixture.write(tmp_path / "theirs"), dtype=torch.float16)
    assert (
        float8_names(model) == {*fixture.weights, "lm_head"} and model.lm_head.weight is model.model.embed_tokens.weight
    )
    for name, values in fixture.weights.items():
        weight = model.get_submodule(name).weight
        assert_exact(weight, values.half())
        assert (weight.activation is None) != ("self_attn" in name)
    save_pretrained(model, tmp_path / "ours")
    reloaded, ids = load_pretrained(tmp_path / "ours"), token_ids(5)
    assert reloaded.lm_head.weight is reloaded.model.embed_tokens.weight
    assert_exact(reloaded(ids).logits, model(ids).logits)


def test_settings_inside_the_text_config(tmp_path):
    model = llava()
    quantize_(model, Float8WeightOnlyConfig(ignore="CLIPVisionModel"))
    save_pretrained(model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert float8_names(load_pretrained(tmp_path)) == float8_names(model)


def test_modelopt_mixed_precision(tmp_path):
    fixture = Fixture.dense()
    layers = {UP: {"quant_algo": "FP8_PB_WO"}, "lm_head": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}}
    fixture.files["hf_quant_config.json"] = {
        "quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    }
    fixture.quantize(UP, BLOCK)
    fixture.quantize("lm_head", CHANNEL)
    assert open_checkpoint(fixture.write(tmp_path)).schemes == {
        UP: {"weight": Float8Spec("block", block_structure=BLOCK)},
        "lm_head": {"weight": Float8Spec("channel"), "input": TOKEN},
    }


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["k_scale", "v_scale"], {"k": 1, "v": 2}),
        (["kv_scale"], {"k": 1, "v": 1}),
        (["k_proj.k_scale", "v_proj.v_scale"], {"k": 1, "v": 2}),
        (
            ["k_proj.output_scale", "v_proj.output_scale", "q_proj.output_scale", "prob_output_scale"],
            {"k": 1, "v": 2, "q": 3},
        ),
        (["qkv_proj.k_scale", "qkv_proj.v_scale"], {"k": 1, "v": 2}),
        (["attn.k_scale", "attn.v_scale"], {"k": 1, "v": 2}),
    ],
)
def test_attention_scales_by_every_name(names, expected, tmp_path):
    fixture = Fixture.float8(fp8(kv_cache_scheme="static"), TENSOR)
    fixture.in_each_attention(**{name: torch.tensor(float(number)) for number, name in enumerate(names, 1)})
    folder = fixture.write(tmp_path / "theirs")
    save_pretrained(load_pretrained(folder), tmp_path / "ours")
    for each in folder, tmp_path / "ours":
        quantizers = parts.quantizers_of(load_pretrained(each).get_submodule(ATTENTION))
        assert {part: quantizer.scale.item() for part, quantizer in quantizers.items()} == expected
        assert open_checkpoint(each).read(f"{ATTENTION}.v_scale").tolist() == [expected["v"]]


def test_a_cache_scheme_in_some_layers_saves_and_loads(tmp_path):
    fixture = modelopt("FP8", TENSOR, torch.squeeze, {"input_scale": SCALE}, kv_cache_quant_algo="FP8")
    fixture.tensors |= {f"{ATTENTION}.{name}": SCALE.clone() for name in ("k_proj.k_scale", "v_proj.v_scale")}
    save_pretrained(load_pretrained(fixture.write(tmp_path / "theirs")), tmp_path / "ours")
    assert [name for name in open_checkpoint(tmp_path / "ours").schemes if name.endswith("attn")] == [ATTENTION]


def test_zero_points_a_column_order_and_outputs_compute_as_the_format_says(tmp_path):
    uneven_args = args(symmetric=False)
    group = {"targets": [UP], "weights": args(group_size=64, symmetric=False, actorder="group")}
    group |= {"input_activations": uneven_args, "output_activations": args()}
    fixture, g_idx = Fixture.dense(), (torch.randperm(192) // 64).int()
    fixture.config["quantization_config"] = compressed(None, config_groups={"a": group})
    fixture.quantize(UP, (1, 64))
    zero = torch.randn(320, 3).mul(40).to(torch.float8_e4m3fn)
    extras = {"weight_zero_point": zero, "weight_g_idx": g_idx, "input_scale": SCALE, "output_scale": SCALE * 2}
    fixture.tensors |= {
        f"{UP}.{key}": value.clone() for key, value in (extras | {"input_zero_point": torch.tensor([-96.0])}).items()
    }

    def rounded(x, scale, zero):
        return ((x / scale + zero).clamp(-448, 448).to(torch.float8_e4m3fn).float() - zero) * scale

    x, codes, scale = uneven(5, 192), fixture.tensors[f"{UP}.weight"], fixture.tensors[f"{UP}.weight_scale"]
    weight = (codes.float() - zero.float()[:, g_idx]) * scale[:, g_idx]
    expected = rounded(F.linear(rounded(x, SCALE, -96), weight), SCALE * 2, 0)
    model = load_pretrained(fixture.write(tmp_path / "theirs"), dtype=torch.float32)
    with pytest.warns(UserWarning, match="activation ordering"):
        save_pretrained(model, tmp_path / "ours")
    for each in model, load_pretrained(tmp_path / "ours"):
        assert_exact(each.get_submodule(UP)(x), expected)
    with pytest.raises(ValueError, match="only f8sub.load_pretrained"):
        open_checkpoint(tmp_path / "ours").read(f"{UP}.weight")


def test_static_groups_for_inputs(tmp_path):
    fixture, scales = Fixture.dense(), torch.tensor([0.01, 0.02, 0.04])
    group = {"targets": [UP], "weights": args("channel"), "input_activations": args(group_size=64)}
    fixture.config["quantization_config"] = compressed(None, config_groups={"a": group})
    fixture.quantize(UP, CHANNEL)
    fixture.tensors[f"{UP}.input_scale"] = scales
    assert_exact(load_pretrained(fixture.write(tmp_path)).get_submodule(UP).weight.activation_scale, scales)
    assert_exact(
        open_checkpoint(tmp_path).read(f"{UP}.weight", dim=1, rank=1, world_size=2).activation_scale, scales[1:]
    )


@pytest.mark.mostly_slow(quick=3)
@pytest.mark.parametrize("name", ["deepseek", "ct static", "fbgemm", "ct uncompressed"])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_a_ranks_slice_is_the_shard_of_the_whole(name, dim, tmp_path, device):
    checkpoint = open_checkpoint(FORMATS[name][0]().write(tmp_path))
    for key in f"{UP}.weight", "model.embed_tokens.weight":
        whole = checkpoint.read(key)
        for span, rank, world_size in (None, 1, 3), (None, 2, 3), (None, 999, 1000), ((30, 170), 1, 2):
            part = checkpoint.read(key, dim=dim, rank=rank, world_size=world_size, span=span, device=device)
            source = whole if span is None else whole.narrow(dim, span[0], span[1] - span[0])
            expected = parallel.shard(source, dim, rank, world_size)
            assert part.device.type == device.type and part.is_contiguous()
            assert_exact(part.cpu(), expected)
            x = uneven(3, part.shape[1], dtype=torch.bfloat16)
            assert_exact(F.linear(x, part.cpu()), F.linear(x, expected))


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="counts bytes as Linux does")
@pytest.mark.parametrize("dim", [0, 1])
def test_a_slice_reads_only_its_own_codes(dim, tmp_path):
    checkpoint = open_checkpoint(blocks().write(tmp_path))

    def bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    checkpoint.read(f"{UP}.weight", dim=dim, rank=0, world_size=4)
    before = bytes_read()
    checkpoint.read(f"{UP}.weight", dim=dim, rank=1, world_size=4)
    assert 0 <= bytes_read() - before - 320 * 192 // 4 < 1000


def test_the_dense_model_is_never_built(tmp_path, monkeypatch):
    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if type(result) is torch.Tensor and not result.is_meta and result.untyped_storage().nbytes() > 100_000:
                large.append((op, result.shape))
            return result

    folder, large = blocks().write(tmp_path), []  # An MLP weight has 61,440 elements, and the embedding 49,152.
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # A mode sees one thread.
    with Allocations():
        load_pretrained(folder)
    assert large == []


def test_loading_onto_a_device(device, tmp_path):
    folder, ids = FORMATS["ct static"][0]().write(tmp_path / "theirs"), token_ids(6)
    model = load_pretrained(folder, device=device)
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device.type}
    assert relative_error(model(ids.to(device)).logits, load_pretrained(folder)(ids).logits) < 0.05
    save_pretrained(model, tmp_path / "ours")
    assert_exact(open_checkpoint(tmp_path / "ours").read(f"{UP}.weight"), model.get_submodule(UP).weight.cpu())


def test_infinity_in_a_config(tmp_path):
    decoder("mamba2", num_hidden_layers=1, num_heads=6, n_groups=1, state_size=8).save_pretrained(tmp_path)
    assert "__float__" in (tmp_path / "config.json").read_text()
    assert load_pretrained(tmp_path).config.time_step_limit[1] == float("inf")


def test_a_layer_that_the_model_lacks_is_left(tmp_path):
    fixture = blocks()
    fixture.tensors |= {k.replace(".1.", ".2."): v.clone() for k, v in fixture.tensors.items() if "layers.1." in k}
    with pytest.warns(UserWarning, match="no place for model.layers.2.mlp.down_proj"):
        assert float8_names(load_pretrained(fixture.write(tmp_path))) == fixture.weights.keys()


OTHERS = Path(os.environ.get("F8SUB_TEST_CHECKPOINTS", "absent"))
REAL = [pytest.param(path.parent, id=path.parent.name) for path in sorted(OTHERS.glob("*/expected.safetensors"))]


@pytest.mark.parametrize(
    "folder", REAL or [pytest.param(None, marks=pytest.mark.skip("F8SUB_TEST_CHECKPOINTS is not set"))]
)
def test_what_the_real_tools_wrote(folder):
    settings, stored = json.loads((folder / "config.json").read_text())["quantization_config"], tensors_in(folder)
    mx_rule = "ceil" if "mxfp8" in settings.get("format", "") else None
    model, ids, logits = load_pretrained(folder), stored.pop("input_ids"), stored.pop("logits")
    loaded = {}
    for name, module in model.named_modules():
        found = parts.parts_of(module)
        loaded |= {f"{name}.{key}_scale": part.scale for key, part in found.items() if part.scale is not None}
        if "weight" in found:
            loaded[f"{name}.weight"] = module.weight.qdata
            groups = [g["input_activations"] for g in settings.get("config_groups", {}).values() if g["weights"]]
            cast = groups[0] if groups else PER_GROUP if "weight_block_size" in settings else None
            expected = cast and Float8Spec(
                cast.get("strategy", "tensor"),
                dynamic=cast["dynamic"],
                group_size=cast.get("group_size"),
                mx_rule=mx_rule,
            )
            assert (found.get("input") and found["input"].spec) == expected
    loaded = dict(model.named_parameters()) | loaded
    for name, tensor in stored.items():
        for old, new in (
            ("_weight_qdata", "weight"),
            ("._weight", ".weight"),
            ("_inv", ""),
            ("k_proj.k_", "k_"),
            ("v_proj.v_", "v_"),
        ):
            name = name.replace(old, new)
        if not name.endswith("zero_point"):
            tensor = tensor.view(E8M0) if tensor.dtype == torch.uint8 else tensor
            assert_exact(loaded.pop(name).data.float().flatten(), tensor.float().flatten())
    assert not loaded
    assert (
        relative_error(model(ids).logits, logits) < 0.12
    )  # The writers round scales to bf16, and q, k and v to float8.
