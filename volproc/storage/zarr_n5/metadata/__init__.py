"""The JSON in which Zarr and N5 stores describe their arrays, and say where the voxels lie in space.

To open an array:

1. `arrays.layout_of` reads its shape, type and chunks.
2. `ome.stated_by` reads its axes, voxel size and position, if its image has OME-Zarr metadata. Otherwise
   `dialects.stated_by` reads the attributes of funlib, CellMap and the N5 tools, and `n5_projects` adds what
   BigDataViewer and Paintera keep outside the image.
3. `file_metadata.interpret` checks the result, and makes a `Meta` of it.
4. `extras.restored` adds what volproc stored because no standard has a place for it.

The modules that read a convention also write it. `new_levels` writes the place of an added level in whatever
convention its image uses. To read another program's attributes, add a case to `dialects.stated_by`.
"""
