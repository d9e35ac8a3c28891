"""Reading the manual's pages, and running their examples."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests import runs

PAGES = [runs.ROOT / "README.md", *sorted(runs.ROOT.glob("docs/**/*.md"))]
TUTORIAL = runs.ROOT / "docs/tutorial.md"
TUTORIAL_IMAGE = "formats/imagej/xyz_8bit__nuclei_autothresh.tif"  # within the public test data

_BLOCK = re.compile(r"^(<!-- not run -->\n)?```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(page, *languages, runnable_only=False):
    """Return the language and the text of each of a page's code blocks that is in one of `languages`."""
    return [
        (language, text)
        for not_run, language, text in _BLOCK.findall(page.read_text())
        if language in languages and not (runnable_only and not_run)
    ]


def examples(page):
    """Return one Python script that runs the page's commands and code, in their order."""
    parts = []
    for language, text in blocks(page, "python", "sh", runnable_only=True):
        is_python = language == "python"
        parts.append(text if is_python else f"subprocess.run(['bash', '-ec', {text!r}], check=True)")
    return "\n".join(["import subprocess", *parts]) if parts else None


def run_examples(page, folder, **variables):
    """Run a page's examples in `folder`, and return all that they print."""
    (folder / "examples.py").write_text(examples(page))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path} | variables
    with runs.started(sys.executable, "examples.py", cwd=folder, env=env, stdout=subprocess.PIPE) as script:
        printed = "".join(script.communicate())
    assert script.returncode == 0, printed
    return printed
