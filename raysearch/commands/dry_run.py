"""--dry-run: what a run would measure and for how long, worked out from the preset with no cluster."""

from pathlib import Path
from typing import Any

from raysearch.cluster.pool import Pool
from raysearch.cost.estimator import Estimator
from raysearch.frameworks.secrets import Secrets
from raysearch.inputs.jobs import job_to_run
from raysearch.inputs.layouts import own_layout
from raysearch.inputs.request import Request
from raysearch.job import Hardware
from raysearch.job.presets import PRESETS
from raysearch.job.settings import RankSettings
from raysearch.journal.records import Probe, TrainingProbe
from raysearch.profiling.probes import SECONDS_PER_PROXY_RUN, SECONDS_PER_RUN, choose_probes, rough_time_s
from raysearch.profiling.proxy_runs import largest_faithful_run
from raysearch.profiling.script_trainer import trainer_for
from raysearch.search.capacity import likely_layouts
from raysearch.search.durations import trial_time_s
from raysearch.search.shortlist import shortlist
from raysearch.space.legal import require_space


def _likely_hardware(request: Request) -> Hardware:
    found = (
        name
        for name, file in (("ascend-910b", "davinci0"), ("a100", "nvidia0"))
        if Path("/dev", file).exists()
    )
    return PRESETS[next(found, "ascend-910b" if request.framework == "mindspeed" else "cpu")]


def _missing_entry_point(request: Request) -> list[str]:
    """Only a note, since the nodes may have what this machine lacks."""
    launch = request.launch
    if not launch or launch.module or (launch.directory / launch.entry_point).is_file():
        return []
    return [
        f"the entry point is missing: there is no {launch.entry_point} in {launch.directory} "
        "on this machine. The run will fail unless every node has it"
    ]


def dry_run(request: Request, notes: tuple[str, ...]) -> dict[str, Any]:
    hardware = request.hardware or _likely_hardware(request)
    job, left_out = job_to_run(request, hardware, (*request.devices, hardware.devices_per_node)[0])
    per_node = min(job.devices, job.hardware.devices_per_node)
    pool = Pool(hardware.device, min(-(-job.devices // per_node), request.max_nodes or job.devices), per_node)
    prior = Estimator(job.hardware, job.workload.dtype)
    space = require_space(job)
    trainer = trainer_for(request.part(RankSettings), job)
    memory_gib, (baseline, remarks) = job.hardware.memory_gib, own_layout(request, job)

    secrets = Secrets.of(request.launch)

    def row(kind: str, probe: Probe, seconds: float) -> dict[str, Any]:
        devices = per_node * getattr(probe, "nodes", pool.nodes if kind == "trial" else 1)
        if isinstance(probe, TrainingProbe):
            command = trainer.command_line(probe, seconds, prior.estimate_probe(probe).step_time_s)
            command = secrets.hide_in_shell(command) if request.launch else command
        else:
            command = trainer.worker_command_line
        device_s = devices * (trial_time_s if kind == "trial" else rough_time_s)(probe, prior, per_node)
        return {"kind": kind, "what": str(probe), "command": command, "device_seconds": device_s}

    likely, trials_follow = likely_layouts(prior, space), request.validations > 0
    probes = choose_probes(prior, job, likely, pool, memory_gib, trainer.program, trials_follow, baseline)
    rows = [
        row("crop" if probe.kind == "training" else probe.kind, probe, SECONDS_PER_PROXY_RUN)
        for probe in probes
    ]
    layouts = dict.fromkeys(filter(None, [baseline, *shortlist(prior, space, request.validations + 1)]))
    for x in list(layouts)[: request.validations]:
        trial = largest_faithful_run(prior, job, x, pool, memory_gib, trainer.program, x == baseline)
        rows += [row("trial", trial, SECONDS_PER_RUN)] if trial else []
    assumed = (
        f"this assumes {pool} like the {hardware.name} preset, and an empty journal. "
        "Which candidates get a trial depends on what the probes find"
    )
    if box := job.workload.stack.black_box:
        notes += (
            f"it is a black box, as {box.reason}. The times here are those of a usual model of its size",
        )
    notes = (*_missing_entry_point(request), *notes, *left_out, *remarks, *trainer.notes, assumed)
    return {
        "probes": rows,
        "device_hours": sum(each["device_seconds"] for each in rows) / 3600,
        "notes": list(map(secrets.hide_in_prose, notes)),
    }
