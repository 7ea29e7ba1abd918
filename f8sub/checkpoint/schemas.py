"""The JSON that lists a folder's tensors. msgspec checks it while parsing, four times as fast as `json` and a loop."""

import re
from typing import Annotated

from msgspec import Meta, MsgspecError, Raw, Struct
from msgspec.json import Decoder

from .limits import MOST_DIMENSIONS

_Count = Annotated[int, Meta(ge=0, lt=1 << 48)]


class Entry(Struct, forbid_unknown_fields=True, gc=False):
    dtype: str
    shape: Annotated[tuple[_Count, ...], Meta(max_length=MOST_DIMENSIONS)]
    data_offsets: tuple[_Count, _Count]


class Index(Struct):
    weight_map: Raw


ERRORS = MsgspecError, UnicodeDecodeError, RecursionError
# A header has its metadata among its entries, so it is first cut into pieces.
PIECES, METADATA = Decoder(dict[str, Raw]), Decoder(dict[str, str] | None)
ENTRY, ENTRIES = Decoder(Entry), Decoder(list[Entry])
INDEX, PLACES = Decoder(Index), Decoder(dict[str, str])
BETWEEN_ENTRIES = re.compile(rb'"\s*,')
