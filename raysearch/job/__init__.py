"""Frozen, validated values that say what is trained, on what, and in which layout."""

from raysearch.job.framework_options import FrameworkOptions as FrameworkOptions
from raysearch.job.hardware import GIB as GIB
from raysearch.job.hardware import DeviceKind as DeviceKind
from raysearch.job.hardware import Hardware as Hardware
from raysearch.job.job import DTYPE_BYTES as DTYPE_BYTES
from raysearch.job.job import Dtype as Dtype
from raysearch.job.job import Framework as Framework
from raysearch.job.job import Job as Job
from raysearch.job.job import Workload as Workload
from raysearch.job.layer_kinds import LayerKind as LayerKind
from raysearch.job.layout import Layout as Layout
from raysearch.job.mixers import DeltaNet as DeltaNet
from raysearch.job.mixers import Mamba as Mamba
from raysearch.job.mixers import SparseAttention as SparseAttention
from raysearch.job.model import Experts as Experts
from raysearch.job.model import LatentAttention as LatentAttention
from raysearch.job.model import Model as Model
from raysearch.job.value import Value as Value
from raysearch.job.vision import Vision as Vision
