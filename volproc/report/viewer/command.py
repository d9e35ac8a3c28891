"""`vp.view`."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shlex
import socket
import sys
import threading
import webbrowser
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from volproc.errors import InputError
from volproc.report.viewer.items import Item

if TYPE_CHECKING:
    from volproc.report.viewer.server import Viewer

_viewers: list[Viewer] = []  # they serve until the process ends


def view(*results: Any) -> str:
    """Show images, labels, tables and meshes in neuroglancer, in a browser.

    This process serves them on its loopback address, under a random path, while it lives. The call
    returns at once, and a script that runs in a terminal waits for Ctrl-C at its end. The address is printed,
    with the ssh command that reaches it from another machine. No internet is needed, but the package
    neuroglancer is, which the extra `view` installs.

    Parameters
    ----------
    *results : Volume, Table, Meshes, path, array or pandas.DataFrame
        What to show. A volume is anything that `vp.open` takes. If it is unfinished, its blocks appear as
        they are done. A table with the column `label` gives its labels properties that can be searched, and
        one with `position_y` and `position_x` becomes points.

    Returns
    -------
    str
        The URL of the viewer.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> image = np.arange(64, dtype="uint8").reshape(8, 8)
    >>> vp.view(image, image > 40)
    'http://127.0.0.1:.../'
    """
    viewer = start(results)
    print(f"volproc: the viewer is at {viewer.url}\n{tunnel_advice(viewer.port)}", file=sys.stderr)
    is_interactive = hasattr(sys, "ps1") or sys.flags.interactive
    if sys.stderr.isatty():
        open_browser(viewer.url)
        if not is_interactive and len(_viewers) == 1:
            # Handlers of `atexit` come too late: by then, no pool of threads takes work any more.
            threading._register_atexit(wait_for_interrupt)  # type: ignore[attr-defined]
    return viewer.url


def start(results: Sequence[Any], port: int = 0) -> Viewer:
    """Open `results`, and begin to serve them."""
    if not results:
        raise InputError("name at least one image, table or set of meshes to view")
    if importlib.util.find_spec("neuroglancer") is None:
        raise InputError("viewing needs volproc's extra view: pip install neuroglancer")
    from volproc.report.viewer.server import Viewer

    _viewers.append(Viewer([Item(result) for result in results], port))
    return _viewers[-1]


def tunnel_advice(port: int) -> str:
    """Return the ssh command by which the same URL works on the user's own computer."""
    words = ["ssh", "-N", "-L", f"{port}:127.0.0.1:{port}"]
    host = socket.gethostname()
    user = os.environ.get("USER") or os.environ.get("LOGNAME")
    login = f"{user}@" if user else ""
    # A cluster's nodes can usually be reached only through the host from which the job was submitted.
    gateway = os.environ.get("SLURM_SUBMIT_HOST") or os.environ.get("LSB_SUB_HOST")
    if gateway and gateway != host:
        words += ["-J", login + gateway]
    return f"From another machine, first run there: {shlex.join([*words, login + host])}"


def open_browser(url: str) -> None:
    """Open a browser if the user's screen is here. Elsewhere, one for text would take the terminal."""
    has_screen = sys.platform == "darwin" or "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ
    if has_screen and "SSH_CONNECTION" not in os.environ:
        webbrowser.open(url)


def wait_for_interrupt() -> None:
    print("Press Ctrl-C to stop the viewer.", file=sys.stderr, flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        threading.Event().wait()
