"""Arrays of numbers that are kept with an output, such as the bounding boxes of its objects.

Each is an ordinary array in a group inside the output, so any Zarr or N5 reader can list and read it.
"""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from volproc.errors import InputError
from volproc.storage.file_metadata import ArrayLayout
from volproc.storage.fs import kvstore, outages
from volproc.storage.zarr_n5 import nodes
from volproc.storage.zarr_n5.deleting import TABLES_GROUP, delete_array
from volproc.storage.zarr_n5.metadata import arrays
from volproc.storage.zarr_n5.nodes import Node

_FORMAT = 1
_ROWS_PER_CHUNK = 2**18


@outages.waits
def write(output_path: str, kind: str, name: str, table: NDArray[Any], codec: str) -> None:
    """Store a table, in place of any earlier one of that name."""
    path = f"{output_path}/{TABLES_GROUP}/{name}"
    rows_per_chunk = max(min(len(table), _ROWS_PER_CHUNK), 1)
    layout = ArrayLayout(table.shape, table.dtype, chunks=(rows_per_chunk, *table.shape[1:]))

    nodes.update_attributes(f"{output_path}/{TABLES_GROUP}", kind, {})  # creates the group if it is missing
    delete_array(path)
    metadata = arrays.new_metadata(kind, layout, codec)
    try:
        kvstore.open_array(path, kind, metadata).write(table).result()
    except ValueError as error:
        raise kvstore.translate_error(error, "write", path) from error
    # This comes last, because it marks the table as finished.
    nodes.write_node(Node(path, kind, {"format": _FORMAT}, metadata))


@outages.waits
def read(output_path: str, name: str) -> NDArray[Any] | None:
    """Return a table, or None if it is missing or unfinished."""
    node = nodes.read_node(f"{output_path}/{TABLES_GROUP}/{name}")
    if node is None or "format" not in node.attributes:
        return None
    if node.attributes["format"] != _FORMAT:
        raise InputError(f"{node.path} has format {node.attributes['format']!r}: upgrade volproc")
    try:
        return kvstore.open_array(node.path, node.kind).read().result()
    except ValueError as error:
        raise kvstore.translate_error(error, "read", node.path) from error
