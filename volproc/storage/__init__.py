"""Files and stores: reading volumes from them, and writing outputs to them.

To read a volume:

1. `readers.opening.open_levels` finds the format of a path in the table `readers.formats`.
2. That format's module collects what the file says of itself, as `FileMetadata`.
3. `file_metadata.interpret` turns that into a `Meta`, with the axes in the order tczyx.
4. A `Reader` for each level then reads boxes of voxels.

An `Output` is a place that one operation writes: an image (`zarr_n5.image_output.ImageOutput`), levels
added to an image (`zarr_n5.added_levels.AddedLevels`), or a single file (`FileOutput`). Each carries a
`Manifest`, which says how it was made and whether it is complete.

`fs` reaches local and remote files, and `tiles` reads files that list the positions of tiles.
"""
