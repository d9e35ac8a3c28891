"""The end of a run: its report, and what the user is told."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from volproc.engine.driver.outputs.claiming import Claims
from volproc.engine.driver.progress import MOST_SEPARATE_OUTPUTS, Progress
from volproc.engine.errors import DISK_FULL, is_out_of_space
from volproc.engine.reports import Failure, Report, retired_workers
from volproc.engine.summing import summed_findings, summed_stages
from volproc.errors import RunFailed
from volproc.graph.image_by_image import ImageByImage
from volproc.graph.operation import Operation
from volproc.text import counted, duration

HOW_TO_RESUME = "`volproc resume OUT`, or the same command without overwrite, continues from here"
_FAILURES_SHOWN = 5  # for each stage
_IMAGES_SHOWN = 20


def make_report(operations: Sequence[Operation], claims: Claims, seconds: float) -> Report:
    """Count the blocks of the outputs that the run began, and gather the findings of all finished ones."""
    runs = claims.runs.values()
    stages = []
    for output_run in runs:
        reports = output_run.reports()
        # Only images share a report. An image and the levels that are added to it have the same path.
        is_image = output_run.folder_run.is_shared
        stages += reports if is_image else summed_stages(reports)
    computed = sum(stage.done for stage in stages)
    computed -= sum(stage_run.done_before for output_run in runs for stage_run in output_run.stage_runs)
    collections = {each.folder_run.path for each in runs if each.folder_run.is_shared}
    of_collections = summed_stages(stage for stage in stages if stage.output in collections)
    stages = of_collections + [stage for stage in stages if stage.output not in collections]

    with suppress(OSError):  # the run may have stopped because the disk is full
        for output_run in claims.open_runs():
            if not output_run.manifest.complete:
                output_run.write_summary()
        for folder_run in claims.open_folders():
            folder_run.flush()
    complete = all(output_run.manifest.complete for output_run in runs) and not claims.waiting
    complete = complete and not _unreadable_images(operations)
    retired = retired_workers(claims.lead.folder) if runs else []
    return Report(complete, stages, _findings(operations), computed, seconds, retired)


def _findings(operations: Sequence[Operation]) -> dict[str, list[str]]:
    findings: dict[str, list[str]] = defaultdict(list)
    of_images: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for operation in operations:
        manifest = operation.manifest
        if manifest is None or not manifest.complete:
            continue
        if operation.collection is not None and operation.image is not None:
            of_images[operation.collection.path][operation.image] += manifest.findings
        else:
            findings[(operation.collection or operation).path] += manifest.findings
    for path, by_image in of_images.items():
        findings[path] = summed_findings(list(by_image.values())) + findings[path]
    return dict(findings)


def _unreadable_images(operations: Sequence[Operation]) -> dict[str, str]:
    """Return by name why images have no operation. A run of only some images of a collection ignores that."""
    unreadable: dict[str, str] = {}
    images = {(operation.collection, operation.image) for operation in operations if operation.image}
    for collection, count in Counter(collection for collection, _ in images).items():
        if collection is not None and count == len(collection.images):
            unreadable |= collection.failures
    for operation in operations:
        if isinstance(operation, ImageByImage):
            unreadable |= operation.failures
    return unreadable


def _failed_images(operations: Sequence[Operation], claims: Claims) -> dict[str, str]:
    """Return by name the first thing that went wrong with each image."""
    failed = _unreadable_images(operations)
    for output_run in claims.runs.values():
        if output_run.manifest.complete:
            continue
        for stage_run, report in zip(output_run.stage_runs, output_run.reports(), strict=True):
            why = report.failures[0].cause if report.failures else stage_run.why_given_up
            if stage_run.image is not None and why is not None:
                failed.setdefault(stage_run.image, why)
        if output_run.operation.image is not None and output_run.error is not None:
            failed.setdefault(output_run.operation.image, output_run.error)
    return failed


def explain_failure(
    report: Report, operations: Sequence[Operation], claims: Claims, why_stopped: str | None
) -> str:
    """Return the message of `RunFailed`. `why_stopped` is given if the run had to stop as a whole."""
    lines = [why_stopped] if why_stopped else []
    lines += map(str, report.retired[:_FAILURES_SHOWN])
    for output_run in claims.runs.values():
        for stage_run, stage in zip(output_run.stage_runs, output_run.reports(), strict=True):
            if stage_run.image is not None or not (stage.failed or stage_run.idle_rounds):
                continue
            line = f"{stage.output}: {stage.failed:,} of {stage.total:,} blocks of {stage.name} failed"
            if stage_run.why_given_up:
                line += f" ({stage_run.why_given_up})"
            lines.append(line)
            lines += [f"  {failure}: {failure.cause}" for failure in stage.failures[:_FAILURES_SHOWN]]
    if failed := _failed_images(operations, claims):
        lines.append(f"{counted(len(failed), 'image')} failed. Run again once that is mended:")
        lines += [f"  {image}: {why}" for image, why in list(failed.items())[:_IMAGES_SHOWN]]
        if len(failed) > _IMAGES_SHOWN:
            lines.append(f"  and {len(failed) - _IMAGES_SHOWN:,} more, which `volproc status` lists")
        for operation in operations:
            if isinstance(operation, ImageByImage) and not operation.is_finished():
                lines.append(f"{operation.path} waits for all images, unless you leave these out")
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
    findings_by_path = list(report.findings.items())
    for path, findings in findings_by_path[:MOST_SEPARATE_OUTPUTS]:
        warnings = [finding for finding in findings if finding.startswith("warning")]
        remarks = [finding for finding in findings if finding not in warnings]
        for line in ["; ".join(remarks) or "complete", *warnings]:
            progress.say(f"{path}: {line}")
    if len(findings_by_path) > MOST_SEPARATE_OUTPUTS:
        progress.say(f"and {counted(len(findings_by_path) - MOST_SEPARATE_OUTPUTS, 'more output')}")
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
