"""The driver's address."""

from __future__ import annotations

import ipaddress
import socket

from volproc import checks
from volproc.errors import InputError

LOOPBACK = "127.0.0.1"
ROUTE_ADVICE = "give host= (--host) an address that workers can reach, or port= (--port) one that is open"


def checked_port(port: int | None) -> int | None:
    if port is None:
        return None
    port = checks.whole("port", port, minimum=1)
    if port > 65535:
        raise InputError(f"port must be at most 65535, not {port}")
    return port


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
    except (OSError, TypeError, UnicodeError):
        raise InputError(f"host {host!r} is not a known name or address") from None


def listen(host: str, port: int) -> socket.socket:
    """Listen for workers that dial `host`. Like daisy, use every interface unless that is loopback."""
    interface = host if is_loopback(host) else ""
    try:
        return socket.create_server((interface, port))
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise InputError(f"cannot listen on port {port}: {reason}; give another port= (--port)") from None
