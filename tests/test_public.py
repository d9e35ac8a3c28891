"""The public names, signatures and flags are a promise: `public.txt` may gain lines, and never lose one.

`python -m tests.test_public` rewrites it.
"""

import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path

import click

import volproc as vp
from volproc import compat
from volproc.cli import main
from volproc.engine.plan import Plan, PlannedStage
from volproc.engine.status import Failure, Report, StageReport
from volproc.graph.block import Block

PINNED = Path(__file__).with_name("public.txt")
MEMBERS = {
    vp.Volume: "path shape dtype axes voxel_size translation unit is_labels read __getitem__ "
    "to_funlib boxes like",
    vp.Table: "path read",
    vp.Layout: "path positions place unlinked links elastic picture to_fiji",
    vp.Stage: "setup reads_anywhere",
    Block: "read write trim crop core",
}


def parameters(name, function):
    for position, each in enumerate(
        p for p in inspect.signature(function).parameters.values() if p.name != "self"
    ):
        place = f"{position}: " if each.kind == each.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({place}{each.replace(annotation=each.empty)})"


def surface():
    for module in (vp, compat):
        for name in module.__all__:
            thing, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name
            made_by_users = thing not in (vp.Volume, vp.Table) and Exception not in getattr(
                thing, "__mro__", ()
            )
            if callable(thing) and made_by_users:
                yield from parameters(name, thing)
    for kind, names in MEMBERS.items():
        for name in names.split():
            yield f"{kind.__name__}.{name}"
            if callable(member := getattr(kind, name)):
                yield from parameters(f"{kind.__name__}.{name}", member)
    for kind in (Plan, PlannedStage, Report, StageReport, Failure):
        yield from (f"{kind.__name__}.{field.name}" for field in dataclasses.fields(kind))
    for name in main.list_commands(context := click.Context(main)):
        for param in main.get_command(context, name).params:
            if not getattr(param, "hidden", False):
                choices = [f" {choice}" for choice in getattr(param.type, "choices", ())] or [""]
                yield from (
                    f"volproc {name} {flag}{c}" for flag in param.opts + param.secondary_opts for c in choices
                )


def test_the_public_surface_is_the_pinned_one():
    now, pinned = set(surface()), set(PINNED.read_text().splitlines())
    assert not pinned - now, "programs that use these would break"
    assert not now - pinned, "these would be promised for ever; if that is meant, pin them"


def test_help_and_import_load_no_heavy_library():
    code = (
        "import sys, volproc, volproc.cli\n"
        "volproc.cli.main(['--help'], standalone_mode=False)\n"
        "assert not {'torch', 'funlib.persistence', 'numpy'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
