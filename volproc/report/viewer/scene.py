"""Arranging the items as neuroglancer's layers, in one space."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from volproc.errors import InputError
from volproc.graph.opening import open
from volproc.graph.volume import Volume
from volproc.ops.convert import calibrate_like_image
from volproc.ops.select.selection import image_among
from volproc.report.viewer.items import Item, Rows
from volproc.report.viewer.tables import ServedPoints, ServedProperties, limited
from volproc.report.viewer.volumes import ServedVolume
from volproc.storage.meshes import MESH_FILE, MeshOutput, nanometers_per
from volproc.storage.meta import Meta
from volproc.storage.units import unit_ratio

log = logging.getLogger("volproc")

Json = dict[str, Any]
Files = Callable[[str], bytes | None]  # gives the content of the file at a path, or None if there is none

_COLOURS = ("00ff00", "ff00ff", "00aaff", "ffff00", "ff4000", "00ffff")  # for channels that state none
_SHADER = """#uicontrol invlerp contrast
#uicontrol vec3 colour color(default="white")
void main() { emitRGB(colour * contrast()); }
"""
_OPACITY = 0.35  # of labels
_MESHES_SHOWN = 500  # at first; the user can add the others
_PANEL_PIXELS = 400  # the volume is zoomed to fit about so many
_WIDEST_VIEW = 2048  # voxels of the coarsest level, since all that is in view must be read


class Scene:
    """The layers that show `items` as they are now. `base_url` is where `files` are served.

    Attributes
    ----------
    layers : list of dict
        Neuroglancer's description of each layer, with labels above images.
    files : dict
        By the name of each source, what serves its files. Nothing else may be served.
    blank : set of str
        The names of the layers whose contrast is a guess, since they have no voxels yet.
    """

    def __init__(self, items: Sequence[Item], base_url: str) -> None:
        self.layers: list[Json] = []
        self.files: dict[str, Files] = {}
        self.blank: set[str] = set()
        self._base_url = base_url
        self._items = list(items)
        self._volumes = _aligned_volumes(items)
        self._unit = self._common_unit()
        self._label_layers: dict[Item, Json] = {}
        self._is_flat = False
        self._has_meshes = False
        self._has_properties = False

        images = [volume for volume in self._volumes.values() if not volume.is_labels]
        self._is_grey = sum(volume.meta.n_channels for volume in images) == 1
        for item in sorted(self._volumes, key=lambda item: self._volumes[item].is_labels):
            self._add_volume(item, self._volumes[item])
        for item in items:
            if isinstance(item.content, MeshOutput):
                self._add_meshes(item, item.content)
            elif isinstance(item.content, Rows):
                self._add_table(item, item.content)

    def state(self) -> Json:
        """Return the viewer's first state, which looks at the middle of the first volume."""
        state: Json = {"layers": self.layers, "showAxisLines": False, "showDefaultAnnotations": False}
        state |= {"crossSectionBackgroundColor": "#000000", "showSlices": False}
        if self._has_properties:
            [*_, last_labels] = self._label_layers.values()
            state["selectedLayer"] = {"layer": last_labels["name"], "visible": True, "size": 420}
        if not self._volumes:
            return state | {"layout": "3d" if self._has_meshes else "4panel-alt"}
        volume = max(self._volumes.values(), key=lambda each: len(each.meta.spatial_axes))
        meta = volume.meta
        ratio = unit_ratio(meta.unit, self._unit)
        sizes = dict(zip(meta.spatial_axes, np.multiply(meta.voxel_size, ratio).tolist(), strict=True))
        middle = np.divide(meta.translation, meta.voxel_size) + np.floor_divide(meta.spatial_shape, 2)
        dimensions = {axis: self._dimension(sizes[axis]) for axis in reversed(sizes)}
        position = middle[::-1].tolist()
        if any("t" in each.axes for each in self._volumes.values()):
            dimensions["t"] = [1, ""]
            position.append(0)

        # neuroglancer's zoom counts voxels of the finest axis.
        coarsest = volume.levels()[-1].meta
        extent = np.multiply(meta.spatial_shape, meta.voxel_size)
        width = extent[-2:].max()
        width = float(min(width, _WIDEST_VIEW * coarsest.voxel_size[-1]) / min(meta.voxel_size))
        layout = "4panel-alt"
        if self._is_flat:
            layout = "xy-3d" if self._has_meshes else "xy"
        zoom = {
            "crossSectionScale": width / _PANEL_PIXELS / (2 if layout == "xy" else 1),
            "projectionScale": 1.5 * float(extent.max() / min(meta.voxel_size)),
        }
        shown = list(reversed(meta.spatial_axes))
        return (
            state
            | zoom
            | {"dimensions": dimensions, "displayDimensions": shown, "position": position, "layout": layout}
        )

    def _common_unit(self) -> str | None:
        """Return the first unit that is stated. Lengths without a unit are taken to be in it."""
        units = [volume.unit for volume in self._volumes.values()]
        for content in (item.content for item in self._items):
            if isinstance(content, MeshOutput):
                units.append(content.unit())
            elif isinstance(content, Rows):
                units.append(content.unit)
        return next(filter(None, units), None)

    def _dimension(self, length: float) -> list[Any]:
        return [length * unit_ratio(self._unit, "meter"), "m" if self._unit else ""]

    def _serve(self, item: Item, part: object, scheme: str, files: Files) -> str:
        """Return the URL of a source. It changes with the item, since the browser keeps what it has read."""
        name = f"{self._items.index(item)}-{part}"
        self.files[name] = files
        return f"{scheme}://{self._base_url}/{item.version}/{name}/"

    def _add_layer(self, name: str, **layer: Any) -> Json:
        while name in (each["name"] for each in self.layers):
            name += "'"
        self.layers.append({"name": name, **layer})
        return self.layers[-1]

    def _add_volume(self, item: Item, volume: Volume) -> None:
        meta = volume.meta
        for number in range(meta.n_channels):
            stated = meta.channels[number] if meta.channels else {}
            served = ServedVolume(open(volume, channel=number) if "c" in meta.axes else volume, self._unit)
            self._is_flat |= served.is_flat
            source = [self._serve(item, number, "zarr2", served)]
            name = item.name if meta.n_channels == 1 else f"{item.name} {stated.get('label') or number}"
            if volume.is_labels:
                opacities = {"selectedAlpha": _OPACITY, "notSelectedAlpha": 0}
                self._label_layers[item] = self._add_layer(
                    name, type="segmentation", source=source, **opacities
                )
                continue
            contrast = _stated_contrast(stated, meta) or served.contrast()
            controls: Json = {"colour": f"#{self._colour(stated)}"}
            if contrast is not None:
                is_whole = meta.dtype.kind != "f" and meta.dtype.itemsize < 8
                controls["contrast"] = {"range": [round(value) if is_whole else value for value in contrast]}
            shading = {"shader": _SHADER, "shaderControls": controls, "blend": "additive", "opacity": 1}
            layer = self._add_layer(name, type="image", source=source, **shading)
            if contrast is None:
                self.blank.add(layer["name"])

    def _colour(self, stated: Json) -> str:
        """Return a channel's own colour, unless that is white, in which several could not be told apart."""
        colour = str(stated.get("color", "")).removeprefix("#").lower()
        if re.fullmatch("[0-9a-f]{6}", colour) and colour not in ("ffffff", "000000"):
            return colour
        return "ffffff" if self._is_grey else _COLOURS[len(self.layers) % len(_COLOURS)]

    def _labels_for(self, item: Item) -> list[Item]:
        """Return the labels that a table or meshes were made from, or else the nearest in the arguments."""
        paths = item.labels_paths()
        own = [labels for labels in self._label_layers if labels.path in paths]
        earlier = [each for each in self._items[: self._items.index(item)] if each in self._label_layers]
        return own or earlier[-1:] or list(self._label_layers)[:1]

    def _add_meshes(self, item: Item, meshes: MeshOutput) -> None:
        def files(path: str) -> bytes | None:
            file = meshes.folder / path
            is_served = (
                (path == "info" or MESH_FILE.fullmatch(path)) and file.is_file() and not file.is_symlink()
            )
            return file.read_bytes() if is_served else None

        # neuroglancer takes all meshes to be in nanometers, even those of labels without a unit.
        unit = meshes.unit()
        step = self._dimension(unit_ratio(unit, self._unit) / nanometers_per(unit))
        dimensions = dict.fromkeys("xyz", step)
        transform = {"inputDimensions": dimensions, "outputDimensions": dimensions}
        source = {"url": self._serve(item, "meshes", "precomputed", files), "transform": transform}
        labels = self._labels_for(item)
        layer = (
            self._label_layers[labels[0]]
            if labels
            else self._add_layer(item.name, type="segmentation", source=[])
        )
        self._label_layers.setdefault(labels[0] if labels else item, layer)
        layer["source"].append(source)
        layer |= {"segments": list(map(str, meshes.ids()[:_MESHES_SHOWN])), "notSelectedAlpha": _OPACITY}
        self._has_meshes = True

    def _add_table(self, item: Item, rows: Rows) -> None:
        if "label" not in rows.frame:
            self._add_points(item, rows)
            return
        all_labels = self._labels_for(item)
        if not all_labels and all(each.content is not None for each in self._items):
            raise InputError(
                f"the table {item.path or ''} is shown with its labels, so give those too. "
                "If they are taken for an image, open them with labels=True (--labels)"
            )
        for labels in all_labels:
            frame = self._rows_of(labels, rows.frame)
            frame = frame[frame["label"] > 0]
            if not frame["label"].is_unique:
                log.warning("%s has several rows for some labels; the first of each is shown", item.name)
                frame = frame.drop_duplicates("label")
            properties = ServedProperties(limited(frame, item.name))
            layer = self._label_layers[labels]
            layer["source"].append(
                self._serve(item, f"of-{self._items.index(labels)}", "precomputed", properties)
            )
            layer["tab"] = "segments"
            self._has_properties = True

    def _rows_of(self, item: Item | None, frame: Any) -> Any:
        """Return the rows that are of one image, if the table is that of a collection."""
        if "image" not in frame or item not in self._volumes:
            return frame
        return frame[
            frame["image"] == (item.image or image_among(self._volumes[item], frame["image"].unique()))
        ]

    def _add_points(self, item: Item, rows: Rows) -> None:
        axes = [axis for axis in "zyx" if f"position_{axis}" in rows.frame]
        if axes[-2:] != ["y", "x"]:
            raise InputError(
                f"the table {item.path or ''} needs the column label, or position_y and position_x; "
                f"it has {', '.join(map(str, rows.frame.columns))}"
            )
        frame = limited(self._rows_of(next(iter(self._volumes), None), rows.frame), item.name)
        positions = frame[[f"position_{axis}" for axis in axes]].to_numpy(float)
        dimensions = dict.fromkeys(axes, self._dimension(unit_ratio(rows.unit, self._unit)))
        if "t" in frame:
            positions = np.column_stack([frame["t"].to_numpy(float), positions])
            dimensions = {"t": [1, ""]} | dimensions
        source = [self._serve(item, "points", "precomputed", ServedPoints(positions, dimensions, frame))]
        # Points of other time points would otherwise fade in.
        clipping = {"clipDimensionsWeight": {"t": 2}} if "t" in frame else {}
        self._add_layer(item.name, type="annotation", source=source, annotationColor="#ffff00", **clipping)


def _aligned_volumes(items: Sequence[Item]) -> dict[Item, Volume]:
    """Return the volumes. One without a calibration gets that of any level of the same shape."""
    volumes = {item: item.content for item in items if isinstance(item.content, Volume)}
    levels = [level.meta for volume in volumes.values() for level in volume.levels() if level.meta.calibrated]
    of_objects = [item for item in items if isinstance(item.content, Rows | MeshOutput)]
    known_labels = {path for item in of_objects for path in item.labels_paths()}
    for item, volume in volumes.items():
        if item.path in known_labels:
            volume = open(volume, labels=True)
        volumes[item] = calibrate_like_image(volume, levels)
    return volumes


def _stated_contrast(stated: Json, meta: Meta) -> list[float] | None:
    """Return the file's display range, unless it is the type's, which shows most images as black."""
    window = stated.get("window") or {}
    start, end = window.get("start"), window.get("end")
    if not (isinstance(start, int | float) and isinstance(end, int | float) and start < end):
        return None
    if meta.dtype.kind in "iu" and not np.iinfo(meta.dtype).min <= start < end < np.iinfo(meta.dtype).max:
        return None
    return [start, end]
