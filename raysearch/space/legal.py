"""Every legal layout of a job, and why the others are refused."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from raysearch.errors import InputError
from raysearch.job import Job
from raysearch.job.dimension import Dimension, Rule, keeps_to
from raysearch.job.layouts import Ints, Layouts, Mask, columns_read
from raysearch.job.stages import SPLIT
from raysearch.journal.result import Refused
from raysearch.space.dimensions import CHOSEN_TO_FIT, DIMENSIONS
from raysearch.space.encoder import placements
from raysearch.space.limits import limit_rules, with_allowed_splits
from raysearch.space.rules import rules_for
from raysearch.workload.features import SAVERS

MAX_ROWS = 4_000_000
Choices = Mapping[str, Sequence[int]]


def _rules_of_the_job(job: Job) -> Iterator[Rule]:
    yield Rule(
        lambda w, x: x.world_size != job.devices,
        lambda w, x: (
            f"the encoder's and the language model's devices must add up to {job.devices}"
            if x.encoder_pp
            else f"tp={x.tp} x cp={x.cp} x pp={x.pp} does not divide {job.devices}"
        ),
    )
    yield Rule(
        lambda w, x: (x.encoder_devices % x.tp != 0) & (job.devices > job.hardware.devices_per_node),
        lambda w, x: "the encoder's devices would push a tensor-parallel group across two nodes",
    )
    for name in {"dp", "encoder_dp"} & set(job.fix):
        yield _fixed(name, job.fix[name])


def _fixed(name: str, values: Sequence[int]) -> Rule:
    """For a dimension that follows from the others."""
    return Rule(
        lambda w, x: ~np.isin(x.column(name), values),
        lambda w, x: f"{name}={x.setting(name)} is not among the fixed values",
    )


class Space:
    """A large job has tens of millions of layouts, so they are kept as parallel configs times details.

    The details are the micro-batch size and all that is chosen after it. Layouts that differ only in their
    split of the layers, in how many they recompute or in their savers count as one: `search.shortlist`
    chooses those.
    """

    def __init__(self, job: Job) -> None:
        self.job, self.refusals = job, list[Refused]()
        unlisted = CHOSEN_TO_FIT - set(job.fix)
        listed = (each for each in DIMENSIONS.values() if each.name not in unlisted)
        choices = {each.name: job.fix.get(each.name, each.values(job)) for each in listed}
        self.details = {name: v for name, v in choices.items() if not DIMENSIONS[name].in_parallel_config}
        """The values that each may take."""
        rules = [*_rules_of_the_job(job), *rules_for(job.workload), *limit_rules(job)]
        reads = {rule: set(columns_read(partial(rule.broken, job.workload))) for rule in rules}
        chosen_late = unlisted | ({"recompute_num_layers"} - set(job.fix))
        self.late_rules = {rule: names for rule, names in reads.items() if names & chosen_late}
        """Those that read savers or counts of layers, with the columns that each reads."""
        self.saver_sets = self._saver_sets([each for each in SAVERS if each.name in unlisted])
        """The combinations that some layout may have, the smallest first."""
        reads = {rule: names for rule, names in reads.items() if rule not in self.late_rules}
        self._split_rules = [rule for rule, names in reads.items() if names & set(SPLIT)]
        # The split of the layers is chosen with vpp.
        reads = {rule: names | {"vpp"} if names & set(SPLIT) else names for rule, names in reads.items()}
        of_details = {rule: names for rule, names in reads.items() if names & set(self.details)}
        of_configs = {rule: names for rule, names in reads.items() if rule not in of_details}
        combinations = math.prod(map(len, self.details.values()))
        degrees = {name: values for name, values in choices.items() if name not in self.details}
        self.parallel_configs = Layouts.joined(
            [
                self._expanded(Layouts(1), each, of_configs, np.array([combinations]))
                for each in placements(job, degrees)
            ]
        )

        # Parallel configs that agree in all that the later rules read have the same details.
        rows, group = self.parallel_configs.distinct(*sorted(set().union(*of_details.values())))
        own = self.parallel_configs.take(rows).with_(origin=np.arange(len(rows)))
        own = self._expanded(own, self.details, of_details, np.bincount(group))
        own = own.take(np.lexsort((own.micro_batch_size, own.column("origin"))))
        self._details = Layouts(len(own), {name: own.column(name) for name in self.details})
        counts = np.bincount(own.column("origin"), minlength=len(rows))
        self._group, self._origin, self._first_detail = group, own.column("origin"), counts.cumsum() - counts
        self._first_number = np.append(0, counts[group].cumsum())
        self.count = int(self._first_number[-1])

    def _saver_sets(self, savers: Sequence[Dimension]) -> Layouts:
        x, unchecked = Layouts(1), dict(self.late_rules)
        offered = {each.name: each.values(self.job) for each in savers}
        pending = set(offered)
        for name, values in offered.items():
            x, pending = x.times(**{name: values}), pending - {name}
            for rule in [rule for rule, names in unchecked.items() if names <= set(offered) - pending]:
                del unchecked[rule]
                x = x.take(np.logical_not(rule.broken(self.job.workload, x)))
        x = x.without(*(name for name in offered if not x.may_have(name)))
        return x.take(np.argsort(sum(x.columns.values(), np.zeros(len(x))), kind="stable"))

    def _expanded(
        self, x: Layouts, choices: Choices, rules: Mapping[Rule, set[str]], weights: Ints
    ) -> Layouts:
        """Adds one dimension at a time and drops what breaks a rule, so that the full grid is never built.

        `rules` come with the columns that they read. `weights` are the layouts that each origin stands for.
        """
        workload, pending, unchecked = self.job.workload, dict(choices), dict(rules)
        for name, values in choices.items():
            if len(x) * len(values) > MAX_ROWS:
                raise InputError(f"the space needs over {MAX_ROWS:,} rows at once; narrow it with --fix")
            x = DIMENSIONS[name].choose(self.job, x, pending.pop(name))
            if name == "vpp" and not workload.model.vision:
                x = with_allowed_splits(self.job, x)
            for rule in [rule for rule, names in unchecked.items() if not names & set(pending)]:
                del unchecked[rule]
                if (broken := rule.broken(workload, x)).any():
                    count = int(weights[x.column("origin")[broken]].sum()) * math.prod(
                        map(len, pending.values())
                    )
                    self.refusals.append(
                        Refused(layouts=count, example=rule.why(workload, x[broken.argmax()]))
                    )
                    x = x.take(~broken)
        return x

    def allows_split(self, x: Layouts) -> Mask:
        """Which of its layouts are still legal with the split of the layers that they were given."""
        return keeps_to(self._split_rules, self.job.workload, x)

    def take(self, numbers: Ints) -> Layouts:
        """Layouts are numbered from 0, by parallel config and then by micro-batch size."""
        config = np.searchsorted(self._first_number, numbers, "right") - 1
        detail = self._first_detail[self._group[config]] + numbers - self._first_number[config]
        return self.parallel_configs.take(config).with_(**self._details.take(detail).columns)

    def layouts(self, most: int | None = None) -> Layouts:
        """All of them, or if there are over `most` a random sample that is always the same."""
        if most is None or self.count <= most:
            return self.take(np.arange(self.count))
        return self.take(
            np.sort(np.random.default_rng(0).choice(self.count, most, replace=False, shuffle=False))
        )

    def micro_batch_sizes(self, configs: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """For each legal size of these parallel configs: the config, the size, and its layouts' numbers.

        The numbers are a first one and a count.
        """
        sizes, group = self._details.micro_batch_size, self._group[configs]
        starts = np.flatnonzero(np.diff(sizes, prepend=0) | np.diff(self._origin, prepend=-1))
        first, after = (np.searchsorted(self._origin[starts], group, side) for side in ("left", "right"))
        owner, run = ranges(first, after - first)
        numbers = (self._first_number[configs] - self._first_detail[group])[owner] + starts[run]
        return configs[owner], sizes[starts][run], numbers, np.diff(starts, append=len(sizes))[run]


def ranges(first: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Every number of some ranges: which range it is in, and the number."""
    owner = np.arange(len(first)).repeat(counts)
    return owner, np.arange(len(owner)) + (first - counts.cumsum() + counts)[owner]


def require_space(job: Job) -> Space:
    """The legal space, which must not be empty."""
    space = Space(job)
    if not space.count:
        reasons = "; ".join(refusal.example for refusal in reversed(space.refusals[-3:]))
        advice = "Loosen --fix, or change" if job.fix else "Change"
        raise InputError(
            f"no layout of {job.name} is legal on {job.devices} devices: {reasons}. "
            f"{advice} the device count or the global batch."
        )
    return space
