"""Reading and writing Zarr 2, Zarr 3 and N5 stores.

A store is a tree of nodes, which are groups and arrays (`nodes.Node`). An image is a group whose arrays are
the levels of a pyramid. The outermost store around a node is its container.

To read an image:

1. `images.find_node` reads the JSON files at a path.
2. `images.open_node` finds the image's levels, and the package `metadata` says where each lies in space.
3. `array_reader.ChunkedReader` reads the voxels of one level, with `repairs` for sloppy metadata.

To write one, the engine calls these methods of `image_output.ImageOutput`:

1. `check` refuses an output that could harm other data, with the help of `containers`.
2. `fit` chooses chunks that no two blocks share, with the help of `chunking`.
3. `write_manifest` marks the output as begun. `manifests` says where that is kept.
4. `create_level` makes an empty array, and `open_level` returns an `array_writer.ArrayWriter` for it.
5. `publish` writes the metadata by which viewers find the levels, with ranges from `display`.

`added_levels.AddedLevels` does the same for levels that are added to an existing image.
`deleting` decides what may be deleted when an output is replaced.

A run can be killed between any two writes or deletions, so their order matters: what is left must never pass
for a finished image. Keep that order when you change this package.
"""
