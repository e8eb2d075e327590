"""Rules that the runs of the user's own code teach: what it refuses, and what no run of a black box had."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from raysearch.job import Job, Layout
from raysearch.job.layout import WORDS
from raysearch.job.layouts import Layouts, coded
from raysearch.job.limit import Limit
from raysearch.journal.records import Failure, Measurement, TrainingProbe, TrainingReport
from raysearch.space.dimensions import DIMENSIONS
from raysearch.space.legal import Space
from raysearch.space.limits import broken_limits
from raysearch.workload.features import LAYER_COUNTS

# These follow from the others, or are chosen to fit.
_NEVER_BLAMED = {"dp", "recompute_num_layers", *(each.name for each in LAYER_COUNTS)}
# How an error speaks of a dimension, beyond its name and its flags. A space stands for any separator.
_SPOKEN_OF = MappingProxyType(
    {
        "tp": "tensor (model )?parallel",
        "pp": "pipeline",
        "vpp": "virtual|interleav",
        "cp": "context parallel",
        "ep": "expert (model )?parallel",
        "micro_batch_size": "micro ?batch",
        "zero_stage": "distributed optimizer",
        "recompute": "recomput|checkpoint",
    }
)
_OF_THE_DEPTH = re.compile(r"num[-_ ]layers|number of layers", re.IGNORECASE)
_OF_ONE_VALUE = re.compile(r"divisible|multiple of|divide", re.IGNORECASE)
Ranges = Mapping[str, tuple[int, int | None]]
"""The least and the most of some dimensions, coded."""


@dataclass(frozen=True)
class Refusal:
    ranges: Ranges
    """It holds for the layouts that are within all of these."""
    cause: str

    def __str__(self) -> str:
        return " with ".join(_shown(name, *ends) for name, ends in self.ranges.items())

    @property
    def limit(self) -> Limit:
        return _excluding(self.ranges, f"your code refused {self}")


def _shown(name: str, least: int, most: int | None) -> str:
    short = DIMENSIONS[name].short_name or name
    if name in WORDS:
        return f"{short}={WORDS[name][least]}"
    return f"{short}={least}" if most is not None else f"{short} of {least} or more"


def _excluding(ranges: Ranges, because: str) -> Limit:
    where = [
        Limit(quantity=name, least=least, most=most, because="") for name, (least, most) in ranges.items()
    ]
    return Limit(quantity=where[0].quantity, most=-1, where=where, because=because)


def _runs_of(job: Job, evidence: Sequence[Measurement]) -> list[tuple[TrainingProbe, object]]:
    """Of the user's code that ran last, at any depth."""
    runs = [
        (m.probe, m.outcome)
        for m in evidence
        if isinstance(m.probe, TrainingProbe) and m.probe.program
        if m.probe.workload.has_the_layers_of(job.workload)
    ]
    return [(probe, outcome) for probe, outcome in runs if probe.program == runs[-1][0].program]


def _is_refusal(job: Job, probe: TrainingProbe, failure: Failure, trained: Sequence[TrainingProbe]) -> bool:
    """Unknown code need not say that it refuses. It may fail on a shape, where as short a model trains."""
    depth = probe.workload.model.num_layers
    if depth < job.workload.model.num_layers and _OF_THE_DEPTH.search(failure.cause):
        return False
    raised = failure.fault == "other" and "Error" in failure.cause and job.workload.stack.black_box
    as_short_trains = any(each.workload.model.num_layers <= depth for each in trained)
    return failure.fault == "illegal_layout" or bool(raised and as_short_trains)


def _suspects(layout: Layout, cause: str, accepted: Layouts) -> Ranges:
    """Its settings that no accepted layout has: those that the error names, if it names any."""
    found, named = dict[str, tuple[int, int | None]](), []
    for name in (name for name in DIMENSIONS if name not in _NEVER_BLAMED):
        value, dimension = coded(name, layout.setting(name)), DIMENSIONS[name]
        if value in accepted.column(name):
            continue
        is_degree = name not in WORDS and value > max(accepted.column(name).max(), 1)
        found[name] = value, None if is_degree and not _OF_ONE_VALUE.search(cause) else value
        words = "|".join([rf"\b{name}\b", *dimension.spelling.values(), _SPOKEN_OF.get(name, "$^")])
        if re.search(re.sub(r"[-_ ]", "[-_ ]", words), cause, re.IGNORECASE):
            named.append(name)
    return {name: found[name] for name in named or found}


def _shared(all_ranges: Sequence[Ranges]) -> Ranges:
    """What all have in common."""
    shared = {}
    for name in all_ranges[0]:
        ends = {each.get(name) for each in all_ranges}
        if len(ends) == 1 or all(each and each[1] is None for each in ends):
            shared[name] = min(filter(None, ends))
    return shared


def refusals(job: Job, evidence: Sequence[Measurement], own: Layout | None) -> list[Refusal]:
    """The user's `own` layout is taken to train. A value that `--fix` insists on is tried again."""
    runs = _runs_of(job, evidence)
    trained = [probe for probe, outcome in runs if isinstance(outcome, TrainingReport)]
    accepted = Layouts.of([*(probe.layout for probe in trained), *filter(None, [own])])
    by_error = defaultdict[str, list[Refusal]](list)
    for probe, failure in runs if len(accepted) else ():
        if isinstance(failure, Failure) and _is_refusal(job, probe, failure, trained):
            suspects = _suspects(probe.layout, failure.cause, accepted)
            if suspects and not any(len(job.fix.get(name, ())) == 1 for name in suspects):
                by_error[re.sub(r"\d+", "", failure.cause)].append(Refusal(suspects, failure.cause))
    found = []
    for alike in by_error.values():
        shared = _shared([each.ranges for each in alike])
        found += [Refusal(shared, alike[0].cause)] if shared else alike
    return found


def is_refused(job: Job, evidence: Sequence[Measurement], own: Layout | None, run: TrainingProbe) -> bool:
    return bool(
        broken_limits((each.limit for each in refusals(job, evidence, own)), run.workload, run.layout)
    )


def _unmeasured(space: Space, evidence: Sequence[Measurement]) -> Iterator[Limit]:
    runs, configs = _runs_of(space.job, evidence), space.parallel_configs
    trained = [probe.layout for probe, outcome in runs if isinstance(outcome, TrainingReport)]
    for x in configs.take(configs.distinct("tp", "sequence_parallel")[0]):
        if not any((run.tp, run.sequence_parallel) == (x.tp, x.sequence_parallel) for run in trained):
            how = f"tp={x.tp}{' with sequence parallelism' if x.sequence_parallel else ''}"
            ranges = {name: (int(x.setting(name)),) * 2 for name in ("tp", "sequence_parallel")}
            yield _excluding(ranges, f"no run of this black box had {how}")


def as_learned(space: Space, evidence: Sequence[Measurement], own: Layout | None) -> Space:
    """Without what the runs rule out. A step that would leave nothing is not taken."""
    refused = [each.limit for each in refusals(space.job, evidence, own)]
    space = _narrowed(space, refused)
    return (
        _narrowed(space, list(_unmeasured(space, evidence))) if space.job.workload.stack.black_box else space
    )


def _narrowed(space: Space, limits: Sequence[Limit]) -> Space:
    job = space.job
    if new := [limit for limit in limits if limit not in job.limits]:
        narrower = Space(job.replace(limits=(*job.limits, *new)))
        return narrower if narrower.count else space
    return space
