"""Add a scale pyramid to an array in a Zarr or N5 container, as ds/s0, ds/s1 and so on.

    python tasks/scale_pyramid.py -f sample.zarr -d volumes/raw -s 2 2 2 -c 64 64 64

A bare `ds` is first moved to `ds/s0`. Each level is grown to the world grid of its voxel size, so that
`funlib.persistence.open_ds` lines them up. Stop it at any time: the same command continues.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import volproc as vp

# For the file that describes an array: the file that describes a group, and what it holds.
GROUPS = {
    "zarr.json": ("zarr.json", {"zarr_format": 3, "node_type": "group", "attributes": {}}),
    ".zarray": (".zgroup", {"zarr_format": 2}),
    "attributes.json": ("attributes.json", {}),
}


def array_file(folder):
    """The name of the file that describes `folder` as an array, if it is one."""
    for name in GROUPS:
        if (folder / name).is_file() and {"shape", "dimensions"} & json.loads(
            (folder / name).read_bytes()
        ).keys():
            return name
    return None


def waiting_room(ds):
    return ds.with_name(f".{ds.name}.to-s0")


def begin_move(ds):
    """Move the array into a new group beside it. No voxel is copied, and each step is atomic."""
    name, content = GROUPS[array_file(ds)]
    waiting_room(ds).mkdir(exist_ok=True)
    with open(waiting_room(ds) / name, "w") as file:
        json.dump(content, file)
        file.flush()
        os.fsync(file.fileno())
    ds.rename(waiting_room(ds) / "s0")


def end_move(ds):
    """Give that group the array's name, if this run or a killed one has left it waiting."""
    if (waiting_room(ds) / "s0").is_dir():
        if ds.exists():
            raise vp.InputError(f"a killed run left the array in {waiting_room(ds)}, but {ds} exists again")
        waiting_room(ds).rename(ds)


def step(text):
    factors = tuple(map(int, text.split(",")))
    return factors if len(factors) > 1 else factors[0]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--file", "-f", required=True, type=Path, help="the Zarr or N5 container")
    parser.add_argument("--ds", "-d", required=True, help="the array's name in it")
    parser.add_argument(
        "--scales", "-s", required=True, nargs="+", type=step, help="from each level to the next: 2, or 1,2,2"
    )
    parser.add_argument("--chunk_shape", "-c", nargs="+", type=int, help="in voxels; by default, as in s0")
    parser.add_argument("--method", help="by default, mode for labels and mean for images")
    parser.add_argument("--workers", type=int, help="by default, one for each core")
    parser.add_argument("--overwrite", action="store_true", help="replace levels that this script added")
    given = parser.parse_args(argv)

    ds = Path(os.path.abspath(given.file), given.ds.strip("/"))
    ds = ds.parent if ds.name == "s0" else ds
    end_move(ds)
    chunks = given.chunk_shape
    storage = vp.Storage(chunks=chunks[0] if chunks and len(chunks) == 1 else chunks)
    options = {"factors": given.scales, "method": given.method, "align": "world", "storage": storage}
    source = vp.open(ds)
    if array_file(ds):
        vp.pyramid(source, waiting_room(ds) / "unused", **options)  # checks the options, and writes nothing
        begin_move(ds)
        end_move(ds)
    vp.run(vp.pyramid(ds, **options), workers=given.workers, overwrite=given.overwrite)


if __name__ == "__main__":
    try:
        main()
    except vp.VolprocError as error:
        print(f"scale_pyramid: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, vp.RunFailed) else 2)
