"""`volproc resume`."""

from __future__ import annotations

import contextlib
import os

import click

from volproc.cli.running import Runner, run_options
from volproc.errors import InputError


@click.command()
@click.argument("out", metavar="OUT")
@run_options
def resume(out: str, runner: Runner) -> None:
    """Continue the run that was making an output.

    Workers, database and limits are those of that run, unless the flags say otherwise.
    """
    from volproc.engine.workfolder import saved_plan, settings
    from volproc.engine.workfolder.locate import locate

    places = locate(out, runner.flags.get("workdir"))
    place = next((place for place in places if not place.record.complete), None)
    if place is None:
        click.echo(f"nothing to do: {places[0].path} is finished", err=True)
        return
    about = place.folder.read("plan")
    if about is None or place.path not in about["outputs"]:
        why = "has been moved" if about else f"has no plan in {place.folder.path}"
        raise InputError(f"{place.path} {why}; run its script or command again")
    runner.before = settings.from_json(about["settings"])
    if runner.before["db"] != "sqlite":  # it is stored without its password
        runner.before["db"] = os.environ.get("VOLPROC_DB") or runner.before["db"]
    if "workdir" in runner.flags:
        runner.flags["workdir"] = os.path.abspath(runner.flags["workdir"])
    there, root = os.path.isdir(about["cwd"]), click.get_current_context().find_root()
    with contextlib.chdir(about["cwd"] if there else "."):
        if about["command"] and there:
            root.command.main(about["command"], root.info_name, standalone_mode=False, obj=runner)
        else:
            runner(*saved_plan.load_for_user(place.folder).named)
