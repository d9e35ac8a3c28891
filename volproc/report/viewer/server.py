"""Serving neuroglancer's page and a scene's sources, on one port of the loopback address."""

from __future__ import annotations

import asyncio
import logging
import secrets
import threading
from collections.abc import Sequence
from typing import Any

import neuroglancer.server
import neuroglancer.viewer_base
import tornado.web

from volproc.errors import InputError, VolprocError
from volproc.report.viewer.items import Item
from volproc.report.viewer.scene import Json, Scene

log = logging.getLogger("volproc")

HOST = "127.0.0.1"
_REFRESH_SECONDS = 3


class Viewer:
    """Serves `items` from threads of this process, until `stop` is called or the process ends."""

    def __init__(self, items: Sequence[Item], port: int = 0) -> None:
        # It has a server of its own, since the user may have opened neuroglancer's global one to the network.
        try:
            self._server = neuroglancer.server.Server(bind_address=HOST, bind_port=port)
        except OSError as error:
            raise InputError(f"port {port} cannot be used: {error.strerror}; choose another") from None
        self._items = items
        self._stopped = threading.Event()
        token = secrets.token_hex(20)
        self.port: int = self._server.port
        self.url = f"http://{HOST}:{self.port}/v/{token}/"
        self._data_url = f"http://{HOST}:{self.port}/data/{token}"
        try:
            self.scene = Scene(items, self._data_url)
        except BaseException:
            self.stop()
            raise
        # By default, neuroglancer would hand this machine's cloud credentials to the page.
        self.page = neuroglancer.viewer_base.ViewerBase(token=token, allow_credentials=False)
        self.page.set_state(self.scene.state())
        self._server.viewers[token] = self.page
        route = (f"/data/{token}/[0-9]+/([^/]+)/(.*)", _SourceHandler, {"viewer": self})
        self._server.app.add_handlers(".*", [route])
        self.follower = threading.Thread(target=self._follow_runs, daemon=True)  # ends when all is finished
        self.follower.start()

    def stop(self) -> None:
        self._stopped.set()
        self._server.stop()

    def _follow_runs(self) -> None:
        while not all(item.is_finished for item in self._items) and not self._stopped.wait(_REFRESH_SECONDS):
            try:
                changed = [item.refresh() for item in self._items]
                if any(changed):
                    self._show(Scene(self._items, self._data_url))
            except (VolprocError, OSError) as error:
                log.warning("the viewer could not be brought up to date: %s", error)

    def _show(self, scene: Scene) -> None:
        """Give the page new sources and layers, and keep all that the user has adjusted."""
        before = self.scene
        self.scene = scene
        if not before.layers:
            self.page.set_state(scene.state())
            return
        old_layers = {layer["name"]: layer for layer in before.layers}
        state = self.page.state.to_json()
        shown: dict[str, Json] = {layer["name"]: dict(layer) for layer in state.get("layers", ())}
        for layer in scene.layers:
            name = layer["name"]
            if name not in old_layers or name in before.blank:
                shown[name] = layer
            elif name in shown:
                shown[name] |= {
                    key: value
                    for key, value in layer.items()
                    if value != old_layers[name].get(key) and key != "shaderControls"
                }
        self.page.set_state(state | {"layers": list(shown.values())})


class _SourceHandler(tornado.web.RequestHandler):
    """Answers with a file of one of the scene's sources. Each source knows which files it has."""

    def initialize(self, viewer: Viewer) -> None:
        self._viewer = viewer

    async def get(self, source: str, path: str) -> None:
        files = self._viewer.scene.files.get(source)
        try:
            content = None if files is None else await asyncio.to_thread(files, path)
        except (VolprocError, OSError) as error:
            log.warning("%s", error)
            raise tornado.web.HTTPError(500) from None
        if content is None:
            raise tornado.web.HTTPError(404)
        # The content holds the user's text, so a browser must never take it for a page.
        self.set_header("Content-Type", "application/octet-stream")
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("Cache-Control", "no-store")
        await self.finish(content)

    def compute_etag(self) -> Any:
        return None  # it would hash each chunk
