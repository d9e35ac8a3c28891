"""The flags of every command that computes, and the `Runner` that puts them into effect."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import click

from volproc.cli.options import gathered
from volproc.cli.workers import WORKER_FLAGS, workers_from_flags

_DB_HELP = "MongoDB, or sqlite.  [default: VOLPROC_DB, else sqlite]"

# For the commands that only look at an output.
DB = click.option("--db", metavar="URL", help=_DB_HELP)
WORKDIR = click.option("--workdir", metavar="DIR", help="Where the work folder is, if not beside OUT.")

ADDRESS_FLAGS = (
    click.Option(["--host"], help="This machine's address, as workers dial it."),
    click.Option(["--port"], type=int, help="The port that workers dial, for a firewall.  [default: any]"),
)
_FLAGS = (
    *WORKER_FLAGS,
    *ADDRESS_FLAGS,
    click.Option(["--db"], metavar="URL", help=_DB_HELP),
    click.Option(["--workdir"], metavar="DIR", help="Put the work folder here, and not beside OUT."),
    click.Option(["--retries"], type=int, help="Further attempts at a block that raises.  [default: 2]"),
    click.Option(["--timeout"], type=float, metavar="SECONDS", help="Fail a block that takes longer."),
    click.Option(
        ["--on-change"],
        type=click.Choice(["refuse", "redo", "keep"]),
        help="What to do if OUT was made by another recipe.  [default: refuse]",
    ),
    click.Option(["--overwrite"], is_flag=True, default=None, help="Replace OUT."),
    click.Option(["--progress/--no-progress"], default=None, help="Show progress.  [default: on]"),
    click.Option(["--dry-run"], is_flag=True, default=None, help="Show the plan, and write nothing."),
)
# The flags that are passed on as they are, to vp.plan and to vp.run.
_PLAN_OPTIONS = ("db", "workdir", "on_change", "overwrite")
_RUN_OPTIONS = (*_PLAN_OPTIONS, "retries", "timeout", "host", "port", "progress")
# These commands cannot be repeated to rebuild their operations.
_NOT_REPEATABLE = ("resume", "demo")


@dataclass
class Runner:
    """Computes a command's results as its flags say.

    Calling it returns the report. If it returns None, nothing was computed, and the command should end.
    """

    flags: dict[str, Any]  # only those that were given
    resumed_options: dict[str, Any] = field(default_factory=dict)  # of the run that this one resumes
    collected: list[Any] | None = None  # if this is a list, results are put in it instead of computed

    def __call__(self, *results: Any) -> Any:
        import volproc as vp
        from volproc.engine.workfolder import saved_plan

        if self.collected is not None:
            self.collected += results
            return None
        options = self.resumed_options | _only(self.flags, _RUN_OPTIONS)
        worker_flags = _only(self.flags, [flag.name for flag in WORKER_FLAGS])
        if worker_flags:
            options["workers"] = workers_from_flags(worker_flags)
        if self.flags.get("dry_run"):
            click.echo(vp.plan(*results, **_only(options, _PLAN_OPTIONS)))
            return None
        arguments = click.get_current_context().find_root().meta["arguments"]
        command = None if arguments[0] in _NOT_REPEATABLE else list(_without_run_flags(arguments))
        with saved_plan.made_by(command):
            return vp.run(*results, **options)


def _make_runner(**flags: Any) -> Runner:
    """Return the runner of these flags, unless the command is being repeated with another's runner."""
    return click.get_current_context().find_object(Runner) or Runner(flags)


# Gives a command the flags above, and passes it the argument `runner`.
run_options = gathered("runner", _make_runner, *_FLAGS)


def _only(values: dict[str, Any], names: Sequence[str | None]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names}


def _without_run_flags(arguments: Sequence[str]) -> Iterator[str]:
    """Yield a command's words without the flags that say how it is run. One may hold a password."""
    takes_value = {name: not flag.is_flag for flag in _FLAGS for name in (*flag.opts, *flag.secondary_opts)}
    words = iter(arguments)
    for word in words:
        name, equals_sign, _ = word.partition("=")
        if name not in takes_value:
            yield word
        elif takes_value[name] and not equals_sign:
            next(words, None)  # the flag's value
