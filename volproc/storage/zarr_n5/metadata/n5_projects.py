"""What BigDataViewer and Paintera say about an N5 image outside the image's own group."""

from __future__ import annotations

import re
from xml.etree import ElementTree

from volproc.storage.fs import paths
from volproc.storage.zarr_n5.nodes import Json, Node, read_node

_BIG_DATA_VIEWER_IMAGE = re.compile(r"(?P<folder>.*)/(?P<name>[^/]*)\.n5/setup(?P<setup>\d+)/timepoint\d+")


def big_data_viewer_attributes(image: Node) -> Json:
    """Return what BigDataViewer states about an image, as if it were among the image's attributes.

    BigDataViewer keeps the downsampling factors in the group above the image, which it calls a setup, and
    the voxel size in an XML file beside the store. For an image of any other program, the result is empty.
    """
    place = _BIG_DATA_VIEWER_IMAGE.fullmatch(image.path)
    if place is None:
        return {}
    attributes = {}
    setup = _parent(image)
    if setup is not None:
        attributes["scales"] = setup.attributes.get("downsamplingFactors")

    xml = None if paths.is_remote(image.path) else paths.read(place["folder"], f"{place['name']}.xml")
    if xml:
        voxel_size = ElementTree.fromstring(xml).find(f".//ViewSetup[id='{place['setup']}']/voxelSize")
        if voxel_size is not None:
            attributes["resolution"] = [float(size) for size in voxel_size.findtext("size", "").split()]
            attributes["unit"] = voxel_size.findtext("unit")
    return attributes


def paintera_holds_labels(image: Node) -> bool | None:
    """Return whether the image "data" of a Paintera dataset holds labels. None if it is not Paintera's."""
    dataset = _parent(image)
    description = dataset.attributes.get("painteraData") if dataset else None
    if description is None:
        return None
    return description.get("type") == "label"


def _parent(node: Node) -> Node | None:
    folder, _, _ = node.path.rpartition("/")
    return read_node(folder, "n5")
