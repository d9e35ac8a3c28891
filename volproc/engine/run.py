"""`run`: compute results, or continue where an earlier run stopped."""

from __future__ import annotations

import errno
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from volproc import checks
from volproc.engine.driver.dispatch import Dispatcher
from volproc.engine.driver.jobs import WorkersFailed
from volproc.engine.driver.loop import Executor, drive
from volproc.engine.driver.output_run import Target
from volproc.engine.driver.progress import Silent, display
from volproc.engine.driver.serial import Serial
from volproc.engine.plan import checked_policy
from volproc.engine.planning.dag import check_distinct_outputs, ordered
from volproc.engine.planning.resources import Pools, Workers, is_serial, pools_for
from volproc.engine.planning.resume import Decision, Policy, decide, stage_key
from volproc.engine.status import Report, stage_report
from volproc.engine.worker.attempt import DISK_FULL, DiskFull, Setting
from volproc.engine.workfolder import ledgers, saved_plan, settings
from volproc.engine.workfolder.folder import Superseded
from volproc.errors import InputError, RunFailed
from volproc.graph.operation import Operation
from volproc.graph.origin import sampling_once
from volproc.graph.recipe.user_code import watching
from volproc.ledger import LedgerUnavailable
from volproc.storage.manifest import new_token
from volproc.text import counted, duration

_ONWARD = "`volproc resume OUT`, or the same command without overwrite, continues from here"
log = logging.getLogger("volproc")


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
) -> Report:
    """Compute `results` and all that they need. Blocks that earlier runs finished are kept.

    Parameters
    ----------
    workers
        A number of local processes, a launcher such as `vp.Slurm(8)`, or a dict of these by "cpu"
        and "gpu". By default, one for each core and GPU. 0 runs in this process, for a debugger.
    db
        A MongoDB URL, or "sqlite". By default, the variable VOLPROC_DB, or else SQLite.
    retries
        How often a block that raises is tried again.
    timeout
        Seconds after which a block's worker is ended, and the attempt counts as failed.
    on_change
        If an output was made by another recipe: "refuse", "redo" the stages that the change
        affects, or "keep" the old blocks.
    overwrite
        Replace `results`, and whatever they need that is stale.
    host
        This machine's address, as workers dial it.
    workdir
        Where to put the work folders, in place of beside the outputs.

    Raises
    ------
    InputError, StaleOutput
        Before any work.
    RunFailed
        If blocks are left; its `report` says which.
    """
    began = time.monotonic()
    policy = checked_policy(results, db, on_change, overwrite, workdir)
    setting = Setting(new_token(), checks.whole("retries", retries))
    timeout = None if timeout in (None, float("inf")) else checks.real("timeout", timeout, positive=True)
    if (serial := is_serial(workers)) and timeout is not None:
        raise InputError("timeout ends a block's worker, so it needs workers=1 or more")
    operations = ordered(policy.named)
    check_distinct_outputs(operations)
    for operation in operations:
        operation.preflight()
    with _interruptible(), _forgetting(operations), sampling_once(), ExitStack() as stack:
        with watching() as used:
            decisions = [decide(operation, policy) for operation in operations]
        stages = [stage for each in decisions if not each.record.complete for stage in each.stages]
        pools = pools_for(workers, stages, policy.db, host) if stages and not serial else None
        targets: dict[Operation, Target] = {}
        if not all(decision.idle for decision in decisions):
            staffing = {"workers": workers, "host": host, "retries": retries, "timeout": timeout}
            staffing |= {"db": str(policy.db), "workdir": policy.workdir}
            whole = saved_plan.Operations(policy.named, operations)
            plan = saved_plan.dumps(whole, used, settings.to_json(staffing), required=pools is not None)
            targets = _begin(decisions, policy, plan, setting.run, pools, stack)
        shown = display(progress and bool(targets), bars=not serial)
        try:
            with closing(shown), ExitStack() as working:
                executor: Executor = Serial(setting)
                if pools is not None and targets:
                    dispatcher = Dispatcher(operations, targets, pools, policy.db, setting, timeout, shown)
                    executor = working.enter_context(dispatcher)
                reason = _driven(targets, executor, shown, setting.retries)
        except LedgerUnavailable as error:
            raise RunFailed(f"{error}; {_ONWARD}", Report(False)) from None
        report = _report(operations, targets, time.monotonic() - began)
        if not report.complete:
            raise RunFailed(_explanation(report, targets, reason), report)
    _close_with(report, display(progress, bars=False))
    return report


