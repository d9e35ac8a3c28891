"""Making a convolutional network on a CPU give the same numbers with any number of threads.

A worker's threads depend on how many workers share its machine, which must not change a label. Left to
itself, torch computes some layers with a matrix library whose rounding depends on the threads.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any


def round_alike_on_any_threads(net: Any) -> None:
    """Make the layers of `net` avoid the matrix library. Convolutions can do so only if torch has oneDNN."""
    import torch

    for layer in net.modules():
        if isinstance(layer, torch.nn.Linear):
            _replace_forward(layer, _weighted_sums)
        elif isinstance(layer, torch.nn.Conv2d) and torch.backends.mkldnn.is_available():
            _replace_forward(layer, _convolve_with_onednn)


def _replace_forward(layer: Any, compute: Callable[[Any, Any], Any]) -> None:
    layer.forward = partial(compute, layer)


def _weighted_sums(layer: Any, features: Any) -> Any:
    """Compute a linear layer. This is slower than a matrix product, but Cellpose's linear layers are tiny."""
    products = features.unsqueeze(-2) * layer.weight
    return products.sum(dim=-1) + layer.bias


def _convolve_with_onednn(layer: Any, images: Any) -> Any:
    """Compute a convolution as torch does for large images. For small ones, it uses the matrix library."""
    import torch

    return torch.mkldnn_convolution(
        images, layer.weight, layer.bias, layer.padding, layer.stride, layer.dilation, layer.groups
    )
