import contextlib
import gzip
import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import urllib.error
import urllib.request

import numpy as np
import pandas as pd
import psutil
import pytest
import tifffile

import volproc as vp
from tests.runs import started
from tests.scaled import interrupted, made, noise, run
from volproc.report.viewer import command, server

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture
def show():
    viewers = []
    yield lambda *results: viewers.append(command.start(results)) or viewers[-1]
    for viewer in viewers:
        viewer.stop()


def fetch(source, path=""):
    url = source["url"] if isinstance(source, dict) else source
    with DIRECT.open(url[url.index("http://") :] + path) as answer:
        return answer.read()


def first_chunk(layer):
    array = json.loads(fetch(layer["source"][0], "0/.zarray"))
    data = fetch(layer["source"][0], "0/" + ".".join("0" * len(array["shape"])))
    return np.frombuffer(gzip.decompress(data), array["dtype"]).reshape(array["chunks"])


def test_each_channel_gets_a_colour_and_a_contrast_and_labels_lie_on_top(show):
    voxels = noise((2, 4, 9, 8), "float64") + np.reshape([1, 1000], (2, 1, 1, 1))
    image = vp.open(voxels, axes="czyx", voxel_size=(2, 1, 1), translation=5, unit="um")
    first, second, labels = show(voxels[0].astype(np.int64), image).scene.layers
    assert first["shaderControls"]["colour"] != second["shaderControls"]["colour"]
    assert second["shaderControls"]["contrast"]["range"] == pytest.approx([1000, 1249], abs=3)
    np.testing.assert_array_equal(first_chunk(second), voxels[1])
    assert labels["type"] == "segmentation" and first_chunk(labels).dtype == np.uint64
    assert fetch(labels["source"][0], ".zattrs") == fetch(first["source"][0], ".zattrs")


def test_a_field_gets_its_own_rows_of_a_plates_table(tmp_path, show):
    fields = {"B/03/0": np.array([[1, 1, 2]], np.uint32), "B/03/1": np.array([[7, 7, 7]], np.uint32)}
    plate = vp.convert(vp.open_images(fields), tmp_path / "cells.ome.zarr")
    table = made(vp.measure(plate, tmp_path / "t.csv", intensity={"<b>x": np.array([[np.nan, 1, 2]])}))
    [layer] = show(plate["B/03/0"].path, table.path).scene.layers
    inline = json.loads(fetch(layer["source"][1], "info"), parse_constant=pytest.fail)["inline"]
    values = {each["id"]: each["values"] for each in inline["properties"]}
    assert (layer["name"], inline["ids"], values["voxels"]) == ("cells", ["1", "2"], [2, 1])
    assert values["mean_intensity_b_x"] == ["NaN", 2]


def test_only_what_was_given_is_served_and_only_on_loopback(tmp_path, show):
    meshes = made(vp.mesh(np.ones((2, 2, 2), np.uint8), tmp_path / "meshes"))
    (tmp_path / "meshes/notes.txt").write_text("mine")
    (tmp_path / "1:0").write_text("mine")
    viewer = show(meshes)
    source = viewer.scene.layers[0]["source"][0]["url"]
    assert b"fragments" in fetch(source, "1:0") and b"neuroglancer" in fetch(viewer.url)
    wrong_token = source.replace(viewer.url.split("/")[-2], "0" * 40)
    for url in (source + "notes.txt", source + "attributes.json", source + "..%2F1:0", wrong_token + "info"):
        with pytest.raises(urllib.error.HTTPError, match="404"):
            fetch(url)
    listening = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert {address.ip for address in listening if address.port == viewer.port} == {"127.0.0.1"}


