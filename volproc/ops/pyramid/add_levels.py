"""The operation that adds levels to an image in place."""

from __future__ import annotations

from collections.abc import Sequence

from volproc.errors import InputError
from volproc.graph.operation import Operation
from volproc.graph.origin import InputOrigin, OutputOrigin
from volproc.graph.stage import Stage
from volproc.graph.view import View
from volproc.graph.volume import Volume
from volproc.ops.pyramid.levels import Chunking, Scaling, Step, given_steps, overlay_steps
from volproc.ops.pyramid.passes import PyramidPasses
from volproc.ops.resample.methods import guess_notes, levels_found, refuse_averaged_labels
from volproc.storage.fs import paths
from volproc.storage.manifest import Manifest
from volproc.storage.meta import Meta
from volproc.storage.options import Storage
from volproc.storage.readers.opening import open_levels
from volproc.storage.zarr_n5 import chunking, containers
from volproc.storage.zarr_n5.added_levels import AddedLevels
from volproc.storage.zarr_n5.array_reader import ChunkedReader
from volproc.storage.zarr_n5.image_output import ImageOutput

_REMEDY = "give an output for the pyramid"


class AddLevels(Operation):
    """Adds levels after those that `source` has of its own. It is the origin of all of them."""

    name = "pyramid"
    base: Volume  # the whole image, with only its own levels

    def __init__(self, source: Volume, scaling: Scaling, storage: Storage | None = None) -> None:
        if isinstance(source.origin, OutputOrigin) and source.origin.base is not None:
            source = Volume(source.origin.base, source.level, source.views)
        self.scaling, self.storage, self.views = scaling, storage or Storage(), source.views
        self.base, self.output = _image(source, self.storage)
        super().__init__([self.output], {"source": self.base})
        self.origin = OutputOrigin(self.output, self.levels, self, base=self.base.origin)
        self.readers: list[str] = []  # operations of this run that read the levels as they are now
        # For the labels of an image: its levels, or the volume that this run makes of it.
        self.image: Sequence[Meta] | Volume | None = ImageOutput(self.path).image_levels()
        self.followers: set[str] = set()  # the labels of this image that get their levels in the same run

    @staticmethod
    def suits(volume: Volume) -> bool:
        """Whether a volume that volproc writes is OME-Zarr, and so may have or be labels of an image."""
        output = volume.origin.output or ImageOutput.at(str(volume.path))
        assert isinstance(output, ImageOutput)
        return not output.bare and output.kind != "n5"

    def has_work(self) -> bool:
        """For labels: whether they may gain or lose levels."""
        if self.image is None:
            return False
        listed = ImageOutput(self.path).image_levels() or ()
        several = max(len(self._image_levels()), len(listed)) > len(self.base.origin.levels())
        return several or not self.shape_is_known() or self.output.exists()

    def result(self) -> Volume:
        self.stages()
        return Volume(self.origin, 0, self.views)

    def overlay(self, image: Volume) -> None:
        """Follow the levels that `image` will have, once this run has made them."""
        self.image = self.inputs["image"] = image

    @property
    def seen(self) -> Volume:
        """The image as the user opened it."""
        marked = () if self.image is None else (View(labels=True),)
        return Volume(self.base.origin, 0, (*self.views, *marked))

    def stages(self) -> list[Stage]:
        own = len(self.base.origin.levels())
        return self._cascade().stages(self.origin, Volume(self.base.origin, own - 1), offset=own - 1)

    def preflight(self) -> None:
        own = len(self.base.origin.levels())
        self.output.check_levels(range(own, len(self.levels())))
        if self.image is not None and (self.scaling.factors or self.scaling.min_length or self.scaling.world):
            wanted = [step.meta.shape for step in self._chosen_steps()]
            if wanted != [step.meta.shape for step in self._steps()]:
                raise InputError(
                    f"{self.path} is among an image's labels, and must have the levels of that image; "
                    "give factors= and min_length= to the pyramid of the image, and its labels follow"
                )

    def notes(self) -> list[str]:
        own, seen = self.base.origin.levels(), self.seen
        if len(self.levels()) == len(own):
            reason = "as many as its image" if self.image is not None else "all that the options ask for"
            return [f"{self.path} has {len(own)} level{'s' * (len(own) > 1)}, which is {reason}"]
        notes = guess_notes(seen, self.scaling.method_for(seen.meta), given=self.scaling.method is not None)
        if (seen.meta.voxel_size, seen.meta.translation) != (own[0].voxel_size, own[0].translation):
            notes.append(f"{self.path} keeps the calibration that it states; yours only picks the factors")
        return notes

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        levels = self.levels()
        self.output.publish(levels)
        return [levels_found(levels)] + [
            f"{path} was left as it is; `volproc pyramid` gives it the levels of its image"
            for path in self.output.labels()
            if path not in self.followers and len(open_levels(path, recalibrated=True)) < len(levels)
        ]

    def write_manifest(self, manifest: Manifest, workdir: str | None) -> None:
        if not manifest.complete:
            self._require_unread()
        super().write_manifest(manifest, workdir)

    def delete_outputs(self, workdir: str | None) -> None:
        self._require_unread()
        super().delete_outputs(workdir)

    def _require_unread(self) -> None:
        if self.readers:
            raise InputError(
                f"this run would replace the levels of {self.path} that its {self.readers[0]} reads; "
                "give that operation what vp.pyramid returns, in place of the path"
            )

    def levels(self) -> list[Meta]:
        return [*self.base.origin.levels(), *self._cascade().levels[1:]]

    def _cascade(self) -> PyramidPasses:
        method = self.scaling.method_for(self.seen.meta)
        refuse_averaged_labels(self.seen, method)
        return PyramidPasses(
            self.base.origin.levels()[-1], self._steps(), method, fixed=self._chunking().fixed
        )

    def _chunking(self) -> Chunking:
        meta = self.base.meta
        if self.storage.chunks is None and self.storage.shards is None:
            return Chunking.like(meta, fixed=False)
        return Chunking.like(chunking.fit(meta, meta.spatial_shape, self.storage), fixed=True)

    def _steps(self) -> list[Step]:
        if self.image is None:
            return self._chosen_steps()
        own = self.base.origin.levels()
        image = self._image_levels()
        return overlay_steps(own[-1], self._chunking(), image)[: max(len(image) - len(own), 0)]

    def _image_levels(self) -> Sequence[Meta]:
        if not isinstance(self.image, Volume):
            return self.image or ()
        maker = self.image.operation
        if maker is not None and not isinstance(maker, AddLevels) and maker.is_finished():
            return ImageOutput(self.path).image_levels() or ()  # with those that an earlier run added
        return self.image.origin.levels()

    def _chosen_steps(self) -> list[Step]:
        seen = [level.meta for level in self.seen.levels()]
        factors = self.scaling.factors_after(seen, self._chunking(), self.base)
        return given_steps(self.base.origin.levels(), self._chunking(), factors, self.scaling.world)


