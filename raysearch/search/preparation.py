"""What a run settles before it measures: the devices, the job on them, and whether that is worth starting."""

from dataclasses import dataclass, replace

from raysearch.cluster.pool import Pool, find_pool
from raysearch.cost.capacity import leanest, nothing_fits
from raysearch.cost.estimator import Estimator
from raysearch.errors import InputError
from raysearch.inputs.jobs import detected_hardware, job_to_run
from raysearch.inputs.layouts import layouts_to_compare, own_layout
from raysearch.inputs.measured import Learned, read_measured
from raysearch.inputs.request import Request
from raysearch.job import Layout
from raysearch.job.presets import PRESETS
from raysearch.journal.messages import Ready
from raysearch.search.own_trainer import trainer_for
from raysearch.space.legal import Space, require_space

# Probes can correct the preset's memory by a little, and never by this much.
_HOPELESS = 1.25


@dataclass(frozen=True)
class Problem:
    space: Space
    prior: Estimator
    """From the preset alone."""
    baseline: Layout | None
    compared: tuple[Layout, ...]
    learned: Learned
    notes: tuple[str, ...]


def check_before_starting(request: Request) -> None:
    """Whatever can be refused without a cluster."""
    if len(request.devices) > 1:
        raise InputError("`run` takes one device count; `plan` compares several")
    job, _ = job_to_run(request, request.hardware or PRESETS["cpu"], (*request.devices, 1)[0])
    trainer_for(request, job)
    if request.devices:
        require_space(job)
        layouts_to_compare(request, job)
    read_measured(request.measured, job.hardware)


def pool_for(request: Request) -> tuple[Pool, int]:
    """The part of the cluster that the job may use, and the job's own device count."""
    kind = request.hardware.device if request.hardware else None
    cluster = find_pool(
        kind, request.stall_timeout_s, request.resource, request.max_nodes, request.devices_per_node
    )
    devices = request.devices[0] if request.devices else cluster.default_devices()
    pool = cluster.trimmed(devices, request.devices_per_node)
    return replace(pool, node_timeout_s=request.node_timeout_s), devices


def problem_on(request: Request, device: Ready, pool: Pool, devices: int) -> Problem:
    """`device` is what the first ranks found."""
    hardware, guessed = detected_hardware(device, pool.per_node if pool.devices >= devices else None)
    job, left_out = job_to_run(request, request.hardware or hardware, devices)
    space, compared = require_space(job), tuple(layouts_to_compare(request, job))
    learned = read_measured(request.measured, job.hardware, device.setup, job.workload)
    prior = Estimator(job.hardware, job.workload.dtype)
    if leanest(prior, job)[1] > _HOPELESS * job.hardware.usable_bytes():
        raise nothing_fits(prior, job)
    baseline, remarks = own_layout(request, job)
    notes = left_out + remarks + learned.notes + (() if request.hardware else guessed)
    return Problem(space, prior, baseline, compared, learned, notes)
