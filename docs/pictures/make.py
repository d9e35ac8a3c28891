"""Make the manual's pictures by following it: `python -m docs.pictures.make NUCLEI_TIF`.

It needs Chromium, and the package playwright.
"""

import contextlib
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from playwright.sync_api import sync_playwright

from tests import manual, runs

PICTURES = Path(__file__).parent
VIEWS = ["open", "view", "measure", "select"]  # a picture for each `volproc view` of the tutorial, in order
WINDOW = {"width": 1100, "height": 700}
SOFTWARE_RENDERING = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader"]
SHOWN_COLUMNS = [
    "label",
    "volume",
    "centroid_z",
    "centroid_y",
    "centroid_x",
    "mean_intensity",
    "surface_area",
]
TABLE_STYLE = "font: 15px sans-serif; border-collapse: collapse; text-align: right; padding: 4px 12px"


def main(image):
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder = Path(scratch)
        shutil.copyfile(image, folder / "nuclei.tif")
        manual.run_examples(manual.TUTORIAL, folder)
        shutil.copyfile(folder / "preview.png", PICTURES / "preview.png")

        (folder / "mosaic").mkdir()
        shutil.copyfile(image, folder / "mosaic/nuclei.tif")
        manual.run_examples(PICTURES.parent / "guides/tiles.md", folder / "mosaic")
        shutil.copyfile(folder / "mosaic/fused.layout.png", PICTURES / "layout.png")

        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=SOFTWARE_RENDERING
        )
        page = browser.new_page(viewport=WINDOW)

        page.goto((folder / "labels.ome.zarr.report.html").as_uri())
        top = page.get_by_role("heading", name="Slices").bounding_box()["y"]
        bottom = page.get_by_role("heading", name="Stages").bounding_box()["y"]
        part = {"x": 0, "y": top, "width": WINDOW["width"], "height": bottom - top}
        page.screenshot(path=PICTURES / "segment.png", full_page=True, clip=part)

        rows = pd.read_csv(folder / "whole.csv")[SHOWN_COLUMNS].head(8).round(1)
        page.set_content(f"<style>* {{{TABLE_STYLE}}}</style>{rows.to_html(index=False)}")
        page.locator("table").screenshot(path=PICTURES / "spreadsheet.png")

        commands = re.findall(r"^volproc view .*", manual.TUTORIAL.read_text(), re.MULTILINE)
        for name, command in zip(VIEWS, commands, strict=True):
            with serving(command, folder) as url:
                page.goto(url)
                page.wait_for_function("window.viewer?.layerManager.managedLayers.length && viewer.isReady()")
                page.evaluate("viewer.perspectiveNavigationState.zoomFactor.value /= 1.8")
                if name == "measure":
                    page.get_by_placeholder("Enter ID").fill("volume<200")
                page.wait_for_timeout(3000)
                page.screenshot(path=PICTURES / f"{name}.png")


@contextlib.contextmanager
def serving(command, folder):
    """Start a viewer's command, and yield its URL."""
    words = [sys.executable, "-m", *shlex.split(command), "--no-browser"]
    with runs.started(*words, cwd=folder, stdout=subprocess.PIPE) as viewer:
        yield viewer.stdout.readline().strip()


if __name__ == "__main__":
    main(sys.argv[1])
