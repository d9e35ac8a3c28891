"""Labels at image/labels/NAME must have the levels of their image, so a run adds them unasked."""

from __future__ import annotations

from collections.abc import Sequence

from volproc.graph.operation import Operation
from volproc.graph.volume import Volume, open
from volproc.ops.pyramid.add_levels import AddLevels
from volproc.ops.pyramid.levels import Scaling
from volproc.storage.fs import paths


def levels_for_labels(operations: Sequence[Operation]) -> list[Operation]:
    """The operations to run besides `operations`. Those that add levels also learn of the others here."""
    extensions = {each.path: each for each in operations if isinstance(each, AddLevels)}
    makers = {output.path: each for each in operations for output in each.outputs if not output.in_place}
    labels = {path: _made(maker, path) for path, maker in makers.items() if _image_of(path)}
    for image in extensions.values():
        if image.base.operation is None:  # an image that is made anew may lose the labels in it
            stored = [path for path, ours in image.output.labels().items() if ours]
            labels = {path: open(path) for path in stored if path not in makers} | labels
    added = {
        path: _follower(volume)
        for path, volume in labels.items()
        if path not in extensions and volume is not None and AddLevels.suits(volume)
    }
    for extension in (extensions | added).values():
        if (above := _image_of(extension.path)) in extensions:
            extensions[above].followers.add(extension.path)
            extension.overlay(Volume(extensions[above].origin))
        elif above in makers and (made := _made(makers[above], above)) and AddLevels.suits(made):
            extension.overlay(made)
    needed = [each for each in added.values() if each.has_work()]
    for extension in (*extensions.values(), *needed):
        extension.readers = [each.name for each in operations if _reads_added(each, extension)]
    return list(needed)


def _image_of(path: str) -> str:
    """What would be the image of labels at `path`, or ""."""
    above = paths.ancestors(path)
    return above[1] if len(above) > 1 and paths.name(above[0]) == "labels" else ""


def _made(operation: Operation, path: str) -> Volume | None:
    """Level 0 of the volume that `operation` writes at `path`, unless that is some other file."""
    outputs = (volume for stage in operation.stages() for volume in stage.outputs)
    return next((volume for volume in outputs if (volume.path, volume.level) == (path, 0)), None)


def _follower(labels: Volume) -> AddLevels:
    follower = AddLevels(labels, Scaling())
    follower.automatic = True
    # The user may have added these levels before, by a method of their choice.
    stored = follower.output.read_manifest()
    methods = [stage["method"] for stage in ((stored and stored.recipe) or {}).values() if "method" in stage]
    follower.scaling = Scaling(method=methods[0] if methods else None)
    return follower


def _reads_added(operation: Operation, extension: AddLevels) -> bool:
    """Whether `operation` opened by its path a level that `extension` added in an earlier run."""

    def stored(result: object) -> bool:
        return isinstance(result, Volume) and result.operation is None and result.path == extension.path

    if operation is extension or not any(map(stored, operation.inputs.values())):
        return False
    read = [*operation.inputs.values(), *(volume for stage in operation.stages() for volume in stage.inputs)]
    own = len(extension.base.origin.levels())
    return any(isinstance(each, Volume) and stored(each) and each.source().level >= own for each in read)
