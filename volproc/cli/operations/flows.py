"""`volproc flows`."""

from __future__ import annotations

from typing import Any

import click

import volproc as vp
from volproc.cli.operations.segment import DIAMETER, EVAL, GPU, MASK, WEIGHTS, make_cellpose
from volproc.cli.options import each_option, gathered, open_source, source_options, storage_options
from volproc.cli.running import Runner, run_options


def _flows_arguments(model: str, mask: str | None = None, **model_flags: Any) -> dict[str, Any]:
    return {"model": make_cellpose(model_flags), "mask": mask}


_MODEL = click.Option(["--model"], type=click.Choice(["cellpose"]), default="cellpose", help="The network.")


@click.command()
@click.argument("source", metavar="IN")
@click.argument("out", metavar="OUT")
@gathered("arguments", _flows_arguments, _MODEL, WEIGHTS, DIAMETER, GPU, EVAL, MASK)
@each_option
@source_options
@storage_options
@run_options
def flows(
    source: str,
    out: str,
    arguments: dict[str, Any],
    each: bool,
    opening: dict[str, Any],
    storage: Any,
    runner: Runner,
) -> None:
    """Write Cellpose's flows and cell probability.

    `volproc segment OUT CELLS --model follow-flows` turns them into objects.
    """
    runner(vp.flows(open_source(source, each, opening), out, storage=storage, **arguments))
