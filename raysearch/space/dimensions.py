"""Every search dimension. The rules, the flags, `--fix`, run tables, the report and the manual read this."""

from types import MappingProxyType

from raysearch.job.dimension import Dimension
from raysearch.schedules.interleaved import VirtualStages
from raysearch.space import degrees
from raysearch.space.encoder import (
    EncoderDataParallel,
    EncoderRecompute,
    EncoderStages,
    EncoderTensorParallel,
)
from raysearch.workload.features import FEATURES, LAYER_COUNTS, SAVERS

_IN_ORDER: tuple[Dimension, ...] = (
    EncoderStages(),
    EncoderTensorParallel(),
    degrees.TensorParallel(),
    degrees.ContextParallel(),
    degrees.PipelineParallel(),
    degrees.DataParallel(),
    EncoderDataParallel(),
    VirtualStages(),
    degrees.ExpertTensorParallel(),
    degrees.ExpertParallel(),
    degrees.SequenceParallel(),
    degrees.MicroBatch(),
    *(feature for feature in FEATURES if feature.searched),
    EncoderRecompute(),
)
DIMENSIONS = MappingProxyType(
    {each.name: each for each in sorted(_IN_ORDER, key=lambda each: not each.in_parallel_config)}
)
"""By name, in the order in which they are chosen."""
CHOSEN_TO_FIT = frozenset(each.name for each in (*SAVERS, *LAYER_COUNTS))
"""They are no part of the space. `search.savers` chooses them for each layout."""
KEPT_FEATURES = tuple(feature for feature in FEATURES if not feature.searched)
"""Modelled, and left as the user set them."""
