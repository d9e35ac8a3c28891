"""One self-contained HTML page about an output, and about the outputs that it was made from."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from volproc.engine.status import findings_of, locate_upstream, stage_reports, stage_summaries
from volproc.engine.summing import object_count
from volproc.engine.workfolder import ledgers, saved_plan
from volproc.engine.workfolder.folder import WorkFolder
from volproc.engine.workfolder.locate import Location, locate, missing_images
from volproc.engine.workfolder.saved_plan import SavedPlan
from volproc.errors import InputError, VolprocError
from volproc.graph.lineage.walk import lineage_of, out_of_date_message, redone_inputs
from volproc.graph.opening import open
from volproc.graph.volume import Volume
from volproc.ops.stitch.layout import Layout
from volproc.ops.stitch.shading.stages import FIELD_TABLE
from volproc.report import figures, many_images
from volproc.storage.fs.atomic import read_json, write_bytes
from volproc.storage.zarr_n5.image_output import ImageOutput
from volproc.text import duration
from volproc.version import VERSION

PlanLoader = Callable[[WorkFolder], SavedPlan]
log = logging.getLogger("volproc")


def write_page(
    out: str,
    page: str | None,
    db: str | None,
    workdir: str | None,
    load_plan: PlanLoader = saved_plan.load_for_command,
) -> Path:
    """Write the page about `out`, by default beside it, and return its path.

    `load_plan` gives the operations behind an output, which tell the image that labels were made from.
    """
    locations = locate(out, workdir)
    path = Path(os.path.abspath(page)) if page else _default_path(locations[0])
    if path.suffix.lower() not in (".html", ".htm") or not path.parent.is_dir():
        raise InputError(f"the page must be an .html file in a folder that exists, not {path}")
    lineage = lineage_of([location.stored for location in locations], workdir)
    sections = []
    for found in (locations, *locate_upstream(locations, lineage, workdir)):
        for group in [found] if found[0].collection else [[location] for location in found]:
            redone = redone_inputs(lineage, [each.stored for each in group if each.stored in lineage])
            out_of_date = out_of_date_message(group[0].place, redone) if redone else None
            sections.append(_section_of(group, db, load_plan) | {"out_of_date": out_of_date})
    text = _template().render(title=Path(locations[0].place).name, sections=sections, version=VERSION)
    write_bytes(path, text.encode(errors="replace"))
    return path


def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"duration": duration, "count": "{:,}".format}
    source = resources.files("volproc.report").joinpath("page.html").read_text("utf-8")
    return environment.from_string(source)


def _default_path(location: Location) -> Path:
    """Return a path beside the store that holds the output, or in the work folder if that is remote."""
    container = ImageOutput(location.place).container
    if "://" in container or "{name}" in container:
        return location.folder.path / "report.html"
    inner_path = location.place.removeprefix(container).replace("/", ".")
    return Path(f"{container}{inner_path}.report.html")


def _section_of(locations: list[Location], db: str | None, load_plan: PlanLoader) -> dict[str, Any]:
    """Return what the template shows of one output, or of a collection with one image as an example."""
    if locations[0].collection is None:
        return _section(locations[0], db, load_plan) | {"images": None}
    example = max(
        locations, key=lambda each: (each.manifest.complete, object_count(each.manifest.findings) or 0)
    )
    section = _section(replace(example, collection=None), db, load_plan)
    missing = missing_images(locations)
    is_complete = not missing and all(each.manifest.complete for each in locations)
    findings = findings_of(locations, len(missing))
    return section | {
        "path": example.place,
        "name": Path(example.place).name,
        "manifest": replace(example.manifest, complete=is_complete, findings=findings, inputs={}),
        "stages": [{"report": report, "timing": None} for report in stage_reports(locations, db)],
        "missing": section["missing"] + [f"{image}: {why}" for image, why in missing.items()],
        "images": {"example": example.image, **many_images.overview(locations, missing)},
        "audit": None,
    }


def _section(location: Location, db: str | None, load_plan: PlanLoader) -> dict[str, Any]:
    """Return what the template shows of one output. A part that cannot be had is named as missing."""
    manifest = location.manifest
    missing: list[str] = []

    def part(name: str, build: Callable[..., Any], *arguments: Any) -> Any:
        if name != "stages" and not manifest.complete:
            return None
        try:
            return build(location, *arguments)
        except VolprocError as error:
            missing.append(f"No {name}: {error}")
            return None

    return {
        "path": location.path,
        "name": Path(location.path).name,
        "manifest": manifest,
        "recipe": json.dumps(manifest.recipe, indent=2, ensure_ascii=False),
        "stages": part("stages", _stages, db),
        "slices": part("slices", _slices, load_plan, missing),
        "sizes": part("sizes", _object_sizes),
        "audit": part("audit", _last_audit),
        "layout": part("layout", _layout_picture),
        "fields": part("fields", _flat_fields),
        "missing": missing,
    }


def _stages(location: Location, db: str | None) -> list[dict[str, Any]]:
    stages = []
    with ledgers.stored_ledger(location.folder, location.manifest.ledger_id, ledgers.database(db)) as ledger:
        [summaries] = stage_summaries([location])
        reports = stage_reports([location], db)
        if len(summaries) > len(reports):  # a table has a stage for each image, and they are summed up
            return [{"report": report, "timing": None} for report in reports]
        for summary, report in zip(summaries, reports, strict=True):
            timing = None if ledger is None else figures.timing(summary, ledger)
            stages.append({"report": report, "timing": timing})
    return stages


def _slices(location: Location, load_plan: PlanLoader, missing: list[str]) -> dict[str, str] | None:
    """Return pictures of a volume. Labels are drawn over the image that they were made from."""
    if location.in_place or os.path.isfile(location.path) or location.manifest.operation == "mesh":
        return None
    volume = open(location.path)
    boxes = ImageOutput.at(location.path).read_table("boxes")
    if not volume.is_labels or "source" not in location.manifest.inputs:
        return figures.slices(volume, None, boxes)
    try:
        plan = load_plan(location.folder)
        source = plan.operation_at(location).inputs["source"]
    except InputError as error:
        missing.append(f"The labels are shown without their image: {error}")
        log.warning("%s is shown without its image: %s", location.path, error)
        return figures.slices(volume, None, boxes)
    assert isinstance(source, Volume)
    with plan.activate():
        lies_under_labels = not source.is_labels and source.meta.spatial_shape == volume.meta.spatial_shape
        return figures.slices(volume, source if lies_under_labels else None, boxes)


def _object_sizes(location: Location) -> dict[str, Any] | None:
    if location.manifest.operation not in ("segment", "select"):
        return None
    sizes = ImageOutput.at(location.path).read_table("sizes")
    if sizes is None or len(sizes) == 0:
        return None
    return figures.histogram(sizes)


def _last_audit(location: Location) -> dict[str, Any] | None:
    """Return the findings of the last `volproc audit`, unless the labels have been redone since."""
    audit = read_json(location.folder.path / "audit.json")
    if audit and audit.get("output") == location.manifest.identity():
        return audit
    return None


def _flat_fields(location: Location) -> dict[str, str] | None:
    """Return by caption a picture of the shading that was taken out of each channel of a fused volume."""
    if location.manifest.operation != "fuse":
        return None
    fields = ImageOutput.at(location.path).read_table(FIELD_TABLE)
    return None if fields is None else figures.flat_fields(fields, open(location.path).meta.channels)


def _layout_picture(location: Location) -> str | None:
    if location.manifest.operation != "register":
        return None
    return figures.data_url(Layout(location.path).picture())
