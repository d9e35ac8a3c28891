"""`vp.select`: the labels whose rows of a table pass a condition.

1. `selection.Selection` applies the condition to the table, once for all images, on the driver.
2. `operation.SelectStage` stores the ids that pass, and then erases all others from each block.
3. `operation.Select.finish` merges the blocks' tallies into the boxes and sizes of the objects.
"""
