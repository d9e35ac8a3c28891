"""Counting the errors that blocks cause in a segmentation, given the result for the whole volume."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.labels import bounding_boxes, renumber


@dataclass(frozen=True)
class SeamScore:
    """How many reference objects a block face cuts, and how many objects came out wrong in each way."""

    cut: int
    split: int
    merged: int
    lost: int
    invented: int

    @property
    def wrong(self) -> int:
        """The number of errors of all kinds."""
        return self.split + self.merged + self.lost + self.invented

    @property
    def per_thousand(self) -> float:
        """The number of errors for each thousand objects that a face cuts."""
        return 1000 * self.wrong / max(self.cut, 1)


def seam_score(
    reference: NDArray[Any], found: NDArray[Any], block: Sequence[int], sliver: int = 0
) -> SeamScore:
    """Compare the labels `found` in blocks of shape `block` with the `reference` labels of the whole volume.

    The partner of an object is whatever it overlaps most in the other labels, which may be the background.

    - A reference object is split if it is the partner of several found objects.
    - It is merged if its partner has another partner, and lost if its partner is the background.
    - A found object is invented if its partner is the background.

    Objects of at most `sliver` voxels do not count as errors.
    """
    reference, reference_count = renumber(reference)
    found, found_count = renumber(found)

    # One number stands for each pair of a reference id and a found id.
    stride = found_count + 1
    pairs, overlaps = np.unique(reference.astype(np.int64) * stride + found, return_counts=True)
    by_overlap = np.argsort(overlaps, kind="stable")
    reference_ids, found_ids = np.divmod(pairs[by_overlap], stride)

    # The largest overlap of each id is written last, so it is the one that stays.
    partner_of_found = np.zeros(found_count + 1, int)
    partner_of_found[found_ids] = reference_ids
    partner_of_reference = np.zeros(reference_count + 1, int)
    partner_of_reference[reference_ids] = found_ids

    large_found = _is_larger_than(found, sliver)
    large_reference = _is_larger_than(reference, sliver)
    times_partner = np.bincount(partner_of_found[large_found], minlength=reference_count + 1)
    is_lost = partner_of_reference == 0
    is_mutual = partner_of_found[partner_of_reference] == np.arange(reference_count + 1)

    boxes = bounding_boxes(reference, reference_count)[1:]
    first_block = boxes[:, 0] // block
    last_block = (boxes[:, 1] - 1) // block
    return SeamScore(
        cut=int((first_block != last_block).any(axis=1).sum()),
        split=int((large_reference & (times_partner > 1)).sum()),
        merged=int((large_reference & ~is_lost & ~is_mutual).sum()),
        lost=int((large_reference & is_lost).sum()),
        invented=int(times_partner[0]),
    )


def _is_larger_than(labels: NDArray[Any], size: int) -> NDArray[np.bool_]:
    """Return, for each id, whether it is an object of more than `size` voxels. The background is not."""
    is_larger = np.bincount(labels.ravel()) > size
    is_larger[0] = False
    return is_larger
