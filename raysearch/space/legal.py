"""Every legal layout of a job, and why the others are refused."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from raysearch.errors import InputError
from raysearch.job import Job, Layout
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
# A row of a parallel config takes more memory than this many entries of a mask.
_ENTRIES_IN_A_ROW = 64
_SIZE = "micro_batch_size"
Choices = Mapping[str, Sequence[int]]
Reads = dict[Rule, set[str]]
"""Rules with the columns that each reads."""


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
    chooses those. A run is the layouts of one parallel config and one micro-batch size. Runs differ little
    in the other details that they allow, so each menu of those is kept once.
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
        degrees = {name: values for name, values in choices.items() if name not in self.details}
        self.parallel_configs = Layouts.joined(
            [self._parallel_configs(each, of_configs) for each in placements(job, degrees)]
        )

        # Parallel configs that agree in all that the later rules read have the same runs.
        rows, self._group = self.parallel_configs.distinct(*sorted(set().union(*of_details.values())))
        group, sizes, others, legal = self._runs(self.parallel_configs.take(rows), of_details)
        menus, menu = Layouts(len(legal)).with_(bits=np.packbits(legal, axis=1)).distinct("bits")
        lengths = legal[menus].sum(1)
        self._menus, self._sizes = others.take(np.nonzero(legal[menus])[1]), sizes
        self._menu_start, self._run_start = _starts(lengths)[menu], _starts(lengths[menu])
        self._first_run = _starts(np.bincount(group, minlength=len(rows)))
        self._first_number = _starts(np.diff(self._run_start[self._first_run])[self._group])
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

    def _parallel_configs(self, choices: Choices, rules: Reads) -> Layouts:
        """Adds one dimension at a time and drops what breaks a rule, so that the full grid is never built."""
        workload, pending, unchecked, x = self.job.workload, dict(choices), dict(rules), Layouts(1)
        for name, values in choices.items():
            _require_room(len(x) * len(values))
            x = DIMENSIONS[name].choose(self.job, x, pending.pop(name))
            if name == "vpp" and not workload.model.vision:
                x = with_allowed_splits(self.job, x)
            for rule in _due(unchecked, pending):
                if (broken := rule.broken(workload, x)).any():
                    self._refuse(rule, x[broken.argmax()], broken.sum(), {**pending, **self.details})
                    x = x.take(~broken)
        return x

    def _runs(self, groups: Layouts, rules: Reads) -> tuple[Ints, Ints, Layouts, Mask]:
        """Each run's group and size, the combinations of the other details, and which of them each allows."""
        pending = {**self.details, _SIZE: sorted(self.details[_SIZE])}
        unchecked, configs = dict(rules), np.bincount(self._group)
        sizes, legal = self._legal_details(groups, configs, [_SIZE], pending, unchecked)
        group, size = np.nonzero(legal)
        _require_room(len(group))
        runs = groups.take(group).with_(micro_batch_size=sizes.micro_batch_size[size])
        others, legal = self._legal_details(runs, configs[group], list(pending), pending, unchecked)
        is_left = legal.any(1)
        return group[is_left], runs.micro_batch_size[is_left], others, legal[is_left]

    def _legal_details(
        self,
        x: Layouts,
        configs: Ints,
        names: Sequence[str],
        pending: dict[str, Sequence[int]],
        unchecked: Reads,
    ) -> tuple[Layouts, Mask]:
        """The combinations of these details that some row allows, and a mask of shape (rows, combinations).

        Each row stands for so many parallel `configs`. What is done leaves `pending` and `unchecked`.
        """
        combinations, legal = Layouts(1), np.ones((len(x), 1), bool)
        for name in names:
            values = pending.pop(name)
            _require_room(legal.size * len(values) // _ENTRIES_IN_A_ROW)
            combinations, legal = combinations.times(**{name: values}), legal.repeat(len(values), 1)
            for rule, reads in _due(unchecked, pending).items():
                if (broken := legal & self._broken_pairs(rule, reads, x, combinations)).any():
                    row, column = divmod(int(broken.argmax()), len(combinations))
                    example = x.take([row]).with_(**combinations.take([column]).columns)[0]
                    self._refuse(rule, example, configs @ broken.sum(1), pending)
                    legal &= ~broken
            is_used = legal.any(0)
            combinations, legal = combinations.take(is_used), legal.compress(is_used, 1)
        return combinations, legal

    def _broken_pairs(self, rule: Rule, reads: set[str], x: Layouts, details: Layouts) -> Mask:
        """Shape (rows, details). The rule is asked once for each combination of what it reads."""
        (rows, row), (columns, column) = (each.distinct(*sorted(reads)) for each in (x, details))
        pairs = x.take(rows).times(**details.take(columns).columns)
        broken: Mask = np.reshape(rule.broken(self.job.workload, pairs), (len(rows), len(columns)))
        return broken.take(column, 1).take(row, 0)

    def _refuse(self, rule: Rule, example: Layout, count: int, pending: Choices) -> None:
        layouts = int(count) * math.prod(map(len, pending.values()))
        self.refusals.append(Refused(layouts=layouts, example=rule.why(self.job.workload, example)))

    def allows_split(self, x: Layouts) -> Mask:
        """Which of its layouts are still legal with the split of the layers that they were given."""
        return keeps_to(self._split_rules, self.job.workload, x)

    def take(self, numbers: Ints) -> Layouts:
        """Layouts are numbered from 0, by parallel config and then by micro-batch size."""
        config = np.searchsorted(self._first_number, numbers, "right") - 1
        place = self._run_start[self._first_run[self._group[config]]] + numbers - self._first_number[config]
        run = np.searchsorted(self._run_start, place, "right") - 1
        others = self._menus.take(self._menu_start[run] + place - self._run_start[run])
        return self.parallel_configs.take(config).with_(micro_batch_size=self._sizes[run], **others.columns)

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
        first, after = (self._first_run[self._group[configs] + n] for n in (0, 1))
        owner, run = ranges(first, after - first)
        start = self._run_start[run]
        numbers = (self._first_number[configs] - self._run_start[first])[owner] + start
        return configs[owner], self._sizes[run], numbers, self._run_start[run + 1] - start


def _due(unchecked: Reads, pending: Collection[str]) -> Reads:
    """Takes out the rules that read nothing pending."""
    return {rule: unchecked.pop(rule) for rule in list(unchecked) if unchecked[rule].isdisjoint(pending)}


def _require_room(rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"the space needs over {MAX_ROWS:,} rows at once; narrow it with --fix")


def _starts(counts: Ints) -> Ints:
    """Of ranges that follow each other, and then the last one's end."""
    return np.append(0, counts.cumsum())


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
