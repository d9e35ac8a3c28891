"""The files in which a block leaves arrays for later stages."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.segmentation.fragments import compact
from volproc.errors import VolprocError
from volproc.ledger.records import decode, encode
from volproc.storage.fs.atomic import write_bytes


@dataclass(frozen=True)
class BlockFiles:
    """One file for each block: a block record of arrays of counts, each compressed by itself."""

    folder: Path

    def write(self, index: int, arrays: Mapping[str, NDArray[Any]]) -> None:
        record: dict[str, Any] = {"layout": {}}
        for name, array in zip(arrays, map(compact, arrays.values()), strict=True):
            record["layout"][name] = array.dtype.str, array.shape
            record[name] = np.frombuffer(zlib.compress(array.tobytes(), 1), np.uint8)
        path = self._path(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, encode(record))

    def read(self, index: int, *names: str) -> list[NDArray[Any]]:
        path = self._path(index)
        try:
            record = decode(path.read_bytes())
            parts = [(zlib.decompress(record[name]), record["layout"][name]) for name in names]
        except (FileNotFoundError, KeyError, ValueError, struct.error, zlib.error) as error:
            raise VolprocError(f"{path} is missing or damaged; start again with overwrite=True") from error
        return [np.frombuffer(data, dtype).reshape(shape) for data, (dtype, shape) in parts]

    def _path(self, index: int) -> Path:
        return self.folder / str(index // 1000) / str(index)  # huge folders are slow on shared disks
