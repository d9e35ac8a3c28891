import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage, spatial

import volproc as vp
from tasks import tiles_to_table
from tests.tiles import write_ome_zarr


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_each_nucleus_is_counted_once_where_it_lies(tmp_path, capsys, workers):
    rng = np.random.default_rng(0)
    lattice = np.array(list(itertools.product([14], range(12, 120, 20), range(12, 100, 20))))
    centres = lattice + rng.integers(-3, 4, lattice.shape)
    far = np.ones((30, 126, 156), bool)
    far[tuple(centres.T)] = False
    balls = ndimage.gaussian_filter((ndimage.distance_transform_edt(far) <= 5) * 400.0, 0.7)
    scene = 100 + balls + ndimage.gaussian_filter(rng.normal(0, 40, far.shape), 1)
    stage = np.array([(0, 0, 0), (0, 0, 60), (0, 50, 0), (0, 50, 60)])
    true = stage + np.array([(0, 0, 0), (2, 1, 3), (1, 4, 2), (2, 3, 5)])
    for index, (stated, at) in enumerate(zip(stage.tolist(), true, strict=True)):
        tile = scene[tuple(map(slice, at, np.add(at, (28, 72, 90))))].astype(np.uint16)
        write_ome_zarr(tmp_path / "tiles" / f"{index}.ome.zarr", tile, stated)

    out = tmp_path / "results"
    flags = ["--diameter", "10", "--background", "130", "--threshold", "300", "--workers", str(workers)]
    flags += ["--where", "centroid_x < 42"]
    for _ in range(2):
        tiles_to_table.main([str(tmp_path / "tiles"), str(out), *flags])
        assert f"{len(centres)} nuclei" in capsys.readouterr().out

    table = pd.read_csv(out / "nuclei.csv")
    found = table[["centroid_z", "centroid_y", "centroid_x"]] - vp.Layout(out / "layout.json").positions[0]
    assert spatial.KDTree(found).query(centres)[0].max() < 0.2
    assert table.voxels.between(400, 600).all() and table.mean_intensity.between(400, 500).all()
    left = set(table.label[table.centroid_x < 42])
    assert len(left) == 12 and set(np.unique(vp.open(out / "selected.ome.zarr").read())) == {0, *left}
    assert {int(path.name.split(":")[0]) for path in (out / "meshes").glob("*:0")} == left
    mask = vp.open(out / "mask.ome.zarr")
    assert mask.voxel_size == (4, 4, 4) and not mask[:, :, -8:].any()
