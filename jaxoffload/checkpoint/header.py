"""The header of a safetensors file, for checkpoints and exports. They write the rest."""

import json
from collections.abc import Mapping
from typing import NamedTuple

LENGTH_BYTES = 8  # Of the number with which the file begins.


class Entry(NamedTuple):
    """One tensor."""

    dtype: str  # As the format spells it.
    shape: tuple[int, ...]
    nbytes: int


def lay_out(
    entries: Mapping[str, Entry], alignment: int, metadata: Mapping[str, str] | None = None
) -> tuple[bytes, dict[str, int]]:
    """The header, and where each tensor begins in the file. They follow in order, with no gap."""
    table: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    starts, end = {}, 0
    for name, entry in entries.items():
        starts[name] = end
        end += entry.nbytes
        span = starts[name], end
        table[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": span}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-(LENGTH_BYTES + len(text)) % alignment)
    header = len(text).to_bytes(LENGTH_BYTES, "little") + text
    return header, {name: len(header) + start for name, start in starts.items()}
