"""A web server and moto's S3, both on loopback."""

import uuid
from http.server import SimpleHTTPRequestHandler

import boto3
import h5py
import numcodecs
import numpy as np
import pytest
import tifffile
from moto.server import ThreadedMotoServer

import volproc as vp
from tests.stores import Quiet, change_json, converted, noise, placement, served, write_json, write_zarr
from volproc.storage.fs import kvstore, paths, remote_file

VOXELS = noise(20, 130, 140)
SOURCE = vp.open(VOXELS, voxel_size=(4, 2, 1), unit="um")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("served")
    converted(SOURCE, path / "my image.ome.zarr", chunks=64)
    converted(SOURCE, path / "sharded.zarr", chunks=16, shards=64)
    converted(SOURCE, path / "image.n5")
    write_zarr(path / "lz4.zarr", VOXELS, zarr_format=2, compressors=numcodecs.LZ4())
    tifffile.imwrite(path / "my stack.tif", VOXELS)
    with h5py.File(path / "a.h5", "w") as file:
        file["raw"] = VOXELS
    return path


@pytest.mark.parametrize(
    "name",
    [
        "my%20image.ome.zarr",
        "my image.ome.zarr/s0",
        "sharded.zarr",
        "image.n5",
        "lz4.zarr",
        "my%20stack.tif",
        "a.h5/raw",
    ],
)
def test_a_web_server_is_read(folder, name):
    with served(folder) as url:
        np.testing.assert_array_equal(vp.open(f"{url}/{name}")[5:, 60:], VOXELS[5:, 60:])


