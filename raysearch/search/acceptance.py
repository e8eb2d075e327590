"""Which layouts the user's own framework accepts. Our rules know public versions, and theirs may differ."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from raysearch.cluster.command import Command
from raysearch.cluster.lone_process import Left, run_here
from raysearch.cost.estimator import Estimator
from raysearch.errors import RaysearchError
from raysearch.job import Layout
from raysearch.job.layouts import coded
from raysearch.job.settings import RankSettings
from raysearch.journal.records import Measurement
from raysearch.journal.result import Result
from raysearch.profiling.questions import Answer, answers_in, asking
from raysearch.search.capacity import sample
from raysearch.search.ranking import Ranking, sort_candidates
from raysearch.search.shortlist import shortlist
from raysearch.space.dimensions import DIMENSIONS
from raysearch.space.learned import as_learned
from raysearch.space.legal import Space
from raysearch.space.limits import within_limits

_TIMEOUT_S, _LEAST_S = 300, 10
_ROUNDS = 5
_MOST_FINALISTS = 50
_SPARE_LAYOUTS, _SAMPLED_LAYOUTS = 15, 24
_REFUSALS_OF_A_SETTING = 4
_MOST_GROUNDS_SHOWN = 3


class Acceptance:
    """Asks about many layouts at once, since loading the framework takes longer than all its answers."""

    def __init__(
        self,
        settings: RankSettings,
        space: Space,
        top: int,
        run: Callable[[Command, float], Left] = run_here,
        left_s: Callable[[], float] = lambda: math.inf,
    ) -> None:
        """With no script in `settings` nothing is asked. `left_s` is what the budget still allows."""
        self._launch, self._python, self._job = settings.launch, settings.interpreter, space.job
        self._top, self._run, self._left_s = top, run, left_s
        self.space = space
        """Without the settings that are refused in every layout, or that the runs rule out."""
        self._own = Answer(verdict="none")
        self._answers: dict[Layout, Answer] = {}
        self._ruled_out: list[str] = []
        self._gave_up: str | None = None

    @property
    def refused(self) -> dict[Layout, Answer]:
        """A refusal counts if some arguments pass that check here, and the user's own do not fail it."""
        own = self._own
        some_pass = any(answer.accepts for answer in (own, *self._answers.values()))
        return {
            layout: answer
            for layout, answer in self._answers.items()
            if answer.verdict == "refused" and answer.lines != own.lines
            if some_pass or answer.lines < own.lines
        }

    def accepted_space(self, estimator: Estimator, baseline: Layout | None) -> Space:
        """The space to search, once its fastest layouts have been asked about."""
        if self._launch:
            self.sort_candidates(estimator, baseline=baseline)
        return self.space

    def refuses(self, layout: Layout, estimator: Estimator) -> bool:
        self._ask([layout], estimator)
        return layout in self.refused

    def sort_candidates(
        self, estimator: Estimator, runs: Sequence[Measurement] = (), baseline: Layout | None = None
    ) -> Ranking:
        """With the next layout in place of each finalist that is refused. Raises if none is left."""
        self.space = as_learned(self.space, estimator.evidence, baseline)
        ranking = self._ranking(estimator, runs, baseline)
        for asked in range(_ROUNDS):
            if not (finalists := self._open(self._finalists_of(ranking))):
                break
            # Where the replacements were refused too, thousands like them may be next. A sample shows why.
            drawn = sample(estimator, self.space, _SAMPLED_LAYOUTS) if asked > 1 else None
            self._ask(
                [*finalists, *(drawn.take(within_limits(self._job, drawn)) if drawn else ())], estimator
            )
            if drawn:
                self._rule_out_settings(baseline)
            ranking = self._ranking(estimator, runs, baseline)
        if self._open(self._finalists_of(ranking)):
            # So many were refused that the next ones cannot be taken on trust.
            known = [each for each in ranking.standings if each.run or each.layout in self._answers]
            ranking = replace(ranking, standings=known)
        if self.refused and not ranking.standings:
            raise RaysearchError(f"no layout is left, as {'; '.join(self._refusals())}. Try another --fix.")
        return ranking

    def notes(self, result: Result) -> tuple[str, ...]:
        """On what was dropped, and on the candidates that have not shown by a full run that they start."""
        if not self._launch:
            return ()
        listed = [
            each.layout
            for each in result.candidates
            if each.expected_step_time_s and (not each.measured or each.measured.crop)
        ]
        program, notes = self._launch.entry_point, self._refusals()
        if self._ruled_out:
            notes.append(
                f"{program} refused every layout with {' or '.join(self._ruled_out)}, so none is listed"
            )
        answers = [self._answers[layout] for layout in listed if layout in self._answers]
        if accepted := [answer for answer in answers if answer.accepts]:
            how = "validated" if accepted[0].verdict == "validated" else "parsed"
            notes.append(
                f"{program} itself {how} and accepted the arguments of {len(accepted)} listed layout(s), "
                f"at a world size of {self._job.devices}"
            )
        if unknown := [x for x in listed if x not in self._answers or not self._answers[x].accepts]:
            which = f"{len(unknown)} listed layout(s), such as {unknown[0]}" if accepted else "the finalists"
            notes.append(f"{program} could not validate {which}: {self._why_unknown(unknown[0])}")
        return tuple(notes)

    def _ranking(self, estimator: Estimator, runs: Sequence[Measurement], baseline: Layout | None) -> Ranking:
        # A proxy run may train though its layout is refused at full size. A whole run settles the matter.
        refused = self.refused.keys() - {run.proposal.layout for run in runs if run.proposal and run.is_whole}
        runs = [run for run in runs if run.proposal and run.proposal.layout not in refused]
        baseline = None if baseline in refused else baseline
        return sort_candidates(estimator, self.space, self._top, runs, baseline, refused)

    def _finalists_of(self, ranking: Ranking) -> list[Layout]:
        """The user's own layout may win from further down, where no gain over it is sure."""
        own = ranking.own.layout if ranking.own else None
        return [x for place, x in enumerate(ranking.not_run_whole) if place < _MOST_FINALISTS or x == own]

    def _rule_out_settings(self, baseline: Layout | None) -> None:
        """Those that many refused layouts have and no other does. The fewest that explain the refusals."""

        def settings(layout: Layout) -> set[tuple[str, int]]:
            return {(name, coded(name, layout.setting(name))) for name in DIMENSIONS}

        job, refused = self.space.job, self.refused
        others = [x for x in (*self._answers, baseline) if x and x not in refused]
        passed = set[tuple[str, int]]().union(*map(settings, others))
        unexplained = {layout: sorted(settings(layout) - passed) for layout in refused}
        while counts := Counter(each for suspects in unexplained.values() for each in suspects):
            (((name, value), count),) = counts.most_common(1)
            if count < _REFUSALS_OF_A_SETTING:
                return
            example = next(x for x, suspects in unexplained.items() if (name, value) in suspects)
            unexplained = {x: each for x, each in unexplained.items() if (name, value) not in each}
            if value in (values := job.fix.get(name, DIMENSIONS[name].values(job))) and len(values) > 1:
                narrower = job.replace(fix={**job.fix, name: tuple(v for v in values if v != value)})
                if (space := Space(narrower)).count:
                    job, self.space = narrower, space
                    self._ruled_out.append(f"{DIMENSIONS[name].short_name or name}={example.setting(name)}")

    def _why_unknown(self, layout: Layout) -> str:
        if not (answer := self._answers.get(layout)):
            return self._gave_up or f"it is asked only about the first {_MOST_FINALISTS}"
        if answer.verdict == "none":
            return answer.words
        if self._own.verdict == "none":
            return self._own.words
        return f"here it refuses your own arguments too, with `{self._own.words}`"

    def _refusals(self) -> list[str]:
        refused, by_ground = self.refused, defaultdict[tuple[int, ...], list[Layout]](list)
        for layout, answer in refused.items():
            by_ground[answer.lines].append(layout)
        return [
            f"{self._launch and self._launch.entry_point} refuses {first}"
            + (f" and {len(more)} more, which were" if more else ", which was")
            + f" dropped: `{refused[first].words}`"
            for first, *more in list(by_ground.values())[:_MOST_GROUNDS_SHOWN]
        ]

    def _open(self, layouts: Sequence[Layout]) -> list[Layout]:
        """Those that it can still be asked about."""
        if not self._launch or self._gave_up:
            return []
        return [layout for layout in dict.fromkeys(layouts) if layout not in self._answers]

    def _ask(self, layouts: Sequence[Layout], estimator: Estimator) -> None:
        """Also about the fastest others, which may come up later, as far as that is cheap."""
        if not self._launch or not (needed := self._open(layouts)):
            return
        if (timeout_s := min(self._left_s(), _TIMEOUT_S)) < _LEAST_S:
            self._gave_up = "the budget has too little left"
            return
        count = min(self._top, _MOST_FINALISTS) + _SPARE_LAYOUTS
        spare = (shortlist(estimator, self.space, count, self.refused, fold) for fold in (True, False))
        layouts = self._open([*needed, *(layout for each in spare for layout in each)])
        left = self._run(asking(self._launch, self._python, self._job, layouts, len(needed)), timeout_s)
        own, answers = answers_in(left, self._launch, layouts)
        self._answers |= answers
        if own.verdict != "none" or self._own.verdict == "none":
            self._own = own
        if own.verdict == "none":
            self._gave_up = own.words
        elif self._open(needed):
            self._gave_up = f"it did not answer for all in {timeout_s:.0f} s"
