"""Operations: each makes its outputs from its inputs, in a list of stages."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from volproc.errors import InputError, StaleOutput
from volproc.graph import run_state
from volproc.graph.lineage.reading import only_inputs_were_redone
from volproc.graph.recipe.comparison import differences
from volproc.graph.recipe.description import describe
from volproc.graph.replay import Call
from volproc.graph.result import KWARGS_PREFIX, Result
from volproc.graph.stage import Stage
from volproc.storage.collections.output import CollectionOutput
from volproc.storage.conventions import CURRENT
from volproc.storage.fs import paths
from volproc.storage.manifest import Manifest, Recipe
from volproc.storage.output import Output


class Operation(ABC):
    """Makes one or more outputs from its inputs.

    A subclass sets `name` and writes `stages`. Its constructor checks the arguments and touches nothing.
    A run pickles the operation after `preflight`. The driver and each worker then call `stages` for
    themselves, and must get the same ones.

    The outputs of one operation are finished together, and share the work folder of the first.
    """

    name: str  # stored in the manifest
    # True for an operation that a run adds by itself. When it is stale, it is redone instead of refused.
    automatic = False
    # For an operation on a collection: the outputs that share its work folder, and the name of its image.
    collection: CollectionOutput | None = None
    image: str | None = None
    # A sentence for the user whose run is refused because this operation is stale.
    why_changes_matter = ""
    # True for an operation that must read its inputs as those that use its result do, such as a registration.
    is_renewed_with_its_readers = False

    # `replay` sets these three.
    conventions = CURRENT  # the number of those that it follows
    left_out: Sequence[str] = ()  # the corrections that it does without, if those are an earlier release's
    built_by: tuple[Call, Result] | None = None  # the call that made it, and what that returned

    def __init__(self, outputs: Sequence[Output], inputs: Mapping[str, Result | None]) -> None:
        self.outputs = list(outputs)
        self.inputs = {name: result for name, result in inputs.items() if result is not None}
        # What the operation remembers between runs, so that its results can be read.
        self._finished_manifest: Manifest | None = None
        self._last_workdir: str | None = None
        input_paths = [path for result in self.inputs.values() for path in result.stores()]
        for output in self.outputs:
            output.check(input_paths)

    # What a subclass writes or may override.

    @abstractmethod
    def stages(self) -> list[Stage]:
        """Return new stage objects, in order, with distinct names. This must read no voxels.

        Each stage waits until the one before it is finished, unless it `follows` that one.
        """

    def preflight(self) -> None:
        """On the driver, before anything is written: fetch and check what the workers will need."""
        return None

    def notes(self) -> list[str]:
        """Return what the user is told before the run, such as a guess that picked a method."""
        return []

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        """On the driver, when all blocks are done: publish the outputs, and return the findings.

        Findings are short remarks for the user, such as "58 objects". After a kill this may run again.
        """
        written = [volume for stage in stages for volume in stage.outputs]
        origins = {volume.origin.output: volume.origin for volume in written}
        for output, origin in origins.items():
            assert output is not None
            output.publish(origin.levels())
        return []

    def shape_is_known(self) -> bool:
        """Return False while the shape of the outputs is an estimate, as before tiles are registered."""
        return all(operation.shape_is_known() for operation in self.upstream())

    @staticmethod
    def extra_operations(operations: Sequence[Operation]) -> list[Operation]:
        """Return the operations that a run of `operations` must add by itself.

        A run calls each distinct version of this hook once, with all its operations. The hook may also link
        an operation to others, by giving it another input.
        """
        return []

    def drop_links(self) -> None:
        """Drop the links to other operations that `extra_operations` made for an earlier run."""
        return None

    def link_images(self, operations: Mapping[str, Any]) -> None:
        """Give the operations of a collection, by name, what they share. Only the first one is asked."""
        return None

    def take_place_of(self, other: Any) -> None:
        """Take over what an operation got from its collection, when the same call has been made again."""
        self.collection = other.collection
        self.image = other.image

    def first_identity(self, recipe: Recipe) -> dict[str, str]:
        """Return the `id` and `revision` of outputs that replace nothing, unless they are to be random."""
        return {}

    # The operation's place in the graph, and its recipe.

    @property
    def path(self) -> str:
        """The path of the first output, by which messages name the operation."""
        return self.outputs[0].path

    def upstream(self) -> list[Operation]:
        """Return the operations that make the inputs."""
        producers = map(operation_of, self.inputs.values())
        return [operation for operation in producers if operation is not None]

    def inputs_of(self, stage: Stage) -> list[Result]:
        """Return the inputs that `stage` has to wait for."""
        return list(self.inputs.values())

    def stages_needed_by(self, stage_name: str) -> list[Stage]:
        """Return new stage objects: the named stage, and all whose intermediates or records it may use."""
        return self.stages()

    def stores_read_by_stages(self) -> list[str]:
        """Return the paths of the stored inputs, without those that only the user's code gets, as kwargs."""
        inputs = [result for name, result in self.inputs.items() if not name.startswith(KWARGS_PREFIX)]
        return [path for result in inputs if result.operation is None for path in result.stores()]

    def recipe(self, stages: Sequence[Stage]) -> Recipe:
        """Return the recipe of each of the operation's `stages`, and that of the outputs."""
        recipe = {"output": self.output_recipe()}
        for stage in stages:
            recipe[stage.name] = self.describe(stage, stage.full_recipe())
        return recipe

    def describe(self, stage: Stage, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values`, which are part of the recipe of `stage`, as JSON."""
        state = run_state.current()
        saved_recipe = state.saved_recipes.get(self, {})
        results_read: dict[str, Result] = {}
        state.results_read.setdefault(self, {})[stage.name] = results_read
        return describe(values, self, saved_recipe.get(stage.name), results_read)

    def output_recipe(self) -> dict[str, Any]:
        """Return the settings that cannot change without replacing the outputs."""
        formats = [output.format for output in self.outputs if output.format is not None]
        return {"format": ", ".join(formats)} if formats else {}

    # What is stored.

    def work_folder(self, workdir: str | None) -> Path:
        return (self.collection or self.outputs[0]).work_folder(workdir)

    def path_to_collection(self) -> str | None:
        """Return what the manifest of an image says of its collection."""
        return None if self.collection is None else paths.relative(self.collection.path, self.path)

    def read_manifest(self, workdir: str | None) -> Manifest | None:
        """Return one manifest for all outputs. Return None if none is begun, or any holds foreign data."""
        found = []
        for output in self.outputs:
            manifest = output.read_manifest(workdir)
            if manifest is not None:
                found.append(manifest)
            elif output.exists():
                return None
        if not found:
            return None
        for manifest in found:
            if manifest.void:  # the outputs are replaced together
                return manifest
        first = found[0]
        from_one_run = all(manifest.identity() == first.identity() for manifest in found)
        if len(found) < len(self.outputs) or not from_one_run:
            return replace(first, complete=False, tokens={})  # so all stages start over
        return replace(first, complete=all(manifest.complete for manifest in found))

    def write_manifest(self, manifest: Manifest, workdir: str | None) -> None:
        """Store `manifest` with each output. The later ones also get the path to the first."""
        first, *others = self.outputs
        collection = self.path_to_collection()
        first.write_manifest(replace(manifest, lead=None, position=0, collection=collection), workdir)
        for position, output in enumerate(others, 1):
            lead = paths.relative(first.path, output.path)
            output.write_manifest(replace(manifest, lead=lead, position=position), workdir)

    def delete_outputs(self, workdir: str | None) -> None:
        for output in self.outputs:
            output.delete(workdir)

    # Whether what is stored is this operation's result.

    @property
    def manifest(self) -> Manifest | None:
        """The manifest that the outputs should have: the current run's, or else the remembered one."""
        return run_state.current().manifests.get(self, self._finished_manifest)

    @property
    def workdir(self) -> str | None:
        """Where the work folder is: as the current run has it, or else as remembered."""
        remembered = self._finished_manifest.workdir if self._finished_manifest else self._last_workdir
        return run_state.current().workdirs.get(self, remembered)

    def earlier_recipe(self) -> Recipe:
        """Return the recipe by which the outputs were begun. It is empty if they are new, or being replaced.

        With it, `stages` can go on as an output began, where a new one would be made in another way.
        """
        state = run_state.current()
        if self in state.earlier_recipes:
            return state.earlier_recipes[self] or {}
        manifest = self.read_manifest(self.workdir)  # in a worker, the one that the driver has just stored
        return (manifest and manifest.recipe) or {}

    def remember_workdir(self, workdir: str | None) -> None:
        """Note where the work folder was last looked for. The manifest of a single file is only there."""
        self._last_workdir = workdir

    def remember_finished(self, manifest: Manifest) -> None:
        """Note that the complete outputs with `manifest` match the recipe, so reading need not check."""
        self._finished_manifest = replace(manifest, workdir=self.workdir)

    def forget_finished(self) -> None:
        self._finished_manifest = None

    def output_id(self) -> dict[str, Any]:
        """Return what stands for the outputs in the recipes of later operations."""
        manifest = self.manifest or self.read_manifest(self.workdir)
        return manifest.identity() if manifest else {"id": None}

    def is_finished(self) -> bool:
        """Return whether complete outputs are stored. During a run, they must be that run's."""
        stored = self.read_manifest(self.workdir)
        return stored is not None and stored.complete and stored.identity() == self.output_id()

    def require_finished(self) -> None:
        """Raise an error unless complete outputs are stored, and were made by this recipe."""
        stored = self.read_manifest(self.workdir)
        if stored is None:
            raise InputError(f"{self.path} has not been computed yet: pass it to vp.run first")
        stored.require_complete(self.path)
        if self.manifest is not None and self.manifest.identity() == stored.identity():
            return
        recipe = self.recipe(self.stages())
        changes = differences(stored.recipe or {}, recipe)
        if changes and not only_inputs_were_redone(self.path, stored, recipe, self.inputs):
            raise StaleOutput(f"{self.path} was made by another recipe: {'; '.join(changes)}")
        self.remember_finished(stored)

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process has no access to the run's state, so it remembers its part of it."""
        manifest = None if self.manifest is None else replace(self.manifest, workdir=self.workdir)
        return vars(self) | {"_finished_manifest": manifest, "_last_workdir": self.workdir, "built_by": None}


def operation_of(result: Result) -> Operation | None:
    """Return the operation that makes `result`, or None if it is an input."""
    return cast("Operation | None", result.operation)
