"""A real vLLM, under each Python that F8SUB_TEST_VLLM lists. Without that, it is the installed one."""

import os
import pickle
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from fresh_python import ROOT, python_path

ENGINE = Path(__file__).with_name("engine")
PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
ON_A_GPU = {"NCCL_SOCKET_IFNAME": "lo", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
ON_A_CPU = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TRITON_INTERPRET": "1",
}


class Vllm:
    def __init__(self, python, home):
        self.python, self.home, self.process, self.jobs = python, home, None, 0
        self.environment = os.environ | PRIVATE | {"PYTHONPATH": python_path(ENGINE, home, ROOT)}
        self.environment |= {"VLLM_CACHE_ROOT": str(home / "cache"), "VLLM_CONFIG_ROOT": str(home / "config")}
        self.environment |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
        if torch.cuda.is_available():
            self.environment |= ON_A_GPU
        else:
            self._use_our_platform()

    def _use_our_platform(self):
        (package := self.home / "cpu_platform-0.dist-info").mkdir()
        (package / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu-platform\nVersion: 0\n")
        (package / "entry_points.txt").write_text("[vllm.platform_plugins]\ncpu_platform = cpu_platform:activate\n")
        version = self.run_script("from importlib.metadata import version; print(version('vllm'))")
        # Later releases have only the runner that needs Triton. With no visible device, they keep Triton switched on.
        has_plain_runner = tuple(map(int, version.split(".")[:2])) <= (0, 30)
        runner = {"VLLM_USE_V2_MODEL_RUNNER": "0"} if has_plain_runner else {"CUDA_VISIBLE_DEVICES": ""}
        self.environment |= ON_A_CPU | runner

    def run_script(self, script):
        result = subprocess.run([self.python, "-c", script], env=self.environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-3000:]
        return result.stdout

    def _run_in_fork(self, place):
        if self.process is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self.process = subprocess.Popen([self.python, ENGINE / "jobs.py"], env=self.environment, **pipes)
        print(place, file=self.process.stdin, flush=True)
        assert any(line.startswith("done ") for line in self.process.stdout), "vLLM could not be imported"

    def _attempt(self, folder, prompts, adapter, reloads, options):
        self.jobs += 1
        (place := self.home / f"job{self.jobs}").mkdir()
        job = {"folder": str(folder), "prompts": prompts, "adapter": adapter and str(adapter), "options": options}
        (place / "job").write_bytes(pickle.dumps(job | {"reloads": list(map(str, reloads))}))
        if torch.cuda.is_available():  # CUDA does not survive a fork.
            subprocess.run([self.python, ENGINE / "jobs.py", place], env=self.environment)
        else:
            self._run_in_fork(place)
        self.log = (place / "log").read_text(errors="replace")
        return pickle.loads((place / "answers").read_bytes()) if (place / "answers").exists() else None

    def __call__(self, folder, prompts=(), *, adapter=None, reloads=(), **options):
        """Start an engine. It gives one answer, and one more after each reload: see engine/jobs.py."""
        answers = self._attempt(folder, prompts, adapter, reloads, options)
        assert answers is not None, self.log[-6000:]
        return answers if reloads else answers[0]

    def refusal(self, folder, *, reloads=(), **options):
        """The error with which an engine fails."""
        assert self._attempt(folder, (), None, reloads, options) is None
        return self.log.rpartition("\n    ")[2]

    def close(self):
        if self.process is not None:
            self.process.communicate()


def _pythons():
    listed = [Path(name).absolute() for name in os.environ.get("F8SUB_TEST_VLLM", "").split(os.pathsep) if name]
    if listed or find_spec("vllm"):
        return [pytest.param(python, id=python.parents[1].name) for python in listed or [Path(sys.executable)]]
    return [pytest.param(None, marks=pytest.mark.skip("vLLM is not installed, and F8SUB_TEST_VLLM is not set"))]


@pytest.fixture(scope="session")
def engines(tmp_path_factory):
    started = {}
    yield (
        lambda python: started.get(python) or started.setdefault(python, Vllm(python, tmp_path_factory.mktemp("vllm")))
    )
    for engine in started.values():
        engine.close()


@pytest.fixture(params=_pythons())
def vllm(request, engines):
    return engines(request.param)


@pytest.fixture(params=_pythons()[:1])
def first_vllm(request, engines):
    """For large grids, and for what does not depend on vLLM's release."""
    return engines(request.param)
