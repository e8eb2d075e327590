"""How much of a space fits, and what to say when nothing does."""

import math

import numpy as np

from raysearch.cost.estimator import Estimator
from raysearch.errors import NothingFitsError
from raysearch.job import GIB, Job, Layout
from raysearch.job.layouts import FULL, Layouts
from raysearch.search.savers import Savers
from raysearch.search.stage_balancing import evenly_loaded, improved
from raysearch.space.degrees import divisors
from raysearch.space.dimensions import DIMENSIONS
from raysearch.space.fix import with_fixed_ends
from raysearch.space.legal import Space

_MOST_DEVICES = 2**17
_SPLITS_TO_IMPROVE = 40
SAMPLED_LAYOUTS = 100_000
# Those that fit are counted up to the first number. Beyond it, a sample gives their share within a point.
_COUNTED_LAYOUTS, _SAMPLED_TO_COUNT = 400_000, 20_000
_LIKELY_LAYOUTS, _LIKELY_OF_A_SAMPLE = 5_000, 200
# Probes can correct the preset's memory by a little, and never by this much.
_HOPELESS = 1.25
# A vision-language layout is scored stage by stage, which takes about this much longer.
_LISTED_STAGES_COST = 10


def sample(estimator: Estimator, space: Space, most: int = SAMPLED_LAYOUTS) -> Layouts:
    """The space's layouts with their most even stages, or a random part of a large one."""
    workload = space.job.workload
    layouts = space.layouts(most // _LISTED_STAGES_COST if workload.model.vision else most)
    return evenly_loaded(estimator, workload, layouts)


def fitting(estimator: Estimator, space: Space) -> tuple[int, bool]:
    """How many layouts fit with their most even stages and most savers, and whether that is an estimate."""
    most = _COUNTED_LAYOUTS if space.count <= _COUNTED_LAYOUTS else _SAMPLED_TO_COUNT
    layouts = sample(estimator, space, most)
    peaks = estimator.peak_high_bytes(space.job.workload, Savers(estimator, space).with_largest_set(layouts))
    share = (peaks <= estimator.hardware.usable_bytes()).mean()
    return round(share * space.count), len(layouts) < space.count


def likely_layouts(prior: Estimator, space: Space) -> Layouts:
    """Those that may fit and be fast, the fastest first."""
    layouts = sample(prior, space)
    scores = prior.score(space.job.workload, layouts)
    most_bytes = max(_HOPELESS * prior.hardware.usable_bytes(), scores.peak_high_bytes.min())
    with_savers = prior.fits(space.job.workload, Savers(prior, space).with_largest_set(layouts))
    rows = np.flatnonzero((scores.peak_high_bytes <= most_bytes) | with_savers)
    count = max(_LIKELY_LAYOUTS * len(layouts) // space.count, _LIKELY_OF_A_SAMPLE)
    likely = rows[np.argsort(scores.step_time_s[rows], kind="stable")[:count]]
    if space.job.workload.stack.black_box:
        # Its layers may be much larger than the stand-in's, and then need a tp that looks slow.
        fastest = np.argsort(scores.step_time_s, kind="stable")
        likely = np.append(likely, fastest[np.unique(layouts.tp[fastest], return_index=True)[1]])
    return layouts.take(likely)


def leanest(estimator: Estimator, job: Job) -> tuple[Layout | None, float]:
    """The legal layout that needs the least memory, and its upper bound in bytes."""
    lean = {name: (0,) for name, dimension in DIMENSIONS.items() if not dimension.changes_memory}
    lean |= {"vpp": (1,), "micro_batch_size": (1,)}
    space = Space(job.replace(fix=lean | {"recompute": (FULL,)} | job.fix))
    if not space.count:
        # Some models cannot recompute whole layers.
        space = Space(job.replace(fix=lean | job.fix))
    layouts = Savers(estimator, space).leanest(with_fixed_ends(job, space.layouts()))
    if not len(layouts):
        return None, math.inf
    if job.workload.model.vision:
        layouts = evenly_loaded(estimator, job.workload, layouts)
        layouts = layouts.take(
            np.argsort(estimator.peak_high_bytes(job.workload, layouts))[:_SPLITS_TO_IMPROVE]
        )
        layouts = improved(estimator, job.workload, layouts)
    peaks = estimator.peak_high_bytes(job.workload, layouts)
    return layouts[int(peaks.argmin())], float(peaks.min())


def _fits(estimator: Estimator, job: Job, devices: int) -> bool:
    return leanest(estimator, job.replace(devices=devices))[1] <= job.hardware.usable_bytes()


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


def nothing_fits(estimator: Estimator, job: Job) -> NothingFitsError:
    hardware, (closest, peak_bytes) = job.hardware, leanest(estimator, job)
    needed_gib = peak_bytes / GIB * (1 + hardware.fragmentation) + hardware.runtime_gib
    devices = fewest_devices(estimator, job)
    remedy = f"It fits on {devices} devices." if devices else "More devices do not help."
    return NothingFitsError(
        f"no layout of {job.name} fits {job.devices} x {hardware.memory_gib:.3g} GiB. "
        f"The closest ({closest}) needs {needed_gib:.4g} GiB a device. {remedy}"
    )


def prior_if_it_may_fit(job: Job) -> Estimator:
    """The preset's estimator. Raises NothingFitsError for a job that is not worth profiling."""
    prior = Estimator(job.hardware, job.workload.dtype)
    if job.workload.stack.black_box:
        return prior
    layout, _ = leanest(prior, job)
    least_gib = layout and prior.estimate(job.workload, layout).peak_allocated_low_gib
    if not least_gib or least_gib * GIB > _HOPELESS * job.hardware.usable_bytes():
        raise nothing_fits(prior, job)
    return prior
