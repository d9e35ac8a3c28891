"""The geometry and the packing of flows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from volproc.algorithms.flows import packing
from volproc.algorithms.flows.resizing import Resizer
from volproc.algorithms.flows.tiling import AxisTiles, TileLayout, TileSettings

lengths = st.integers(1, 3000)
overlaps = st.floats(0, 0.6)


@pytest.mark.cellpose
@given(length=lengths, overlap=overlaps, augment=st.booleans(), size=st.sampled_from([64, 224, 256, 384]))
def test_tiles_and_their_weights_are_cellposes(length, overlap, augment, size):
    from cellpose import transforms

    from tests.networks import installed

    fixed_size = installed() == 4
    before, after, *_ = transforms.get_pad_yx(length, size, min_size=(size, size) if fixed_size else None)
    plane = np.zeros((1, before + length + after, size), np.float32)
    tiles, rows, columns, height, width = transforms.make_tiles(plane, size, augment, overlap)
    values = np.repeat(np.arange(len(tiles), dtype=np.float32) ** 2, tiles.shape[1])
    results = np.broadcast_to(values[:, None, None, None], (len(values), *tiles.shape[2:]))
    expected = transforms.average_tiles(results, rows, columns, height, width)[0, before : before + length, 0]

    axis = AxisTiles.of(length, TileSettings(size, overlap, augment, fixed_size))
    assert (axis.starts + before).tolist() == [start for start, _ in rows[:: tiles.shape[1]]]
    blended = np.zeros(length)
    for tile in range(len(axis.starts)):
        blended[axis.tile_span(tile)] += tile**2 * axis.weights[tile, axis.within_tile(tile)]
    np.testing.assert_allclose(blended, expected, rtol=1e-5, atol=1e-6)


@given(
    shape=st.tuples(lengths, lengths, lengths),
    settings=st.builds(TileSettings, st.sampled_from([224, 256]), overlaps, st.booleans(), st.booleans()),
    in_3d=st.booleans(),
)
def test_each_tile_and_plane_belongs_to_one_block_of_bounded_size(shape, settings, in_3d):
    layout = TileLayout(shape, settings, in_3d, max_voxels=60_000_000)
    assert np.prod(layout.block_shape) <= 60_000_000
    for axis, parts in zip(layout.axes, layout.parts, strict=True):
        assert [tile for part in parts for tile in part.tiles] == list(range(len(axis.starts)))
        tile_weights, plane_weights = np.zeros((2, axis.length))
        for part in parts:
            tile_weights[part.span] += part.tile_weights()
            plane_weights[part.span] += part.plane_weights()
            np.testing.assert_allclose(part.tile_weights()[part.is_exclusive()], 1, rtol=1e-5)
        np.testing.assert_allclose(tile_weights, 1, rtol=1e-5)
        assert (plane_weights == 1).all()


@pytest.mark.cellpose
@given(st.lists(st.integers(1, 40), min_size=4, max_size=4), st.data())
def test_a_box_is_resized_as_opencv_resizes_the_whole_plane(sides, data):
    import cv2

    plane = np.random.default_rng(0).random(sides[:2], np.float32)
    starts = [data.draw(st.integers(0, side - 1)) for side in sides[2:]]
    box = (slice(0, 1), *map(slice, starts, sides[2:]))
    resized = Resizer((1, *sides[:2]), (1, *sides[2:])).read(lambda part: plane[None, None, *part[1:]], box)
    np.testing.assert_allclose(resized[0], cv2.resize(plane, (sides[3], sides[2]))[None][box], atol=1e-5)


@given(
    chunk=st.tuples(st.just(1), st.integers(1, 7), st.integers(1, 12)),
    top=st.integers(0, 8),
    left=st.integers(0, 19),
    scale=st.sampled_from([1e-3, 1, 1e3]),
)
def test_packed_flows_come_back_within_half_a_step(chunk, top, left, scale):
    rng = np.random.default_rng(0)
    share = (scale * rng.normal(size=(3, 2, 9, 20))).astype(np.float32)
    is_coarse = rng.random(share.shape[1:]) < 0.3
    packed = share.copy()
    packing.pack(packed, is_coarse, 2**-9, 64, chunk, packed.view(np.uint32))

    wanted = np.s_[..., top:, left:]
    whole_chunks = packed.view(np.uint32)[..., top - top % chunk[1] :, left - left % chunk[2] :].copy()
    total = np.zeros_like(share[wanted])
    packing.add_unpacked(whole_chunks, 2**-9, chunk, total)
    assert (abs(total - share[wanted]) <= np.where(is_coarse, 2**-4, 2**-10)[wanted]).all()
