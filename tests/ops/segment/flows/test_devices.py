"""Which device the network gets. GPUs are stood in for here; `test_cellpose_trained.py` needs real ones."""

import numpy as np
import pytest

import volproc as vp
from tests import networks
from tests.flows import segmented
from tests.networks import hills
from tests.runs import QUIET
from volproc.ops.segment.models.cellpose.weights import Weights

pytestmark = pytest.mark.cellpose
IMAGE = hills((40, 60))


@pytest.fixture
def devices(batches, monkeypatch):
    """Lists the device on which each network was to be loaded. The network stays on the CPU."""
    import torch

    asked, load = [], Weights.load

    def load_on_cpu(weights, device, **options):
        asked.append(device.type)
        return load(weights, torch.device("cpu"), **options)

    monkeypatch.setattr(Weights, "load", load_on_cpu)
    return asked


@pytest.mark.parametrize(
    ("available", "gpu", "expected"),
    [
        ("torch.cuda", None, "cuda"),
        ("torch.backends.mps", None, "mps"),
        ("torch.backends.mps", True, "mps"),
        ("torch.backends.mps", False, "cpu"),
    ],
)
def test_the_gpus_of_nvidia_amd_and_apple_are_used(cellpose, devices, monkeypatch, available, gpu, expected):
    for module in ("torch.cuda", "torch.backends.mps"):
        monkeypatch.setattr(f"{module}.is_available", lambda module=module: module == available)
    cellpose(gpu=gpu)(IMAGE)
    assert devices == [expected]


@pytest.mark.parametrize("method", ["flows", "blocks"])
def test_a_stage_that_needs_a_cpu_leaves_the_gpu_alone(cellpose, devices, monkeypatch, tmp_path, method):
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: True)
    segmented(IMAGE, tmp_path / "cells.zarr", cellpose(gpu=None, method=method), needs="cpu")
    assert devices == ["cpu"]


@pytest.mark.slow
@pytest.mark.cellpose(version=3)
def test_a_cpu_worker_leaves_even_a_gpu_alone_that_cannot_be_hidden(random_weights, tmp_path, monkeypatch):
    class OnApple(vp.Cellpose):
        def load(self, context):
            import torch

            networks.network_class().forward = networks.climbing
            torch.backends.mps.is_available = lambda: True  # loading onto it would fail here
            return super().load(context)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert segmented(IMAGE, tmp_path / "cells.zarr", OnApple(random_weights), {"workers": 1}).any()


def test_a_full_gpu_advises_a_smaller_batch_which_keeps_the_finished_blocks(
    cellpose, batches, tmp_path, monkeypatch
):
    import torch

    from volproc.ops.segment.models.cellpose import network

    class Gpu(str):
        """A name of the CPU for torch, and a GPU for volproc."""

        type = "cuda"

    load, forward = Weights.load, networks.network_class().forward
    monkeypatch.setattr(network, "pick_device", lambda gpu: Gpu("cpu"))
    monkeypatch.setattr(Weights, "load", lambda weights, device, **_: load(weights, torch.device("cpu")))

    def filling_up(net, batch):
        if batches and len(batch) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return forward(net, batch)

    monkeypatch.setattr(networks.network_class(), "forward", filling_up)
    series = vp.open(np.stack(2 * [hills((40, 300))]), axes="tyx")
    with pytest.raises(vp.RunFailed, match=r"batch_size=8.*smaller") as failed:
        segmented(series, tmp_path / "cells.zarr", cellpose(), {"retries": 0})
    assert "smaller block" not in str(failed.value)
    vp.run(vp.segment(series, tmp_path / "cells.zarr", model=cellpose(batch_size=1)), **QUIET)
    assert [shape[0] for shape in batches] == [2, 1, 1]


def test_a_network_that_returns_nan_fails_its_block(cellpose, tmp_path, monkeypatch):
    monkeypatch.setattr(
        networks.network_class(), "forward", lambda net, batch: (networks.climbing(net, batch)[0] * np.nan,)
    )
    with pytest.raises(vp.RunFailed, match="not numbers"):
        segmented(IMAGE, tmp_path / "cells.zarr", cellpose(), {"retries": 0})


@pytest.mark.slow
@pytest.mark.cellpose(version=3)
def test_a_gpu_worker_reads_ahead_and_gets_the_same_labels(cellpose, random_weights, tmp_path, monkeypatch):
    class Noting(vp.Cellpose):
        def load(self, context):
            networks.network_class().forward = networks.climbing
            return super().load(context)

    def noting_thread(image):
        import threading

        (tmp_path / f"{threading.current_thread().name}.thread").touch()
        return image

    series = vp.open(np.stack([np.roll(IMAGE, shift) for shift in range(70)]), axes="tyx")
    expected = segmented(series, tmp_path / "serial.zarr", cellpose(flow_threshold=0))
    workers = {"workers": {"cpu": 1, "gpu": vp.Local(1, gpus=[7])}}  # torch finds none, and warns
    model = Noting(random_weights, normalize=False, flow_threshold=0)
    found = segmented(series, tmp_path / "cells.zarr", model, workers, preprocess=[noting_thread], version=1)
    assert np.array_equal(found, expected)
    [thread] = tmp_path.glob("*.thread")
    assert thread.stem != "MainThread"


@pytest.mark.cellpose(version=3)
@pytest.mark.parametrize("shape", [(40, 60), (200, 200)], ids=["small", "a whole tile"])
def test_the_flows_do_not_depend_on_a_workers_threads(random_weights, tmp_path, shape):
    import torch

    if not torch.backends.mkldnn.is_available():
        pytest.skip("without oneDNN, the rounding of convolutions depends on the threads")
    usual, results = torch.get_num_threads(), []
    for threads in (1, 2, 3, 4):
        model = vp.Cellpose(random_weights, gpu=False)
        flows = vp.flows(hills(shape), tmp_path / f"{threads}.zarr", model=model)
        torch.set_num_threads(threads)
        try:
            vp.run(flows, **QUIET)
        finally:
            torch.set_num_threads(usual)
        results.append(flows.read())
    assert all(np.array_equal(result, results[0]) for result in results[1:])
