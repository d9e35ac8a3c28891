"""What `CellposeModel.eval` would do with a whole volume, as settings for `segment.flows`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from volproc.algorithms.flows.following import MaskOptions
from volproc.algorithms.flows.tiling import TileSettings
from volproc.ops.segment.models.cellpose.installed import adapter, major_version, release
from volproc.ops.segment.models.cellpose.options import parse_sigmas
from volproc.ops.segment.models.cellpose.weights import Weights

DEFAULT_NITER = 200  # for objects of the size that the network was trained on
DEFAULT_FLOW_THRESHOLD = 0.4
_DEFAULT_TILE_OVERLAP = 0.1
_POOLING = 8  # the networks take tiles whose side is a multiple of this

_HONOURED_OPTIONS = {
    *("anisotropy", "augment", "batch_size", "bsize", "do_3D", "resample", "tile_overlap", "use_bfloat16"),
    *("cellprob_threshold", "flow3D_smooth", "flow_threshold", "niter", "stitch_threshold"),
}


@dataclass(frozen=True)
class TwoSteps:
    """The settings for one volume. Shapes have three axes, also for an image."""

    shape: tuple[int, ...]
    network_shape: tuple[int, ...]  # the shape to which Cellpose resizes the volume
    tiles: TileSettings
    masks: MaskOptions
    obstacle: str | None  # why the two steps would not give what Cellpose gives, if so

    @classmethod
    def of(
        cls,
        weights: Weights,
        diameter: float | None,
        min_size: int,
        options: Mapping[str, Any],
        shape: tuple[int, ...],
        voxel_size: tuple[float, ...],
    ) -> TwoSteps:
        """Return the settings for a volume of this spatial shape. The others are those of `vp.Cellpose`."""
        depth, height, width = (1, *shape)[-3:]
        stitch_threshold = float(options.get("stitch_threshold", 0)) if depth > 1 else 0.0
        in_3d = depth > 1 and bool(options.get("do_3D", not stitch_threshold))

        # These products are rounded exactly as in Cellpose, since one voxel more would shift all tiles.
        zoom = weights.facts.zoom(diameter)
        network_depth = depth
        if in_3d:
            anisotropy = options.get("anisotropy", voxel_size[0] / voxel_size[2])
            network_depth = int(depth * anisotropy * zoom)
        network_shape = tuple(
            max(length, 1) for length in (network_depth, int(height * zoom), int(width * zoom))
        )
        default_niter = adapter().scaled_niter(DEFAULT_NITER, zoom) if options.get("resample", True) else None

        flow_threshold = options.get("flow_threshold", DEFAULT_FLOW_THRESHOLD)
        masks = MaskOptions(
            version=major_version(),
            do_3D=in_3d,
            cellprob_threshold=float(options.get("cellprob_threshold", 0)),
            flow_threshold=0.0 if in_3d else max(float(flow_threshold or 0), 0.0),
            niter=int(options.get("niter") or default_niter or DEFAULT_NITER),
            min_size=min_size,
            stitch_threshold=stitch_threshold,
            flow3D_smooth=parse_sigmas(options.get("flow3D_smooth", 0) if in_3d else 0),
        )
        tiles = TileSettings(
            size=adapter().tile_size(weights.facts, options.get("bsize"), in_3d),
            overlap=float(options.get("tile_overlap", _DEFAULT_TILE_OVERLAP)),
            augment=bool(options.get("augment")),
            fixed_size=adapter().PADS_TO_A_TILE,
        )
        is_resized = network_shape != (depth, height, width)
        obstacle = _obstacle(options, tiles, is_resized, is_smoothed=any(masks.flow3D_smooth))
        return cls((depth, height, width), network_shape, tiles, masks, obstacle)


def _obstacle(
    options: Mapping[str, Any], tiles: TileSettings, is_resized: bool, is_smoothed: bool
) -> str | None:
    for name, value in options.items():
        if name not in _HONOURED_OPTIONS and not (name == "interp" and value):
            return f"{name}={value}"
    if is_resized and not options.get("resample", True):
        return "resample=False"
    if tiles.size % _POOLING:
        return f"bsize={tiles.size}"
    # These releases pad, resize or smooth in ways that later ones gave up.
    if (4,) <= release() < (4, 0, 8):
        return "a Cellpose 4 before 4.0.8"
    if (4,) <= release() < (4, 1) and is_resized and is_smoothed:
        return "flow3D_smooth on a resized volume with Cellpose 4.0"
    return None
