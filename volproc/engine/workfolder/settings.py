"""The options of a run as JSON, so that `volproc resume` can use the same workers and limits."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from volproc.launch.command import Command
from volproc.launch.external import External
from volproc.launch.local import Local
from volproc.launch.lsf import LSF
from volproc.launch.slurm import Slurm

# A launcher is stored as its dataclass fields, with the name of its class under the key "kind".
_LAUNCHERS = {launcher.__name__: launcher for launcher in (Local, Slurm, LSF, Command, External)}


def to_json(value: Any) -> Any:
    """Return the options of `run`, or one of them, as JSON. A launcher of unknown type becomes None."""
    if dataclasses.is_dataclass(value):
        for name, launcher in _LAUNCHERS.items():
            if isinstance(value, launcher):
                return {"kind": name, **to_json(vars(value))}
        return None
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [to_json(item) for item in value]
    if hasattr(value, "item"):  # a numpy number
        return value.item()
    if isinstance(value, str | int | float | None):
        return value
    return str(value)


def from_json(value: Any) -> Any:
    """Return the options that `to_json` was given."""
    if not isinstance(value, dict):
        return value
    fields = {key: from_json(item) for key, item in value.items() if key != "kind"}
    if "kind" in value:
        return _LAUNCHERS[value["kind"]](**fields)
    return fields
