"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import sys

import click
import numpy as np
import pytest

import volproc as vp
from tests import runs, tiles
from volproc.algorithms.segmentation.cells import cells, render
from volproc.cli import main

PAGES = [runs.ROOT / "README.md", *sorted(runs.ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(
        r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    )


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    image = render(cells((32, 64, 64), 12, keep=0.5)).astype(np.uint16)
    vp.run(vp.convert(vp.open(image, voxel_size=0.5, unit="um"), tmp_path / "raw.ome.zarr"), **runs.QUIET)
    if "tiles" in "".join(examples(page)):
        tiles.make_tiles(tmp_path / "tiles", grid=(2, 2), shape=(24, 96, 96), overlap=0.3, stage_error=3)
    (tmp_path / "examples.py").write_text("\n".join(examples(page)))
    with runs.started(sys.executable, "examples.py", cwd=tmp_path) as script:
        runs.succeeds(script)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()
    for line in re.findall(
        r"^(?:\$ )?volproc (.*)", "".join(text.replace("\\\n", "").split("```")[1::2]), re.M
    ):
        name, *words = shlex.split(line, comments=True)
        command = main.get_command(click.Context(main), name)
        known = {flag for param in command.params for flag in (*param.opts, *param.secondary_opts)}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known
