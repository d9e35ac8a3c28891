"""Which reader a file needs. Each is imported only then."""

from __future__ import annotations

import os
import re

from volproc.errors import InputError
from volproc.storage.file_metadata import OpenOptions
from volproc.storage.fs import paths, remote_file
from volproc.storage.reader import Reader
from volproc.storage.readers.pictures import NumpyReader, PictureReader
from volproc.storage.readers.tiff import ome_xml

TIFF = (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".lsm", ".stk", ".svs", ".qptiff")
HDF5 = (".h5", ".hdf5", ".hdf", ".he5", ".hd5")
SLICES = (TIFF, (".png",), (".jpg", ".jpeg"), (".bmp",), (".npy",), HDF5)
_KNOWN = (*(ending for endings in SLICES for ending in endings), *ome_xml.COMPANION)
_SIGNATURES = {rb"II[*+]\0|MM\0[*+]": ".tif", rb"\x89HDF": ".h5"}


def split(path: str) -> tuple[str, str] | None:
    """The file that `path` names, and the name of an image within it."""
    for file in (path, *paths.ancestors(path)):
        if (
            file.lower().endswith(_KNOWN) and file.count("/") > 2
            if paths.is_remote(file)
            else os.path.isfile(file)
        ):
            return file, path.removeprefix(file).strip("/")
    return None


def open_file(file: str, inner: str, request: OpenOptions, *, alone: bool = False) -> list[Reader]:
    """The levels of the image in a file. `alone` leaves out the other files of an OME-TIFF set."""
    name = file.lower() if file.lower().endswith(_KNOWN) else _ending(file)
    try:
        if name.endswith((*TIFF, *ome_xml.COMPANION)):
            from volproc.storage.readers.tiff.reader import open_tiff

            return open_tiff(file, inner, request, alone=alone)
        if name.endswith(HDF5):
            from volproc.storage.readers.hdf5 import HDF5Reader

            return [HDF5Reader(file, inner, request)]
        if inner:
            raise InputError(f"{file} holds one image, so there is no {inner} in it")
        return [(NumpyReader if name.endswith(".npy") else PictureReader)(file, request)]
    except OSError as error:
        raise InputError(f"cannot read {error.filename or file}: {error.strerror or error}") from None


def ome_sets(file: str) -> list[set[str]]:
    """The files of each image that the OME-XML of `file` describes."""
    if not file.lower().endswith(TIFF) or not ome_xml.is_xml(xml := str(ome_xml.read_xml(file))):
        return []
    return [image.files() for image in ome_xml.read_images(xml, file)]


def _ending(file: str) -> str:
    try:
        with remote_file.open_file(file) as opened:
            start = opened.read(8)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    for signature, ending in _SIGNATURES.items():
        if re.match(signature, start):
            return ending
    raise InputError(
        f"{file} is in no format that volproc reads (Zarr, N5, TIFF, HDF5, PNG, JPEG, BMP, NPY); "
        "bioformats2raw turns most microscopes' files into OME-Zarr"
    )
