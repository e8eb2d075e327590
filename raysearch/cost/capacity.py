"""What to say when no layout fits."""

import math

import numpy as np

from raysearch.cost.estimator import Estimator
from raysearch.errors import NothingFitsError
from raysearch.job import GIB, Job
from raysearch.space.layouts import FULL, Layouts
from raysearch.space.legal import divisors, legal_space

_MOST_DEVICES = 2**17


def _leanest(job: Job, devices: int) -> Layouts:
    """The part of a space that holds its smallest layout: full recompute and one sequence at a time."""
    lean = {
        "recompute": (FULL,),
        "micro_batch_size": (1,),
        "vpp": (1,),
        "tp_overlap": (0,),
        "fused_permute": (0,),
    }
    return legal_space(job.replace(devices=devices, fix=lean | job.fix)).layouts


def _fits(estimator: Estimator, job: Job, devices: int) -> bool:
    layouts = _leanest(job, devices)
    return (
        bool(len(layouts))
        and estimator.peak_high_bytes(job.workload, layouts).min() <= job.hardware.usable_bytes()
    )


def fewest_devices(estimator: Estimator, job: Job) -> int | None:
    """The smallest larger cluster on which a layout fits: whole nodes, or an equal part of one."""
    per_node = job.hardware.devices_per_node
    for devices in divisors(per_node):
        if devices > job.devices and _fits(estimator, job, devices):
            return devices
    nodes = 2 ** math.ceil(math.log2(job.devices // per_node + 1))
    while not _fits(estimator, job, nodes * per_node):
        nodes *= 2
        if nodes * per_node > _MOST_DEVICES:
            return None
    # Fitting is not monotonic in the count, so the counts below are tried in turn, at most 32 of them.
    step = max(nodes // 32, 1)
    counts = (n * per_node for n in range(step, nodes, step))
    return next((n for n in counts if n > job.devices and _fits(estimator, job, n)), nodes * per_node)


def nothing_fits(estimator: Estimator, job: Job, space: Layouts) -> NothingFitsError:
    peaks, hardware = estimator.peak_high_bytes(job.workload, space), job.hardware
    closest = int(np.argmin(peaks))
    needed_gib = peaks[closest] / GIB * (1 + hardware.fragmentation) + hardware.runtime_gib
    devices = fewest_devices(estimator, job)
    remedy = f"It fits on {devices} devices." if devices else "More devices do not help."
    return NothingFitsError(
        f"no layout of {job.name} fits {job.devices} x {hardware.memory_gib:.3g} GiB. "
        f"The closest ({space[closest]}) needs {needed_gib:.4g} GiB a device. {remedy}"
    )