def _begin(
    decisions: list[Decision],
    policy: Policy,
    plan: saved_plan.Saved,
    run: str,
    pools: Pools | None,
    stack: ExitStack,
) -> dict[Operation, Target]:
    """Lock the outputs that need work, and put their records, ledgers and the plan in place."""
    if policy.db.shared:
        policy.db.open("", decisions[0].folder.path).close()
    locked = [decision.folder for decision in decisions if not decision.idle]
    for decision in decisions:
        if not decision.idle:
            stack.enter_context(decision.folder.locked(decision.operation.destination.path))
    targets: dict[Operation, Target] = {}
    for earlier in decisions:
        # Another run may have ended meanwhile, or an output before this one has replaced its container.
        decision = decide(earlier.operation, policy)
        operation, folder, record = decision.operation, decision.folder, decision.record
        if decision.idle:
            continue
        if folder not in locked:
            stack.enter_context(folder.locked(operation.destination.path))
        for note in [*decision.notes, *([] if record.complete else operation.notes())]:
            log.warning("%s", note)
        if record.complete:
            operation.destination.write_manifest(record)
            continue
        lead = next((target.folder for target in targets.values()), None)
        folder.fence(run)
        folder.write("run", run=run, lead=pools and str((lead or folder).path), since=time.time())
        keys = [stage_key(record, name) for name in record.tokens] if decision.resumes else []
        ledger = ledgers.claim(folder, record.id, operation.destination.path, policy.db, keys)
        plan.store(folder, beside=lead)
        targets[operation] = stack.enter_context(closing(Target(decision, ledger)))
        targets[operation].begin()
    return targets


def _driven(targets: dict[Operation, Target], executor: Executor, shown: Silent, retries: int) -> str | None:
    """Drive the run. Returns the reason if it had to stop as a whole."""
    try:
        drive(targets, executor, shown, retries)
    except (WorkersFailed, Superseded) as error:
        return str(error)
    except (DiskFull, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        return f"{DISK_FULL} ({error}); free some space"
    return None


def _report(operations: Sequence[Operation], targets: dict[Operation, Target], seconds: float) -> Report:
    stages, computed = [], 0
    for target in targets.values():
        for task in target.tasks:
            stages.append(stage_report(target.path, task.entry(), target.ledger))
            computed += stages[-1].done - task.resumed
        if not target.record.complete:
            with suppress(OSError):
                target.summarise()
    findings: dict[str, list[str]] = {}
    for operation in operations:
        if operation.record is not None and operation.record.complete:
            findings.setdefault(operation.destination.path, []).extend(operation.record.findings)
    return Report(all(t.record.complete for t in targets.values()), stages, findings, computed, seconds)


def _explanation(report: Report, targets: dict[Operation, Target], reason: str | None) -> str:
    lines, details = [reason] if reason else [], ""
    for task, stage in zip(
        (t for target in targets.values() for t in target.tasks), report.stages, strict=True
    ):
        if stage.failed or task.idle_rounds:
            why = f" ({task.given_up})" if task.given_up not in (None, "unfinished") else ""
            lines.append(
                f"{stage.output}: {stage.failed:,} of {stage.total:,} blocks of {stage.name} failed{why}"
            )
            lines += [f"  {failure}: {failure.cause}" for failure in stage.failures[:5]]
        if stage.failures and not details and not reason:
            first = stage.failures[0]
            details = first.error.partition("\n")[2].rstrip() + (f"\nLog: {first.log}" if first.log else "")
    ending = f"Finished blocks are kept, and {_ONWARD}."
    return "\n".join(filter(None, [*lines, details.strip(), ending]))


def _close_with(report: Report, shown: Silent) -> None:
    for path, findings in report.findings.items():
        shown.say(f"{path}: {'; '.join(findings) or 'complete'}")
    if report.stages:
        kept = sum(stage.done for stage in report.stages) - report.computed
        earlier = f"; {kept:,} were done before" if kept else ""
        shown.say(f"computed {counted(report.computed, 'block')} in {duration(report.seconds)}{earlier}")
    else:
        shown.say("nothing to do: all was finished before")


@contextmanager
def _forgetting(operations: Sequence[Operation]) -> Iterator[None]:
    """Only a finished output keeps its record: one that a refused run drew up was never stored."""
    try:
        yield
    finally:
        for operation in operations:
            if operation.record is not None and not operation.record.complete:
                operation.record = None


@contextmanager
def _interruptible() -> Iterator[None]:
    """Treat a scheduler's SIGTERM, or a closed terminal, as Ctrl-C, so that jobs are cancelled."""
    main = threading.current_thread() is threading.main_thread()
    ours = [n for n in (signal.SIGTERM, signal.SIGHUP) if main and signal.getsignal(n) == signal.SIG_DFL]
    for number in ours:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in ours:
            signal.signal(number, signal.SIG_DFL)
