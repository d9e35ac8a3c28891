"""The table of the file formats that volproc reads, and the look-ups in it.

To add a format, write a module in this package with a `Reader` subclass and an opening function (see
`Format.opener`), and add a row to `FORMATS`. `npy.py` is a short model. Everything else follows from
the row: `vp.open`, folders of slices, tiles, and the message that lists the formats.

Zarr and N5 are folders and not files, so they have no row; `opening.py` recognises them.
"""

from __future__ import annotations

import os
import pkgutil
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from volproc.errors import InputError
from volproc.storage.conventions import in_force
from volproc.storage.file_metadata import OpenOptions
from volproc.storage.fs import paths, remote_file
from volproc.storage.reader import Reader

NDTIFF_INDEX = "NDTiff.index"
_SIGNATURE_BYTES = 256


@dataclass(frozen=True)
class Format:
    """One row of the table of formats.

    Attributes
    ----------
    name
        What messages call the format.
    suffixes
        How the names of its files end, in lower case.
    opener
        "module:function", with the module named relative to this package. It is imported only when a file
        of the format is opened. The function takes `(file, image_name, options)`, and returns a list with
        one `Reader` for each level of the image, finest first.
    signature
        A regular expression for the first bytes of a file. It is tried if the file has no known suffix.
    lister
        For a format whose files may hold several images: "module:function", like `opener`. The function takes
        the file, and returns the names of its images. A path may then go on inside the file, as in
        `scan.h5/raw`, and the opener gets "raw" as its `image_name`. Otherwise `image_name` is always empty.
    holds_voxels
        False for a file that only describes other files, and so cannot be a slice or a tile.
    is_native
        True for a microscope's own format. Such a file often lies beside the slices or tiles that were
        exported from it, so it counts as one of them only in a folder that has no others.
    """

    name: str
    suffixes: tuple[str, ...]
    opener: str
    signature: bytes | None = None
    lister: str | None = None
    holds_voxels: bool = True
    is_native: bool = False


TIFF = Format(
    "TIFF",
    (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".lsm", ".stk", ".svs", ".qptiff"),
    "tiff.opening:open_tiff",
    signature=rb"II[*+]\0|MM\0[*+]",
    lister="tiff.opening:list_images",
)
OME_COMPANION = Format(
    "OME-TIFF", (".ome", ".ome.xml"), "tiff.opening:open_tiff", lister=TIFF.lister, holds_voxels=False
)

# Where several rows fit a file, or a folder holds equally many files of each, the first row wins.
FORMATS = (
    TIFF,
    OME_COMPANION,
    Format("PNG", (".png",), "pictures:open_picture"),
    Format("JPEG", (".jpg", ".jpeg"), "pictures:open_picture"),
    Format("BMP", (".bmp",), "pictures:open_picture"),
    Format("NPY", (".npy",), "npy:open_npy"),
    Format(
        "HDF5",
        (".h5", ".hdf5", ".hdf", ".he5", ".hd5"),
        "microscopes.on_hdf5:open_image",
        signature=rb"\x89HDF",
        lister="microscopes.on_hdf5:list_images",
    ),
    Format(
        "CZI",
        (".czi",),
        "microscopes.czi:open_czi",
        signature=rb"ZISRAWFILE",
        lister="microscopes.czi:list_images",
        is_native=True,
    ),
    Format(
        "ND2",
        (".nd2",),
        "microscopes.nd2:open_nd2",
        signature=rb"\xda\xce\xbe\x0a",
        lister="microscopes.nd2:list_images",
        is_native=True,
    ),
    Format(
        "LIF",
        (".lif", ".lof"),
        "microscopes.lif:open_lif",
        signature=rb"\x70\0\0\0....\x2a",
        lister="microscopes.lif:list_images",
        is_native=True,
    ),
    Format(
        "Imaris",
        (".ims",),
        "microscopes.on_hdf5:open_image",
        lister="microscopes.on_hdf5:list_images",
        is_native=True,
    ),
    Format(
        "BigDataViewer",
        (".xml",),
        "microscopes.bdv:open_xml",
        lister="microscopes.bdv:list_images",
        holds_voxels=False,
    ),
    Format(
        "NDTiff",
        (NDTIFF_INDEX.lower(),),
        "tiff.micromanager:open_micromanager",
        lister="tiff.micromanager:list_images",
        holds_voxels=False,
    ),
    Format(
        "MRC",
        (".mrc", ".mrcs", ".map", ".ccp4", ".rec", ".st", ".ali"),
        "microscopes.mrc:open_mrc",
        signature=rb".{208}MAP ",
        is_native=True,
    ),
)


