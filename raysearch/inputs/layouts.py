"""The layouts that a user gives: their own, which is the baseline, and those to compare."""

from typing import NamedTuple

from raysearch.errors import InputError
from raysearch.frameworks.own_layout import as_searched, is_approximate, why_refused
from raysearch.frameworks.versions import version_of
from raysearch.inputs.features import read_features
from raysearch.inputs.request import Request
from raysearch.job import Job, Layout
from raysearch.job.arguments import Arguments
from raysearch.job.layout import feature_settings
from raysearch.space.dimensions import CHOSEN_TO_FIT, DIMENSIONS
from raysearch.space.limits import broken_limits
from raysearch.space.rules import completed, why_illegal, without_idle_settings


class GivenLayouts(NamedTuple):
    baseline: Layout | None
    compared: list[Layout]
    notes: tuple[str, ...]


def given_layouts(request: Request, job: Job) -> GivenLayouts:
    baseline, notes = own_layout(request, job)
    compared = [_checked(_with_its_savers(x, request, job), job, baseline) for x in request.compare]
    for layout in compared:
        if layout != baseline and (broken := broken_limits(job.limits, job.workload, layout)):
            notes += (f"{layout} is only compared, and is not searched: {broken[0].because}",)
    return GivenLayouts(baseline, compared or ([baseline] if baseline else []), notes)


def _with_its_savers(layout: Layout, request: Request, job: Job) -> Layout:
    """A saver that `--features` names is one that the job uses, in whichever layout."""
    if request.launch:
        return layout
    held = read_features(request.features, job.framework, job.workload, None).held
    savers = {name: v for name, v in held.items() if name in CHOSEN_TO_FIT and not layout.setting(name)}
    return layout.with_settings(savers) if savers else layout


def _checked(layout: Layout, job: Job, baseline: Layout | None = None) -> Layout:
    layout = completed(layout, job.workload, job.devices)
    if layout == baseline:
        return layout
    reason = why_illegal(job.workload, layout)
    if layout.world_size != job.devices:
        reason = f"it takes {layout.world_size} devices, not {job.devices}"
    for name in set(feature_settings(layout.features)) - (set(DIMENSIONS) - set(Layout.model_fields)):
        reason = f"{name} is not a feature that is searched"
    if reason:
        raise InputError(f"the layout {layout} is not legal: {reason}")
    return layout


def own_layout(request: Request, job: Job) -> tuple[Layout | None, tuple[str, ...]]:
    """The baseline, with notes. A script's need not be legal on the job's devices."""
    if not request.launch:
        return request.layout and _checked(_with_its_savers(request.layout, request, job), job), ()
    args = Arguments(request.launch.args, request.launch.unknowns)
    if job.workload.model.vision and (layout := request.layout):
        if not layout.encoder_pp:
            layout = layout.replace(dp=max(job.devices // (layout.world_size // layout.dp), 1))
        layout = without_idle_settings(job.workload, layout)
        why = why_illegal(job.workload, layout)
        if not why and layout.world_size != job.devices:
            why = f"it takes {layout.world_size}"
        return (None, (f"there is no baseline on {job.devices} devices: {why}",)) if why else (layout, ())
    if reason := why_refused(args, job.workload, job.devices, version_of(request.launch, job.framework)):
        return None, (
            f"there is no baseline, as the script's layout is illegal on {job.devices} devices: {reason}",
        )
    layout = as_searched(args, job.workload, job.devices)
    if is_approximate(args, job.workload, layout):
        return layout, (f"the script's stages are predicted as those of {layout}, and run as they are",)
    return layout, ()
