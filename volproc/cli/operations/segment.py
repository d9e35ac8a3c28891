"""`volproc segment`, and the flags that it shares with `preview`."""

from __future__ import annotations

import json
from typing import Any

import click

from volproc.cli.options import INTS, gathered, source_options, storage_options
from volproc.cli.running import run_options
from volproc.errors import InputError

# The flags that each model takes.
_MODELS = {
    "cellpose": ("weights", "diameter", "gpu", "eval"),
    "threshold": ("threshold", "connectivity"),
    "watershed": ("diameter", "threshold"),
}


def _eval_option(text: str) -> tuple[str, Any]:
    """A name and its value, which is read as JSON if it can be, in Python's spelling too."""
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise ValueError(f"{text!r} is not NAME=VALUE, such as cellprob_threshold=-1.")
    spelled = {"True": "true", "False": "false", "None": "null"}.get(value, value)
    for form in (spelled, f"[{spelled.strip('()')}]"):
        try:
            return name, json.loads(form)
        except ValueError:
            continue
    return name, value


def _model(model: str, **given: Any) -> Any:
    import volproc as vp

    if ignored := [name for name in given if name not in _MODELS[model]]:
        takes = ", ".join(f"--{name}" for name in _MODELS[model])
        raise InputError(f"--{ignored[0]} has no effect with --model {model}, which takes {takes}")
    if model == "threshold":
        return vp.Threshold(**given)
    if model == "watershed":
        if "diameter" not in given:
            raise InputError("--model watershed needs --diameter: that of an object, in voxels along x")
        return vp.Watershed(**given)
    options = dict(given.pop("eval", ()))
    if flagged := options.keys() & {"model", "diameter", "gpu"}:
        raise InputError(f"--eval cannot set {flagged.pop()}; use --weights, --diameter or --gpu")
    return vp.Cellpose(given.pop("weights", None), **given, **options)


def _segmenting(**given: Any) -> dict[str, Any]:
    flags = {"model", *(name for names in _MODELS.values() for name in names)}
    model = _model(**{name: value for name, value in given.items() if name in flags})
    if "min_iou" in given and given.get("merge", model.merge) != "best":
        raise InputError("--min-iou has no effect when any shared voxel merges; add --merge best")
    return {name: value for name, value in given.items() if name not in flags} | {"model": model}


# `segmenting`: keyword arguments for vp.segment or vp.preview.
segment_options = gathered(
    "segmenting",
    _segmenting,
    click.Option(["--model"], type=click.Choice(list(_MODELS)), required=True),
    click.Option(
        ["--weights"], metavar="NAME|PATH", help="Cellpose's pretrained model, or a file of weights."
    ),
    click.Option(["--diameter"], type=float, help="Of an object, in voxels along x."),
    click.Option(["--threshold"], type=float, help="Foreground is above it.  [default: automatic]"),
    click.Option(
        ["--connectivity"], type=int, help="For threshold: 1 faces, 2 edges, 3 corners.  [default: 1]"
    ),
    click.Option(["--gpu/--no-gpu"], default=None, help="Whether Cellpose must run on a GPU."),
    click.Option(
        ["--eval"],
        type=_eval_option,
        multiple=True,
        metavar="NAME=VALUE",
        help="A Cellpose option; repeatable.",
    ),
    click.Option(["--block"], type=INTS, help="The block, in voxels."),
    click.Option(["--halo"], type=INTS, help="The halo, in voxels.  [default: one diameter]"),
    click.Option(["--mask"], metavar="PATH", help="A foreground mask, of any resolution."),
    click.Option(["--merge"], type=click.Choice(["best", "any"]), help="How fragments join across a face."),
    click.Option(["--min-iou"], type=float, help="The overlap that a best match needs.  [default: 0.25]"),
    click.Option(["--min-size"], type=int, help="Drop objects of fewer voxels."),
)


@click.command()
@click.argument("source", metavar="IN")
@click.argument("out", metavar="OUT")
@segment_options
@source_options
@storage_options
@run_options
def segment(
    source: str, out: str, segmenting: dict[str, Any], opening: dict[str, Any], storage: Any, runner: Any
) -> None:
    """Label the objects of a volume."""
    import volproc as vp

    runner(vp.segment(vp.open(source, **opening), out, storage=storage, **segmenting))
