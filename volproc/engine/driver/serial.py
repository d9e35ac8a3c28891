"""Phases that are computed in the calling process, one block after another, for `workers=0`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from volproc.engine.driver.phases import Phase
from volproc.engine.worker.attempt import Attempt, StageContext, set_up
from volproc.graph.recipe.description import ignoring_built_state
from volproc.graph.stage import BlockFunction


def run_phase(run_token: str, retries: int, phase: Phase, should_stop: Callable[[], bool]) -> bool:
    """Try each block of each stage in turn. Return False if `should_stop` ended that early."""
    for stage_run, links in phase.items():
        context = StageContext(
            stage=stage_run.stage,
            folder=stage_run.output_run.folder,
            run_token=run_token,
            retries=retries,
            links=[(before.stage, before.wanted) for before in links],
            image=stage_run.image,
        )
        recipe = stage_run.stage.recipe()
        with (
            ignoring_built_state(recipe, stage_run.output_run.operation),
            set_up(context) as function,
        ):
            for index in np.flatnonzero(~stage_run.skipped()):
                _try_block(context, function, int(index))
                if should_stop():
                    return False
        stage_run.stage.close_readers()
    return True


def _try_block(context: StageContext, function: BlockFunction, index: int) -> None:
    """Try a block until it is done or out of retries."""
    while True:
        attempt = Attempt(context, index)
        if attempt.begin() and attempt.compute(function):
            attempt.commit()
        if not attempt.should_retry:
            return
