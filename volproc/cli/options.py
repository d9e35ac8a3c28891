"""Flags that several commands share.

Each decorator gathers its flags into one argument, so a command's signature shows only its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import click

Function = Callable[..., Any]


class Numbers(click.ParamType):
    """One number, or several with commas between."""

    def __init__(self, kind: type[int] | type[float]) -> None:
        self.kind = kind
        self.name = "N[,N...]"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):
            return value
        try:
            numbers = tuple(map(self.kind, value.split(",")))
        except ValueError:
            kind = "whole numbers" if self.kind is int else "numbers"
            self.fail(f"{value!r} is not a list of {kind} such as 64,128,128.", param, ctx)
        return numbers[0] if len(numbers) == 1 else numbers


INTS = Numbers(int)
FLOATS = Numbers(float)


def gathered(name: str, build: Function, *options: click.Option) -> Callable[[Function], Function]:
    """Return a decorator that adds `options` to a command, and gathers them into the argument `name`.

    `build` is called with the options that the user gave, by keyword, and returns that argument.
    """

    def decorate(command: Function) -> Function:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> Any:
            given: dict[Any, Any] = {}
            for option in options:
                value = arguments.pop(str(option.name))
                if value is not None and value != ():  # () is a repeatable flag that was not given
                    given[option.name] = value
            return command(**arguments, **{name: build(**given)})

        # click collects a command's options in this attribute, from the bottom decorator upward.
        earlier = getattr(command, "__click_params__", [])
        wrapper.__click_params__ = [*earlier, *reversed(options)]  # type: ignore[attr-defined]
        return wrapper

    return decorate


def channel_value(text: str) -> int | str:
    """Return a channel's index if `text` is a number, and else its name."""
    return int(text) if text.isdecimal() else text


def _times(text: str) -> int | slice:
    try:
        return _slice(text) if ":" in text else int(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a time point, or a range such as 10:20") from None


def _roi(text: str) -> tuple[slice, ...]:
    try:
        return tuple(_slice(part) for part in text.split(","))
    except ValueError:
        raise ValueError(f"{text!r} is not a region such as 0:64,100:300,:") from None


def _slice(text: str) -> slice:
    start, stop = text.split(":")
    return slice(int(start) if start else None, int(stop) if stop else None)


def _storage(**given: Any) -> Any:
    from volproc.storage.options import Storage

    return Storage(**given)


SELECTION = (
    click.Option(["--level"], type=int, help="Level of a multiscale input.  [default: 0]"),
    click.Option(["--channel"], type=channel_value, metavar="INDEX|NAME", help="Take a channel, or A,B."),
    click.Option(["--time"], type=_times, metavar="T|A:B", help="Take a time point, or a range."),
    click.Option(["--roi"], type=_roi, metavar="A:B,...", help="Take a region, in voxels."),
    click.Option(["--axes"], help="The input's axes as stored, such as yxc."),
    click.Option(["--labels/--no-labels"], default=None, help="Whether the input's values are object ids."),
    click.Option(["--pattern"], help="Expression that finds a block's place in its file name."),
)
CALIBRATION = (
    click.Option(["--voxel-size"], type=FLOATS, help="The input's voxel size, in place of the file's."),
    click.Option(["--translation"], type=FLOATS, help="The centre of the input's voxel 0."),
    click.Option(["--unit"], help="The unit of the voxel size, such as um."),
)

# Passes a command the argument `opening`, which holds keyword arguments for vp.open.
source_options = gathered("opening", dict, *SELECTION, *CALIBRATION)

each_option = click.option("--each", is_flag=True, help="IN is many images. A plate needs no flag.")


def open_source(source: str, each: bool, opening: dict[str, Any]) -> Any:
    """Return the input of a command: a collection with `each`, or if it is a plate, and else a volume."""
    import volproc as vp

    return (
        vp.open_images(source, **opening)
        if each or _is_plate(source, opening)
        else vp.open(source, **opening)
    )


def open_labels(source: str, each: bool, opening: dict[str, Any]) -> Any:
    """As `open_source`, for an input that holds ids."""
    import volproc as vp
    from volproc.graph.opening import open_ids

    if each or _is_plate(source, opening):
        return vp.open_images(source, **{"labels": True} | opening)
    return open_ids(source, **opening)


def _is_plate(source: str, opening: dict[str, Any]) -> bool:
    from volproc.storage.collections import finding, plate_files

    return plate_files.names_wells(opening.get("pattern")) or finding.is_plate_of_several(source)


def open_beside(source: Any, path: str, opening: dict[str, Any]) -> Any:
    """Return a further input: a collection if it has images with the names of `source`, and else a volume."""
    import volproc as vp
    from volproc.ops.each_image import has_images_of

    if isinstance(source, vp.Collection) and has_images_of(path, source, opening.get("pattern")):
        return vp.open_images(path, **opening)
    return vp.open(path, **opening)


# Passes a command the argument `storage`, which is a vp.Storage.
storage_options = gathered(
    "storage",
    _storage,
    click.Option(["--format"], type=click.Choice(["ome-zarr-0.5", "ome-zarr-0.4", "zarr", "n5"])),
    click.Option(["--chunks"], type=INTS, help="The output's chunks, in voxels."),
    click.Option(["--shards"], type=INTS, help="The output's shards, in voxels."),
    click.Option(["--codec"], type=click.Choice(["blosc", "zstd", "gzip", "none"])),
)
