"""Where the images of a result go, and the work folder that they share."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from volproc.errors import InputError
from volproc.storage.fs import paths
from volproc.storage.ome_tiff import is_ome_tiff
from volproc.storage.options import Storage
from volproc.storage.zarr_n5 import containers, nodes, plates
from volproc.storage.zarr_n5.image_output import ImageOutput
from volproc.storage.zarr_n5.plates import Plate

_SUFFIX_OF_FORMAT = {"zarr": ".zarr", "n5": ".n5"}


class CollectionOutput:
    """The outputs of one operation on many images. Constructing it writes nothing.

    Parameters
    ----------
    out
        A template with `{name}` or `{path}`, or else the path of a plate or folder. None means that the
        operation adds to each image in place.
    source_place, plate
        The place that holds the source images, and their layout if they are a plate.
    holds_images
        False if the outputs are no images, but plain folders in `out`.

    Attributes
    ----------
    path : str
        What names the collection in messages and manifests, and decides where its work folder is.
    images : dict
        The path of each image's output, by its name.
    failures : dict
        By name, why an image has no output.
    """

    def __init__(
        self,
        out: str | os.PathLike[str] | None,
        storage: Storage | None,
        source_place: str | None,
        plate: Plate | None,
        holds_images: bool = True,
    ) -> None:
        if not isinstance(out, str | os.PathLike | None):
            raise InputError(f"the output must be a path or a URL, not {type(out).__name__}")
        text = "{path}" if out is None else os.fspath(out)
        self.plate = plate
        self.images: dict[str, str] = {}
        self.failures: dict[str, str] = {}
        self._storage = storage
        self._is_plate = False
        self._work_folders: dict[str | None, Path] = {}  # by workdir, since each image asks for it

        if "{path}" in text:
            if not text.startswith("{path}"):
                raise InputError(f"{{path}} is a whole path, so it must come first in {text}")
            if source_place is None:
                raise InputError("arrays in memory have no path; name the output with {name}")
            self._template = text
            ending = " levels" if out is None else text.removeprefix("{path}")
            self.path = f"{source_place}/{{name}}{ending}"
            return
        self.path = paths.absolute(text)
        format = getattr(storage, "format", None)
        if "{name}" in text:
            self._template = self.path
        elif is_ome_tiff(text):
            raise InputError("an OME-TIFF takes one image, not many; name the outputs DIR/{name}.ome.tif")
        elif not holds_images:
            self._template = f"{self.path}/{{name}}"
        elif plate is not None and format not in _SUFFIX_OF_FORMAT:
            self._template = f"{self.path}/{{name}}"
            self._is_plate = True
        else:
            self._template = f"{self.path}/{{name}}{_SUFFIX_OF_FORMAT.get(str(format), '.ome.zarr')}"

    @property
    def place(self) -> str:
        """The folder or plate that holds all the outputs."""
        fixed, variable, _ = self.path.partition("{name}")
        return fixed.rpartition("/")[0] if variable else self.path

    def path_of(self, name: str, source_path: str | None) -> str:
        """Return the path of the output for the image `name`."""
        if not self._template.startswith("{path}"):
            return self._template.replace("{name}", name)
        if source_path is None:
            raise InputError(f"the image {name} has no path; name the output with {{name}}")
        return source_path + self._template.removeprefix("{path}").replace("{name}", name)

    def work_folder(self, workdir: str | None) -> Path:
        if workdir not in self._work_folders:
            self._work_folders[workdir] = work_folder_of(self.path, workdir)
        return self._work_folders[workdir]

    def check(self, inputs: Sequence[str]) -> None:
        """Raise `InputError` if writing the plate's own metadata could harm `inputs`, or other data."""
        if self._is_plate:
            containers.check_safe_to_overwrite(self.path, inputs)
            plates.check_writable(self.path, self._kind())

    def publish(self, names: Sequence[str]) -> None:
        """If the output is a plate, have it list these fields. This comes before their images are begun."""
        if self.plate is not None and self._is_plate and names:
            plates.write(self.path, containers.outermost(self.path), self._kind(), self.plate, names)

    def _kind(self) -> str:
        stored = nodes.read_node(self.path)
        if stored is not None and getattr(self._storage, "format", None) is None:
            return stored.kind
        kind = ImageOutput(self.path, self._storage).kind
        if kind == "n5":
            raise InputError(f"a plate is OME-Zarr, so it cannot lie in {self.path}; name it NAME.ome.zarr")
        return kind


def work_folder_of(path: str, workdir: str | None) -> Path:
    """Return the work folder of the collection at `path`. That of a template is in its fixed folder."""
    fixed, variable, rest = path.partition("{name}")
    return ImageOutput(fixed + variable + rest.replace("/", "_")).work_folder(workdir)
