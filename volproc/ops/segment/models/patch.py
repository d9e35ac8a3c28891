"""The input of a model: one block with its halo."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, box_within, grown, shape_of, whole_box
from volproc.algorithms.histogram import Histogram


@dataclass(frozen=True)
class Patch:
    """A block with its halo, after preprocessing. A simple model needs only `data`."""

    data: NDArray[Any]  # (z,) y, x, with a leading channel axis only if there are several channels
    crop: Box  # where the patch lies in the volume
    inside: NDArray[np.bool_] | None = None  # the mask, if any; `segment` clears the labels outside it
    core: Box | None = None  # where the block without its halo lies in the patch; None if there is no halo
    time: int = 0  # the time point

    @property
    def shape(self) -> tuple[int, ...]:
        """The spatial shape."""
        return shape_of(self.crop)

    @property
    def channels(self) -> int:
        """The number of channels."""
        return len(self.data) if self.data.ndim > len(self.crop) else 1

    def by_channel(self) -> NDArray[Any]:
        """Return the voxels with a leading channel axis, even if there is only one channel."""
        return self.data.reshape(self.channels, *self.shape)

    def core_box(self, margin: Sequence[int] | None = None) -> Box:
        """Return the box of the core, grown by `margin` voxels as far as the patch reaches."""
        if self.core is None:
            return whole_box(self.shape)
        if margin is None:
            return self.core
        return grown(self.core, margin, self.shape)

    def embed(self, labels: NDArray[Any], box: Box) -> NDArray[Any]:
        """Return labels for the whole patch: `labels` within `box`, and background around it."""
        widths = [(part.start, length - part.stop) for part, length in zip(box, self.shape, strict=True)]
        return np.pad(labels, widths) if np.any(widths) else labels

    def with_repeated_border(self, crop: Box) -> Patch:
        """Return this one-channel patch grown to `crop`, with a halo of copies of its outer voxels."""
        widths = [
            (inner.start - outer.start, outer.stop - inner.stop)
            for inner, outer in zip(self.crop, crop, strict=True)
        ]
        inside = None if self.inside is None else np.pad(self.inside, widths, "edge")
        return Patch(np.pad(self.data, widths, "edge"), crop, inside, box_within(self.crop, crop), self.time)

    def core_values(self) -> list[NDArray[Any]]:
        """Return, for each channel, the voxels of the core that are inside the mask."""
        core = self.core_box()
        channels = self.by_channel()
        if self.inside is None:
            return [channel[core] for channel in channels]
        return [channel[core][self.inside[core]] for channel in channels]

    def histograms(self) -> list[Histogram]:
        """Return, for each channel, the histogram of the core inside the mask."""
        return [Histogram.of(values) for values in self.core_values()]

    def clear_outside_mask(self, labels: NDArray[Any]) -> NDArray[Any]:
        """Return the labels of this patch, with background wherever the mask is 0."""
        return labels if self.inside is None else labels * self.inside
