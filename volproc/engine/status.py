"""How far outputs are, as it is read back from their manifests and work folders."""

from __future__ import annotations

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from volproc.engine.reports import (
    RetiredWorker,
    StageReport,
    StageSummary,
    report_without_ledger,
    retired_workers,
    stage_report,
)
from volproc.engine.summing import summed_findings, summed_stages
from volproc.engine.workfolder import ledgers
from volproc.engine.workfolder.folder import WorkFolder
from volproc.engine.workfolder.locate import Location, collection_of, locate, missing_images
from volproc.errors import VolprocError
from volproc.graph.lineage.sources import REDONE, InputState
from volproc.graph.lineage.walk import Lineage, lineage_of, redone_inputs
from volproc.storage.fs import paths

log = logging.getLogger("volproc")


@dataclass(frozen=True)
class Status:
    """What `volproc status` shows of one output or collection."""

    path: str
    complete: bool
    running: bool
    stages: list[StageReport]
    findings: list[str]
    operation: str
    inputs: list[dict[str, str]]  # the `name`, `path` and `state` of each
    out_of_date: bool
    redone: list[str]  # the paths of the inputs, near or far, that have been redone since
    upstream: list[Status] = field(default_factory=list)  # the outputs that lead to this one, nearest first
    host: str | None = None  # of the driver, while it runs
    retired: list[RetiredWorker] = field(default_factory=list)  # in the last run
    failed_images: dict[str, str] = field(default_factory=dict)  # by name, what went wrong


def status(out: str | os.PathLike[str], db: str | None = None, workdir: str | None = None) -> Status:
    """Read how far the output at `out` is, and those that lead to it, during a run or after it."""
    locations = locate(out, workdir)
    lineage = lineage_of([location.stored for location in locations], workdir)
    upstream = []
    for earlier in locate_upstream(locations, lineage, workdir):
        try:
            upstream.append(_status_of(earlier, lineage, db))
        except VolprocError as error:
            log.warning("the progress of %s cannot be read: %s", earlier[0].place, error)
    return replace(_status_of(locations, lineage, db), upstream=upstream)


def locate_upstream(locations: list[Location], lineage: Lineage, workdir: str | None) -> list[list[Location]]:
    """Return what `locate` finds at each path of `lineage`, other than those of `locations`.

    If several images of a collection are among them, the collection takes their place.
    """
    own_paths = {location.path for location in locations}
    earlier = [stored for stored in lineage if stored.path not in own_paths]
    images = defaultdict(list)
    for stored in earlier:
        images[collection_of(stored)].append(stored)
    workdirs = {}
    for stored in earlier:
        collection = collection_of(stored)
        place = collection if collection and len(images[collection]) > 1 else stored.path
        workdirs[place] = workdir or stored.manifest.workdir
    upstream = []
    for path, its_workdir in workdirs.items():
        try:
            upstream.append(locate(path, its_workdir))
        except VolprocError as error:
            log.warning("%s is left out: %s", path, error)
    return upstream


def _status_of(locations: list[Location], lineage: Lineage, db: str | None) -> Status:
    own_paths = {location.path for location in locations}
    results = [stored for stored in lineage if stored.path in own_paths]
    # Levels that were added in place have their own image as an input, which goes without saying.
    sources = [source for stored in results for source in lineage[stored] if source.path not in own_paths]
    redone = redone_inputs(lineage, results)
    finished = [location for location in locations if location.manifest.complete]
    unfinished = [location for location in locations if not location.manifest.complete]
    running = [folder for folder in dict.fromkeys(each.folder for each in unfinished) if folder.is_locked()]
    holder = running[0].last_holder() if running else None
    stages = stage_reports(locations, db)
    missing = missing_images(locations)
    failures = [failure for stage in reversed(stages) for failure in stage.failures if failure.image]
    return Status(
        path=locations[0].place,
        complete=not unfinished and not missing,
        running=bool(running),
        stages=stages,
        findings=findings_of(locations, len(missing)),
        operation=locations[0].manifest.operation,
        inputs=_inputs(sources),
        out_of_date=bool(redone),
        redone=redone,
        host=holder.host if holder else None,
        retired=retired_workers((unfinished or finished)[0].folder),
        failed_images={str(failure.image): failure.cause for failure in failures} | missing,
    )


