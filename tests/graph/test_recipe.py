import functools
import json
import subprocess
import sys

import numpy as np
import pytest

from volproc.graph.recipe import describe, differences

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


def test_captured_values_count():
    def closure(value):
        return lambda x: x * value

    values = [1, 1.5, "a", "b", np.arange(3), np.arange(3.0), {"a": [1]}, functools.partial(max, 1), None]
    assert len({json.dumps(describe({"fn": closure(value)})) for value in values}) == len(values)


def test_captured_text_and_passwords_stay_out():
    token = "hunter2"
    assert "hunter2" not in json.dumps(describe({"fn": lambda: token, "url": "mongodb://me:hunter2@host"}))


def test_a_recipe_is_the_same_in_every_process():
    code = (
        "import json; from volproc.graph.recipe import describe\n"
        "class Model:\n"
        "    def __init__(self): self.names, self.thing = {'a', 'b', 'c'}, object()\n"
        "    def __call__(self, x): return x in {'d', 'e', 'f'}\n"
        "print(json.dumps(describe({'model': Model()})))"
    )
    first, second = (subprocess.check_output([sys.executable, "-c", code]) for _ in range(2))
    assert first == second
