"""What volproc needs to know about a network before it is loaded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class NetworkFacts:
    """The driver reads these from the weights, so that workers which run no network need no torch."""

    channels: int  # the most that the network takes
    # The diameter to which Cellpose resizes objects, and the one that it expects if it is given none.
    # Each is a float or a numpy.float32, as in Cellpose, since that decides how a resized length is rounded.
    network_diameter: Any
    default_diameter: Any
    tile_size: int
    has_fixed_tiles: bool = False  # true if the network takes no other size

    def zoom(self, diameter: float | None) -> Any:
        """Return the factor by which Cellpose resizes an image with objects of this diameter."""
        return self.network_diameter / (diameter or self.default_diameter)
