import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from skimage.measure import marching_cubes

import volproc as vp
from tests.runs import volproc
from tests.scaled import interrupted, made, run
from volproc.algorithms.segmentation.cells import cells

LABELS = cells((14, 22, 20), diameter=9, keep=0.7)
IDS = np.unique(LABELS)[1:].tolist()
SIZE, ORIGIN = (2.0, 0.325, 0.5), (-7.0, 100.0, 3.3)
SOURCE = vp.open(LABELS, voxel_size=SIZE, translation=ORIGIN, unit="um")


def assert_closed(faces):
    edges = Counter(map(tuple, faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2).tolist()))
    assert all(edges[b, a] == count for (a, b), count in edges.items())


def enclosed(vertices, faces):
    return np.linalg.det((vertices - vertices.mean(0))[faces]).sum() / 6


def triangles(vertices, faces):
    return sorted(sorted(map(tuple, corners)) for corners in vertices[faces].tolist())


def test_meshes_are_closed_physical_and_the_same_for_any_block(tmp_path):
    parts, whole = (
        made(vp.mesh(SOURCE, tmp_path / "a", block=(5, 8, 7))),
        made(vp.mesh(SOURCE, tmp_path / "b")),
    )
    for label in IDS:
        vertices, faces = parts.read(label)
        assert_closed(faces)
        assert triangles(vertices, faces) == triangles(*whole.read(label))
        expected, expected_faces = marching_cubes(np.pad(label == LABELS, 1), 0.5, method="lorensen")[:2]
        in_voxels = np.rint((vertices - ORIGIN) / SIZE * 2, dtype=float) / 2
        np.testing.assert_allclose(vertices, in_voxels * SIZE + ORIGIN, atol=1e-4)
        np.testing.assert_array_equal(np.unique(in_voxels, axis=0), np.unique(expected - 1, axis=0))
        assert enclosed(in_voxels, faces) == pytest.approx(abs(enclosed(expected, expected_faces)), rel=0.1)


def test_simplified_meshes_stay_closed(tmp_path):
    ball = np.linalg.norm(np.indices((24, 24, 24)) - 11.5, axis=0) < 10
    source = vp.open(ball, voxel_size=SIZE)
    full = made(vp.mesh(source, tmp_path / "a", block=13)).read(1)
    simple = made(vp.mesh(source, tmp_path / "b", block=13, simplify=10)).read(1)
    assert_closed(simple[1])
    assert len(simple[1]) < len(full[1]) / 3
    assert enclosed(*simple) == pytest.approx(enclosed(*full), rel=0.1)


def test_the_files_have_x_first_and_the_plan_counts_them(tmp_path):
    labels = np.zeros((2, 2, 6), np.uint64)
    labels[1, 0, 2:4], labels[0, 0, 0] = 2**64 - 1, 5
    meshes = vp.mesh(vp.open(labels, voxel_size=2, unit="um"), tmp_path / "m", ids=[2**64 - 1, 9], block=3)
    assert "about 3 files" in str(vp.plan(meshes))
    assert "lacks 1 of the ids" in str(run(meshes).findings)
    assert len(list((tmp_path / "m").glob("*:0*"))) == 3
    name = json.loads((tmp_path / "m" / f"{2**64 - 1}:0").read_text())["fragments"][1]
    data = (tmp_path / "m" / name).read_bytes()
    stored = np.frombuffer(data, "<f4", 3 * int.from_bytes(data[:4], "little"), 4).reshape(-1, 3)
    assert stored.max(0).tolist() == [7000, 1000, 3000]

    meshes.save(2**64 - 1, tmp_path / "x.ply")
    header, body = (tmp_path / "x.ply").read_bytes().split(b"end_header\n")
    assert b"element vertex 10\n" in header and len(body) == 10 * 12 + 16 * 13
    vertices = np.frombuffer(body, "<f4", 30).reshape(-1, 3)
    faces = np.frombuffer(body, "u1,3<i4", offset=120)["f1"]
    assert vertices.max(0).tolist() == [7, 1, 3] and enclosed(vertices, faces) > 0
    with pytest.raises(vp.InputError, match="no mesh with the id 5"):
        meshes.read(5)


def test_a_stopped_run_resumes_and_makes_up_for_lost_files(tmp_path):
    meshes = vp.mesh(SOURCE, tmp_path / "m", block=11)
    with interrupted(after=3):
        run(meshes)
    with pytest.raises(vp.InputError, match="unfinished"):
        meshes.read(IDS[0])
    next((tmp_path / "m").glob("*:0:0")).write_bytes(b"")
    with pytest.raises(vp.VolprocError, match="lost the meshes of 1 block"):
        run(meshes)
    assert run(meshes).computed == 1
    for label in IDS:
        assert_closed(meshes.read(label)[1])


def test_redoing_deletes_only_the_old_meshes(tmp_path):
    run(vp.mesh(SOURCE, tmp_path / "m"))
    (tmp_path / "m" / "notes.txt").write_text("mine")
    with pytest.raises(vp.StaleOutput):
        run(one := vp.mesh(SOURCE, tmp_path / "m", ids=IDS[:1]))
    for options in ({"on_change": "redo"}, {"overwrite": True}):
        run(one, **options)
        names = {path.name for path in (tmp_path / "m").iterdir()}
        assert names == {"info", "attributes.json", "notes.txt", f"{IDS[0]}:0", f"{IDS[0]}:0:0"}


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (LABELS[0], {}, "in 3D"),
        (vp.open(np.stack([LABELS] * 2), axes="tzyx"), {}, "time="),
        (LABELS, {"ids": [0]}, "above 0"),
        (LABELS, {"simplify": 0.5}, "whole number"),
        (LABELS, {}, "holds no meshes"),
    ],
)
def test_bad_input_and_other_peoples_folders_are_refused(tmp_path, labels, options, message):
    (tmp_path / "1:0").write_text("mine")
    with pytest.raises(vp.InputError, match=message):
        vp.mesh(labels, tmp_path, **options)


def test_each_image_of_a_plate_gets_a_folder(tmp_path):
    plate = vp.open_images({"B/03/0": LABELS[:4], "B/03/1": np.full((1, 1, 1), 3, np.uint8)})
    meshes = made(vp.mesh(plate, tmp_path / "meshes"))
    assert meshes["B/03/1"].path == str(tmp_path / "meshes/B/03/1") and len(meshes["B/03/1"].read(3)[1]) == 8
    assert run(meshes).computed == 0


@pytest.mark.slow
def test_the_commands_look_after_meshes(tmp_path):
    labels = made(vp.segment(LABELS > 0, tmp_path / "cells.ome.zarr", model=vp.Threshold(0.5)))
    out = tmp_path / "meshes"
    assert "up to" in volproc("mesh", labels.path, out, "--dry-run").stdout
    done = volproc("mesh", labels.path, out, "--block", 12, "--workers", 2)
    assert done.returncode == 0, done.stderr
    assert json.loads(volproc("status", out, "--json").stdout)["inputs"][0]["state"] == "unchanged"
    assert "mesh: meshes" in Path(volproc("report", out).stdout.strip()).read_text()
    assert volproc("clean", out).returncode == 0 and (out / "1:0").exists()
