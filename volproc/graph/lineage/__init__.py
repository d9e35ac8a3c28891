"""What a stored result was made from, and whether any of that has been redone or edited since.

This package loads no plan, and decodes no voxels.

1. `versions` tells from a manifest which version of each input the result was made from.
2. `sources` finds each input where it lies now, as an `InputState`, and compares it with that version.
3. `walk` follows the sources of the sources, for `status`, `resume` and `report`.
4. `reading` warns the user who reads a result that is out of date.

During a run, `files` records the state of the files of each input, and notices edits by other programs.
"""
