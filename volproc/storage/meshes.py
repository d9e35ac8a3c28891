"""A folder of meshes in neuroglancer's precomputed format, in its "legacy" layout without shards.

- `info` names the format. It is written last.
- `ID:0` is JSON that lists the fragments of an object.
- `ID:0:BLOCK` is a fragment: the number of vertices, their x, y and z in nanometers, and the triangles.
- `attributes.json` holds volproc's manifest as an N5 group would, so it is found like that of an image.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.errors import InputError
from volproc.storage.fs import paths
from volproc.storage.fs.atomic import is_temporary, read_json, write_json
from volproc.storage.manifest import Manifest, require_format
from volproc.storage.output import Output
from volproc.storage.units import unit_ratio
from volproc.storage.zarr_n5 import containers
from volproc.storage.zarr_n5.manifests import MANIFEST_KEY

Mesh = tuple[NDArray[Any], NDArray[np.uint32]]  # vertices, and for each triangle the numbers of its corners

FORMAT = 1
OPERATION = "mesh"
MESH_FILE = re.compile(r"[0-9]+:0(:[0-9]+)?")
_MANIFEST_FILE = "attributes.json"


class MeshOutput(Output):
    """A local folder of meshes. Constructing one writes nothing."""

    def __init__(self, out: str | os.PathLike[str]) -> None:
        if not isinstance(out, str | os.PathLike) or "://" in os.fspath(out):
            raise InputError(f"meshes are written to a local folder, not to {out!r}")
        self.path = paths.absolute(out)
        self.container = containers.outermost(self.path)
        self.folder = Path(self.path)

    def read_manifest(self, workdir: str | None = None) -> Manifest | None:
        attributes = read_json(self.folder / _MANIFEST_FILE)
        if not isinstance(attributes, dict) or MANIFEST_KEY not in attributes:
            return None
        manifest = Manifest.from_json(attributes[MANIFEST_KEY], self.path)
        return manifest if manifest.operation == OPERATION else None

    def write_manifest(self, manifest: Manifest, workdir: str | None = None) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_json(self.folder / _MANIFEST_FILE, {MANIFEST_KEY: manifest.to_json()})

    def exists(self) -> bool:
        if not self.folder.is_dir():
            return os.path.lexists(self.path)
        with os.scandir(self.path) as entries:
            return any(not is_temporary(entry.name) for entry in entries)

    def check(self, inputs: Sequence[str]) -> None:
        if self.exists() and self.read_manifest() is None:
            raise InputError(
                f"{self.path} exists, and holds no meshes by volproc; choose a new or empty folder"
            )
        containers.check_spares_others(self.path, inputs)

    def unpublish(self) -> None:
        (self.folder / "info").unlink(missing_ok=True)

    def delete(self, workdir: str | None = None) -> None:
        """Delete the meshes. The manifest stays, and so does whatever else lies in the folder."""
        self.unpublish()
        with os.scandir(self.path) as entries:
            for entry in entries:
                if MESH_FILE.fullmatch(entry.name):
                    os.unlink(entry.path)

    def replaced_paths(self) -> list[str]:
        return [self.path] if self.exists() else []

    # Writing. There may be millions of files, so `publish` makes them durable all at once.

    def fragment_path(self, label: int, block: int) -> str:
        return f"{self.path}/{label}:0:{block}"

    def write_fragments(self, block: int, fragments: dict[int, bytes]) -> None:
        for label, data in fragments.items():
            with open(self.fragment_path(label, block), "wb") as file:
                file.write(data)

    def list_fragments(self, label: int, blocks: Sequence[int]) -> None:
        with open(f"{self.path}/{label}:0", "w") as file:
            file.write(json.dumps({"fragments": [f"{label}:0:{block}" for block in blocks]}))

    def publish(self, unit: str | None) -> None:
        os.sync()
        info = {"@type": "neuroglancer_legacy_mesh", "volproc_format": FORMAT, "unit": unit}
        write_json(self.folder / "info", info)

    # Reading.

    def unit(self) -> str | None:
        """Return the unit of the labels that the finished meshes were made from."""
        info = read_json(self.folder / "info")
        if info is None:
            raise InputError(f"{self.path} has lost its file info; make the meshes again with overwrite=True")
        require_format(info.get("volproc_format"), FORMAT, self.path)
        return info["unit"]

    def ids(self) -> list[int]:
        with os.scandir(self.path) as entries:
            names = (entry.name for entry in entries if MESH_FILE.fullmatch(entry.name))
            return sorted(int(name.removesuffix(":0")) for name in names if name.count(":") == 1)

    def read(self, label: int) -> Mesh:
        """Return the mesh of an object as it is stored, with the vertices that fragments share made one."""
        listing = read_json(self.folder / f"{label}:0")
        if listing is None:
            raise InputError(f"{self.path} has no mesh with the id {label}")
        all_vertices = []
        all_faces = []
        count_before = 0
        for name in listing["fragments"]:
            data = (self.folder / name).read_bytes()
            count = int.from_bytes(data[:4], "little")
            all_vertices.append(np.frombuffer(data, "<f4", 3 * count, 4).reshape(-1, 3))
            all_faces.append(np.frombuffer(data, "<u4", offset=4 + 12 * count).reshape(-1, 3) + count_before)
            count_before += count
        vertices, numbers = np.unique(np.concatenate(all_vertices), axis=0, return_inverse=True)
        return vertices, numbers.ravel()[np.concatenate(all_faces)].astype(np.uint32)


def nanometers_per(unit: str | None) -> float:
    """Return the factor from lengths in `unit` to stored ones. Without a unit, it is 1."""
    return unit_ratio(unit, "nanometer")


def encode_fragment(vertices: NDArray[Any], faces: NDArray[Any]) -> bytes:
    return (
        len(vertices).to_bytes(4, "little") + vertices.astype("<f4").tobytes() + faces.astype("<u4").tobytes()
    )


def encode_ply(vertices: NDArray[Any], faces: NDArray[Any]) -> bytes:
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"element vertex {len(vertices)}",
        *(f"property float {axis}" for axis in "xyz"),
        f"element face {len(faces)}",
        "property list uchar int vertex_indices",
        "end_header\n",
    ]
    rows = np.empty(len(faces), [("count", "u1"), ("corners", "<i4", 3)])
    rows["count"] = 3
    rows["corners"] = faces
    return "\n".join(header).encode() + vertices.astype("<f4").tobytes() + rows.tobytes()


def encode_obj(vertices: NDArray[Any], faces: NDArray[Any]) -> bytes:
    lines = [f"v {x:.9g} {y:.9g} {z:.9g}\n" for x, y, z in vertices.tolist()]
    lines += [f"f {a} {b} {c}\n" for a, b, c in (faces + 1).tolist()]
    return "".join(lines).encode()
