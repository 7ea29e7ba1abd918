"""Which tensors of a checkpoint form which quantized layer, from the headers alone. It knows every tool's spellings."""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import torch

from ..core.formats import DENSE_DTYPES, FORMATS, dtype_name
from ..core.scheme import ATTENTION_PARTS, Float8Spec, stored_shape
from ..models.attention import KEY_PROJECTIONS
from ..quantization.selection import Identity
from .dialects.base import Dialect, Specs, StoredLayer
from .limits import MOST_ATTENTIONS, MOST_KINDS
from .stacks import unstacked
from .tensor_files import Stored

_WEIGHT_SCALES = "weight_scale", "weight_scale_inv", "_weight_scale"  # _inv multiplies too.
_SCALE_NAMES = {
    "weight": (*_WEIGHT_SCALES, "scale"),
    "input": ("input_scale", "activation_scale"),
    "output": ("output_scale",),
    **{
        part: (
            *(f"{owner}{part}_scale" for owner in ("", f"{part}_proj.", "qkv_proj.", "attn.")),
            f"{part}_proj.output_scale",
            *(() if part == "q" else ("kv_scale", "attn.kv_scale")),
        )
        for part in ATTENTION_PARTS
    },
}
_ATTENTION_SCALES = tuple(f".{leaf}" for part in ATTENTION_PARTS for leaf in _SCALE_NAMES[part])
WEIGHT_LEAVES = "weight", "_weight_qdata"
# What an attention module is known by: its own scales, or the children that may have them or make its keys.
ATTENTION_LEAVES = {end[1:] for end in _ATTENTION_SCALES if end.count(".") == 1}
ATTENTION_CHILDREN = {*KEY_PROJECTIONS, *(end.split(".")[1] for end in _ATTENTION_SCALES if end.count(".") == 2)}
# Beside a float8 weight, these change nothing unless its scheme asks for them. Anything else there is refused.
_HARMLESS = re.compile(
    r"(input|activation|output|prob_output|prob|[qkv]|kv)_(global_)?(scale|zero_point)(_ub)?|weight_shape"
)
_EMBEDDINGS = "embed_tokens", "embed_in", "embed_positions", "embedding", "embeddings", "embed", "wte", "wpe", "shared"
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_SCALE_DTYPES = (*DENSE_DTYPES, *FORMATS, torch.float8_e8m0fnu, torch.uint8)
_FORM = attrgetter("dtype", "shape")

Identify = Callable[[str], Identity | None]  # From a module's name in the files.


class StoredPart(NamedTuple):
    spec: Float8Spec
    shape: tuple[int, ...] = ()  # `QuantParams` wants the scale in this shape.
    scale: Stored | None = None
    global_scale: Stored | None = None
    zero_point: Stored | None = None
    g_idx: Stored | None = None
    is_swizzled: bool = False  # The scale is padded, and in cuBLAS's order.

    @property
    def tensors(self) -> list[Stored]:
        return [stored for stored in (self.scale, self.global_scale, self.zero_point, self.g_idx) if stored]

    def among(self, leaves: dict[str, Stored]) -> "StoredPart":
        """The same part of another layer of its kind, which has these tensors."""
        ours = self.scale, self.global_scale, self.zero_point, self.g_idx
        scale, global_scale, zero_point, g_idx = [stored and leaves[stored.name.rpartition(".")[2]] for stored in ours]
        return StoredPart(self.spec, self.shape, scale, global_scale, zero_point, g_idx, self.is_swizzled)


class StoredModule(NamedTuple):
    weight: Stored | None  # Codes, or a dense weight. None for attention.
    parts: dict[str, StoredPart]
    is_transposed: bool = False  # The weight is [K, N].


class _Kind(NamedTuple):
    first: StoredModule
    unclaimed: list[str]  # The leaves that its scheme has no use for, such as the bias.


def plain_name(name: str) -> str:
    """torchao has a name of its own for a weight's codes."""
    return f"{name.removesuffix('._weight_qdata')}.weight" if name.endswith("._weight_qdata") else name


