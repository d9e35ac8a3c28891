"""The numerics of stitching: registering overlapping tiles, and fusing them.

Coordinates count voxels, and the centre of a voxel is a whole number. A *stage position* is where the
microscope's stage put a tile. A *link* is a pair of overlapping tiles, with the shift measured between them.

1. `overlaps.overlapping_pairs` finds the tiles that overlap.
2. `pairs.search_shift` measures the shift between two tiles with `correlation`, and `pairs.refine_match`
   refines it with `patches`. `confidence` says how far the resulting `Match` can be believed.
3. `solve.solve_positions` places all tiles at once, and drops the links that the others contradict.
4. `pairs.match_overlap` measures the displacements of small patches in each overlap, with `patches`.
5. `lens.fit_lens` finds the distortion that all tiles share, and `elastic.fit_meshes` adds a smooth mesh for
   each tile, which brings the matched patches together.
6. `shading.fit_field` estimates the shading from the overlaps, if that is asked for.
7. `blending.blend_tiles` computes a block of the fused volume from the placed and warped tiles.

Several steps use `sampling` (binning and interpolation), `blurring`, `warping` (meshes, and sampling
through them) and `kernels` (the compiled loops).
"""
