"""`vp.measure`: a table of the size, position and intensity of each object in a label volume.

1. `operation.MeasureStage` tallies the objects of each block, and returns the tally as the block's record.
2. `operation.Measure.finish` merges the tallies on the driver. Both steps use `algorithms.measuring`.
3. `columns.table_columns` turns the sums into columns, such as centroids and mean intensities.
4. `table.write_table` writes the Parquet or CSV file, and `table.Table` reads it back.
"""
