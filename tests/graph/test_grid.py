import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from volproc.algorithms.boxes import box_of
from volproc.engine.daisy_adapter import block_index, build_pipeline, describe_task
from volproc.graph.grid import Grid


@st.composite
def grids(draw):
    ndim = draw(st.integers(1, 3))
    shape, block, halo = (draw(st.tuples(*[st.integers(low, 9)] * ndim)) for low in (1, 2, 0))
    return Grid(shape, block, draw(st.integers(1, 2))), halo


@given(grids())
def test_blocks_cover_each_voxel_once_and_know_whom_they_read(case):
    grid, halo = case
    owner = np.full((grid.times, *grid.shape), -1)
    for index in range(grid.count):
        part = owner[grid.cell(index)[0]][box_of(grid.roi(index))]
        assert (part == -1).all() and grid.index(grid.cell(index)) == index
        part[...] = index
    assert owner.min() == 0
    read = [owner[grid.cell(index)[0]][box_of(grid.roi(index, halo))] for index in range(grid.count)]
    assert [np.unique(part).tolist() for part in read] == [grid.touched(i, halo) for i in range(grid.count)]
    assert np.isclose(grid.overhead(halo), sum(part.size for part in read) / owner.size)


@given(grids(), st.randoms())
def test_daisy_hands_out_the_blocks_that_are_not_skipped(case, chance):
    from daisy import v2 as daisy
    from daisy.logging import set_log_basedir

    grid, halo = case
    skipped, seen = np.array([chance.random() < 0.3 for _ in range(grid.count)]), []
    message = describe_task("task", grid, halo, skipped=skipped, links=[], time_limit=None)
    set_log_basedir(None)
    pipeline = build_pipeline([message])
    pipeline.tasks[0].process_function = lambda block: seen.append(block_index(grid, block))
    daisy.run_blockwise(pipeline, multiprocessing=False, progress=False, summary=False)
    assert sorted(seen) == np.flatnonzero(~skipped).tolist()
