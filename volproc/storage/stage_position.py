"""Where a microscope's stage was when it took an image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_SMALLEST_DETERMINANT = 0.5  # of a camera's matrix whose columns have length 1; a true one has 1 or -1


@dataclass(frozen=True)
class StagePosition:
    """A stage position along the axes of the image, as far as the file says how those lie.

    It places the tiles of a mosaic, and never becomes the translation of a volume: labels that another
    program made from the same image would then lie far away.
    """

    z: float
    y: float
    x: float
    unit: str | None = "micrometer"  # None for voxels of level 0

    def seen_by_camera(self, camera_to_stage: Sequence[float] | None) -> StagePosition:
        """Return the position along the axes of a camera that is turned or mirrored against the stage.

        The four numbers are the rows of the matrix that takes a step (x, y) in the image to one of the stage,
        in any unit. Files hold zeros there, or nothing, if the camera was never calibrated.
        """
        matrix = np.reshape(camera_to_stage or (0, 0, 0, 0), (2, 2)).astype(float)
        with np.errstate(all="ignore"):
            directions = matrix / np.linalg.norm(matrix, axis=0)
            is_calibrated = abs(np.linalg.det(directions)) > _SMALLEST_DETERMINANT
        if not is_calibrated:
            return self
        x, y = np.linalg.solve(directions, [self.x, self.y]).tolist()
        return StagePosition(self.z, y, x, self.unit)
