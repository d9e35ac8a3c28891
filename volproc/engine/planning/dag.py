"""The operations behind some results, in the order in which they can run, and the limits on them."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

from volproc.errors import InputError
from volproc.graph.operation import Operation
from volproc.graph.result import Result
from volproc.graph.stage import Stage
from volproc.ops.pyramid.label_levels import overlays

MAX_BLOCKS = 10_000_000  # in one stage
MAX_VOXELS = 2**31 - 1  # in a block with its halo: labelling libraries count them in 32 bits
MAX_BYTES = 8 * 2**30  # of one volume, in a block with its halo


def named_operations(results: Sequence[Any]) -> list[Operation]:
    """The operations that make `results`. A stage stands for its outputs, and a list for its items."""
    found: list[Operation] = []
    for result in results:
        if isinstance(result, list | tuple | Stage):
            found += named_operations(result.outputs if isinstance(result, Stage) else result)
        elif isinstance(result, Operation):
            found.append(result)
        elif not isinstance(result, Result):
            raise InputError(f"a run takes what operations such as vp.segment return, not {result!r}")
        elif result.operation is None:
            raise InputError(f"{result} is an input, so there is nothing to compute")
        else:
            found.append(result.operation)
    if not found:
        raise InputError("name at least one result to compute")
    return found


def ordered(named: Iterable[Operation]) -> list[Operation]:
    """`named` and all that they need, each after its inputs."""
    order: dict[Operation, None] = {}

    def visit(operation: Operation) -> None:
        if operation not in order:
            for before in operation.upstream():
                visit(before)
            order[operation] = None

    for operation in named:
        visit(operation)
    operations, order = list(order), {}
    for operation in (*operations, *overlays(operations)):  # which may give labels their image as an input
        visit(operation)
    return list(order)


def require_within_limits(stage: Stage, output: str) -> None:
    grid, where = stage.grid, f"stage {stage.name} of {output}"
    if grid.count > MAX_BLOCKS:
        raise InputError(
            f"{where} has {grid.count:,} blocks of {grid.block}, over the limit of {MAX_BLOCKS:,}; "
            "use a larger block"
        )
    read = tuple(min(b + 2 * h, n) for b, h, n in zip(grid.block, stage.halo, grid.shape, strict=True))
    metas = [v.meta for v in (*stage.inputs, *stage.outputs) if v.meta.spatial_shape == grid.shape]
    size = math.prod(read) * max((meta.n_channels * meta.dtype.itemsize for meta in metas), default=0)
    if math.prod(read) > MAX_VOXELS or size > MAX_BYTES:
        raise InputError(
            f"{where} has blocks of {read} with their halo, over the limit of {MAX_VOXELS:,} voxels "
            f"or {MAX_BYTES >> 30} GiB; use a smaller block"
        )


def check_distinct_outputs(operations: Sequence[Operation]) -> None:
    """No two operations share an output, none harms an input of another, and stored inputs are whole."""
    stored = [r for operation in operations for r in operation.inputs.values() if r.operation is None]
    paths = list(dict.fromkeys(store for result in stored for store in result.stores()))
    owners: dict[tuple[str, bool], Operation] = {}
    for operation in operations:
        destination = operation.destination
        destination.check(paths)
        for path in destination.paths:
            place = path if "://" in path else os.path.realpath(path)
            if owners.setdefault((place, destination.in_place), operation) is not operation:
                raise InputError(f"two operations write {path}; give each an output of its own")
    for result in stored:
        result.require_finished()
