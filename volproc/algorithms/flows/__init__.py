"""Cellpose's arithmetic, arranged so that any part of a volume gets the result of the whole.

*Flows* are what Cellpose's network returns: for each voxel a direction towards the centre of its cell, and
last a channel `cellprob` that is high inside cells. All arrays here have three spatial axes. An image is a
volume of one plane.

From the image to the flows:

1. `resizing.Resizer` brings a box of the image to the network's scale, and later the flows back.
2. `tiling.TileLayout` has the tiles that Cellpose would cut, and gives each to one block.
3. A block's *share* is the weighted sum of its tiles' flows. `packing` makes it compress well.

From the flows to objects, which `following.find_objects` does for one box:

1. `paths` follows the flows from each voxel to its end point.
2. `seeds` makes an object of each cluster of end points, and tells whether the window was large enough.
3. In planes, `flow_check` drops the objects whose shape does not explain their flows.
4. `planes` joins the objects of neighbouring planes.
"""
