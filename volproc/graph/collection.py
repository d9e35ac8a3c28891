"""Collections of images, and `open_images`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from volproc.errors import InputError
from volproc.graph.opening import open
from volproc.graph.origin import InputOrigin
from volproc.graph.volume import Volume
from volproc.storage.collections.finding import FoundImages, find_images, found_in, stem
from volproc.storage.fs import paths
from volproc.storage.readers.opening import image_names
from volproc.storage.zarr_n5.plates import Plate
from volproc.text import counted


class Collection(Mapping[str, Volume]):
    """Many images: an ordered mapping from names to volumes, as `vp.open_images` returns it.

    An operation takes a collection in place of a volume, and then returns one. An image that cannot be read
    keeps its name here. Looking it up raises `InputError`, and a run reports it after computing the others.

    Notes
    -----
    The `out` of an operation says where each image's result goes. ``{name}`` in it stands for the image's
    name, and a leading ``{path}`` for its path. Any other `out` becomes a plate if the collection is one, and
    otherwise a folder of NAME.ome.zarr. A table is one file for all images.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> images = vp.open_images({"small": np.eye(3, dtype="uint8"), "large": np.eye(9, dtype="uint8")})
    >>> copies = vp.convert(images, "copies")
    >>> report = vp.run(copies, workers=0, progress=False)
    >>> list(copies), copies["large"].shape
    (['small', 'large'], (9, 9))
    """

    def __init__(self, images: Mapping[str, Volume | str], place: str | None, plate: Plate | None) -> None:
        # What follows is for volproc's own operations.
        self.volumes = {name: image for name, image in images.items() if not isinstance(image, str)}
        self.failures = {name: why for name, why in images.items() if isinstance(why, str)}
        self.place = place  # the plate, container or folder that holds the images
        self.plate = plate
        self._names = dict.fromkeys(images)

    def __getitem__(self, name: str) -> Volume:
        if name in self.failures:
            raise InputError(self.failures[name])
        return self.volumes[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __str__(self) -> str:
        return self.place or "the collection"

    def __repr__(self) -> str:
        return f"<Collection {self}: {counted(len(self), 'image')}>"


def open_images(source: Any, **open_options: Any) -> Collection:
    """Open many images without reading their voxels.

    Parameters
    ----------
    source : path, URL, list, dict or Collection
        An OME-Zarr plate, a file or container of several images, a folder, or a glob. Or a list or dict of
        anything that `vp.open` takes. A field of a plate is named by its path, such as "B/03/0", and a file
        by its stem. A dict with names like those of fields is a plate. Results of volproc that lie beside the
        images are left out.
    **open_options
        The options of `vp.open`, such as `channel`, for each image. A `pattern` with `{well}` and `{field}`
        groups the files of a folder into a plate, as in "_{well}_s{field}_w{c}".

    Returns
    -------
    Collection
        The images by name. They may differ in shape.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> for name in ("B03_s1", "B03_s2", "C04_s1"):
    ...     np.save(f"{name}.npy", np.zeros((8, 8), "uint16"))
    >>> list(vp.open_images("*_s1.npy"))
    ['B03_s1', 'C04_s1']
    >>> list(vp.open_images("*_s?.npy", pattern="{well}_s{field}"))
    ['B/03/1', 'B/03/2', 'C/04/1']
    """
    found = _find(source, open_options.get("pattern"))
    options = open_options | {"pattern": found.pattern}
    images: dict[str, Volume | str] = {}
    for name, image_source in found.sources.items():
        images |= _open_each(name, image_source, options)
    images |= found.unreadable
    if isinstance(source, Collection):
        images = {name: images[name] for name in source}
    collection = Collection(images, found.place, found.plate)
    if not collection.volumes:  # then the options are at fault, rather than the images
        raise InputError(next(iter(collection.failures.values()), f"{collection} holds no image"))
    return collection


def _find(source: Any, pattern: str | None) -> FoundImages:
    if isinstance(source, Collection):
        return FoundImages(source.place, source.volumes, source.plate, pattern, source.failures)
    if isinstance(source, str | os.PathLike):
        return find_images(source, pattern)
    if isinstance(source, list | tuple) and source:
        if all(isinstance(item, str | os.PathLike) for item in source):
            return found_in([paths.absolute(item) for item in source], pattern)
        source = dict(zip(_names_of(source), source, strict=True))
    if not isinstance(source, Mapping) or not source:
        raise InputError(f"images come from a path, or from a list or dict that is not empty, not {source!r}")
    for name in source:
        if not isinstance(name, str) or not {"", ".", ".."}.isdisjoint(name.split("/")):
            raise InputError(f"the name of an image becomes part of a path, so it cannot be {name!r}")
    image_paths = list(filter(None, map(_path_of, source.values())))
    place = paths.shared_folder(image_paths) if image_paths else None
    return FoundImages(place, dict(source), Plate.of_names(source), pattern)


def _names_of(sources: list[Any] | tuple[Any, ...]) -> list[str]:
    """Return the stems of the images in a list. If that would not tell them apart, they are numbered."""
    stems = [stem(_path_of(source) or "") for source in sources]
    if all(stems) and len(set(stems)) == len(sources):
        return stems
    return [str(number) for number in range(len(sources))]


def _path_of(source: Any) -> str | None:
    if isinstance(source, str | os.PathLike):
        return paths.absolute(source)
    return source.path if isinstance(source, Volume) else None


def _open_each(name: str, source: Any, options: dict[str, Any]) -> dict[str, Volume | str]:
    """Return by name the image at `source`, or its several images. If one does not open, give the reason."""
    try:
        volume = open(source, **options)
    except InputError as error:
        inner_names = _inner_names(source)
        images: dict[str, Volume | str] = {} if inner_names else {name: str(error)}
        for inner_name in inner_names:
            images |= _open_each(f"{name}/{inner_name}", f"{source}/{inner_name}", options)
        return images
    if isinstance(volume.origin, InputOrigin) and isinstance(source, str | os.PathLike | list):
        volume.origin.counts_by_files = True  # or the driver would read every small image in every run
    return {name: volume}


def _inner_names(source: Any) -> list[str]:
    try:
        return image_names(source) if isinstance(source, str | os.PathLike) else []
    except InputError:  # opening it has failed for the same reason
        return []
