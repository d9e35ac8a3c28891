"""A run deletes only what volproc wrote for its outputs, or the one array or image that it overwrites."""

import numpy as np
import pytest
import zarr

import volproc as vp
from tests import runs
from tests.runs import IMAGE, QUIET, until
from volproc.storage.zarr_n5 import deleting

FORMATS = ["ome-zarr-0.5", "ome-zarr-0.4", "n5", "zarr"]
POLICIES = [{"on_change": "redo"}, {"overwrite": True}]


def divided(path, by, format=None, image=IMAGE):
    return vp.map_blocks(image, path, fn=lambda x: x // by, block=16, storage=vp.Storage(format))


def contents(path):
    return {file: file.read_bytes() for file in [path, *path.rglob("*")] if file.is_file()}


def draw_labels(image):
    labels = zarr.open_group(image).require_group("labels")
    labels.create_array("drawn", data=IMAGE % 3)
    return image / "labels/drawn"


@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_labels_that_someone_drew_stay_and_are_named(tmp_path, caplog, policy):
    image = tmp_path / "image.ome.zarr"
    vp.run(vp.convert(IMAGE, image), **QUIET)
    drawn = draw_labels(image)
    before = contents(drawn)
    vp.run(vp.pyramid(IMAGE[:20], image, factors=[2]), **policy, **QUIET)
    assert np.array_equal(vp.open(image).read(), IMAGE[:20])
    assert contents(drawn) == before
    assert f"may no longer match it: {drawn}" in caplog.text


def test_labels_of_an_earlier_run_stay_and_are_named(tmp_path, caplog):
    image = tmp_path / "image.ome.zarr"
    cells = vp.segment(divided(image, 1), image / "labels/cells", model=vp.Threshold(runs.THRESHOLD))
    vp.run(cells, **QUIET)
    vp.run(divided(image, 1, image=IMAGE[:20]), overwrite=True, **QUIET)
    assert np.array_equal(vp.open(cells.path).read(), runs.components())
    assert f"may no longer match it: {cells.path}" in caplog.text


@pytest.mark.parametrize("policy", POLICIES, ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_notes_stay_wherever_they_lie(tmp_path, format, policy):
    out = tmp_path / "out"
    vp.run(divided(out, 1, format), **QUIET)
    folders = [out, *(path for path in out.rglob("*") if path.is_dir())]
    for folder in folders:
        (folder / "notes.txt").write_text("mine")
    vp.run(divided(out, 255, format, image=IMAGE // 2), **policy, **QUIET)
    assert not vp.open(out).read().any()
    assert all((folder / "notes.txt").read_text() == "mine" for folder in folders)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_store_of_several_arrays_is_never_replaced(tmp_path, zarr_format, overwrite):
    store = tmp_path / "all.zarr"
    group = zarr.create_group(store, zarr_format=zarr_format)
    group.create_array("raw", data=IMAGE)
    group.create_array("0", data=IMAGE)
    (store / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(vp.InputError, match="name an output inside it") as refusal:
        vp.run(vp.convert(IMAGE, store), overwrite=overwrite, **QUIET)
    assert "overwrite=" not in str(refusal.value)
    assert contents(tmp_path) == before


def test_overwriting_the_image_of_another_program_replaces_only_its_levels(tmp_path):
    image = tmp_path / "image.ome.zarr"
    multiscale = {"version": "0.4", "datasets": [{"path": "0"}, {"path": "1"}]}
    group = zarr.create_group(image, zarr_format=2, attributes={"multiscales": [multiscale]})
    for name in ("0", "1", "2", "mask"):
        group.create_array(name, data=IMAGE)
    others = contents(image / "2") | contents(image / "mask")
    result = divided(image, 2, "ome-zarr-0.4")
    assert f"deletes: {image}/0\n  deletes: {image}/1" in str(vp.plan(result, overwrite=True))
    vp.run(result, overwrite=True, **QUIET)
    assert np.array_equal(vp.open(image).read(), IMAGE // 2)
    assert sorted(path.name for path in image.iterdir() if path.is_dir()) == ["2", "mask", "s0"]
    assert contents(image / "2") | contents(image / "mask") == others


@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_a_level_that_another_program_added_is_named_and_never_deleted(tmp_path, policy):
    image = tmp_path / "image.ome.zarr"
    vp.run(divided(image, 1), **QUIET)
    zarr.open_group(image).create_array("s1", data=IMAGE[::2, ::2, ::2])
    before = contents(image)
    with pytest.raises(vp.InputError, match=f"holds {image}/s1"):
        vp.run(divided(image, 2), **policy, **QUIET)
    assert contents(image) == before


def test_an_image_with_labels_does_not_become_a_bare_array(tmp_path):
    image = tmp_path / "image.ome.zarr"
    vp.run(divided(image, 1), **QUIET)
    drawn = draw_labels(image)
    with pytest.raises(vp.InputError, match=f"holds {drawn}"):
        vp.run(divided(image, 1, "zarr"), overwrite=True, **QUIET)


def test_the_target_of_a_linked_level_stays(tmp_path):
    zarr.create_array(tmp_path / "raw.zarr", data=IMAGE)
    before = contents(tmp_path / "raw.zarr")
    zarr.create_group(tmp_path / "image.zarr")
    (tmp_path / "image.zarr/s0").symlink_to(tmp_path / "raw.zarr")
    vp.run(divided(tmp_path / "image.zarr", 2), overwrite=True, **QUIET)
    assert np.array_equal(vp.open(tmp_path / "image.zarr").read(), IMAGE // 2)
    assert contents(tmp_path / "raw.zarr") == before


def test_overwrite_spares_other_data_at_an_output_that_was_not_named(tmp_path):
    zarr.create_array(tmp_path / "first.zarr", data=IMAGE)
    second = divided(tmp_path / "second.zarr", 2, image=divided(tmp_path / "first.zarr", 2))
    with pytest.raises(vp.InputError, match="move it away") as refusal:
        vp.run(second, overwrite=True, **QUIET)
    assert "overwrite=" not in str(refusal.value)
    assert np.array_equal(vp.open(tmp_path / "first.zarr").read(), IMAGE)


@pytest.mark.parametrize("opener", [vp.open, zarr.open_array], ids=["a volume", "a zarr array"])
def test_what_the_users_code_reads_is_an_input(tmp_path, opener):
    zarr.create_array(tmp_path / "flat.zarr", data=IMAGE)
    flat = opener(tmp_path / "flat.zarr")
    corrected = vp.map_blocks(IMAGE, tmp_path / "flat.zarr", fn=lambda image, crop: image - flat[crop])
    for call in (vp.plan, vp.run):
        with pytest.raises(vp.InputError, match="is an input"):
            call(corrected, overwrite=True)
    assert np.array_equal(flat[...], IMAGE)


def test_the_plan_lists_what_would_be_deleted_and_deletes_nothing(tmp_path):
    def job(threshold):
        cells = vp.segment(IMAGE, tmp_path / "cells.zarr", model=vp.Threshold(threshold), block=16)
        return vp.pyramid(cells, factors=[2]), vp.measure(cells, tmp_path / "cells.csv")

    vp.run(*job(130), **QUIET)
    before = contents(tmp_path)
    assert "deletes" not in str(vp.plan(*job(130)))
    lines = str(vp.plan(*job(140), on_change="redo")).splitlines()
    deleted = {line.removeprefix(f"  deletes: {tmp_path}/") for line in lines if "deletes" in line}
    assert deleted == {"cells.zarr/s0", "cells.zarr/s1", "cells.zarr/volproc_tables", "cells.csv"}
    assert contents(tmp_path) == before


def test_all_outputs_are_replaced_though_the_run_stops_while_it_deletes_the_first(tmp_path, monkeypatch):
    value = tmp_path / "value"

    def results():
        def fill(image):
            return np.full_like(image, int(value.read_text()))

        filled = [vp.map_blocks(IMAGE, tmp_path / name, fn=fill) for name in ("a.zarr", "b.zarr")]
        return [*filled, vp.measure(IMAGE // 128, tmp_path / "table.csv")]

    def interrupt(path):
        raise KeyboardInterrupt

    value.write_text("1")
    vp.run(results(), **QUIET)
    value.write_text("2")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(deleting, "delete_chunks", interrupt)
        vp.run(results(), overwrite=True, **QUIET)
    for result in results():
        with pytest.raises(vp.InputError, match="unfinished"):
            result.read()
    vp.run(results(), **QUIET)
    assert all((result.read() == 2).all() for result in results()[:2])


def test_blocks_cannot_be_kept_across_a_new_halo(tmp_path):
    def cells(halo):
        return vp.segment(IMAGE, tmp_path / "cells.zarr", model=vp.Watershed(diameter=6), halo=halo, block=16)

    vp.run(cells(6), **QUIET)
    with pytest.raises(vp.StaleOutput, match="cannot be kept"):
        vp.run(cells(8), on_change="keep", **QUIET)


class TwoCopies(vp.Stage):
    def __init__(self, folder):
        self.trace = runs.Trace(folder / "trace")
        image = vp.open(IMAGE)
        super().__init__(inputs=[image], outputs=[image.like(folder / name) for name in ("a.zarr", "b.zarr")])

    def setup(self):
        def copy(block):
            voxels = self.trace(block.read(self.inputs[0]), block.crop)
            for output in self.outputs:
                block.write(output, voxels)

        yield copy


@pytest.mark.parametrize("workdir", [None, "elsewhere"])
def test_a_second_run_on_any_output_of_a_running_stage_is_refused(tmp_path, workdir):
    trace = runs.Trace(tmp_path / "trace")
    trace.tell("wait")
    stage = f"TwoCopies(pathlib.Path({str(tmp_path)!r}))"
    code = f"import pathlib; from tests.engine.test_deleting import TwoCopies; vp.run({stage}, **runs.QUIET)"
    with runs.driver(code) as first:
        until(lambda: trace.calls("begun"))
        for name in ("a.zarr", "b.zarr"):
            with pytest.raises(vp.InputError, match="another run is writing"):
                vp.run(
                    divided(tmp_path / name, 2),
                    overwrite=True,
                    workdir=workdir and tmp_path / workdir,
                    **QUIET,
                )
        trace.untell("wait")
        runs.succeeds(first)
    assert np.array_equal(vp.open(tmp_path / "b.zarr").read(), IMAGE)


def test_blocks_of_a_function_can_be_kept_across_a_new_halo(tmp_path):
    vp.run(vp.map_blocks(IMAGE, tmp_path / "out.zarr", fn=np.copy, halo=1), **QUIET)
    wider = vp.map_blocks(IMAGE, tmp_path / "out.zarr", fn=np.copy, halo=2)
    assert vp.run(wider, on_change="keep", **QUIET).computed == 0


def foreign_image(path, level="0"):
    group = zarr.open_group(path, zarr_format=2)
    group.create_array(level, data=IMAGE)
    scale = [{"type": "scale", "scale": [1] * IMAGE.ndim}]
    axes = [{"name": name, "type": "space"} for name in "zyx"[-IMAGE.ndim :]]
    datasets = [{"path": level, "coordinateTransformations": scale}]
    group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": datasets}]
    return path


def cells_in(image, **options):
    return vp.segment(image, image / "labels/cells", model=vp.Threshold(runs.THRESHOLD), **options)


def linked_copy(original, copy):
    copy.mkdir()
    for member in original.iterdir():
        if member.is_dir():
            (copy / member.name).symlink_to(member)
        else:
            (copy / member.name).write_bytes(member.read_bytes())
    return copy


def test_nothing_is_deleted_through_a_link(tmp_path):
    labels = tmp_path / "labels.ome.zarr"
    vp.run(vp.segment(IMAGE, labels, model=vp.Threshold(runs.THRESHOLD)), **QUIET)
    for original in (labels, foreign_image(tmp_path / "nested.ome.zarr", "scale0/image")):
        before = contents(original)
        copy = linked_copy(original, tmp_path / f"copy of {original.name}")
        vp.run(divided(copy, 2), overwrite=True, **QUIET)
        assert np.array_equal(vp.open(copy).read(), IMAGE // 2)
        assert contents(original) == before


def test_labels_follow_an_image_that_was_replaced_in_another_format(tmp_path):
    image = foreign_image(tmp_path / "image.ome.zarr")
    vp.run(cells_in(image), **QUIET)
    vp.run(vp.convert(IMAGE, image), overwrite=True, **QUIET)
    vp.run(cells_in(image), overwrite=True, **QUIET)
    assert np.array_equal(zarr.open_group(image)["labels/cells/s0"][:], runs.components())


def test_the_levels_of_labels_get_the_format_of_an_image_of_the_same_run(tmp_path):
    image = divided(tmp_path / "image.ome.zarr", 1, "ome-zarr-0.4")
    cells = vp.segment(image, f"{image.path}/labels/cells", model=vp.Threshold(runs.THRESHOLD))
    vp.run(vp.pyramid(image, factors=[2]), cells, **QUIET)
    assert zarr.open_group(cells.path)["s1"].shape == vp.open(image.path, level=1).shape
    assert not list(tmp_path.rglob("zarr.json"))


def test_naming_the_levels_of_an_image_names_the_image(tmp_path):
    image = foreign_image(tmp_path / "image.ome.zarr")
    vp.run(vp.pyramid(divided(image, 2), factors=[2]), overwrite=True, **QUIET)
    assert np.array_equal(vp.open(image).read(), IMAGE // 2)


def test_a_damaged_image_can_be_replaced_and_a_file_managers_file_is_no_obstacle(tmp_path):
    image = tmp_path / "image.zarr"
    vp.run(divided(image, 1), **QUIET)
    (image / "s0/zarr.json").write_text("")
    (image / ".DS_Store").touch()
    vp.run(divided(image, 2, "zarr"), overwrite=True, **QUIET)
    assert np.array_equal(vp.open(image).read(), IMAGE // 2)


@pytest.mark.parametrize("as_keyword", [False, True])
def test_code_may_read_an_output_of_the_graph_unless_the_run_replaces_it(tmp_path, as_keyword):
    vp.run(divided(tmp_path / "half.zarr", 2), **QUIET)
    stored = vp.open(tmp_path / "half.zarr")

    def add(voxels, crop, other=None if as_keyword else stored):
        return voxels + other[crop]

    def doubled(by):
        kwargs = {"other": stored} if as_keyword else None
        return vp.map_blocks(
            divided(tmp_path / "half.zarr", by), tmp_path / "sum.zarr", fn=add, kwargs=kwargs
        )

    vp.run(result := doubled(2), **QUIET)
    assert np.array_equal(result.read(), IMAGE // 2 * 2)
    with pytest.raises(vp.InputError, match="an input of this run"):
        vp.run(doubled(3), on_change="redo", **QUIET)
