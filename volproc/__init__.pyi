# The public names. lazy_loader reads this file at run time, and type checkers and editors read it too.

from .engine.daisy_tasks.operation import from_daisy as from_daisy
from .engine.plan import plan as plan
from .engine.run import run as run
from .errors import InputError as InputError
from .errors import RunFailed as RunFailed
from .errors import StaleOutput as StaleOutput
from .errors import VolprocError as VolprocError
from .graph.collection import Collection as Collection
from .graph.collection import open_images as open_images
from .graph.opening import open as open
from .graph.volume import Volume as Volume
from .launch.command import Command as Command
from .launch.external import External as External
from .launch.local import Local as Local
from .launch.lsf import LSF as LSF
from .launch.slurm import Slurm as Slurm
from .ops.convert import convert as convert
from .ops.custom import Stage as Stage
from .ops.detect.operation import detect as detect
from .ops.map_blocks import map_blocks as map_blocks
from .ops.measure.operation import measure as measure
from .ops.measure.table import Table as Table
from .ops.mesh.operation import mesh as mesh
from .ops.mesh.result import Meshes as Meshes
from .ops.pyramid.operation import pyramid as pyramid
from .ops.resample.operation import resample as resample
from .ops.segment.flows.model import FollowFlows as FollowFlows
from .ops.segment.flows.operation import flows as flows
from .ops.segment.models.cellpose.model import Cellpose as Cellpose
from .ops.segment.models.threshold import Threshold as Threshold
from .ops.segment.models.watershed import Watershed as Watershed
from .ops.segment.mutex.model import MutexWatershed as MutexWatershed
from .ops.segment.operation import segment as segment
from .ops.segment.preview.operation import preview as preview
from .ops.select.operation import select as select
from .ops.stitch.fusion import fuse as fuse
from .ops.stitch.layout import Layout as Layout
from .ops.stitch.opening import open_tiles as open_tiles
from .ops.stitch.registration import register as register
from .report.viewer.command import view as view
from .storage.options import Storage as Storage

__version__: str
