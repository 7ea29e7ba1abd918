"""Changing a model that accelerate has spread over several devices."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers import PreTrainedModel
from transformers.integrations.accelerate import accelerate_dispatch


@contextmanager
def without_dispatch(model: PreTrainedModel) -> Iterator[None]:
    """accelerate's hooks hold each module's `forward` and offloaded weights, and would not notice new ones."""
    hooks = [module._hf_hook for module in model.modules() if hasattr(module, "_hf_hook")]
    if not hooks:
        yield
        return
    from accelerate.hooks import remove_hook_from_module
    from accelerate.utils import find_tied_parameters, retie_parameters

    ties = find_tied_parameters(model)
    remove_hook_from_module(model, recurse=True)
    retie_parameters(model, ties)
    yield
    offloads_buffers = any(getattr(hook, "offload_buffers", False) for hook in hooks)
    accelerate_dispatch(model, None, model.hf_device_map, None, None, offloads_buffers)
