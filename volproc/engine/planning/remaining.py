"""What a run has left to do: the stages with blocks to compute, and the room that they need on the disk."""

from __future__ import annotations

import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from volproc.engine.planning.resume import Decision
from volproc.engine.workfolder import ledgers
from volproc.engine.workfolder.folder import WorkFolder
from volproc.errors import VolprocError
from volproc.graph.stage import Stage
from volproc.ledger import Database
from volproc.memory import format_bytes


def finished_blocks(decisions: Sequence[Decision], db: Database) -> dict[Stage, int]:
    """Return the number of blocks that earlier runs have left of each stage that is resumed."""
    resumed = [decision for decision in decisions if decision.resumes and not decision.manifest.complete]
    done: dict[Stage, int] = {}
    for folder, of_folder in _by_folder(resumed).items():
        keys = {stage: each.manifest.stage_key(stage.name) for each in of_folder for stage in each.stages}
        with ledgers.stored_ledger(folder, of_folder[0].manifest.ledger_id, db) as ledger:
            counts = {} if ledger is None else ledger.counts(list(keys.values()))
        done |= {stage: counts[key][0] for stage, key in keys.items() if key in counts}
    return done


def unfinished_stages(decisions: Sequence[Decision], db: Database) -> dict[Stage, float]:
    """Return each stage that may have blocks left, with the part of its blocks that is left at most."""
    unfinished = [decision for decision in decisions if not decision.manifest.complete]
    left = {stage: 1.0 for decision in unfinished for stage in decision.stages}
    # The ledger is asked only if a stage needs something scarce: a GPU, or much of the disk.
    for folder, of_folder in _by_folder(list(filter(_needs_much, unfinished))).items():
        with suppress(
            VolprocError
        ):  # the run meets the same error when it claims the output, and explains it
            totals = {
                stage["key"]: stage["total"] for stages in folder.summaries().values() for stage in stages
            }
            done = finished_blocks(of_folder, db)
            for decision in of_folder:
                for stage in filter(done.__contains__, decision.stages):
                    key = decision.manifest.stage_key(stage.name)
                    if key in totals and (folder.stages / key).is_dir():
                        left[stage] = 1 - done[stage] / max(totals[key], 1)
    # A stage that writes an output stays, since its blocks are computed again if their chunks are gone.
    return {stage: part for stage, part in left.items() if part > 0 or stage.outputs}


def _needs_much(decision: Decision) -> bool:
    return any(stage.needs == "gpu" or stage.prefers_gpu or stage.disk() for stage in decision.stages)


def _by_folder(decisions: Sequence[Decision]) -> dict[WorkFolder, list[Decision]]:
    by_folder = defaultdict(list)
    for decision in decisions:
        by_folder[decision.folder].append(decision)
    return by_folder


def disk_warnings(decisions: Sequence[Decision], left: dict[Stage, float]) -> list[str]:
    """Return a warning for each disk that may be too small for what the stages in `left` will store."""
    needed: dict[int, float] = defaultdict(float)  # by device
    places: dict[int, Path] = {}
    for decision in decisions:
        size = sum(stage.disk() * left.get(stage, 0) for stage in decision.stages)
        if size:
            place = next(folder for folder in decision.folder.stages.parents if folder.exists())
            device = place.stat().st_dev
            needed[device] += size
            places.setdefault(device, place)
    warnings = []
    for device, size in needed.items():
        free = shutil.disk_usage(places[device]).free
        if size > free:
            warnings.append(
                f"the intermediates may not fit on the disk: they take up to {format_bytes(int(size))}, "
                f"but {places[device]} has {format_bytes(free)} free. workdir= (--workdir) puts them "
                'elsewhere, and vp.Cellpose(method="blocks") stores no flows'
            )
    return warnings
