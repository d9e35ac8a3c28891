"""The interface of a model: what a new model can do with it, and what must stay as it is."""

import doctest
import inspect

import numpy as np
import pytest
from scipy import ndimage

import volproc as vp
from tests.segmented import segmented
from volproc.algorithms.segmentation.agglomeration import Adjacencies, agglomerate
from volproc.graph.recipe.description import describe
from volproc.graph.recipe.syntax import digest
from volproc.ops.segment.merging import MergeRules, concatenate
from volproc.ops.segment.models.base import Model
from volproc.ops.segment.models.cellpose import version3, version4


class Components(Model):
    """Labels the connected voxels that are not 0, and merges them by the given rules."""

    def __init__(self, rules):
        self.rules = rules

    def halo(self, voxel_size):
        return (2,) * len(voxel_size)

    def recipe(self):
        return {"model": "components"}

    def load(self, context):
        yield lambda patch: ndimage.label(patch.data)[0]

    def merge_rules(self, voxel_size, halo):
        return self.rules


class WideContacts(MergeRules):
    """Rules with an edge weight and a solver of their own: only a wide overlap joins two fragments."""

    def edges(self, store, block):
        return [
            {"block": table["block"], "a": table["a"], "b": table["b"], "weight": table["overlap"] - 8.5}
            for table in super().edges(store, block)
        ]

    def solve(self, fragments, edges):
        table = concatenate(edges, {"a": np.int32, "b": np.int32, "weight": float})
        links = Adjacencies(table["a"], table["b"], overlap=table["weight"], joins=table["weight"] > 0)
        return agglomerate(fragments["size"], fragments["first"], links, seen=None, min_size=self.min_size)


def test_the_model_in_the_docstring_of_the_base_class_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = [test for test in doctest.DocTestFinder().find(Model, globs={}) if test.examples]
    example.globs["__name__"] = "__main__"
    assert doctest.DocTestRunner().run(example).failed == 0


def test_a_model_can_bring_its_own_edges_and_solver():
    expected = np.zeros((8, 16), np.uint32)
    expected[0:3, 4:12] = 1
    expected[6, 4:8] = 2
    expected[6, 8:12] = 3
    found = segmented(expected > 0, model=Components(WideContacts(overlap_width=(2, 2))), block=8)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("width", [(0, 1), (1, 3)])
def test_blocks_are_never_compared_beyond_their_halo(width):
    rules = MergeRules(overlap_width=width)
    with pytest.raises(vp.InputError, match="from 1 up to the halo"):
        segmented(np.ones((8, 8), bool), model=Components(rules))


def test_the_adapters_for_cellpose_define_the_same_names():
    def interface(module):
        constants = {name for name in vars(module) if name.isupper() and not name.startswith("_")}
        functions = {
            f"{name}{inspect.signature(function)}"
            for name, function in inspect.getmembers(module, inspect.isfunction)
            if function.__module__ == module.__name__
        }
        return constants | functions

    assert interface(version3) == interface(version4)


def described_when_captured(model):
    return describe({"function": lambda image: model(image)})["function"]["uses"]["model"]


# The expected descriptions below are those that volproc 0.1.0 stored. Any other would make outputs stale.


def test_a_captured_threshold_is_described_as_in_the_first_release():
    assert described_when_captured(vp.Threshold()) == {
        "type": "volproc.Threshold",
        "state": {"connectivity": 1, "joins_by_faces": True, "threshold": None, "wants_threshold": True},
    }
    assert described_when_captured(vp.Threshold(5, 2)) == {
        "type": "volproc.Threshold",
        "state": {"connectivity": 2, "joins_by_faces": False, "threshold": 5.0, "wants_threshold": False},
    }


def test_a_captured_watershed_is_described_as_in_the_first_release():
    assert described_when_captured(vp.Watershed(7.5, 100)) == {
        "type": "volproc.Watershed",
        "state": {"diameter": 7.5, "threshold": 100.0, "wants_threshold": False},
    }


@pytest.mark.cellpose(version=3)
def test_a_captured_cellpose_is_described_as_in_the_first_release(monkeypatch):
    monkeypatch.setattr("cellpose.models.MODEL_DIR", "/weights")
    model = vp.Cellpose("nuclei", diameter=20, cellprob_threshold=-1, channels=[2, 1])
    assert described_when_captured(model) == {
        "type": "volproc.Cellpose",
        "state": {
            "_expected": 20.0,
            "_zoom": 0.85,
            "channels": [2, 1],
            "diameter": 20.0,
            "gpu": None,
            "invert": False,
            "lowhigh": None,
            "min_size": 15,
            "needs": "text 68ab84f7c6d0f578",
            "options": {"cellprob_threshold": -1},
            "percentiles": [1.0, 99.0],
            "prefers_gpu": True,
            "weights": {
                "type": "volproc.Weights",
                "state": {
                    "_checked": None,
                    "path": f"text {digest('/weights/nucleitorch_0')}",
                    "pretrained": "text ae0e7b77c1e38616",
                },
            },
        },
    }
