"""What a run has left to do: the stages with blocks to compute, and the room that they need on the disk."""

from __future__ import annotations

import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from volproc.engine.planning.resume import Decision
from volproc.engine.workfolder import ledgers
from volproc.errors import VolprocError
from volproc.graph.stage import Stage
from volproc.ledger import DONE, Database
from volproc.memory import format_bytes


def unfinished_stages(decisions: Sequence[Decision], db: Database) -> dict[Stage, float]:
    """Return each stage that may have blocks left, with the part of its blocks that is left at most."""
    left: dict[Stage, float] = {}
    for decision in decisions:
        if not decision.manifest.complete:
            left |= _unfinished_stages_of(decision, db)
    return left


def _unfinished_stages_of(decision: Decision, db: Database) -> dict[Stage, float]:
    """The ledger is asked only if a stage needs something scarce: a GPU, or much of the disk."""
    left = dict.fromkeys(decision.stages, 1.0)
    needs_much = any(stage.needs == "gpu" or stage.prefers_gpu or stage.disk() for stage in decision.stages)
    if not needs_much or not decision.resumes:
        return left
    manifest = decision.manifest
    try:
        summary = decision.folder.read("summary") or {}
        totals = {stage["key"]: stage["total"] for stage in summary.get("stages", ())}
        with ledgers.stored_ledger(decision.folder, manifest.id, db) as ledger:
            for stage in decision.stages:
                key = manifest.stage_key(stage.name)
                if ledger is not None and key in totals and (decision.folder.stages / key).is_dir():
                    left[stage] = 1 - ledger.count(key, DONE) / max(totals[key], 1)
    except VolprocError:
        return left  # the run meets the same error when it claims the output, and explains it then
    # A stage that writes an output stays, since its blocks are computed again if their chunks are gone.
    return {stage: part for stage, part in left.items() if part > 0 or stage.outputs}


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
