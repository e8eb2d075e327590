"""Replays searches against recorded sweeps: real runs needed to come within 1% of the best."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from sweeps import SEEDS, Table

from raysearch.cost.estimator import Estimator
from raysearch.inputs.measured import as_measurement
from raysearch.inputs.run_table import TableRun
from raysearch.job import Hardware, Job, Layout
from raysearch.job.layouts import Layouts
from raysearch.job.presets import PRESETS
from raysearch.journal.records import Proposal
from raysearch.search.contest import Contest
from raysearch.search.guide import Guide
from raysearch.search.ranking import predicted_standings, standings_after
from raysearch.space.legal import Space

VALIDATE = 4
Sweep = dict[Layout, TableRun]


class RecordedGuide(Guide):
    """The product's guide with no probes. It chooses only among the layouts that were recorded."""

    def __init__(self, sweep: Sweep, preset: str, start: Hardware) -> None:
        # All of them really fitted.
        first, hardware = next(iter(sweep.values())), start.replace(memory_gib=10_000)
        job = Job(name="replay", workload=first.workload, devices=first.layout.world_size, hardware=hardware)
        super().__init__(Estimator(hardware, job.workload.dtype), Space(job))
        self._sweep, self._real = sweep, PRESETS[preset]

    def best_layouts(self, count: int) -> list[Layout]:
        recorded = Layouts.of(self._sweep)
        times_s = self.estimator.step_times_s(self.job.workload, recorded, "simulated")
        return list(recorded.take(times_s.argsort(kind="stable")[:count]))

    def run(self, layout: Layout) -> None:
        workload, estimate = self.job.workload, self.estimator.estimate(self.job.workload, layout)
        proposal = Proposal(
            workload=workload,
            hardware=self.job.hardware,
            layout=layout,
            predicted=estimate,
            probe_predicted=estimate,
        )
        self.observe(as_measurement(self._sweep[layout], self._real).replace(proposal=proposal))

    def answer(self) -> tuple[Layout, float]:
        """The winner so far, and its chance of being within 2% of the best."""
        tried = standings_after(self.estimator, self.runs, None)
        untried = [x for x in self._sweep if all(each.layout != x for each in tried)]
        others = predicted_standings(self.estimator, self.job, untried)
        winner = min(tried or others, key=lambda each: each.step_time_s).layout
        return winner, Contest(self.estimator, self.job.workload, tried + others).chance_near_best(winner)


def guided(guide: RecordedGuide) -> Iterator[Layout]:
    """The runs that it has made, and then more with its early stop switched off."""
    yield from [run.proposal.layout for run in guide.runs]
    guide.stop_below = 0
    while layout := guide.propose():
        yield layout
        guide.run(layout)


def random_search(sweep: Sweep, seed: int) -> Iterator[Layout]:
    layouts = list(sweep)
    return (layouts[i] for i in np.random.default_rng(seed).permutation(len(layouts)))


def tpe(sweep: Sweep, seed: int) -> Iterator[Layout]:
    """Optuna's defaults. A suggestion is moved to the nearest untried layout, so that none is wasted."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    points = {
        x: {name: np.log2(getattr(x, name)) for name in ("tp", "pp", "micro_batch_size")} for x in sweep
    }
    values = np.array([list(point.values()) for point in points.values()])
    ranges = zip(next(iter(points.values())), values.min(0), values.max(0), strict=True)
    space = {name: optuna.distributions.FloatDistribution(low, high) for name, low, high in ranges}
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    while points:
        trial = study.ask(space)
        layout = min(points, key=lambda x: sum((points[x][name] - trial.params[name]) ** 2 for name in space))
        yield layout
        study.tell(trial, state=optuna.trial.TrialState.FAIL)
        time_s = sweep[layout].row.real("step_time_s")
        study.add_trial(
            optuna.trial.create_trial(params=points.pop(layout), distributions=space, value=time_s)
        )


def _sweeps(table: Table) -> list[Sweep]:
    return [{table.runs[row].layout: table.runs[row] for row in rows} for rows in table.sweeps()]


def _regret(sweep: Sweep, layout: Layout) -> float:
    return (
        sweep[layout].row.real("step_time_s") / min(run.row.real("step_time_s") for run in sweep.values()) - 1
    )


def _runs_needed(sweep: Sweep, order: Iterable[Layout]) -> int:
    return next(count for count, layout in enumerate(order, 1) if _regret(sweep, layout) <= 0.01)


def unguided(table: Table) -> dict[str, float]:
    """Means over the sweeps and the seeds."""
    return {
        name: np.mean(
            [_runs_needed(sweep, search(sweep, seed)) for sweep in _sweeps(table) for seed in SEEDS]
        )
        for name, search in (("random", random_search), ("TPE", tpe))
    }


def searched(table: Table, preset: str, start: Hardware, with_answers: bool) -> dict[str, list[float]]:
    """Figures of each sweep. The answers are that of `plan`, and that of `--validate 4` with its stop."""
    found = defaultdict(list)
    for sweep in _sweeps(table):
        guide = RecordedGuide(sweep, preset, start)
        found["fixed order"].append(_runs_needed(sweep, guide.best_layouts(len(sweep))))
        for command, validate in (("plan", 0), ("run", VALIDATE)) if with_answers else ():
            while len(guide.runs) < validate and (layout := guide.propose()):
                guide.run(layout)
            winner, chance = guide.answer()
            found[command].append((chance, _regret(sweep, winner), len(guide.runs)))
        found["raysearch"].append(_runs_needed(sweep, guided(guide)))
    return found
