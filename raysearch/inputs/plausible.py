"""Figures that no run on a device could have, as when a column is in another unit."""

from functools import lru_cache

from raysearch.cost.estimator import Estimator
from raysearch.job import Hardware
from raysearch.job.lengths import at_extreme_lengths
from raysearch.job.precision import has_precision, peak_flops
from raysearch.job.presets import PRESETS
from raysearch.journal.records import Outcome, RecordedRun, TrainingProbe
from raysearch.workload.description import model_flops

# A bad network has cost published runs up to fifty times their speed.
_SLOWEST = 100
# A CPU's preset is a guess, and so is one that stands in for another device.
_ROUGH = 5
_MEMORY_ROUNDING = 1.1
# A table's rows share few workloads.
_flops = lru_cache(maxsize=256)(model_flops)


def why_implausible(
    probe: TrainingProbe, outcome: Outcome, hardware: Hardware, is_stand_in: bool = False
) -> str | None:
    """`is_stand_in` says that the hardware is only the preset nearest to the real device."""
    if not has_precision(hardware, probe.workload.precision):
        return f"it ran in {probe.workload.precision}, which {hardware.name} lacks"
    if not isinstance(outcome, RecordedRun):
        return None
    is_rough = is_stand_in or hardware.device == "cpu"
    peak_gib = max(outcome.peak_allocated_gib or 0, outcome.peak_reserved_gib or 0)
    # --memory-gib may be less than the device has.
    memory_gib = probe.memory_gib or max(hardware.memory_gib, PRESETS.get(hardware.name, hardware).memory_gib)
    if peak_gib > memory_gib * _MEMORY_ROUNDING * (_ROUGH if is_rough else 1):
        return f"its peak of {peak_gib:,.1f} GiB is more than the {memory_gib:g} GiB of one {hardware.name}"
    if not (time_s := outcome.step_time_s):
        return None
    fastest = max(peak_flops(hardware, each) for each in ("bf16", "fp32", probe.workload.precision))
    least_s = _flops(probe.workload) / (fastest * probe.layout.world_size)
    # A feature that is not modelled, such as unpadded sequences, may skip most of the work.
    if time_s < least_s and not (
        is_rough or probe.workload.stack.unmodelled or at_extreme_lengths(probe.workload)
    ):
        return f"its step of {time_s:.3g} s is faster than {hardware.name}'s peak allows, {least_s:.3g} s"
    # Few runs are that far from the peak, so few need a prediction.
    if time_s > _SLOWEST * least_s:
        times = time_s / Estimator(hardware, probe.workload.dtype).estimate_probe(probe).step_time_s
        if times > _SLOWEST * (_ROUGH if is_rough else 1):
            hint = ". Is it in milliseconds?" if 200 < times < 10_000 else ""
            return f"its step of {time_s:,.6g} s is {times:,.0f} times what {hardware.name} should take{hint}"
    return None
