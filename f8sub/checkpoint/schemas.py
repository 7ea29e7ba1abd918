"""The JSON that lists a folder's tensors. msgspec checks it while parsing, four times as fast as `json` and a loop."""

from typing import Annotated

from msgspec import Meta, MsgspecError, Raw, Struct, convert
from msgspec import ValidationError as ValidationError
from msgspec.json import Decoder

from .limits import MOST_DIMENSIONS

_Count = Annotated[int, Meta(ge=0, lt=1 << 48)]


class Entry(Struct, forbid_unknown_fields=True, gc=False):
    dtype: str
    shape: Annotated[tuple[_Count, ...], Meta(max_length=MOST_DIMENSIONS)]
    data_offsets: tuple[_Count, _Count]


class IndexFile(Struct):
    weight_map: Raw


ERRORS = ValueError, MsgspecError, RecursionError
ENTRIES, METADATA = Decoder(dict[str, Entry]), Decoder(dict[str, str] | None)
ANY_ENTRY = b'{"dtype":"","shape":[],"data_offsets":[0,0]}'
INDEX, PLACES = Decoder(IndexFile), Decoder(dict[str, str])


def fault_of(entry: object) -> str | None:
    """What is wrong with an entry that `json` has parsed."""
    try:
        convert(entry, Entry)
    except ERRORS as error:
        return str(error)
    return None
