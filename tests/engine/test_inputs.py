"""An output that is read as an input must be finished, and must be the one that was read before."""

import dask.array
import numpy as np
import pytest
import tensorstore
import zarr

import volproc as vp
from tests.runs import IMAGE, QUIET


class Shares(vp.Stage):
    def setup(self):
        def process(block):
            for divisor, output in enumerate(self.outputs, 1):
                block.write(output, block.read(self.inputs[0]) // divisor)

        yield process


@pytest.mark.parametrize("by_path", [False, True])
@pytest.mark.parametrize(("before", "after"), [(0, 1), (1, 2), (2, 0)])
def test_another_output_of_the_same_stage_is_another_input(tmp_path, before, after, by_path):
    image = vp.open(IMAGE)
    outputs = [image.like(tmp_path / f"{name}.zarr") for name in "abc"]
    vp.run(Shares(inputs=[image], outputs=outputs, block=64), **QUIET)
    vp.run(vp.convert(outputs[before], tmp_path / "copy.zarr"), **QUIET)

    def copy_of(position):
        return vp.convert(outputs[position].path if by_path else outputs[position], tmp_path / "copy.zarr")

    assert vp.run(copy_of(before), **QUIET).computed == 0
    with pytest.raises(vp.StaleOutput):
        vp.run(copy_of(after), **QUIET)
    vp.run(copy := copy_of(after), on_change="redo", **QUIET)
    assert np.array_equal(copy.read(), IMAGE // (after + 1))


def fail(voxels):
    raise ValueError("no block is finished")


def open_with_tensorstore(path):
    return tensorstore.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": path}}).result()


@pytest.fixture(params=["ome-zarr-0.5", "zarr"])
def unfinished_array(request, tmp_path):
    output = tmp_path / "unfinished.zarr"
    result = vp.map_blocks(IMAGE, output, fn=fail, dtype="uint8", storage=vp.Storage(request.param))
    with pytest.raises(vp.RunFailed):
        vp.run(result, retries=0, **QUIET)
    return str(output if request.param == "zarr" else output / "s0")


@pytest.mark.parametrize("open_array", [zarr.open_array, dask.array.from_zarr, open_with_tensorstore])
def test_an_unfinished_output_is_refused_in_another_librarys_array(tmp_path, unfinished_array, open_array):
    array = open_array(unfinished_array)
    with pytest.raises(vp.InputError, match="is unfinished"):
        vp.run(vp.convert(array, tmp_path / "copy.zarr"), **QUIET)


def test_an_unfinished_output_is_refused_in_the_users_code(tmp_path, unfinished_array):
    array = zarr.open_array(unfinished_array)
    result = vp.map_blocks(IMAGE, tmp_path / "sum.zarr", fn=lambda x, crop: x + array[crop])
    with pytest.raises(vp.InputError, match="is unfinished"):
        vp.run(result, **QUIET)


def test_redo_follows_an_input_that_was_renamed_to_make_room_for_a_new_one(tmp_path, caplog):
    vp.run(vp.convert(IMAGE, tmp_path / "a.zarr"), **QUIET)
    vp.run(vp.convert(tmp_path / "a.zarr", tmp_path / "copy.zarr"), **QUIET)
    (tmp_path / "a.zarr").rename(tmp_path / "old.zarr")
    vp.run(vp.convert(IMAGE // 2, tmp_path / "a.zarr"), **QUIET)
    copy = vp.convert(tmp_path / "old.zarr", tmp_path / "copy.zarr")
    assert vp.run(copy, on_change="redo", **QUIET).computed == 0
    assert np.array_equal(copy.read(), IMAGE)
    assert "out of date" not in caplog.text
