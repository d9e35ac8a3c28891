"""What a run will delete, and the refusals that keep it from harming anything else."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from volproc.engine.planning.resume import Decision
from volproc.errors import InputError
from volproc.graph import run_state
from volproc.storage.fs import paths
from volproc.storage.zarr_n5.images import require_finished_array
from volproc.text import listed


def check_replacements(decisions: Sequence[Decision]) -> None:
    """Refuse a run that would harm what the user's code reads, or data that is in the way of an output.

    What that code reads must also be finished.
    """
    checked_before = {path for each in decisions for path in each.operation.stores_read_by_stages()}
    read_by_code = sorted(run_state.current().paths_in_recipes - checked_before)
    nearby_inputs = paths.Nearby(read_by_code)
    run_outputs = output_paths(decisions)
    for decision in decisions:
        for output in decision.operation.outputs:
            if read_by_code and not decision.manifest.complete:
                output.check(nearby_inputs.of(output.path))
            if not decision.replaces:
                continue
            in_the_way = [path for path in output.obstacles() if path not in run_outputs]
            if in_the_way:
                raise InputError(
                    f"{output.path} cannot be replaced while it holds {listed(in_the_way)}, which volproc "
                    "did not write as part of it; move that away, or choose another output"
                )
    for path in read_by_code:
        require_finished_array(path)


def deleted_paths(decision: Decision) -> list[str]:
    """Return the paths of the arrays and files that a decision deletes."""
    if not decision.replaces:
        return []
    return [path for output in decision.operation.outputs for path in output.replaced_paths()]


def notes_on_kept(decision: Decision, run_outputs: set[str]) -> list[str]:
    """Return a note for each replaced output that holds other data, which may no longer fit it."""
    if not decision.replaces:
        return []
    notes = []
    for output in decision.operation.outputs:
        kept = [path for path in output.other_members() if path not in run_outputs]
        if kept:
            notes.append(
                f"{output.path} is replaced, but this stays in it and may no longer match it: {listed(kept)}"
            )
    return notes


def output_paths(decisions: Iterable[Decision]) -> set[str]:
    """Return the paths of the arrays, images and files that a run owns."""
    outputs = [output for decision in decisions for output in decision.operation.outputs]
    return {output.path for output in outputs if not output.in_place}