class Layout:
    """A large model has 250,000 layers of a few kinds, so only the first of each kind is checked.

    Attributes:
        firsts: For each quantized module, the first with the same scheme, orientation, leaves, dtypes and shapes.
        dense: The tensors that belong to no such module.
    """

    def __init__(self, tensors: dict[str, Stored], dialect: Dialect, identify: Identify, model_type: str) -> None:
        self._dialect, self._identify, self._model_type = dialect, identify, model_type
        self._kinds: dict[Hashable, _Kind] = {}
        self._leaves, left = _by_owner(unstacked(tensors, dialect.has_blocks))
        self.firsts: dict[str, StoredModule] = {}
        weights = {}
        for name, leaves in self._leaves.items():
            unclaimed: Iterable[str] = leaves
            if (weight := leaves.get("weight")) and len(weight.shape) == 2:
                weights[name] = weight
                if kind := self._kind_of(name, weight, leaves):
                    self.firsts[name], unclaimed = kind
            for leaf in unclaimed:
                left[plain_name(leaves[leaf].name)] = leaves[leaf]
        self.firsts |= _claim_attention(left, weights, dialect, identify)
        self.dense = _unclaimed(left, self.firsts)

    def module(self, name: str) -> StoredModule:
        if (first := self.firsts[name]).weight is None:
            return first
        leaves = self._leaves[name]
        parts = {part: stored.among(leaves) for part, stored in first.parts.items()}
        return StoredModule(leaves["weight"], parts, first.is_transposed)

    def _kind_of(self, name: str, weight: Stored, leaves: dict[str, Stored]) -> _Kind | None:
        """None for a layer that is not quantized."""
        dialect, is_float8, identity = self._dialect, weight.dtype in FORMATS, self._identify(name)
        classes = _guessed_classes(name, self._model_type) if identity is None else identity.classes
        form = "Embedding" in classes, "Conv1D" in classes, *leaves, *map(_FORM, leaves.values())
        if (is_settled := is_float8 and dialect.is_uniform) and (kind := self._kinds.get(form)):
            return kind
        # Beside a dense weight, a bare `scale` is some parameter of the model's own.
        scale = next(filter(None, map(leaves.get, _SCALE_NAMES["weight"] if is_float8 else _WEIGHT_SCALES)), None)
        layer = StoredLayer(name, identity or Identity([name], classes), weight, scale, identity is None)
        specs = dialect.float8_layer(layer) if is_float8 else dialect.dense_layer(layer)
        if "weight" not in specs and (is_float8 or scale is not None):
            what = "float8" if is_float8 else f"{dtype_name(weight.dtype)} and has a scale"
            weight.fail(f"is {what}, but the config ({dialect.name}) gives it no such scheme")
        if not specs:
            return None
        is_swizzled = is_float8 and dialect.is_swizzled(layer)
        key = form if is_settled else (form, is_swizzled, *specs.items())
        if (kind := self._kinds.get(key)) is None:
            if len(self._kinds) == MOST_KINDS:
                weight.fail(f"is past the limit of {MOST_KINDS:,} kinds of quantized layer")
            left = {f"{name}.{leaf}": stored for leaf, stored in leaves.items() if leaf != "weight"}
            first = _claim_layer(left, layer, specs, is_swizzled)
            kind = self._kinds[key] = _Kind(first, [tensor.rpartition(".")[2] for tensor in left])
        return kind


def find_modules(
    tensors: dict[str, Stored], dialect: Dialect, identify: Identify, model_type: str
) -> tuple[dict[str, StoredModule], dict[str, Stored]]:
    """Return the quantized modules by name, and the tensors that belong to none."""
    layout = Layout(tensors, dialect, identify, model_type)
    return {name: layout.module(name) for name in layout.firsts}, layout.dense


