"""`run`: compute results, or continue where an earlier run stopped."""

from __future__ import annotations

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from volproc import checks
from volproc.engine import network
from volproc.engine.driver import outcome, serial
from volproc.engine.driver.dispatch import Dispatcher
from volproc.engine.driver.outputs import renewing
from volproc.engine.driver.outputs.claiming import Claims
from volproc.engine.driver.phase_loop import PhaseRunner, drive
from volproc.engine.driver.progress import Progress
from volproc.engine.planning.dag import check_distinct_outputs, ordered
from volproc.engine.planning.remaining import disk_warnings, unfinished_stages
from volproc.engine.planning.replacing import check_replacements
from volproc.engine.planning.resources import Workers, is_serial, pools_for
from volproc.engine.planning.resume import Decision, Policy, decide_for_run
from volproc.engine.reports import Report
from volproc.engine.workfolder import saved_plan
from volproc.engine.workfolder.saved_plan import PickledPlan, SavedPlan
from volproc.errors import InputError, RunFailed
from volproc.graph import run_state
from volproc.ledger import LedgerUnavailable
from volproc.storage.fs import outages
from volproc.storage.manifest import new_token

log = logging.getLogger("volproc")

# LSF announces the end of a job's time with SIGUSR2, and Slurm can be asked to send SIGUSR1.
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


