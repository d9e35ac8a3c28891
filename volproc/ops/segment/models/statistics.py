"""What a model can learn about the intensities of the whole volume before it sees a block."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from volproc.algorithms.histogram import Histogram
from volproc.errors import VolprocError

log = logging.getLogger("volproc")


@dataclass(frozen=True)
class Statistics:
    """Intensities of the whole volume, after preprocessing and inside the mask. They are stored as JSON."""

    percentiles: Sequence[Sequence[float]] = ()  # for each channel, the intensities that the model picked
    threshold: float | None = None  # an automatic threshold, which the run reports to the user


# Takes the histogram of each channel of the whole volume.
StatisticsFunction = Callable[[Sequence[Histogram]], Statistics]


def automatic_threshold(histograms: Sequence[Histogram]) -> Statistics:
    """Return Otsu's threshold of the first channel. Zeros that look like padding are left out."""
    histogram = histograms[0]
    unpadded = histogram.unpadded()
    if unpadded is None:
        return Statistics(threshold=histogram.otsu())
    log.warning(
        "the zeros look like padding, such as a fused volume's margin, so the automatic threshold "
        "leaves them out; if they are the background, give threshold=%g",
        histogram.otsu(),
    )
    return Statistics(threshold=unpadded.otsu())


def chosen_threshold(given: float | None, statistics: Statistics) -> float:
    """Return the user's threshold if there is one, and otherwise the automatic threshold."""
    if given is not None:
        return given
    assert statistics.threshold is not None
    return statistics.threshold


def add_histograms(total: list[Histogram], block: list[Histogram]) -> list[Histogram]:
    """Return `total` plus the histograms of one more block, channel by channel. `total` starts empty."""
    if not total:
        return block
    if len(block) != len(total):
        raise VolprocError(f"preprocess gave {len(total)} channels in one block, {len(block)} in another")
    return [so_far + more for so_far, more in zip(total, block, strict=True)]
