"""Letting the user mend a damaged file of an input, and then resume.

Replacing the file is an edit, which would make the finished blocks stale. So a run that ends with failed
blocks notes in the manifest which files none but those blocks have read.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from volproc.engine.driver.outputs.output_run import OutputRun
from volproc.engine.driver.outputs.stage_run import StageRun
from volproc.graph import run_state
from volproc.graph.block import region_index
from volproc.graph.grid import Grid
from volproc.graph.lineage import files
from volproc.graph.stage import Stage
from volproc.graph.volume import Volume
from volproc.ledger import FAILED
from volproc.storage.manifest import InputFiles

_MOST_FAILED_BLOCKS = 100  # with more, the cause is hardly a damaged file


def allow_mending(output_run: OutputRun) -> None:
    """Store which files of an unfinished output's inputs may still change."""
    if output_run.manifest.complete:
        return
    input_files: InputFiles = {}
    for stage_run in output_run.stage_runs:
        recorded = output_run.manifest.input_files.get(stage_run.stage.name)
        if recorded is not None and stage_run.prepared:  # any other stage has read nothing yet
            input_files[stage_run.stage.name] = _with_mendable_files(stage_run, recorded)
    output_run.store_input_files(input_files)


def _with_mendable_files(stage_run: StageRun, recorded: dict[str, files.Entry]) -> dict[str, files.Entry]:
    stage = stage_run.stage
    if not 0 < stage_run.failing <= _MOST_FAILED_BLOCKS:
        return recorded
    failed = {row.block for row in stage.ledger.rows(stage.key, FAILED)}
    # A file holds a box of voxels. So if any other block reads it, one next to a failed block does too.
    around = {other for index in failed for other in _neighbours(stage.grid, index)} - failed
    results = run_state.current().results_read[stage_run.output_run.operation][stage.name]
    entries = dict(recorded)
    for key, entry in recorded.items():
        volume = results[key]
        if isinstance(volume, Volume) and stage.reads_locally(volume):
            names = _files_read(stage, volume, failed) - _files_read(stage, volume, around)
            entries[key] = files.with_mendable(entry, volume, names)
    return entries


def _neighbours(grid: Grid, index: int) -> Iterable[int]:
    """Return the blocks that touch a block, in space or in time."""
    positions = zip(grid.cell(index), grid.counts, strict=True)
    ranges = [range(max(position - 1, 0), min(position + 2, count)) for position, count in positions]
    return map(grid.index, itertools.product(*ranges))


def _files_read(stage: Stage, volume: Volume, blocks: Iterable[int]) -> set[str]:
    """Return the names of the files of `volume` that these blocks read."""
    reader = stage.reader(volume)
    halo = stage.halo if stage.reads_halo else None
    names = set()
    for index in blocks:
        time = stage.grid.cell(index)[0]
        box = region_index(reader.meta, time, stage.grid.roi(index, halo))
        names |= {name for name, _ in reader.local_files(reader.stored_index(box))}
    return names
