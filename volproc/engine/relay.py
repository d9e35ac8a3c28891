"""A fixed port in front of daisy's server, which takes a new one of its own choice for each phase."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import threading
from collections.abc import Sequence

_CHUNK_BYTES = 2**16
_GREETING_SECONDS = 5  # in which a client has to name its task


class Relay:
    """Passes the connections to `listener` on to daisy on loopback, in a thread of its own."""

    def __init__(self, listener: socket.socket) -> None:
        self.port = listener.getsockname()[1]
        self._target: tuple[int, list[bytes]] = (0, [])
        threading.Thread(target=asyncio.run, args=(self._serve(listener),), daemon=True).start()

    def point_at(self, port: int, task_ids: Sequence[str]) -> None:
        """From now on, send the clients of these tasks to `port`, and turn all others away."""
        self._target = (port, [task_id.encode() for task_id in task_ids])

    async def _serve(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(self._pass_on, sock=listener, backlog=socket.SOMAXCONN)
        await server.serve_forever()

    async def _pass_on(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        port, task_ids = self._target
        with contextlib.closing(to_client), contextlib.suppress(OSError, EOFError):
            greeting = await asyncio.wait_for(_read_greeting(from_client, task_ids), _GREETING_SECONDS)
            from_daisy, to_daisy = await asyncio.open_connection("127.0.0.1", port)
            to_daisy.write(greeting)
            await asyncio.gather(_copy(from_client, to_daisy), _copy(from_daisy, to_client))


async def _read_greeting(client: asyncio.StreamReader, task_ids: list[bytes]) -> bytes:
    """Read until the client names one of the tasks. A late worker of an earlier phase would crash daisy."""
    greeting = b""
    while not any(task_id in greeting for task_id in task_ids):
        chunk = await client.read(_CHUNK_BYTES)
        if not chunk or len(greeting) > _CHUNK_BYTES:
            raise EOFError
        greeting += chunk
    return greeting


async def _copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    with contextlib.closing(target), contextlib.suppress(OSError):
        while chunk := await source.read(_CHUNK_BYTES):
            target.write(chunk)
            await target.drain()
