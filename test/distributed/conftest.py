"""Runs the body of each test that takes `mesh` on every rank of a pool of real processes."""

import contextlib
import datetime
import faulthandler
import functools
import inspect
import multiprocessing
import os
import runpy
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import pytest
import torch
from parallel_cases import loopback_only

SECONDS_PER_TEST = 240
SECONDS_PER_COLLECTIVE = 120
SECONDS_AFTER_A_FAILURE = 3  # The other ranks may be waiting for the one that failed.

WORLDS = [
    pytest.param(("gloo", "cpu", 2), id="gloo-2"),
    pytest.param(("gloo", "cpu", 3), id="gloo-3"),
    pytest.param(("nccl", "cuda", 1), id="nccl-1", marks=pytest.mark.gpu),
    pytest.param(("gloo", "cuda", 2), id="gloo-2-on-one-gpu", marks=pytest.mark.gpu),
]
SQUARE = [pytest.param(("gloo", "cpu", 4), id="gloo-2x2")]


class Pool:
    """Ranks that outlive a test. After a failure they may be out of step, so the next test gets new ones."""

    def __init__(self, backend, device_type, size):
        self.world, self.processes, self.pipes = (backend, device_type, size), [], []

    def start(self):
        # A fork saves each rank its imports, but cannot use CUDA.
        can_fork = sys.platform == "linux" and not torch.cuda.is_available()
        context = multiprocessing.get_context("forkserver" if can_fork else "spawn")
        if can_fork:
            context.set_forkserver_preload(["f8sub", "pytest", "transformers.models.llama.modeling_llama"])
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.world[2]):
            ours, theirs = context.Pipe()
            arguments = {"world": self.world, "rank": rank, "folder": self.folder.name, "pipe": theirs}
            # By path, because pytest gives this file no name that a new process could import.
            process = context.Process(target=runpy.run_path, args=(__file__, {"ARGUMENTS": arguments}, "__rank__"))
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes, self.pipes = [], []

    def run(self, path, name, arguments):
        if not self.processes:
            self.start()
        for pipe in self.pipes:
            pipe.send((path, name, arguments))
        failures, silent, deadline = {}, list(self.pipes), time.monotonic() + SECONDS_PER_TEST
        while silent and (ready := wait(silent, max(0, deadline - time.monotonic()))):
            for pipe in ready:
                silent.remove(pipe)
                try:
                    failure = pipe.recv()
                except (EOFError, OSError):
                    failure = "The process died."
                if failure:
                    failures[self.pipes.index(pipe)] = failure
                    deadline = min(deadline, time.monotonic() + SECONDS_AFTER_A_FAILURE)
        failures |= {self.pipes.index(pipe): "No answer." for pipe in silent}
        if failures:
            self.stop()
            pytest.fail("\n".join(f"Rank {rank}: {failure}" for rank, failure in failures.items()), pytrace=False)


def serve(world, rank, folder, pipe):
    import torch._inductor.config
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

    backend, device_type, size = world
    faulthandler.enable()
    os.environ.update(loopback_only())
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    torch.compiler.config.cache_key_tag = folder  # The ranks share a cache of graphs, as in a real job, but a new one.
    if device_type == "cuda":
        torch.cuda.set_device(0)
    timeout = datetime.timedelta(seconds=SECONDS_PER_COLLECTIVE)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, world_size=size, rank=rank)
    # Where there is a GPU, init_device_mesh would put NCCL under a 1-D gloo mesh, and it refuses to share a card.
    mesh = DeviceMesh.from_group(dist.group.WORLD, device_type)
    if size == 4:
        mesh = init_device_mesh(device_type, (2, 2), mesh_dim_names=("first", "second"))
    load = functools.cache(runpy.run_path)
    with contextlib.suppress(EOFError):
        while True:
            path, name, arguments = pipe.recv()
            try:
                torch.manual_seed(0)
                load(path)[name](**arguments, **{"square_mesh" if size == 4 else "mesh": mesh})
                pipe.send(None)
            except BaseException:  # pytest.raises fails with one that is no Exception.
                pipe.send(traceback.format_exc())


@pytest.fixture(scope="session")
def pools():
    """Started on first use, and kept."""
    by_world = {}
    yield lambda world: by_world.setdefault(world, Pool(*world))
    for pool in by_world.values():
        pool.stop()


@pytest.fixture(params=WORLDS)
def mesh(request, pools):
    """In the test's body, a 1-D DeviceMesh of all ranks."""
    return pools(request.param)


@pytest.fixture(params=SQUARE)
def square_mesh(request, pools):
    """In the test's body, a 2×2 DeviceMesh."""
    return pools(request.param)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    pool = arguments.pop("mesh", None) or arguments.pop("square_mesh", None)
    if not isinstance(pool, Pool):
        return None
    pool.run(str(pyfuncitem.path), pyfuncitem.originalname, arguments)
    return True


if __name__ == "__rank__":
    serve(**globals()["ARGUMENTS"])
