"""The one safetensors file of `save_model`. docs/reference/modules.md describes its format.

A change to it takes a new version, a reader for the older ones, and a file in test/checkpoint/saved.
"""

import json
import math
import os
import shutil
import uuid
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import torch

from ..core.formats import check_code_dtype, check_dense_dtype, dtype_name, dtype_named
from ..core.scheme import ATTENTION_PARTS, LAYER_PARTS, Float8Spec, check_spec
from ..models.slots import memory_key
from ..tensor import Float8Tensor, pickling
from .budget import Budget
from .documents import CheckpointError, JsonObject, parse_json, shortened
from .folders import PathOrId
from .headers import read_header
from .tensor_files import Pending, Stored, write_file

VERSION = 1
_VERSION_KEY, _CONTENTS_KEY = "f8sub_version", "f8sub"
_OF_THE_OBJECT = {"requires_grad": False, "is_parameter": False, "attributes": {}}  # A pickle has these too.

Schemes = dict[str, dict[str, Float8Spec]]  # By a module's name, the spec of each of its quantizers.


def write(file: PathOrId, tensors: Mapping[str, torch.Tensor], unlisted: set[str], schemes: Schemes) -> None:
    """`unlisted` names the buffers that a state dict leaves out."""
    firsts: dict[Hashable, str] = {}
    ties, names_by_settings, pending = {}, defaultdict(list), []
    for name, tensor in sorted(tensors.items()):
        if (first := firsts.setdefault(_identity(tensor), name)) != name:
            ties[name] = first
        elif isinstance(tensor, Float8Tensor):
            names_by_settings[json.dumps(_settings_of(tensor))].append(name)
            inner = zip(("codes", "scale", "activation_scale"), tensor._inner_tensors, strict=False)
            pending += [Pending.of(f"{name}.{leaf}", part) for leaf, part in inner]
        else:
            pending.append(Pending.of(name, tensor))
    contents = {
        "float8": [json.loads(settings) | {"names": names} for settings, names in names_by_settings.items()],
        "quantizers": {name: {part: _plain(spec) for part, spec in specs.items()} for name, specs in schemes.items()},
        "ties": ties,
        "non_persistent": sorted(unlisted),
    }
    text = json.dumps(contents, separators=(",", ":"), sort_keys=True, allow_nan=False)
    with _replacing(_checked_path(file)) as unfinished:
        write_file(unfinished, pending, **{_VERSION_KEY: str(VERSION), _CONTENTS_KEY: text})
        # A file that is past the reader's limits must not replace one that opens.
        read_header(unfinished, Budget(unfinished))


def _identity(tensor: torch.Tensor) -> Hashable:
    """Tensors with an equal result are the same values in the same memory."""
    if isinstance(tensor, Float8Tensor):
        return *map(_identity, tensor._inner_tensors), json.dumps(_settings_of(tensor))
    return memory_key(torch.nn.Parameter(tensor.detach(), requires_grad=False) if tensor.numel() else tensor)


def _settings_of(tensor: Float8Tensor) -> dict[str, object]:
    """A pickle's saved form, without its tensors. What the tensor shared with others is its own in the file."""
    static = tensor._static and tensor._static._replace(grid=tensor._static.grid.unshared())
    form = pickling.saved_form(tensor._like(tensor.qdata, tensor.scale, tensor._grid.unshared(), None, static))
    if static:
        del form["static"]["scale"]
    form["activation"] = form["activation"] and _finite(form["activation"])
    return {key: value for key, value in form.items() if key not in ("codes", "scale", "float8_dtype", *_OF_THE_OBJECT)}


def _plain(spec: Float8Spec) -> dict[str, object]:
    return _finite(asdict(spec) | {"dtype": dtype_name(spec.dtype)})


def _finite(fields: dict[str, object]) -> dict[str, object]:
    """JSON has no infinity, which is the default of the one field that may have it."""
    return {name: value for name, value in fields.items() if value != math.inf}


