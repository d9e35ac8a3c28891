"""The behaviour of daisy that `engine/daisy_adapter.py` works around.

If one of these fails after an upgrade, daisy has changed, and the workaround that it names may go.
"""

import inspect
import itertools
import subprocess
import sys

import pytest
from daisy import logging as daisy_logging
from daisy import v2 as daisy


def roi(begin, end):
    return daisy.Roi((begin,), (end - begin,))


def task(name, total, read, write, **options):
    return daisy.Task(name, total, read, write, read_write_conflict=False, **options)


def blocks_of_last(*tasks):
    """Link the tasks in a chain, run them in this process, and return the blocks that the last one got."""
    blocks = []
    for each in tasks:
        each.process_function = lambda block: None
    tasks[-1].process_function = blocks.append
    daisy_logging.set_log_basedir(None)
    pipeline = daisy.Pipeline(list(tasks), list(itertools.pairwise(tasks)))
    daisy.run_blockwise(pipeline, multiprocessing=False, progress=False, summary=False)
    return blocks


def starts(blocks):
    return sorted(block.write_roi.begin[0] for block in blocks)


def test_the_default_fit_drops_the_block_at_the_border():
    """So `_build_task` asks for fit="shrink"."""
    assert starts(blocks_of_last(task("a", roi(0, 5), roi(0, 2), roi(0, 2)))) == [0, 2]


def test_the_total_roi_is_the_region_that_is_read():
    """So `_build_task` grows the volume by the halo."""
    blocks = blocks_of_last(task("a", roi(0, 8), roi(-1, 3), roi(0, 2), fit="shrink"))
    assert starts(blocks) == [1, 3, 5]


def test_no_timeout_means_ten_minutes():
    """So `_build_task` passes infinity."""
    assert task("a", roi(0, 2), roi(0, 2), roi(0, 2), timeout=None).timeout_secs == 600


def test_block_ids_have_gaps():
    """So `block_index` goes by the block's position."""
    square = daisy.Roi((0, 0), (2, 2))
    blocks = blocks_of_last(task("a", daisy.Roi((0, 0), (4, 4)), square, square))
    assert sorted(block.block_id[1] for block in blocks) != [0, 1, 2, 3]


def test_a_link_with_a_halo_on_one_side_runs_the_wrong_blocks():
    """So halos are the same on both sides."""
    before = task("a", roi(0, 8), roi(0, 2), roi(0, 2), fit="shrink")
    after = task("b", roi(-2, 8), roi(-2, 2), roi(0, 2), fit="shrink")
    assert starts(blocks_of_last(before, after)) != [0, 2, 4, 6]


def test_a_link_between_tasks_of_different_dimensions_panics():
    """So `can_link` links only stages on one grid."""
    square = daisy.Roi((0, 0), (2, 2))
    with pytest.raises(BaseException, match="assertion"):
        blocks_of_last(task("a", roi(0, 2), roi(0, 2), roi(0, 2)), task("b", square, square, square))


def test_a_run_cannot_be_given_a_port_or_be_stopped():
    """So the server has a process of its own, whose port `_ProgressObserver` looks up, and a `Relay`."""
    known = {"pipeline", "multiprocessing", "resources", "progress", "block_tracking", "return_states"}
    assert set(inspect.signature(daisy.run_blockwise).parameters) == known | {"host", "summary"}


def test_logs_go_to_the_current_directory():
    """So `_serve` turns them off."""
    code = "import daisy.logging; print(daisy.logging.get_log_basedir())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "daisy_logs"


def test_two_blocks_that_fail_for_good_can_hang_linked_tasks():
    """So daisy gets unlimited retries, and is told of every block that it succeeded."""
    first = task("first", roi(0, 6), roi(0, 2), roi(0, 2))
    failing = task("failing", roi(0, 6), roi(0, 2), roi(0, 2), max_retries=0)
    last = task("last", roi(-1, 7), roi(-1, 3), roi(0, 2))
    links = [(first, failing), (first, last), (failing, last)]
    scheduler = daisy.Scheduler(daisy.Pipeline([first, failing, last], links))

    first_blocks = [scheduler.acquire_block("first") for _ in range(3)]
    for block in sorted(first_blocks, key=lambda block: -block.write_roi.begin[0]):
        block.status = daisy.BlockStatus.SUCCESS
        scheduler.release_block(block)
        after = scheduler.acquire_block("failing")
        after.status = daisy.BlockStatus.SUCCESS if starts([after]) == [0] else daisy.BlockStatus.FAILED
        scheduler.release_block(after)

    state = scheduler.task_states["last"]
    assert scheduler.acquire_block("last") is None
    assert state.orphaned_count > state.total_block_count
    assert not state.is_done()
