"""The adapter for Cellpose 4, whose network is a transformer. `version3.py` defines the same names."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from volproc.ops.segment.models.cellpose.padding import AxisSpan

MAX_CHANNELS = 3
NETWORK_BYTES = 4000 * 2**20
MARKER_KEY = "W2"  # only files of weights for this version hold it
MAP_WEIGHTS = True  # whether torch maps a file of weights into memory, instead of reading it
READS_MODEL_TYPE = False  # `CellposeModel` accepts `model_type`, but ignores it
IGNORED_EVAL_OPTIONS: tuple[str, ...] = ("channels",)

_DIAMETER = 30.0


def weights_file_name(name: str) -> str:
    """Return the name of a model's file in Cellpose's own folder."""
    return name


def diameters(pretrained: str | None, read_state: Callable[[], Mapping[str, Any]]) -> tuple[float, float]:
    """Return the default diameter of objects, and the diameter that Cellpose resizes them to."""
    return _DIAMETER, _DIAMETER


def parameter_name(key: str) -> str:
    """Return the name of the network's parameter that a key in a file of weights fills."""
    return key.removeprefix("module.")


def build_network(model_class: Any, pretrained: str | None, path: str, **options: Any) -> Any:
    """Return a `CellposeModel` with the weights at `path`."""
    return model_class(pretrained_model=path, **options)


def input_channels(picked: int) -> int:
    """Return how many channels the network's input has."""
    return picked


def evaluate(network: Any, image: Any, spans: Sequence[AxisSpan], **options: Any) -> Any:
    """Return the labels that Cellpose gives `image`."""
    return network.eval(image, **options)[0]
