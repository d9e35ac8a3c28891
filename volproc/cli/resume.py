"""`volproc resume`."""

from __future__ import annotations

import contextlib
import os

import click

from volproc.cli.running import Runner, run_options, run_words
from volproc.errors import InputError


@click.command()
@click.argument("out", metavar="OUT")
@run_options
def resume(out: str, runner: Runner) -> None:
    """Continue the run that was making an output.

    It uses the run's database, and the workers that the flags name.
    """
    from volproc.engine import saved
    from volproc.engine.locate import locate

    flags = runner.flags
    places = locate(out, flags.get("workdir"))
    place = next((place for place in places if not place.record.complete), None)
    if place is None:
        click.echo(f"nothing to do: {places[0].path} is finished", err=True)
        return
    state, about = place.folder.read("state") or {}, place.folder.read("plan") or {}
    if (
        "db" not in flags
        and state.get("db")
        and not (state["db"] != "sqlite" and os.environ.get("VOLPROC_DB"))
    ):
        flags["db"] = state["db"]
    if workdir := flags.get("workdir", place.record.workdir):
        flags["workdir"] = os.path.abspath(workdir)
    if about and place.path not in about["outputs"]:
        raise InputError(f"{place.path} has been moved; run its script or command again with the new path")
    context = click.get_current_context().find_root()
    with contextlib.chdir(about["cwd"] if os.path.isdir(about.get("cwd", "")) else "."):
        if about.get("command") and os.getcwd() == about["cwd"]:
            context.command.main(
                [*about["command"], *run_words(flags)], context.info_name, standalone_mode=False
            )
            return
        runner(*saved.load_for_user(place.folder))
