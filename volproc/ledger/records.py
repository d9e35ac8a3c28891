"""Block records as bytes. Arrays stay raw, since neither database stores 2**63, and nothing is pickled."""

from __future__ import annotations

import json
import math
import struct
from typing import Any

import numpy as np

from volproc.errors import VolprocError

BlockRecord = dict[str, Any]
LIMIT = 2**29
_LENGTH = struct.Struct("<I")


def encode(record: BlockRecord) -> bytes:
    """A length, a JSON header of that length, then the arrays' bytes."""
    if not isinstance(record, dict):
        raise VolprocError(
            f"a block function returns a dict or None, not a {type(record).__name__}; "
            "voxels are stored with block.write"
        )
    arrays = {key: value for key, value in record.items() if isinstance(value, np.ndarray)}
    if odd := [key for key, array in arrays.items() if array.dtype.kind not in "biuf"]:
        raise VolprocError(f"the block record's array {odd[0]!r} does not hold numbers")
    if (size := sum(array.nbytes for array in arrays.values())) > LIMIT:
        raise VolprocError(
            f"a block record of {size} bytes is over the limit of {LIMIT}; use a smaller block"
        )
    values = {key: value for key, value in record.items() if key not in arrays}
    layout = [(key, array.dtype.str, array.shape) for key, array in arrays.items()]
    header = json.dumps([values, layout], default=_plain, separators=(",", ":")).encode()
    return b"".join([_LENGTH.pack(len(header)), header, *(array.tobytes() for array in arrays.values())])


def decode(data: bytes) -> BlockRecord:
    """The record. Its arrays are read-only."""
    at = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    record, layout = json.loads(data[_LENGTH.size : at])
    for key, dtype, shape in layout:
        record[key] = np.frombuffer(data, dtype, math.prod(shape), at).reshape(shape)
        at += record[key].nbytes
    return record


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise VolprocError(f"a block record holds arrays and JSON values, not a {type(value).__name__}")
