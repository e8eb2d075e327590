"""Where a run's measurements go, and what they cost."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from raysearch.cluster.dashboard import task_bar
from raysearch.cluster.meter import Meter
from raysearch.cluster.metrics import Metrics
from raysearch.cluster.start import EMBEDDED_RAY, ray_session
from raysearch.job.budget import Budget
from raysearch.journal.records import Failure, Measurement, TrainingReport
from raysearch.journal.result import Spent
from raysearch.journal.store import Journal, log_path
from raysearch.progress import Progress


@dataclass(frozen=True)
class Recorder:
    journal: Journal
    progress: Progress
    metrics: Metrics
    meter: Meter = field(default_factory=Meter)
    which_ray: str = "Ray"

    @property
    def spent(self) -> Spent:
        return Spent(wall_s=self.meter.wall_s, device_hours=self.meter.device_hours)

    def record(
        self, measurement: Measurement, will_retry: bool = False, files: Mapping[str, bytes] | None = None
    ) -> None:
        """`files` are the profiler's, if it was on."""
        self.journal.append(measurement)
        if files:
            self.journal.store({f"traces/{measurement.key}/{name}": data for name, data in files.items()})
            folder = self.journal.shown(f"{self.journal.work_dir}/traces/{measurement.key}")
            self.progress.say(f"The profiler's output is in {folder}")
        self.metrics.record(measurement)
        outcome, proposal = measurement.outcome, measurement.proposal
        what = proposal.layout if proposal else f"probe {measurement.probe}"
        if isinstance(outcome, Failure):
            log = self.journal.shown(str(log_path(self.journal.work_dir, measurement)))
            retry = ". Trying again" if will_retry else ""
            self.progress.say(f"{what} failed ({outcome.status}): {outcome.cause}{retry}. Log: {log}")
        elif isinstance(outcome, TrainingReport) and proposal and not proposal.heat:
            predicted_s = proposal.probe_predicted.step_time_s
            self.progress.say(f"{what}: predicted {predicted_s:.3g} s, measured {outcome.step_time_s:.3g} s")


@contextmanager
def recording(journal: Journal, name: str, budget: Budget | None, progress: Progress) -> Iterator[Recorder]:
    """Holds a Ray, shows the progress there, and starts the budget's clock."""
    meter = Meter(budget)
    with ray_session() as which_ray, Metrics(name).exported() as metrics, ExitStack() as stack:
        stack.enter_context(progress.watched(metrics.progress))
        # The embedded Ray has no dashboard.
        if which_ray != EMBEDDED_RAY:
            stack.enter_context(progress.watched(stack.enter_context(task_bar()).show))
        progress.say(f"Results go to {journal.shown(str(journal.work_dir))}")
        yield Recorder(journal, progress, metrics, meter, which_ray)
