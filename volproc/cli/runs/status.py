"""`volproc status`."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from volproc.cli.running import DB, WORKDIR
from volproc.errors import InputError
from volproc.text import aligned, counted, duration

if TYPE_CHECKING:
    from volproc.engine.reports import StageReport
    from volproc.engine.status import Status

_FAILURES_SHOWN = 10  # for each stage
_FOREIGN_INPUTS_SHOWN = 5  # of those that volproc did not make, such as tiles, for each output


@click.command()
@click.argument("out", metavar="OUT")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with each failure's traceback.")
@DB
@WORKDIR
def status(out: str, as_json: bool, db: str | None, workdir: str | None) -> None:
    """Show how far an output is, and what it was made from.

    A collection is summed up. OUT may also be a folder, and then each output in it gets one line.
    """
    from volproc.engine.status import status as read_status
    from volproc.engine.workfolder.locate import is_folder_of_outputs, outputs_in
    from volproc.storage.fs.paths import absolute

    path = absolute(out)
    workdir = os.path.abspath(workdir) if workdir else None
    if not is_folder_of_outputs(path, workdir):
        found = read_status(out, db, workdir)
        click.echo(json.dumps(dataclasses.asdict(found), indent=1) if as_json else "\n".join(_lines(found)))
        return
    outputs = [read_status(output, db, workdir) for output in outputs_in(path, workdir)]
    if not outputs:
        raise InputError(f"{path} was not made by volproc, and holds no output that was")
    if as_json:
        click.echo(json.dumps(_folder_json(path, outputs), indent=1))
    else:
        click.echo("\n".join(_folder_lines(path, outputs)))


def _lines(found: Status) -> Iterator[str]:
    from volproc.graph.lineage.walk import out_of_date_message

    yield f"{found.path}: {'; '.join([_state(found), *found.findings])}"
    if found.out_of_date:
        yield out_of_date_message(found.path, found.redone)
    yield from _stage_lines(found)
    yield from (f"{image}: {why}" for image, why in found.failed_images.items())
    yield from map(str, found.retired)
    if found.inputs:
        yield "made from"
        yield from _input_lines(found, {each.path: each for each in found.upstream}, {found.path}, "  ")


def _input_lines(found: Status, upstream: dict[str, Status], shown: set[str], indent: str) -> Iterator[str]:
    """Yield a line for each input, with its own inputs indented below it the first time that it appears."""
    from volproc.graph.lineage.sources import NOT_COMPARED, REDONE, UNCHANGED

    foreign = [
        each for each in found.inputs if each["state"] == NOT_COMPARED and each["path"] not in upstream
    ]
    left_out = {each["name"] for each in foreign[_FOREIGN_INPUTS_SHOWN:]}
    for source in found.inputs:
        if source["name"] in left_out:
            continue
        earlier = upstream.get(source["path"])
        remarks = [] if earlier is None else [earlier.operation, _state(earlier), *_progress(earlier)]
        if source["state"] not in (UNCHANGED, NOT_COMPARED):
            remarks.append("redone since" if source["state"] == REDONE else source["state"])
        line = f"{indent}{source['name']}: {source['path']}"
        yield f"{line} ({'; '.join(remarks)})" if remarks else line
        if earlier is not None and earlier.path not in shown:
            shown.add(earlier.path)
            yield from _input_lines(earlier, upstream, shown, f"{indent}  ")
    if left_out:
        yield f"{indent}and {len(left_out):,} more"


def _folder_json(path: str, outputs: list[Status]) -> dict[str, Any]:
    return {
        "path": path,
        "complete": all(each.complete for each in outputs),
        "running": any(each.running for each in outputs),
        "out_of_date": any(each.out_of_date for each in outputs),
        "outputs": [dataclasses.asdict(each) for each in outputs],
    }


def _folder_lines(path: str, outputs: list[Status]) -> Iterator[str]:
    from volproc.graph.lineage.walk import out_of_date_message

    rows = [["output", "operation", "state"]]
    for each in outputs:
        remarks = [_state(each), *_progress(each), *each.findings]
        rows.append([os.path.relpath(each.path, path), each.operation, "; ".join(remarks)])
    yield from aligned(rows)
    for each in outputs:
        if each.out_of_date:
            yield out_of_date_message(each.path, each.redone)


def _progress(found: Status) -> Iterator[str]:
    """Yield a few words about the first stage that is unfinished, and about any failed blocks."""
    unfinished = [stage for stage in found.stages if stage.done < stage.total]
    if unfinished:
        stage = unfinished[0]
        yield f"{stage.name} has {stage.done:,} of {counted(stage.total, 'block')}"
    failed = sum(stage.failed for stage in found.stages)
    if failed:
        yield f"{counted(failed, 'block')} failed"


def _stage_lines(found: Status) -> Iterator[str]:
    if not found.stages:
        yield "no stage has begun"
        return
    header = ["stage", "done", "failed", "remaining", "blocks a second", "time left"]
    yield from aligned([header, *map(_row, found.stages)])
    for stage in found.stages:
        for failure in stage.failures[:_FAILURES_SHOWN]:
            yield f"{stage.name} {failure}: {failure.cause}"
            if failure.log:
                yield f"  log: {failure.log}"
        if stage.failed > _FAILURES_SHOWN:
            yield f"{stage.name}: and {stage.failed - _FAILURES_SHOWN:,} more"


def _state(found: Status) -> str:
    if found.complete:
        return "out of date" if found.out_of_date else "complete"
    state = "running" if found.running else "unfinished, and not running"
    if found.host:
        state += f" on {found.host}"
    return f"{state}; out of date" if found.out_of_date else state


def _row(stage: StageReport) -> list[str]:
    return [
        stage.name,
        f"{stage.done:,}",
        f"{stage.failed:,}",
        f"{stage.remaining:,}",
        f"{stage.rate:.3g}" if stage.rate else "-",
        duration(stage.time_left) if stage.time_left else "-",
    ]
