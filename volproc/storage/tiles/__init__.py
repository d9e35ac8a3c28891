"""Finding the tiles of a scan, and reading where the microscope's stage put them.

`vp.open_tiles` goes through these steps. None of them reads a voxel.

1. If it is given a file of positions, `position_files.read_positions` parses that file into `Positions`,
   and `position_files.locate_tiles` finds the tiles that it names. The parsers are `fiji` (Fiji and
   MIST) and `tables` (CSV), and both read their coordinates with `numbers.read_numbers`.
2. If it is given a folder, a pattern or the file of a mosaic, `finding.find_tiles` lists the tiles.
3. `channels` tells which files are the channels of one tile.
4. For tiles that state no positions, `grids` finds each tile's row and column, from `grid=` or its name.

To read another tool's file, write a parser that returns `Positions`, and call it from
`position_files.parse_positions`.
"""
