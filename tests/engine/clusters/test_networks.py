"""A fixed port, and a store that goes away for a while."""

import json
import os
import socket
import sys
import threading

import numpy as np
import psutil
import pytest

import volproc as vp
from tests import runs, services, stores
from tests.runs import IMAGE, QUIET, chain, components, driver, succeeds, until
from volproc.engine import daisy_adapter


def test_all_phases_use_the_given_port_and_a_late_worker_does_no_harm(tmp_path):
    port = services.free_port()
    cells, trace = chain(tmp_path)
    trace.tell("wait", "16_0_0")
    with driver(f"vp.run(runs.chain({str(tmp_path)!r})[0], workers=1, port={port})") as run:
        until(lambda: "16_0_0" in trace.corners("begun"))
        board = json.loads((tmp_path / "copy.zarr.volproc/board.json").read_text())
        assert board["address"] == ["127.0.0.1", port]
        (server,) = runs.children(run, daisy_adapter.__name__)
        assert {each.laddr.ip for each in server.net_connections("tcp")} == {"127.0.0.1"}

        def ask_late():
            daisy_adapter.take_block(daisy_adapter.connect("127.0.0.1", port, "earlier"), print)

        this_process = psutil.Process()
        threading.Thread(target=ask_late, daemon=True).start()
        until(
            lambda: any(
                each.raddr and each.raddr.port == port for each in this_process.net_connections("tcp")
            )
        )
        trace.untell("wait", "16_0_0")
        succeeds(run)
    assert "panicked" not in (tmp_path / "copy.zarr.volproc/logs/scheduler.log").read_text()
    assert np.array_equal(vp.open(cells.path).read(), components())


def test_a_port_that_is_in_use_is_refused_before_any_work(tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as other,
        pytest.raises(vp.InputError, match="already in use"),
    ):
        vp.run(chain(tmp_path)[0], workers=1, port=other.getsockname()[1])
    assert not list(tmp_path.glob("*.zarr*"))


@pytest.mark.parametrize("port", [0, 70000, 1.5, "http"])
def test_a_bad_port_is_refused(tmp_path, port):
    with pytest.raises(vp.InputError, match="port must"):
        vp.run(chain(tmp_path)[0], port=port, **QUIET)


@pytest.mark.slow
@pytest.mark.parametrize("options", ["workers=0", "workers=1, timeout=2"])
def test_an_outage_of_the_store_fails_no_block(tmp_path, options):
    """The outage outlasts the timeout, and tensorstore's own attempts, which are cut to an instant."""
    (tmp_path / "sitecustomize.py").write_text(
        "from volproc.storage.fs import kvstore\nkvstore._RETRIES.update(max_retries=1, initial_delay='1ms')"
    )
    stores.converted(IMAGE, tmp_path / "image.zarr", chunks=16)
    is_down = threading.Event()
    refusals = []

    class Flaky(stores.Quiet):
        def do_GET(self):
            if is_down.is_set() and len(refusals) < 8:
                refusals.append(self.send_error(503))
            else:
                super().do_GET()

    trace = runs.Trace(tmp_path / "copy-trace")
    trace.tell("wait", "0_0_16")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(runs.ROOT), *sys.path])}
    with stores.served(tmp_path, Flaky) as url:
        job = f"runs.copy({str(tmp_path)!r}, source='{url}/image.zarr')[0]"
        with driver(f"vp.run({job}, retries=0, {options})", env=env) as run:
            until(lambda: "0_0_16" in trace.corners("begun"))
            is_down.set()
            trace.untell("wait", "0_0_16")
            succeeds(run)
    assert len(refusals) == 8 and np.array_equal(vp.open(tmp_path / "copy.zarr").read(), IMAGE)
