"""Compiling a model's kernels side by side as it loads. vLLM would meet them one by one, for a second or two each."""

from collections.abc import Callable

import torch
from vllm.config import get_current_vllm_config

from ... import kernels
from ...core import hardware
from ...ops.gemm.description import recipe_from_text

_PROMPTS = 512, 1024, 2048, 4096

Run = Callable[[int], object]  # It runs a layer on this many tokens.


class WarmUp:
    """It waits for the last of the layers that it expects, and then compiles once for each kind of layer."""

    def __init__(self) -> None:
        self._expected = 0
        self._runs: dict[tuple[str, torch.Size], tuple[Run, torch.Tensor]] = {}

    def expect(self) -> None:
        self._expected += 1

    def add(self, recipe: str, codes: torch.Tensor, run: Run | None) -> None:
        gpu, settings = hardware.describe(codes.device), recipe_from_text(recipe).mm_config
        # The reference would read what no kernel has written.
        has_kernels = gpu and not (kernels.refusal(gpu, codes.dtype) or settings.emulate or settings.backend)
        if run and has_kernels:
            self._runs.setdefault((recipe, codes.shape), (run, codes))
        self._expected -= 1
        if not self._expected and self._runs:
            self._compile()

    def _compile(self) -> None:
        config, waiting, self._runs = get_current_vllm_config(), self._runs, {}
        most = config.scheduler_config.max_num_batched_tokens
        # An offloaded layer was on the GPU only while it was loaded.
        runs = [run for run, codes in waiting.values() if codes.is_cuda and not kernels.FAILURES]
        with kernels.compiling_ahead():
            for tokens in {1, *(config.compilation_config.cudagraph_capture_sizes or ()), *_PROMPTS, most}:
                for run in runs:
                    run(min(tokens, most))