def findings_of(locations: Sequence[Location], missing: int) -> list[str]:
    """Return the findings of an output, or sum up those of a collection that lacks `missing` images."""
    finished = [location for location in locations if location.manifest.complete]
    if locations[0].collection is None:
        return [finding for location in finished for finding in location.manifest.findings]
    unfinished = {location.image for location in locations if not location.manifest.complete}
    by_image: dict[str | None, list[str]] = defaultdict(list)  # labels and their added levels are one image
    for location in finished:
        if location.image not in unfinished:
            by_image[location.image] += location.manifest.findings
    summed = summed_findings(list(by_image.values()))
    if unfinished or missing:
        summed[0] = f"{len(by_image):,} of {len(by_image) + len(unfinished) + missing:,} images are complete"
    return summed


def _inputs(sources: Sequence[InputState]) -> list[dict[str, str]]:
    """Return an entry for each input. The inputs of many images that have the same role share one."""
    by_role = defaultdict(list)
    for source in sources:
        role, _, _ = source.name.partition(" of ")
        by_role[role if role in ("labels", "intensity") else source.name].append(source)
    inputs = []
    for name, alike in by_role.items():
        first = alike[0]
        path = first.path
        if any(source.path != path for source in alike):
            collection = collection_of(first.stored) if first.stored else None
            path = collection or paths.shared_folder([source.path for source in alike])
        state = REDONE if any(source.state == REDONE for source in alike) else first.state
        inputs.append({"name": name, "path": path, "state": state})
    return inputs


def stage_summaries(locations: Sequence[Location]) -> list[list[StageSummary]]:
    """Return for each output the stages that its work folder lists."""
    stored = {folder: folder.summaries() for folder in {each.folder for each in locations}}
    stages = [stored[location.folder].get(location.manifest.id, []) for location in locations]
    return [[StageSummary(**stage) for stage in of_output] for of_output in stages]


def stage_reports(locations: Sequence[Location], db: str | None) -> list[StageReport]:
    """Return how far each stage is, summed over the images of a collection. Finished ones need no ledger."""
    by_folder: dict[WorkFolder, list[tuple[Location, StageSummary]]] = defaultdict(list)
    for location, summaries in zip(locations, stage_summaries(locations), strict=True):
        by_folder[location.folder] += [(location, summary) for summary in summaries]
    return [report for stages in by_folder.values() for report in summed_stages(_reports(stages, db))]


def _reports(stages: Sequence[tuple[Location, StageSummary]], db: str | None) -> list[StageReport]:
    """Return the reports of stages that have one work folder."""
    unfinished = [(location, summary) for location, summary in stages if not location.manifest.complete]
    counted = {}
    if unfinished:
        location = unfinished[0][0]
        current_run = location.folder.read("run") if location.folder.is_locked() else None
        running_since = current_run["since"] if current_run else None
        with ledgers.stored_ledger(
            location.folder, location.manifest.ledger_id, ledgers.database(db)
        ) as ledger:
            counts = {} if ledger is None else ledger.counts([summary.key for _, summary in unfinished])
            for _, summary in unfinished:
                done, failed = counts.get(summary.key, (0, 0))
                if ledger is None or (summary.image is not None and not failed):
                    counted[summary.key] = report_without_ledger(location.place, summary, done)
                else:
                    counted[summary.key] = stage_report(location.place, summary, ledger, running_since)
    return [
        counted.get(summary.key) or report_without_ledger(location.place, summary, summary.total)
        for location, summary in stages
    ]
