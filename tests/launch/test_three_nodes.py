"""From tiles to a table on Slurm with MongoDB, while one node is cut off and another's GPU is broken."""

import os
import socket
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import volproc as vp
from tests import runs, services, tiles
from tests.launch import three_nodes

pytestmark = [pytest.mark.slow, pytest.mark.slurm, pytest.mark.mongo]


def on_gpu(image, signs):
    """Return the block as it is. node2's GPU is broken, and node3 holds its block until it is cut off."""
    host = socket.gethostname()
    if host not in three_nodes.NODES or not os.environ["CUDA_VISIBLE_DEVICES"]:
        return image
    Path(signs, host).touch()
    if host == "node2":
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    while not Path(signs, "cut").exists():
        time.sleep(0.1)
    return image


def graph(folder, name):
    out = Path(folder, name)
    mosaic = vp.open_tiles(f"{folder}/tiles")
    layout = vp.register(mosaic, out / "layout.json")
    fused = vp.fuse(mosaic, out / "fused.ome.zarr", layout=layout, storage=vp.Storage(chunks=32), block=64)
    nuclei = vp.segment(
        fused,
        out / "nuclei.ome.zarr",
        model=vp.Watershed(diameter=10),
        preprocess=[(on_gpu, {"signs": str(folder)})],
        block=64,
        needs="gpu",
    )
    return fused, nuclei, vp.measure(nuclei, out / "nuclei.parquet", intensity=fused)


def run_on_cluster(folder):
    from volproc.engine.driver import dispatch

    # The driver looks more often than it would on a real cluster, so that the test takes less time.
    vp.Slurm.poll_seconds = 1
    dispatch._STALL_CHECK_SECONDS = 5
    workers = {"cpu": vp.Slurm(2), "gpu": vp.Slurm(3, gpus="a100:1")}
    vp.run(graph(folder, "cluster")[-1], workers=workers, retries=0, port=7000)


def test_a_cut_off_node_and_a_broken_gpu_do_not_change_the_result(tmp_path):
    tiles.make_tiles(tmp_path / "tiles", grid=(2, 2), shape=(24, 96, 96), overlap=0.3, stage_error=3)
    with (
        three_nodes.running() as cluster,
        services.protected_mongod(tmp_path / "db", "head", cluster.on("head")) as url,
    ):
        options = {"cwd": tmp_path, "env": os.environ | {"VOLPROC_DB": url, "PYTHONPATH": str(runs.ROOT)}}
        doctor = [sys.executable, "-m", "volproc", "doctor", "tiles", "--cluster=slurm", "--port=7000"]
        with runs.started(*cluster.on("head"), *doctor, **options) as checking:
            runs.succeeds(checking)

        code = f"from {__name__} import run_on_cluster; run_on_cluster({str(tmp_path)!r})"
        with runs.driver(code, cluster.on("head"), **options) as run:
            runs.until(lambda: run.poll() is not None or len(list(tmp_path.glob("node?"))) == 3, 60)
            cluster.cut_off("node3")
            (tmp_path / "cut").touch()
            said = runs.succeeds(run)
        print(said)
        assert "node2, GPU 0 was retired" in said and "NODE_FAIL" in said
        assert not cluster.ask("squeue", "-h", "-t", "PD,R")

    fused, nuclei, table = graph(tmp_path, "laptop")
    vp.run(table, **runs.QUIET)
    assert np.array_equal(vp.open(tmp_path / "cluster/fused.ome.zarr").read(), fused.read())
    assert np.array_equal(vp.open(tmp_path / "cluster/nuclei.ome.zarr").read(), nuclei.read())
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "cluster/nuclei.parquet"), table.read())
    assert len(table.read()) > 20
