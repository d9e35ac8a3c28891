"""Reading TIFF files: plain stacks, ImageJ hyperstacks, OME-TIFF, and Micro-Manager's formats.

tifffile parses the files and supplies the decoders. volproc does the reading, so that a box costs only the
strips or tiles that it touches, and so that damage is an error and never zeros.

1. `opening.open_tiff` chooses the image. One of three modules finds its levels and the page of each plane:
   `ome_image` with the help of `ome_xml`; `micromanager`; or `series` with `tags` and `makers`.
2. `reader.TiffReader` splits a box into one window for each page.
3. `pages.Tiff`, an open file, reads or decodes a window. `damage` tells it when tifffile has lost pages.

Some words are tifffile's. A page is one stored picture. A series is the pages that form one image. A keyframe
is the page whose tags stand for those of others. A segment is a strip or a tile. `page.shaped` is the length
of a page's five axes: planar samples, depth, y, x and interleaved samples. A page "is final" if its data is
one run of raw bytes.
"""
