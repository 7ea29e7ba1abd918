"""Files that commit 881695d wrote still open, and give what they gave then. If one fails, mend the code."""

import dataclasses

import pytest
import torch
from fresh_python import run_python
from released import uses
from released.uses import GOLDEN, unpickled

import f8sub
from f8sub.ops import plans
from f8sub.ops.gemm.choose import GEMM

STORED = torch.load(GOLDEN / "expected.pt", weights_only=True)
IDS, X = STORED["ids"], STORED["x"]
SCHEMAS = [torch._C.parse_schema(line) for line in (GOLDEN / "schemas.txt").read_text(encoding="utf-8").splitlines()]

pytestmark = pytest.mark.filterwarnings("ignore:The given buffer")  # It is torch.export.load's own.


def agrees(actual, expected):
    """Whether three quarters of the rows match to float32's precision, and the rest roughly.

    Another CPU sums in another order. That can tip a value over to the next code, which moves one sequence by percents.
    """
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = (torch.atleast_2d(tensor).flatten(1) for tensor in (actual, expected))
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    return bool(errors.quantile(0.75, interpolation="lower") < 1e-4 and errors.max() < 0.25)


def assert_all_agree(actual, expected):
    assert [agrees(*pair) for pair in zip(actual, expected, strict=True)] == [True] * len(expected)


def assert_model_agrees(model, name):
    expected = STORED["models"][name]
    assert agrees(uses.logits(model, IDS), expected["logits"])
    assert agrees(uses.cached(model, IDS), expected["cached"])


@pytest.mark.parametrize("name", STORED["models"])
def test_a_pickled_model_gives_its_logits(name):
    assert_model_agrees(unpickled(name), name)


@pytest.mark.parametrize("name", STORED["models"])
def test_a_pickled_model_can_be_saved_again(name, tmp_path):
    torch.save(unpickled(name), tmp_path / "model.pt")
    assert_model_agrees(torch.load(tmp_path / "model.pt", weights_only=False), name)


@pytest.mark.parametrize("name", ["fused", "fused_static"])
def test_a_fused_model_can_be_fused_again(name):
    report = f8sub.fuse_(model := unpickled(name))
    assert (report.skipped, report.generate) == ({}, "f8sub's loop")
    calls = []
    with plans.watching(lambda *call: calls.append(call[:2])):
        uses.logits(model, IDS)
    prologues = [recipe.prologue and recipe.prologue.kind for operation, recipe in calls if operation is GEMM]
    assert prologues == ["rms_norm", None, "rms_norm", "silu_mul"] * len(model.model.layers)
    assert_model_agrees(model, name)


@pytest.mark.parametrize("name", ["attention_scales", "attention_scales_without_hooks"])
def test_a_cache_gets_the_stored_scales(name):
    model = unpickled(name)
    uses.continued(model, IDS, cache := f8sub.Float8KVCache(model.config))
    assert torch.equal(cache.layers[0].keys.scale[0, :, :1], model.model.layers[0].self_attn.k_quantizer.scale)


@pytest.mark.parametrize("name", ["attention_scales", "simulated", "coded"])
def test_the_bound_notices_any_lost_activation_quantizer(name):
    paths = [path for path, _ in unpickled(name).named_modules() if path.endswith("_quantizer")]
    assert paths
    for path in (path for path in paths if not path.endswith("weight_quantizer")):
        model, (owner, _, child) = unpickled(name), path.rpartition(".")
        delattr(model.get_submodule(owner), child)
        assert not agrees(uses.cached(model, IDS), STORED["models"][name]["cached"]), path


@pytest.mark.parametrize("name", ["fused", "fused_static", "experts_static"])
@pytest.mark.parametrize("kind", ["scale", "activation_scale"])
def test_the_bound_notices_any_scale_that_is_a_percent_off(name, kind):
    paths = [path for path, weight in unpickled(name).named_parameters() if getattr(weight, kind, None) is not None]
    if name == "experts_static":  # Qwen3 normalizes q and k, which cancels their scales.
        paths = [path for path in paths if ".experts." in path]
    assert paths or (name, kind) == ("fused", "activation_scale")
    for path in paths:
        model = unpickled(name)
        getattr(model.get_parameter(path), kind).mul_(1.01)
        assert not agrees(uses.logits(model, IDS), STORED["models"][name]["logits"]), path


