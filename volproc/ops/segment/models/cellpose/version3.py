"""The adapter for Cellpose 3, whose network is a U-Net. `version4.py` defines the same names."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from volproc.ops.segment.models.cellpose.padding import AxisSpan, padded_as_whole_volume

MAX_CHANNELS = 2
NETWORK_BYTES = 700 * 2**20
MARKER_KEY = "output.2.weight"  # only files of weights for this version hold it
MAP_WEIGHTS = False  # whether torch maps a file of weights into memory, instead of reading it
READS_MODEL_TYPE = True  # `CellposeModel` prefers `model_type` to `pretrained_model`
IGNORED_EVAL_OPTIONS: tuple[str, ...] = ()

_USUAL_DIAMETER = 30.0
_NUCLEI_DIAMETER = 17.0


def weights_file_name(name: str) -> str:
    """Return the name of a model's file in Cellpose's own folder."""
    return f"{name}torch_0" if name in ("cyto", "cyto2", "nuclei") else name


def diameters(pretrained: str | None, read_state: Callable[[], Mapping[str, Any]]) -> tuple[float, float]:
    """Return the default diameter of objects, and the diameter that Cellpose resizes them to."""
    if pretrained:
        diameter = _NUCLEI_DIAMETER if pretrained == "nuclei" else _USUAL_DIAMETER
        return diameter, diameter
    state = read_state()
    return float(state.get("diam_labels", _USUAL_DIAMETER)), float(state.get("diam_mean", _USUAL_DIAMETER))


def parameter_name(key: str) -> str:
    """Return the name of the network's parameter that a key in a file of weights fills."""
    return key


def build_network(model_class: Any, pretrained: str | None, path: str, **options: Any) -> Any:
    """Return a `CellposeModel` with the pretrained weights of that name, or else those at `path`."""
    import torch

    # This version knows the scale of its own models only by their names.
    weights = {"model_type": pretrained} if pretrained else {"pretrained_model": path}
    # With mkldnn, Cellpose would copy the whole network for each batch.
    network = model_class(**weights, **options, mkldnn=False)
    if options["device"].type == "cpu":
        network.net.to(memory_format=torch.channels_last)  # convolutions on a CPU are quickest in this order
    return network


def input_channels(picked: int) -> int:
    """Return how many channels the network's input has. A second channel that is not picked stays 0."""
    return MAX_CHANNELS


def evaluate(network: Any, image: Any, spans: Sequence[AxisSpan], **options: Any) -> Any:
    """Return the labels that Cellpose gives `image`, which lies at `spans` in the volume."""
    with padded_as_whole_volume(spans if options["do_3D"] else spans[-2:]):
        return network.eval(image, **options)[0]
