"""Which loop a call of `generate` takes, and why."""

import copy
import inspect
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from ..models import families, reading
from ..models.reading import Unfusable
from ..models.slots import check_model
from ..models.subclasses import Mixin, mix_in_
from ..nn.quantizer import fits_cache
from .loop import Loop
from .model import Model, is_from_transformers, read_model
from .steps import stored_dtype, why_no_graphs

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# With any of these set, a call needs transformers' own loop.
_LEFT_TO_TRANSFORMERS = (
    "custom_generate",
    "assistant_model",
    "synced_gpus",
    "penalty_alpha",
    "token_healing",
    "prefill_chunk_size",
    "is_assistant",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
)
# transformers' loop calls these for each step, and ours does not.
_SKIPPED_METHODS = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill", "_sample"


@dataclass(frozen=True)
class GeneratePath:
    """The loop that a call of `generate` takes. Print it.

    Attributes:
        loop: "f8sub" or "transformers".
        uses_graphs: Whether f8sub replays each step from a CUDA graph.
        reason: Why the call takes transformers' loop, or uses no graphs.
    """

    loop: Literal["f8sub", "transformers"]
    uses_graphs: bool = False
    reason: str | None = None

    def __str__(self) -> str:
        if self.loop == "transformers":
            return f"transformers' loop, because {self.reason}"
        return "f8sub's loop, " + (
            "with CUDA graphs" if self.uses_graphs else f"without CUDA graphs, because {self.reason}"
        )


class FastGenerate(Mixin):
    """Saved models name this class."""

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        generate = super().generate  # type: ignore[misc]
        call, model = _Call(self, args, kwargs), None
        with suppress(Unfusable):
            model = call.read()
        if model is None:
            return generate(*args, **kwargs)
        loop = Loop(model, call.arguments.get("streamer"), call.cache is not None)
        return generate(**call.with_stop_strings() | {"custom_generate": loop})


def add_fast_loop_(model: nn.Module) -> str | None:
    """Serve each known language model inside `model`, and say which loop its `generate` takes."""
    for module in model.modules():
        if reading.row_of(families.HEADS, module) is not None:
            mix_in_(module, FastGenerate)
    if not callable(getattr(model, "generate", None)):
        return None
    try:
        read_model(_served(model))
    except Unfusable as reason:
        return str(GeneratePath("transformers", reason=str(reason)))
    return "f8sub's loop"


def explain_generate(model: nn.Module, *args: Any, **kwargs: Any) -> GeneratePath:
    """Which loop `model.generate(*args, **kwargs)` would take, and why. It runs nothing."""
    check_model(model)
    try:
        call = _Call(_served(model), args, kwargs)
        read = call.read()
    except Unfusable as reason:
        return GeneratePath("transformers", reason=str(reason))
    batch = (1 if call.prompt is None else len(call.prompt)) * (call.setting("num_return_sequences") or 1)
    why = why_no_graphs(read, batch, stored_dtype(read, call.cache))
    return GeneratePath("f8sub", why is None, why)


def _served(model: nn.Module) -> nn.Module:
    """A wrapper, such as PEFT's or torch.compile's, passes `generate` on to the model inside."""
    inner = next((module for module in model.modules() if isinstance(module, FastGenerate)), None)
    if inner is None or (inner is not model and is_from_transformers(getattr(type(model), "generate", None))):
        reading.known(families.HEADS, model, "the model")
        raise Unfusable("the model is not fused; call fuse_(model)")
    if "generate" in vars(inner):
        raise Unfusable("its generate was replaced")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise Unfusable("PEFT adds a learned prompt")
    return inner


