"""`register`: measuring where overlapping tiles lie. The package's overview lists its stages."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from volproc import checks
from volproc.algorithms.stitching.confidence import EMPTY, STATUSES
from volproc.algorithms.stitching.overlaps import grid_positions, pair_shifts
from volproc.algorithms.stitching.sampling import Array
from volproc.algorithms.stitching.warping import node_points
from volproc.errors import InputError
from volproc.graph.operation import Operation
from volproc.graph.replay import as_begun
from volproc.graph.stage import Stage
from volproc.ledger import BlockRecord
from volproc.ops.stitch.elastic import FitMeshes, MatchPatches
from volproc.ops.stitch.layout import Layout
from volproc.ops.stitch.layout_file import LayoutFile
from volproc.ops.stitch.opening import as_tiles
from volproc.ops.stitch.orientation import FindOrientation, sampled_neighbours
from volproc.ops.stitch.rigid import FindGridSteps, MatchPairs, SolvePositions
from volproc.ops.stitch.settings import RegistrationSettings, choose_settings
from volproc.storage import conventions
from volproc.storage.output import FileOutput

_MAX_MESH_NODES = 20_000_000
_ASSUMED_OVERLAP = 0.1  # of a grid, for planning until the real overlap has been found
_MAX_NAMED = 8  # tiles or links in one finding
_SAMPLES_PER_AXIS = 12  # of an overlap, at which a link is compared with the warps
_MIN_EXPLAINED = 0.02  # the fraction of those samples that must agree with the link


@as_begun
def register(
    tiles: Any,
    out: str | os.PathLike[str],
    *,
    elastic: bool | str = "auto",
    level: int | None = None,
    channel: int | str = 0,
    time: int = 0,
    max_shift: checks.PerAxis | None = None,
    stride: checks.PerAxis | None = None,
) -> Layout:
    """Measure each overlap, place all tiles at once, and warp them so that their seams close.

    Parameters
    ----------
    tiles : Tiles, str, path or list
        The result of `vp.open_tiles`, or any source that it takes.
    out : str or path
        The layout's file, which must end in .json.
    elastic : bool or "auto"
        Whether to warp the tiles: by the distortion of the lens, which all share, and by a mesh for each.
        With "auto", the warps are kept only if they help patches that were held out of their fit.
    level : int, optional
        The level of the tiles that is read. By default it is 0, or a coarser level if the overlaps are so
        large that they would be binned anyway.
    channel : int or str
        The index or name of the channel that is compared. The layout serves for all channels.
    time : int
        The time point that is compared. The layout serves for all time points.
    max_shift : int or sequence of int, optional
        How far two neighbours may be from where the stage put them, in voxels of level 0. By default it is
        15% of a tile, and more for small tiles.
    stride : int or sequence of int, optional
        The distance between the patches to which the warps are fitted, in voxels of level 0. By default it
        is 8 in 3D and 12 in 2D, and more for large tiles.

    Returns
    -------
    Layout
        The lazy layout. Pass it to `vp.run`, or to `vp.fuse` and run that.

    Examples
    --------
    These tiles lie 40 pixels apart, although the stated overlap puts them 42 apart.

    >>> import numpy as np
    >>> import volproc as vp
    >>> image = np.random.default_rng(0).random((60, 100))
    >>> tiles = vp.open_tiles([image[:, :60], image[:, 40:]], grid=(1, 2), overlap=0.3)
    >>> layout = vp.register(tiles, "layout.json", elastic=False)
    >>> _ = vp.run(layout, workers=0, progress=False)
    >>> first, second = layout.positions
    >>> round(second[1] - first[1])
    40
    """
    if isinstance(elastic, np.bool_):
        elastic = bool(elastic)
    if not isinstance(elastic, bool | str) or elastic not in (True, False, "auto"):
        raise InputError(f"elastic must be True, False or 'auto', not {elastic!r}")
    if stride is not None and not elastic:
        raise InputError("stride= applies to the elastic step, which elastic=False leaves out")
    settings = choose_settings(as_tiles(tiles), level, channel or 0, time or 0, max_shift, stride)
    if elastic and settings.count_nodes() > _MAX_MESH_NODES:
        raise InputError(
            f"stride {tuple(settings.stride.tolist())} gives these tiles {settings.count_nodes():,} mesh "
            f"nodes, over the limit of {_MAX_MESH_NODES:,}; give a larger stride=, or elastic=False"
        )
    operation = Registration(settings, out, elastic)
    operation.stages()  # planning once here finds what is wrong with the arguments
    return Layout(operation.path, operation)


class Registration(Operation):
    """The operation behind `register`. Its stages return records, from which `finish` writes the file."""

    name = "register"
    is_renewed_with_its_readers = True
    # Where to save a picture as soon as the layout is finished, which may be days before the fusion is.
    picture_path: str | None = None

    def __init__(
        self, settings: RegistrationSettings, out: str | os.PathLike[str], elastic: bool | str
    ) -> None:
        self.output = FileOutput(out)
        if not self.output.path.lower().endswith(".json"):
            raise InputError(f"a layout is a .json file, but the output is {self.output.path}")
        super().__init__([self.output], settings.tiles.as_inputs())
        self.settings = settings
        self.elastic = elastic
        can_fit_lens = bool(elastic) and len(settings.pairs) > 1
        self.fits_lens = can_fit_lens and conventions.in_force().corrects("any distortion of the lens")

    def stages(self) -> list[Stage]:
        settings = self.settings
        first: FindGridSteps | FindOrientation | None = None
        if settings.tiles.grid_indices is not None:
            first = FindGridSteps(settings)
        elif settings.tiles.orientation_is_unsure and len(neighbours := sampled_neighbours(settings)) > 0:
            first = FindOrientation(settings, neighbours)
        stages: list[Stage] = [] if first is None else [first]
        if len(settings.pairs) == 0:
            return [*stages, SolvePositions(settings, None)]
        match_pairs = MatchPairs(settings, first)
        solve = SolvePositions(settings, match_pairs)
        stages += [match_pairs, solve]
        if self.elastic:
            patches = MatchPatches(settings, solve)
            always_keep = self.elastic is True
            stages += [
                patches,
                FitMeshes(settings, solve, patches, always_keep=always_keep, lens=self.fits_lens),
            ]
        return stages

    def notes(self) -> list[str]:
        if len(self.settings.pairs) > 0 or len(self.settings.tiles) == 1:
            return []
        return ["no two tiles overlap at their stage positions; check the positions' unit and the voxel size"]

    def estimate(self) -> LayoutFile:
        """Return the layout as far as it is known before the run: the stage positions, with no links."""
        tiles = self.settings.tiles
        voxel_size = np.array(tiles.voxel_size)
        if tiles.grid_indices is None:
            positions = tiles.positions
        else:
            overlap = np.full(tiles.ndim, _ASSUMED_OVERLAP)
            positions = grid_positions(tiles.grid_indices, tiles.shapes, overlap) * voxel_size
        return LayoutFile(
            axes=tiles.meta.spatial_axes,
            unit=tiles.unit,
            voxel_size=voxel_size,
            paths=[volume.path for volume in tiles],
            shapes=tiles.shapes,
            stage_positions=positions,
            positions=positions,
            meshes=[None] * len(tiles),
            links=[],
            elastic={"kept": False, "rigid_error": None, "elastic_error": None},
        )

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        solved = next(stage for stage in stages if isinstance(stage, SolvePositions)).result()
        voxel_size = self.settings.tiles.voxel_size
        links = _describe_links(self.settings.pairs, solved)
        for stage in stages:
            if isinstance(stage, MatchPairs):
                links = list(itertools.compress(links, stage.overlapping()))
        layout = replace(
            self.estimate(),
            stage_positions=solved["stage"] * voxel_size,
            positions=solved["positions"] * voxel_size,
            links=links,
        )
        if isinstance(stages[-1], FitMeshes):
            meshes, elastic = stages[-1].result()
            layout = replace(layout, meshes=meshes, elastic=elastic)
            for link in layout.links:
                if link["status"] == "inconsistent" and _warps_explain(link, layout, self.settings.tolerance):
                    link["status"] = "kept"

        with self.output.writing(self.workdir) as file:
            file.write(layout.encode())
        if self.picture_path is not None:
            layout.save_picture(self.picture_path)

        findings = []
        if isinstance(stages[0], FindGridSteps):
            findings.append(_overlap_finding(layout.axes, stages[0].overlap_fractions()))
        elif isinstance(stages[0], FindOrientation):
            findings += stages[0].findings()
        return findings + _quality_findings(layout) + self._problem_findings(layout, solved["groups"])

    def _problem_findings(self, layout: LayoutFile, groups: Array) -> list[str]:
        """Return what the user should check: dropped links, and tiles that could not be placed or warped."""
        tiles = self.settings.tiles
        findings = []
        for status, reason in (("inconsistent", "contradict the others"), ("ambiguous", "are ambiguous")):
            dropped = [link["tiles"] for link in layout.links if link["status"] == status]
            if dropped:
                names = [f"{i}-{j}" for i, j in dropped]
                findings.append(f"dropped links that {reason}: {_first_few(names)}")
        unlinked = layout.unlinked()
        if unlinked and len(tiles) > 1:
            names = [tiles.name(index) for index in unlinked]
            findings.append(f"with no link, and so at the stage position: {_first_few(names)}")
            if len(unlinked) > len(tiles) / 2:
                findings.append(
                    "warning: most tiles have no link: check flip=, swap=, channel= and max_shift= "
                    "(--flip, --swap, --channel, --max-shift)"
                )
        n_groups = int((np.bincount(groups) > 1).sum())
        if n_groups > 1:
            findings.append(
                f"no link joins {n_groups} groups of tiles, so each group stays where the stage put it"
            )
        if self.elastic is True and not layout.elastic["kept"]:
            findings.append("no patches matched, so no tile is warped")
        return findings


def _describe_links(pairs: Array, solved: BlockRecord) -> list[dict[str, Any]]:
    """Return the dicts of `Layout.links`, from the record of `SolvePositions`."""
    shifts = solved["shifts"]
    residuals = np.linalg.norm(shifts - pair_shifts(solved["positions"], pairs), axis=1)
    links = []
    for index, status in enumerate(solved["status"]):
        links.append(
            {
                "tiles": pairs[index].tolist(),
                "status": STATUSES[status],
                "score": round(float(solved["scores"][index]), 4),
                "shift": None if status == EMPTY else shifts[index].round(4).tolist(),
                "residual": None if status == EMPTY else round(float(residuals[index]), 4),
            }
        )
    return links


def _warps_explain(link: dict[str, Any], layout: LayoutFile, tolerance: Array) -> bool:
    """Return whether the tiles are clearly warped, so that part of their overlap has the link's shift."""
    rigid_error = layout.elastic["rigid_error"]
    elastic_error = layout.elastic["elastic_error"]
    if elastic_error is None or elastic_error > rigid_error / 2:
        return False
    i, j = link["tiles"]
    shift = np.array(link["shift"])
    begin = shift.clip(0)
    end = np.minimum(shift + layout.shapes[j], layout.shapes[i])
    points = begin + node_points(end - begin, np.full(len(shift), _SAMPLES_PER_AXIS))
    gaps = (layout.place(i, points) - layout.place(j, points - shift)) / layout.voxel_size
    agrees = (np.abs(gaps) <= tolerance / 2).all(1)
    return bool(agrees.mean() > _MIN_EXPLAINED)


