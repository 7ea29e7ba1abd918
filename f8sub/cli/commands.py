"""The `f8sub` command: its arguments, and what it prints."""

import argparse
import dataclasses
import io
import os
import platform
import re
import shlex
import sys
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

import torch

from .. import __version__, kernels
from ..checkpoint.folders import local_folder
from ..checkpoint.reader import Folder
from ..checkpoint.summary import summary as checkpoint_summary
from ..core import hardware
from ..core.formats import MX_BLOCK
from ..core.granularity import PerBlock
from ..functional import explain
from ..integrations.transformers.saving import SHARD_SIZE
from ..quantization.config import GRANULARITIES, SCHEMES, Config, Float8StaticConfig, named_config
from ..quantization.report import format_bytes
from ..tensor import Float8Tensor
from . import comparison, conversion
from .comparison import Measurement
from .texts import read_text
from .usage import UsageError

Command = Callable[[argparse.Namespace], Iterator[str]]

_INFO_WIDTH = 4096  # `info` asks about a square weight of this size,
_INFO_TOKENS = (1, 4096)  # for decoding and for a long prompt.


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A sample may hold characters that the terminal lacks.
    try:
        arguments = _parser().parse_args(argv)
        for line in arguments.command(arguments):
            print(_printable(line), flush=True)
    except UsageError as error:
        _tell(f"f8sub: {error}")
        return 2
    except torch.OutOfMemoryError:
        _tell("f8sub: the GPU ran out of memory; free some, try a smaller model, or pass --device cpu")
        return 1
    except KeyboardInterrupt:
        _tell("f8sub: interrupted")
        return 130
    except BrokenPipeError:  # As in `f8sub info | head -1`. Python would try to flush again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def _parser() -> argparse.ArgumentParser:
    # An abbreviated flag would stop working when another flag with the same start is added.
    parser = _Parser(prog="f8sub", description="Float8 inference for PyTorch.", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="{info,compare,quantize,inspect}")

    def add_command(name: str, run: Command, summary: str, usage: str | None = None) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)
        command.set_defaults(command=run)
        return command

    add_command("info", _info, "Show the versions, the devices, and the backends that run on each.")

    summary = "Quantize a causal language model, and measure it beside bf16."
    compare = add_command("compare", _compare, summary, "%(prog)s MODEL [options]")
    add = compare.add_argument
    add("model", metavar="MODEL", help="a model's name on huggingface.co, or a local folder")
    text = "what shares a scale: one or more of tensor, row, block and mxfp8 (default: row)"
    add("--granularity", nargs="+", action="extend", choices=SCHEMES, metavar="NAME", help=text)
    _add_ignore(compare)
    add("--layers", action="store_true", help="also print each layer's error, worst first")
    add("--weight-only", action="store_true", help="leave the activations in bf16")
    add("--calibration", metavar="TEXT_FILE", help="also measure static scales, set from this text")
    add("--device", help="cpu, cuda or cuda:N (default: the first GPU with float8, or else the CPU)")

    summary = "Write a dense checkpoint as a float8 one, in the compressed-tensors format."
    quantize = add_command("quantize", _quantize, summary, "%(prog)s SRC DST [options]")
    add = quantize.add_argument
    add("source", metavar="SRC", help="a model's name on huggingface.co, or a local folder")
    add("destination", metavar="DST", help="the folder to write")
    add("--subfolder", default="", metavar="NAME", help="the model's folder in SRC, such as a pipeline's transformer")
    add("--granularity", choices=SCHEMES, help="what shares a scale (default: row; with --calibration, tensor)")
    _add_ignore(quantize)
    activations = quantize.add_mutually_exclusive_group()
    activations.add_argument("--weight-only", action="store_true", help="leave the activations dense")
    activations.add_argument("--calibration", metavar="TEXT_FILE", help="set static activation scales from this text")
    add("--attention", choices=["tensor", "attn_head"], help="with --calibration, also store scales for q, k and v")
    add("--device", help="for --calibration: cpu, cuda or cuda:N (default: the first GPU with float8, or else the CPU)")
    add("--max-shard-size", default=SHARD_SIZE, metavar="SIZE", help="of one file (default: %(default)s)")
    add("--overwrite", action="store_true", help="replace the model in DST")
    add("--trust-remote-code", action="store_true", help="run the model code that SRC brings")

    summary = "Show a checkpoint's format, schemes and sizes, without reading its weights."
    add_command("inspect", _inspect, summary).add_argument("path", metavar="PATH", help="a model folder")
    return parser


