"""`volproc info`."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import click

from volproc.cli.options import source_options

FORMAT = 1  # of the JSON
_FACTS_OF_A_LEVEL = ("shape", "voxel_size", "translation", "chunks", "shards")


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
        line = f"{name:12} {text}"
        click.echo("".join(letter if letter.isprintable() else "?" for letter in line))


def _facts(path: str, opening: dict[str, Any]) -> dict[str, Any]:
    """Return what --json prints."""
    import volproc as vp
    from volproc.storage.manifest import Manifest
    from volproc.storage.zarr_n5.images import Unfinished

    manifest: Manifest | None
    try:
        volume = vp.open(path, **opening)
    except Unfinished as unfinished:  # it has a manifest, but no array yet
        facts = {"path": unfinished.path}
        manifest = Manifest.from_json(unfinished.manifest, unfinished.path)
    else:
        facts = _volume_facts(volume)
        manifest = volume.origin.open(volume.level).manifest()
    provenance = dict.fromkeys(("operation", "complete", "recipe", "inputs", "findings", "volproc"))
    if manifest is not None:
        provenance = {key: getattr(manifest, key) for key in provenance}
    return {"format": FORMAT} | facts | provenance


def _volume_facts(volume: Any) -> dict[str, Any]:
    meta = volume.meta
    levels = [{key: getattr(level.meta, key) for key in _FACTS_OF_A_LEVEL} for level in volume.levels()]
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
    """Yield the heading and the text of each line."""
    yield "path", facts["path"]
    if "shape" in facts:
        yield from _volume_rows(facts)
    if facts["operation"] is None:
        return
    yield "made by", f"{facts['operation']}, volproc {facts['volproc']}"
    yield "state", "complete" if facts["complete"] else "unfinished; `volproc resume` continues it"
    for finding in facts["findings"]:
        yield "finding", finding
    for name, path in facts["inputs"].items():
        yield "input", f"{name}: {path or 'an array'}"
    for stage, values in (facts["recipe"] or {}).items():
        heading = "recipe"  # only on the first line of each stage
        for key, value in values.items():
            yield heading, f"{stage} {key}: {json.dumps(value, ensure_ascii=False)}"
            heading = ""


def _volume_rows(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from rich.filesize import decimal

    unit = f" {facts['unit']}" if facts["unit"] else ""
    yield "shape", f"{_listed(facts['shape'])} ({decimal(facts['bytes'])})"
    yield "axes", facts["axes"]
    yield "dtype", f"{facts['dtype']}, labels" if facts["is_labels"] else facts["dtype"]
    remark = "" if facts["calibrated"] else " (not stated)"
    yield "voxel size", _listed(facts["voxel_size"]) + unit + remark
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
