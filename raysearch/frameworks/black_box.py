"""A script whose model has no description: what identifies it, and what may not be done to it unasked."""

import hashlib
from collections.abc import Iterator

from raysearch.errors import InputError
from raysearch.frameworks.architectures import LAYERS_IN_A_FILE, why_black_box
from raysearch.frameworks.own_layout import as_searched
from raysearch.frameworks.rewrite import args_for
from raysearch.frameworks.switches import switched_on
from raysearch.frameworks.trial_args import for_a_trial, neutral_layout
from raysearch.job import Job, Layout
from raysearch.job.arguments import Arguments
from raysearch.job.framework_options import BlackBox
from raysearch.job.launch import Launch
from raysearch.job.layout import WORDS
from raysearch.job.layouts import coded
from raysearch.job.limit import Limit
from raysearch.workload.features import IN_LAYERS, SAVERS_IN_LAYERS

_ASKED = "you asked for that"


def why_measured_alone(launch: Launch | None, is_asked: bool) -> str | None:
    """As a clause. None for a model that is described."""
    if not launch or launch.mm_model:
        if is_asked:
            raise InputError("--black-box measures a language model, and this script has a vision encoder")
        return None
    reason = why_black_box(launch.entry_point, Arguments(launch.args, launch.unknowns))
    return reason or (_ASKED if is_asked else None)


def as_black_box(job: Job, launch: Launch, reason: str) -> Job:
    """Its layers keep what the script does to them, and get nothing more. `--fix` overrides that."""
    args, workload = Arguments(launch.args, launch.unknowns), job.workload
    own = as_searched(args, workload, job.devices)
    held = {name: (coded(name, own.setting(name)),) for name in SAVERS_IN_LAYERS if own.setting(name)}
    neutral = Arguments(args_for(launch, job.framework, workload, neutral_layout(launch, job)))
    flags = sorted(for_a_trial(neutral, 1, False).without("global-batch-size", "train-samples").by_flag())
    digest = hashlib.sha256(repr((flags, held, own.recompute == "selective")).encode()).hexdigest()[:8]
    box = BlackBox(
        reason=reason, flags_digest=digest, has_fixed_depth=bool(switched_on(args, LAYERS_IN_A_FILE))
    )
    options = workload.stack.replace(black_box=box)
    return job.replace(
        workload=workload.replace(stack=options),
        fix=held | job.fix,
        limits=(*job.limits, *(limit for name, limit in _limits(job, args, own) if name not in job.fix)),
    )


def _limits(job: Job, args: Arguments, own: Layout) -> Iterator[tuple[str, Limit]]:
    """Each with the dimension that it binds."""
    # A layer that was not written for these still runs, and trains something else.
    because = "a black box gets no {} that its script lacks, since that may change the training"
    if not args.has("sequence-parallel"):
        limit = Limit(quantity="sequence_parallel", most=0, because=because.format("sequence parallelism"))
        yield "sequence_parallel", limit
    for method in filter(None, WORDS["cp_method"]):
        if method != own.cp_method:
            yield "cp", Limit(quantity=method, most=0, because=because.format("context parallelism"))
    because = "a black box keeps {} as its script has it, since nothing says what that does to its layers"
    is_selective = own.recompute == "selective"
    because_selective = because.format("selective recompute")
    if is_selective:
        yield "recompute", Limit(quantity="recompute", least=1, because=because_selective)
    else:
        yield "recompute", Limit(quantity="selective", most=0, because=because_selective)
    for each in IN_LAYERS:
        if each.name not in WORDS and max(each.values(job)) > (most := int(own.setting(each.name))):
            yield each.name, Limit(quantity=each.name, most=most, because=because.format(each.name))