def test_the_blocks_of_an_unfinished_output_appear(tmp_path, show, monkeypatch):
    monkeypatch.setattr(server, "_REFRESH_SECONDS", 0.05)
    voxels = noise((32, 32)) + 1
    copy = vp.map_blocks(voxels, tmp_path / "copy.ome.zarr", fn=np.positive, block=16)
    assert show(copy).scene.layers == []
    with interrupted(after=2):
        run(copy)
    viewer = show(copy.path)
    [before] = viewer.scene.layers
    assert np.count_nonzero(first_chunk(before)) == 2 * 16 * 16
    run(copy)
    viewer.follower.join(60)
    [after] = viewer.page.state.to_json()["layers"]
    assert after["source"] != before["source"]
    np.testing.assert_array_equal(first_chunk(after), voxels)


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ((), "at least one"),
        (["missing.zarr"], "does not exist"),
        ([pd.DataFrame({"label": [1]})], "give those too"),
        ([pd.DataFrame({"a": [1]})], "position_y"),
        ([vp.open_images({"a": np.eye(2)})], "pick one"),
    ],
)
def test_what_cannot_be_shown_is_refused(results, message):
    with pytest.raises(vp.InputError, match=message):
        vp.view(*results)


@pytest.mark.slow
def test_the_command_prints_the_url_and_a_tunnel_and_ends_at_ctrl_c(tmp_path):
    np.save(tmp_path / "a.npy", noise((4, 4)))
    env = os.environ | {"SLURM_SUBMIT_HOST": "login 1", "USER": "me"}
    words = [sys.executable, "-m", "volproc", "view", tmp_path / "a.npy"]
    with started(*words, stdout=subprocess.PIPE, env=env) as process, process.stdout:
        url = process.stdout.readline().strip()
        port = url.split(":")[2].split("/")[0]
        assert f"-L {port}:127.0.0.1:{port} -J 'me@login 1' me@" in process.stderr.readline()
        assert b"neuroglancer" in fetch(url)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0


@contextlib.contextmanager
def browser(viewer, profile):
    """Open the viewer in Chromium. Yield a function that changes the state, and returns the pixels."""
    flags = (
        "headless use-angle=swiftshader enable-unsafe-swiftshader no-first-run disable-sync no-proxy-server"
    )
    flags += " disable-background-networking disable-component-update disable-quic"
    flags += " no-sandbox" * (os.geteuid() == 0)
    words = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={profile}"]
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with viewer.page.config_state.txn() as config:
        config.show_ui_controls = config.show_panel_borders = False
        config.viewer_size = (200, 200)

    def pixels(**changes):
        viewer.page.set_state(viewer.scene.state() | {"showScaleBar": False, "selectedLayer": {}} | changes)
        replies = queue.Queue()
        viewer.page.async_screenshot(replies.put)
        return replies.get(timeout=120).screenshot.image_pixels[..., :3].astype(int)

    with started(*words, offline, "--log-level=3", viewer.url):
        yield pixels


def box_of(mask):
    y, x = np.nonzero(mask)
    return np.array([y.min(), x.min(), y.max() + 1, x.max() + 1])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