def _checked_path(file: PathOrId) -> Path:
    if not isinstance(file, str | os.PathLike):
        raise TypeError(f"file must be a string or a path, not a {type(file).__name__}")
    path = Path(os.path.realpath(Path(file).expanduser()))
    if path.exists() and not path.is_file():
        kind = "a folder, which is for save_pretrained and load_pretrained" if path.is_dir() else "no regular file"
        raise CheckpointError(f"{path} is {kind}; name a file, such as model.safetensors")
    return path


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Yield a name beside `path`. The file that is written there takes its place in one step."""
    if path.exists() and not os.access(path, os.W_OK):
        raise CheckpointError(f"{path} is write-protected; change its permissions, or write elsewhere")
    unfinished = path.with_name(f".{uuid.uuid4().hex}.unfinished")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield unfinished
            with unfinished.open("rb+") as handle:
                os.fsync(handle.fileno())  # A full disk may show only here.
            if path.exists():
                shutil.copymode(path, unfinished)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {path}, which is unchanged. {error.strerror or error}") from error


class ModuleFile:
    """The header is read and checked at once, and the tensors on demand.

    Attributes:
        headers: Each tensor by its name, on the meta device. The ends of a tie are one object.
        unlisted: The buffers that a state dict leaves out.
        schemes: The specs of each module's quantizers.
    """

    def __init__(self, file: PathOrId) -> None:
        self.path = _checked_path(file)
        if not self.path.exists():
            raise CheckpointError(f"There is no file {self.path}")
        table, metadata = read_header(self.path, Budget(self.path))
        self._stored = table.by_name()
        self._contents = contents = _contents_of(self.path, metadata)
        with _as_damage(contents):
            self._float8 = {name: group for group in contents.get("float8", list) for name in group["names"]}
            self.unlisted = set(contents.get("non_persistent", list))
            self.schemes: Schemes = {
                name: {part: _spec_in(plain, part) for part, plain in specs.items()}
                for name, specs in contents.get("quantizers", dict).items()
            }
            self.headers = self._assembled({name: _on_meta(stored) for name, stored in self._stored.items()})

    def read(self) -> dict[str, torch.Tensor]:
        """The tensors that `headers` describes, on the CPU."""
        return self._assembled({name: stored.read() for name, stored in self._stored.items()})

    def _assembled(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        for name, settings in self._float8.items():
            codes, scale = tensors.pop(f"{name}.codes"), tensors.pop(f"{name}.scale")
            static = settings["static"] and settings["static"] | {"scale": tensors.pop(f"{name}.activation_scale")}
            tensors[name] = _float8_tensor(settings | {"static": static}, codes, scale)
        return tensors | {name: tensors[first] for name, first in self._contents.get("ties", dict).items()}


def _contents_of(path: Path, metadata: dict[str, str]) -> JsonObject:
    if _VERSION_KEY not in metadata:
        raise CheckpointError(
            f"{path} was not written by f8sub.save_model. For a model's folder, use f8sub.load_pretrained; for dense "
            "weights, safetensors.torch.load_model."
        )
    if metadata[_VERSION_KEY] not in map(str, range(1, VERSION + 1)):
        raise CheckpointError(
            f"{path} has format version {shortened(metadata[_VERSION_KEY])}, and this release of f8sub reads versions "
            f"up to {VERSION}; upgrade f8sub"
        )
    return parse_json(metadata.get(_CONTENTS_KEY, "").encode(), f"The metadata of {path}")


@contextmanager
def _as_damage(contents: JsonObject) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except KeyError as error:
        contents.fail(f"{error} is missing; the file is damaged")
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        contents.fail(f"{error}; the file is damaged")


def _on_meta(stored: Stored) -> torch.Tensor:
    return torch.empty(stored.shape, dtype=stored.dtype, device="meta")


def _spec_in(plain: dict, part: str) -> Float8Spec:
    if part not in (*LAYER_PARTS, *ATTENTION_PARTS):
        raise ValueError(f"{shortened(part)} is no part of a layer")
    spec = Float8Spec(dtype=dtype_named(plain["dtype"]), **{key: plain[key] for key in plain.keys() - {"dtype"}})
    check_spec(spec, part)
    return spec


def _float8_tensor(settings: dict, codes: torch.Tensor, scale: torch.Tensor) -> Float8Tensor:
    """A file holds codes row by row, and kernels want K to be contiguous."""
    check_code_dtype(codes.dtype, "The dtype of codes")
    check_dense_dtype(dtype_named(settings["dtype"]), "dtype")
    parts = {"codes": codes, "scale": scale, "float8_dtype": dtype_name(codes.dtype)}
    tensor = pickling.rebuild(settings | parts | _OF_THE_OBJECT)
    k_dim, static = tensor._grid.k_dim, tensor._static
    if bool(static) != bool(tensor.activation and tensor.activation.is_static):
        raise ValueError("a static activation and its scale must come together")
    if static and k_dim is not None:
        cells = static.grid.scale_shape([codes.shape[k_dim]])
        if static.scale.dtype != torch.float32 or static.scale.shape not in (cells, (len(codes), *cells)):
            raise ValueError(f"an activation scale of shape {list(static.scale.shape)} does not fit its weight")
    if k_dim is None or k_dim == codes.dim() - 1:
        return tensor
    raw = tensor.qdata.view(torch.uint8).movedim(k_dim, -1).contiguous().movedim(-1, k_dim)
    return tensor._owning(raw.view(tensor.qdata.dtype), tensor.scale, tensor._grid)