def _by_owner(tensors: dict[str, Stored]) -> tuple[dict[str, dict[str, Stored]], dict[str, Stored]]:
    """Each module's tensors by the last part of their names, and the tensors of the model itself."""
    owners: dict[str, dict[str, Stored]] = defaultdict(dict)
    own = {}
    for name, stored in tensors.items():
        owner, dot, leaf = plain_name(name).rpartition(".")
        if not dot:
            own[name] = stored
        elif (other := owners[owner].setdefault(sys.intern(leaf), stored)) is not stored:
            stored.fail(f"and {other.name} are both the weight of one layer; remove one of them")
    return owners, own


def _guessed_classes(name: str, model_type: str) -> list[str]:
    if name.endswith(_EMBEDDINGS):
        return ["Embedding"]
    is_conv1d = model_type in _CONV1D_MODELS and re.search(r"\.(c_attn|q_attn|c_proj|c_fc)$", name)
    return ["Conv1D" if is_conv1d else "Linear"]


def _first(tensors: dict[str, Stored], module: str, leaves: Sequence[str]) -> Stored | None:
    for leaf in leaves:
        if (name := f"{module}.{leaf}") in tensors:
            return tensors[name]
    return None


def _claim_layer(left: dict[str, Stored], layer: StoredLayer, specs: Specs, is_swizzled: bool) -> StoredModule:
    weight, is_embedding = layer.weight, "Embedding" in layer.identity.classes
    if weight.dtype not in (*FORMATS, *DENSE_DTYPES):
        weight.fail(f"is {dtype_name(weight.dtype)}, where its scheme means float8")
    outputs, inputs = weight.shape[::-1] if is_embedding or "Conv1D" in layer.identity.classes else weight.shape
    shapes = {"weight": weight.shape, "input": (1, inputs), "output": (1, outputs)}
    if weight.dtype in FORMATS and (specs["weight"].dtype != weight.dtype or specs["weight"].dynamic):
        specs = specs | {"weight": replace(specs["weight"], dtype=weight.dtype, dynamic=False)}
    parts = {}
    for part, spec in specs.items():
        if part != "input" or not is_embedding:
            parts[part] = _claim_part(left, layer.name, part, spec, shapes[part], weight, is_swizzled)
            left.pop(getattr(parts[part].scale, "name", ""), None)
    return StoredModule(weight, parts, "Conv1D" in layer.identity.classes)


def _claim_part(
    left: dict[str, Stored],
    module: str,
    part: str,
    spec: Float8Spec,
    shape: tuple[int, ...],
    beside: Stored,
    is_swizzled: bool = False,
) -> StoredPart:
    """It takes all but the scale out of `left`: k and v may share theirs."""
    prefix = f"{module}.{part}_"
    global_scale, zero_point = left.pop(prefix + "global_scale", None), left.pop(prefix + "zero_point", None)
    g_idx = left.pop(prefix + "g_idx", None)
    if spec.dynamic:  # A global scale cancels out of float32 scales that are computed on each call.
        return StoredPart(spec)
    scale = _first(left, module, _SCALE_NAMES[part])
    expected = stored_shape(spec, part, shape)
    in_file = (math.ceil(expected[0] / 128) * 32, math.ceil(expected[1] / 4) * 16) if is_swizzled else expected
    others = {"global_scale": spec.strategy == "tensor_group", "zero_point": not spec.symmetric, "g_idx": spec.actorder}
    tensors = {"scale": scale, "global_scale": global_scale, "zero_point": zero_point, "g_idx": g_idx}
    for leaf, is_needed in ({"scale": True} | others).items():
        if is_needed and tensors[leaf] is None:
            beside.fail(f"needs {prefix}{leaf} for its scheme, {spec!r}, and that tensor is missing")
    for stored, wanted in (scale, in_file), (zero_point, expected), (global_scale, (1,)), (g_idx, (shape[1],)):
        if stored is not None and stored.shape not in _spellings(wanted):
            stored.fail(f"has shape {list(stored.shape)}, but {spec!r} needs {list(wanted)} here")
    for stored in scale, global_scale:
        if stored is not None and stored.dtype not in _SCALE_DTYPES:
            stored.fail(f"is {dtype_name(stored.dtype)}, and a scale must be a float or an E8M0 exponent")
    if g_idx is not None and (spec.group_size is None or g_idx.dtype not in (torch.int32, torch.int64)):
        g_idx.fail(f"must be integers, for a weight in groups; it is {dtype_name(g_idx.dtype)}, for {spec!r}")
    return StoredPart(spec, expected, scale, global_scale, zero_point, g_idx, is_swizzled)


