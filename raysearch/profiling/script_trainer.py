"""Trains a proxy run or a trial through the user's own entry point, under the hook."""

import hashlib
import json
import shlex
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from raysearch.cluster.command import Command, Ended
from raysearch.cluster.gang import Gang
from raysearch.errors import InputError
from raysearch.frameworks.hook import (
    LEAST_TIMED_STEPS,
    START,
    WARM_UP_STEPS,
    StepsSoFar,
    events,
    hook_files,
    report_of,
    to_watch,
)
from raysearch.frameworks.mm_model import MODEL_FILE, mm_model
from raysearch.frameworks.rewrite import args_for, require_known, variables_for
from raysearch.frameworks.secrets import Secrets, masked
from raysearch.frameworks.trial_args import exit_interval, for_a_trial, needs_real_data, neutral_layout
from raysearch.job import GIB, Job
from raysearch.job.arguments import Arguments
from raysearch.job.launch import Launch
from raysearch.job.settings import RankSettings
from raysearch.journal.messages import Ready
from raysearch.journal.records import Failure, TrainingProbe, TrainingReport
from raysearch.profiling.trainer import Purpose, Seen, Trainer, on_a_node, warm_ranks

_MOST_TIMED_STEPS = 30
# A run with less than this left is let finish.
_WORTH_STOPPING_S = 5


@dataclass(frozen=True, repr=False, kw_only=True)
class ScriptTrainer(Trainer):
    launch: Launch
    job: Job
    real_data: bool
    profile_ranks: tuple[int, ...]
    profile_steps: tuple[int, ...]

    @property
    def neutral_run(self) -> TrainingProbe:
        """Editing the script's own layout does not make it another program."""
        layout = neutral_layout(self.launch, self.job)
        return TrainingProbe(workload=self.job.workload, layout=layout, devices_per_node=1)

    def identified(self, device: Ready) -> Trainer:
        flags = sorted(Arguments(self._args(self.neutral_run, 1)).by_flag())
        variables = {k: v for k, v in self.launch.variables.items() if k not in self.launch.secrets}
        parts = (device.code_digest, flags, variables, self.launch.setup)
        return replace(self, program=hashlib.sha256(repr(parts).encode()).hexdigest()[:16])

    def command_line(self, probe: TrainingProbe, seconds: float, step_s: float) -> str:
        return self._shown(self._args(probe, self._steps(seconds, step_s)))

    def follow(
        self, gang: Gang, probe: TrainingProbe, seconds: float, step_s: float, purpose: Purpose
    ) -> Generator[Seen, None, None]:
        steps = self._steps(seconds, step_s)
        ranks = {"trial": self.profile_ranks, "traced proxy run": (0,)}.get(purpose, ())
        chosen = self.profile_steps if purpose == "trial" and self.profile_steps else (steps + 2,)
        first, last = chosen[0], chosen[-1]
        if ranks:
            # The steps next to the profiled ones are disturbed too, so as many more are timed.
            steps = last if first - 2 >= steps else max(last + 1, steps + last - first + 3)
        args = self._args(probe, steps)
        settings = {
            "world_size": probe.layout.world_size,
            "device": gang.pool.kind,
            "limit_bytes": probe.memory_gib and int(probe.memory_gib * GIB),
            "warm_up": WARM_UP_STEPS,
            "steps": steps,
            "exit_interval": exit_interval(Arguments(args), steps),
            "profile_ranks": ranks,
            "profile_steps": (first, last),
            "watch": to_watch(probe, is_trial=purpose in ("trial", "heat")),
        }
        command, stall_s = self._command(args, probe, settings), gang.pool.stall_timeout_s + 5 * step_s
        so_far, may_stop = StepsSoFar(probe), purpose == "trial" and not ranks
        with closing(gang.follow(command, stall_s)) as running:
            for event in running:
                if isinstance(event, Ended):
                    yield self._seen(event, probe, args)
                elif may_stop and (report := so_far.after(*event)) and _is_worth_stopping(report, steps):
                    yield Seen(report, {}, has_ended=False)

    def _seen(self, ended: Ended, probe: TrainingProbe, args: Sequence[str]) -> Seen:
        used = ended.ranks[: probe.layout.world_size]
        outputs = {number: rank.output for number, rank in enumerate(used)}
        outcome = ended.failure or report_of(probe, [rank.lines for rank in used], outputs)
        if not isinstance(outcome, Failure):
            return Seen(outcome, ended.files)
        log = outcome.log or "".join(f"--- rank {rank} ---\n{text}\n" for rank, text in outputs.items())
        return Seen(self._without_secrets(ended, outcome.replace(log=f"$ {self._shown(args)}\n{log}")), {})

    def _steps(self, seconds: float, step_s: float) -> int:
        return WARM_UP_STEPS + min(max(int(seconds / step_s), LEAST_TIMED_STEPS), _MOST_TIMED_STEPS)

    def _args(self, probe: TrainingProbe, steps: int) -> tuple[str, ...]:
        args = args_for(self.launch, self.job.framework, probe.workload, probe.layout)
        words = for_a_trial(Arguments(args, self.launch.unknowns), steps, self.real_data).words
        if self.launch.mm_model:
            words = Arguments(words).with_("mm-model", f"$RAYSEARCH_SCRATCH/hook/{MODEL_FILE}").words
        require_known(self.launch, words)
        return words

    def _shown(self, args: Sequence[str]) -> str:
        words = (self.python or "python", *self.launch.entry, *args)
        return shlex.join(masked(word, self.launch.secrets) for word in words)

    def _command(self, args: Sequence[str], probe: TrainingProbe, settings: Mapping[str, object]) -> Command:
        launch = self.launch
        files = hook_files() | {"settings.json": json.dumps(settings).encode()}
        if launch.mm_model:
            rewritten = mm_model(probe.workload.model, probe.layout, json.loads(launch.mm_model))
            files[MODEL_FILE] = json.dumps(rewritten).encode()
        return Command(
            (on_a_node(self.python), "-u", "-c", START, *self.launch.entry, *args),
            variables_for(launch, probe.layout),
            str(launch.directory),
            {f"hook/{name}": content for name, content in files.items()},
            launch.setup,
        )

    def _without_secrets(self, ended: Ended, failure: Failure) -> Failure:
        """The set-up command may have added secrets that only the ranks saw."""
        seen = [event["variables"] for rank in ended.ranks for event in events(rank.lines, "environment")]
        secrets = Secrets(self.launch.secrets, *seen)
        return failure.replace(cause=secrets.hide(failure.cause), log=secrets.hide(failure.log))


