"""`volproc audit`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from volproc.errors import InputError
from volproc.text import counted

if TYPE_CHECKING:
    from volproc.ops.segment.audit import Audit

_ERRORS_SHOWN = 30


@click.command()
@click.argument("out", metavar="OUT")
@click.option("--windows", type=int, default=20, show_default=True, help="How many windows to segment again.")
@click.option("--seed", type=int, default=0, show_default=True, help="Picks the windows.")
@click.option("--workdir", metavar="DIR", help="Where the work folder is, if it has been moved.")
@click.option("--json", "as_json", is_flag=True, help="Print all findings as JSON.")
def audit(out: str, windows: int, seed: int, workdir: str | None, as_json: bool) -> None:
    """Count the errors that blocks left in a segmentation.

    The model runs again, in this process, on windows centred on block corners.
    """
    from volproc.cli.replay import load_plan
    from volproc.engine.workfolder.locate import locate
    from volproc.ops.segment import audit as auditing
    from volproc.storage.fs.atomic import write_json

    location = locate(out, workdir)[0]
    if location.collection is not None:
        raise InputError(f"{out} is many images; audit one of them, such as {location.path}")
    manifest = location.manifest
    if manifest.operation != "segment":
        raise InputError(f"{out} was made by {manifest.operation}; only a segmentation can be audited")
    manifest.require_complete(out)
    tell = partial(click.echo, err=True)
    plan = load_plan(location.folder)
    with plan.activate():
        operation = plan.operation_at(location)
        result = auditing.audit(operation, location.folder.stages, windows=windows, seed=seed, tell=tell)
    write_json(location.folder.path / "audit.json", result.to_json())
    if as_json:
        click.echo(json.dumps(result.to_json(), indent=1))
    else:
        click.echo("\n".join(_lines(result)))


def _lines(result: Audit) -> Iterator[str]:
    rate = "nothing was measured" if result.per_thousand is None else f"{result.per_thousand:.3g} per 1,000"
    yield f"{len(result.errors)} wrong of {result.cut:,} objects that a face cuts: {rate}"

    compared = f"compared {result.objects:,} objects in {counted(len(result.windows), 'window')}"
    if result.too_large:
        compared += f"; {result.too_large:,} more were too large for their window"
    yield compared

    has_time = any(window["time"] for window in result.windows)
    for error in result.errors[:_ERRORS_SHOWN]:
        yield _error_line(error, has_time)
    if len(result.errors) > _ERRORS_SHOWN:
        yield f"  and {len(result.errors) - _ERRORS_SHOWN:,} more; --json lists all"

    enough_halo = tuple(map(max, result.halo, result.object_size))
    if result.errors and enough_halo != result.halo:
        yield f"objects are larger than the halo; try --halo {','.join(map(str, enough_halo))}"


def _error_line(error: dict[str, Any], has_time: bool) -> str:
    position = [error["time"], *error["at"]] if has_time else error["at"]
    line = f"  {error['kind']:8} at {','.join(map(str, position))}"
    if error["label"]:
        line += f", label {error['label']}"
    if not error["cut"]:
        line += " (no face cuts it)"
    return line
