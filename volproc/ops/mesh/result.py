"""The result of `vp.mesh`."""

from __future__ import annotations

import numbers
import os
from pathlib import Path
from typing import Any

import numpy as np

from volproc.errors import InputError
from volproc.graph.lineage.reading import warn_if_out_of_date
from volproc.graph.operation import Operation
from volproc.graph.result import Result
from volproc.storage import meshes
from volproc.storage.fs.atomic import write_bytes
from volproc.storage.meshes import Mesh, MeshOutput

_ENCODERS = {".ply": meshes.encode_ply, ".obj": meshes.encode_obj}


class Meshes(Result):
    """The surfaces of objects, as `vp.mesh` returns them.

    They are computed when they are passed to `vp.run`.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> meshes = vp.mesh(np.full((1, 1, 1), 7, np.uint8), "meshes")
    >>> report = vp.run(meshes, workers=0, progress=False)
    >>> vertices, faces = meshes.read(7)
    >>> vertices.shape, faces.shape
    ((6, 3), (8, 3))
    >>> meshes.save(7, "seven.ply")
    """

    def __init__(self, operation: Operation, output: MeshOutput) -> None:
        self._operation = operation
        self._output = output

    @property
    def path(self) -> str:
        """The absolute path of the folder."""
        return self._output.path

    def read(self, id: int) -> Mesh:
        """Read the mesh of one object. Reading never computes, so this raises if the meshes are unfinished.

        Parameters
        ----------
        id : int
            The object's label.

        Returns
        -------
        vertices : numpy.ndarray
            A row of z, y and x for each vertex, in the unit of the labels, translation included.
        faces : numpy.ndarray
            A row of three vertex numbers for each triangle. They turn anticlockwise, seen from outside.
        """
        return _mirrored(self._read_xyz(id))

    def save(self, id: int, path: str | os.PathLike[str]) -> None:
        """Write the mesh of one object for other programs, with x first and in the unit of the labels.

        Parameters
        ----------
        id : int
            The object's label.
        path : path
            A file that ends in .ply or .obj. It is replaced if it exists.
        """
        file = Path(path).expanduser()
        if file.suffix.lower() not in _ENCODERS or not file.parent.is_dir():
            raise InputError(f"a mesh is saved as a .ply or .obj file in a folder that exists, not as {file}")
        write_bytes(file, _ENCODERS[file.suffix.lower()](*self._read_xyz(id)))

    def __repr__(self) -> str:
        return f"<Meshes {self.path}>"

    # What follows is for volproc's own operations.

    @property
    def operation(self) -> Operation:
        return self._operation

    def identity(self) -> dict[str, Any]:
        return self._operation.output_id()

    def _read_xyz(self, label: Any) -> Mesh:
        if not isinstance(label, numbers.Real) or not float(label).is_integer():
            raise InputError(f"an id is a whole number, not {label!r}")
        self.require_finished()
        warn_if_out_of_date(self, self)
        vertices, faces = self._output.read(int(np.asarray(label).item()))
        return vertices.astype(float) / meshes.nanometers_per(self._output.unit()), faces


def _mirrored(mesh: Mesh) -> Mesh:
    """Reverse the axes. That turns a mesh inside out, unless its triangles are reversed too."""
    vertices, faces = mesh
    return vertices[:, ::-1].copy(), faces[:, ::-1].copy()
