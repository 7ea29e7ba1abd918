"""A pass over Inductor's graph: products that share an input share its cast, and the work before it folds into that.

While torch.compile traces a product, its recipe gets a *mark*. The pass touches only marked products, so it leaves
exported programs and vLLM's graphs alone. The mark is a digest of our source, which Inductor's cache would not notice
otherwise.
"""

import dataclasses
import functools
import json
import logging
import operator
from collections import Counter
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from .. import _torch, ops
from ..core import hardware
from ..core.grid import WHOLE
from ..core.specs import ActivationSpec
from ..kernels.tiles import FEW_TOKENS
from ..ops.gemm.description import GemmRecipe, recipe_from_text
from ..ops.rows import tile_for
from .nodes import call, erase_unused, replace
from .regions import Region, only_cast, region_before
from .steps import width_of

aten = torch.ops.aten
logger = logging.getLogger(__name__)

_MARK = "may_fold"
_RESHAPES = (aten.view.default, aten.reshape.default)


def applies(x: torch.Tensor, recipe: GemmRecipe) -> bool:
    """Whether torch.compile is tracing a product whose cast may move out of it.

    With few tokens it stays, since the product reads its weight while its own cast runs. Static scales belong to one
    layer, and how MX codes are handed over depends on the backend.
    """
    if not _torch.is_functional(x) or _torch.current_compilation() is None or torch.compiler.is_exporting():
        return False
    cast, x_axes = recipe.cast, recipe.x_axes
    if cast is None or x_axes is None or cast.is_static or cast.mx_rule or x_axes[1].offset or x.dim() != 2:
        return False
    if cast.token_block != 1 and (cast.token_block, cast.k_block) != (WHOLE, WHOLE):
        return False
    # Only its own cast gives the block mode of `_scaled_mm` the multiple of four tokens that it needs.
    takes_codes = cast.k_block == WHOLE or recipe.mm_config.backend != "scaled_mm"
    return takes_codes and (_torch.traced_size(x.shape[0]) or 0) > FEW_TOKENS


def marked(recipe: GemmRecipe, digest: bytes) -> str:
    _join_inductor()
    return json.dumps(json.loads(recipe.to_text()) | {_MARK: digest.hex()[:16]})


@functools.cache
def _join_inductor() -> None:
    _torch.add_inductor_pass(ops.linear, _fold_and_log)


def _fold_and_log(graph: Graph) -> None:
    if counts := fold_(graph):
        logger.info("Products in this graph: %s", "; ".join(f"{count} {fate}" for fate, count in counts.items()))


def fold_(graph: Graph) -> Counter[str]:
    """Removes every mark, and returns how many of the marked products met each fate."""
    waiting = dict.fromkeys(
        node for node in graph.find_nodes(op="call_function", target=ops.linear) if _is_marked(node)
    )
    if waiting and any("stream" in node.meta.get("custom", ()) for node in graph.nodes):
        return Counter({_leave(list(waiting)): len(waiting)})  # Work that moved would escape the user's waits.
    counts: Counter[str] = Counter()
    while waiting:
        first = next(iter(waiting))
        root = _before_reshapes(first.all_input_nodes[0])
        products = sorted(node for node in waiting if _share_a_cast(node, first, root))
        counts[_fold(root, products)] += len(products)
        for product in products:
            del waiting[product]
    return counts


def _is_marked(product: Node) -> bool:
    return _MARK in str(product.args[-1])


def _recipe(product: Node) -> GemmRecipe:
    return recipe_from_text(str(product.args[-1]))


def _before_reshapes(x: Node) -> Node:
    while x.target in _RESHAPES and width_of(x) and width_of(x) == width_of(x.all_input_nodes[0]):
        x = x.all_input_nodes[0]
    return x


def _share_a_cast(product: Node, other: Node, root: Node) -> bool:
    return _recipe(product).cast == _recipe(other).cast and _before_reshapes(product.all_input_nodes[0]) is root


def _readers(node: Node, products: list[Node]) -> Iterator[Node]:
    """The products, and the reshapes that lead only to them."""
    for user in node.users:
        below = set(_readers(user, products)) if user.target in _RESHAPES else set()
        if user in products or (below and below.issuperset(user.users)):
            yield from (user, *below)


def _fold(root: Node, products: list[Node]) -> str:
    x = products[0].all_input_nodes[0]
    cast: ActivationSpec = _recipe(products[0]).cast  # type: ignore[assignment]
    cast = dataclasses.replace(cast, dtype=hardware.dtype_on(x.meta["val"].device, cast.dtype))
    region = region_before(root, set(_readers(root, products)), cast) if width_of(root) else None
    if region and tile_for(region.program):
        _rewrite(region, root.next, products)
        return "with work folded into their cast"
    if len(products) > 1 and width_of(x):
        _rewrite(only_cast(x, cast), products[0], products)
        return "with a shared cast"
    return _leave(products)


def _leave(products: list[Node]) -> str:
    for product in products:
        product.update_arg(len(product.args) - 1, _recipe(product).to_text())
    return "with a cast of their own"


def _rewrite(region: Region, before: Node, products: list[Node]) -> None:
    graph, text = before.graph, region.program.to_text()
    examples = [node.meta["val"] for node in region.inputs]
    dense = [product.all_input_nodes[0] for product in products]
    for x in (*examples, *(node.meta["val"] for node in dense)):
        int(x.shape[-1] if x.dim() else 1)  # The program holds the widths, so this guards one that is symbolic.
    with graph.inserting_before(before), examples[0].fake_mode:
        shared = graph.call_function(ops.cast_rows, (region.inputs, text))
        shared.meta["val"] = ops.cast_rows(examples, text)
        results = [graph.call_function(operator.getitem, (shared, i)) for i in range(len(shared.meta["val"]))]
    for result, example in zip(results, shared.meta["val"], strict=True):
        result.meta["val"] = example
    codes, scales, *kept = results
    for old, new in zip(region.kept, kept, strict=True):
        old.replace_all_uses_with(new)
    later = set(kept)
    for node in region.span:  # Whatever reads a kept value must now follow the cast.
        if not later.isdisjoint(node.all_input_nodes):
            later.add(node)
            before.prepend(node)
    for product in products:
        text = _recipe(product)._replace(cast=None).to_text()
        replace(product, call(product, ops.linear, codes, scales, *product.args[2:-1], text, like=product))
    erase_unused([*dense, *region.kept])
