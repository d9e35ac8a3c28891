"""Registration and fusion of tiles. Coordinates are voxels, and a voxel's centre is a whole number."""
