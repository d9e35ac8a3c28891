import numpy as np
import pytest

import volproc as vp
from tests.scaled import made, noise


def test_a_volume_serves_numpy_and_dask(tmp_path):
    voxels = noise((2, 6, 9, 8))
    copy = vp.convert(vp.open(voxels, axes="czyx"), tmp_path / "copy.ome.zarr")
    assert copy.ndim == 4
    with pytest.raises(vp.InputError, match=r"vp\.run"):
        copy.to_dask()
    np.testing.assert_array_equal(np.asarray(made(copy)), voxels)
    lazy = vp.open(copy, roi=np.s_[1:, :, 2:]).to_dask()
    assert lazy.chunks[0] == (1, 1)
    np.testing.assert_array_equal(lazy[::-1, 2, [3, 1]].compute(), voxels[:, 1:, :, 2:][::-1, 2][:, [3, 1]])
