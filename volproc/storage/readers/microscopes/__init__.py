"""Reading the files that microscopes and their programs save. Each module adapts one format's library.

| Module | Format | Library |
|---|---|---|
| `czi`, `czi_subblocks` | Zeiss | czifile |
| `nd2` | Nikon | nd2 |
| `lif` | Leica | liffile |
| `mrc` | MRC and CCP4 | mrcfile |
| `imaris` | Imaris | h5py |
| `bdv`, `bdv_xml` | BigDataViewer and BigStitcher | h5py, or volproc's Zarr and N5 readers |

Each has the two functions that a row of `formats.FORMATS` names: one lists the images of a file, and one
opens an image. That one fills in a `five_axes.Header`, and returns a `FiveAxesReader` for each level.
Each tile of a mosaic is an image of its own, whose reader has a `stage_position`.

`on_hdf5` tells Imaris and BigDataViewer from other HDF5 files. Micro-Manager's files are in `readers.tiff`.
"""
