"""`volproc resume`."""

from __future__ import annotations

import contextlib
import os

import click

from volproc.cli.running import Runner, run_options
from volproc.errors import InputError, StaleOutput


@click.command()
@click.argument("out", metavar="OUT")
@run_options
def resume(out: str, runner: Runner) -> None:
    """Continue the run that was making an output.

    Workers, database and limits are those of that run, unless the flags say otherwise.
    """
    from volproc.cli.replay import repeat_command
    from volproc.engine.workfolder import saved_plan, settings
    from volproc.engine.workfolder.locate import locate_whole, missing_images
    from volproc.graph.lineage.walk import lineage_of, out_of_date_message, redone_inputs

    workdir = runner.flags.get("workdir")
    locations = locate_whole(out, workdir)
    unfinished = [location for location in locations if not location.manifest.complete]
    if not unfinished and missing_images(locations):
        unfinished = locations
    results = [location.stored for location in locations]
    redone = redone_inputs(lineage_of(results, workdir, only_compared=True), results)
    if redone:
        message = out_of_date_message(locations[0].place, redone)
        if not unfinished:
            # The saved plan may hold the old settings of the inputs, so repeating it could undo the new ones.
            raise StaleOutput(message)
        click.echo(message, err=True)
    if not unfinished:
        click.echo(f"nothing to do: {locations[0].place} is finished", err=True)
        return
    path = unfinished[0].path
    folder = unfinished[0].folder
    about = folder.read("plan")
    if about is None:
        raise InputError(f"{path} has no plan in {folder.path}; run its script or command again")
    if path not in about["outputs"]:
        raise InputError(f"{path} has been moved; run its script or command again")

    options = settings.from_json(about["settings"])
    if options["db"] != "sqlite":  # the URL is stored without its password
        options["db"] = os.environ.get("VOLPROC_DB") or options["db"]
    runner.resumed_options = options
    if "workdir" in runner.flags:  # the run goes on in another directory
        runner.flags["workdir"] = os.path.abspath(runner.flags["workdir"])

    if repeat_command(folder, runner):
        return
    with contextlib.chdir(about["cwd"] if os.path.isdir(about["cwd"]) else "."):
        plan = saved_plan.load_for_command(folder)
        with plan.activate():
            runner(*plan.named)
