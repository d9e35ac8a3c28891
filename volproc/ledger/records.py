"""Turning a block's record into bytes, and back.

A record is a dict of numeric arrays and JSON values. Its encoded form has three parts:

1. The length of the header, in 4 bytes.
2. The header, as JSON: the values that are not arrays, then the key, type and shape of each array.
3. The raw bytes of the arrays, in that order.

Arrays stay raw because neither database can store an integer as large as 2**63, and labels can be. Nothing
is pickled, so reading a record never runs code.
"""

from __future__ import annotations

import json
import math
import struct
from typing import Any

import numpy as np

from volproc.errors import VolprocError

BlockRecord = dict[str, Any]

_MAX_ARRAY_BYTES = 2**29  # for all the arrays of a record together
_HEADER_LENGTH = struct.Struct("<I")


def encode(record: BlockRecord) -> bytes:
    """Return a record as bytes. Raise `VolprocError` if it holds something that cannot be stored."""
    if not isinstance(record, dict):
        raise VolprocError(
            f"a block function returns a dict or None, not a {type(record).__name__}; "
            "voxels are stored with block.write"
        )
    arrays = {key: value for key, value in record.items() if isinstance(value, np.ndarray)}
    for key, array in arrays.items():
        if array.dtype.kind not in "biuf":  # bool, signed, unsigned or float
            raise VolprocError(f"the block record's array {key!r} does not hold numbers")
    size = sum(array.nbytes for array in arrays.values())
    if size > _MAX_ARRAY_BYTES:
        raise VolprocError(
            f"a block record of {size} bytes is over the limit of {_MAX_ARRAY_BYTES}; use a smaller block"
        )

    values = {key: value for key, value in record.items() if key not in arrays}
    array_headers = [(key, array.dtype.str, array.shape) for key, array in arrays.items()]
    header = json.dumps([values, array_headers], default=_numpy_to_json, separators=(",", ":")).encode()
    array_bytes = [array.tobytes() for array in arrays.values()]
    return b"".join([_HEADER_LENGTH.pack(len(header)), header, *array_bytes])


def decode(data: bytes) -> BlockRecord:
    """Return the record that `encode` turned into `data`. Its arrays are read-only."""
    (header_length,) = _HEADER_LENGTH.unpack_from(data)
    offset = _HEADER_LENGTH.size + header_length
    record, array_headers = json.loads(data[_HEADER_LENGTH.size : offset])
    for key, dtype, shape in array_headers:
        array = np.frombuffer(data, dtype, count=math.prod(shape), offset=offset)
        record[key] = array.reshape(shape)
        offset += array.nbytes
    return record


def _numpy_to_json(value: Any) -> Any:
    """Convert a numpy number, or an array inside a list or a dict, to something that JSON can hold."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise VolprocError(f"a block record holds arrays and JSON values, not a {type(value).__name__}")
