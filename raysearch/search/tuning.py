"""Runs the searcher's trials under Ray Tune."""

import logging
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray import tune
from ray.tune.experiment import Trial

from raysearch.cluster.pool import Pool, check_wait
from raysearch.cluster.start import environment
from raysearch.journal.messages import Ready
from raysearch.journal.records import Failure, Measurement, TrainingProbe, TrainingReport
from raysearch.journal.store import Journal, log_path
from raysearch.report.progress import Progress
from raysearch.search.guide import Guide
from raysearch.search.searcher import ModelGuidedSearcher
from raysearch.search.trial import LayoutTrial, Order

_MOST_REFINING_TRIALS = 10
# A refining trial's share of the progress bar, beside 1 for a real run.
_REFINING_EFFORT = 0.03
_TUNE_VARIABLES = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


class _Watch(tune.Callback):
    """Ends the wait for devices that never come, and records trials whose own actor died."""

    def __init__(self, pool: Pool, device: Ready, journal: Journal, progress: Progress) -> None:
        self._pool, self._device, self._journal, self._progress = pool, device, journal, progress
        self._last_running = time.monotonic()

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        if not trials or trials[-1].status != Trial.PENDING:
            self._last_running = time.monotonic()
        elif (waited_s := time.monotonic() - self._last_running) > 60:
            check_wait(self._pool, waited_s)

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        order, log = trial.config["order"], str(trial.get_error() or "")
        probe = TrainingProbe(
            workload=order.job.workload, layout=order.layout, devices_per_node=self._pool.per_node
        )
        cause = f"the trial's actor failed: {log.strip().rpartition(chr(10))[2]}"
        failure = Failure(status="error", cause=cause, log=log)
        record(
            Measurement(setup=self._device.setup, probe=probe, outcome=failure), self._journal, self._progress
        )


def record(run: Measurement, journal: Journal, progress: Progress) -> None:
    journal.append(run)
    outcome, layout = run.outcome, run.proposal.layout if run.proposal else run.probe
    if isinstance(outcome, Failure):
        log = log_path(journal.work_dir, run)
        progress.say(f"{layout} failed ({outcome.status}): {outcome.cause}. Log: {log}")
    elif isinstance(outcome, TrainingReport) and run.proposal:
        predicted_s = run.proposal.probe_predicted.step_time_s
        progress.say(f"{layout}: predicted {predicted_s:.3g} s, measured {outcome.step_time_s:.3g} s")


@contextmanager
def _quiet_tune() -> Iterator[None]:
    logger = logging.getLogger("ray.tune")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with environment(_TUNE_VARIABLES):
            yield
    finally:
        logger.setLevel(level)


def search(
    guide: Guide, validate: int, top: int, pool: Pool, device: Ready, journal: Journal, progress: Progress
) -> ModelGuidedSearcher:
    """Really run up to `validate` candidates, earlier runs included, and refine the best `top`."""
    runs_left, shortlist = max(validate - len(guide.runs), 0), min(top, _MOST_REFINING_TRIALS)
    # A trial declares all its devices at once, as a placement group nested in one could wait for ever.
    bundles = [{}, *pool.bundles] if runs_left else [{"CPU": 0.01}]
    with (
        progress.phase("searching", runs_left + _REFINING_EFFORT * shortlist) as advance,
        tempfile.TemporaryDirectory(prefix="raysearch-tune-") as storage,
        _quiet_tune(),
    ):

        def finished(order: Order, run: Measurement | None, crashed: bool) -> None:
            if run:
                record(run, journal, progress)
            elif order.really_run and not crashed:
                progress.say(f"{order.layout} was not run: a device here cannot hold even one of its ranks")
            advance(1 if order.really_run else _REFINING_EFFORT, repr(order))

        searcher = ModelGuidedSearcher(guide, validate, shortlist, finished)
        tune.run(
            tune.with_parameters(LayoutTrial, pool=pool, device=device),
            name="raysearch",
            search_alg=searcher,
            num_samples=-1,
            resources_per_trial=tune.PlacementGroupFactory(bundles, "STRICT_SPREAD"),
            reuse_actors=True,
            trial_name_creator=lambda trial: repr(trial.config["order"]),
            trial_dirname_creator=lambda trial: trial.trial_id,
            callbacks=[_Watch(pool, device, journal, progress)],
            storage_path=storage,
            raise_on_failed_trial=False,
            verbose=0,
        )
    return searcher
