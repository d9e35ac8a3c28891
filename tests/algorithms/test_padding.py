import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.properties import examples
from volproc.algorithms.padding import MODES, read_padded

WIDTH = 12
axes = st.tuples(st.integers(1, 9), st.integers(-WIDTH, 9), st.integers(1, WIDTH - 8))


@examples(100)
@given(st.sampled_from(MODES), st.lists(axes, min_size=2, max_size=3))
def test_any_box_is_that_of_the_padded_volume(mode, axes):
    shape = [length for length, _, _ in axes]
    box = tuple(slice(start, start + size) for _, start, size in axes)
    data = np.random.default_rng(0).integers(0, 999, (2, *shape))
    padded = np.pad(data, [(0, 0)] + [(WIDTH, WIDTH)] * len(shape), mode)
    found = read_padded(lambda part: data[..., *part], box, shape, mode, [WIDTH] * len(shape))
    assert np.array_equal(found, padded[..., *(slice(s.start + WIDTH, s.stop + WIDTH) for s in box)])
