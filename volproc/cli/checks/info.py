"""`volproc info`."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import click

from volproc.cli.options import source_options

FORMAT = 1  # of the JSON
_PLACEMENT = ("shape", "voxel_size", "translation", "chunks", "shards")


@click.command()
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@source_options
def info(path: str, as_json: bool, opening: dict[str, Any]) -> None:
    """Show the shape, calibration and levels of PATH, and how volproc made it."""
    facts = _facts(path, opening)
    if as_json:
        click.echo(json.dumps(facts, indent=1))
        return
    for name, text in _rows(facts):
        # Names come from the file, and must not steer the terminal.
        click.echo("".join(c if c.isprintable() else "?" for c in f"{name:12} {text}"))


def _facts(path: str, opening: dict[str, Any]) -> dict[str, Any]:
    import volproc as vp
    from volproc.storage.manifest import Manifest
    from volproc.storage.zarr_n5.images import Unfinished

    manifest: Manifest | None
    try:
        volume = vp.open(path, **opening)
    except Unfinished as early:  # it has a record, but no array yet
        facts = {"path": early.path}
        manifest = Manifest.from_json(early.record, early.path)
    else:
        facts = _of_volume(volume)
        manifest = volume.origin.open(volume.level).manifest()
    made = dict.fromkeys(("operation", "complete", "recipe", "inputs", "findings", "volproc"))
    if manifest is not None:
        made = {key: getattr(manifest, key) for key in made}
    return {"format": FORMAT} | facts | made


def _of_volume(volume: Any) -> dict[str, Any]:
    meta = volume.meta
    levels = [{key: getattr(level.meta, key) for key in _PLACEMENT} for level in volume.levels()]
    return {
        "path": volume.path,
        "axes": meta.axes,
        "dtype": meta.dtype.name,
        "bytes": math.prod(meta.shape) * meta.dtype.itemsize,
        **levels[0],
        "unit": meta.unit,
        "calibrated": meta.calibrated,
        "is_labels": meta.is_labels,
        "channels": [channel.get("label") for channel in meta.channels or ()],
        "time_step": meta.time_step if "t" in meta.axes else None,
        "time_unit": meta.time_unit,
        "levels": levels,
    }


def _rows(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "path", facts["path"]
    if "shape" in facts:
        yield from _volume_rows(facts)
    if facts["operation"] is None:
        return
    yield "made by", f"{facts['operation']}, volproc {facts['volproc']}"
    yield "state", "complete" if facts["complete"] else "unfinished; `volproc resume` continues it"
    yield from (("finding", finding) for finding in facts["findings"])
    yield from (("input", f"{name}: {path or 'an array'}") for name, path in facts["inputs"].items())
    for stage, values in (facts["recipe"] or {}).items():
        for i, (key, value) in enumerate(values.items()):
            text = f"{stage} {key}: {json.dumps(value, ensure_ascii=False)}"
            yield "recipe" * (i == 0), text


def _volume_rows(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from rich.filesize import decimal

    unit = f" {facts['unit']}" if facts["unit"] else ""
    yield "shape", f"{_listed(facts['shape'])} ({decimal(facts['bytes'])})"
    yield "axes", facts["axes"]
    yield "dtype", facts["dtype"] + ", labels" * facts["is_labels"]
    yield "voxel size", _listed(facts["voxel_size"]) + unit + " (not stated)" * (not facts["calibrated"])
    yield "translation", _listed(facts["translation"], ", ") + unit
    if facts["time_step"] is not None:
        yield "time step", f"{facts['time_step']:g} {facts['time_unit'] or ''}".rstrip()
    if any(facts["channels"]):
        yield "channels", ", ".join(str(name or "unnamed") for name in facts["channels"])
    yield "chunks", _listed(facts["chunks"]) if facts["chunks"] else "none"
    if facts["shards"]:
        yield "shards", _listed(facts["shards"])
    yield "levels", str(len(facts["levels"]))
    for number, level in enumerate(facts["levels"][1:], 1):
        yield f"  {number}", f"{_listed(level['shape'])}, voxel size {_listed(level['voxel_size'])}"


def _listed(numbers: Sequence[float], between: str = " x ") -> str:
    return between.join(str(n) if isinstance(n, int) else f"{n:.7g}" for n in numbers)
