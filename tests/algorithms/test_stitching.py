import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from tests.properties import examples
from volproc.algorithms.stitching.blending import PlacedTile, Warp, blend_tiles
from volproc.algorithms.stitching.confidence import STATUSES, Match
from volproc.algorithms.stitching.correlation import correlate
from volproc.algorithms.stitching.overlaps import overlapping_pairs, pair_shifts
from volproc.algorithms.stitching.solve import solve_positions
from volproc.algorithms.stitching.warping import FieldSampler, displacements_at

RNG = st.integers(0, 2**32).map(np.random.default_rng)
NDIM = st.sampled_from([2, 3])
few = examples(20)


@few
@given(RNG, NDIM)
def test_all_overlapping_pairs_are_found(rng, ndim):
    begin = rng.integers(0, 30, (12, ndim))
    end = begin + rng.integers(1, 20, begin.shape)
    pairs = itertools.combinations(range(12), 2)
    expected = [[i, j] for i, j in pairs if (begin[i] < end[j]).all() and (begin[j] < end[i]).all()]
    assert overlapping_pairs(begin, end).tolist() == expected


@few
@given(RNG, NDIM)
def test_each_shift_gets_the_correlation_of_its_overlap(rng, ndim):
    a, b = (rng.normal(size=rng.integers(5, 10, ndim)) for _ in range(2))
    low, high = 2 - np.array(b.shape), np.array(a.shape) - 2
    shift = rng.integers(low, high + 1)
    begin, end = shift.clip(0), np.minimum(a.shape, shift + b.shape)
    here, there = a[tuple(map(slice, begin, end))], b[tuple(map(slice, begin - shift, end - shift))]
    score, count = (each[tuple(shift - low)] for each in correlate(a, b, low, high))
    assert (score, count) == pytest.approx((np.corrcoef(here.ravel(), there.ravel())[0, 1], here.size))


@few
@given(RNG, NDIM)
def test_a_field_sampler_samples_as_scipy_does(rng, ndim):
    data, begin = rng.random((2, *rng.integers(1, 9, ndim)), np.float32), rng.integers(0, 5, ndim)
    field = rng.uniform(-2, 2, (ndim, *rng.integers(1, 5, ndim))).astype(np.float32)
    own = [np.arange(n) + rng.uniform(0, 5) for n in rng.integers(1, 8, ndim)]
    nodes = [at / 2 - 1 for at in own]
    lattice = np.meshgrid(*nodes, indexing="ij")
    moves = [ndimage.map_coordinates(part, lattice, float, order=1, mode="nearest") for part in field]
    at = np.add(np.meshgrid(*own, indexing="ij"), moves)
    sampler = FieldSampler(field, nodes, own, np.array([[2.0] * ndim, [7.0] * ndim]))
    for order, (values, depths) in enumerate([sampler.nearest(data, begin), sampler.linear(data, begin)]):
        expected = [ndimage.map_coordinates(c, (at.T - begin).T, order=order, mode="nearest") for c in data]
        np.testing.assert_allclose(values, expected, atol=1e-5)
        np.testing.assert_allclose(depths, np.minimum(at - 2, 7 - at).clip(0).prod(0), atol=1e-4)
    low, high = sampler.bounds()
    assert ((low - 1e-6 <= at.T) & (high + 1e-6 >= at.T)).all()


def fused(tiles, begin, end, blend):
    out = np.zeros((1, *(end - begin)), np.float32)
    touching = [(t, a) for t, a in tiles if ((t.bounds()[0] < end) & (t.bounds()[1] > begin)).all()]
    parts = [(t, lambda b, e, a=a: a[(None, *map(slice, b, e))]) for t, a in touching]
    blend_tiles(parts, begin, out, blend, labels=False)
    return out[0]


def random_tile(rng, ndim, warped):
    shape, mesh = rng.integers(12, 20, ndim), rng.uniform(-1, 1, (ndim, *[2] * ndim)).astype(np.float32)
    warp = Warp(mesh, shape, np.ones(ndim), np.zeros(ndim)) if warped else None
    return PlacedTile(shape, rng.integers(8, 40, ndim) / 4, warp), rng.random(shape, np.float32)


@few
@given(RNG, NDIM, st.sampled_from(["feather", "max", "nearest"]))
def test_a_block_is_the_same_part_of_the_whole_blend(rng, ndim, blend):
    tiles = [random_tile(rng, ndim, warped) for warped in (False, True, False, True)]
    begin = rng.integers(0, 20, ndim)
    end = begin + rng.integers(1, 12, ndim)
    whole = fused(tiles, np.zeros(ndim, int), np.full(ndim, 32), blend)
    np.testing.assert_array_equal(fused(tiles, begin, end, blend), whole[tuple(map(slice, begin, end))])


@few
@given(RNG, NDIM)
def test_a_warped_tile_is_fused_where_its_mesh_puts_it(rng, ndim):
    tile, _ = random_tile(rng, ndim, warped=True)
    ramps = np.indices(tile.shape, np.float32)
    own = (
        np.stack(
            [fused([(tile, 1 + r)], np.zeros(ndim, int), np.full(ndim, 32), "feather") for r in ramps], -1
        )
        - 1
    )
    inner = ((own > 0) & (own < tile.shape - 1)).all(-1)
    placed = tile.position + own[inner] + displacements_at(tile.warp.mesh, tile.shape, own[inner])
    errors = np.abs(placed - np.argwhere(inner))  # largest at the faces, where these steep meshes level off
    assert errors.mean() < 0.03 and errors.max() < 0.25


def grid_links(rng, rows, columns):
    stage = np.array(list(np.ndindex(rows, columns))) * 80.0
    shapes, truth = np.full(stage.shape, 100), stage + rng.uniform(-3, 3, stage.shape)
    pairs = overlapping_pairs(stage, stage + shapes)
    matches = [Match(shift, 0.9, 0.2, np.ones(2)) for shift in pair_shifts(truth, pairs)]
    return stage, shapes, truth, pairs, matches


@few
@given(RNG, st.integers(2, 4), st.integers(2, 4))
def test_any_one_confident_and_wrong_link_is_dropped(rng, rows, columns):
    stage, shapes, truth, pairs, matches = grid_links(rng, rows, columns)
    wrong = rng.integers(len(pairs))
    matches[wrong].shift[rng.integers(2)] += rng.choice([-1, 1]) * rng.uniform(14, 25)
    matches[wrong] = replace(matches[wrong], peak_ratio=0.1)
    positions, status = solve_positions(stage, shapes, pairs, matches, np.full(2, 3))
    assert [(i, STATUSES[s]) for i, s in enumerate(status) if s] == [(wrong, "inconsistent")]
    np.testing.assert_allclose(positions - positions[0], truth - truth[0], atol=1e-6)


def test_a_corner_alone_moves_no_tile():
    stage, shapes, _, pairs, matches = grid_links(np.random.default_rng(0), 2, 2)
    matches[:2] = [replace(match, score=0) for match in matches[:2]]  # from tile 0 to its two sides
    positions, status = solve_positions(stage, shapes, pairs, matches, np.full(2, 3))
    assert [STATUSES[s] for s in status[:3]] == ["empty", "empty", "ambiguous"]
    assert positions[0].tolist() == [0, 0]
