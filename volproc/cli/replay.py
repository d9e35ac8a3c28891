"""Getting at the operations of an earlier run, for `resume`, `audit` and `report`.

If a volproc command made the run, the command is repeated. That works in every later release. The
operations of a script come from the saved plan, which only the same volproc can load.
"""

from __future__ import annotations

import contextlib
import os

import click

from volproc.cli.running import Runner
from volproc.engine.planning.dag import named_operations, ordered
from volproc.engine.workfolder import saved_plan
from volproc.engine.workfolder.folder import WorkFolder
from volproc.engine.workfolder.saved_plan import SavedPlan
from volproc.errors import InputError


def repeat_command(folder: WorkFolder, runner: Runner) -> bool:
    """Repeat the command that made the run in `folder`, with `runner` in place of its own.

    Return False if a script made the run, or if the directory in which the command ran is gone.
    """
    about = folder.read("plan")
    if about is None or not about["command"] or not os.path.isdir(about["cwd"]):
        return False
    root = click.get_current_context().find_root()
    with contextlib.chdir(about["cwd"]):
        root.command.main(about["command"], root.info_name, standalone_mode=False, obj=runner)
    return True


def load_plan(folder: WorkFolder) -> SavedPlan:
    """Return the operations of the run in `folder`, without computing anything."""
    if saved_plan.is_loadable(folder):
        return saved_plan.load_for_command(folder)
    results: list[object] = []
    try:
        is_repeated = repeat_command(folder, Runner({}, collected=results))
    except (OSError, click.UsageError) as error:
        raise InputError(f"the command in {folder.path} cannot be repeated: {error}") from None
    if not is_repeated:
        return saved_plan.load_for_command(folder)
    named = named_operations(results)
    return SavedPlan(named, ordered(named))
