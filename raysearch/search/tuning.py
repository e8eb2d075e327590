"""Runs the searcher's trials under Ray Tune."""

import logging
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

from ray import tune
from ray.exceptions import RayTaskError
from ray.tune.experiment import Trial

from raysearch.cluster.command import Command
from raysearch.cluster.lone_process import Left
from raysearch.cluster.lone_task import run_on_a_node
from raysearch.cluster.meter import Meter
from raysearch.cluster.placement import check_wait
from raysearch.cluster.pool import Pool
from raysearch.cluster.start import environment
from raysearch.errors import NoDevicesError, RaysearchError
from raysearch.job import Layout
from raysearch.job.settings import RankSettings
from raysearch.journal.messages import Ready
from raysearch.journal.records import Failure, Measurement
from raysearch.journal.result import Skipped
from raysearch.journal.store import Journal, log_path
from raysearch.profiling.profiler import Profiler
from raysearch.profiling.recorder import Recorder
from raysearch.profiling.trainer import Trainer
from raysearch.search.acceptance import Acceptance
from raysearch.search.agenda import Agenda
from raysearch.search.guide import Guide
from raysearch.search.searcher import LayoutSearcher
from raysearch.search.trial import ValidationTrial
from raysearch.space.legal import Space

# A trial also waits while its actor starts, which takes this long on a slow file system.
_ACTOR_START_S = 60
_TUNE_VARIABLES = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
    # The searcher knows how many trials the cluster holds.
    "TUNE_MAX_PENDING_TRIALS_PG": "1000",
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


class _Watch(tune.Callback):
    """Ends the wait for devices that never come, counts their time, and reports trials whose actor died."""

    def __init__(self, searcher: LayoutSearcher, meter: Meter) -> None:
        self._searcher, self._meter = searcher, meter
        self._held, self._devices = ExitStack(), 0
        self._last_running = self._last_checked = time.monotonic()
        self._trials = 0

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        self._held.close()

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        if self._searcher.error:
            raise self._searcher.error
        now = time.monotonic()
        running, pending = (
            [x for x in trials if x.status == each] for each in (Trial.RUNNING, Trial.PENDING)
        )
        # Between two trials an actor keeps its devices.
        if running:
            self._hold(sum(trial.config["assignment"].held.devices for trial in running))
        # Choosing a new trial can take long, and is no wait for devices. Nor is waiting for another's.
        if len(trials) > self._trials or running or not pending:
            self._last_running, self._trials = now, len(trials)
        elif now - self._last_checked > 1:
            self._last_checked, pool = now, pending[0].config["assignment"].pool
            check_wait(pool, now - self._last_running, _ACTOR_START_S * (pool.up() >= pool.nodes))

    def _hold(self, devices: int) -> None:
        if devices != self._devices:
            self._held.close()
            self._held.enter_context(self._meter.holding(devices))
            self._devices = devices

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        error = trial.get_pickled_error()
        log = str(error or trial.get_error() or "")
        died = not isinstance(error, RayTaskError)
        cause = "the trial's actor died, or its node did" if died else log.strip().rpartition("\n")[2]
        failure = Failure(status="error", fault="node_lost" if died else "other", cause=cause, log=log)
        self._searcher.actor_failed(trial.trial_id, failure)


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


@contextmanager
def _scratch_directory() -> Iterator[str]:
    """Tune also needs a current directory, and Ray may delete a job's when a node on its machine goes."""
    before = os.open(".", os.O_RDONLY)
    with tempfile.TemporaryDirectory(prefix="raysearch-tune-") as folder:
        os.chdir(folder)
        try:
            yield folder
        finally:
            os.fchdir(before)
            os.close(before)


@dataclass(frozen=True)
class Tuned:
    notes: tuple[str, ...]
    skipped: Skipped | None
    """Why nothing was really run, if nothing was."""


