"""Measuring a causal language model in bf16 and in float8, for `f8sub compare`."""

import gc
import math
import time
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..integrations.transformers.meta_model import import_transformers
from ..quantization.calibrate import calibrate_
from ..quantization.config import Config, Float8StaticConfig
from ..quantization.fuse import fuse_
from ..quantization.quantize import model_bytes, quantize_
from ..quantization.selection import unused_patterns
from ..verification import verify
from ..verification.report import VerifyReport
from .texts import calibration_batches, context_of, load_tokenizer, windows_of
from .usage import Progress, UsageError, loading

PROMPT = "The best way to learn a new language is"
SAMPLE_TOKENS = 32
_TOKENS_BY_LAYER = 256  # Each of their products is computed again on the CPU.
_WORST_NAMED = 3
_ROWS_AT_ONCE = 128  # A row of log-probabilities is as long as the vocabulary.


class Measurement(NamedTuple):
    label: str
    bytes: int
    scored_tokens: int
    kl: float  # From bf16, in nats, averaged over the scored tokens.
    perplexity: float
    tokens_per_second: float
    sample: str
    layers: VerifyReport | None = None
    worst_modules: Sequence[str] = ()  # As `ignore` takes them.


def evaluation_text() -> str:
    return (resources.files("f8sub.cli") / "evaluation_text.txt").read_text(encoding="utf-8")


def compare(
    name: str,
    configs: Mapping[str, Config],
    device: torch.device,
    progress: Progress,
    calibration_text: str = "",
    *,
    by_layer: bool = False,
) -> list[Measurement]:
    """bf16 is measured first, then each config. The model is loaded afresh for each, so memory holds one copy."""
    tokenizer, windows = _tokenizer_and_windows(name)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    measurements, bf16_logits, original = [], [], None
    for label, config in {"bf16": None, **configs}.items():
        progress(f"{label}: loading {name}")
        model = _load_model(name)
        if config is None:
            _check_ignored(model, configs)
            original = model.state_dict() if by_layer else None  # It stays on the CPU.
        model.to(device)
        if config is not None:
            progress(f"{label}: quantizing")
            if not quantize_(model, config).quantized:
                raise UsageError(f"{type(model).__name__} has no layer that f8sub can quantize")
        if isinstance(config, Float8StaticConfig):
            samples = windows_of(calibration_text, tokenizer, model.config.get_text_config(), name)
            calibrate_(model, calibration_batches(samples, model.config, progress))

        scores = []
        for index, window in enumerate(windows):
            progress(f"{label}: scoring part {index + 1} of {len(windows)} of the text")
            with torch.inference_mode():
                logits = model(window[None].to(device), use_cache=False).logits[0, :-1]
            if config is None:
                bf16_logits.append(logits.cpu())
            scores.append(token_scores(logits, bf16_logits[index], window[1:]))
        kl, loss = torch.cat(scores).double().mean(0)

        figures, report, worst = (model_bytes(model), sum(map(len, scores)), kl.item(), loss.exp().item()), None, []
        if by_layer and config is not None:
            progress(f"{label}: checking each layer")
            with torch.inference_mode(), verify(model, against="bf16", original=original) as report:
                model(windows[0][None, :_TOKENS_BY_LAYER].to(device), use_cache=False)
            worst = _worst_modules(model, report)

        progress(f"{label}: generating")
        if config is not None:
            fuse_(model)
        sample, speed = _timed_sample(model, prompt.to(device))
        measurements.append(Measurement(label, *figures, speed, tokenizer.decode(sample), report, worst))
        del model
        gc.collect()
    return measurements


def _check_ignored(model: torch.nn.Module, configs: Mapping[str, Config]) -> None:
    if unused := unused_patterns(model, [pattern for config in configs.values() for pattern in config.ignore or ()]):
        raise UsageError(f"--ignore {unused[0]!r} matches no module; --layers lists the layers")


def _worst_modules(model: torch.nn.Module, report: VerifyReport) -> list[str]:
    """A layer may be one of a module's weights, as experts are."""
    modules = dict(model.named_modules())
    owners = (layer.name if layer.name in modules else layer.name.rpartition(".")[0] for layer in report.layers)
    return [name for name in dict.fromkeys(owners) if name and name in modules][:_WORST_NAMED]


def token_scores(logits: torch.Tensor, reference: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """For each position, KL(reference ‖ logits) and the negative log-likelihood of its target: [positions, 2]."""
    scores = []
    for start in range(0, len(logits), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        log_q, log_p = (given[rows].to(logits.device).float().log_softmax(-1) for given in (logits, reference))
        kl = (log_p.exp() * (log_p - log_q)).masked_fill(log_p == -math.inf, 0).sum(-1)
        scores.append(torch.stack([kl, F.nll_loss(log_q, targets[rows].to(logits.device), reduction="none")], 1))
    return torch.cat(scores).cpu()


def _timed_sample(model: Any, prompt: torch.Tensor) -> tuple[list[int], float]:
    """Return a greedy continuation, and its tokens per second."""
    model.generation_config = type(model.generation_config)()  # Without the model's own sampling and stop tokens.

    def generate(count: int) -> list[int]:
        output = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False)
        return output[0, prompt.shape[1] :].tolist()  # This waits for the GPU.

    generate(2)  # Compiles the kernels for the prompt and for one token.
    start = time.perf_counter()
    sample = generate(SAMPLE_TOKENS)
    return sample, len(sample) / (time.perf_counter() - start)


def _tokenizer_and_windows(name: str) -> tuple[Any, list[torch.Tensor]]:
    whole = _causal_config(name)
    config, tokenizer = whole.get_text_config(), load_tokenizer(name, whole)
    windows = windows_of(evaluation_text(), tokenizer, config, name, also_needed=PROMPT)
    if context_of(config) < (needed := len(tokenizer(PROMPT).input_ids) + SAMPLE_TOKENS):
        raise UsageError(f"{name} has a context of {context_of(config)} tokens, and compare needs {needed}")
    return tokenizer, windows


def _causal_config(name: str) -> Any:
    path = Path(name)
    if path.is_file() or (path.is_dir() and not (path / "config.json").is_file()):
        raise UsageError(f"{name!r} is not a model folder; give the folder that holds config.json and the weights")
    if not path.exists() and (path.is_absolute() or name.startswith((".", "~"))):
        raise UsageError(f"there is no folder {name!r}")
    transformers = import_transformers("compare")
    with loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    # transformers would load BERT and its kin as causal models too, and they would see the tokens that they predict.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_encoder or config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UsageError(f"{name} is a {config.model_type} model, and compare needs a causal language model")
    if getattr(config, "quantization_config", None):
        raise UsageError(f"{name} is already quantized; give the model that it was made from")
    return config


def _load_model(name: str) -> Any:
    with loading(name):
        model, report = import_transformers().AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.bfloat16, trust_remote_code=False, output_loading_info=True
        )
    if missing := report["missing_keys"]:  # transformers fills them with random numbers.
        raise UsageError(f"{name} is not a complete causal language model: it lacks {min(missing)}")
    return model
