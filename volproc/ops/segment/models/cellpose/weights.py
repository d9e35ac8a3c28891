"""Finding, downloading, checking and loading the weights of the installed Cellpose."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import logging
import os
import ssl
from typing import Any

from volproc.errors import InputError
from volproc.ops.segment.models.cellpose.facts import NetworkFacts
from volproc.ops.segment.models.cellpose.installed import (
    ADAPTERS,
    HOW_TO_INSTALL,
    adapter,
    cellpose_models,
    major_version,
)
from volproc.storage.fs.atomic import file_digest

log = logging.getLogger("volproc")


class Weights:
    """A file of weights, given by its path or by the name of a model.

    volproc finds and checks the file itself, because Cellpose silently loads its default model when it is
    given a wrong name or path.
    """

    def __init__(self, model: str | os.PathLike[str] | None) -> None:
        if not isinstance(model, str | os.PathLike | None):
            raise InputError(f"model must be the name of a Cellpose model or a path, not {model!r}")
        # These attributes are part of the recipe of any function that captures the model: keep their names.
        self.path = os.path.abspath(os.path.expanduser(model or ""))
        self.pretrained: str | None = None  # the model's name, if it is one of Cellpose's own
        self._checked: str | None = None  # the digest of the file that `fetch` checked for this run
        if not os.path.isfile(self.path):
            self._find_by_name(_default_name() if model is None else os.fspath(model))

    def digest(self) -> str:
        """Return what stands for the weights in a recipe. It depends on their content, not on their path."""
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            if self.pretrained:
                return f"{self.pretrained}, not fetched yet"
            raise InputError(f"the Cellpose weights {self.path} are gone; put them back") from None
        return _cached_digest(self.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def diameters(self) -> tuple[float, float]:
        """Return the default diameter of objects, and the diameter that Cellpose resizes them to."""
        return adapter().diameters(self.pretrained, self._read_state)

    @functools.cached_property
    def facts(self) -> NetworkFacts:
        """What the file says of its network. Until a pretrained model is fetched, its name has to do."""
        is_to_be_fetched = self.pretrained and not os.path.exists(self.path)
        return adapter().facts(self.pretrained, self.path, {} if is_to_be_fetched else self._read_state())

    def fetch(self) -> None:
        """Download the weights if need be, check that they suit this Cellpose, and remember their digest."""
        if self.pretrained and not os.path.exists(self.path):
            self._download(self.pretrained)
        digest = self.digest()
        if digest != self._checked:
            self.facts = adapter().facts(self.pretrained, self.path, self._read_state())
            self._checked = digest

    def load(self, device: Any, use_bfloat16: bool = False) -> Any:
        """Return a `CellposeModel` on a torch device, from the very file that `fetch` checked."""
        self._require_checked_file()
        model_class = cellpose_models().CellposeModel
        network = adapter().build_network(model_class, self.path, self.facts, device, use_bfloat16)
        self._require_checked_file()  # it may have been replaced while it was read
        if not self.pretrained:
            self._check_all_layers_filled(network)
        return network

    def _find_by_name(self, name: str) -> None:
        """Set the path to that of a pretrained model, or of one that the user has added to Cellpose."""
        models = cellpose_models()
        self.path = os.path.abspath(os.path.join(models.MODEL_DIR, adapter().weights_file_name(name)))
        if name in models.MODEL_NAMES:
            self.pretrained = name
        elif name not in models.get_user_models() or not os.path.isfile(self.path):
            known = ", ".join(dict.fromkeys(models.MODEL_NAMES + models.get_user_models()))
            raise InputError(
                f"{name!r} is neither a file of weights nor a model of Cellpose {major_version()} ({known})"
            )

    def _download(self, name: str) -> None:
        models = cellpose_models()
        log.warning("fetching the Cellpose model %s to %s", name, self.path)
        download = getattr(models, "model_path", None) or models.cache_model_path  # its name varies
        verifying_context = ssl._create_default_https_context
        try:
            with contextlib.redirect_stderr(io.StringIO()):  # its progress bar has no switch
                download(name)
        except OSError as error:
            raise InputError(
                f"the Cellpose model {name} could not be fetched ({error}). "
                f"Copy it to {self.path}, or give the path of weights as the model"
            ) from None
        finally:
            # Cellpose's download turns certificate checks off for the whole process.
            ssl._create_default_https_context = verifying_context

    def _read_state(self) -> dict[str, Any]:
        """Return the tensors in the file, by name. Raise `InputError` unless they suit this Cellpose."""
        mmap = adapter().MAP_WEIGHTS
        try:
            import torch

            state = dict(torch.load(self.path, map_location="cpu", weights_only=True, mmap=mmap))
        except ImportError as error:
            raise InputError(f"Cellpose cannot run ({error}): {HOW_TO_INSTALL}") from None
        except Exception as error:  # torch raises many kinds of error, with advice that does not apply here
            advice = "delete it, and it is fetched again" if self.pretrained else "is it whole?"
            raise InputError(
                f"{self.path} cannot be read as Cellpose weights ({type(error).__name__}): {advice}"
            ) from None

        made_for = next((major for major, module in ADAPTERS.items() if module.MARKER_KEY in state), None)
        if made_for is None:
            raise InputError(f"{self.path} does not hold the standard network of Cellpose 3 or 4")
        if made_for != major_version():
            raise InputError(
                f"{self.path} is for Cellpose {made_for}, but version {major_version()} is installed: "
                f"run pip install 'cellpose=={made_for}.*'"
            )
        return state

    def _require_checked_file(self) -> None:
        if not os.path.isfile(self.path):
            raise InputError(f"the Cellpose weights {self.path} are not there; every worker must see them")
        if self._checked not in (None, self.digest()):
            raise InputError(f"the Cellpose weights {self.path} have changed since the run began")

    def _check_all_layers_filled(self, network: Any) -> None:
        """Raise `InputError` if the file lacks a layer, which Cellpose would leave with random weights."""
        filled = {adapter().parameter_name(key) for key in self._read_state()}
        for name, parameter in network.net.named_parameters():
            if parameter.ndim > 1 and name not in filled:
                raise InputError(f"{self.path} is for another network: it has no weights for {name}")


def _default_name() -> str:
    """Return the name of the model that the installed Cellpose uses by default."""
    parameters = inspect.signature(cellpose_models().CellposeModel).parameters
    return parameters["pretrained_model"].default or "cyto3"  # version 3 names none in its signature


@functools.cache
def _cached_digest(path: str, *size_and_times: int) -> str:
    """Return a file's digest. It is cached, since weights can be a gigabyte and a run asks often."""
    return file_digest(path)
