"""Listing the images at a path, without opening them."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from volproc.errors import InputError
from volproc.storage.collections import plate_files
from volproc.storage.fs import paths
from volproc.storage.readers import formats
from volproc.storage.readers.opening import image_names, is_glob
from volproc.storage.zarr_n5 import images, nodes, plates
from volproc.storage.zarr_n5.manifests import MANIFEST_KEY
from volproc.storage.zarr_n5.plates import Plate

_STORE_SUFFIXES = (".zarr", ".n5")
_SUFFIX = re.compile(r"(\.ome)?\.[A-Za-z][A-Za-z0-9]*$", re.IGNORECASE)


@dataclass(frozen=True)
class FoundImages:
    """The images at one place."""

    place: str | None  # the plate, container or folder that holds them all, if any does
    sources: dict[str, Any]  # by the name of each image, what `vp.open` takes
    plate: Plate | None = None
    pattern: str | None = None  # what `vp.open` needs to arrange the files of one image
    unreadable: dict[str, str] = field(default_factory=dict)  # by name, why there is no source


def find_images(source: str | os.PathLike[str], pattern: str | None) -> FoundImages:
    """Return the images in a plate, a file, a container or a folder, or those that match a glob."""
    path = paths.absolute(source)
    if is_glob(path):
        fixed_folder = next(filter(os.path.isdir, paths.ancestors(path)), None)
        return found_in(_matches(path), pattern, fixed_folder)
    if formats.split(path) is None and images.find_node(path) is None:
        return _in_folder(path, pattern)

    plate = None if formats.split(path) else plates.read(path)
    if plate is not None:
        sources = {name: f"{path}/{name}" for name in plate.fields}
        return FoundImages(path, sources, plate, pattern, plate.unreadable)
    members = [f"{path}/{name}" for name in image_names(path)]
    if not members:
        return found_in([path], pattern)
    return FoundImages(path, _by_name(members, _names_below(path, members)), pattern=pattern)


def found_in(image_paths: Sequence[str], pattern: str | None, place: str | None = None) -> FoundImages:
    """Return the images at these paths, named by their stems. Where stems repeat, the folders count too."""
    place = place or paths.shared_folder(image_paths)
    if pattern is not None and plate_files.names_wells(pattern):
        fields = plate_files.group(image_paths, pattern)
        return FoundImages(place, fields, Plate.of_names(fields), plate_files.within_field(pattern))
    names = [stem(path) for path in image_paths]
    if len(set(names)) < len(names):
        names = _without_common_ending(_names_below(place, image_paths))
    return FoundImages(place, _by_name(image_paths, names), Plate.of_names(names), pattern)


def stem(path: str) -> str:
    """Return the name of a file or store without a suffix such as .tif or .ome.zarr."""
    return _without_suffix(paths.name(path))


def is_plate_of_several(source: object) -> bool:
    """Return whether `source` is the path of a plate with more than one field."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = paths.absolute(source)
    plate = None if formats.split(path) else plates.read(path)
    return plate is not None and len(plate.fields) + len(plate.unreadable) > 1


def _in_folder(folder: str, pattern: str | None) -> FoundImages:
    """A folder's images are its files and stores. If it has none, they are in its folders."""
    entries = _visible_entries(folder)
    found = _without_results(list(filter(_is_file_or_store, entries)))
    if found:
        return found_in(found, pattern, folder)
    found = [image for entry in entries if os.path.isdir(entry) for image in _images_below(entry)]
    if not found:
        exists = os.path.isdir(folder) or entries
        raise InputError(f"{folder} holds no image" if exists else f"{folder} does not exist")
    if pattern is not None and plate_files.names_wells(pattern):
        files = [
            file for image in found for file in _visible_entries(image) if formats.has_image_suffix(file)
        ]
        return found_in(files, pattern, folder)
    names = _names_below(folder, found)
    return FoundImages(folder, _by_name(found, names), Plate.of_names(names), pattern)


def _images_below(folder: str) -> Iterator[str]:
    """Yield the stores in a folder, at any depth. A folder of image files is one image, of slices."""
    entries = _visible_entries(folder)
    if any(map(formats.has_image_suffix, entries)):
        yield folder
        return
    for entry in entries:
        if entry.lower().endswith(_STORE_SUFFIXES):
            yield entry
        elif os.path.isdir(entry) and not os.path.islink(entry):
            yield from _images_below(entry)


def _matches(pattern: str) -> list[str]:
    """Return the images that match a path with wildcards, in natural order."""
    if paths.is_remote(pattern):
        folder, _, name = pattern.rpartition("/")
        entries = _visible_entries(folder)
        matches = [entry for entry in entries if fnmatch.fnmatch(paths.name(entry), name)]
    else:
        # The folders that exist may have brackets in their names, which are no wildcards.
        existing = next(filter(os.path.isdir, paths.ancestors(pattern)), "")
        matches = glob.glob(glob.escape(existing) + pattern.removeprefix(existing), recursive=True)
    matches = [path.rstrip("/") for path in matches if not _is_hidden(path)]
    found = list(filter(_is_file_or_store, matches)) or list(filter(os.path.isdir, matches))
    if not found:
        raise InputError(f"no image matches {pattern}")
    return sorted(_without_results(found), key=paths.natural_key)


def _without_results(image_paths: list[str]) -> list[str]:
    """Leave out what a run on these images has written beside them, or the next run would read that too."""
    names = set(map(paths.name, image_paths))

    def is_result(path: str) -> bool:
        node = nodes.read_node(path) if path.lower().endswith(_STORE_SUFFIXES) else None
        manifest = (node and node.attributes.get(MANIFEST_KEY)) or {}
        if not manifest.get("collection"):
            return False
        source_name = paths.name(manifest["inputs"].get("source") or "")
        return source_name != paths.name(path) and source_name in names

    return [path for path in image_paths if not is_result(path)]


def _visible_entries(folder: str) -> list[str]:
    entries = [f"{folder}/{name}" for name in sorted(paths.entries(folder), key=paths.natural_key)]
    return [entry for entry in entries if not _is_hidden(entry)]


def _is_hidden(path: str) -> bool:
    return paths.name(path).startswith(".") or path.endswith(".volproc")


def _is_file_or_store(path: str) -> bool:
    return formats.has_image_suffix(path) or path.lower().endswith(_STORE_SUFFIXES)


def _names_below(place: str, image_paths: Sequence[str]) -> list[str]:
    return [_without_suffix(path.removeprefix(place).strip("/")) for path in image_paths]


def _without_common_ending(names: list[str]) -> list[str]:
    """Make B/03/0 of B/03/0/labels/nuclei, so that labels have the names of their images."""
    parts = [name.split("/") for name in names]
    while all(len(each) > 1 for each in parts) and len({each[-1] for each in parts}) == 1:
        is_field = Plate.of_names(["/".join(each) for each in parts]) is not None
        if is_field:
            break
        parts = [each[:-1] for each in parts]
    return ["/".join(each) for each in parts]


def _without_suffix(name: str) -> str:
    return _SUFFIX.sub("", name) if _is_file_or_store(name) else name


def _by_name(image_paths: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    [(commonest, count)] = Counter(names).most_common(1)
    if count > 1:
        first, second, *_ = (path for path, name in zip(image_paths, names, strict=True) if name == commonest)
        raise InputError(
            f"{first} and {second} would both be the image {commonest!r}; choose with a glob, or rename one"
        )
    return dict(zip(names, image_paths, strict=True))
