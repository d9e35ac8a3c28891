"""The operations behind some results: their order, and the checks that concern them together."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

from volproc.errors import InputError
from volproc.graph.collection import Collection
from volproc.graph.grid import MAX_BLOCKS
from volproc.graph.operation import Operation, operation_of
from volproc.graph.result import Result
from volproc.graph.stage import Stage
from volproc.storage.fs import paths

MAX_VOXELS = 2**31 - 1  # in a block with its halo: labelling libraries count them in 32 bits
MAX_BYTES = 8 * 2**30  # of one volume, in a block with its halo


def named_operations(results: Sequence[Any]) -> list[Operation]:
    """Return the operations that make `results`. A list or collection stands for its items."""
    found: list[Operation] = []
    for result in results:
        if isinstance(result, list | tuple):
            found += named_operations(result)
        elif isinstance(result, Collection):
            found += named_operations(list(result.volumes.values()))
        elif isinstance(result, Operation):
            found.append(result)
        elif isinstance(result, Result):
            operation = operation_of(result)
            if operation is None:
                raise InputError(f"{result} is an input, so there is nothing to compute")
            found.append(operation)
        elif hasattr(result, "outputs"):  # a `vp.Stage`
            found += named_operations(result.outputs)
        else:
            raise InputError(f"a run takes what operations such as vp.segment return, not {result!r}")
    if not found:
        raise InputError("name at least one result to compute")
    return found


def ordered(named: Iterable[Operation]) -> list[Operation]:
    """Return `named` and all operations that they need, each after those that make its inputs."""
    operations = with_upstream(named, drop_links=True)
    hooks = dict.fromkeys(operation.extra_operations for operation in operations)
    extra = [operation for hook in hooks for operation in hook(operations)]
    # A hook may also give an operation another input, so all are sorted again.
    return with_upstream([*operations, *extra])


def with_upstream(operations: Iterable[Operation], *, drop_links: bool = False) -> list[Operation]:
    """Return `operations`, each after all that it needs."""
    order: dict[Operation, None] = {}  # a set that keeps its order

    def visit(operation: Operation) -> None:
        if operation not in order:
            if drop_links:
                operation.drop_links()
            for before in operation.upstream():
                visit(before)
            order[operation] = None

    for operation in operations:
        visit(operation)
    return list(order)


def check_distinct_outputs(operations: Sequence[Operation]) -> None:
    """Refuse a run in which two operations share an output, or one would harm an input of another.

    Inputs that an earlier run left unfinished are refused too.
    """
    all_inputs = [result for operation in operations for result in operation.inputs.values()]
    stored_inputs = [result for result in all_inputs if result.operation is None]
    input_paths = paths.Nearby(path for each in operations for path in each.stores_read_by_stages())
    owners: dict[tuple[str, bool], Operation] = {}
    for operation in operations:
        for output in operation.outputs:
            output.check(input_paths.of(output.path))
            real_path = output.path if "://" in output.path else os.path.realpath(output.path)
            # One operation may write an image while another adds levels to it.
            owner = owners.setdefault((real_path, output.in_place), operation)
            if owner is not operation:
                raise InputError(f"two operations write {output.path}; give each an output of its own")
    for collection in dict.fromkeys(operation.collection for operation in operations):
        if collection is not None:
            collection.check(input_paths.of(collection.path))
    for result in dict.fromkeys(stored_inputs):
        result.require_finished()


def check_limits(stage: Stage, output: str) -> None:
    """Refuse a stage of the output at path `output` whose blocks are too many or too large."""
    grid = stage.grid
    where = f"stage {stage.name} of {output}"
    if grid.count > MAX_BLOCKS:
        raise InputError(
            f"{where} has {grid.count:,} blocks of {grid.block}, over the limit of {MAX_BLOCKS:,}; "
            "use a larger block"
        )
    shape = grid.shape_with_halo(stage.halo)
    metas = [volume.meta for volume in (*stage.inputs, *stage.outputs)]
    on_grid = [meta for meta in metas if meta.spatial_shape == grid.shape]
    bytes_per_voxel = max((meta.n_channels * meta.dtype.itemsize for meta in on_grid), default=0)
    voxels = math.prod(shape)
    if voxels > MAX_VOXELS or voxels * bytes_per_voxel > MAX_BYTES:
        raise InputError(
            f"{where} has blocks of {shape} with their halo, over the limit of {MAX_VOXELS:,} voxels "
            f"or {MAX_BYTES // 2**30} GiB; use a smaller block"
        )
