"""One self-contained HTML page about an output, and about the outputs that it was made from."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from volproc.engine.inspection import entries, stage_reports
from volproc.engine.workfolder import ledgers
from volproc.engine.workfolder.locate import Place, locate
from volproc.engine.workfolder.saved_plan import load_operation
from volproc.errors import InputError, VolprocError
from volproc.graph.volume import Volume, open
from volproc.ops.stitch.layout import TilePlacement
from volproc.report import figures
from volproc.storage.fs.atomic import read_json, write_bytes
from volproc.storage.zarr_n5.image_output import ImageOutput
from volproc.text import duration
from volproc.version import VERSION


def write_page(out: str, page: str | None, db: str | None, workdir: str | None) -> Path:
    """Write the page, by default beside the output, and return its path."""
    places = locate(out, workdir)
    path = Path(os.path.abspath(page)) if page else _beside(places[0])
    if path.suffix.lower() not in (".html", ".htm") or not path.parent.is_dir():
        raise InputError(f"the page must be an .html file in a folder that exists, not {path}")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"duration": duration, "count": "{:,}".format}
    template = environment.from_string(
        resources.files("volproc.report").joinpath("page.html").read_text("utf-8")
    )
    sections = [_section(place, db) for place in _lineage(places, workdir, set())]
    text = template.render(title=Path(places[0].path).name, sections=sections, version=VERSION)
    write_bytes(path, text.encode(errors="replace"))
    return path


def _beside(place: Place) -> Path:
    container = ImageOutput(place.path).container
    if "://" in container:
        return place.folder.path / "report.html"
    inner = place.path.removeprefix(container).replace("/", ".")
    return Path(f"{container}{inner}.report.html")


def _lineage(places: list[Place], workdir: str | None, seen: set[str]) -> Iterator[Place]:
    seen.add(places[0].path)
    yield from places
    for path in places[0].record.inputs.values():
        if path is not None and path not in seen:
            with contextlib.suppress(InputError):  # an input that volproc did not make
                yield from _lineage(locate(path, workdir), workdir, seen)


def _section(place: Place, db: str | None) -> dict[str, Any]:
    record = place.record
    section: dict[str, Any] = {
        "path": place.path,
        "name": Path(place.path).name,
        "record": record,
        "recipe": json.dumps(record.recipe, indent=2, ensure_ascii=False),
        "missing": [],
    }
    parts = {"stages": _stages, "slices": _slices, "sizes": _sizes, "audit": _audit, "layout": _layout}
    for name, part in parts.items():
        try:
            section[name] = part(place, db) if record.complete or name == "stages" else None
        except VolprocError as error:
            section[name] = None
            section["missing"].append(f"No {name}: {error}")
    return section


def _stages(place: Place, db: str | None) -> list[dict[str, Any]]:
    with ledgers.stored_ledger(place.folder, place.record.id, ledgers.database(db)) as ledger:
        return [
            {"report": report, "timing": ledger and figures.timing(entry, ledger)}
            for entry, report in zip(entries(place), stage_reports(place, db), strict=True)
        ]


def _slices(place: Place, _: str | None) -> list[figures.Picture] | None:
    if place.in_place or os.path.isfile(place.path):
        return None
    volume, image = open(place.path), None
    if volume.is_labels:
        with contextlib.suppress(InputError):  # the labels are then shown by themselves
            image = load_operation(place.path, place.record.workdir).inputs.get("source")
    if (
        not isinstance(image, Volume)
        or image.is_labels
        or image.meta.spatial_shape != volume.meta.spatial_shape
    ):
        image = None
    return figures.slices(volume, image, ImageOutput.at(place.path).read_table("boxes"))


def _sizes(place: Place, _: str | None) -> dict[str, Any] | None:
    sizes = ImageOutput.at(place.path).read_table("sizes") if place.record.operation == "segment" else None
    return figures.histogram(sizes) if sizes is not None and len(sizes) else None


def _audit(place: Place, _: str | None) -> dict[str, Any] | None:
    audit = read_json(place.folder.path / "audit.json")
    return audit if audit and audit.get("output") == place.record.identity() else None


def _layout(place: Place, _: str | None) -> str | None:
    return (
        figures.embedded(TilePlacement.read(place.path).picture())
        if place.record.operation == "register"
        else None
    )
