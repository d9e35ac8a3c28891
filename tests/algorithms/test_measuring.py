import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from volproc.algorithms import measuring


@given(st.integers(0, 99), st.integers(1, 5), st.integers(1, 9))
def test_merged_blocks_tally_like_the_whole(seed, rows, columns):
    random = np.random.default_rng(seed)
    labels = random.choice(np.array([0, 3, 2**63, 2**64 - 2, 2**64 - 1], np.uint64), (5, 9))
    image = random.normal(size=(2, 5, 9))
    boxes = [np.s_[y : y + rows, x : x + columns] for y in range(0, 5, rows) for x in range(0, 9, columns)]
    parts = [measuring.tally_block(labels[y, x], (y.start, x.start), 0, image[:, y, x]) for y, x in boxes]
    found = measuring.merge_tallies(parts)
    assert found["label"].tolist() == sorted(set(labels.ravel().tolist()) - {0})
    for row, label in enumerate(found["label"]):
        points, values = np.argwhere(labels == label), image[:, labels == label]
        expected = {
            "voxels": len(points),
            "moment": points.sum(0),
            "start": points.min(0),
            "stop": points.max(0) + 1,
            "sum": values.sum(1),
            "min": values.min(1),
            "max": values.max(1),
            "spread": values.var(1) * len(points),
        }
        for key, value in expected.items():
            np.testing.assert_allclose(found[key][row], value, atol=1e-12, err_msg=key)


def test_rows_are_merged_as_they_come(monkeypatch):
    sizes, concatenate = [], measuring.concatenate
    monkeypatch.setattr(measuring, "_BATCH_ROWS", 100)
    monkeypatch.setattr(
        measuring, "concatenate", lambda batch: sizes.append(len(batch)) or concatenate(batch)
    )
    found = measuring.merge_tallies(measuring.tally_block(np.array([[1, 2, 2]]), (y, 0)) for y in range(200))
    assert found["voxels"].tolist() == [200, 400]
    assert max(sizes) < 10


def test_a_small_spread_about_a_huge_mean_is_not_lost():
    image = 1e9 + np.random.default_rng(0).normal(0, 0.01, (1, 4, 50))
    parts = [measuring.tally_block(np.ones((1, 50), int), (y, 0), 0, image[:, y : y + 1]) for y in range(4)]
    assert measuring.merge_tallies(parts)["spread"][0, 0] / 200 == pytest.approx(image.var(), rel=1e-4)
