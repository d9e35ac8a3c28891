"""What the readers of microscopes' files share: naming the images of a file, and stopped acquisitions."""

from __future__ import annotations

import functools
import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

from volproc.errors import InputError
from volproc.storage.file_metadata import MOST_LISTED_IMAGES, OpenOptions, several_images_error
from volproc.storage.fs import paths

T = TypeVar("T")
Plane = tuple[int, int, int]  # its t, c and z

_MOST_CACHED_FILES = 64


def usable_names(stated: Sequence[str | None]) -> list[str]:
    """Return the names that a file gives its images if they can end a path, and else their numbers."""
    names = [(name or "").strip() for name in stated]
    is_usable = [not name.isdecimal() and {"", ".", ".."}.isdisjoint(name.split("/")) for name in names]
    if all(is_usable) and len(set(names)) == len(names):
        return names
    return [str(number) for number in range(len(names))]


def choose_image(names: Sequence[str], file: str, image_name: str) -> int:
    """Return the place in `names` of the image that the user chose by its name, or by that place.

    The names of a mosaic's tiles may be MOSAIC/TILE. An empty `image_name` chooses the only image.
    """
    if not names:
        raise InputError(f"{file} holds no image")
    if image_name in names:
        return names.index(image_name)
    if image_name.isdecimal() and int(image_name) < len(names):
        return int(image_name)
    prefix = f"{image_name}/" if image_name else ""
    inside = [name for name in names if name.startswith(prefix)]
    if len(inside) == 1:
        return names.index(inside[0])
    if inside:
        raise InputError(f"{several_images_error(file, inside)}. The tiles of a mosaic are for vp.open_tiles")
    listing = ", ".join(names[:MOST_LISTED_IMAGES])
    raise InputError(f"{file} has no image {image_name}; it has {len(names)}: {listing}")


def unnamed_axis_error(path: str, axis: str, length: int) -> InputError:
    """Return the error for an axis such as the angle or the wavelength, which must never pass for z."""
    return InputError(
        f"{path} has {length} steps along the axis {axis}, and volproc knows only time, channels, z, y and "
        "x; save each step as an image of its own"
    )


def whole_lengths(
    present: Collection[Plane], planned: Mapping[str, int], path: str, options: OpenOptions
) -> dict[str, int]:
    """Return the lengths along t, c and z of the part that is whole, if an acquisition was stopped.

    Planes that are missing in any other way get a warning, and reading one of them is an error.
    """
    lengths = {axis: planned.get(axis, 1) for axis in "tcz"}
    total = math.prod(lengths.values())
    if len(present) >= total:
        return lengths
    axis, steps = ("t", "time points") if lengths["t"] > 1 else ("z", "slices")
    counts = Counter(plane["tcz".index(axis)] for plane in present)
    whole = next(step for step in range(lengths[axis]) if counts[step] < total // lengths[axis])
    if whole > 0 and max(counts) <= whole:
        options.warnings.append(stopped_warning(path, whole, lengths[axis], steps))
        return lengths | {axis: whole}
    options.warnings.append(
        f"{path} has only {len(present):,} of its {total:,} planes, and the others cannot be read; "
        "pick a whole part with channel=, time= or roi="
    )
    return lengths


def stopped_warning(path: str, whole: int, planned: int, steps: str = "time points") -> str:
    return f"{path} is incomplete, so only the first {whole} of its {planned} {steps} are read"


def missing_plane_error(path: str, plane: Plane) -> InputError:
    time, channel, z = plane
    return InputError(f"{path} is incomplete: it has no plane at time {time}, channel {channel}, z {z}")


def cached_by_file(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Keep what `parse` returns for the most recent local files, since each tile of a mosaic asks for it.

    Nothing is reused after the file has changed, or in a forked process, which shares the file's position.
    """

    @functools.lru_cache(_MOST_CACHED_FILES)
    def parse_version(file: str, version: tuple[int, ...]) -> T:
        return parse(file)

    def cached(file: str) -> T:
        if paths.is_remote(file):
            return parse(file)
        status = os.stat(file)
        return parse_version(file, (status.st_ino, status.st_size, status.st_ctime_ns, os.getpid()))

    return cached
