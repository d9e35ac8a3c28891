"""The public names, signatures and flags are a promise: `public.txt` may gain lines, and never lose one.

`python -m tests.test_public` rewrites it.
"""

import dataclasses
import inspect
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
import pytest

import volproc as vp
from volproc import compat
from volproc.cli import main

PINNED = Path(__file__).with_name("public.txt")
QUIET = {"workers": 0, "progress": False}

# The members that the manual names, and those of the tiles. Where a class is not public, its name here is
# only a label: the class itself may be renamed or moved.
MEMBERS = {
    "Volume": "path shape dtype axes voxel_size translation unit is_labels read __getitem__ "
    "to_funlib boxes like",
    "Table": "path read",
    "Layout": "path positions place unlinked links elastic picture to_fiji",
    "Tiles": "positions voxel_size unit __len__ __getitem__ __iter__",
    "Stage": "setup reads_anywhere inputs outputs",
    "Block": "read write trim crop core read_roi write_roi time index",
    "Preview": "image labels crop time boxes seconds blocks total_seconds memory gpu_memory warnings "
    "save _repr_png_",
    "Threshold": "__call__",
    "Watershed": "__call__",
    "Cellpose": "__call__",
    "FollowFlows": "__call__",
    "Sweep": "options previews counts save _repr_png_",
    "RunFailed": "report",
}
ALL_FIELDS_PUBLIC = ("Plan", "PlannedStage", "Report", "StageReport", "Failure")
KEYS = {
    "Layout.links[i]": "tiles status score shift residual",
    "Layout.elastic": "kept rigid_error elastic_error",
}


def examples(folder):
    """An example of each kind of object that users get, made by public calls alone."""
    image = np.random.default_rng(0).integers(0, 200, (48, 80), np.uint8)
    tiles = vp.open_tiles([image[:, :48], image[:, 32:]], grid=(1, 2), overlap=1 / 3)
    layout = vp.register(tiles, folder / "layout.json", elastic=False)
    report = vp.run(layout, **QUIET)

    blocks = []

    class Failing(vp.Stage):
        def setup(self):
            def process(block):
                blocks.append(block)
                raise ValueError("this block fails, so that the report lists a failure")

            yield process

    volume = vp.open(image)
    stage = Failing(inputs=[volume], outputs=[volume.like(folder / "failed.zarr")], version=1)
    plan = vp.plan(*stage.outputs)
    with pytest.raises(vp.RunFailed) as failed:
        vp.run(*stage.outputs, retries=0, **QUIET)

    return {
        "Volume": vp.Volume,
        "Table": vp.Table,
        "Layout": layout,
        "Layout.links[i]": layout.links[0],
        "Layout.elastic": layout.elastic,
        "Tiles": tiles,
        "Stage": stage,
        "Block": blocks[0],
        "Preview": vp.preview(image, model=vp.Threshold(100)),
        "Threshold": vp.Threshold,
        "Watershed": vp.Watershed,
        "Cellpose": vp.Cellpose,
        "FollowFlows": vp.FollowFlows,
        "Sweep": vp.preview(image, model=vp.Threshold(), sweep={"threshold": [100]}),
        "RunFailed": failed.value,
        "Plan": plan,
        "PlannedStage": plan.stages[0],
        "Report": report,
        "StageReport": report.stages[0],
        "Failure": failed.value.report.stages[0].failures[0],
    }


def parameters(name, function):
    for position, each in enumerate(
        p for p in inspect.signature(function).parameters.values() if p.name != "self"
    ):
        place = f"{position}: " if each.kind == each.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({place}{each.replace(annotation=each.empty)})"


def names():
    for module in (vp, compat):
        for name in module.__all__:
            thing, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name
            bases = getattr(thing, "__mro__", ())
            if vp.VolprocError in bases[1:]:
                yield f"{name} is a VolprocError"
            made_by_users = thing not in (vp.Volume, vp.Collection, vp.Table) and Exception not in bases
            if callable(thing) and made_by_users:
                yield from parameters(name, thing)


def members(found):
    for label, listed in MEMBERS.items():
        for name in listed.split():
            member = inspect.getattr_static(found[label], name)  # it does not evaluate a property
            yield f"{label}.{name}"
            if callable(member):
                yield from parameters(f"{label}.{name}", member)
    for label in ALL_FIELDS_PUBLIC:
        yield from (f"{label}.{field.name}" for field in dataclasses.fields(found[label]))
    for label, listed in KEYS.items():
        yield from (f"{label}[{key!r}]" for key in listed.split() if key in found[label])


def flags():
    for name in main.list_commands(context := click.Context(main)):
        for param in main.get_command(context, name).params:
            if not getattr(param, "hidden", False):
                choices = [f" {choice}" for choice in getattr(param.type, "choices", ())] or [""]
                yield from (
                    f"volproc {name} {flag}{c}" for flag in param.opts + param.secondary_opts for c in choices
                )


def surface():
    with tempfile.TemporaryDirectory() as folder:
        return [*names(), *members(examples(Path(folder))), *flags()]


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
