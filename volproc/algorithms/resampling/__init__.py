"""Compute the voxels of a target grid from those of a source grid. Pyramids and `resample` both use this.

1. `taps.taps_for` works out, for one axis, which source voxels make each target voxel, and their weights.
2. `resampler.Resampler` takes the taps of all axes, and reads the source in boxes that fit in memory.
3. `reductions` turns each box into target voxels: by a weighted sum, the mode, the maximum or the minimum.
   Its inner loops are compiled, in `tap_kernels`.
"""
