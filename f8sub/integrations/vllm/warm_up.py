"""Compiling a layer's kernels side by side as it loads. vLLM would meet them one by one, for a second or two each."""

from collections.abc import Callable

import torch
from vllm.config import get_current_vllm_config

from ... import kernels
from ...core import hardware
from ...ops.gemm.description import recipe_from_text

_PROMPTS = 512, 1024, 2048, 4096
_compiled: set[tuple[str, torch.Size]] = set()


def warm_up(recipe: str, codes: torch.Tensor, run: Callable[[int], object]) -> None:
    """Compile what `run` would launch for each number of tokens, once for each kind of layer. Nothing is launched."""
    gpu, kind, settings = hardware.describe(codes.device), (recipe, codes.shape), recipe_from_text(recipe).mm_config
    if gpu is None or kind in _compiled or kernels.FAILURES or kernels.refusal(gpu, codes.dtype):
        return
    if settings.emulate or settings.backend == "reference":  # It would read what no kernel has written.
        return
    _compiled.add(kind)
    config = get_current_vllm_config()
    most = config.scheduler_config.max_num_batched_tokens
    with kernels.compiling_ahead():
        for tokens in {1, *(config.compilation_config.cudagraph_capture_sizes or ()), *_PROMPTS, most}:
            run(min(tokens, most))
