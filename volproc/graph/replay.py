"""Letting an output that an earlier release began go on as it began.

Inputs are opened, and operations are built, by today's `storage.conventions`. Each remembers the call that
made it. If an output turns out to have earlier conventions, its call is repeated with those in force, and the
result that the user holds becomes the new one. `overwrite` repeats it the other way round.
"""

from __future__ import annotations

import functools
import inspect
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from volproc.errors import InputError
from volproc.storage import conventions
from volproc.storage.conventions import CURRENT, FIRST
from volproc.text import listed

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Call:
    """A call that opened an input, or that built an operation."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def repeat(self) -> Any:
        """Call the function again, with the inputs among its arguments opened again too."""
        return self.function(*_reopened(self.arguments), **_reopened(self.keywords))

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the driver repeats a call, and its arguments need not be fit for pickling."""
        return type(None), ()


def reopenable(function: Function) -> Function:
    """Have what `function` opens remember the call, as its attribute `opened_by`."""

    @functools.wraps(function)
    def opening(source: Any, **options: Any) -> Any:
        if isinstance(source, Iterator):
            source = list(source)
        opened = function(source, **options)
        if opened is not source:
            opened.opened_by = Call(function, (source,), options)
        return opened

    return cast(Function, opening)


def as_begun(function: Function) -> Function:
    """Have an operation `function(source, out, *, options)` follow the conventions of what is at `out`."""

    @functools.wraps(function)
    def building(*arguments: Any, **keywords: Any) -> Any:
        call = Call(function, arguments, keywords)
        try:
            result = function(*arguments, **keywords)
        except InputError:
            result = _built_by_first_conventions(call)  # the arguments may suit only the earlier reading
            if result is None:
                raise
        result.operation.built_by = (call, result)
        _follow(result.operation, _stored_conventions(result.operation, None), inputs_changed=False)
        return result

    return cast(Function, building)


def follow_beginnings(named: Sequence[Any], workdir: str | None, overwrite: bool) -> None:
    """Before a run: give the `named` operations, and all that they need, the conventions of their outputs.

    Those that are overwritten get today's. The results of the operations may then have other operations.
    """
    renewed = set(named) if overwrite else set()
    for operation in list(renewed):
        if operation.left_out:
            renewed |= {before for before in operation.upstream() if before.is_renewed_with_its_readers}

    operations = _in_order(named)
    upstream = {operation: operation.upstream() for operation in operations}
    wanted = {each: CURRENT if each in renewed else _stored_conventions(each, workdir) for each in operations}
    read_anew = {result for each in operations if wanted[each] == CURRENT for result in each.inputs.values()}
    for operation in operations:
        inputs_changed = operation.upstream() != upstream[operation]
        if operation.built_by is not None:
            now = _follow(operation, wanted[operation], inputs_changed=inputs_changed)
        else:
            now = _follow_in_place(operation, wanted[operation], read_anew)
        if now.left_out:
            logging.getLogger("volproc").warning(
                "%s was begun by volproc 0.1.0, and stays as it began, ignoring %s. To make it anew, name it "
                "in a run with overwrite=True (--overwrite)",
                now.path,
                listed(now.left_out, "; "),
            )


def _follow(operation: Any, number: int, *, inputs_changed: bool) -> Any:
    """Return the operation that follows the conventions `number`, and that its result has from now on."""
    if number == operation.conventions and not inputs_changed:
        return operation
    call, result = operation.built_by
    try:
        twin = _built(call, number)
    except InputError:
        if number == CURRENT:
            raise
        return operation  # the earlier release could not have made this call, so the recipes will differ
    if not (inputs_changed or operation.left_out or twin.operation.left_out):
        operation.conventions = number
        return operation
    twin.operation.built_by = (call, result)
    twin.operation.take_place_of(operation)
    result.become(twin)
    return twin.operation


def _follow_in_place(operation: Any, number: int, read_anew: set[Any]) -> Any:
    """For an operation that cannot be built again, such as a user's stage: change its inputs themselves.

    Those in `read_anew` stay, since new outputs are made from them too. The old output is then stale.
    """
    if number == operation.conventions:
        return operation
    with conventions.following(number) as followed:
        for result in operation.inputs.values():
            is_free = number == CURRENT or result not in read_anew
            if result.operation is None and is_free and _call_of(result) is not None:
                with suppress(InputError):
                    vars(result).update(vars(_reopened(result)) | {"opened_by": result.opened_by})
    operation.conventions = number
    operation.left_out = sorted(followed.left_out)
    return operation


def _built(call: Call, number: int) -> Any:
    with conventions.following(number) as followed:
        result = call.repeat()
    result.operation.conventions = number
    result.operation.left_out = sorted(followed.left_out)
    return result


def _built_by_first_conventions(call: Call) -> Any:
    """Return the result of `call` by the first conventions if its output was begun so, and else None."""
    with suppress(InputError, TypeError):  # a TypeError says that `out` is no path
        out = inspect.signature(call.function).bind(*call.arguments, **call.keywords).arguments.get("out")
        if os.path.exists(cast(str, out)) or os.path.exists(f"{out}.volproc"):
            result = _built(call, FIRST)
            if _stored_conventions(result.operation, None) == FIRST:
                return result
    return None


def _stored_conventions(operation: Any, workdir: str | None) -> int:
    with suppress(InputError):  # the run reports a manifest that cannot be read
        stored = operation.read_manifest(workdir)
        if stored is not None and not stored.void:
            return stored.conventions
    return CURRENT


def _in_order(named: Sequence[Any]) -> list[Any]:
    """Return the operations with all that they need, each after those that make its inputs."""
    order: dict[Any, None] = {}  # a set that keeps its order

    def visit(operation: Any) -> None:
        if operation not in order:
            for before in operation.upstream():
                visit(before)
            order[operation] = None

    for operation in named:
        visit(operation)
    return list(order)


def _call_of(value: Any) -> Call | None:
    call = inspect.getattr_static(value, "opened_by", None)
    return call if isinstance(call, Call) else None


def _reopened(value: Any) -> Any:
    """Return `value`, with each input in its dicts and lists opened again."""
    if (call := _call_of(value)) is not None:
        return call.repeat()
    if type(value) is dict:
        return {key: _reopened(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_reopened, value))
    return value