def _image(source: Volume, storage: Storage) -> tuple[Volume, AddedLevels]:
    """The whole image with only its own levels, and the place for more."""
    parts = [key for view in source.views for key in view.options() if key in ("channel", "time", "roi")]
    if source.level or parts:
        raise InputError(
            f"levels are added to the whole of {source}; leave out {[*parts, 'level'][0]}=, or {_REMEDY}"
        )
    output, reader = source.origin.output, None
    if isinstance(output, ImageOutput):
        path, kind, bare = output.path, output.kind, output.bare
    elif isinstance(reader := source.origin.open(0), ChunkedReader):
        path, kind, bare = str(reader.path), reader.kind, reader.path == reader.location
    else:
        raise InputError(f"levels can be added only to Zarr and N5, not to {source}; {_REMEDY}")
    if bare and (paths.name(path) != "s0" or containers.outermost(path) == path):
        raise InputError(
            f"{path} is a bare array, with no group to hold levels; move it to {path}/s0, or {_REMEDY}"
        )
    added = AddedLevels(path.removesuffix("/s0") if bare else path, kind, storage.codec)
    wanted = ImageOutput(added.path, storage).kind if storage.format else kind
    if wanted != kind or (storage.shards and kind != "zarr3"):
        raise InputError(f"added levels take the format of {path}; leave out format and shards, or {_REMEDY}")
    if reader is None:
        return Volume(source.origin), added
    assert isinstance(reader, ChunkedReader)
    if reader.level:
        raise InputError(f"{reader.location} is level {reader.level}; name the image, {path}, or {_REMEDY}")
    levels, count = open_levels(added.path, recalibrated=True), len(added.own_names())
    if len(levels) < count:
        raise InputError(f"level {len(levels)} of {path} cannot be read; mend it, or {_REMEDY}")
    if {reader.stored_axes, *(level.stored_axes for level in levels)} != {reader.meta.axes}:
        raise InputError(
            f"levels are added only to axes that the file states in the order tczyx, but {path} is read as "
            f"{reader.stored_axes} and states {levels[0].stored_axes}; {_REMEDY}"
        )
    return Volume(InputOrigin(levels[:count])), added
