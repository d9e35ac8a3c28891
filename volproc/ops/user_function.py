"""Calling users' functions on blocks."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.errors import InputError, VolprocError


class UserFunction:
    """A callable and its keyword arguments. If it has a parameter `crop`, it gets the slices it covers."""

    def __init__(self, role: str, function: Callable[..., Any], kwargs: Mapping[str, Any] | None = None):
        if not callable(function):
            raise InputError(f"{role} must be callable, not {function!r}")
        if not isinstance(kwargs, Mapping | None):
            raise InputError(f"the keyword arguments of {role} must be a dict, not {kwargs!r}")
        self.role, self.function, self.kwargs = role, function, dict(kwargs or {})
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):  # compiled functions may have none
            self._takes_crop = False
            return
        self._takes_crop = "crop" in signature.parameters and "crop" not in self.kwargs
        try:
            signature.bind(None, **self.kwargs, **({"crop": None} if self._takes_crop else {}))
        except TypeError as error:
            raise InputError(f"{role} cannot be called with a block and {self.kwargs}: {error}") from None

    def __call__(self, data: NDArray[Any], crop: tuple[slice, ...]) -> NDArray[Any]:
        """The function's result, which must have the spatial shape of `crop`."""
        returned = self.function(data, **self.kwargs, **({"crop": crop} if self._takes_crop else {}))
        if returned is None or isinstance(returned, tuple):
            raise VolprocError(f"{self.role} returned a {type(returned).__name__}, but must return one array")
        result, shape = np.asarray(returned), tuple(part.stop - part.start for part in crop)
        if result.shape[-len(shape) :] != shape or result.ndim > len(shape) + 1:
            raise VolprocError(
                f"{self.role} returned shape {result.shape} for a block of shape {data.shape}; "
                "it must keep the spatial shape, halo included"
            )
        return result

    def recipe(self, version: object = None) -> dict[str, Any]:
        """For `Stage.recipe`. A `version` stands for the code and what it captures."""
        code = {"function": self.function} if version is None else {"version": version}
        return code | ({"kwargs": self.kwargs} if self.kwargs else {})