def by_suffix(path: str) -> Format | None:
    """Return the format that the end of `path` names, or None."""
    name = path.lower()
    return next((row for row in FORMATS if name.endswith(row.suffixes)), None)


def has_image_suffix(path: str) -> bool:
    """Return whether `path` is named like a file of voxels, such as `a.tif`. It need not exist."""
    row = by_suffix(path)
    return row is not None and row.holds_voxels


def is_native(path: str) -> bool:
    """Return whether `path` is named like a file in a microscope's own format."""
    row = by_suffix(path)
    return row is not None and row.is_native


def split(path: str) -> tuple[str, str] | None:
    """Return the file that `path` names or lies in, and the name of the image inside the file.

    `/data/scan.h5/raw` gives `("/data/scan.h5", "raw")`. A path that leads to no file gives None. The
    folder of an NDTiff stands for its index.
    """
    for candidate in (path, *paths.ancestors(path)):
        if _is_file(candidate):
            return candidate, path.removeprefix(candidate).strip("/")
        if os.path.isdir(candidate):
            index = _ndtiff_index(candidate)
            return (index, path.removeprefix(candidate).strip("/")) if index else None
    return None


def open_file(file: str, image_name: str, options: OpenOptions) -> list[Reader]:
    """Return a reader for each level of an image in `file`. `image_name` may be empty."""
    with _reading(file):
        row = by_suffix(file) or _by_signature(file)
        if image_name and row.lister is None:
            raise InputError(f"{file} holds one image, so there is no {image_name} in it")
        opener = pkgutil.resolve_name(f"{__package__}.{row.opener}")
        return opener(file, image_name, options)


def images_in(file: str) -> list[str]:
    """Return the names of the images in `file`. A file of one image may give one name, or none."""
    with _reading(file):
        row = by_suffix(file) or _by_signature(file)
        if row.lister is None:
            return []
        lister = pkgutil.resolve_name(f"{__package__}.{row.lister}")
        return lister(file)


@contextmanager
def _reading(file: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {error.filename or file}: {error.strerror or error}") from None


def _ndtiff_index(folder: str) -> str | None:
    """Return the index of the NDTiff in `folder`, if there is one. A grid of tiles has it one folder down."""
    candidates = (f"{folder}/{NDTIFF_INDEX}", f"{folder}/Full resolution/{NDTIFF_INDEX}")
    index = next(filter(os.path.isfile, candidates), None)
    return index if index and in_force().corrects(f"that {folder} is an NDTiff") else None


def _is_file(path: str) -> bool:
    if not paths.is_remote(path):
        return os.path.isfile(path)
    # A URL is judged by its name alone, and a host or bucket is no file, whatever its name ends in.
    is_host = path.count("/") <= 2
    return not is_host and by_suffix(path) is not None


def _by_signature(file: str) -> Format:
    """Return the format that the first bytes of `file` show, or raise."""
    with remote_file.open_file(file) as stream:
        start = stream.read(_SIGNATURE_BYTES)
    for row in FORMATS:
        if row.signature is not None and re.match(row.signature, start, re.DOTALL):
            return row
    names = ", ".join(["Zarr", "N5", *(row.name for row in FORMATS)])
    raise InputError(
        f"{file} is in no format that volproc reads ({names}); bioformats2raw turns most others into OME-Zarr"
    )
