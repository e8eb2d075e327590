"""How far the features that are not modelled may move memory, before and after a run with them."""

from collections.abc import Iterable, Sequence

import numpy as np

from raysearch.cost.evidence import RunGroup
from raysearch.job import FrameworkOptions, Workload
from raysearch.job.framework_options import Ignored
from raysearch.job.layouts import Floats, Layouts, Mask
from raysearch.job.lengths import Lengths

# The ends of a feature's range lie this many standard deviations out.
_RANGE_SIGMAS = 2
_LEAST_FACTOR = 0.05
# A judgement: the usual layer says little of one whose memory the hook could not watch.
_UNWATCHED = Ignored(flags=(), state=(0.5, 2), activations=(0.3, 3))


def reach(features: Iterable[Ignored]) -> Floats:
    """The least and the most that they multiply each part of memory by, shape (2, parts)."""
    ranges = [[each.state, *[each.activations] * 3, (1, 1)] for each in features]
    return np.asarray(np.prod([[(1.0, 1.0)] * 5, *ranges], 0)).T


class MeasuredFlags:
    """A flag that is not modelled stops being a doubt once a peak has been measured with it.

    The fit is then free to move each part of memory as far as the flag may have.
    """

    def __init__(self, groups: Sequence[RunGroup]) -> None:
        with_peaks = [each for each in groups if each.has_peaks and not Lengths.of(each.workload).vary]
        self._groups = [each for each in with_peaks if each.workload.stack.ignored]
        features = {feature for each in self._groups for feature in each.workload.stack.ignored}
        boxes = [each for each in with_peaks if each.workload.stack.black_box]
        if boxes and not any(each.has_watched_memory for each in boxes):
            features.add(_UNWATCHED)
        self.doubts = np.abs(np.log(np.maximum(reach(features), _LEAST_FACTOR))).max(0) / _RANGE_SIGMAS
        """As `MemoryRegressor` takes them."""

    def still_open(self, workload: Workload) -> FrameworkOptions:
        """Its options without the flags that it has been measured with."""
        options = workload.stack
        seen = {each for group in self._runs_of(workload) for each in group.workload.stack.ignored}
        if not (settled := [each for each in options.ignored if each in seen and each.is_of_flags]):
            return options
        return options.replace(
            ignored=[each for each in options.ignored if each not in settled],
            unmodelled=[name for name in options.unmodelled if name not in map(str, settled)],
        )

    def may_share_less(self, workload: Workload, x: Layouts) -> Mask:
        """Where a saving of state that was measured may not hold, since it may come from sharding."""
        runs = [layout for group in self._runs_of(workload) for layout in group.layouts]
        is_like_a_run = [(x.zero_stage == run.zero_stage) & (x.dp * x.cp >= run.dp * run.cp) for run in runs]
        return np.asarray(~np.any(is_like_a_run, 0) if runs else np.zeros(len(x), bool))

    def _runs_of(self, workload: Workload) -> list[RunGroup]:
        return [
            group for group in self._groups if group.workload.has_the_layers_of(workload, any_options=True)
        ]
