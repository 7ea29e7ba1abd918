"""AMD's Quark."""

from collections.abc import Hashable

from ...core.formats import MX_BLOCK
from ...core.scheme import Float8Spec
from ...quantization.selection import Identity
from ..documents import JsonObject, shortened
from ..limits import MOST_GLOBS, PER_SCHEME
from ..patterns import first_globs, names_an_expert
from .base import TENSOR, Dialect, Specs, StoredLayer

_ATTENTION_OUTPUTS = "q_proj", "k_proj", "v_proj"  # Servers take the scales of these outputs for those of attention.


class Quark(Dialect):
    name = "quark"

    def parse(self) -> None:
        by_name, by_class = (self.settings.child(key) for key in ("layer_quant_config", "layer_type_quant_config"))
        globs = [name for name in by_name.fields if "*" in name]
        if len(globs) + len(by_class.fields) > MOST_GLOBS:
            by_name.fail(f"its patterns are past the limit of {MOST_GLOBS}")
        self.first_globs = first_globs(globs, by_name, self.budget)
        self.tells_experts_apart = self.first_globs.tell_experts_apart or names_an_expert(by_name.fields)
        self._schemes: dict[Hashable, Specs] = {}
        self.by_name = {name: self._scheme(by_name, name) for name in by_name.fields}
        self.by_class = {name: _specs(by_class.child(name)) for name in by_class.fields}
        self.default = _specs(self.settings.child("global_quant_config"))
        self.is_uniform = not self.by_name and not self.by_class

    def _scheme(self, by_name: JsonObject, name: str) -> Specs:
        """A config may spell out the same scheme for thousands of layers."""
        if (key := (repr(by_name.fields[name]), name.endswith(_ATTENTION_OUTPUTS))) not in self._schemes:
            self.budget.spend(PER_SCHEME, "its schemes")
            self._schemes[key] = _specs(by_name.child(name), name)
        return self._schemes[key]

    def _named(self, name: str) -> Specs | None:
        if name in self.by_name:
            return self.by_name[name]
        return (self.by_name[glob] or None) if (glob := self.first_globs.of(name)) else None

    def float8_layer(self, layer: StoredLayer) -> Specs:
        classed = (specs for name, specs in self.by_class.items() if name in layer.identity.classes)
        return next(classed, self.default) if (named := self._named(layer.name)) is None else named

    def float8_choice(self, name: str) -> Hashable:
        return id(self._named(name))

    def attention(self, module: Identity) -> Specs:
        return {"k": TENSOR, "v": TENSOR}


def _specs(settings: JsonObject, name: str = "") -> Specs:
    for key in ("bias", *(() if name.endswith(_ATTENTION_OUTPUTS) else ["output_tensors"])):
        if settings.fields.get(key):
            settings.fail(f"quantized {key} are not supported")
    given = {"weight": settings.child("weight"), "input": settings.child("input_tensors")}
    return {part: _spec(args, part) for part, args in given.items() if args.fields}


def _spec(args: JsonObject, part: str) -> Float8Spec:
    dtype, scheme = args.get("dtype", str), args.get("qscheme", str)
    if dtype != "fp8_e4m3" and (dtype != "fp8_e5m2" or part != "weight"):
        args.fail(f"dtype {shortened(dtype)} is not supported; f8sub reads fp8_e4m3, and weights of fp8_e5m2")
    options: dict[str, object] = {"dynamic": args.get("is_dynamic", bool, False)}
    if scheme == "per_tensor":
        strategy = "tensor"
    elif scheme == "per_channel" and (part == "input" or args.get("ch_axis", int, 0) == 0):
        strategy = "channel" if part == "weight" else "token"
    elif scheme == "per_block":
        strategy, options["block_structure"] = "block", args.get("block_size", list)
    elif scheme == "per_group" and args.get("ch_axis", int, -1) in (-1, 1):
        strategy, options["group_size"] = "group", args.get("group_size", int)
        if options["group_size"] == MX_BLOCK and args.get("scale_format", str, "") == "e8m0":
            options["mx_rule"] = "ceil"
    else:
        args.fail(f"qscheme {shortened(scheme)} along axis {args.fields.get('ch_axis')} is not supported")
    return args.checked(Float8Spec, strategy, **options)
