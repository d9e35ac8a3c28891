"""Changes of the user's code make a result stale, and what the code builds while it runs does not."""

import importlib
import json
import sys

import numpy as np
import pytest

import volproc as vp
from tests.runs import IMAGE, QUIET
from volproc.graph.recipe.comparison import DETAILS

IMPORTS = """
import collections, dataclasses, enum, functools, importlib, operator, sys, typing
import lab.config
from lab import config
"""
CONFIG = """
K = {K}
_K = {K}
UNUSED = {unused}
def divisor(): return _K
class Base: k = {K}
"""
# Each defines a function f that divides by K, which is also the value of config.K.
WAYS = {
    "a module handed to a helper": "def by(module): return module.K\ndef f(x): return x // by(config)",
    "getattr": "def f(x): return x // getattr(config, 'K')",
    "getattr of a submodule": "def f(x): return x // getattr(lab.config, 'K')",
    "a package handed to a helper": "def by(package): return package.config.K\ndef f(x): return x // by(lab)",
    "a module's __dict__": "def f(x): return x // config.__dict__['K']",
    "a module in a closure": "def make(c): return lambda x: x // vars(c)['K']\nf = make(config)",
    "a NamedTuple's method": "class P(typing.NamedTuple):\n a: int\n def by(self): return {K}\n"
    "p = P(1)\ndef f(x): return x // p.by()",
    "a slots dataclass's default": "@dataclasses.dataclass(slots=True)\nclass P:\n k: int = {K}\n"
    "def f(x): return x // P().k",
    "a default factory": "@dataclasses.dataclass\nclass P:\n"
    " k: int = dataclasses.field(default_factory=lambda: {K})\ndef f(x): return x // P().k",
    "a class method": "class P:\n @classmethod\n def by(cls): return {K}\ndef f(x): return x // P.by()",
    "a metaclass": "class M(type):\n k = {K}\nclass P(metaclass=M): pass\ndef f(x): return x // P.k",
    "a dict's attribute": "class P(dict): pass\np = P()\np.k = {K}\ndef f(x): return x // p.k",
    "a defaultdict": "p = collections.defaultdict(lambda: {K})\ndef f(x): return x // p['any']",
    "a StrEnum's method": "class P(enum.StrEnum):\n A = 'a'\n def by(self): return {K}\n"
    "p = P.A\ndef f(x): return x // p.by()",
    "singledispatch": "@functools.singledispatch\ndef by(x): return 1\n"
    "@by.register(int)\ndef _(x): return {K}\ndef f(x): return x // by(0)",
    "an import inside the function": "def f(x):\n from lab.config import K\n return x // K",
    "a module that is imported and handed on inside": "def f(x):\n import lab.config as c\n"
    " return x // getattr(c, 'K')",
    "importlib": "def f(x): return x // importlib.import_module('lab.config').K",
    "sys.modules": "def f(x): return x // sys.modules['lab.config'].K",
    "globals()": "k = {K}\ndef f(x): return x // globals()['k']",
    "eval": "k = {K}\ndef f(x): return eval('x // k')",
    "a private name of a module": "def by(c): return c._K\ndef f(x): return x // by(config)",
    "a module as a default": "def f(x, c=config): return x // c.K",
    "a module in a list": "c = [config]\ndef f(x): return x // c[0].K",
    "a module as an attribute": "class P:\n c = config\ndef f(x): return x // P.c.K",
    "a module under another name": "def f(x):\n c = config\n return x // c.K",
    "attrgetter": "by = operator.attrgetter('K')\ndef f(x): return x // by(config)",
    "a function of the module": "def f(x): return x // config.divisor()",
    "a base class in the module": "class P(config.Base): pass\ndef f(x): return x // P().k",
    "a property": "class P:\n @property\n def k(self): return {K}\ndef f(x): return x // P().k",
    "a property's setter": "class P:\n @property\n def k(self): return self.v\n @k.setter\n"
    " def k(self, v): self.v = v * {K}\ndef f(x):\n p = P()\n p.k = 1\n return x // p.k",
    "a static method": "class P:\n @staticmethod\n def by(): return {K}\ndef f(x): return x // P.by()",
    "a partial method": "class P:\n def times(self, k): return k\n by = functools.partialmethod(times, {K})\n"
    "def f(x): return x // P().by()",
    "a default of __init__": "class P:\n def __init__(self, k={K}): self.k = k\ndef f(x): return x // P().k",
    "__getattr__": "class P:\n def __getattr__(self, name): return {K}\ndef f(x): return x // P().k",
    "a dunder constant": "class P:\n __k__ = {K}\ndef f(x): return x // P.__k__",
    "a nested class": "class P:\n class Q:\n  k = {K}\ndef f(x): return x // P.Q.k",
    "an instance with slots": "class P:\n __slots__ = ('k',)\np = P()\np.k = {K}\ndef f(x): return x // p.k",
    "a NamedTuple's default": "class P(typing.NamedTuple):\n k: int = {K}\ndef f(x): return x // P().k",
    "a namedtuple's default": "P = collections.namedtuple('P', 'k', defaults=[{K}])\n"
    "def f(x): return x // P().k",
    "an IntEnum's value": "class P(enum.IntEnum):\n K = {K}\ndef f(x): return x // int(P.K)",
    "a function's attribute": "def by(): return by.k\nby.k = {K}\ndef f(x): return x // by()",
    "a decorator's argument": "def by(k):\n def wrap(g): return functools.wraps(g)(lambda x: g(x) // k)\n"
    " return wrap\n@by({K})\ndef f(x): return x",
    "a cached function": "@functools.cache\ndef by(): return {K}\ndef f(x): return x // by()",
}


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Return a function that runs a script as a new process would, and returns the script's result."""
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget_modules():
        sys.modules.pop("lab", None)
        sys.modules.pop("lab.config", None)
        importlib.invalidate_caches()

    def run(source, k, unused=0):
        (tmp_path / "lab/config.py").write_text(CONFIG.format(K=k, unused=unused))
        forget_modules()
        names = {"__name__": "__main__"}
        exec(IMPORTS + source.format(K=k), names)
        return vp.map_blocks(IMAGE, tmp_path / "out.zarr", fn=names["f"], block=64)

    yield run
    forget_modules()


