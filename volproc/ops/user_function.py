"""Calling a user's function on a block, and checking what it returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, shape_of
from volproc.errors import InputError, VolprocError
from volproc.graph.result import KWARGS_PREFIX
from volproc.graph.volume import Volume

_TIME_ADVICE = (
    "`crop` has only the spatial axes. To index another time-lapse, give the function a parameter `time`, "
    "and write other[time, *crop]"
)


class UserFunction:
    """A user's function of an array, with its keyword arguments.

    If the function has a parameter `crop`, it is also given the box of the volume that the array covers.
    If it has a parameter `time` without a default, it is given the time point.
    `role` is what messages call the function, such as "fn" or "model".
    """

    def __init__(self, role: str, function: Callable[..., Any], kwargs: Mapping[str, Any] | None = None):
        if not callable(function):
            raise InputError(f"{role} must be callable, not {function!r}")
        if not isinstance(kwargs, Mapping | None):
            raise InputError(f"the keyword arguments of {role} must be a dict, not {kwargs!r}")
        self.role = role
        self.function = function
        self.kwargs = dict(kwargs or {})
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):  # a compiled function may have no signature
            self._takes_crop = False
            self._takes_time = False
            return
        self._takes_crop = "crop" in signature.parameters and "crop" not in self.kwargs
        time = signature.parameters.get("time")
        is_first = next(iter(signature.parameters), None) == "time"  # then it gets the array
        needs_time = time is not None and time.default is time.empty and not is_first
        self._takes_time = needs_time and "time" not in self.kwargs
        try:
            signature.bind(None, **self._keywords(crop=(), time=0))
        except TypeError as error:
            raise InputError(f"{role} cannot be called with a block and {self.kwargs}: {error}") from None

    def __call__(
        self, data: NDArray[Any], crop: Box, time: int | None = None, core: tuple[int, ...] | None = None
    ) -> NDArray[Any]:
        """Call the function, and return its array. Raise unless that has the spatial shape of `crop`.

        `time` is None if the volume has no time axis. `core` is another shape that the array may have.
        """
        with self._advising_on_time(time):
            returned = self.call(data, crop, time or 0)
            if returned is None or isinstance(returned, tuple):
                kind = type(returned).__name__
                raise VolprocError(f"{self.role} returned a {kind}, but must return one array")
            result = np.asarray(returned)
            if {shape_of(crop), core}.isdisjoint((result.shape, result.shape[1:])):  # channels may come first
                or_core = "" if core is None else f", or lose just the halo and return {core}"
                raise VolprocError(
                    f"{self.role} returned shape {result.shape} for a block of shape {data.shape}; "
                    f"it must keep the spatial shape, halo included{or_core}"
                )
            return result

    def call(self, data: NDArray[Any], crop: Box, time: int) -> Any:
        """Call the function, and return whatever it does."""
        return self.function(data, **self._keywords(crop, time))

    def recipe(self, version: object = None) -> dict[str, Any]:
        """Return the function's part of a stage's recipe.

        If the user gave a `version`, it replaces the function's code and the values that the code captures.
        """
        recipe: dict[str, Any] = {"function": self.function} if version is None else {"version": version}
        if self.kwargs:
            recipe["kwargs"] = self.kwargs
        return recipe

    def inputs(self) -> dict[str, Volume]:
        """Return the volumes among the keyword arguments, named as inputs of an operation."""
        volumes = _volumes_in(self.kwargs, seen=set())
        return {f"{KWARGS_PREFIX}{number} of {self.role}": volume for number, volume in enumerate(volumes, 1)}

    @contextmanager
    def _advising_on_time(self, time: int | None) -> Iterator[None]:
        try:
            yield
        except (ValueError, IndexError, VolprocError) as error:
            if time is None or self._takes_time or not self._takes_crop:
                raise
            raise VolprocError(f"{type(error).__name__}: {error}. {_TIME_ADVICE}") from error

    def _keywords(self, crop: Box, time: int) -> dict[str, Any]:
        keywords = dict(self.kwargs)
        if self._takes_crop:
            keywords["crop"] = crop
        if self._takes_time:
            keywords["time"] = time
        return keywords


def _volumes_in(value: Any, seen: set[int]) -> Iterator[Volume]:
    """Yield `value` if it is a volume, or else the volumes in its lists and dicts, at any depth."""
    if isinstance(value, Volume):
        yield value
    elif isinstance(value, dict | list | tuple | set | frozenset) and id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if isinstance(value, dict) else value:
            yield from _volumes_in(item, seen)
