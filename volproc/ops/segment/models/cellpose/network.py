"""A Cellpose network on its device, and the choice of that device."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from volproc.errors import InputError, VolprocError
from volproc.ops.segment.models.cellpose.installed import adapter, cellpose_models
from volproc.ops.segment.models.cellpose.weights import Weights

log = logging.getLogger("volproc")

DEFAULT_BATCH_SIZE = 8  # as in Cellpose
# The variables by which a worker is given its GPU: NVIDIA's, and AMD's two.
_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class Network:
    """Loaded weights. It knows nothing of any volume, so it can serve many.

    `gpu` is as in `vp.Cellpose`. Without `use_bfloat16`, Cellpose 4 computes in bfloat16 on a GPU only, since
    that is several times slower than float32 on most CPUs.
    """

    def __init__(
        self, weights: Weights, gpu: bool | None, use_bfloat16: bool | None, batch_size: int
    ) -> None:
        cellpose_models()  # raises a helpful error if Cellpose or torch cannot be imported
        self.device = pick_device(gpu)
        self.batch_size = batch_size
        if use_bfloat16 is None:
            use_bfloat16 = self.device.type != "cpu"
        self.cellpose = weights.load(self.device, use_bfloat16=use_bfloat16)  # a `CellposeModel`
        self.cellpose.net.eval()
        self.dtype = next(each.dtype for each in self.cellpose.net.parameters() if each.ndim > 1)
        self._network_channels = weights.facts.channels
        _limit_opencv_threads()
        # This warning comes from torch, and is harmless.
        warnings.filterwarnings("ignore", "Sparse invariant checks", module="cellpose")

    def input_channels(self, picked: int) -> int:
        """Return how many channels the network is given for an image of `picked`. The others are 0."""
        return adapter().input_channels(picked, self._network_channels)

    def forward(self, tiles: Any) -> Any:
        """Return dy, dx and cellprob for a tensor of tiles on the device, which has its channels second."""
        return self.cellpose.net(tiles.to(self.dtype))[0][:, -3:].float()

    @contextmanager
    def explaining_memory(self) -> Iterator[None]:
        """Say what to do if the GPU runs out of memory within the `with` block."""
        try:
            yield
        except RuntimeError as error:
            # Only some devices raise torch's OutOfMemoryError, which is a kind of RuntimeError.
            if self.device.type == "cpu" or "out of memory" not in str(error):
                raise
            raise VolprocError(
                f"the GPU is out of memory with batch_size={self.batch_size}; "
                "give vp.Cellpose a smaller one (--eval batch_size=N), which keeps the finished blocks"
            ) from error


def pick_device(gpu: bool | None) -> Any:
    """Return the torch device. Cellpose is not left to pick it, since it silently falls back to the CPU."""
    import torch

    if gpu is False:
        return torch.device("cpu")
    if torch.cuda.is_available():  # torch also calls AMD's GPUs "cuda"
        return torch.device("cuda")
    if torch.backends.mps.is_available():
        return torch.device("mps")
    problem = f"torch {torch.__version__} can use no GPU on {os.uname().nodename}"
    if gpu:
        raise InputError(f"gpu=True, but {problem}: install a build of torch for your GPU, or use gpu=False")
    was_given_a_gpu = any(os.environ.get(name, "") not in ("", "-1") for name in _DEVICE_VARIABLES)
    if was_given_a_gpu:
        log.warning("Cellpose runs on the CPU: %s. With gpu=True this is an error", problem)
    return torch.device("cpu")


def _limit_opencv_threads() -> None:
    """Give OpenCV, which resizes for Cellpose, as many threads as torch. It ignores a worker's limit."""
    import cv2
    import torch

    cv2.setNumThreads(torch.get_num_threads())