@pytest.mark.parametrize("source", WAYS.values(), ids=WAYS)
def test_a_changed_value_makes_the_result_stale(script, source):
    vp.run(script(source, 2), **QUIET)
    assert vp.run(script(source, 2), **QUIET).computed == 0
    with pytest.raises(vp.StaleOutput):
        vp.run(script(source, 3), **QUIET)
    vp.run(result := script(source, 3), on_change="redo", **QUIET)
    assert np.array_equal(result.read(), IMAGE // 3)


def test_of_a_module_that_is_not_handed_on_only_the_used_attributes_count(script):
    source = "def f(x): return x // lab.config.K"
    vp.run(script(source, 2), **QUIET)
    assert vp.run(script(source, 2, unused=1), **QUIET).computed == 0


def test_a_recipe_without_details_is_compared_as_in_the_first_release(script, tmp_path):
    source = WAYS["getattr"]
    vp.run(script(source, 2), **QUIET)
    file = tmp_path / "out.zarr/zarr.json"
    stored = json.loads(file.read_text())
    del stored["attributes"]["volproc"]["recipe"]["map"][DETAILS]
    file.write_text(json.dumps(stored))
    assert vp.run(script(source, 2), **QUIET).computed == 0


def test_workers_refuse_a_module_that_the_script_has_changed(script):
    result = script(WAYS["getattr"], 2)
    sys.modules["lab.config"].K = 3
    with pytest.raises(vp.RunFailed, match="code differs from the driver's"):
        vp.run(result, workers=1, host="127.0.0.1", progress=False)


class LoadsOnFirstCall:
    def __init__(self, divisor):
        self.divisor = divisor
        self.network = None

    def __call__(self, voxels):
        if self.network is None:
            self.network = np.ones(3)
        return voxels // self.divisor


def test_state_that_a_callable_builds_is_no_change_but_a_later_edit_is(tmp_path):
    def divided(function, name="out.zarr"):
        return vp.map_blocks(IMAGE, tmp_path / name, fn=function, block=64)

    function = LoadsOnFirstCall(2)
    vp.run(divided(function), **QUIET)
    assert vp.run(divided(function), **QUIET).computed == 0
    vp.run(divided(function, "other.zarr"), **QUIET)
    assert vp.run(divided(LoadsOnFirstCall(2), "other.zarr"), **QUIET).computed == 0
    function.divisor = 3
    with pytest.raises(vp.StaleOutput, match="divisor"):
        vp.run(divided(function), **QUIET)