def _spellings(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    if all(size == 1 for size in shape):
        return [(1,) * ndim for ndim in range(5)]
    as_vector = [shape[:1]] if all(size == 1 for size in shape[1:]) else []
    return [shape, *as_vector, *([(shape[0], 1, shape[1], 1)] if len(shape) == 2 else [])]


def _claim_attention(
    left: dict[str, Stored], weights: dict[str, Stored], dialect: Dialect, identify: Identify
) -> dict[str, StoredModule]:
    keys = (name.rpartition(".") for name in weights if name.endswith(KEY_PROJECTIONS))
    with_keys = {owner for owner, _, child in keys if child in KEY_PROJECTIONS}
    scales = (name for name in left if name.endswith(_ATTENTION_SCALES))
    likely = with_keys | {name.rsplit(".", depth)[0] for name in scales for depth in (1, 2)}
    owners = {owner: weight for name, weight in weights.items() if (owner := name.rpartition(".")[0]) in likely}
    if len(owners) > MOST_ATTENTIONS:
        owners.popitem()[1].fail(f"is past the limit of {MOST_ATTENTIONS:,} attention modules")
    modules, unscaled = {}, defaultdict(list)
    for name in sorted(owners, key=len, reverse=True):  # GPT-2's `h.0.attn.k_scale` belongs to `h.0.attn`, not `h.0`.
        found = {part: scale for part in ATTENTION_PARTS if (scale := _first(left, name, _SCALE_NAMES[part]))}
        if not found and name not in with_keys:
            continue
        identity = identify(name) or Identity([name], _AnyAttentionClass())
        specs = dialect.attention(identity) if found or not dialect.is_ignored(identity) else {}
        if not found and any(not spec.dynamic for spec in specs.values()):
            unscaled[re.sub(r"\d+", "*", name)].append((name, specs))
        elif specs:
            specs = specs | {"q": specs["k"]} if "q" in found else specs
            heads = {part: (found[part].shape or (1,))[0] if part in found else 1 for part in specs}
            parts = {p: _claim_part(left, name, p, spec, (heads[p], 1), owners[name]) for p, spec in specs.items()}
            modules[name] = StoredModule(None, parts)
            for scale in found.values():
                left.pop(scale.name, None)
    # A vision tower may go without. A layer whose siblings have scales may not, and neither may the whole model.
    scaled = {re.sub(r"\d+", "*", name) for name in modules}
    for pattern, ((name, specs), *_) in unscaled.items():
        if dialect.needs_attention_scales and (pattern in scaled or not scaled):
            _claim_part(left, name, "k", specs["k"], (1, 1), owners[name])
    return dict(sorted(modules.items()))


class _AnyAttentionClass:
    """Without the model, any class name that speaks of attention is taken to match."""

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name.isidentifier() and "attention" in name.lower()


def _unclaimed(left: dict[str, Stored], modules: dict[str, StoredModule]) -> dict[str, Stored]:
    dense = {}
    for name, stored in left.items():
        owner, _, leaf = name.rpartition(".")
        if owner in modules and _HARMLESS.fullmatch(leaf):
            continue
        if owner in modules and modules[owner].weight is not None and leaf != "bias":
            stored.fail("belongs to a quantized layer, but has no place in its scheme")
        if stored.dtype in FORMATS and not leaf.endswith("_zero_point"):
            stacked = "f8sub knows a stack of experts only as gate_up_proj, gate_proj, up_proj or down_proj"
            stored.fail(f"is float8, but {stacked if len(stored.shape) > 2 else 'not a weight'}")
        dense[name] = stored
    return dense
