"""The loop that transformers' `custom_generate` hook runs.

Each step is launched before the host learns whether the last token ended the call, so the GPU never waits for the host.
Only that forward pass can be in vain: logits processors, sampling and stopping criteria run exactly as in transformers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from . import graphs, prompt
from .model import Model
from .steps import Steps

if TYPE_CHECKING:
    from transformers import Cache, GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
    from transformers.generation import BaseStreamer
    from transformers.utils import ModelOutput


class Loop(NamedTuple):
    model: Model
    streamer: "BaseStreamer | None"
    has_users_cache: bool

    def __call__(
        self,
        module: "PreTrainedModel",
        input_ids: Tensor,
        logits_processor: "LogitsProcessorList",
        stopping_criteria: "StoppingCriteriaList",
        generation_config: "GenerationConfig",
        **model_kwargs: Any,
    ) -> "Tensor | ModelOutput":
        from transformers import DynamicCache
        from transformers.generation import GenerateDecoderOnlyOutput

        config, ids, max_length = generation_config, input_ids, stopping_criteria.max_length or 2**31
        cache_name = "cache" if "cache" in model_kwargs else "past_key_values"  # Later releases use the first.
        keeps_cache = self.has_users_cache or config.return_dict_in_generate
        if not keeps_cache and model_kwargs[cache_name].is_compileable:  # A static cache would need a dense mask.
            model_kwargs[cache_name] = DynamicCache(config=module.config.get_text_config(decoder=True))
        cache, positions, most_steps = (
            model_kwargs[cache_name],
            model_kwargs["position_ids"],
            max_length - ids.shape[1] - 1,
        )
        steps = Steps(module, self.model, cache, positions, len(ids))
        if prompt.is_plain(self.model, ids, cache, model_kwargs):
            steps.warm_up(ids.shape[1])
            logits = steps.run_prompt(ids, positions, most_steps)
        else:
            logits, cache = _prefill(module, ids, steps, model_kwargs, cache_name)
            steps.take_over(cache, model_kwargs.get("attention_mask"), most_steps)

        all_scores = () if config.return_dict_in_generate and config.output_scores else None
        all_logits = () if config.return_dict_in_generate and config.output_logits else None
        padding = _padding(config) if any(hasattr(rule, "eos_token_id") for rule in stopping_criteria) else None
        is_running, running = torch.ones(len(ids), dtype=torch.bool, device=ids.device), len(ids)
        try:
            while running:
                logits = logits.to(ids.device)
                scores = logits_processor(ids, logits)
                all_scores = all_scores if all_scores is None else (*all_scores, scores)
                all_logits = all_logits if all_logits is None else (*all_logits, logits)
                tokens = _sample(scores) if config.do_sample else scores.argmax(-1)
                if padding is not None and running < len(ids):
                    tokens = torch.where(is_running, tokens, padding)
                ids = torch.cat([ids, tokens[:, None]], -1)
                chosen = _mark(ids)
                if is_ahead := steps.runs_ahead and ids.shape[1] < max_length:
                    logits = steps.run(tokens)
                with _after(chosen):
                    is_running = is_running & ~stopping_criteria(ids, all_scores)
                    running = int(is_running.sum())
                    if self.streamer is not None:
                        self.streamer.put(tokens.cpu())
                if running and not is_ahead:
                    logits = steps.run(tokens)
        finally:
            if keeps_cache:
                steps.finish(ids.shape[1] - input_ids.shape[1] - 1)
        if self.streamer is not None:
            self.streamer.end()
        if not config.return_dict_in_generate:
            return ids
        return GenerateDecoderOnlyOutput(sequences=ids, scores=all_scores, logits=all_logits, **{cache_name: cache})


def _prefill(
    module: "PreTrainedModel", ids: Tensor, steps: Steps, model_kwargs: dict[str, Any], cache_name: str
) -> tuple[Tensor, "Cache"]:
    """Run the model's own forward on what the cache does not hold yet."""
    embeddings, mask = model_kwargs.get("inputs_embeds"), model_kwargs.get("attention_mask")
    given = ids.shape[1] if embeddings is None else embeddings.shape[1]
    known = (model_kwargs["position_ids"] if mask is None else mask).shape[-1]
    new = given - int(model_kwargs[cache_name].get_seq_length()) if embeddings is not None or known == given else None
    steps.warm_up(max(new or given, 1))
    inputs = module.prepare_inputs_for_generation(
        ids, next_sequence_length=new, is_first_iteration=True, **model_kwargs
    )
    outputs = module(**inputs, return_dict=True)
    return outputs.logits[:, -1].to(torch.float32, copy=True), outputs[cache_name]


def _padding(config: "GenerationConfig") -> int | None:
    for token in config.pad_token_id, config.eos_token_id:
        if token is not None:
            return int(torch.as_tensor(token).flatten()[0])
    return None


def _sample(scores: Tensor) -> Tensor:
    with graphs.lock:
        return torch.multinomial(scores.softmax(-1), 1).squeeze(1)


def _mark(ids: Tensor) -> tuple[torch.cuda.Event, torch.device] | None:
    return (torch.cuda.current_stream(ids.device).record_event(), ids.device) if ids.is_cuda else None


@contextmanager
def _after(mark: tuple[torch.cuda.Event, torch.device] | None) -> Iterator[None]:
    """Work on a stream of its own, which waits for the mark and not for the step that was launched since."""
    if mark is None:
        yield
        return
    stream = graphs.side_stream(mark[1], "stopping")
    stream.wait_event(mark[0])
    with torch.cuda.stream(stream):
        yield
        stream.synchronize()