def _overlap_finding(axes: str, fractions: Array) -> str:
    parts = [
        f"{fraction:.1%} along {axis}" for axis, fraction in zip(axes, fractions, strict=True) if fraction
    ]
    return f"the tiles overlap by {', '.join(parts)}"


def _quality_findings(layout: LayoutFile) -> list[str]:
    """Return a sentence on how well the links fit, and one on the warps if their errors were measured."""
    kept = [link for link in layout.links if link["status"] == "kept"]
    on_links = f"{len(layout.paths):,} tiles; {len(kept):,} of {len(layout.links):,} links kept"
    if kept:
        score = np.median([link["score"] for link in kept])
        residual = np.sqrt(np.mean([link["residual"] ** 2 for link in kept]))
        on_links += f", with a median score of {score:.2f} and residuals of {residual:.2f} voxels rms"

    rigid_error = layout.elastic["rigid_error"]
    elastic_error = layout.elastic["elastic_error"]
    if rigid_error is None:
        return [on_links]
    decision = "kept" if layout.elastic["kept"] else "not needed"
    on_warps = f"warps {decision}: held-out patches are {rigid_error:.2f} voxels off without them"
    if elastic_error is not None:
        on_warps += f", and {elastic_error:.2f} with them"
    if "lens" in layout.elastic:
        on_warps += f"; the lens moves a tile's corners by {layout.elastic['lens']:.1f} voxels"
    return [on_links, on_warps]


def _first_few(names: list[str]) -> str:
    """Return the first names as a list in words, with the number of those that are left out."""
    text = ", ".join(names[:_MAX_NAMED])
    if len(names) > _MAX_NAMED:
        text += f" and {len(names) - _MAX_NAMED:,} more"
    return text
