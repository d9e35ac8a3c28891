"""The manual's examples run, and its flags exist. Building the site checks its links."""

import re
import shlex
import shutil

import click
import numpy as np
import pytest
import tifffile

import volproc as vp
from tests import manual, networks, runs
from volproc.algorithms.segmentation.cells import cells, render
from volproc.cli import main

CELLPOSE_PAGES = [page for page in manual.PAGES if "cellpose" in page.name]
OTHER_PAGES = [page for page in manual.PAGES if manual.examples(page) and page not in CELLPOSE_PAGES]


def for_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def write_nuclei(folder, shape, slice_distance):
    """Write generated cells in place of the tutorial's image."""
    image = render(cells(shape, 12, keep=0.3)).astype(np.uint8)
    metadata = {"axes": "ZYX", "spacing": slice_distance, "unit": "um"}
    tifffile.imwrite(folder / "nuclei.tif", image, imagej=True, resolution=(1.2, 1.2), metadata=metadata)


@pytest.mark.slow
@for_pages(OTHER_PAGES)
def test_the_examples_run(page, tmp_path):
    write_nuclei(tmp_path, (37, 118, 132), slice_distance=4)
    assert "Traceback" not in manual.run_examples(page, tmp_path)


@pytest.mark.slow
@pytest.mark.cellpose(version=3)
@for_pages(CELLPOSE_PAGES)
def test_the_examples_with_cellpose_run(page, tmp_path):
    write_nuclei(tmp_path, (4, 12, 12), slice_distance=1 / 1.2)
    networks.untrained().save_model(tmp_path / "cyto3")  # so that nothing is downloaded
    assert "Traceback" not in manual.run_examples(page, tmp_path, CELLPOSE_LOCAL_MODELS_PATH=str(tmp_path))


@pytest.mark.slow
def test_the_tutorial_prints_what_it_says_on_the_real_image(data, tmp_path):
    shutil.copyfile(data / manual.TUTORIAL_IMAGE, tmp_path / "nuclei.tif")
    printed = manual.run_examples(manual.TUTORIAL, tmp_path)
    for _, promised in manual.blocks(manual.TUTORIAL, "text"):
        assert promised in printed


@for_pages(manual.PAGES)
def test_the_commands_and_their_flags_exist(page):
    shell_text = "".join(text for _, text in manual.blocks(page, "sh")).replace("\\\n", "")
    for line in re.findall(r"^volproc (.*)", shell_text, re.MULTILINE):
        name, *words = shlex.split(line, comments=True)
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= flags_of(name)

    all_flags = set().union(*map(flags_of, main.list_commands(click.Context(main))), ["--help"])
    if page.parent.name != "developers":
        assert set(re.findall(r"`(--[a-z]+(?:-[a-z]+)*)[ `]", page.read_text())) <= all_flags


def flags_of(name):
    command = main.get_command(click.Context(main), name)
    return {flag for param in command.params for flag in (*param.opts, *param.secondary_opts)}


def test_the_links_of_the_readme_lead_to_files():
    targets = re.findall(r"\]\((?!http)([^)#]+)", (runs.ROOT / "README.md").read_text())
    assert targets and all((runs.ROOT / target).exists() for target in targets)


def test_the_reference_has_every_public_name_and_every_example_script():
    documented = re.findall(
        r"^::: volproc\.(\w+)$", (runs.ROOT / "docs/reference/python.md").read_text(), re.M
    )
    assert set(documented) == set(vp.__all__) - {"__version__"}
    included = re.findall(r'"tasks/(\w+\.py)"', (runs.ROOT / "docs/reference/examples.md").read_text())
    assert set(included) == {script.name for script in runs.ROOT.glob("tasks/*.py")}
