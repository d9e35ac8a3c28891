import functools
import json
import re
import subprocess
import sys
from types import MappingProxyType

import numpy as np
import pytest
from scipy import special

from volproc.errors import InputError
from volproc.graph.recipe.comparison import differences
from volproc.graph.recipe.description import describe

PLAIN = """
import numpy as np
BY = 2
def inner(x):
    return x + 1
def f(x, k=3):
    return np.abs(inner(x)) * BY + k
"""


def described(source, tmp_path):
    path = tmp_path / f"code{len(list(tmp_path.iterdir()))}.py"
    path.write_text(source)
    exec(compile(source, path, "exec", dont_inherit=True), found := {"__name__": "__main__"})
    return describe({"fn": found["f"]})


@pytest.mark.parametrize(
    ("old", "new"),
    [("def f", "\n\n# a comment\ndef f"), ("k=3):\n", 'k: int = 3):\n    """Words."""\n'), (" * BY", "*BY")],
)
def test_comments_and_layout_are_no_change(tmp_path, old, new):
    assert described(PLAIN, tmp_path) == described(PLAIN.replace(old, new), tmp_path)


@pytest.mark.parametrize(
    ("old", "new"), [("BY = 2", "BY = 3"), ("x + 1", "x + 2"), ("k=3", "k=4"), ("abs", "sqrt")]
)
def test_code_globals_helpers_and_defaults_are_changes(tmp_path, old, new):
    assert differences(described(PLAIN, tmp_path), described(PLAIN.replace(old, new), tmp_path))


@pytest.mark.parametrize(
    "source",
    [
        "K = {}\ndef f(x): return x * K",
        "import functools\ndef g(x, k): return x * k\n"
        "f = functools.update_wrapper(functools.partial(g, k={}), g)",
        "import contextlib\nclass M:\n    @contextlib.ContextDecorator()\n"
        "    def __call__(s, x): return x * {}\nf = M()",
        "def f(x): return x * f.k\nf.k = {}",
        "import functools, types\nc = types.ModuleType('c')\nc.K = {}\nf = functools.partial(max, key=c)",
    ],
)
def test_parameters_count_wherever_they_are_kept_and_2_is_not_2_point_0(tmp_path, source):
    first, same, *others = (described(source.format(k), tmp_path) for k in (2, 2, 3, 2.0))
    assert not differences(first, same) and all(differences(first, other) for other in others)


def test_the_order_of_a_captured_dict_counts(tmp_path):
    source = "STEPS = dict({})\ndef f(x): return list(STEPS)"
    assert differences(*(described(source.format(steps), tmp_path) for steps in ("a=1, b=2", "b=2, a=1")))


def test_modules_that_a_function_imports_count_with_all_that_they_import(tmp_path, monkeypatch):
    (home := tmp_path / "lab_code").mkdir()
    for name, text in {"__init__": "", "helper": "from . import deep", "deep": "def k(): return 1"}.items():
        (home / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    source = "def f(x):\n    from lab_code import helper\n    return helper.deep.k()"
    before = described(source, tmp_path)
    (home / "deep.py").write_text("def k(): return 22")
    assert differences(before, described(source, tmp_path))
    __import__("lab_code.helper")
    (home / "deep.py").write_text("def k(): return 333")
    with pytest.raises(InputError, match="edited since it was imported"):
        described(source, tmp_path)


def test_moving_a_class_with_annotations_is_no_change(tmp_path):
    source = "class Options:\n    k: int = 2\ndef f(x): return x * Options.k"
    assert described(source, tmp_path) == described(f"# a comment\n{source}", tmp_path)


def test_the_annotations_that_release_0_1_0_stored_on_python_3_14_are_no_change():
    stored = {"members": {"k": 2, "__annotate_func__": {"code": "679d3c1ed90ddb2a"}}}
    assert not differences(stored, {"members": {"k": 2}})


def test_a_filled_cache_is_no_change():
    class Model:
        @functools.cached_property
        def weights(self):
            return 3

    before = describe({"model": (model := Model())})
    assert model.weights == 3 and describe({"model": model}) == before


def test_captured_values_count():
    def closure(value):
        return lambda x: x * value

    values = [1, 1.5, "a", "b", np.arange(3), np.arange(3.0), {"a": [1]}, functools.partial(max, 1), None]
    assert len({json.dumps(describe({"fn": closure(value)})) for value in values}) == len(values)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (np.sqrt, np.log),
        (special.erf, special.expit),
        (np.add.reduce, np.maximum.reduce),
        (np.frompyfunc(lambda x: x + 1, 1, 1), np.frompyfunc(lambda x: x + 2, 1, 1)),
        (re.compile("a"), re.compile("b")),
        (re.compile("a"), re.compile("a", re.IGNORECASE)),
        (MappingProxyType({"a": 1}), MappingProxyType({"a": 2})),
        ({"a": 1}.values(), {"a": 2}.values()),
        (memoryview(b"a"), memoryview(b"b")),
    ],
)
def test_objects_that_cannot_pickle_themselves_count_by_their_content(old, new):
    assert differences(describe({"fn": old}), describe({"fn": new}))
    assert not differences(describe({"fn": old}), describe({"fn": old}))


def test_a_ufunc_of_release_0_1_0_is_the_same_under_any_numpy():
    def stored(**state):
        return {"fn": {"type": "numpy.ufunc", "state": state}}

    assert not differences(stored(), describe({"fn": np.sqrt}))
    assert not differences(stored(__module__="numpy", __qualname__="sqrt"), describe({"fn": np.sqrt}))
    assert differences(stored(__qualname__="sqrt"), stored(__qualname__="log"))


def test_captured_text_and_passwords_stay_out():
    token = "hunter2"
    assert "hunter2" not in json.dumps(describe({"fn": lambda: token, "url": "mongodb://me:hunter2@host"}))


def test_a_recipe_is_the_same_in_every_process():
    code = (
        "import json; from volproc.graph.recipe.description import describe\n"
        "class Model:\n"
        "    def __init__(self): self.names, self.thing = {'a', 'b', 'c'}, object()\n"
        "    def __call__(self, x): return x in {'d', 'e', 'f'}\n"
        "print(json.dumps(describe({'model': Model()})))"
    )
    first, second = (subprocess.check_output([sys.executable, "-c", code]) for _ in range(2))
    assert first == second
