"""Every public function and class has a full numpydoc docstring, and its examples run."""

import doctest
import inspect
import re

import pytest

import volproc as vp
from volproc import compat

NEED_CELLPOSE = {"Cellpose", "flows", "distributed_eval", "process_block"}
MADE_BY_VOLPROC = (vp.Volume, vp.Collection, vp.Table, vp.Meshes)  # users never call these classes


def public_objects():
    for module in (vp, compat):
        for name in module.__all__:
            if callable(thing := getattr(module, name)):
                marks = [pytest.mark.cellpose(version=3)] if name in NEED_CELLPOSE else []
                yield pytest.param(thing, id=name, marks=marks)


def sections(thing):
    """The text under each heading of a docstring."""
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(thing), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def documented_parameters(thing):
    lines = sections(thing).get("Parameters", "").splitlines()
    headings = [line.partition(":")[0] for line in lines if line and not line.startswith(" ")]
    return {name.strip(" *") for heading in headings for name in heading.split(",")}


@pytest.mark.parametrize("thing", list(public_objects()))
def test_a_docstring_explains_each_parameter_and_the_result(thing):
    is_error = inspect.isclass(thing) and issubclass(thing, Exception)
    if not is_error and thing not in MADE_BY_VOLPROC:
        assert documented_parameters(thing) == set(inspect.signature(thing).parameters)
    if inspect.isfunction(thing):
        assert "Returns" in sections(thing)
    assert ">>>" in sections(thing).get("Examples", "")


@pytest.mark.parametrize("thing", list(public_objects()))
def test_the_examples_of_a_docstring_run(thing, tmp_path, monkeypatch):
    """Each example starts in an empty folder, with nothing imported. Those of a class's members run too."""
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for number, example in enumerate(doctest.DocTestFinder().find(thing, globs={"__name__": "__main__"})):
        folder = tmp_path / str(number)
        folder.mkdir()
        monkeypatch.chdir(folder)
        runner.run(example)
    assert runner.tries > 0
    assert runner.failures == 0
