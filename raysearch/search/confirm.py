"""Confirms finalists' memory with a shape-only step of the real megatron-core model, in a child process."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import raysearch
from raysearch.cluster.plans import work_of
from raysearch.cluster.reaper import SCRATCH_VARIABLE, Reaper
from raysearch.cluster.variables import device_variables
from raysearch.cost.estimator import Estimator
from raysearch.cost.memory import memory_parts
from raysearch.errors import RaysearchError
from raysearch.job import GIB, FrameworkOptions, Job, Layout
from raysearch.job.layouts import Layouts
from raysearch.job.presets import PRESETS
from raysearch.journal.records import TrainingProbe
from raysearch.journal.result import Traced
from raysearch.space.dimensions import DIMENSIONS
from raysearch.worker.protocol import Task

_TIMEOUT_S_PER_LAYOUT = 600
_FINALISTS = 3
_CHILD_VARIABLES = {
    "TORCHDYNAMO_DISABLE": "1",
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    # Without CANN's environment, torch_npu would make `import torch` fail.
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
}
_CLOSE_TO_THE_LIMIT = 0.75


@dataclass(frozen=True)
class Confirmed:
    traced: Mapping[Layout, Traced] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def _as_the_trainer_runs_it(estimator: Estimator, job: Job, layout: Layout) -> TrainingProbe:
    """The fullest stage, with no more micro-batches than fill the pipeline."""
    workload = job.workload
    costs = estimator.costs(workload, Layouts.of([layout]), all_stages=True)
    stage = int(estimator.peaks(costs)[0].argmax())
    micro_batches = min(workload.micro_batches(layout), layout.stages * (3 if layout.vpp > 1 else 1))
    return TrainingProbe(
        workload=workload.replace(
            model=workload.model.replace(mtp_layers=0),
            global_batch_size=micro_batches * layout.dp * layout.micro_batch_size,
            stack=FrameworkOptions(grad_dtype=workload.stack.grad_dtype, routing_spread=0),
        ),
        layout=layout.with_settings(
            {
                name: each.as_built_in_trainer_runs_it(layout.setting(name))
                for name, each in DIMENSIONS.items()
            }
        ),
        devices_per_node=job.hardware.devices_per_node,
        fake_rank=layout.ranks_of(stage)[0],
    )


def _traced_bytes(probes: Sequence[TrainingProbe]) -> list[int]:
    # The step can take minutes, and must not outlive a driver that is killed.
    reaper = Reaper(mark := tempfile.mkdtemp(prefix="raysearch-shapes-"))
    variables = device_variables("cpu", on_one_node=True) | _CHILD_VARIABLES | {SCRATCH_VARIABLE: mark}
    try:
        child = subprocess.run(
            [sys.executable, "-m", "raysearch.worker.shapes"],
            input=Task(tuple(map(work_of, probes))).to_line(),
            # The folder that holds this raysearch, which may not be installed.
            cwd=Path(raysearch.__file__).parents[1],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_S_PER_LAYOUT * len(probes),
        )
    except subprocess.TimeoutExpired as error:
        raise RaysearchError(
            f"the shape-only step took over {error.timeout:.0f} s. Pass --confirm 0."
        ) from error
    finally:
        reaper.close()
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2]
        raise RaysearchError(f"the shape-only step failed: {cause}. --confirm 0 skips it.")
    return [int(line) for line in child.stdout.splitlines()[-len(probes) :]]


def confirm_memory(
    estimator: Estimator, job: Job, count: int | None, best_first: Sequence[Layout]
) -> Confirmed:
    """Trace the first `count`. With None, those of the first three that come close to the limit."""
    if job.workload.stack.black_box:
        return Confirmed(notes=("a shape-only step cannot confirm a black box's memory",) if count else ())
    usable_gib = job.hardware.usable_bytes() / GIB
    finalists = best_first[: _FINALISTS if count is None else count]
    predicted = {layout: estimator.estimate(job.workload, layout).peak_allocated_gib for layout in finalists}
    layouts = [x for x in finalists if count or predicted[x] > _CLOSE_TO_THE_LIMIT * usable_gib]
    probes = [_as_the_trainer_runs_it(estimator, job, layout) for layout in layouts]
    try:
        peaks = _traced_bytes(probes) if probes else []
    except RaysearchError as error:
        if count:
            raise
        # A step that nobody asked for must not cost a run its result.
        return Confirmed(notes=(f"the finalists' memory was not confirmed, as {error}",))
    # Described for an accelerator, since a trace has none of gloo's copies, but with no library workspace.
    plain, found = Estimator(PRESETS["a100"].replace(workspace_mib=0), job.workload.dtype), {}
    for layout, probe, traced in zip(layouts, probes, peaks, strict=True):
        costs = plain.costs(probe.workload, Layouts.of([probe.layout]), all_stages=True)
        described = memory_parts(costs)[:, probe.fake_stage].sum()
        excess_gib = max(traced - described, 0) / GIB
        found[layout] = Traced(
            peak_allocated_gib=traced / GIB,
            described_gib=described / GIB,
            fits=predicted[layout] + excess_gib <= usable_gib,
        )
    refuted = [layout for layout, trace in found.items() if not trace.fits]
    return Confirmed(
        found, tuple(f"{x} was dropped: a shape-only step shows that it does not fit" for x in refuted)
    )
