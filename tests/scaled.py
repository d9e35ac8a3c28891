"""For tests of pyramids, resampling and tables: small images, and ways to run and interrupt operations."""

import contextlib
import hashlib
from pathlib import Path

import numpy as np
import pytest
import zarr

import volproc as vp
from volproc.graph.block import Block


def run(*results, **options):
    return vp.run(*results, **{"workers": 0, "progress": False} | options)


def made(result, **options):
    """Run `result`, and return it."""
    run(result, **options)
    return result


def noise(shape, dtype="uint16", seed=0):
    return np.random.default_rng(seed).integers(0, 250, shape).astype(dtype)


def ome_image(path, arrays, scales, chunks=8, zarr_format=2, axes="zyx", **more):
    """An OME-Zarr image with the levels 0, 1 and so on, written with zarr-python."""
    group, datasets = zarr.open_group(path, mode="w", zarr_format=zarr_format), []
    names = {"dimension_names": list(axes)} if zarr_format == 3 else {}
    for level, (data, scale) in enumerate(zip(arrays, scales, strict=True)):
        group.create_array(str(level), data=data, chunks=(chunks,) * data.ndim, **names)
        datasets.append(
            {"path": str(level), "coordinateTransformations": [{"type": "scale", "scale": scale}]}
        )
    space = {"type": "space", "unit": "nanometer"}
    described = [{"name": axis} | ({"type": "channel"} if axis == "c" else space) for axis in axes]
    image = {"axes": described, "datasets": datasets, **more}
    if zarr_format == 2:
        group.attrs["multiscales"] = [image | {"version": "0.4"}]
    else:
        group.attrs["ome"] = {"version": "0.5", "multiscales": [image]}
    return path


def levels(path):
    return vp.open(path).levels()


def validate(path):
    """Assert that an independent validator accepts the OME-Zarr image."""
    from ome_zarr_models import open_ome_zarr

    assert open_ome_zarr(zarr.open_group(path, mode="r")) is not None


def files(folder):
    """Return the digest and the modification time of each file."""
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {
        p.relative_to(folder): (hashlib.md5(p.read_bytes()).digest(), p.stat().st_mtime_ns) for p in found
    }


@contextlib.contextmanager
def interrupted(*, after):
    """Press Ctrl-C in a run with `workers=0`, once `after` blocks have read their input."""
    seen, read = set(), Block.read

    def counting(block, *arguments, **options):
        seen.add((block._stage.name, block.index))
        if len(seen) > after:
            raise KeyboardInterrupt
        return read(block, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Block, "read", counting)
        yield
