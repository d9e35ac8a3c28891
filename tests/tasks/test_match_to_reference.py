import numpy as np

import volproc as vp
from tasks import match_to_reference
from tests.scaled import run


def test_each_crop_is_scored_on_its_own_grid(tmp_path, capsys):
    probability = np.full((10, 10, 10), 0.1, np.float32)
    probability[:, :, 5:] = 0.9  # from x = 38 nm on
    volumes = {"mito.zarr": vp.open(probability, voxel_size=8, translation=2, unit="nm")}
    for name, first in [("a", 4), ("b", 6)]:
        truth = np.zeros((6, 6, 8), np.uint8)
        truth[..., first:] = 1
        volumes[f"{name}/truth.zarr"] = vp.open(truth, voxel_size=0.004, translation=0.024, unit="um")
    run([vp.convert(volume, tmp_path / name) for name, volume in volumes.items()])
    prediction, *crops = (str(tmp_path / name) for name in volumes)
    match_to_reference.main(
        [prediction, str(tmp_path / "out"), *crops, "--threshold", "0.5", "--workers", "0"]
    )
    assert capsys.readouterr().out.split() == ["a_truth", "1.0000", "b_truth", "0.5000"]
    assert vp.open(tmp_path / "out/b_truth.ome.zarr").translation == (0.024,) * 3