def _add_ignore(command: argparse.ArgumentParser) -> None:
    text = "name, re:REGEX or class to leave"
    command.add_argument("--ignore", nargs="+", action="extend", default=[], metavar="PATTERN", help=text)


def _configs(schemes: Sequence[str], weight_only: bool) -> dict[str, Config]:
    return {f"{name} weight-only" if weight_only else name: named_config(name, weight_only) for name in schemes}


def _info(arguments: argparse.Namespace) -> Iterator[str]:
    versions = {"f8sub": __version__, "Python": platform.python_version(), "torch": torch.__version__}
    versions |= {package: _installed_version(package) for package in ("torchao", "triton", "transformers")}
    yield from (f"{name:<14}{version}" for name, version in versions.items())
    for device in [torch.device("cpu"), *_gpus()]:
        yield from ("", _device_name(device))
        try:
            yield from _backends_on(device)
        except torch.OutOfMemoryError:
            yield "  It has no free memory, so its backends cannot be asked."
    if not _gpus():
        is_gpu_build = torch.version.cuda or torch.version.hip
        yield from ("", f"No GPU: {'torch finds none' if is_gpu_build else 'this torch has no CUDA or ROCm support'}.")


def _installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _backends_on(device: torch.device) -> Iterator[str]:
    """What `explain` says of some typical products, with equal answers given once."""
    configs = _configs(SCHEMES, weight_only=False) | _configs(["row"], weight_only=True)
    cases = defaultdict(list)
    for tokens in _INFO_TOKENS:
        x = torch.empty(tokens, _INFO_WIDTH, dtype=torch.bfloat16, device=device)
        for label, config in configs.items():
            granularity = GRANULARITIES.get(label.split()[0], PerBlock([1, MX_BLOCK]))
            settings: dict[str, Any] = {"activation": config.activation, "mx_rule": getattr(config, "mx_rule", None)}
            weight = Float8Tensor.empty((_INFO_WIDTH,) * 2, granularity, dtype=x.dtype, device=device, **settings)
            answer = explain(x, weight)
            cases[answer.backend, tuple(sorted(answer.passed_over.items()))].append(f"{label} at {tokens}")
    for (backend, passed_over), labels in cases.items():
        products = "every product" if len(cases) == 1 else f"{', '.join(labels)} token(s)"
        yield f"  {backend or 'no backend'} runs {products}"
        yield from (f"    not {name}: {reason}" for name, reason in passed_over)
    if device.type == "cuda" and (reason := kernels.slow_launch_reason()):
        yield f"  An eager call takes about twice the host time, because {reason}."


def _compare(arguments: argparse.Namespace) -> Iterator[str]:
    device = _device(arguments.device)
    configs = _configs(arguments.granularity or ["row"], arguments.weight_only)
    _hide_progress_bars()
    text = "" if arguments.calibration is None else read_text(Path(arguments.calibration), _tell)
    configs |= {"static tensor": Float8StaticConfig()} if text else {}
    with _as_usage_errors():
        configs = {label: dataclasses.replace(config, ignore=arguments.ignore) for label, config in configs.items()}
        results = comparison.compare(arguments.model, configs, device, _tell, text, by_layer=arguments.layers)

    yield from (f"{arguments.model} on {_device_name(device)}", "")
    yield from _table(results)
    yield from ("", f"{comparison.PROMPT}...")
    width = max(len(result.label) for result in results)
    yield from (f"  {result.label:<{width}}  {result.sample}" for result in results)
    yield ""
    yield f"KL and perplexity: over {results[0].scored_tokens} tokens of English prose."
    yield f"Tokens/s: {comparison.SAMPLE_TOKENS} greedy tokens at batch 1, without torch.compile."
    if device.type == "cpu":
        yield "On a CPU float8 is slower than bf16, and only saves memory. Speed needs a GPU with float8 arithmetic."
    for result in results:
        if result.layers is not None:
            yield from ("", *f"{result.label}: {result.layers}".splitlines())
            yield from _how_to_skip(result.label, [*arguments.ignore, *result.worst_modules])


