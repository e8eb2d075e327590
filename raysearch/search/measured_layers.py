"""What a result says of the layers that were measured, and of what the user's code refused."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import MappingProxyType

from raysearch.cost.estimator import Estimator
from raysearch.errors import InputError, RaysearchError
from raysearch.job import Job, Layout
from raysearch.job.launch import Launch
from raysearch.journal.records import Measurement, TrainingProbe, TrainingReport
from raysearch.journal.result import ProxyFailure
from raysearch.space.learned import refusals

_QUANTITIES = MappingProxyType(
    {
        "parameters": "parameters",
        "expert_parameters": "experts' parameters",
        "saved_bytes": "saved activations",
        "peak_bytes": "peak memory",
        "forward_s": "forward time",
        "backward_s": "backward time",
        **{f"{purpose}_bytes": f"{purpose} traffic" for purpose in ("tp", "cp", "ep")},
    }
)


def _runs_of_its_layers(job: Job, evidence: Sequence[Measurement]) -> list[TrainingProbe]:
    return [
        m.probe
        for m in evidence
        if isinstance(m.probe, TrainingProbe) and isinstance(m.outcome, TrainingReport)
        if m.probe.workload.has_the_layers_of(job.workload)
    ]


def require_runs_to_plan(
    job: Job, evidence: Sequence[Measurement], launch: Launch | None, is_asked: bool
) -> None:
    """Refuses a black box that has not been measured, and names the command that does that."""
    if not (box := job.workload.stack.black_box) or _runs_of_its_layers(job, evidence):
        return
    origin, folder = launch and launch.origin, shlex.quote(f"raysearch-out/{job.name}")
    options = f"{'--black-box ' if is_asked else ''}--work-dir {folder}"
    if origin and origin.content is not None:
        arguments = " ITS ARGUMENTS" if origin.words[1:] else ""
        command = f"raysearch run {shlex.quote(origin.words[0])}{arguments} {options}"
    else:
        command = f"raysearch run {options} -- YOUR TRAINING COMMAND"
    stale = any(isinstance(m.probe, TrainingProbe) and m.probe.workload.stack.black_box for m in evidence)
    raise InputError(
        f"{job.name} is a black box, as {box.reason}. Only proxy runs of its code can say what it costs"
        + (", and those of --measured had other flags" if stale else "")
        + f". Run `{command}`, for which one node is enough, and then plan with `--measured {folder}`."
    )


def require_runs(job: Job, evidence: Sequence[Measurement], failed: Sequence[ProxyFailure]) -> None:
    """Ends the run of a black box of which nothing was measured."""
    if job.workload.stack.black_box and not _runs_of_its_layers(job, evidence):
        why = "None fitted a node's devices, or the budget"
        if failed:
            why = f"The run of {failed[0].what} failed: {failed[0].cause}. Log: {failed[0].log}"
        raise RaysearchError(f"{job.name} is a black box, and no proxy run of it has trained. {why}")


def _listed(numbers: Sequence[int]) -> str:
    return " and ".join(filter(None, [", ".join(map(str, numbers[:-1])), str(numbers[-1])]))


def _of_a_black_box(estimator: Estimator, job: Job, reason: str) -> Iterator[str]:
    runs = _runs_of_its_layers(job, estimator.evidence)
    model, corrections = job.workload.model, estimator.corrections
    depths = sorted({run.workload.model.num_layers for run in runs})
    yield (
        f"it is a black box, as {reason}. Its layers are known only from {len(runs)} run(s) of your code, "
        f"with {_listed(depths)} of its {model.num_layers} layers"
    )
    unknown = [
        "its FLOPs, so there is no MFU",
        "whether sequence or context parallelism, or a saver inside its layers, would work, so none is added",
    ]
    if not any(each.excess.saved_bytes > -1 for each in corrections.watched(job.workload)):
        unknown.append("each layer's own cost, as the hook could not watch them, so only whole steps count")
    if (deepest := max(depths)) < model.num_layers:
        unknown.append(f"its layers after the first {deepest}, which are taken to repeat those")
        if model.mtp_layers or model.layers_for_every_kind < len(set(model.layer_kinds)):
            unknown.append("its leading dense layers and multi-token prediction, which proxy runs leave out")
    for name in ("cp", "ep"):
        if 1 < (most := max(run.layout.setting(name) for run in runs)) < job.devices:
            unknown.append(f"its cost above {name}={most}, which is scaled as a usual layer's")
    yield f"as a black box, it cannot know {'; '.join(unknown)}"


def _of_a_described_model(estimator: Estimator, job: Job) -> Iterator[str]:
    by_layer = defaultdict[str, list[str]](list)
    for layer, quantity, excess in estimator.corrections.disagreements(job.workload):
        if quantity in _QUANTITIES:
            by_layer[layer].append(f"{1 + excess:.2f} times the {_QUANTITIES[quantity]}")
        else:
            by_layer[layer].append(f"{'more' if excess > 0 else 'fewer'} frozen parameters")
    for layer, found in by_layer.items():
        what = "the output layer and the loss have" if layer == "loss" else f"a layer ({layer}) has"
        measured = f"{what} {', '.join(found)}"
        yield f"your runs disagree with the description, and the measurement is used: {measured}"


def notes_on_layers(estimator: Estimator, job: Job, own: Layout | None) -> tuple[str, ...]:
    if box := job.workload.stack.black_box:
        notes = list(_of_a_black_box(estimator, job, box.reason))
    else:
        notes = list(_of_a_described_model(estimator, job))
    notes += [
        f"your code refused {each}, so no more such layouts are tried or listed: `{each.cause}`"
        for each in refusals(job, estimator.evidence, own)
    ]
    return tuple(notes)