def acceptance_on(pool: Pool, ranks: RankSettings, space: Space, top: int, recorder: Recorder) -> Acceptance:
    """Asks the user's entry point on one of the pool's nodes, within the budget."""

    def run(command: Command, timeout_s: float) -> Left:
        with recorder.progress.phase("validating the finalists' arguments", 1):
            return run_on_a_node(pool, command, timeout_s)

    return Acceptance(ranks, space, top, run, lambda: recorder.meter.left_s(1))


def try_baseline(guide: Guide, profiler: Profiler, trainer: Trainer, recorder: Recorder) -> None:
    """The user's own layout before any probe, so that a script which cannot train costs one start."""
    if guide.baseline_is_untried:
        with profiler.paused():
            tune_layouts(
                guide,
                len(guide.runs) + 1,
                profiler.pool,
                profiler.device,
                trainer,
                recorder,
                phase="running your layout",
                play_off=False,
            )


def tune_layouts(
    guide: Guide,
    validate: int,
    pool: Pool,
    device: Ready,
    trainer: Trainer,
    recorder: Recorder,
    acceptance: Acceptance | None = None,
    phase: str = "searching",
    play_off: bool = True,
) -> Tuned:
    """Really run up to `validate` candidates, earlier runs included, and none that `acceptance` refuses.

    Raises RaysearchError if the user's own layout fails for any reason but memory.
    """
    with recorder.progress.phase(phase, max(validate - len(guide.runs), 0)) as advance, _quiet_tune():
        agenda = Agenda(guide, validate, pool, device, recorder, advance, acceptance, play_off)
        while agenda.upcoming():
            try:
                _tune(agenda, trainer)
            except NoDevicesError as missing:
                recorder.progress.say(str(missing))
                agenda.devices_did_not_come(missing)
            else:
                break
    if agenda.fatal:
        raise _stopped_by(agenda.fatal, guide.baseline, recorder.journal)
    reasons, notes, skipped = Counter(agenda.not_run.values()), [], None
    if agenda.stopped_early and guide.runs:
        notes.append(f"validation stopped after {len(guide.runs)} run(s), as nothing left is likely to win")
    notes += [f"{count} candidate(s) were not run: {why}" for why, count in reasons.items()]
    if reasons and not guide.runs:
        skipped = Skipped(cause=next(iter(reasons)), by_fault=agenda.hindered_by_a_fault)
    return Tuned(tuple(notes), skipped)


def _stopped_by(run: Measurement, baseline: Layout | None, journal: Journal) -> RaysearchError:
    assert run.proposal and isinstance(run.outcome, Failure)
    layout = run.proposal.layout
    what = (
        f"your own layout, {layout}," if layout == baseline else f"the script has never trained, and {layout}"
    )
    where = "" if run.is_whole else f" in a proxy run of {run.probe}"
    log = journal.shown(str(log_path(journal.work_dir, run)))
    return RaysearchError(f"{what} failed{where}, so nothing more was tried: {run.outcome.cause}. Log: {log}")


def _tune(agenda: Agenda, trainer: Trainer) -> None:
    """Until the search ends. Raises NoDevicesError if no trial's devices come."""
    searcher = LayoutSearcher(agenda)
    with _scratch_directory() as storage, closing(_Watch(searcher, agenda.recorder.meter)) as watch:
        trainable = tune.with_parameters(ValidationTrial, ranks_setup=agenda.device.setup, trainer=trainer)
        # The dashboard shows this name, which would be that of Tune's wrapper.
        trainable.__qualname__ = ValidationTrial.__name__
        search = tune.TuneConfig(
            search_alg=searcher,
            scheduler=agenda.scheduler,
            num_samples=-1,
            reuse_actors=True,
            trial_name_creator=lambda trial: repr(trial.config["assignment"]),
            trial_dirname_creator=lambda trial: trial.trial_id,
        )
        no_checkpoints = tune.CheckpointConfig(checkpoint_at_end=False)
        run = tune.RunConfig(
            "raysearch", storage, callbacks=[watch], checkpoint_config=no_checkpoints, verbose=0
        )
        tune.Tuner(trainable, tune_config=search, run_config=run).fit()