def _how_to_skip(label: str, patterns: list[str]) -> Iterator[str]:
    yield from ("", f"To leave the worst layers of {label} in bf16, give compare or quantize")
    yield f"  --ignore {shlex.join(patterns)}"
    yield "or give a config"
    yield f"  ignore={patterns}"


def _quantize(arguments: argparse.Namespace) -> Iterator[str]:
    name, device = arguments.granularity or ("row" if arguments.calibration is None else "tensor"), torch.device("cpu")
    if arguments.calibration is None:
        if arguments.attention:
            raise UsageError("--attention needs --calibration")
        config = named_config(name, arguments.weight_only)
    elif name in ("block", "mxfp8"):
        raise UsageError("blocks have dynamic activation scales; drop --calibration, or use another --granularity")
    else:
        config = Float8StaticConfig(GRANULARITIES[name], attention=arguments.attention)
        device = _device(arguments.device)
    _hide_progress_bars()
    with _as_usage_errors(), warnings.catch_warnings():
        warnings.showwarning = lambda message, *where: _tell(f"f8sub: warning: {message}")  # type: ignore[assignment]
        config = dataclasses.replace(config, ignore=arguments.ignore)
        options = arguments.max_shard_size, arguments.overwrite, arguments.trust_remote_code, arguments.subfolder
        job = conversion.Job(arguments.source, arguments.destination, config, arguments.calibration, device, *options)
        report = conversion.run(job, _tell)
    yield from (*str(report).splitlines(), f"Wrote {arguments.destination}")


def _inspect(arguments: argparse.Namespace) -> Iterator[str]:
    with _as_usage_errors():
        lines = checkpoint_summary(Folder(local_folder(arguments.path), is_loading=False))
    yield from lines


@contextmanager
def _as_usage_errors() -> Iterator[None]:
    """The library's own errors name their cause, and need no traceback."""
    try:
        yield
    except (ValueError, ImportError) as error:
        raise UsageError(str(error)) from error
    except OSError as error:
        cause = error.strerror or str(error)
        raise UsageError(f"{error.filename}: {cause}" if error.filename else cause) from error


def _hide_progress_bars() -> None:
    if not sys.stderr.isatty():  # The bars redraw themselves, which makes a mess of a log.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _table(results: list[Measurement]) -> Iterator[str]:
    rows = [
        ["", *(result.label for result in results)],
        ["bytes", *(format_bytes(result.bytes) for result in results)],
        ["KL from bf16", *(f"{result.kl:.4f}" for result in results)],
        ["perplexity", *(f"{result.perplexity:.2f}" for result in results)],
        ["tokens/s", *(f"{result.tokens_per_second:.1f}" for result in results)],
    ]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "   ".join([name.ljust(name_width), *map(str.rjust, cells, widths)])


def _gpus() -> list[torch.device]:
    return [
        torch.device("cuda", index) for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    ]


def _has_float8(device: torch.device) -> bool:
    gpu = hardware.describe(device)
    return gpu is not None and gpu.has_float8


def _device_name(device: torch.device) -> str:
    gpu = hardware.describe(device)
    return str(device) if gpu is None else f"{device}, {gpu}"


def _device(name: str | None) -> torch.device:
    if name is None:
        best = next(filter(_has_float8, _gpus()), torch.device("cpu"))
        if best.type == "cpu" and _gpus():
            _tell(f"Using the CPU, because {hardware.describe(_gpus()[0])} has no float8 arithmetic.")
        return best
    if name == "cpu":
        return torch.device(name)
    if not re.fullmatch(r"cuda(:\d+)?", name):
        raise UsageError(f"--device must be cpu, cuda or cuda:N; got {name!r}")
    gpus = {str(device): device for device in _gpus()}
    device = gpus.get("cuda:0" if name == "cuda" else name)
    if device is None:
        raise UsageError(f"there is no device {name}; this machine has {', '.join(['cpu', *gpus])} (see `f8sub info`)")
    if not _has_float8(device):
        raise UsageError(f"{hardware.describe(device)} has no float8 arithmetic; pass --device cpu")
    return device


def _tell(message: str) -> None:
    print(_printable(message), file=sys.stderr, flush=True)


def _printable(line: str) -> str:
    """A model may say anything. Escape what could move the cursor, reorder the text or command the terminal."""
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp") else character
        for character in line
    )