def _is_worth_stopping(so_far: TrainingReport, steps: int) -> bool:
    return (steps - len(so_far.losses)) * so_far.step_time_s > _WORTH_STOPPING_S


def trainer_for(settings: RankSettings, job: Job) -> Trainer:
    """Raises InputError if a trial would need something that the script leaves unknown."""
    if not (launch := settings.launch):
        return Trainer(warm_ranks(settings), settings.interpreter)
    if list(settings.profile_steps) != sorted(settings.profile_steps):
        raise InputError(
            f"profile_steps is {list(settings.profile_steps)}: should be the first and then the last"
        )
    notes = []
    if launch.prelude and not launch.setup:
        notes.append(
            f"trials do not run the script's `{'; '.join(launch.prelude)}`. If they need it, "
            "pass it as --setup"
        )
    if not settings.real_data and needs_real_data(Arguments(launch.args)):
        notes.append("this kind of training cannot use mock data, so trials read the script's own")
    trainer = ScriptTrainer(
        program="not yet identified",
        ranks=warm_ranks(settings),
        python=settings.interpreter,
        notes=tuple(notes),
        launch=launch,
        job=job,
        real_data=settings.real_data,
        profile_ranks=settings.profile_ranks or ((0,) if settings.profile_steps else ()),
        profile_steps=settings.profile_steps,
    )
    trainer.command_line(trainer.neutral_run, 0, 1)
    return trainer