@pytest.mark.parametrize("unit", ["um", None])
def test_a_browser_shows_image_labels_meshes_and_points_in_one_place(tmp_path, show, unit):
    labels = np.zeros((8, 20, 20), np.uint16)
    labels[2:7, 4:8, 10:16] = 5
    place = {"voxel_size": (2, 0.5, 0.5), "translation": (10, -3, 70), "unit": unit}
    image = vp.open(100 + 200 * (labels > 0).astype(np.uint16), **place)
    coarse = {"voxel_size": (2, 1, 1), "translation": (10, -2.75, 70.25), "unit": unit}
    cells = vp.convert(vp.open(labels[:, ::2, ::2], **coarse), tmp_path / "<img src=x>.ome.zarr")
    table, meshes = vp.measure(cells, tmp_path / "t.parquet"), vp.mesh(cells, tmp_path / "meshes", block=6)
    run(table, meshes)
    points = pd.DataFrame({"position_z": [18], "position_y": [4.5], "position_x": [71.5], "Score 1": [2]})
    viewer = show(image, cells, table, meshes, points)
    layers = viewer.scene.layers

    with browser(viewer, tmp_path / "profile") as pixels:
        # A voxel is 10 pixels wide, and the centre of voxel 10 is at pixel 100.
        flat = {"layout": "xy", "crossSectionScale": 0.1}
        expected = np.array([35, 95, 75, 155])
        assert box_of(pixels(layers=layers[:1], **flat).min(-1) > 200) == pytest.approx(expected, abs=1)
        assert box_of(np.ptp(pixels(layers=layers[:2], **flat), axis=-1) > 20) == pytest.approx(
            expected, abs=1
        )
        yellow = np.abs(pixels(layers=layers[::2], **flat) - [255, 255, 0]).max(-1) < 60
        assert np.argwhere(yellow).mean(0) == pytest.approx([150, 30], abs=1.5)
        space = {"layout": {"type": "3d", "orthographicProjection": True}, "projectionScale": 20}
        assert box_of(pixels(layers=layers[1:2], **space).max(-1) > 10) == pytest.approx(expected, abs=2)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_a_browser_follows_a_run_of_a_time_lapse(tmp_path, show, monkeypatch):
    monkeypatch.setattr(server, "_REFRESH_SECONDS", 0.05)
    copy = vp.convert(vp.open(np.ones((2, 20, 20)), axes="tyx"), tmp_path / "copy.ome.zarr", block=10)
    with interrupted(after=2):
        run(copy)
    viewer = show(copy, pd.DataFrame({"t": [0, 1], "position_y": [15, 15], "position_x": [5, 15]}))
    with browser(viewer, tmp_path / "profile") as pixels:
        shown = pixels(crossSectionScale=0.1)
        assert box_of(shown.min(-1) > 200) == pytest.approx([0, 0, 95, 195], abs=1)
        assert np.argwhere(np.ptp(shown, axis=-1) > 200).mean(0) == pytest.approx([150, 50], abs=1.5)
        run(copy)
        viewer.follower.join(60)
        shown = pixels(**viewer.page.state.to_json())
        assert box_of(shown.min(-1) > 200) == pytest.approx([0, 0, 195, 195], abs=1)


@pytest.mark.slow
def test_one_script_goes_from_a_plate_to_a_view_of_its_bright_nuclei(tmp_path, show):
    fields = {}
    for name, brightness in {"B/03/0": (500, 300), "C/04/0": (300, 500)}.items():
        voxels = np.zeros((2, 24, 24), np.uint16)
        voxels[0, 3:8, 3:8] = voxels[0, 12:18, 12:18] = voxels[0, 21:, :4] = 900
        voxels[1, :10], voxels[1, 10:] = brightness
        fields[name] = tmp_path / f"{name[0]}.ome.tif"
        tifffile.imwrite(fields[name], voxels, metadata={"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP"]}})
    run(vp.convert(vp.open_images(fields), tmp_path / "screen.ome.zarr"))

    plate = vp.open_images(tmp_path / "screen.ome.zarr")
    nuclei = vp.segment(vp.open_images(plate, channel="DAPI"), tmp_path / "n.ome.zarr", model=vp.Threshold())
    table = vp.measure(nuclei, tmp_path / "nuclei.parquet", intensity=plate, features=["sum", "shape"])
    where = "mean_intensity_GFP > 400 and not touches_border"
    bright = vp.select(nuclei, tmp_path / "bright.ome.zarr", table=table, where=where)
    run(bright, workers=2)
    assert [field.boxes() for field in bright.values()] == [[np.s_[3:8, 3:8]], [np.s_[12:18, 12:18]]]
    layers = show(plate["B/03/0"], bright["B/03/0"]).scene.layers
    assert [layer["name"] for layer in layers] == ["screen DAPI", "screen GFP", "bright"]
    assert np.count_nonzero(first_chunk(layers[2])) == 25
