"""`vp.measure`: a table of the size, position, shape and intensity of each object in a label volume.

1. `request.Request` holds the checked arguments, and `sampling` places volumes that are on other grids.
2. `tallying.MeasureStage` tallies the objects of each block, and returns the tally as the block's record.
3. For medians and the user's functions, `whole_objects.WholeObjectStage` then reads each object whole.
4. On the driver, `columns.table_parts` merges the records, which `sorting` keeps on the disk, into columns.
5. `table.write_table` writes the Parquet or CSV file, and `table.Table` reads it back.
"""
