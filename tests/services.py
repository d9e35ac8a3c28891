"""Real servers for tests, on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys

import pytest

from tests import runs


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Mongod:
    def __init__(self, folder, bind="127.0.0.1"):
        if not shutil.which("mongod"):
            pytest.skip("mongod is not on the PATH")
        self.folder, self.bind, self.port = folder, bind, free_port()
        self.url = f"mongodb://127.0.0.1:{self.port}/volproc"

    def start(self):
        import pymongo

        self.folder.mkdir(exist_ok=True)
        flags = {"dbpath": self.folder, "port": self.port, "bind_ip": self.bind, "wiredTigerCacheSizeGB": 0.5}
        command = ["mongod", "--nounixsocket", *(f"--{key}={value}" for key, value in flags.items())]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        with pymongo.MongoClient(self.url, serverSelectionTimeoutMS=90_000) as client:
            client.admin.command("ping")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()


@contextlib.contextmanager
def protected_mongod(folder, address="127.0.0.1", prefix=()):
    """The URL of a server that the project's own job script has started."""
    if not shutil.which("mongod"):
        pytest.skip("mongod is not on the PATH")
    script = runs.ROOT / "scripts/cluster/mongodb"
    env = os.environ | {"PYTHON": sys.executable}
    with runs.started(*prefix, script, folder, free_port(), address, env=env) as server:
        runs.until(lambda: (folder / "url").exists() or server.poll() is not None)
        yield (folder / "url").read_text().strip()
