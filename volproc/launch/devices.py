"""The GPUs of this machine: finding them, and giving one or none to a worker."""

from __future__ import annotations

import itertools
import os
import platform
import re
import subprocess

from volproc.errors import InputError

# AMD's libraries read both variables, and prefer their own.
_VISIBLE = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_NO_DEVICE = ("", "-1", "NoDevFiles")  # such an entry ends the list
_TOOL_TIMEOUT = 60  # seconds; a broken GPU can hang the vendor's tool


def installed_gpus() -> list[str]:
    """Return the ids of this machine's GPUs. Each MIG slice counts as one."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return ["0"]
    return _nvidia_devices() or _amd_devices()


def showing_only(device: str) -> dict[str, str]:
    """Return the environment variables with which a child process sees only this GPU."""
    names = [name for name in _VISIBLE if name in os.environ]
    return dict.fromkeys([*names, "CUDA_VISIBLE_DEVICES"], device)


def hide_gpus() -> None:
    """Keep this process off the GPUs. Call it before any library looks for them."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="-1")  # AMD takes an empty list for all


def inherited_gpus() -> list[str] | None:
    """Return the GPUs to which a scheduler or the user has limited this process, or None if nobody has."""
    for name in _VISIBLE:
        if name in os.environ:
            return _entries(name)
    if "ROCR_VISIBLE_DEVICES" in os.environ:  # it acts first, and the other variables count within it
        return [str(position) for position in range(len(_entries("ROCR_VISIBLE_DEVICES")))]
    return None


def _entries(variable: str) -> list[str]:
    entries = [entry.strip() for entry in os.environ[variable].split(",")]
    return list(itertools.takewhile(lambda entry: entry not in _NO_DEVICE, entries))


def _nvidia_devices() -> list[str]:
    # Each GPU has a line, which is followed by an indented line for each of its slices.
    sections = re.split(r"^GPU \d+", _output_of("nvidia-smi", "-L"), flags=re.MULTILINE)[1:]
    uuids = [re.findall(r"UUID: ([^)\s]+)", section) for section in sections]
    if all(len(of_gpu) <= 1 for of_gpu in uuids):
        return [str(number) for number in range(len(sections))]
    # A GPU that is divided can be used only by its slices, and these have no numbers.
    return [uuid for of_gpu in uuids for uuid in of_gpu[1:] or of_gpu]


def _amd_devices() -> list[str]:
    numbers = re.findall(r"^GPU\[(\d+)\]", _output_of("rocm-smi", "--showid"), re.MULTILINE)
    return list(dict.fromkeys(numbers))


def _output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=_TOOL_TIMEOUT).stdout
    except FileNotFoundError:
        return ""
    except subprocess.TimeoutExpired:
        raise InputError(
            f"{command[0]} does not answer, so a GPU may be broken; name the others in CUDA_VISIBLE_DEVICES"
        ) from None
