"""How a command tells its user of progress and of mistakes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..core.quiet import quietly

Progress = Callable[[str], None]


class UsageError(Exception):
    """Something that the user can put right. The message is all that they need to see."""


@contextmanager
def loading(what: str, advice: str = "") -> Iterator[None]:
    """transformers and its helpers raise many kinds of error for a wrong name or a damaged file."""
    try:
        with quietly():
            yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].strip()
        # A line that only introduces a list says nothing by itself, and the hub's instructions come in later lines.
        if not cause or cause.endswith(":") or isinstance(error, OSError):
            cause = " ".join(str(error).split()) or type(error).__name__
        raise UsageError(f"cannot load {what}: {cause.removesuffix('.') if advice else cause}{advice}") from error
