"""Opening a TIFF: telling its kind, and choosing its image."""

from __future__ import annotations

from collections.abc import Sequence

from volproc.errors import InputError
from volproc.storage.file_metadata import OpenOptions
from volproc.storage.reader import Reader
from volproc.storage.readers.acquisitions import cached_by_file
from volproc.storage.readers.tiff import micromanager, ome_xml, series
from volproc.storage.readers.tiff.ome_image import open_ome_image
from volproc.storage.readers.tiff.ome_xml import OmeImage
from volproc.storage.readers.tiff.pages import TiffCache, new_tiff_cache


def open_tiff(file: str, image_name: str, options: OpenOptions) -> list[Reader]:
    """Return the levels of an image in a TIFF or an OME companion file.

    `image_name` is its number, its name in the OME-XML, or "".
    """
    path = f"{file}/{image_name}" if image_name else file
    cache = new_tiff_cache()
    images = _ome_images(cache, file, options)
    if images is not None:
        if _has_folded_axis(cache, file):
            series.refuse_unknown_axis(path, "an axis such as the angle folded into z or time", options)
        image = None if image_name else _own_image(images, file)
        if image is None:
            image = images[_choose_image([each.name for each in images], file, image_name)]
        if not options.alone or image.files() == {file}:
            return open_ome_image(cache, image, path, options)
    elif _is_micromanagers(cache, file, options):
        return micromanager.open_micromanager(file, image_name, options)

    images_of_series = series.images_in(cache(file), joined=not image_name)
    chosen = _choose_image([None] * len(images_of_series), file, image_name)
    return series.open_series(cache, file, images_of_series[chosen], path, options)


def list_images(file: str) -> list[str]:
    """Return the names of the images, unless the file opens as one image. Most are numbers."""
    cache = new_tiff_cache()
    images = _ome_images(cache, file, OpenOptions())
    if images is not None:
        count = 0 if _own_image(images, file) else len(images)
    elif _is_micromanagers(cache, file, OpenOptions()):
        return micromanager.list_images(file)
    else:
        count = len(series.images_in(cache(file), joined=True))
    return [str(number) for number in range(count)]


def _is_micromanagers(cache: TiffCache, file: str, options: OpenOptions) -> bool:
    """Return whether Micro-Manager's metadata arranges the pages of a file that has no OME-XML of its own."""
    tiff = cache(file)
    is_part_of_ome_set = ome_xml.is_xml(tiff.parsed.pages.first.description)
    if is_part_of_ome_set or not micromanager.describes(tiff):
        return False
    return options.conventions.corrects(f"Micro-Manager's axes of {file}")


def _has_folded_axis(cache: TiffCache, file: str) -> bool:
    """Return whether OME-XML has a modulo axis along z or time. One along channels is fit for channels."""
    xml = ome_xml.read_xml(file) if ome_xml.is_companion(file) else cache(file).parsed.pages.first.description
    return any(f"ModuloAlong{axis}" in str(xml) for axis in "ZT")


def _ome_images(cache: TiffCache, file: str, options: OpenOptions) -> list[OmeImage] | None:
    """Return all images that the file's OME-XML describes, or None if it has no such XML."""
    if ome_xml.is_companion(file):
        return _described_images(file)
    xml = cache(file).parsed.pages.first.description
    if not ome_xml.is_xml(xml):
        return None
    if "<BinaryOnly" in xml:  # the XML only points to another file
        return None if options.alone else ome_xml.read_images(xml, file)
    return _described_images(file)


@cached_by_file
def _described_images(file: str) -> list[OmeImage]:
    return ome_xml.read_images(ome_xml.read_xml(file), file)


def _own_image(images: list[OmeImage], file: str) -> OmeImage | None:
    """Return the image that has planes in `file`, if only one has.

    Where each stage position has a file of its own, each file describes the images of all of them.
    """
    own_images = [image for image in images if file in image.files()]
    return own_images[0] if len(own_images) == 1 else None


def _choose_image(names: Sequence[str | None], file: str, image_name: str) -> int:
    """Return the number of the image with the number or name `image_name`, or of the only image."""
    if not names:
        raise InputError(f"{file} holds no image")
    last = len(names) - 1
    if not image_name:
        if len(names) > 1:
            raise InputError(f"{file} holds several images: 0 to {last}. Name one, as in {file}/0")
        return 0
    if image_name.isdecimal() and int(image_name) <= last:
        return int(image_name)
    if names.count(image_name) == 1:
        return names.index(image_name)
    raise InputError(f"{file} has no image {image_name}: its images are numbered 0 to {last}")
