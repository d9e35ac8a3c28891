"""The operation that adds coarser levels to an image in place."""

from __future__ import annotations

from collections.abc import Sequence

from volproc.errors import InputError
from volproc.graph.operation import Operation, operation_of
from volproc.graph.origin import OutputOrigin
from volproc.graph.stage import Stage
from volproc.graph.view import View
from volproc.graph.volume import Volume
from volproc.ops.pyramid.in_place import open_in_place
from volproc.ops.pyramid.label_grids import steps_following_image
from volproc.ops.pyramid.levels import DownsamplingStep, LevelChunking, describe_levels, steps_for
from volproc.ops.pyramid.options import PyramidOptions
from volproc.ops.pyramid.passes import PyramidPasses
from volproc.ops.pyramid.stage import pyramid_stages
from volproc.ops.resampling_methods import method_notes, refuse_averaged_labels
from volproc.storage.manifest import Manifest
from volproc.storage.meta import Meta
from volproc.storage.options import Storage
from volproc.storage.readers.opening import open_levels
from volproc.storage.zarr_n5 import chunking
from volproc.storage.zarr_n5.image_output import ImageOutput
from volproc.text import counted


class AddLevels(Operation):
    """Adds levels after the own levels of `source`. Only the added levels are its output.

    If `source` lies at `image/labels/NAME`, that image is its parent image. The levels then follow those of
    the parent image, and not the options.

    The last three attributes depend on what else a run computes. `label_levels.levels_for_labels` sets them
    anew at the start of each run, and they reach the workers with the pickled operation.

    Attributes
    ----------
    base : Volume
        The whole of `source` with only its own levels, and calibrated as its file states.
    origin : OutputOrigin
        The own levels, and then the added ones.
    parent_image : Volume, sequence of Meta, or None
        The parent image: as a volume if the run writes it, or else its stored levels. None if there is none.
    following_labels : set of str
        The paths of this image's labels that get their levels in the same run.
    path_readers : list of str
        The names of the run's operations that opened, by path, a level that an earlier run added.
    """

    name = "pyramid"

    def __init__(self, source: Volume, options: PyramidOptions, storage: Storage | None = None) -> None:
        self.options = options
        self.storage = storage or Storage()
        self.views = source.views
        own_origin, self.output = open_in_place(source, self.storage)
        self.base = Volume(own_origin)
        super().__init__([self.output], {"source": self.base})
        self.origin = OutputOrigin(self.output, self.levels, self, base=own_origin)
        self.drop_links()

    def result(self) -> Volume:
        """Return the lazy volume for the user. Planning once here finds what is wrong with the arguments."""
        self.stages()
        return Volume(self.origin, 0, self.views)

    def own_levels(self) -> Sequence[Meta]:
        """Return the levels that were not added in place."""
        return self.base.origin.levels()

    def levels(self) -> list[Meta]:
        """Return the own levels, and then those that the stages write."""
        return [*self.own_levels(), *self._passes().levels[1:]]

    def stages(self) -> list[Stage]:
        coarsest = len(self.own_levels()) - 1
        return pyramid_stages(self._passes(), Volume(self.base.origin, coarsest), self.origin, coarsest)

    def preflight(self) -> None:
        self.output.check_levels(range(len(self.own_levels()), len(self.levels())))
        if self.parent_image is None or not self.options.shapes_levels:
            return
        asked_for = [step.coarser.shape for step in self._steps_from_options()]
        if asked_for != [step.coarser.shape for step in self._steps()]:
            raise InputError(
                f"{self.path} is among an image's labels, and must have the levels of that image; "
                "give factors= and min_length= to the pyramid of the image, and its labels follow"
            )

    def notes(self) -> list[str]:
        own = self.own_levels()
        if len(self.levels()) == len(own):
            reason = "all that the options ask for" if self.parent_image is None else "as many as its image"
            return [f"{self.path} has {counted(len(own), 'level')}, which is {reason}"]
        source = self._source_as_opened()
        meta = source.meta
        notes = method_notes(
            source, self.options.method_for(meta), user_chosen=self.options.method is not None
        )
        if meta.voxel_size != own[0].voxel_size or meta.translation != own[0].translation:
            notes.append(f"{self.path} keeps the calibration that it states; yours only picks the factors")
        return notes

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        levels = self.levels()
        self.output.publish(levels)
        findings = [describe_levels(levels)]
        for path in self.output.labels():
            if path not in self.following_labels and len(open_levels(path, recalibrated=True)) < len(levels):
                findings.append(
                    f"{path} was left as it is; `volproc pyramid` gives it the levels of its image"
                )
        return findings

    # A run calls one of these two before it replaces the added levels.

    def write_manifest(self, manifest: Manifest, workdir: str | None) -> None:
        if not manifest.complete:
            self._check_no_path_readers()
        super().write_manifest(manifest, workdir)

    def delete_outputs(self, workdir: str | None) -> None:
        self._check_no_path_readers()
        super().delete_outputs(workdir)

    def _check_no_path_readers(self) -> None:
        if self.path_readers:
            raise InputError(
                f"this run would replace the levels of {self.path} that its {self.path_readers[0]} reads; "
                "give that operation what vp.pyramid returns, in place of the path"
            )

    # The links to the other operations of a run.

    def drop_links(self) -> None:
        """Drop the links to the operations of an earlier run, and look at the stored parent image again."""
        self.inputs.pop("image", None)
        self.parent_image: Volume | Sequence[Meta] | None = self._stored_parent_levels()
        self.following_labels: set[str] = set()
        self.path_readers: list[str] = []

    def follow(self, parent_image: Volume) -> None:
        """Take the levels that `parent_image` will have, and wait until this run has made them."""
        self.parent_image = parent_image
        self.inputs["image"] = parent_image

    def labels_may_change(self) -> bool:
        """Return whether these are labels that may gain or lose levels to match their parent image."""
        if self.parent_image is None:
            return False
        parent_count = max(len(self._parent_levels()), len(self._stored_parent_levels() or ()))
        return parent_count > len(self.own_levels()) or not self.shape_is_known() or self.output.exists()

    # Planning the levels.

    def _passes(self) -> PyramidPasses:
        source = self._source_as_opened()
        method = self.options.method_for(source.meta)
        refuse_averaged_labels(source, method)
        return PyramidPasses(
            self.own_levels()[-1],
            self._steps(),
            method,
            adjustable_chunks=self._chunking().adjustable,
            block=self.options.block,
        )

    def _steps(self) -> list[DownsamplingStep]:
        if self.parent_image is None:
            return self._steps_from_options()
        own = self.own_levels()
        parent = self._parent_levels()
        missing = max(len(parent) - len(own), 0)
        return steps_following_image(own[-1], parent, self._chunking())[:missing]

    def _steps_from_options(self) -> list[DownsamplingStep]:
        # The user's calibration picks the factors, but the new levels continue the calibration of the file.
        as_opened = [level.meta for level in self._source_as_opened().levels()]
        factors = self.options.remaining_factors(as_opened, self._chunking(), self.base)
        own = self.own_levels()
        return steps_for(own[-1], factors, self._chunking(), self.options.origin_for(own[0]))

    def _chunking(self) -> LevelChunking:
        level_0 = self.base.meta
        if self.storage.chunks is None and self.storage.shards is None:
            return LevelChunking.like(level_0, user_chosen=False)
        rechunked = chunking.fit(level_0, level_0.spatial_shape, self.storage)
        return LevelChunking.like(rechunked, user_chosen=True)

    def _source_as_opened(self) -> Volume:
        """Return the own levels with the user's options of `vp.open`, such as a voxel size."""
        views = self.views if self.parent_image is None else (*self.views, View(labels=True))
        return Volume(self.base.origin, 0, views)

    def _parent_levels(self) -> Sequence[Meta]:
        """Return the levels that the parent image will have when the run ends."""
        if not isinstance(self.parent_image, Volume):
            return self.parent_image or ()
        writer = operation_of(self.parent_image)
        if writer is not None and not isinstance(writer, AddLevels) and writer.is_finished():
            # The image stays as it is, and so keeps any levels that an earlier run added to it.
            return self._stored_parent_levels() or ()
        return self.parent_image.origin.levels()

    def _stored_parent_levels(self) -> Sequence[Meta] | None:
        return ImageOutput(self.path).image_levels()
