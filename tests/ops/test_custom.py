import numpy as np
import pytest
from funlib.geometry import Coordinate, Roi
from scipy import ndimage

import volproc as vp
from tests.runs import IMAGE, QUIET
from volproc.engine.status import status


class Extremes(vp.Stage):
    def __init__(self, folder, size=3, **options):
        self.size, source = size, vp.open(IMAGE, voxel_size=(25, 9.8, 9.8), unit="nm")
        outputs = [source.like(folder / "low.zarr"), source.like(folder / "high.zarr", dtype="f4")]
        self.high = outputs[1]
        super().__init__(inputs=[source], outputs=outputs, block=16, halo=2, **options)

    def setup(self):
        self.loaded = np.ones(3)

        def both(block):
            data = block.read(self.inputs[0])
            block.write(self.outputs[0], block.trim(ndimage.minimum_filter(data, self.size)))
            block.write(self.outputs[1], block.trim(ndimage.maximum_filter(data, self.size)))

        yield both


def test_a_stage_writes_several_outputs_that_feed_later_operations(tmp_path):
    low, high = Extremes(tmp_path).outputs
    vp.run(later := vp.map_blocks(high, tmp_path / "later.zarr", fn=np.negative, block=16), **QUIET)
    assert np.array_equal(low.read(), ndimage.minimum_filter(IMAGE, 3))
    assert np.array_equal(-later.read(), ndimage.maximum_filter(IMAGE, 3))
    assert vp.open(later.path).voxel_size == (25, 9.8, 9.8)


def test_attributes_and_files_are_in_the_recipe(tmp_path):
    (weights := tmp_path / "weights").write_text("1")
    vp.run(stage := Extremes(tmp_path, files=[weights]), **QUIET)
    assert not vp.run(stage, **QUIET).computed + vp.run(Extremes(tmp_path, files=[weights]), **QUIET).computed
    assert status(stage.high.path).stages[0].done == 8
    with pytest.raises(vp.StaleOutput, match="size: 3 -> 5"):
        vp.run(Extremes(tmp_path, 5, files=[weights]), **QUIET)
    weights.write_text("2")
    with pytest.raises(vp.StaleOutput, match="file"):
        vp.run(Extremes(tmp_path, files=[weights]), **QUIET)


def test_a_deleted_output_of_two_is_made_again(tmp_path):
    import shutil

    vp.run(Extremes(tmp_path), **QUIET)
    shutil.rmtree(tmp_path / "high.zarr")
    vp.run(stage := Extremes(tmp_path), **QUIET)
    assert np.array_equal(stage.outputs[1].read(), ndimage.maximum_filter(IMAGE, 3))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s, b: b.read(s.inputs[0], Roi((0, 0, 0), (32, 32, 32))), "outside the block's read ROI"),
        (lambda s, b: b.write(s.outputs[0], b.read(s.inputs[0])), "need"),
        (lambda s, b: b.write(s.outputs[0], np.full((16, 16, 16), 0.5)), "uint8"),
        (lambda s, b: b.read(s.inputs[0]), "returns a dict or None"),
    ],
)
def test_mistakes_in_a_block_function_are_explained(tmp_path, mistake, message):
    class Wrong(Extremes):
        def setup(self):
            yield lambda block: mistake(self, block)

    with pytest.raises(vp.RunFailed, match=message):
        vp.run(Wrong(tmp_path), retries=0, **QUIET)


def test_an_array_may_be_reused_once_it_is_written(tmp_path):
    class Twice(vp.Stage):
        def setup(self):
            def process(block):
                buffer = block.read(self.inputs[0])
                block.write(self.outputs[0], buffer)
                block.write(self.outputs[1], np.invert(buffer, out=buffer))

            yield process

    image = vp.open(IMAGE)
    stage = Twice(inputs=[image], outputs=[image.like(tmp_path / name) for name in ("a.zarr", "b.zarr")])
    vp.run(stage, **QUIET)
    assert np.array_equal([output.read() for output in stage.outputs], [IMAGE, ~IMAGE])


class WithOrdinaryNames(vp.Stage):
    """Its names are also those of the stage that the engine runs."""

    def __init__(self, folder):
        self.folder = folder
        self.grid = (2, 2)
        self.block = "mine"
        self.key = self.ledger = self.memory = self.follows = self.reader = 1
        image = vp.open(IMAGE)
        super().__init__(inputs=[image], outputs=[image.like(folder / "out.zarr")], block=16)

    def prepare(self, image):
        return image // self.grid[0]

    def wanted(self):
        raise AssertionError("volproc has no business with this method")

    def setup(self):
        yield lambda block: block.write(self.outputs[0], self.prepare(block.read(self.inputs[0])))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_subclass_may_use_ordinary_names(tmp_path, workers):
    stage = WithOrdinaryNames(tmp_path)
    assert vp.run(stage, workers=workers, progress=False).computed == 8
    assert np.array_equal(stage.outputs[0].read(), IMAGE // 2)
    assert stage.folder == tmp_path
    assert vp.run(WithOrdinaryNames(tmp_path), **QUIET).computed == 0


def test_an_output_belongs_to_exactly_one_stage(tmp_path):
    output = vp.open(IMAGE).like(tmp_path / "other.zarr")
    with pytest.raises(vp.InputError, match="no stage lists"):
        vp.run(output, **QUIET)

    class Idle(vp.Stage):
        def setup(self):
            yield lambda block: None

    Idle(outputs=[output])
    with pytest.raises(vp.InputError, match="another stage already"):
        Idle(outputs=[output])


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_a_stage_reads_padded_blocks_and_regions(tmp_path, mode):
    class Shift(vp.Stage):
        def setup(self):
            def process(block):
                padded = block.read(self.inputs[0], pad=mode)
                block.write(self.outputs[0], block.trim(np.roll(padded, 2, axis=0)))
                block.write(self.outputs[1], block.trim(padded[:-4, 2:-2, 2:-2]))
                block.write(
                    self.outputs[2],
                    block.read(self.inputs[0], block.write_roi - Coordinate(2, 0, 0), pad=mode),
                )

            yield process

    image = vp.open(IMAGE)
    stage = Shift(
        inputs=[image], outputs=[image.like(tmp_path / f"{n}.zarr") for n in "abc"], halo=2, block=20
    )
    vp.run(stage, **QUIET)
    for output in stage.outputs:
        assert np.array_equal(output.read(), np.pad(IMAGE, [(2, 0), (0, 0), (0, 0)], mode)[:-2])
