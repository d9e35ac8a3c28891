"""The adapter for Cellpose 4, whose network is a transformer. `version3.py` defines the same names."""

from __future__ import annotations

import importlib.metadata
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from volproc.errors import InputError
from volproc.ops.segment.models.cellpose.facts import NetworkFacts
from volproc.ops.segment.models.cellpose.padding import AxisSpan

NETWORK_BYTES = 4000 * 2**20
MARKER_KEY = "W2"  # only files of weights for this version hold it
MAP_WEIGHTS = True  # whether torch maps a file of weights into memory, instead of reading it
READS_MODEL_TYPE = False  # `CellposeModel` accepts `model_type`, but ignores it
IGNORED_EVAL_OPTIONS: tuple[str, ...] = ("channels",)
PADS_TO_A_TILE = True  # whether a small plane is padded to the full size of a tile

_CHANNELS = 3
_SAM_TILE_SIZE = 256
_DINO_TILE_SIZE = 384
_DIAMETER = 30.0


def weights_file_name(name: str) -> str:
    """Return the name of a model's file in Cellpose's own folder."""
    return name


def diameters(pretrained: str | None, read_state: Callable[[], Mapping[str, Any]]) -> tuple[float, float]:
    """Return the default diameter of objects, and the diameter that Cellpose resizes them to."""
    return _DIAMETER, _DIAMETER


def facts(pretrained: str | None, path: str, state: Mapping[str, Any]) -> NetworkFacts:
    """Return what the tensors in a file say of its network. `state` is empty until the file is fetched."""
    is_dino = "encoder.cls_token" in state if state else "dino" in (pretrained or "")
    size = _DINO_TILE_SIZE if is_dino else _SAM_TILE_SIZE
    return NetworkFacts(_CHANNELS, _DIAMETER, _DIAMETER, size, has_fixed_tiles=not is_dino)


def scaled_niter(niter: int, zoom: Any) -> int:
    """Return for how many steps the flows are followed in an image that was resized by `zoom`."""
    return int(niter / zoom)


def tile_size(network: NetworkFacts, bsize: int | None, in_3d: bool) -> int:
    """Return the side of a tile."""
    if network.has_fixed_tiles and bsize not in (None, network.tile_size):
        raise InputError(f"this network takes tiles of {network.tile_size} only, not bsize={bsize}")
    return network.tile_size if bsize is None else int(bsize)


def parameter_name(key: str) -> str:
    """Return the name of the network's parameter that a key in a file of weights fills."""
    return key.removeprefix("module.")


def build_network(model_class: Any, path: str, network: NetworkFacts, device: Any, use_bfloat16: bool) -> Any:
    """Return a `CellposeModel` with the weights at `path`."""
    has_bfloat16 = "use_bfloat16" in inspect.signature(model_class).parameters  # the first releases do not
    precision = {"use_bfloat16": use_bfloat16} if has_bfloat16 else {}
    return model_class(pretrained_model=path, gpu=device.type != "cpu", device=device, **precision)


def input_channels(picked: int, most: int) -> int:
    """Return how many channels the network's input has. Those that are not picked stay 0."""
    takes_fewer = not importlib.metadata.version("cellpose").startswith(("4.0.", "4.1."))
    return picked if takes_fewer else most


def evaluate(network: Any, image: Any, spans: Sequence[AxisSpan], **options: Any) -> Any:
    """Return the labels that Cellpose gives `image`."""
    return network.eval(image, **options)[0]
