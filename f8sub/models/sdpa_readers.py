"""Finding the modules whose code asks whether its attention implementation is "sdpa".

Under our implementation's name, such code would take the branch of another implementation, and raise no error.
"""

import ast
import functools
import inspect
from collections.abc import Iterator
from tokenize import TokenError
from types import FunctionType, ModuleType

from torch import nn

_NAME = "sdpa"
_NOT_MODEL_CODE = ("torch.", "f8sub.")


def may_ask_for_sdpa(module: nn.Module) -> bool:
    """Whether the name is in its methods, or in what they use. `__init__` has run under that name, and is left out."""
    has_config = "config" in vars(module)
    return _class_may_ask(type(module), has_config)  # type: ignore[arg-type]  # A class is hashable.


@functools.cache
def _class_may_ask(kind: type, has_config: bool) -> bool:
    bases = [base for base in kind.__mro__ if _is_model_class(base)]
    members = [member for base in bases for name, member in vars(base).items() if name != "__init__"]
    waiting = [_unwrapped(member) for member in members]
    if has_config and any(_is_model_function(method) and _used_by(method) is None for method in waiting):
        return True
    seen: set[object] = set()
    while waiting:
        if _holds_name(value := waiting.pop()):
            return True
        if _is_model_function(value) and value not in seen:
            seen.add(value)
            waiting += _used_by(value) or ()
    return False


def _is_model_class(kind: type) -> bool:
    """transformers' own base classes look implementations up in its tables."""
    is_base = kind.__module__.startswith("transformers.") and not kind.__module__.startswith("transformers.models.")
    return not is_base and not kind.__module__.startswith(_NOT_MODEL_CODE)


def _is_model_function(value: object) -> bool:
    return isinstance(value, FunctionType) and not str(value.__module__).startswith(_NOT_MODEL_CODE)


def _unwrapped(value: object) -> object:
    value = value.fget if isinstance(value, property) else value
    is_function = callable(value) and not isinstance(value, type) or isinstance(value, classmethod)
    return inspect.unwrap(value) if is_function else value  # type: ignore[arg-type]


def _holds_name(value: object) -> bool:
    items = value if type(value) in (tuple, list, set, frozenset, dict) else [value]
    return any(isinstance(item, str) and item == _NAME for item in items)  # type: ignore[attr-defined]


@functools.cache
def _used_by(function: FunctionType) -> tuple[object, ...] | None:
    """The constants and the global values that it names. None if it has no source."""
    try:
        source = inspect.getsource(function)
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError, TokenError):
        return None
    return tuple(_unwrapped(_value_of(node, function.__globals__)) for node in _asking_parts(tree))


def _asking_parts(node: ast.AST) -> Iterator[ast.AST]:
    """A string that is assigned, passed by keyword or used as a key chooses an implementation, and asks nothing."""
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.Constant) and isinstance(node, ast.Assign | ast.keyword | ast.Subscript)):
            yield from (child, *_asking_parts(child))


def _value_of(node: ast.AST, names: dict[str, object]) -> object:
    if isinstance(node, ast.Attribute) and isinstance(owner := _value_of(node.value, names), ModuleType):
        return vars(owner).get(node.attr)
    if isinstance(node, ast.Name):
        return names.get(node.id)
    return node.value if isinstance(node, ast.Constant) else None
