"""How a run was staffed, as JSON, so that `volproc resume` can do the same."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from volproc.launch.command import Command
from volproc.launch.external import External
from volproc.launch.local import Local
from volproc.launch.lsf import LSF
from volproc.launch.slurm import Slurm

_KINDS = {kind.__name__: kind for kind in (Local, Slurm, LSF, Command, External)}


def to_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        name = next((name for name, kind in _KINDS.items() if isinstance(value, kind)), None)
        return name and {"kind": name, **to_json(vars(value))}
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(map(to_json, value))
    if hasattr(value, "item"):  # a numpy number
        return value.item()
    return value if isinstance(value, str | int | float | None) else str(value)


def from_json(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    fields = {key: from_json(item) for key, item in value.items() if key != "kind"}
    return _KINDS[value["kind"]](**fields) if "kind" in value else fields
