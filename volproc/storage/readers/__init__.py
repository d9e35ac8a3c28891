"""Opening an input: from a path, a URL or an array to one `Reader` for each of its levels.

1. `opening.open_levels` decides what the input is.
2. A file goes to `formats`, whose table names the function that opens it: in `tiff`, `microscopes`,
   `hdf5`, `pictures` or `npy`. A folder, a glob or a list of files goes to `folders`, which joins the files
   in the grid that `naming` finds in their names. An array goes to `objects`, and a Zarr or N5 store to
   `storage.zarr_n5`.
3. Each of those reads metadata only, and has `file_metadata.interpret` turn it into a `Meta`.
4. Voxels are read later, usually in a worker, by `Reader.read`.

`five_axes` and `acquisitions` hold what the formats of microscopes share.

To add a format, see the docstring of `storage.reader.Reader`.
"""
