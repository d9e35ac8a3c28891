"""A conversion of slices so large that they go through an intermediate store."""

import volproc as vp

vp.run(vp.convert("large_slices.zarr", "cubes.ome.zarr", storage=vp.Storage(chunks=128)), workers=0)
