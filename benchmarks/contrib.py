"""Running `cellpose.contrib.distributed_segmentation`, with our versions of its libraries."""

import os
from importlib.metadata import version

from benchmarks.harness import measure, peer

# It passes zarr.open its mode by position, which Zarr 3 refuses.
SHIM = """
import zarr
by_name = zarr.open
zarr.open = lambda store=None, mode=None, **options: by_name(store, mode=mode, **options)
CLUSTER = dict(ncpus=1, threads_per_worker=1, memory_limit=0, host="127.0.0.1", dashboard_address=None)
"""


def python():
    same = ("cellpose", "torch", "zarr", "connected-components-3d")
    pins = [f"{name}=={version(name).partition('+')[0]}" for name in same]
    return peer("cellpose-contrib", *pins, "dask[distributed]", "dask-image", "dask-jobqueue")


def measure_script(scratch, script, *arguments):
    (scratch / "contrib.py").write_text(SHIM + script)
    (scratch / ".config" / "dask").mkdir(parents=True)  # it writes there, so it gets a home of its own
    return measure([python(), "contrib.py", *arguments], cwd=scratch, env=os.environ | {"HOME": str(scratch)})
