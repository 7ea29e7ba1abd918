import gc
import os
import re
import zlib
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import interpreter
import pytest
import torch
from fresh_python import ROOT, python_path
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Read when a kernel is defined, so set before importing f8sub.

from f8sub import cli
from f8sub.core import hardware
from f8sub.ops import plans

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_configure(config):
    # Threads that wait for each other are very slow where tests already fill the cores.
    torch.set_num_threads(1)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # For the Pythons that tests start.
    # Inductor's keys omit the width of vectors. A graph cached under AVX2 writes past its buffers under AVX-512.
    cache = config.cache.mkdir(f"inductor-{torch.backends.cpu.get_cpu_capability()}")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # Else each process spends seconds on probing the compiler.
    if not torch.cuda.is_available():  # A GPU's memory is too scarce for garbage to wait.
        os.environ["PYTHONPATH"] = python_path(ROOT / "test/helpers/startup")


def pytest_collection_finish():
    gc.freeze()  # Else every full collection scans all of torch and transformers.


@pytest.fixture(scope="session", autouse=True)
def no_graphs_from_other_versions():
    """torch 2.11 keys its cache of traced graphs without f8sub's source, and would replay what older code did."""
    with torch._functorch.config.patch(enable_autograd_cache=torch.__version__ >= "2.13"):
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A hash of their names picks a grid's quick cases, since a stride could meet only one value of a parameter."""
    grids = defaultdict(list)
    for item in items:
        if item.get_closest_marker("mostly_slow") and not item.get_closest_marker("slow"):
            grids[item.path, item.originalname, item.get_closest_marker("gpu") is None].append(item)
    for cases in grids.values():
        cases.sort(key=lambda item: zlib.crc32(item.name.encode()))
        for item in cases[cases[0].get_closest_marker("mostly_slow").kwargs["quick"] :]:
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    needs_gpu = item.get_closest_marker("gpu")
    if needs_gpu and not (torch.cuda.is_available() and hardware.describe(torch.device("cuda")).has_float8):
        pytest.skip("needs a GPU with float8 arithmetic")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def without_plans():
    """For tests that change what a plan would be."""
    plans.forget()
    yield
    plans.forget()


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def hopper():
    if hardware.describe(torch.device("cuda")).capability != 90:
        pytest.skip("needs compute capability 9.0")


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request, monkeypatch):
    """A device on which Triton kernels run."""
    if request.param == "cuda":
        return torch.device("cuda")
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("Triton's interpreter is used only without a GPU")
    interpreter.mend(monkeypatch)
    return torch.device("cpu")


def _triton_releases():
    yield pytest.param(None, id="installed")
    folders = [Path(name).absolute() for name in os.environ.get("F8SUB_NEWEST_TRITON", "").split(os.pathsep) if name]
    for folder in folders:
        yield pytest.param(folder, id=folder.name, marks=pytest.mark.slow)
    if not folders:
        yield pytest.param(
            None, id="newer", marks=[pytest.mark.slow, pytest.mark.skip("F8SUB_NEWEST_TRITON is not set")]
        )


@pytest.fixture(params=list(_triton_releases()))
def each_triton(request, monkeypatch):
    """The Pythons that a test starts import the installed Triton, and then each one in F8SUB_NEWEST_TRITON."""
    if not find_spec("triton"):
        pytest.skip("Triton is not installed")
    if folder := request.param:
        assert (folder / "triton").is_dir(), f"F8SUB_NEWEST_TRITON names {folder}, which holds no Triton"
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return folder


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    pytest.importorskip(
        "transformers"
    ).logging.disable_progress_bar()  # It was imported before the command could set that.

    def run(*arguments):
        capsys.readouterr()
        status = cli.main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def refusal(run):
    """The one line with which a command fails, after any lines of progress."""

    def refusal(*arguments, status=2):
        actual_status, out, err = run(*arguments)
        (line,) = [line for line in err.splitlines() if not re.match(r"(bf16|row): |converting |reading ", line)]
        assert (actual_status, out) == (status, "") and line.startswith("f8sub: ")
        return line

    return refusal
