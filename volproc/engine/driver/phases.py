"""Phases: the stages that run together next, and the links between them.

A stage is linked to an earlier one if each of its blocks may start as soon as the blocks around it are
done there. A stage that cannot be linked waits for a later phase.
"""

from __future__ import annotations

from collections.abc import Mapping

from volproc.engine import daisy_adapter
from volproc.engine.driver.input_digests import InputDigests
from volproc.engine.driver.output_run import OutputRun, StageRun
from volproc.graph.operation import Operation, operation_of
from volproc.graph.result import Result
from volproc.graph.volume import Volume

Phase = dict[StageRun, list[StageRun]]  # each stage, with the earlier ones that it is linked to
Runs = Mapping[Operation, OutputRun]


def next_phase(runs: Runs, digests: InputDigests) -> Phase:
    """Finish the outputs whose blocks are done. Then prepare and return the stages that can start."""
    phase: Phase = {}
    digests.collect()
    for output_run in runs.values():
        output_run.fix_recipe()
        output_run.require_intact()
        output_run.record_inputs()
        _add_stages(output_run, runs, phase)
        if _can_finish(output_run, runs) and not digests.are_awaited_by(output_run):
            output_run.finish()
    # Workers begin with the last stage. Once the digests are stored, a copied input is known as unchanged.
    digest_run = digests.stage_run(runs.values())
    if digest_run is not None:
        phase[digest_run] = []
    return phase


def _add_stages(output_run: OutputRun, runs: Runs, phase: Phase) -> None:
    """Add the stages of one operation to `phase`, up to the first that has to wait."""
    for position, stage_run in enumerate(output_run.stage_runs):
        if stage_run.finished:
            continue
        if stage_run.given_up:
            return
        links = _needed_links(stage_run, output_run.stage_runs[:position], runs)
        if links is None:
            return
        if not all(before in phase and _can_link(before, stage_run) for before in links):
            return
        stage_run.prepare()
        if not stage_run.finished:  # a mask may leave it no block
            phase[stage_run] = links


def _can_finish(output_run: OutputRun, runs: Runs) -> bool:
    if output_run.manifest.complete:
        return False
    inputs_finished = all(_is_finished(result, runs) for result in output_run.operation.inputs.values())
    return inputs_finished and all(stage_run.finished for stage_run in output_run.stage_runs)


def _needed_links(stage_run: StageRun, earlier: list[StageRun], runs: Runs) -> list[StageRun] | None:
    """Return the unfinished stages whose blocks this one reads, or None if it needs one of them whole.

    `earlier` holds the stages of the same operation that come before it.
    """
    follows_previous = bool(earlier) and stage_run.stage.follows is earlier[-1].stage
    if follows_previous and not earlier[-1].finished:
        return [earlier[-1]]
    if not all(before.finished for before in earlier):
        return None
    if follows_previous:
        return []

    links = []
    inputs = list(stage_run.output_run.operation.inputs.values())
    for result in inputs:
        if _is_finished(result, runs):
            continue
        # A volume that is listed twice also serves as a mask or the like, which may be read anywhere.
        if inputs.count(result) > 1:
            return None
        writer = _writing_stage(result, stage_run, runs)
        if writer is None:
            return None
        if not writer.finished and writer not in links:
            links.append(writer)
    return links


def _is_finished(result: Result, runs: Runs) -> bool:
    operation = operation_of(result)
    if operation is None or operation not in runs:
        return True
    return runs[operation].manifest.complete


def _writing_stage(result: Result, reader: StageRun, runs: Runs) -> StageRun | None:
    """Return the stage that writes `result`, if `reader` reads only the blocks around its own."""
    operation = operation_of(result)
    if operation is None or not isinstance(result, Volume) or not reader.stage.reads_locally(result):
        return None
    for stage_run in reversed(runs[operation].stage_runs):
        for written in stage_run.stage.outputs:
            if written.origin.output is result.origin.output and written.level == result.level:
                return stage_run
    return None


def _can_link(before: StageRun, after: StageRun) -> bool:
    skipped = before.stage.grid.count - before.remaining
    return daisy_adapter.can_link(before.stage.grid, after.stage.grid, after.stage.halo, skipped)
