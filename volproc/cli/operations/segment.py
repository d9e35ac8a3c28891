"""`volproc segment`, and the flags that it shares with `preview` and `flows`."""

from __future__ import annotations

import contextlib
import inspect
import json
from typing import Any

import click

import volproc as vp
from volproc.cli.options import (
    FLOATS,
    INTS,
    each_option,
    gathered,
    open_source,
    source_options,
    storage_options,
)
from volproc.cli.running import Runner, run_options
from volproc.errors import InputError

_JSON_SPELLING = {"True": "true", "False": "false", "None": "null"}


def parse_option(text: str) -> tuple[str, Any]:
    """Return the name and value in NAME=VALUE. The value is read as JSON, else as a list, else as text."""
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise ValueError(f"{text!r} is not NAME=VALUE, such as cellprob_threshold=-1.")
    as_list = f"[{value.strip('()')}]"  # for 1,99 and (1,99)
    for candidate in (value, as_list):
        with contextlib.suppress(ValueError):
            return name, _from_json(candidate)
    words = [_parse_word(word.strip()) for word in value.split(",")]  # for GFP,DAPI
    return name, words if len(words) > 1 else value


def _from_json(text: str) -> Any:
    return json.loads(_JSON_SPELLING.get(text, text))


def _parse_word(word: str) -> Any:
    with contextlib.suppress(ValueError):
        return _from_json(word)
    return word


def make_cellpose(flags: dict[str, Any]) -> Any:
    eval_options = dict(flags.get("eval", ()))
    for name in ("model", "diameter", "gpu"):
        if name in eval_options:
            raise InputError(f"--eval cannot set {name}; use --weights, --diameter or --gpu")
    if "method" in flags:
        eval_options["method"] = flags["method"]
    return vp.Cellpose(flags.get("weights"), flags.get("diameter"), flags.get("gpu"), **eval_options)


def _make_follow_flows(flags: dict[str, Any]) -> Any:
    options = dict(flags.get("eval", ()))
    known = inspect.signature(vp.FollowFlows).parameters
    for name in options:
        if name not in known:
            raise InputError(f"--model follow-flows has no option {name!r}; it has {', '.join(known)}")
    return vp.FollowFlows(**options)


def _make_mutex_watershed(flags: dict[str, Any]) -> Any:
    if "offsets" not in flags:
        raise InputError('--model mutex-watershed needs --offsets, such as "1,0,0 0,1,0 0,0,1"')
    return vp.MutexWatershed(**flags)


def _steps(text: str) -> list[Any]:
    """Return the steps in a text such as "1,0,0 0,1,0"."""
    return [INTS.convert(step, None, None) for step in text.split()]


def _make_threshold(flags: dict[str, Any]) -> Any:
    return vp.Threshold(**flags)


def _make_watershed(flags: dict[str, Any]) -> Any:
    if "diameter" not in flags:
        raise InputError("--model watershed needs --diameter: the width of an object, in voxels along x")
    return vp.Watershed(**flags)


# The choices of --model. Each has the function that makes the model, and the flags that this function takes.
MODELS = {
    "follow-flows": (_make_follow_flows, ("eval",)),
    "cellpose": (make_cellpose, ("weights", "diameter", "gpu", "method", "eval")),
    "mutex-watershed": (_make_mutex_watershed, ("offsets", "bias", "strides")),
    "threshold": (_make_threshold, ("threshold", "connectivity")),
    "watershed": (_make_watershed, ("diameter", "threshold")),
}


def _make_model(choice: str, flags: dict[str, Any]) -> Any:
    """Return the model that `--model` and the model's own flags describe."""
    make, known_flags = MODELS[choice]
    for name in flags:
        if name not in known_flags:
            takes = ", ".join(f"--{flag}" for flag in known_flags)
            raise InputError(f"--{name} has no effect with --model {choice}, which takes {takes}")
    return make(flags)


