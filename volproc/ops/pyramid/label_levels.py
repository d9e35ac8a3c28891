"""Giving labels the levels of their image.

OME-Zarr requires the labels at `image/labels/NAME` to have as many levels as their image. So a run that
writes such labels, or changes the levels of their image, adds the levels of the labels unasked.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from volproc.graph.opening import open
from volproc.graph.operation import Operation
from volproc.graph.volume import Volume
from volproc.ops.pyramid.add_levels import AddLevels
from volproc.ops.pyramid.options import PyramidOptions
from volproc.storage.fs import paths
from volproc.storage.zarr_n5.image_output import ImageOutput


def levels_for_labels(operations: Sequence[Operation]) -> list[Operation]:
    """Return the `AddLevels` operations that a run of `operations` must add for labels.

    This is a hook: see `Operation.extra_operations`. It also links each `AddLevels` to the operations of the
    run that write its parent image, follow it, or read its levels.
    """
    # All these mappings are by path. A writer makes a new volume, and does not merely add levels to one.
    writers = {output.path: each for each in operations for output in each.outputs if not output.in_place}
    requested = {each.path: each for each in operations if isinstance(each, AddLevels)}

    automatic = {
        path: _automatic_operation(labels)
        for path, labels in _affected_labels(writers, requested).items()
        if path not in requested and _is_ome_zarr(labels)
    }
    for operation in (requested | automatic).values():
        _link_to_parent_image(operation, writers, requested)
    needed = [operation for operation in automatic.values() if operation.labels_may_change()]
    for operation in needed:
        cause = writers.get(operation.path) or requested[str(_parent_image_path(operation.path))]
        operation.collection = cause.collection  # so that it needs no work folder of its own
        operation.image = cause.image
    readers = defaultdict(list)
    for reader in operations:
        for path in {result.path for result in reader.inputs.values()}:
            readers[path].append(reader)
    for operation in (*requested.values(), *needed):
        candidates = readers[operation.path]
        operation.path_readers = [other.name for other in candidates if _reads_added_level(other, operation)]
    return list(needed)


def _affected_labels(
    writers: Mapping[str, Operation], requested: Mapping[str, AddLevels]
) -> dict[str, Volume]:
    """Return the labels that the run writes, and those by volproc in the images that it adds levels to."""
    labels = {}
    for image in requested.values():
        if image.base.operation is not None:  # an image that is written anew may lose the labels in it
            continue
        for path, finished_by_volproc in image.output.labels().items():
            if finished_by_volproc and path not in writers:
                labels[path] = open(path)
    for path, writer in writers.items():
        volume = _written_volume(writer, path) if _parent_image_path(path) else None
        if volume is not None:
            labels[path] = volume
    return labels


def _automatic_operation(labels: Volume) -> AddLevels:
    operation = AddLevels(labels, PyramidOptions())
    operation.automatic = True
    # The user may have added these levels before, by a method of their choice, which is then kept.
    manifest = operation.output.read_manifest()
    stage_recipes = manifest.recipe.values() if manifest and manifest.recipe else ()
    methods = [recipe["method"] for recipe in stage_recipes if "method" in recipe]
    if methods:
        operation.options = PyramidOptions(method=methods[0])
    return operation


def _link_to_parent_image(
    labels: AddLevels, writers: Mapping[str, Operation], requested: Mapping[str, AddLevels]
) -> None:
    """If the run writes the parent image or adds levels to it, make `labels` follow the result."""
    path = _parent_image_path(labels.path)
    if path is None:
        return
    if path in requested:
        requested[path].following_labels.add(labels.path)
        labels.follow(Volume(requested[path].origin))
    elif path in writers:
        image = _written_volume(writers[path], path)
        if image is not None and _is_ome_zarr(image):
            labels.follow(image)


def _parent_image_path(path: str) -> str | None:
    """Return `image` for a path of the form `image/labels/NAME`, and None for any other."""
    ancestors = paths.ancestors(path)
    if len(ancestors) > 1 and paths.name(ancestors[0]) == "labels":
        return ancestors[1]
    return None


def _written_volume(operation: Operation, path: str) -> Volume | None:
    """Return level 0 of the volume that `operation` writes at `path`, or None if it writes a plain file."""
    for stage in operation.stages():
        for volume in stage.outputs:
            if volume.path == path and volume.level == 0:
                return volume
    return None


def _is_ome_zarr(volume: Volume) -> bool:
    """Return whether a volume that volproc writes or wrote is OME-Zarr, the only format with labels."""
    output = volume.origin.output or ImageOutput.at(str(volume.path))
    assert isinstance(output, ImageOutput)
    return not output.bare and output.kind != "n5"


def _reads_added_level(reader: Operation, adder: AddLevels) -> bool:
    """Return whether `reader` opened, by its path, a level that `adder` added in an earlier run."""

    def opened_by_path(results: Sequence[object]) -> list[Volume]:
        volumes = [result for result in results if isinstance(result, Volume)]
        return [volume for volume in volumes if volume.operation is None and volume.path == adder.path]

    volumes = opened_by_path(list(reader.inputs.values()))
    if reader is adder or not volumes:
        return False
    # A stage may read another level than the operation was given, as that of `vp.resample` does.
    for stage in reader.stages():
        volumes += opened_by_path(stage.inputs)
    return any(volume.reader().level >= len(adder.own_levels()) for volume in volumes)