def run(
    *results: Any,
    workers: Workers = None,
    db: str | None = None,
    retries: int = 2,
    timeout: float | None = None,
    on_change: str = "refuse",
    overwrite: bool = False,
    progress: bool = True,
    host: str | None = None,
    workdir: str | os.PathLike[str] | None = None,
    port: int | None = None,
) -> Report:
    """Compute `results` and all that they need. Blocks that earlier runs finished are kept.

    Parameters
    ----------
    *results : Volume, Collection, Table, Layout, Stage, or lists of them
        What operations such as `vp.segment` returned.
    workers : int, launcher or dict, optional
        A number of local processes, a launcher such as `vp.Slurm(8)`, or a dict of these by "cpu" and
        "gpu". By default there is one for each core and GPU. 0 computes in this process, for a debugger.
    db : str, optional
        A MongoDB URL, or "sqlite". The default is the variable VOLPROC_DB, or else SQLite.
    retries : int
        How many more times a block is tried after it raises an error.
    timeout : float, optional
        The seconds after which a block's worker is ended, and the attempt counts as failed.
    on_change : {"refuse", "redo", "keep"}
        What to do with an output that was made by another recipe: refuse to run, redo the stages that
        the change affects, or keep the old blocks.
    overwrite : bool
        Replace `results`, and those of their inputs that are stale. Only the array, image or file of each
        is deleted, and anything else in its folder stays.
    progress : bool
        Show progress on standard error.
    host : str, optional
        The address of this machine, as the workers dial it.
    workdir : path, optional
        Where to put the work folders, instead of beside the outputs.
    port : int, optional
        The one port of this machine that the workers dial, for a firewall. By default, any free ones.

    Returns
    -------
    Report
        It has `complete`, `computed` (the number of blocks), `seconds`, `findings` by output, `stages`,
        and the workers that were `retired` as broken.

    Raises
    ------
    InputError, StaleOutput
        If the run is refused. This happens before any work.
    RunFailed
        If blocks are left unfinished. Its `report` says which.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> inverted = vp.map_blocks(np.zeros((64, 64), "uint8"), "inverted.ome.zarr", fn=np.invert, block=32)
    >>> vp.run(inverted, workers=0, progress=False).computed
    4

    A second run finds nothing to do.

    >>> vp.run(inverted, workers=0, progress=False).computed
    0
    """
    began = time.monotonic()
    policy = Policy.checked(results, db, on_change, overwrite, workdir)
    retries = checks.whole("retries", retries)
    timeout = _checked_timeout(timeout, workers)
    port = network.checked_port(port)
    in_this_process = is_serial(workers)
    operations = ordered(policy.named)
    check_distinct_outputs(operations)
    for operation in operations:
        operation.preflight()

    with _interrupt_on_signals(), run_state.activate(run_state.for_new_run()), ExitStack() as held:
        held.enter_context(outcome.explaining_full_disk())
        run_state.note_operations(operations)
        # 1. Decide. Whatever refuses the run does so here, before anything is written.
        decisions = [decide_for_run(operation, policy) for operation in operations]
        check_replacements(decisions)
        left = unfinished_stages(decisions, policy.db)
        stages = list(left)
        pools = pools_for(workers, stages, policy.db, host, port) if stages and not in_this_process else None
        for warning in disk_warnings(decisions, left):
            log.warning("warning: %s", warning)

        # 2. Claim the outputs that need work, and save the plan with them.
        renewing.renew_manifests(decisions)
        renewing.renew_image_lists(decisions)
        lack_plan = renewing.without_current_plan(decisions)
        plan = PickledPlan(b"", {})
        if lack_plan or not all(each.up_to_date for each in decisions):
            options = {"workers": workers, "host": host, "retries": retries, "timeout": timeout}
            options |= {"db": str(policy.db), "workdir": policy.workdir, "port": port}
            to_save = _plan_to_save(policy, decisions)
            plan = saved_plan.pickle_plan(to_save, options, required=pools is not None)
            renewing.renew_plans(lack_plan, plan)
        run_token = new_token()
        claims = held.enter_context(Claims(decisions, policy, plan, run_token, has_workers=pools is not None))
        claims.begin()

        # 3. Compute the blocks, phase by phase.
        held.enter_context(outages.waiting_enabled())
        display = Progress(decisions, shown=progress and bool(claims.runs), bars=not in_this_process)
        try:
            with closing(display), ExitStack() as working:
                run_phase: PhaseRunner = partial(serial.run_phase, run_token, retries)
                if pools is not None and claims.runs:
                    dispatcher = Dispatcher(
                        operations, claims, pools, policy.db, run_token, retries, timeout, display
                    )
                    run_phase = working.enter_context(dispatcher).run_phase
                why_stopped = drive(claims, run_phase, display, retries)
        except LedgerUnavailable as error:
            raise RunFailed(f"{error}; {outcome.HOW_TO_RESUME}", Report(False)) from None

        # 4. Report.
        report = outcome.make_report(operations, claims, time.monotonic() - began)
        if not report.complete:
            raise RunFailed(outcome.explain_failure(report, operations, claims, why_stopped), report)
    outcome.print_summary(report, Progress(shown=progress, bars=False))
    return report


def _checked_timeout(timeout: float | None, workers: Workers) -> float | None:
    if timeout is None or timeout == float("inf"):
        return None
    timeout = checks.real("timeout", timeout, positive=True)
    if is_serial(workers):
        raise InputError("timeout ends a block's worker, so it needs workers=1 or more")
    return timeout


def _plan_to_save(policy: Policy, decisions: Sequence[Decision]) -> SavedPlan:
    return SavedPlan(
        named=list(policy.named),
        operations=[each.operation for each in decisions],
        recipes={each.operation: each.planned_recipe for each in decisions},
    )


@contextmanager
def _interrupt_on_signals() -> Iterator[None]:
    """Treat a scheduler's signal, or a closed terminal, as Ctrl-C, so that the jobs are cancelled."""
    taken = []
    if threading.current_thread() is threading.main_thread():  # no other thread may set handlers
        taken = [each for each in _ENDING_SIGNALS if signal.getsignal(each) == signal.SIG_DFL]
    is_ending = False

    def interrupt_once(*_: Any) -> None:
        nonlocal is_ending
        if not is_ending:  # a scheduler sends several, and the next must not cut the cancelling short
            is_ending = True
            raise KeyboardInterrupt

    for number in taken:
        signal.signal(number, interrupt_once)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
