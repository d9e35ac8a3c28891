"""How far a blockwise segmentation is from that of the whole volume."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.labels import bounding_boxes, renumber


@dataclass(frozen=True)
class SeamScore:
    """Reference objects that a block face cuts, and how many objects came out wrong."""

    cut: int
    split: int
    merged: int
    lost: int
    invented: int

    @property
    def wrong(self) -> int:
        return self.split + self.merged + self.lost + self.invented

    @property
    def per_thousand(self) -> float:
        return 1000 * self.wrong / max(self.cut, 1)


def seam_score(
    reference: NDArray[Any], found: NDArray[Any], block: Sequence[int], sliver: int = 0
) -> SeamScore:
    """Compare a blockwise result with the whole-volume one.

    Each found object belongs to the reference object that it overlaps most. A reference object is
    split if it owns two or more, merged if most of it lies in an object that another one owns, and
    lost if most of it is background. A found object that lies mostly on background is invented.
    Objects of at most `sliver` voxels are ignored.
    """
    (ref, n_ref), (new, n_new) = renumber(reference), renumber(found)
    pairs, counts = np.unique(ref.astype(np.int64) * (n_new + 1) + new, return_counts=True)
    r, n = np.divmod(pairs[np.argsort(counts, kind="stable")], n_new + 1)
    owner, home = np.zeros(n_new + 1, int), np.zeros(n_ref + 1, int)
    owner[n], home[r] = r, n  # the largest overlap is written last
    real_new, real_ref = np.bincount(new.ravel()) > sliver, np.bincount(ref.ravel()) > sliver
    real_new[0] = real_ref[0] = False
    owned = np.bincount(owner[real_new], minlength=len(home))
    boxes = bounding_boxes(ref, n_ref)[1:]
    return SeamScore(
        cut=int((boxes[:, 0] // block != (boxes[:, 1] - 1) // block).any(axis=1).sum()),
        split=int((real_ref & (owned > 1)).sum()),
        merged=int((real_ref & (home > 0) & (owner[home] != np.arange(len(home)))).sum()),
        lost=int((real_ref & (home == 0)).sum()),
        invented=int(owned[0]),
    )
