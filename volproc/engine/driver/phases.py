"""Phases: the stages that run together next, and the links between them.

A stage is linked to an earlier one if each of its blocks may start as soon as the blocks around it are
done there. A stage that cannot be linked waits for a later phase.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from volproc.engine import daisy_adapter
from volproc.engine.driver.outputs.claiming import Claims
from volproc.engine.driver.outputs.input_digests import InputDigests
from volproc.engine.driver.outputs.output_run import OutputRun
from volproc.engine.driver.outputs.stage_run import StageRun
from volproc.engine.driver.outputs.threads import for_each
from volproc.graph.image_by_image import ImageByImage
from volproc.graph.operation import Operation, operation_of
from volproc.graph.result import Result
from volproc.graph.volume import Volume

Phase = dict[StageRun, list[StageRun]]  # each stage, with the earlier ones that it is linked to
Runs = Mapping[Operation, OutputRun]

# With this many stages that can start, the workers are kept busy without links. Each linked stage would be
# a task of its own, and stay set up in each worker.
_ENOUGH_WITHOUT_LINKS = 4


def next_phase(claims: Claims, digests: InputDigests) -> Phase:
    """Finish the outputs whose blocks are done. Then prepare and return the stages that can start."""
    for folder_run in claims.open_folders():
        folder_run.require_ledger()
    digests.collect()
    phase: Phase = {}
    busy: set[Operation] = set()  # the operations that have work in this phase, or may have in a later one
    seen: set[OutputRun] = set()
    while new_runs := [output_run for output_run in claims.open_runs() if output_run not in seen]:
        for generation in _generations(new_runs):
            for ready in for_each(
                partial(_advance, runs=claims.runs, busy=busy, digests=digests), generation
            ):
                phase |= ready
        seen.update(new_runs)
        claims.make_room([output_run for output_run in new_runs if output_run.operation not in busy])
        claims.begin_more()

    if len(phase) < _ENOUGH_WITHOUT_LINKS:
        for output_run in claims.open_runs():
            _add_stages(output_run, claims.runs, phase, with_links=True)
    # Workers begin with the last stage. Once the digests are stored, a copied input is known as unchanged.
    digest_run = digests.stage_run(claims.open_runs())
    if digest_run is not None:
        phase[digest_run] = []
    for folder_run in claims.open_folders():
        folder_run.flush()
    return phase


def _generations(output_runs: list[OutputRun]) -> list[list[OutputRun]]:
    """Return the outputs in groups, each of which reads only from the groups before it."""
    number_of: dict[Operation, int] = {}
    generations: dict[int, list[OutputRun]] = defaultdict(list)
    for output_run in output_runs:
        number = 1 + max((number_of.get(each, 0) for each in output_run.operation.upstream()), default=0)
        number_of[output_run.operation] = number
        generations[number].append(output_run)
    return [generations[number] for number in sorted(generations)]


def _advance(output_run: OutputRun, runs: Runs, busy: set[Operation], digests: InputDigests) -> Phase:
    """Return the stages of one operation that can start without a link. If it is done, finish it."""
    ready: Phase = {}
    if output_run.manifest.complete or output_run.error is not None:
        return ready
    output_run.fix_recipe()
    if output_run.operation.collection is None:  # an image is checked while it has blocks, and at its end
        output_run.require_intact()
    output_run.record_inputs()
    _add_stages(output_run, runs, ready, with_links=False)
    waits = digests.are_awaited_by(output_run) or not busy.isdisjoint(output_run.operation.upstream())
    if ready or waits:
        busy.add(output_run.operation)
    elif _can_finish(output_run, runs):
        output_run.finish()
    return ready


def _add_stages(output_run: OutputRun, runs: Runs, phase: Phase, *, with_links: bool) -> None:
    """Add the stages of one operation to `phase`, up to the first that has to wait."""
    are_independent = isinstance(output_run.operation, ImageByImage)
    has_prepared = False
    by_image: dict[str | None, list[StageRun]] = defaultdict(list)  # images do not wait for each other
    for stage_run in output_run.stage_runs:
        earlier = list(by_image[stage_run.stage.image])
        by_image[stage_run.stage.image].append(stage_run)
        if stage_run.finished or stage_run in phase:
            continue
        links = None if stage_run.given_up else _needed_links(stage_run, earlier, runs)
        can_link = with_links and all(each in phase and _can_link(each, stage_run) for each in links or ())
        if links is None or (links and not can_link):
            if are_independent:
                continue
            break
        has_prepared = has_prepared or not stage_run.prepared
        stage_run.prepare(inputs_are_finished=not links)
        if stage_run.prepared and not stage_run.finished:  # a mask may leave it no block
            phase[stage_run] = links
    if has_prepared:
        output_run.write_summary()


def _can_finish(output_run: OutputRun, runs: Runs) -> bool:
    """Return whether an operation that has no more work in this run is done."""
    operation = output_run.operation
    finished = [stage_run.finished for stage_run in output_run.stage_runs]
    if isinstance(operation, ImageByImage):
        if not operation.needs_every_image:
            return any(finished)
        if operation.failures:
            return False
    return all(finished) and all(_is_finished(result, runs) for result in operation.inputs.values())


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
    inputs = stage_run.output_run.operation.inputs_of(stage_run.stage)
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
