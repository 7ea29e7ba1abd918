"""The package as a user gets it: each test starts a fresh Python."""

import shutil
import zipfile
from importlib import metadata

import pytest
from fresh_python import ROOT, run_python
from packaging.version import Version

MAIN_JOB = """
import torch
import f8sub

model = torch.nn.Sequential(torch.nn.Linear(200, 320), torch.nn.Linear(320, 64))
x = torch.randn(4, 200)
expected = model(x)
f8sub.quantize_(model, f8sub.Float8DynamicConfig(granularity=f8sub.PerRow()))
assert 0.01 < (model(x) - expected).norm() / expected.norm() < 0.1
"""


def test_importing_has_no_side_effects(tmp_path):
    script = """
        import logging, os, sys, warnings
        import torch

        def settings():
            return {
                "dtype": torch.get_default_dtype(),
                "device": torch.get_default_device(),
                "threads": torch.get_num_threads(),
                "gradients": torch.is_grad_enabled(),
                "random state": torch.get_rng_state().tolist(),
                "precision": (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32),
                "determinism": torch.are_deterministic_algorithms_enabled(),
                "swapping": torch.__future__.get_swap_module_params_on_conversion(),
                "modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
                "dynamo": torch._dynamo.config.get_config_copy(),
                "inductor": torch._inductor.config.get_config_copy(),
                "logging": (logging.root.level, list(logging.root.handlers), logging.root.manager.disable),
                "torch's logging": logging.getLogger("torch").level,
                "warnings": list(warnings.filters),
                "environment": dict(os.environ),
            }

        import torch._dynamo, torch._inductor.config
        before = settings()
        import f8sub, f8sub.cli
        assert not (changed := [name for name, value in settings().items() if value != before[name]]), changed
        assert not torch.cuda.is_initialized()
        assert "transformers" not in sys.modules
    """
    result = run_python(script, cwd=tmp_path)
    assert (result.stdout, result.stderr) == ("", "")


@pytest.mark.slow
def test_it_runs_on_a_cpu_without_triton_or_transformers(tmp_path):
    block = "import sys; sys.modules.update(triton=None, transformers=None)"
    command_line = """
        from f8sub.cli import main
        assert main(["info"]) == 0
        assert main(["compare", "some/model"]) == 2
    """
    result = run_python(block, MAIN_JOB, command_line, cwd=tmp_path)
    assert "reference runs every product" in result.stdout
    assert result.stderr.startswith("f8sub: compare needs transformers") and result.stderr.count("\n") == 1


@pytest.mark.slow
def test_it_runs_on_a_torch_without_the_private_names_that_only_save_time(tmp_path):
    remove = """
        import torch, torch._dynamo
        guards = torch._C._dynamo.guards
        del guards.TensorGuards, guards._empty_strided_cuda, torch._dynamo.mark_static_address
        del torch._C._is_any_autocast_enabled, torch.autograd._profiler_enabled
    """
    run_python(remove, MAIN_JOB, "assert torch.equal(model(x), model(x))", cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(Version(metadata.version("setuptools")) < Version("70.1"), reason="needs setuptools 70.1")
def test_the_wheel_holds_every_file_and_runs(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "f8sub", source / "f8sub", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    shutil.copy(ROOT / "_f8sub_vllm.py", source)
    expected = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for name in "setup.cfg", "setup.py", "README.md":
        shutil.copy(ROOT / name, source)
    run_python("from setuptools import build_meta; build_meta.build_wheel('dist')", cwd=source, path=source)

    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(site)
    command_line = f"""
        from importlib import metadata
        assert f8sub.__file__.startswith({str(site)!r})
        (script,) = metadata.distribution("f8sub").entry_points.select(group="console_scripts")
        assert script.name == "f8sub" and script.load()(["info"]) == 0
    """
    run_python(MAIN_JOB, command_line, cwd=tmp_path, path=site)
