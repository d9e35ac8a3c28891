"""The functions of `cellpose.contrib.distributed_segmentation`, with the same arguments, run by volproc.

1. `arrays.py` has `numpy_array_to_zarr` and `wrap_folder_of_tiffs`, which prepare the input.
2. `arguments.py` turns Cellpose's arguments into a volume, a model and workers.
3. `distributed.py` has `process_block`, which tries one block, and `distributed_eval`, which segments all.
"""

from volproc.compat.arrays import numpy_array_to_zarr, wrap_folder_of_tiffs
from volproc.compat.distributed import distributed_eval, process_block

__all__ = ["distributed_eval", "numpy_array_to_zarr", "process_block", "wrap_folder_of_tiffs"]