@pytest.mark.parametrize("name", STORED["caches"])
def test_a_pickled_cache_is_continued(name):
    model, cache = unpickled(name.rpartition("_")[0]), unpickled(f"{name}_cache")
    assert isinstance(cache, f8sub.Float8KVCache) and cache.get_seq_length() == uses.PREFILLED
    assert agrees(uses.continued(model, IDS, cache), STORED["caches"][name])


@pytest.mark.parametrize("name", STORED["training"])
def test_a_pickled_training_layer_gives_its_output_and_gradients(name):
    layer = unpickled("training")[name]
    with uses.one_rank():
        assert_all_agree(uses.step(layer, X), STORED["training"][name])


def test_a_saved_folder_loads():
    assert_model_agrees(f8sub.load_pretrained(GOLDEN / "pretrained"), "attention_scales")


@pytest.mark.parametrize("name", uses.settings())
def test_pickled_settings_equal_new_ones(name):
    loaded, new = unpickled("settings")[name], uses.settings()[name]
    assert type(loaded) is type(new) and loaded == new and hash(loaded) == hash(new)


def assert_holds(value, members):
    """A class may have gained members since."""
    if dataclasses.is_dataclass(value):
        for name, member in members.items():
            assert_holds(getattr(value, name), member)
    elif isinstance(value, list):
        for pair in zip(value, members, strict=True):
            assert_holds(*pair)
    else:
        assert uses.members(value) == members


@pytest.mark.parametrize("name", STORED["reports"])
def test_a_pickled_report_keeps_its_members_and_prints(name):
    report = unpickled("reports")[name]
    assert_holds(report, STORED["reports"][name])
    assert str(report)


@pytest.mark.parametrize("name", STORED["programs"])
def test_an_exported_program_gives_its_outputs(name):
    program, stored = torch.export.load(GOLDEN / f"programs/{name}.pt2"), STORED["programs"][name]
    assert sorted(uses.ops_of(program)) == stored["ops"]
    assert_all_agree(uses.run(program, stored["inputs"]), stored["outputs"])


def test_the_programs_name_every_op():
    named = {f"f8sub::{op}" for stored in STORED["programs"].values() for op in stored["ops"]}
    assert named == {schema.name for schema in SCHEMAS}


def described(arguments):
    def written(argument):
        return argument.alias_info and (argument.alias_info.is_write, argument.alias_info.before_set)

    return [(a.name, str(a.real_type), a.kwarg_only, written(a)) for a in arguments]


@pytest.mark.parametrize("old", SCHEMAS, ids=lambda schema: schema.name.removeprefix("f8sub::"))
def test_an_op_has_only_gained_trailing_optional_arguments(old):
    new = getattr(torch.ops.f8sub, old.name.removeprefix("f8sub::")).default._schema
    kept, gained = new.arguments[: len(old.arguments)], new.arguments[len(old.arguments) :]
    assert described(kept) == described(old.arguments) and described(new.returns) == described(old.returns)
    for before, now in zip(old.arguments, kept, strict=True):
        assert not before.has_default_value() or (now.has_default_value() and now.default_value == before.default_value)
    assert all(argument.has_default_value() for argument in gained)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fused_static", "coded"])
def test_a_pickled_model_opens_in_a_process_that_has_not_imported_f8sub(name, tmp_path):
    script = f"""
        import runpy, torch

        model = torch.load({str(GOLDEN / f"{name}.pt")!r}, weights_only=False)
        runpy.run_path({uses.__file__!r})["completed"](model)
        with torch.no_grad():
            torch.save(model(torch.tensor({IDS.tolist()})).logits, "logits.pt")
    """
    run_python(script, cwd=tmp_path)
    assert agrees(torch.load(tmp_path / "logits.pt"), STORED["models"][name]["logits"])


@pytest.mark.slow
def test_importing_f8sub_is_enough_to_load_a_program(tmp_path):
    """Only the two programs that train also need f8sub.training."""
    script = f"""
        import torch

        import f8sub

        outputs = {{}}
        stored = torch.load({str(GOLDEN / "expected.pt")!r})["programs"]
        training = ["training_step", "main_grad"]
        for name in [name for name in stored if name not in training] + training:
            if name in training:
                import f8sub.training
            program = torch.export.load({str(GOLDEN / "programs")!r} + f"/{{name}}.pt2")
            with torch.no_grad():
                outputs[name] = program.module()(*stored[name]["inputs"])
        torch.save(outputs, "outputs.pt")
    """
    run_python(script, cwd=tmp_path)
    outputs = torch.load(tmp_path / "outputs.pt")
    for name, stored in STORED["programs"].items():
        assert_all_agree(outputs[name], stored["outputs"])
