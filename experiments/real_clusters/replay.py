"""Replays searches against recorded sweeps: real runs needed to come within 1% of the best."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from sweeps import SEEDS, Table

from raysearch.cost.estimator import Estimator
from raysearch.inputs.measured import as_measurement
from raysearch.inputs.run_table import TableRun
from raysearch.job import Job, Layout
from raysearch.job.layouts import Layouts
from raysearch.job.presets import PRESETS
from raysearch.journal.records import Proposal
from raysearch.search.guide import Guide
from raysearch.space.legal import Space

HARDWARE = PRESETS["a100"]
Sweep = dict[Layout, TableRun]


class RecordedGuide(Guide):
    """Chooses only among the layouts that were recorded."""

    stop_below = 0
    recorded: Layouts

    def best_layouts(self, count: int) -> list[Layout]:
        order = self.estimator.score(self.job.workload, self.recorded).step_time_s.argsort()
        return list(self.recorded.take(order[:count]))


def guided(sweep: Sweep, seed: int) -> Iterator[Layout]:
    """The product's guide from the preset alone, with no probes and its early stop switched off."""
    first = next(iter(sweep.values()))
    job = Job(name="replay", workload=first.workload, devices=first.layout.world_size, hardware=HARDWARE)
    guide = RecordedGuide(Estimator(HARDWARE, job.workload.dtype), Space(job))
    guide.recorded = Layouts.of(sweep)
    for _ in sweep:
        layout = guide.propose()
        yield layout
        estimate = guide.estimator.estimate(job.workload, layout)
        proposal = Proposal(
            workload=job.workload,
            hardware=HARDWARE,
            layout=layout,
            predicted=estimate,
            probe_predicted=estimate,
        )
        guide.observe(as_measurement(sweep[layout], HARDWARE).replace(proposal=proposal))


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


def runs_needed(table: Table) -> dict[str, float]:
    """Means over the sweeps, and over the seeds for the searches that are random."""
    needed = defaultdict(list)
    for rows in table.sweeps():
        sweep = {table.runs[row].layout: table.runs[row] for row in rows}
        times_s = {layout: run.row.real("step_time_s") for layout, run in sweep.items()}
        good = {layout for layout, time_s in times_s.items() if time_s <= 1.01 * min(times_s.values())}
        for search, seeds in ((guided, [0]), (random_search, SEEDS), (tpe, SEEDS)):
            for seed in seeds:
                count = next(n for n, layout in enumerate(search(sweep, seed), 1) if layout in good)
                needed[search.__name__].append(count)
    return {name: float(np.mean(counts)) for name, counts in needed.items()}
