"""Choosing a backend for a product, and remembering the choice."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import torch

from .. import hardware
from . import reference, scaled_mm, triton
from .product import Backend, Operands, Plan, Product, Recipe

BACKENDS: dict[str, Backend] = {"reference": reference, "scaled_mm": scaled_mm, "triton": triton}

_MOST_PLANS = 8192  # A server meets a new token count on most requests.
_plans: dict[Hashable, Callable[..., torch.Tensor]] = {}
_refused_by_torch: dict[Hashable, str] = {}


@dataclass(frozen=True)
class Explanation:
    """Which backend and kernel run a product, and why the others do not. Print it."""

    backend: str | None  # None if nothing can run it.
    kernel: str | None
    activations: str
    passed_over: dict[str, str]

    def __str__(self) -> str:
        choice = f"{self.backend}: {self.kernel}" if self.backend else "No backend can run this product."
        others = (f"  not {name}: {reason}" for name, reason in self.passed_over.items())
        return "\n".join([choice, f"  activations: {self.activations}", *others])


def _verdicts(product: Product) -> Iterator[tuple[str, str | None]]:
    """Every backend, fastest first, with its reason for not running the product."""
    config, device = product.recipe.mm_config, product.operands.weight.device
    forced = "reference" if config.emulate else config.backend
    if 0 in product.mnk:
        forced = "reference"  # There is nothing to multiply.
    order = ["triton", "scaled_mm"] if triton.is_faster(product) else ["scaled_mm", "triton"]
    for name in [*order, "reference"]:
        if forced is not None:
            yield name, BACKENDS[name].refusal(product) if name == forced else f"{forced} is required"
        elif (name == "reference") != (device.type == "cpu"):
            yield name, "it needs a GPU" if device.type == "cpu" else "off the CPU it is slow, and needs emulate=True"
        elif name == "scaled_mm" and (refused := _refused_by_torch.get(_layout_key(product.recipe, *product.operands))):
            yield name, refused
        else:
            yield name, BACKENDS[name].refusal(product)


def choose(product: Product) -> tuple[str | None, dict[str, str]]:
    """The backend that runs `product`, and the reason against each of the others."""
    verdicts = dict(_verdicts(product))
    chosen = next((name for name, reason in verdicts.items() if reason is None), None)
    return chosen, {name: reason or f"{chosen} is faster here" for name, reason in verdicts.items() if name != chosen}


def explain_product(product: Product, activations: str) -> Explanation:
    name, passed_over = choose(product)
    return Explanation(name, name and BACKENDS[name].plan(product).kernel, activations, passed_over)


def _layout_key(recipe: Recipe, *operands: torch.Tensor | None) -> Hashable:
    """Everything that a plan may depend on."""
    return recipe, *[t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15) for t in operands]


def multiply(recipe: Recipe, *operands: torch.Tensor | None) -> torch.Tensor:
    """x · weightᵀ + bias, for the fields of `Operands`."""
    key = _layout_key(recipe, *operands)
    run = _plans.get(key)
    if run is not None:
        return run(*operands)
    checked = _checked(Operands(*operands))  # type: ignore[arg-type]
    plan, out = _run_first(Product(recipe, checked, hardware.describe(checked.weight.device)), key)
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
        _refused_by_torch.clear()
    _plans[key] = plan.run
    return out


def _checked(operands: Operands) -> Operands:
    devices = {str(tensor.device) for tensor in operands if tensor is not None}
    if len(devices) > 1:
        raise RuntimeError(f"A product's operands are on {' and '.join(sorted(devices))}; move them to one device")
    return operands


def _run_first(product: Product, key: Hashable) -> tuple[Plan, torch.Tensor]:
    name, reasons = choose(product)
    if name is None:
        m, n, k = product.mnk
        lines = "".join(f"\n  {backend}: {reason}" for backend, reason in reasons.items())
        raise RuntimeError(f"No backend can multiply {m}×{k} activations by this {n}×{k} float8 weight:{lines}")
    plan = BACKENDS[name].plan(product)
    try:
        return plan, plan.run(*product.operands)
    except scaled_mm.Refused as refusal:  # What torch accepts varies with the card and the CUDA version.
        if product.recipe.mm_config.backend is not None:
            raise
        _refused_by_torch[key] = str(refusal)
    return _run_first(product, key)
