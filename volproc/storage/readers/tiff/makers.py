"""Reading the calibration that makers of microscopes keep in TIFF tags of their own."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from volproc.storage.file_metadata import FileMetadata
from volproc.storage.stage_position import StagePosition


@dataclass(frozen=True)
class Calibration:
    """The size of a voxel along those of z, y and x for which a file states it."""

    sizes: dict[str, float]
    unit: str

    def metadata(self, axes: str, calibrated_axes: str) -> FileMetadata:
        scale = [self.sizes.get(axis, 1.0) for axis in calibrated_axes]
        units = [self.unit if axis in self.sizes else None for axis in calibrated_axes]
        return FileMetadata(axes, scale=scale, units=units)


def calibration(tiff_file: Any) -> Calibration | None:
    """Return what MetaMorph, an FEI or Zeiss electron microscope, or a Zeiss LSM has stated, if anything."""
    if tiff_file.is_metaseries:
        plane = tiff_file.metaseries_metadata.get("PlaneInfo", {})
        if plane.get("spatial-calibration-state", True):
            sizes = {axis: plane.get(f"spatial-calibration-{axis}") for axis in "yx"}
            return _checked(sizes, plane.get("spatial-calibration-units", "um"))
    elif tiff_file.is_stk:
        stack = tiff_file.stk_metadata
        if stack.get("SpatialCalibration"):
            distances = stack.get("ZDistance", ())
            z_step = abs(distances[0]) if len(distances) else None
            sizes = {"z": z_step, "y": stack.get("YCalibration"), "x": stack.get("XCalibration")}
            return _checked(sizes, stack.get("CalibrationUnits", "um"))
    elif tiff_file.is_fei:
        fei = tiff_file.fei_metadata
        scan = fei.get("Scan") or fei.get("EScan") or fei.get("IScan") or {}
        return _checked({"y": scan.get("PixelHeight"), "x": scan.get("PixelWidth")}, "nm", factor=1e9)
    elif tiff_file.is_sem:
        _, size, unit = (*tiff_file.sem_metadata.get("ap_image_pixel_size", ()), None, None, None)[:3]
        return _checked({"y": size, "x": size}, unit)
    elif tiff_file.is_lsm:
        sizes = {axis: tiff_file.lsm_metadata.get(f"VoxelSize{axis.upper()}") for axis in "zyx"}
        return _checked(sizes, "um", factor=1e6)
    return None


def stage_position(tiff_file: Any) -> StagePosition | None:
    """Return the stage position of a MetaMorph image, or None for any other."""
    if not tiff_file.is_metaseries:
        return None
    plane = tiff_file.metaseries_metadata.get("PlaneInfo", {})
    y, x = (plane.get(f"stage-position-{axis}") for axis in "yx")
    return StagePosition(0, y, x) if isinstance(y, float) and isinstance(x, float) else None


def _checked(stated: dict[str, Any], unit: Any, factor: float = 1) -> Calibration | None:
    """Return the sizes that are positive numbers, times `factor`, or None unless y and x are among them."""
    sizes = {
        axis: float(f"{size * factor:.12g}")
        for axis, size in stated.items()
        if isinstance(size, int | float) and math.isfinite(size) and size > 0
    }
    is_physical = str(unit).lower() not in ("pixel", "pixels")
    return Calibration(sizes, str(unit)) if is_physical and sizes.keys() >= {"y", "x"} else None