class _Call:
    def __init__(self, model: "PreTrainedModel", args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._model = model
        names = list(inspect.signature(model.own_class.generate).parameters)[1:] if args[1:] else ["inputs"]
        self.arguments = dict(zip(names, args, strict=False)) | kwargs
        self._is_well_formed = len(self.arguments) == len(args) + len(kwargs)
        self.prompt, self.cache = (
            self._first("inputs_embeds", "inputs", "input_ids"),
            self._first("cache", "past_key_values"),
        )

    def _first(self, *names: str) -> Any:
        return next((self.arguments[name] for name in names if self.arguments.get(name) is not None), None)

    def setting(self, name: str) -> Any:
        if name in self.arguments:
            return self.arguments[name]
        configs = self.arguments.get("generation_config"), self._model.generation_config
        return next((value for config in configs if (value := getattr(config, name, None)) is not None), None)

    def read(self) -> Model:
        """Raise `Unfusable` if the call needs transformers' loop, and `ValueError` if its cache would spoil either."""
        if torch.compiler.is_compiling():
            raise Unfusable("torch.compile is tracing the call")
        if not self._is_well_formed or not (
            self.prompt is None or (torch.is_tensor(self.prompt) and self.prompt.ndim >= 2)
        ):
            raise Unfusable("its arguments are not those of an ordinary call")
        self._check_settings()
        model = read_model(self._model)
        for name in _SKIPPED_METHODS:
            if hasattr(self._model, name) and not is_from_transformers(getattr(self._model, name)):
                raise Unfusable(f"{name} was replaced")
        self._check_forward_options()
        self._check_cache(model)
        length, cached = 1 if self.prompt is None else self.prompt.shape[1], self._cached_tokens(model)
        self._check_widths(length, cached)
        self._check_restart(length, cached)
        return model

    def _check_settings(self) -> None:
        config = copy.copy(self._model.generation_config)
        vars(config).update({name: self.setting(name) for name in families.GENERATION_MODE_SETTINGS})
        if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
            raise Unfusable(f"it is {mode.replace('_', ' ')}")
        text_config = self._model.get_decoder().config
        for name in _LEFT_TO_TRANSFORMERS:
            if (value := self.setting(name) or vars(text_config).get(name)) is not None and value is not False:
                raise Unfusable(f"{name} is set")
        if self.setting("use_cache") is False or not self.arguments.get("use_cache", True):
            raise Unfusable("use_cache is off")

    def _check_forward_options(self) -> None:
        """transformers hands these to the layers at each step. It refuses any other that `forward` does not name."""
        from transformers.utils import TransformersKwargs

        for name in sorted(TransformersKwargs.__optional_keys__ - {"position_ids", *_LEFT_TO_TRANSFORMERS}):
            if self.arguments.get(name) is not None:
                raise Unfusable(f"{name} is given")
        if torch.is_tensor(self.arguments.get("logits_to_keep")):
            raise Unfusable("logits_to_keep is a tensor")

    def _check_cache(self, model: Model) -> None:
        if (kind := self.setting("cache_implementation")) not in (None, "dynamic", "static", "hybrid"):
            raise Unfusable(f"cache_implementation is {kind!r}")
        if self.cache is None:
            return
        kinds = reading.cache_layers_of(self.cache)
        if kinds is None or any(type(layer).__name__ not in kinds for layer in self.cache.layers):
            raise Unfusable(f"the cache is a {type(self.cache).__name__}, or has layers, that the loop does not know")
        layers, grows = len(self.cache.layers), self.cache.layer_class_to_replicate is not None
        if self.cache.offloading or layers > len(model.layers) or (layers < len(model.layers) and not grows):
            raise Unfusable("the cache is offloaded, or has another number of layers than the model")
        if any(
            held.is_sliding and not own.settings.window
            for held, own in zip(self.cache.layers, model.layers, strict=False)
        ):
            raise Unfusable("the cache has a sliding layer where the model has no window")
        queries = (layer.quantizers["q"] for layer in model.layers if "q" in layer.quantizers)
        if stored_dtype(model, self.cache).itemsize == 1 and not all(map(fits_cache, queries)):
            raise Unfusable("its stored q scales have a zero point, or e5m2's range")

    def _cached_tokens(self, model: Model) -> int:
        if self.cache is None:
            return 0
        first, last = (int(self.cache.get_seq_length(index)) for index in (0, len(model.layers) - 1))
        if first != last:
            raise ValueError(
                f"This cache holds {first} tokens in its first layer and {last} in its last, as after a call of the "
                "model that failed half way. Make a new cache."
            )
        return first

    def _check_widths(self, length: int, cached: int) -> None:
        """The prompt is the whole conversation, or only its new tokens if the mask covers the cached ones too."""
        mask, positions = (self.arguments.get(name) for name in ("attention_mask", "position_ids"))
        if mask is not None and not (torch.is_tensor(mask) and mask.ndim == 2):
            raise Unfusable("attention_mask is not a matrix")
        width = length if mask is None else mask.shape[1]
        if width not in (length, cached + length) or (positions is not None and positions.shape[-1] != width):
            raise Unfusable("attention_mask or position_ids do not have a column for each token")
        if cached and width <= cached:  # transformers would append some of these tokens again, and say nothing.
            raise ValueError(
                f"This cache holds {cached} tokens already, so a prompt of {length} has no new one. Pass the whole "
                "conversation, or an attention_mask that covers it. After a call that failed, crop the cache or make "
                "a new one."
            )

    def _check_restart(self, length: int, cached: int) -> None:
        name = families.HEADS[type(self._model).__name__].restarts_at
        limit = getattr(self._model.config, name, None) if name else None
        if not limit:
            return
        new = self.setting("max_new_tokens")
        end = length + new if new is not None else self.setting("max_length") or length + 20
        if limit < end and (length if self.cache is None else cached) <= limit:
            raise Unfusable(f"the call may pass {name}, where the model computes its cache anew")

    def with_stop_strings(self) -> dict[str, Any]:
        """The arguments by name. transformers drops the tokenizer for a custom loop, so we make the criterion."""
        from transformers import StoppingCriteriaList, StopStringCriteria

        strings, tokenizer = self.setting("stop_strings"), self.arguments.get("tokenizer")
        if strings is None or tokenizer is None:
            return self.arguments
        criteria = StoppingCriteriaList(self.arguments.get("stopping_criteria") or [])
        if not any(type(rule) is StopStringCriteria for rule in criteria):
            criteria.append(StopStringCriteria(tokenizer, strings))
        return self.arguments | {"stopping_criteria": criteria, "stop_strings": None}
