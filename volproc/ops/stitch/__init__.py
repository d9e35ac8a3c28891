"""Stitching: from overlapping tiles to one volume.

1. `opening.open_tiles` finds the tiles and their stage positions, and returns `Tiles`. A *stage position*
   is where the microscope's stage put a tile; it has nothing to do with the stages of an operation.
   `tile_metadata` takes them from the tiles' files, and joins the files that are channels of one tile.
2. `registration.register` measures where the tiles really lie. Its stages share one
   `RegistrationSettings`, and run in this order:

   a. `rigid.FindGridSteps` ("overlap"), only for a grid whose overlap is not known, or
      `orientation.FindOrientation` ("orientation"), only for stage positions from the tiles' files;
   b. `rigid.MatchPairs` ("pairs") measures the shift between each two tiles that overlap;
   c. `rigid.SolvePositions` ("solve") places all tiles at once;
   d. `elastic.MatchPatches` ("patches") matches small patches of each overlap;
   e. `elastic.FitMeshes` ("mesh") fits the distortion of the lens, and a smooth warp to each tile.

3. The result is a `Layout`. `layout_file` reads and writes its file, and `picture` draws it.
4. `fusion.fuse` places the tiles in a `Mosaic`, and its stage `BlendTiles` ("fuse") blends them. With `flat`
   or `dark`, the package `shading` corrects them as they are read.

The numerics are in `volproc.algorithms.stitching`, and files of positions in `volproc.storage.tiles`.
"""
