"""The one mechanism by which every operation on volumes also takes a collection."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from volproc.errors import InputError
from volproc.graph.collection import Collection, open_images
from volproc.graph.opening import open, open_ids
from volproc.graph.operation import Operation, operation_of
from volproc.graph.volume import Volume
from volproc.storage.collections.finding import find_images, is_plate_of_several
from volproc.storage.collections.output import CollectionOutput
from volproc.storage.fs import paths
from volproc.text import listed

Function = TypeVar("Function", bound=Callable[..., Any])
# Takes the operation of each image by name, why the other images have none, and the source.
Combine = Callable[[dict[str, Any], dict[str, str], Collection], Any]

_OTHER_VOLUMES = ("mask", "intensity", "like", "parents")  # the arguments that may be paths of volumes
_VOLUMES_OF_IDS = ("mask", "parents")


def for_each_image(
    function: Function | None = None, *, combine: Combine | None = None, writes_images: bool = True
) -> Any:
    """Let an operation `function(source, out, *, options)` take a collection or a plate as its source.

    It is then called for each image, and returns a collection. Collections among its options are matched by
    name. With `combine`, all images have the same `out`, and that function makes their one result.
    Without `writes_images`, each result is a plain folder, and never a field of a plate.
    """
    if function is None:
        return functools.partial(for_each_image, combine=combine, writes_images=writes_images)
    signature = inspect.signature(function)
    source_name = next(iter(signature.parameters))

    @functools.wraps(function)
    def operation(*arguments: Any, **keywords: Any) -> Any:
        source = arguments[0] if arguments else keywords.get(source_name)
        if not isinstance(source, Collection) and not is_plate_of_several(source):
            return function(*arguments, **keywords)
        options = dict(signature.bind(*arguments, **keywords).arguments)
        source = open_images(options.pop(source_name))
        out = options.pop("out", None)
        for name in _OTHER_VOLUMES:
            if options.get(name) is not None:
                options[name] = _opened(options[name], source, holds_ids=name in _VOLUMES_OF_IDS)
        if combine is None:
            return _to_collection(function, source, out, options, writes_images)
        # Other decorators would look at the one output once for each image.
        plain = inspect.unwrap(function)
        results, failures = _call_for_each(plain, source, lambda name, volume: out, options)
        return combine({name: result.operation for name, result in results.items()}, failures, source)

    return cast(Function, operation)


def _to_collection(
    function: Callable[..., Volume], source: Collection, out: Any, options: Any, writes_images: bool
) -> Collection:
    output = CollectionOutput(out, options.get("storage"), source.place, source.plate, writes_images)
    output.check([] if source.place is None else [source.place])

    def out_of(name: str, volume: Volume) -> str | None:
        return None if out is None else output.path_of(name, volume.path)

    results, output.failures = _call_for_each(function, source, out_of, options)
    operations = {name: cast(Operation, operation_of(volume)) for name, volume in results.items()}
    for name, operation in operations.items():
        operation.collection = output
        operation.image = name
        output.images[name] = operation.path
    next(iter(operations.values())).link_images(operations)
    images = {name: results[name] if name in results else output.failures[name] for name in source}
    return Collection(images, output.place, source.plate)


def _call_for_each(
    function: Callable[..., Any], source: Collection, out_of: Callable[[str, Volume], Any], options: Any
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return by name the result of each image, and why the others have none."""
    _check_names(options, source)
    results = {}
    failures = dict(source.failures)
    for name, volume in source.volumes.items():
        try:
            matched = _matched(options, name)
            for other in (volume, *matched.values()):
                if isinstance(other, Volume) and other.operation is None:
                    other.require_finished()
            results[name] = function(volume, out_of(name, volume), **matched)
        except InputError as error:
            if name == next(reversed(source.volumes)) and not results:
                raise  # it fails for all images, so the arguments are at fault
            failures[name] = str(error)
    return results, failures


def _opened(value: Any, source: Collection, *, holds_ids: bool) -> Any:
    """Open a path as a collection if it has images with the source's names, and else as a volume."""
    if isinstance(value, Collection | Volume):
        return value
    if isinstance(value, Mapping):
        return {key: _opened(item, source, holds_ids=holds_ids) for key, item in value.items()}
    if has_images_of(value, source):
        return open_images(value, labels=holds_ids or None)
    return open_ids(value) if holds_ids else open(value)


def has_images_of(path: Any, source: Collection, pattern: str | None = None) -> bool:
    """Return whether `path` leads to several images, or is a folder or glob, with names from `source`."""
    if not isinstance(path, str | os.PathLike):
        return False
    found = find_images(path, pattern)
    is_one_image = list(found.sources.values()) == [paths.absolute(path)]
    return not is_one_image and (found.plate is not None or not found.sources.keys().isdisjoint(source))


def _check_names(value: Any, source: Collection) -> None:
    """Raise unless each collection in `value` has all images of `source`."""
    if isinstance(value, Collection):
        missing = [name for name in source.volumes if name not in value]
        if missing:
            raise InputError(
                f"images are matched by name, but {value} lacks {listed(missing)}; "
                f"it has {listed(list(value))}"
            )
    elif type(value) in (dict, list, tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _check_names(item, source)


def _matched(value: Any, name: str) -> Any:
    """Return `value`, with the image `name` in place of each collection in its dicts and lists."""
    if isinstance(value, Collection):
        return value[name]
    if type(value) is dict:
        return {key: _matched(item, name) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_matched(item, name) for item in value)
    return value
