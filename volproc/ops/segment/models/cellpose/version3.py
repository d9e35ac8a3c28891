"""The adapter for Cellpose 3, whose network is a U-Net. `version4.py` defines the same names."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from volproc.errors import InputError
from volproc.ops.segment.models.cellpose.facts import NetworkFacts
from volproc.ops.segment.models.cellpose.padding import AxisSpan, padded_as_whole_volume
from volproc.ops.segment.models.cellpose.rounding import round_alike_on_any_threads

NETWORK_BYTES = 700 * 2**20
MARKER_KEY = "output.2.weight"  # only files of weights for this version hold it
MAP_WEIGHTS = False  # whether torch maps a file of weights into memory, instead of reading it
READS_MODEL_TYPE = True  # `CellposeModel` prefers `model_type` to `pretrained_model`
IGNORED_EVAL_OPTIONS: tuple[str, ...] = ()
PADS_TO_A_TILE = False  # whether a small plane is padded to the full size of a tile

_USUAL_CHANNELS = 2
_OUTPUT_CHANNELS = 3
_FIRST_LAYER = "downsample.down.res_down_0.proj.1.weight"
_TILE_SIZE = 224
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


def facts(pretrained: str | None, path: str, state: Mapping[str, Any]) -> NetworkFacts:
    """Return what the tensors in a file say of its network. `state` is empty until the file is fetched."""
    if MARKER_KEY in state and len(state[MARKER_KEY]) != _OUTPUT_CHANNELS:
        # Cellpose would leave the last layer with random weights.
        raise InputError(f"{path} is for another network: it has {len(state[MARKER_KEY])} outputs, not 3")
    network_diameter: Any = np.float32(float(state.get("diam_mean", _USUAL_DIAMETER)))
    # Cellpose knows the scale of its own models by their names.
    if path.endswith(weights_file_name("nuclei")):
        network_diameter = _NUCLEI_DIAMETER
    elif pretrained:
        network_diameter = _USUAL_DIAMETER
    return NetworkFacts(
        channels=state[_FIRST_LAYER].shape[1] if _FIRST_LAYER in state else _USUAL_CHANNELS,
        network_diameter=network_diameter,
        default_diameter=np.float32(float(state.get("diam_labels", network_diameter))),
        tile_size=_TILE_SIZE,
    )


def scaled_niter(niter: int, zoom: Any) -> int:
    """Return for how many steps the flows are followed in an image that was resized by `zoom`."""
    return int(1 / zoom * niter)


def tile_size(network: NetworkFacts, bsize: int | None, in_3d: bool) -> int:
    """Return the side of a tile. This version ignores `bsize` in 3D."""
    return network.tile_size if in_3d or bsize is None else int(bsize)


def parameter_name(key: str) -> str:
    """Return the name of the network's parameter that a key in a file of weights fills."""
    return key


def build_network(model_class: Any, path: str, network: NetworkFacts, device: Any, use_bfloat16: bool) -> Any:
    """Return a `CellposeModel` with the weights at `path`. This version has no bfloat16."""
    import torch

    # By path, since Cellpose would look a name up in the home folder of each worker.
    # With mkldnn, it would copy the whole network for each batch.
    on_gpu = device.type != "cpu"
    model = model_class(
        pretrained_model=path, nchan=network.channels, gpu=on_gpu, device=device, mkldnn=False
    )
    model.diam_mean = network.network_diameter
    if not on_gpu:
        model.net.to(memory_format=torch.channels_last)  # convolutions on a CPU are quickest in this order
        round_alike_on_any_threads(model.net)
    if network.channels == 1:
        # Cellpose fails to resize an image of one channel. So it gets a second, which the network never sees.
        model.nchan = _USUAL_CHANNELS
        model.net.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1])
    return model


def input_channels(picked: int, most: int) -> int:
    """Return how many channels the network's input has. Those that are not picked stay 0."""
    return max(most, _USUAL_CHANNELS)


def evaluate(network: Any, image: Any, spans: Sequence[AxisSpan], **options: Any) -> Any:
    """Return the labels that Cellpose gives `image`, which lies at `spans` in the volume."""
    with padded_as_whole_volume(spans if options["do_3D"] else spans[-2:]):
        return network.eval(image, **options)[0]
