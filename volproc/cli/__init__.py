"""The `volproc` command: a thin layer over the Python calls."""

from __future__ import annotations

import importlib
import logging
import sys
from typing import Any

import click

from volproc.errors import RunFailed, VolprocError
from volproc.version import VERSION

# Each command, and the subpackage that has a module of its name. They import the library only when run.
COMMANDS = {
    "segment": "operations",
    "preview": "checks",
    "audit": "checks",
    "measure": "operations",
    "stitch": "operations",
    "convert": "operations",
    "pyramid": "operations",
    "resample": "operations",
    "info": "checks",
    "status": "runs",
    "resume": "runs",
    "worker": "runs",
    "report": "checks",
    "clean": "runs",
    "demo": "operations",
}
FAILED, REFUSED, INTERRUPTED = 1, 2, 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return getattr(importlib.import_module(f"volproc.cli.{COMMANDS[cmd_name]}.{cmd_name}"), cmd_name)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["arguments"] = list(args)  # a run stores them for `volproc resume`
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            command = f"volproc {ctx.invoked_subcommand or ''}".strip()
            said = " ".join(map(str.strip, error.format_message().splitlines()))
            _stop(f"{said}{'' if said.endswith(('.', '?')) else '.'} See `{command} --help`.", REFUSED)
        except (VolprocError, OSError) as error:
            if isinstance(error, BrokenPipeError):
                raise
            _stop(str(error), FAILED if isinstance(error, RunFailed) else REFUSED)
        except KeyboardInterrupt:
            _stop("interrupted; `volproc resume OUT` continues from here", INTERRUPTED)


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
