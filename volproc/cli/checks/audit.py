"""`volproc audit`."""

from __future__ import annotations

import json
from functools import partial
from typing import TYPE_CHECKING

import click

from volproc.errors import InputError

if TYPE_CHECKING:
    from volproc.ops.segment.audit import Audit

_LISTED = 30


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
    from volproc.engine.planning.resume import stage_key
    from volproc.engine.workfolder.locate import locate
    from volproc.engine.workfolder.saved_plan import load_operation
    from volproc.ops.segment import audit as auditing
    from volproc.storage.fs.atomic import write_json

    place = locate(out, workdir)[0]
    if place.record.operation != "segment":
        raise InputError(f"{out} was made by {place.record.operation}; only a segmentation can be audited")
    place.record.require_complete(out)
    predicted = place.folder.stages / stage_key(place.record, "predict")
    tell = partial(click.echo, err=True)
    result = auditing.audit(load_operation(out, workdir), predicted, windows=windows, seed=seed, tell=tell)
    write_json(place.folder.path / "audit.json", result.to_json())
    click.echo(json.dumps(result.to_json(), indent=1) if as_json else "\n".join(_lines(result)))


def _lines(result: Audit) -> list[str]:
    rate = "nothing was measured" if result.per_thousand is None else f"{result.per_thousand:.3g} per 1,000"
    windows = len(result.windows)
    lines = [
        f"{len(result.errors)} wrong of {result.cut:,} objects that a face cuts: {rate}",
        f"compared {result.objects:,} objects in {windows} window{'s' * (windows != 1)}",
    ]
    if result.too_large:
        lines[-1] += f"; {result.too_large:,} more were too large for their window"
    timed = any(window["time"] for window in result.windows)
    for error in result.errors[:_LISTED]:
        at = ",".join(map(str, [error["time"]] * timed + error["at"]))
        label = f", label {error['label']}" if error["label"] else ""
        lines.append(f"  {error['kind']:8} at {at}{label}{'' if error['cut'] else ' (no face cuts it)'}")
    if len(result.errors) > _LISTED:
        lines.append(f"  and {len(result.errors) - _LISTED:,} more; --json lists all")
    enough = tuple(map(max, result.halo, result.object_size))
    if result.errors and enough != result.halo:
        lines.append(f"objects are larger than the halo; try --halo {','.join(map(str, enough))}")
    return lines
