"""The HTML page of `volproc report`, about an output and the outputs that it was made from.

1. `page.write_page` finds those outputs, and gathers a section for each from its manifest and work folder.
2. `figures` draws the slices, the flat fields, the map of block times and the histogram of object sizes.
3. The template page.html puts them on one page that needs no other file.

The package `viewer` has `vp.view`.
"""
