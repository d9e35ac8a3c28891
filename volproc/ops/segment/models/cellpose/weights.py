"""Finding, fetching, checking and loading the weights of the installed Cellpose."""

from __future__ import annotations

import functools
import importlib.metadata
import inspect
import logging
import os
import ssl
from typing import Any

from volproc.errors import InputError
from volproc.storage.fs.atomic import file_digest

log = logging.getLogger("volproc")
_USUAL_DIAMETER, _PRETRAINED_DIAMETERS = 30.0, {"nuclei": 17.0}
_INSTALL = "install the extra `cellpose` of volproc, or run: pip install 'cellpose>=3.1,<5'"


@functools.cache
def major_version() -> int:
    """3 or 4, without the seconds that importing torch takes."""
    try:
        version = importlib.metadata.version("cellpose")
    except importlib.metadata.PackageNotFoundError:
        raise InputError(f"Cellpose is not installed: {_INSTALL}") from None
    if not version.startswith(("3.", "4.")) or version.startswith("3.0."):
        raise InputError(f"volproc cannot use Cellpose {version}: {_INSTALL}")
    return int(version[0])


def library() -> Any:
    """`cellpose.models`."""
    # Version 4 warns on import about an optional network; whoever asks for that one gets an error later.
    chatty = logging.getLogger("cellpose.vit")
    chatty.setLevel(logging.ERROR)
    try:
        from cellpose import models
    except (ImportError, OSError, RuntimeError) as error:  # the last: a torchvision built for another torch
        raise InputError(f"Cellpose cannot be imported ({error}): {_INSTALL}") from None
    return models


class Weights:
    """A file of weights. Cellpose itself answers a wrong name or path by loading its default."""

    def __init__(self, model: str | os.PathLike[str] | None) -> None:
        if not isinstance(model, str | os.PathLike | None):
            raise InputError(f"model must be the name of a Cellpose model or a path, not {model!r}")
        self.pretrained: str | None = None  # the name, for one of Cellpose's own
        self._checked: str | None = None  # the digest that the run was planned with
        self.path = os.path.abspath(os.path.expanduser(model or ""))
        if os.path.isfile(self.path):
            return
        models = library()
        default = inspect.signature(models.CellposeModel).parameters["pretrained_model"].default or "cyto3"
        name = default if model is None else os.fspath(model)
        suffix = "torch_0" if major_version() == 3 and name in ("cyto", "cyto2", "nuclei") else ""
        self.path = os.path.abspath(os.path.join(models.MODEL_DIR, name + suffix))
        if name in models.MODEL_NAMES:
            self.pretrained = name
        elif name not in models.get_user_models() or not os.path.isfile(self.path):
            known = ", ".join(dict.fromkeys(models.MODEL_NAMES + models.get_user_models()))
            raise InputError(
                f"{name!r} is neither a file of weights nor a model of Cellpose {major_version()} ({known})"
            )

    def digest(self) -> str:
        """What stands for the weights in a recipe: their content, wherever they lie."""
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            if self.pretrained:
                return f"{self.pretrained}, not fetched yet"
            raise InputError(f"the Cellpose weights {self.path} are gone; put them back") from None
        return _digest(self.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def diameters(self) -> tuple[float, float]:
        """That which Cellpose expects when it is given none, and that which it resizes objects to."""
        if self.pretrained or major_version() == 4:
            return (_PRETRAINED_DIAMETERS.get(str(self.pretrained), _USUAL_DIAMETER),) * 2
        state = self._read()
        trained, resized = (float(state.get(key, _USUAL_DIAMETER)) for key in ("diam_labels", "diam_mean"))
        return trained, resized

    def fetch(self) -> None:
        """Download them if need be, check that they suit this Cellpose, and note their digest."""
        if self.pretrained and not os.path.exists(self.path):
            self._download(self.pretrained)
        digest = self.digest()
        if digest != self._checked:
            self._read()
            self._checked = digest

    def load(self, device: Any, **options: Any) -> Any:
        """A `CellposeModel` with these weights."""
        if not os.path.isfile(self.path):
            raise InputError(f"the Cellpose weights {self.path} are not there; every worker must see them")
        if self._checked not in (None, self.digest()):
            raise InputError(f"the Cellpose weights {self.path} have changed since the run began")
        # Version 3 knows the scale of its own models by their names.
        named = self.pretrained and major_version() == 3
        choice = {"model_type": self.pretrained} if named else {"pretrained_model": self.path}
        if major_version() == 3:
            options["mkldnn"] = False  # with it, Cellpose copies the whole network for each batch
        model = library().CellposeModel(gpu=device.type != "cpu", device=device, **choice, **options)
        if major_version() == 3 and device.type == "cpu":
            import torch

            model.net.to(memory_format=torch.channels_last)  # CPU convolutions are quickest in it
        if not self.pretrained:
            # Cellpose leaves random whatever the file does not hold.
            stored = {key.removeprefix("module.") if major_version() == 4 else key for key in self._read()}
            missing = [key for key, p in model.net.named_parameters() if p.ndim > 1 and key not in stored]
            if missing:
                raise InputError(f"{self.path} is for another network: it has no weights for {missing[0]}")
        return model

    def _download(self, name: str) -> None:
        models = library()
        log.warning("fetching the Cellpose model %s to %s", name, self.path)
        verifying = ssl._create_default_https_context
        try:
            (getattr(models, "model_path", None) or models.cache_model_path)(name)
        except OSError as error:
            raise InputError(
                f"the Cellpose model {name} could not be fetched ({error}). "
                f"Copy it to {self.path}, or give the path of weights as the model"
            ) from None
        finally:
            # Cellpose's download turns certificate checks off for the whole process.
            ssl._create_default_https_context = verifying

    def _read(self) -> dict[str, Any]:
        major = major_version()
        try:
            import torch

            state = dict(torch.load(self.path, map_location="cpu", weights_only=True, mmap=major == 4))
        except ImportError as error:
            raise InputError(f"Cellpose cannot run ({error}): {_INSTALL}") from None
        except Exception as error:  # torch raises many kinds, with advice that does not apply
            advice = "delete it, and it is fetched again" if self.pretrained else "is it whole?"
            raise InputError(
                f"{self.path} cannot be read as Cellpose weights ({type(error).__name__}): {advice}"
            ) from None
        made_for = 4 if "W2" in state else 3 if "output.2.weight" in state else None
        if made_for is None:
            raise InputError(f"{self.path} does not hold the standard network of Cellpose 3 or 4")
        if made_for != major:
            raise InputError(
                f"{self.path} is for Cellpose {made_for}, but version {major} is installed: "
                f"run pip install 'cellpose=={made_for}.*'"
            )
        return state


@functools.cache
def _digest(path: str, *stamp: int) -> str:
    """The stamp keys the cache: weights can be a gigabyte, and a run asks often."""
    return file_digest(path)
