"""The `volproc` command: a thin layer over the Python calls.

1. `main` finds the command in `COMMANDS`, and imports only its module.
2. `options` and `running` give it the flags that several commands share.
3. It calls the operation, and passes the lazy result to a `running.Runner`, which calls `vp.run`.
4. `main` turns an error into one line and an exit status.

A command imports the library only when it is run, so that `volproc --help` is quick.
"""

from __future__ import annotations

import importlib
import logging
import re
import sys
from typing import Any

import click

from volproc.errors import RunFailed, VolprocError
from volproc.version import VERSION

# Each command, in the order of the help, with the subpackage that has a module of its name.
COMMANDS = {
    "segment": "operations",
    "flows": "operations",
    "preview": "checks",
    "audit": "checks",
    "measure": "operations",
    "select": "operations",
    "mesh": "operations",
    "stitch": "operations",
    "convert": "operations",
    "pyramid": "operations",
    "resample": "operations",
    "info": "checks",
    "status": "runs",
    "resume": "runs",
    "worker": "runs",
    "doctor": "runs",
    "report": "checks",
    "view": "checks",
    "clean": "runs",
    "demo": "operations",
}
# Exit statuses.
FAILED = 1
REFUSED = 2
INTERRUPTED = 130


class _Commands(click.Group):
    """Loads each command on demand, and reports errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"volproc.cli.{COMMANDS[cmd_name]}.{cmd_name}")
        return getattr(module, cmd_name)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["arguments"] = list(args)  # a run stores them for `volproc resume`
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if ctx.obj is not None:  # another command is repeating this one, and deals with its errors
            return super().invoke(ctx)
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            command = f"volproc {ctx.invoked_subcommand or ''}".strip()
            message = " ".join(line.strip() for line in error.format_message().splitlines())
            if not message.endswith((".", "?")):
                message += "."
            _stop(f"{message} See `{command} --help`.", REFUSED)
        except BrokenPipeError:
            raise  # as when the output goes to `head`; click ends quietly then
        except RunFailed as error:
            _stop(str(error), FAILED)
        except (VolprocError, OSError) as error:
            _stop(_with_flags(str(error), self.get_command(ctx, ctx.invoked_subcommand or "")), REFUSED)
        except KeyboardInterrupt:
            _stop("interrupted; `volproc resume OUT` continues from here", INTERRUPTED)


def _with_flags(message: str, command: click.Command | None) -> str:
    """Return a message of the library, with the command's flags for the Python options that it names."""
    known = {flag for param in (command.params if command else ()) for flag in param.opts}
    named = (f"--{name.replace('_', '-')}" for name in re.findall(r"(?<= )(\w+)=", message))
    flags = [flag for flag in dict.fromkeys(named) if flag in known and flag not in message]
    return f"{message} (on the command line: {', '.join(flags)})" if flags else message


def _stop(message: str, status: int) -> None:
    click.echo(f"volproc: {message}", err=True)
    sys.exit(status)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="volproc")
def main() -> None:
    """Process microscopy volumes that are larger than memory, block by block.

    Exit status: 0 finished, 1 blocks failed, 2 refused, 130 interrupted.
    """
    logging.captureWarnings(True)
    logging.basicConfig(format="%(message)s")
