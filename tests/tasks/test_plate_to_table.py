import numpy as np
import pandas as pd
import pytest

from tasks import plate_to_table
from tests.plates import nuclei, write_plate


@pytest.mark.slow
def test_each_well_has_its_nuclei_and_an_empty_one_has_none(tmp_path, capsys):
    counts = {"B/03/0": 5, "B/03/1": 7, "B/04/0": 0, "C/03/0": 3}
    fields = {name: np.stack([nuclei(count, seed=count)] * 2) for name, count in counts.items()}
    write_plate(tmp_path / "plate.ome.zarr", fields)
    flags = ["--channel=DAPI", "--diameter=5", "--workers=0"]
    plate_to_table.main([str(tmp_path / "plate.ome.zarr"), str(tmp_path / "results"), *flags])
    assert "15 nuclei in 3 wells" in capsys.readouterr().out
    wells = pd.read_csv(tmp_path / "results/wells.csv", index_col="well")
    assert wells["nuclei"].to_dict() == {"B03": 12, "B04": 0, "C03": 3}
