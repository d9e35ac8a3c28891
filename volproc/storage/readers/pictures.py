"""Reading PNG, JPEG and BMP pictures."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageMode

from volproc.storage.file_metadata import ArrayLayout, FileMetadata, OpenOptions, interpret
from volproc.storage.fs.kvstore import translate_error
from volproc.storage.fs.remote_file import open_file
from volproc.storage.meta import Meta
from volproc.storage.reader import Reader

_PNG_BIT_DEPTH_OFFSET = 24  # the byte of a PNG file that holds the number of bits in a sample


def open_picture(file: str, image_name: str, options: OpenOptions) -> list[Reader]:
    """Return the only level of a picture. Its colours are channels, also if they are in a palette."""
    with _opened(file) as (stream, picture):
        palette_mode = None if options.labels else _palette_mode(picture, file, options)
        mode = ImageMode.getmode(palette_mode or picture.mode)
        dtype = np.dtype("uint16" if _is_16_bit_colour_png(stream, picture) else mode.typestr)
    axes = "yx"
    shape: tuple[int, ...] = (picture.height, picture.width)
    if len(mode.bands) > 1:
        axes = "yxc"
        shape = (*shape, len(mode.bands))
    layout = ArrayLayout(shape, dtype, chunks=shape)
    meta, stored_axes = interpret(layout, FileMetadata(axes), options, file)
    return [PictureReader(file, meta, stored_axes, palette_mode)]


class PictureReader(Reader):
    """A picture. It is decoded whole, on the first read. A palette is applied if it has a `palette_mode`."""

    def __init__(self, file: str, meta: Meta, stored_axes: str, palette_mode: str | None) -> None:
        super().__init__(file, meta, stored_axes)
        self._palette_mode = palette_mode

    def connect(self) -> NDArray[Any]:
        with _opened(self.location) as (stream, picture):
            if _is_16_bit_colour_png(stream, picture):  # Pillow would cut it down to 8 bits
                import imagecodecs

                stream.seek(0)
                pixels = imagecodecs.png_decode(stream.read())
            elif self._palette_mode is not None:
                picture.info.pop("transparency", None)  # or Pillow would warn that it is lost
                pixels = np.asarray(picture.convert(self._palette_mode))
            else:
                pixels = np.asarray(picture)
        self.check_unchanged(pixels.shape, pixels.dtype)
        return pixels


def _palette_mode(picture: Image.Image, file: str, options: OpenOptions) -> str | None:
    """Return Pillow's mode for the colours of a palette, or None if the stored values are to be read."""
    if picture.mode != "P" or picture.palette is None:
        return None
    # `getpalette` would decode the picture.
    raw_mode, table = picture.palette.getdata()
    colours = np.frombuffer(table, np.uint8).reshape(-1, len(raw_mode))[:, :3]
    is_identity = (colours == np.arange(len(colours))[:, None]).all()
    if is_identity or not options.conventions.corrects(f"the palette of {file}"):
        return None
    return "L" if (colours == colours[:, :1]).all() else "RGB"


def _is_16_bit_colour_png(stream: IO[bytes], picture: Image.Image) -> bool:
    if picture.format != "PNG" or len(picture.getbands()) == 1:
        return False
    stream.seek(_PNG_BIT_DEPTH_OFFSET)
    return stream.read(1)[0] == 16


@contextmanager
def _opened(file: str) -> Iterator[tuple[IO[bytes], Image.Image]]:
    """Yield the open file and Pillow's picture of it. Errors name the file."""
    try:
        with open_file(file) as stream, Image.open(stream) as picture:
            yield stream, picture
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise translate_error(error, "read", file) from None