@pytest.mark.parametrize("length", [1, 15, 16, 17, 32, 47, 48, 49, 64, 100])
def test_a_remote_file_has_its_length_and_bytes(tmp_path, monkeypatch, length):
    monkeypatch.setattr(remote_file, "_SEGMENT_BYTES", 16)
    (tmp_path / "file").write_bytes(content := bytes(range(length)))
    with served(tmp_path) as url, remote_file.open_file(f"{url}/file") as file:
        assert file.seek(0, 2) == length
        file.seek(length // 2)
        assert file.read() == content[length // 2 :]


@pytest.mark.parametrize("name", ["my image.ome.zarr", "my stack.tif"])
def test_a_server_without_ranges_is_read(folder, name):
    with served(folder, SimpleHTTPRequestHandler) as url:
        np.testing.assert_array_equal(vp.open(f"{url}/{name}").read(), VOXELS)


def failing(status, when):
    class Failing(Quiet):
        def do_GET(self):
            self.send_error(status) if when(self.path) else super().do_GET()

    return Failing


def test_a_busy_server_is_asked_again(folder):
    seen = []
    once = lambda path: path not in seen and not seen.append(path)  # noqa: E731
    with served(folder, failing(503, once)) as url:
        np.testing.assert_array_equal(vp.open(f"{url}/my image.ome.zarr").read(), VOXELS)


def test_a_refused_chunk_is_not_read_as_zeros(folder):
    with served(folder, failing(403, lambda path: "/c/" in path)) as url:
        volume = vp.open(f"{url}/my image.ome.zarr")
        with pytest.raises(vp.InputError, match=f"cannot read {url}"):
            volume.read()


@pytest.mark.parametrize("name", ["absent.zarr", "absent.tif"])
@pytest.mark.parametrize("status, cause", [(404, "does not exist"), (403, "access denied")])
def test_a_missing_or_forbidden_url_is_named(folder, name, status, cause):
    with served(folder, failing(status, bool)) as url, pytest.raises(vp.InputError, match=f"{name}.*{cause}"):
        vp.open(f"{url}/{name}")


def test_a_password_in_a_url_is_refused_and_not_repeated():
    with pytest.raises(vp.InputError) as failure:
        vp.open("http://me:secret@127.0.0.1/a.zarr")
    assert "secret" not in str(failure.value)


def test_a_gs_url_names_its_bucket():
    assert kvstore.store_spec("gs://lab/a/b.zarr") == {"driver": "gcs", "bucket": "lab", "path": "a/b.zarr/"}


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    none = str(tmp_path_factory.mktemp("aws") / "none")
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": none,
        "AWS_SHARED_CREDENTIALS_FILE": none,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in ("AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_REGION"):
            patch.delenv(name, raising=False)
        for name, value in settings.items():
            patch.setenv(name, value)
        yield boto3.client("s3")
    server.stop()


@pytest.fixture
def bucket(s3):
    s3.create_bucket(Bucket=(name := uuid.uuid4().hex))
    return name


@pytest.mark.parametrize(
    "storage",
    [
        {},
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ({"format": "n5"}, {"format": "zarr", "shards": 128})
        ),
    ],
)
def test_s3_is_written_read_and_overwritten(bucket, tmp_path, storage):
    out, options = f"s3://{bucket}/runs/out.zarr", {"workers": 0, "progress": False, "workdir": tmp_path}
    vp.run(vp.convert(SOURCE, out, storage=vp.Storage(**storage)), **options)
    assert placement(vp.open(out)) == placement(SOURCE)
    np.testing.assert_array_equal(vp.open(out).read(), VOXELS)
    vp.run(vp.convert(VOXELS * 0, out), overwrite=True, **options)
    assert not vp.open(out).read().any()


@pytest.mark.slow
def test_workers_write_to_s3(bucket, tmp_path):
    copy = vp.convert(SOURCE, f"s3://{bucket}/out.zarr", storage=vp.Storage("ome-zarr-0.4", chunks=64))
    vp.run(copy, workers=1, progress=False, workdir=tmp_path)
    np.testing.assert_array_equal(vp.open(copy.path).read(), VOXELS)


@pytest.mark.parametrize(
    "config",
    [
        "[default]\nregion = us-west-1\n[profile lab]\nregion = eu-north-1\nendpoint_url = {url}/\n",
        "[profile lab]\nregion=eu-north-1\nservices = ours\n[services ours]\ns3 =\n  endpoint_url = {url}\n",
    ],
)
def test_an_aws_profile_names_the_server_and_its_region(s3, bucket, tmp_path, monkeypatch, config):
    s3.put_object(Bucket=bucket, Key="notes/a", Body=b"here")
    (tmp_path / "config").write_text(config.format(url=s3.meta.endpoint_url))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    reference = boto3.Session().client("s3").meta
    spec = kvstore.store_spec(f"s3://{bucket}")
    assert (spec["endpoint"], spec["aws_region"]) == (reference.endpoint_url.rstrip("/"), "eu-north-1")
    assert paths.read(f"s3://{bucket}/notes", "a") == b"here"
    monkeypatch.setenv("AWS_PROFILE", "misspelt")
    with pytest.raises(vp.InputError, match="no such profile"):
        kvstore.store_spec(f"s3://{bucket}")


def test_a_remote_output_needs_a_workdir(bucket):
    with pytest.raises(vp.InputError, match="workdir"):
        converted(SOURCE, f"s3://{bucket}/out.zarr")


def test_slices_in_a_bucket_are_read(s3, bucket, tmp_path):
    for z in range(3):
        tifffile.imwrite(tmp_path / "slice.tif", VOXELS[z])
        s3.upload_file(tmp_path / "slice.tif", bucket, f"slices/z{z}.tif")
    for name in ("slices", "slices/z*.tif"):
        np.testing.assert_array_equal(vp.open(f"s3://{bucket}/{name}").read(), VOXELS[:3])


def test_a_missing_bucket_is_named(s3):
    with pytest.raises(vp.InputError, match="s3://absent"):
        vp.open("s3://absent/a.zarr")


@pytest.mark.parametrize(
    "used, version, first", [("/", "0.1", 1), (".", "0.3", 1), ("/", "0.2", 0), (".", "0.1", 0)]
)
def test_remote_chunks_are_found_when_no_separator_is_stated(tmp_path, used, version, first):
    voxels = VOXELS.copy()
    voxels[:10] *= first
    write_json(tmp_path / ".zattrs", {"multiscales": [{"version": version, "datasets": [{"path": "0"}]}]})
    keys = {"name": "v2", "separator": used}
    write_zarr(tmp_path / "0", voxels, zarr_format=2, chunks=(10, 130, 140), chunk_key_encoding=keys)
    change_json(tmp_path / "0/.zarray", {"dimension_separator": None})
    with served(tmp_path) as url:
        np.testing.assert_array_equal(vp.open(url).read(), voxels)
