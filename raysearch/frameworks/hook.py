"""The hook from the driver's side: the files that carry it to a node, and what its events say."""

import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import resources
from typing import Any

from raysearch.frameworks.logs import Log, read_log
from raysearch.job.layout import feature_settings
from raysearch.journal.records import Failure, LayerReport, TrainingProbe, TrainingReport

PACKAGE = "raysearch_hook"
_ON_THE_PATH = "import os, sys; sys.path.append(os.environ['RAYSEARCH_SCRATCH'] + '/hook')"
START = f"{_ON_THE_PATH}; from {PACKAGE}.hook.main import main; main()"
START_TO_VALIDATE = f"{_ON_THE_PATH}; from {PACKAGE}.hook.acceptance import main; main()"
# The first step makes the optimizer's state, and some versions log the first two as one.
WARM_UP_STEPS = 2
LEAST_TIMED_STEPS = 4
_BESIDE = ("devices/cuda_on_cpu.py", "devices/observers.py", "megatron_versions.py")
# A graph may not be captured over hooks, and gathered weights would pass for a layer's activations.
_NOT_WATCHED = {"cuda_graph", "fsdp"}
# They run one layer's forward pass within another's backward pass.
_PAIRING_PASSES = ("a2a_overlap", "moe_fb_overlap")


def hook_files() -> dict[str, bytes]:
    """By their paths under a folder that goes on Python's path."""
    rank = resources.files("raysearch") / "worker"
    names = [*_BESIDE, *(f"hook/{f.name}" for f in (rank / "hook").iterdir() if f.name.endswith(".py"))]
    files = {name: rank.joinpath(name).read_bytes() for name in names}
    files |= dict.fromkeys(("__init__.py", "devices/__init__.py"), b"")
    return {f"{PACKAGE}/{name}": content for name, content in files.items()}


def to_watch(probe: TrainingProbe, is_trial: bool) -> tuple[str, ...]:
    """Of each layer. Nothing is added to a trial's timed steps."""
    workload = probe.workload
    if workload.model.vision or feature_settings(workload.stack.features).keys() & _NOT_WATCHED:
        return ()
    if any(map(probe.layout.setting, _PAIRING_PASSES)):
        return ("parameters",)
    return ("parameters", "memory") if is_trial else ("parameters", "memory", "time")


def events(lines: Sequence[str], kind: str) -> Iterator[dict[str, Any]]:
    for line in lines:
        with suppress(ValueError, AttributeError):
            if (event := json.loads(line)).get("event") == kind:
                yield event


def report_of(
    probe: TrainingProbe, lines: Sequence[Sequence[str]], outputs: Mapping[int, str]
) -> TrainingReport | Failure:
    """From each rank's events, or else from the log lines that it printed."""
    steps = [list(events(each, "step")) for each in lines]
    logs = [
        read_log("\n".join(event["text"] for event in events(each, "log")) or outputs.get(rank, ""))
        for rank, each in enumerate(lines)
    ]
    wanted = probe.workload.global_batch_size
    for batch in {line.global_batch_size for log in logs for line in log.iterations} - {None, wanted}:
        return Failure(status="error", cause=f"it trained on a global batch of {batch}, and not {wanted}")
    log = max(logs, key=lambda each: len(each.iterations))
    report = _from_steps(steps, log) if all(steps) else _from_log(log, logs, lines)
    if len(report.step_times_s) < 2:
        cause = "it ended before two steps were timed, by the hook or in Megatron's iteration lines"
        return Failure(status="error", cause=cause)
    return report.replace(**_layers(probe, [next(events(each, "layers"), None) for each in lines]))


class StepsSoFar:
    """Follows the events of a run that is under way."""

    def __init__(self, probe: TrainingProbe) -> None:
        self._lines = [list[str]() for _ in range(probe.layout.world_size)]
        self._probe = probe

    def after(self, rank: int, line: str) -> TrainingReport | None:
        """A report, if this line ends a step on the last of the ranks, and two have been timed."""
        if rank >= len(self._lines) or not any(events([line], "step")):
            return None
        self._lines[rank].append(line)
        if min(map(len, self._lines)) < len(self._lines[rank]):
            return None
        report = report_of(self._probe, self._lines, {})
        return report if isinstance(report, TrainingReport) else None


def _layers(probe: TrainingProbe, by_rank: Sequence[Any]) -> dict[str, Any]:
    """Nothing, unless the hook found just as many layers as the model has."""
    layout = probe.layout
    if None in by_rank:
        return {}
    stages = [[by_rank[rank] for rank in layout.ranks_of(stage)] for stage in range(layout.stages)]
    layers = [alike for ranks in stages for alike in zip(*(rank["layers"] for rank in ranks), strict=False)]
    if layout.vpp > 1:
        if not all(isinstance(alike[0]["number"], int) for alike in layers):
            return {}
        layers.sort(key=lambda alike: alike[0]["number"])
    if len(layers) != probe.workload.model.num_layers:
        return {}
    head = _of_a_stage([rank["head"] for rank in by_rank]) if layout.stages == 1 else None
    return {"layers": list(map(_of_a_stage, layers)), "head": head}


def _of_a_stage(ranks: Sequence[Mapping[str, Any]]) -> LayerReport:
    """The most memory that any of its ranks needed, and their mean time."""
    fields = {name: value for name, value in ranks[0].items() if name != "number"}
    for names, over_ranks in (
        (("saved_bytes", "peak_bytes"), max),
        (("forward_s", "backward_s"), statistics.mean),
    ):
        for name in filter(fields.__contains__, names):
            fields[name] = over_ranks([rank[name] for rank in ranks if name in rank])
    return LayerReport(**fields)


def _from_steps(steps: Sequence[Sequence[Mapping[str, Any]]], log: Log) -> TrainingReport:
    by_step, logged = list(zip(*steps, strict=False)), {line.number: line for line in log.iterations}

    def series(name: str) -> tuple[float | None, ...]:
        # Only the last stage knows the loss.
        known = ([rank[name] for rank in step if rank[name] is not None] for step in by_step)
        return tuple(
            statistics.fmean(values) if values else getattr(logged.get(number), name, None)
            for number, values in enumerate(known, 1)
        )

    return TrainingReport(
        step_times_s=tuple(max(rank["time_s"] for rank in step) for step in by_step if step[0]["timed"]),
        peak_bytes=tuple(max(step["peak_bytes"] for step in rank) for rank in steps),
        flops=tuple(int(rank[-1]["flops"]) for rank in steps),
        losses=series("loss"),
        grad_norms=series("grad_norm"),
    )


def _from_log(log: Log, logs: Sequence[Log], lines: Sequence[Sequence[str]]) -> TrainingReport:
    peaks = []
    for own, each in zip(logs, lines, strict=True):
        hooked = [event["peak_bytes"] for event in events(each, "memory")]
        peaks.append(max([0, *hooked, *(line.peak_bytes for line in own.memory)]))
    return TrainingReport(
        step_times_s=tuple(line.step_time_s for line in log.iterations if not line.skipped)[WARM_UP_STEPS:],
        peak_bytes=tuple(peaks),
        flops=(0,) * len(lines),
        losses=tuple(line.loss for line in log.iterations),
        grad_norms=tuple(line.grad_norm for line in log.iterations),
    )
