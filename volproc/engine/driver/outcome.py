"""The end of a run: its report, and what the user is told."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from volproc.engine.driver.output_run import OutputRun
from volproc.engine.driver.progress import Progress
from volproc.engine.errors import DISK_FULL, is_out_of_space
from volproc.engine.status import Failure, Report, retired_workers, stage_report
from volproc.errors import RunFailed
from volproc.graph.operation import Operation
from volproc.text import counted, duration

HOW_TO_RESUME = "`volproc resume OUT`, or the same command without overwrite, continues from here"
_FAILURES_SHOWN = 5  # for each stage


def make_report(
    operations: Sequence[Operation], runs: Mapping[Operation, OutputRun], seconds: float
) -> Report:
    """Count the blocks of the outputs in `runs`, and gather the findings of all finished `operations`."""
    stages = []
    computed = 0
    for output_run in runs.values():
        for stage_run in output_run.stage_runs:
            report = stage_report(output_run.path, stage_run.summary(), output_run.ledger)
            stages.append(report)
            computed += report.done - stage_run.done_before
        if not output_run.manifest.complete:
            with suppress(OSError):  # the run may have stopped because the disk is full
                output_run.write_summary()
    findings: dict[str, list[str]] = {}
    for operation in operations:
        if operation.manifest is not None and operation.manifest.complete:
            findings.setdefault(operation.path, []).extend(operation.manifest.findings)
    complete = all(output_run.manifest.complete for output_run in runs.values())
    retired = retired_workers(next(iter(runs.values())).folder) if runs else []
    return Report(complete, stages, findings, computed, seconds, retired)


def explain_failure(report: Report, runs: Mapping[Operation, OutputRun], why_stopped: str | None) -> str:
    """Return the message of `RunFailed`. `why_stopped` is given if the run had to stop as a whole."""
    lines = [why_stopped] if why_stopped else []
    lines += map(str, report.retired[:_FAILURES_SHOWN])
    stage_runs = [stage_run for output_run in runs.values() for stage_run in output_run.stage_runs]
    for stage_run, stage in zip(stage_runs, report.stages, strict=True):
        if not stage.failed and not stage_run.idle_rounds:
            continue
        line = f"{stage.output}: {stage.failed:,} of {stage.total:,} blocks of {stage.name} failed"
        if stage_run.why_given_up:
            line += f" ({stage_run.why_given_up})"
        lines.append(line)
        lines += [f"  {failure}: {failure.cause}" for failure in stage.failures[:_FAILURES_SHOWN]]
    if not why_stopped:
        first_failures = [stage.failures[0] for stage in report.stages if stage.failures]
        details = [text for text in map(_traceback_and_log, first_failures) if text]
        lines += details[:1]
    lines.append(f"Finished blocks are kept, and {HOW_TO_RESUME}.")
    return "\n".join(lines)


def full_disk_message(error: OSError) -> str:
    return (
        f"{DISK_FULL} ({error}); free some space, for example with `volproc clean` on a finished output, "
        "which deletes only its intermediates, logs and ledger"
    )


@contextmanager
def explaining_full_disk() -> Iterator[None]:
    """Name the way out if the disk is too full even to begin a run, or to report on it."""
    try:
        yield
    except OSError as error:
        if not is_out_of_space(error):
            raise
        raise RunFailed(f"{full_disk_message(error)}. Then run again", Report(False)) from None


def print_summary(report: Report, progress: Progress) -> None:
    """Tell the user what a complete run found, and how much it computed."""
    for path, findings in report.findings.items():
        progress.say(f"{path}: {'; '.join(findings) or 'complete'}")
    if not report.stages:
        progress.say("nothing to do: all was finished before")
        return
    for retirement in dict.fromkeys(map(str, report.retired)):  # a replacement may have had the same fault
        progress.say(retirement)
    line = f"computed {counted(report.computed, 'block')} in {duration(report.seconds)}"
    done_before = sum(stage.done for stage in report.stages) - report.computed
    if done_before:
        line += f"; {done_before:,} were done before"
    progress.say(line)


def _traceback_and_log(failure: Failure) -> str:
    text = failure.error.partition("\n")[2].rstrip()
    if failure.log:
        text += f"\nLog: {failure.log}"
    return text.strip()