def _segment_arguments(model: str, sweep: Any = (), **given: Any) -> dict[str, Any]:
    """Return the flags that were given as keyword arguments for `vp.segment` or `vp.preview`."""
    all_model_flags = {name for _, names in MODELS.values() for name in names}
    model_flags = {name: value for name, value in given.items() if name in all_model_flags}
    arguments = {name: value for name, value in given.items() if name not in all_model_flags}
    if sweep:
        arguments["sweep"] = {
            name: values if isinstance(values, list) else [values] for name, values in sweep
        }
        if model == "watershed" and arguments["sweep"].get("diameter"):  # it cannot be made without one
            model_flags.setdefault("diameter", arguments["sweep"]["diameter"][0])
    arguments["model"] = _make_model(model, model_flags)
    if "min_iou" in given:
        default_rules = arguments["model"].merge_rules(voxel_size=(1, 1, 1), halo=(1, 1, 1))
        if given.get("merge", default_rules.merge) == "any":
            raise InputError("--min-iou has no effect when any shared voxel merges; add --merge best")
    return arguments


WEIGHTS = click.Option(
    ["--weights"], metavar="NAME|PATH", help="Cellpose's pretrained model, or a file of weights."
)
DIAMETER = click.Option(["--diameter"], type=float, help="The diameter of an object, in voxels along x.")
GPU = click.Option(["--gpu/--no-gpu"], default=None, help="Whether Cellpose must run on a GPU.")
EVAL = click.Option(
    ["--eval"], type=parse_option, multiple=True, metavar="NAME=VALUE", help="A Cellpose option; repeatable."
)
MASK = click.Option(["--mask"], metavar="PATH", help="A foreground mask, of any resolution.")
_SWEEP = click.Option(
    ["--sweep"],
    type=parse_option,
    multiple=True,
    metavar="NAME=A,B,...",
    help="Try these values of an option of the model; repeatable.",
)
_FLAGS = (
    click.Option(["--model"], type=click.Choice(list(MODELS)), required=True, help="What labels a block."),
    WEIGHTS,
    DIAMETER,
    click.Option(["--threshold"], type=float, help="Foreground is above this value.  [default: automatic]"),
    click.Option(
        ["--connectivity"], type=int, help="For threshold: 1 faces, 2 edges, 3 corners.  [default: 1]"
    ),
    GPU,
    click.Option(
        ["--method"],
        type=click.Choice(["flows", "blocks"]),
        help="Cellpose as on the whole volume, or on each block.  [default: flows]",
    ),
    EVAL,
    click.Option(["--offsets"], type=_steps, metavar='"Z,Y,X ..."', help="The offset of each affinity."),
    click.Option(["--bias"], type=FLOATS, help="Added to each affinity.  [default: -0.4, or -0.7 if long]"),
    click.Option(["--strides"], type=_steps, metavar='"Z,Y,X ..."', help="The stride of each affinity."),
    click.Option(["--block"], type=INTS, help="The block, in voxels."),
    click.Option(["--halo"], type=INTS, help="The halo, in voxels.  [default: one diameter]"),
    MASK,
    click.Option(["--merge"], type=click.Choice(["best", "any"]), help="How fragments join across a face."),
    click.Option(["--min-iou"], type=float, help="The overlap that a best match needs.  [default: 0.25]"),
    click.Option(
        ["--statistics"],
        type=click.Choice(["all", "image", "time"]),
        help="What shares an automatic threshold or range: all images, each image, or each time point.  "
        "[default: all]",
    ),
    click.Option(["--min-size"], type=int, help="Drop objects of fewer voxels."),
)

# A command with one of these decorators gets the argument `segmenting`, which `_segment_arguments` makes.
segment_options = gathered("segmenting", _segment_arguments, *_FLAGS)
preview_options = gathered("segmenting", _segment_arguments, *_FLAGS, _SWEEP)


@click.command()
@click.argument("source", metavar="IN")
@click.argument("out", metavar="OUT")
@segment_options
@each_option
@source_options
@storage_options
@run_options
def segment(
    source: str,
    out: str,
    segmenting: dict[str, Any],
    each: bool,
    opening: dict[str, Any],
    storage: Any,
    runner: Runner,
) -> None:
    """Label the objects of a volume, or of many images."""
    runner(vp.segment(open_source(source, each, opening), out, storage=storage, **segmenting))
