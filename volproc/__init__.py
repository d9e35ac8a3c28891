"""Process microscopy volumes that are larger than memory, block by block.

`open` gives a `Volume`. Operations such as `segment` and `pyramid` take volumes and return lazy results,
and `run` computes them.

The names in `__all__`, `volproc.compat` and the command line are public. The rest may change.
"""

import lazy_loader

from volproc.version import VERSION

# The names in __init__.pyi load on first use, so that `volproc --help` and each worker import only
# what they need.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

__version__ = VERSION
__all__.append("__version__")
