"""What a model can learn about the intensities of the whole volume before it sees a block."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from volproc.algorithms.histogram import Histogram
from volproc.errors import VolprocError

log = logging.getLogger("volproc")

SCOPES = ("all", "image", "time")  # what may share one set of statistics


@dataclass(frozen=True)
class Statistics:
    """Intensities of the whole volume, after preprocessing and inside the mask. They are stored as JSON."""

    percentiles: Sequence[Sequence[float]] = ()  # for each channel, the intensities that the model picked
    threshold: float | None = None  # an automatic threshold, which the run reports to the user
    by_time: Sequence[Statistics] = ()  # if each time point has its own, they are here and not above
    warning: str | None = None  # for the user, if one set of statistics does not suit all time points

    def at(self, time: int) -> Statistics:
        """Return the statistics for one time point."""
        return self.by_time[time] if self.by_time else self

    def findings(self) -> list[str]:
        """Return what the user is told at the end of the run."""
        thresholds = sorted({each.threshold for each in (self, *self.by_time) if each.threshold is not None})
        findings = [] if self.warning is None else [f"warning: {self.warning}"]
        if len(thresholds) > 1:
            return [f"automatic thresholds from {thresholds[0]:g} to {thresholds[-1]:g}", *findings]
        return [f"automatic threshold {threshold:g}" for threshold in thresholds] + findings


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


def chosen_threshold(given: float | None, statistics: Statistics, time: int) -> float:
    """Return the user's threshold if there is one, and otherwise the automatic threshold."""
    if given is not None:
        return given
    threshold = statistics.at(time).threshold
    assert threshold is not None
    return threshold


def lowest_threshold(given: float | None, statistics: Statistics) -> float:
    """Return the lowest of the thresholds that the time points get."""
    times = range(len(statistics.by_time) or 1)
    return min(chosen_threshold(given, statistics, time) for time in times)


def add_histograms(total: list[Histogram], block: list[Histogram]) -> list[Histogram]:
    """Return `total` plus the histograms of one more block, channel by channel. `total` starts empty."""
    if not total:
        return block
    if len(block) != len(total):
        raise VolprocError(f"preprocess gave {len(total)} channels in one block, {len(block)} in another")
    return [so_far + more for so_far, more in zip(total, block, strict=True)]
