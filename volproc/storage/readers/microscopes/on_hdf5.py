"""Telling the formats that are built on HDF5 from a plain HDF5 file, whatever the file is named."""

from __future__ import annotations

from volproc.storage.file_metadata import OpenOptions
from volproc.storage.reader import Reader
from volproc.storage.readers import hdf5
from volproc.storage.readers.microscopes import bdv, imaris


def list_images(file: str) -> list[str]:
    """Return the names of the images, as the file's own format has them."""
    with hdf5.opened(file) as root:
        if imaris.is_imaris(root):
            return imaris.list_images(root)
        if bdv.is_bdv(root):
            return bdv.list_hdf5_images(root, file)
    return hdf5.list_images(file)


def open_image(file: str, image_name: str, options: OpenOptions) -> list[Reader]:
    """Return the levels of an image, as the file's own format has them."""
    with hdf5.opened(file) as root:
        if imaris.is_imaris(root) and options.conventions.corrects(f"that {file} is an Imaris file"):
            return imaris.open_imaris(root, file, image_name, options)
        if bdv.is_bdv(root) and options.conventions.corrects(f"that {file} is BigDataViewer's"):
            return bdv.open_hdf5(root, file, image_name, options)
    return hdf5.open_hdf5(file, image_name, options)
