"""Whole runs of the very job that is asked about. They outrank the fit, which discounts what surprises it."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from raysearch.job import Layout, Workload
from raysearch.job.layout import DEGREES, PASSES, feature_settings
from raysearch.job.layouts import Floats, Layouts, coded

# How much fuller than a run that fitted a job with other options may be, and how much leaner than one that
# did not. A table describes its runs only roughly, and to repeat a crash is the worse mistake.
_MOST_FULLER, _MOST_LEANER = 1.02, 0.85
# With one of these a run says little of the same layout without it.
_OTHER_KINDS_OF_JOB = frozenset({"lora", "freeze_all_layers", "dpo", "fsdp"})


def job_key(workload: Workload) -> Hashable:
    """What a run table, a log and a script all say alike of one job. Its options may differ."""
    model = workload.model
    experts = model.experts and (model.experts.count, model.experts.topk, model.experts.ffn_hidden_size)
    attention = (model.hidden_size, model.num_attention_heads, model.kv_heads)
    batch = (workload.seq_length, workload.global_batch_size, workload.dtype, workload.precision)
    kind = _OTHER_KINDS_OF_JOB.intersection(feature_settings(workload.stack.features))
    # A table cannot say which layers have a window, nor always which are dense.
    mixers = tuple(kind.attends or kind.mixer for kind in model.layer_kinds)
    return mixers, attention, experts or model.ffn_hidden_size, model.vision, batch, kind


@dataclass(frozen=True)
class WholeRun:
    """What was measured, and what the fit says of the same run."""

    layout: Layout
    step_time_s: float | None
    peak_bytes: float | None
    out_of_memory: bool
    usable_bytes: float
    fitted_s: float
    fitted_bytes: float
    fitted_low_bytes: float
    """With all that the features which are not modelled may save."""

    @property
    def slowdown(self) -> float | None:
        return self.step_time_s and self.step_time_s / self.fitted_s

    @property
    def excess(self) -> float | None:
        """Its peak over the fitted one. Running out of memory shows the least of that, if it surprises."""
        if self.out_of_memory:
            return self.usable_bytes / self.fitted_bytes if self.fitted_bytes < self.usable_bytes else None
        return self.peak_bytes and self.peak_bytes / self.fitted_bytes

    def settles(self, low_bytes: float, usable_bytes: float) -> bool:
        """Whether the same layout must end as this run did, though its options or its device may differ."""
        fuller = (low_bytes / usable_bytes) / (self.fitted_low_bytes / self.usable_bytes)
        return fuller >= _MOST_LEANER if self.out_of_memory else fuller <= _MOST_FULLER


def typical(ratios: Iterable[float]) -> float:
    """The median. Of two middle ones it is the nearer to 1, so that one wild row of two moves nothing."""
    ratios = list(ratios) or [1]
    return float(np.clip(1, statistics.median_low(ratios), statistics.median_high(ratios)))


class _Penalties:
    """For layouts that agree with some runs in `names`, the least of those runs' ratios, if above `least`."""

    def __init__(
        self, names: Sequence[str], ratios: Iterable[tuple[Layout, float | None]], least: float
    ) -> None:
        found = defaultdict[tuple[int, ...], list[float]](list)
        for layout, ratio in ratios:
            found[tuple(coded(name, getattr(layout, name)) for name in names)] += [ratio] if ratio else []
        self._names, self._least = names, least
        self._factors = {key: min(own) for key, own in found.items() if min(own, default=0) > least}

    def __call__(self, x: Layouts) -> Floats:
        factors = np.full(len(x), float(self._least))
        for key, factor in self._factors.items():
            matches = [x.column(name) == size for name, size in zip(self._names, key, strict=True)]
            factors[np.all(matches, 0)] = factor
        return factors


class OwnRuns:
    """Those of one job. A run that was slower or fuller than the fit counts against its variants too.

    One of a layout that took a minute would otherwise win on a prediction of fifteen seconds.
    """

    def __init__(self, runs: Sequence[WholeRun] = (), slowdown: float = 1) -> None:
        """`slowdown` is typical of all whole runs, and holds for the job's layouts that have none."""
        self.by_layout = defaultdict[Layout, list[WholeRun]](list)
        for run in runs:
            self.by_layout[run.layout].append(run)
        self.time_factors = _Penalties(PASSES, ((run.layout, run.slowdown) for run in runs), slowdown)
        self.memory_factors = _Penalties(DEGREES, ((run.layout, run.excess) for run in runs), 1)
