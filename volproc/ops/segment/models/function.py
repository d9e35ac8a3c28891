"""A user's function as a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.errors import InputError, VolprocError
from volproc.ops.segment.models.base import LabelFunction, Model, ModelContext
from volproc.ops.segment.models.patch import Patch
from volproc.ops.user_function import UserFunction


class FunctionModel(Model):
    """Calls a user's function on each block, and checks that it returns labels."""

    def __init__(self, function: Callable[..., Any], version: object) -> None:
        if isinstance(function, type) and issubclass(function, Model):
            raise InputError(f"model is the class {function.__name__}; call it: vp.{function.__name__}(...)")
        if isinstance(function, str):
            raise InputError(
                f"model must be vp.Cellpose(), vp.Watershed(), vp.Threshold() or a function, not {function!r}"
            )
        self.function = UserFunction("model", function)
        self.version = version

    def __repr__(self) -> str:
        function = self.function.function
        return getattr(function, "__name__", type(function).__name__)

    def halo(self, voxel_size: tuple[float, ...]) -> tuple[int, ...]:
        raise InputError("a function as the model needs halo=: about the diameter of an object, in voxels")

    def recipe(self) -> dict[str, Any]:
        return {"model": self.function.recipe(self.version)}

    def load(self, context: ModelContext) -> Iterator[LabelFunction]:
        yield partial(self._label, has_times=context.times > 1)

    def _label(self, patch: Patch, has_times: bool) -> NDArray[Any]:
        labels = self.function(patch.data, patch.crop, patch.time if has_times else None)
        if labels.ndim > len(patch.shape) and len(labels) > 1:
            raise VolprocError(f"model returned {len(labels)} channels, but labels have none")
        if labels.dtype.kind not in "iu":
            raise VolprocError(
                f"model returned {labels.dtype}, but must return integer labels; "
                "for a foreground mask, use it in preprocess= with model=vp.Threshold(0)"
            )
        if labels.dtype.kind == "i" and np.min(labels) < 0:
            raise VolprocError(
                f"model returned the label {np.min(labels)}; background must be 0, and ids must be positive"
            )
        return labels.reshape(patch.shape)
