"""Turns step times into the days and the cost of a whole training."""

import math
from collections.abc import Iterator

from raysearch.cost.estimator import Estimator
from raysearch.frameworks.training_length import Phase, batch_phases, own_length, steps_for
from raysearch.job import Hardware, Job, Layout
from raysearch.job.launch import Launch
from raysearch.job.layouts import Layouts
from raysearch.job.lengths import tokens_per_step
from raysearch.job.planning import Planning
from raysearch.journal.records import Estimate
from raysearch.journal.result import Candidate, DaysAndCost, Result

NO_TOKENS = "a price gives a cost only beside --tokens"
_HOURS_A_DAY, _SECONDS_A_DAY = 24, 86_400


def days_and_cost(seconds: float, like: Estimate, devices: int, price: float | None) -> DaysAndCost:
    """Of a training that takes so long. Its interval has the proportions of that step time's."""
    days = seconds / _SECONDS_A_DAY
    low, high = (days * end_s / like.step_time_s for end_s in (like.step_time_low_s, like.step_time_high_s))
    a_day = price and price * devices * _HOURS_A_DAY
    return DaysAndCost(
        days=days,
        days_low=low,
        days_high=high,
        cost=a_day and a_day * days,
        cost_low=a_day and a_day * low,
        cost_high=a_day and a_day * high,
    )


def _fixed_shares(job: Job, layouts: list[Layout]) -> dict[Layout, float]:
    """The part of each step that a smaller batch does not shorten: the bubble, gradients and the optimizer.

    It comes from the preset at twice the batch, where every layout is legal and no run pulls one end.
    """
    prior, once = Estimator(job.hardware, job.workload.precision), job.workload
    twice = once.model_copy(update={"global_batch_size": 2 * once.global_batch_size})
    once_s, twice_s = (prior.step_times_s(each, Layouts.of(layouts), "formula") for each in (once, twice))
    return dict(zip(layouts, (2 - twice_s / once_s).clip(0, 1).tolist(), strict=True))


def with_days(result: Result, estimator: Estimator, planning: Planning, launch: Launch | None) -> Result:
    """Each candidate that could win gets its days and cost. `estimator` has learnt from the runs."""
    job, baseline, tokens = result.job, result.baseline, planning.tokens
    if not (tokens or planning.price):
        return result
    price, phases = planning.price_of(job.hardware.name), batch_phases(launch, job)
    notes = (*result.notes, *_notes(job, planning, launch, phases))
    result = result.replace(tokens=tokens, price=price, notes=notes)
    everyone = (*result.candidates, *([baseline.candidate] if baseline else []))
    layouts = [each.layout for each in everyone if each.expected_step_time_s]
    if not (tokens and layouts):
        return result
    full_steps = tokens / tokens_per_step(job.workload)
    extra_steps = steps_for(full_steps * job.workload.global_batch_size, phases) - full_steps
    fixed = _fixed_shares(job, layouts) if len(phases) > 1 else dict.fromkeys(layouts, 0.0)

    def with_its_days(candidate: Candidate) -> Candidate:
        if not (step_time_s := candidate.expected_step_time_s):
            return candidate
        # A candidate that was run keeps the prediction from before that, which is no longer its doubt.
        now = (
            estimator.estimate(job.workload, candidate.layout) if candidate.measured else candidate.predicted
        )
        seconds = step_time_s * (full_steps + extra_steps * fixed[candidate.layout])
        return candidate.replace(**dict(days_and_cost(seconds, now, job.devices, price)))

    return result.replace(
        candidates=tuple(map(with_its_days, result.candidates)),
        baseline=baseline and baseline.replace(candidate=with_its_days(baseline.candidate)),
    )


def _notes(job: Job, planning: Planning, launch: Launch | None, phases: list[Phase]) -> Iterator[str]:
    tokens, per_step = planning.tokens, tokens_per_step(job.workload)
    per_sample = per_step / job.workload.global_batch_size
    if not tokens:
        yield NO_TOKENS
    elif tokens < per_step:
        yield f"--tokens {tokens:,} is less than one step's {per_step:,.0f}. Billions are written as in 15B"
    elif len(phases) > 1:
        steps = steps_for(tokens / per_sample, phases)
        yield (
            f"the days count the smaller batches at the start, which are slower for each token: "
            f"{steps:,.0f} steps, not {tokens / per_step:,.0f}"
        )
    if launch and (own := own_length(launch, phases)):
        flag, samples = own
        if not (tokens and math.isclose(samples * per_sample, tokens, rel_tol=0.01)):
            yield (
                f"your training ends after {samples * per_sample:,.0f} tokens ({flag}). "
                "--tokens does not change that"
            )
    yield from no_price(planning, job.hardware)


def no_price(planning: Planning, hardware: Hardware) -> Iterator[str]:
    if planning.price and not planning.price_of(hardware.name):
        yield f"--price does not name {hardware.name}, so it has no cost"
