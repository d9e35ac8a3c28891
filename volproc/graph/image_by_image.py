"""Operations that make one result from all images of a collection, such as one table."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping

from volproc.graph.operation import Operation
from volproc.graph.result import Result
from volproc.graph.stage import Stage
from volproc.storage.output import Output


class ImageByImage(Operation):
    """Has one stage for each image, and `finish` joins their records.

    The images do not wait for each other, and each keeps its blocks when another one changes. `parts` has,
    by the name of each image, the operation that would treat that image alone.
    """

    # If true, the result waits for an image that fails, and is brought up to date unasked when one is added.
    # If false, it is made from the images that succeed, and an added image is a change like any other.
    needs_every_image: bool

    def __init__(self, output: Output, parts: Mapping[str, Operation], failures: Mapping[str, str]) -> None:
        self._inputs_by_image = {image: dict(part.inputs) for image, part in parts.items()}
        self.failures = failures  # by name, why an image has no part
        inputs = {
            f"{name} of {image}": result
            for image, inputs_of_image in self._inputs_by_image.items()
            for name, result in inputs_of_image.items()
        }
        super().__init__([output], inputs)

    @property
    def images(self) -> list[str]:
        """The names of the images that have a part."""
        return list(self._inputs_by_image)

    @abstractmethod
    def stage_for(self, image: str) -> Stage:
        """Return a new stage object that reads one image."""

    def stages_for(self, image: str) -> list[Stage]:
        """Return the stages of one image. Each waits for those before it, but only its recipe voids it."""
        return [self.stage_for(image)]

    def stages(self) -> list[Stage]:
        return [stage for image in self._inputs_by_image for stage in self._named_stages(image)]

    def stages_needed_by(self, stage_name: str) -> list[Stage]:
        _, _, image = stage_name.partition(" ")
        return self._named_stages(image)

    def inputs_of(self, stage: Stage) -> list[Result]:
        return list(self._inputs_by_image[str(stage.image)].values())

    def _named_stages(self, image: str) -> list[Stage]:
        stages = self.stages_for(image)
        for stage in stages:
            stage.image = image
            stage.name = f"{stage.name} {image}"
        return stages
