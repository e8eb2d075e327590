"""How many samples a script trains on, and in how many steps where its batch grows."""

from contextlib import suppress
from itertools import pairwise

from raysearch.errors import InputError
from raysearch.frameworks.versions import version_of
from raysearch.job import Job
from raysearch.job.arguments import Arguments
from raysearch.job.launch import Launch
from raysearch.job.planning import read_count

_FIRST_RELEASE_TO_IGNORE_A_RAMP = 18
Phase = tuple[float, int]
"""The sample at which a global batch comes into use, and that batch."""


def _scheduled(entries: list[str], seq_length: int) -> list[Phase]:
    """Of --step-batch-size-schedule, whose thresholds are tokens."""
    phases: list[Phase] = []
    for threshold, _, size in (entry.partition(":") for entry in entries):
        tokens, batch = read_count(threshold), read_count(size)
        if tokens is None or not batch or batch < 1:
            return []
        phases.append((int(tokens) // seq_length, int(batch)))
    return sorted(phases)


def _ramped(values: tuple[str, ...], last: int) -> list[Phase]:
    """Of --rampup-batch-size, where each size before the last gets the same number of samples."""
    if len(values) != 3 or not all(map(str.isdecimal, values)):
        return []
    start, increment, samples = map(int, values)
    sizes = range(start, last, increment) if start and increment else ()
    return [*((n * samples / len(sizes), size) for n, size in enumerate(sizes)), (samples, last)]


def batch_phases(launch: Launch | None, job: Job) -> list[Phase]:
    """As best.sh will train: a single phase, unless the batch grows to the job's."""
    last, phases = job.workload.global_batch_size, list[Phase]()
    args = Arguments(launch.args if launch else ())
    if schedule := args.values("step-batch-size-schedule"):
        phases = _scheduled(" ".join(schedule).replace(",", " ").split(), job.workload.seq_length)
    elif launch and (ramp := args.values("rampup-batch-size")):
        is_ignored = version_of(launch, job.framework).releases[0] >= _FIRST_RELEASE_TO_IGNORE_A_RAMP
        phases = [] if is_ignored else _ramped(ramp, last)
    grows_to_the_jobs = phases and phases[0][0] == 0 and max(size for _, size in phases) == last
    return phases if grows_to_the_jobs else [(0, last)]


def steps_for(samples: float, phases: list[Phase]) -> float:
    """The last step may be a part of one."""
    spans = pairwise([*phases, (samples, 0)])
    return sum(max(min(end, samples) - start, 0) / batch for (start, batch), (end, _) in spans)


def own_length(launch: Launch, phases: list[Phase]) -> tuple[str, int] | None:
    """The flag that ends the script's training, with its value, and the samples that it trains on."""
    args = Arguments(launch.args, launch.unknowns)
    # Nothing else needs these values, so they may be unknown.
    with suppress(InputError):
        if samples := args.number("train-samples"):
            return f"--train-samples {samples}", samples
        if (steps := args.number("train-iters")) and len(phases) == 1:
            return f"--train-iters {steps}", steps * phases[0][1]
    return None
