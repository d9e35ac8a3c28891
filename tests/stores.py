"""Small stores written by hand or by zarr-python, and servers for them on loopback."""

import contextlib
import functools
import json
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import numpy as np
import tensorstore
import zarr
from RangeHTTPServer import RangeRequestHandler

import volproc as vp


def noise(*shape, dtype="uint16"):
    """Return random voxels, none of them zero. The same shape always gives the same voxels."""
    return np.random.default_rng(sum(shape)).integers(1, 120, shape).astype(dtype)


def write_zarr(path, data, attributes=None, **options):
    return zarr.create_array(path, data=data, attributes=attributes, **options)


def write_n5(path, data, attributes=None):
    """Write an N5 array with tensorstore. `data` has its slowest axis first, as volproc returns it."""
    metadata = {"dimensions": data.shape[::-1], "dataType": data.dtype.name, "compression": {"type": "gzip"}}
    spec = {"driver": "n5", "kvstore": f"file://{path}", "metadata": metadata | (attributes or {})}
    tensorstore.open(spec, create=True).result().write(data.T).result()


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def change_json(path, changes):
    """Change some keys of a JSON file, and remove those whose new value is None."""
    changed = json.loads(path.read_text()) | changes
    write_json(path, {key: value for key, value in changed.items() if changes.get(key, 0) is not None})


def placement(volume):
    return volume.voxel_size, volume.translation, volume.unit


def converted(source, out, **storage):
    """Convert `source` with the given options of `Storage`, and open the result."""
    vp.run(vp.convert(source, out, storage=vp.Storage(**storage)), workers=0, progress=False)
    return vp.open(out)


class Quiet(RangeRequestHandler):
    """Serves files and ranges of them, without logging each request."""

    def log_message(self, *_):
        pass

    def send_head(self):
        # The base class lacks ranges that count from the end, where a shard has its index.
        wanted, file = self.headers.get("Range", ""), Path(self.translate_path(self.path))
        if wanted.startswith("bytes=-") and file.is_file():
            self.headers.replace_header("Range", f"bytes={file.stat().st_size + int(wanted[6:])}-")
        return super().send_head()


@contextlib.contextmanager
def served(folder, handler=Quiet):
    """Serve `folder` over HTTP on loopback, and yield its URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
