"""Opening an image so that levels can be added to it, and refusing an image that cannot take any."""

from __future__ import annotations

from volproc.errors import InputError
from volproc.graph.origin import FilledOrigin, InputOrigin, Origin, OutputOrigin
from volproc.graph.volume import Volume
from volproc.storage.fs import paths
from volproc.storage.options import Storage
from volproc.storage.readers.opening import open_levels
from volproc.storage.zarr_n5 import containers
from volproc.storage.zarr_n5.added_levels import AddedLevels, Image
from volproc.storage.zarr_n5.array_reader import ChunkedReader
from volproc.storage.zarr_n5.image_output import ImageOutput

_REMEDY = "give an output for the pyramid"


def open_in_place(source: Volume, storage: Storage) -> tuple[Origin, AddedLevels]:
    """Return the own levels of the image that `source` shows, and the output for the levels after them.

    An image's own levels are those that were not added in place. They are never rewritten.
    """
    _check_is_whole_image(source)
    origin = source.origin
    if isinstance(origin, OutputOrigin) and origin.base is not None:  # what `vp.pyramid` returned
        origin = origin.base
    if isinstance(origin.output, ImageOutput):  # the result of an operation, which may not be stored yet
        output = origin.output
        return origin, _output_for_levels(output.path, output, storage, is_bare_array=output.bare)

    reader = origin.open(0)
    if not isinstance(reader, ChunkedReader):
        raise InputError(f"levels can be added only to Zarr and N5, not to {source}; {_REMEDY}")
    if reader.flipped_axes:
        raise InputError(f"levels cannot be added to {source}, which has a negative scale; {_REMEDY}")
    is_bare_array = reader.path == reader.location
    added = _output_for_levels(str(reader.path), reader, storage, is_bare_array=is_bare_array)
    own_levels = _open_own_levels(reader, added)
    if isinstance(origin, FilledOrigin):
        own_levels = FilledOrigin(own_levels, origin.operation)
    return own_levels, added


def _check_is_whole_image(source: Volume) -> None:
    options = [option for view in source.views for option in view.options()]
    selections = [option for option in options if option in ("channel", "time", "roi")]
    if source.level:
        selections.append("level")
    if selections:
        raise InputError(
            f"levels are added to the whole of {source}; leave out {selections[0]}=, or {_REMEDY}"
        )


def _output_for_levels(path: str, image: Image, storage: Storage, *, is_bare_array: bool) -> AddedLevels:
    """Return the output in the group at `path`, or for an array named s0, in the group that holds it."""
    group = path
    if is_bare_array:
        if paths.name(path) != "s0" or containers.outermost(path) == path:
            raise InputError(
                f"{path} is a bare array, with no group to hold levels; move it to {path}/s0, or {_REMEDY}"
            )
        group = path.removesuffix("/s0")
    kind = image.kind
    wanted_kind = ImageOutput(group, storage).kind if storage.format else kind
    if wanted_kind != kind or (storage.shards and kind != "zarr3"):
        raise InputError(f"added levels take the format of {path}; leave out format and shards, or {_REMEDY}")
    return AddedLevels(group, image, storage.codec)


def _open_own_levels(reader: ChunkedReader, added: AddedLevels) -> InputOrigin:
    """Open the stored image again, as its file describes it, and without any levels that were added."""
    path = reader.path
    if reader.level:
        raise InputError(f"{reader.location} is level {reader.level}; name the image, {path}, or {_REMEDY}")
    levels = open_levels(added.path, recalibrated=True)
    own_count = len(added.own_names())
    if len(levels) < own_count:
        raise InputError(f"level {len(levels)} of {path} cannot be read; mend it, or {_REMEDY}")
    if any(each.stored_axes != reader.meta.axes for each in (reader, *levels)):
        raise InputError(
            f"levels are added only to axes that the file states in the order tczyx, but {path} is read as "
            f"{reader.stored_axes} and states {levels[0].stored_axes}; {_REMEDY}"
        )
    return InputOrigin(levels[:own_count])
