"""The figures and sentences that the terminal and the page share."""

from collections import defaultdict
from collections.abc import Sequence

from raysearch.job import GIB
from raysearch.journal.records import Estimate
from raysearch.journal.result import Baseline, Basis, Candidate, GainPart, Result, Script, Split

_MOST_NAMES, _MOST_REASONS = 3, 20
_DECIDED = {"ok": ("fits", "fits (it ran)"), "oom": ("too_large", "too large (it ran out)")}


def figure(value: float) -> str:
    """Three significant digits, never with an exponent."""
    if abs(value) < 5e-7:
        return "0"
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 1e-4 else f"{value:.6f}"


def interval(estimate: Estimate) -> str:
    ends = (estimate.step_time_s, estimate.step_time_low_s, estimate.step_time_high_s)
    return "{} ({}-{})".format(*map(figure, ends))


def fit(estimate: Estimate) -> str:
    """The verdict, with the bound on the peak that decides it."""
    low = figure(estimate.peak_allocated_low_gib or estimate.peak_allocated_gib)
    high = figure(estimate.peak_allocated_high_gib)
    bounds = {"too_large": f"from {low}", "unknown": f"{low} to {high}"}
    return f"{estimate.verdict.replace('_', ' ')} ({bounds.get(estimate.verdict, f'up to {high}')})"


def fit_of(candidate: Candidate) -> str:
    """A real run of the whole job decides. Its prediction is from before that, unless it was recorded."""
    run = candidate.seen
    if run and not run.crop and run.status in _DECIDED:
        shown, words = _DECIDED[run.status]
        if candidate.measured or candidate.predicted.verdict == shown:
            return words
    return fit(candidate.predicted)


def limit_sentence(result: Result) -> str:
    hardware = result.job.hardware
    return (
        f"Verdicts hold a bound on the peak to {figure(hardware.usable_bytes() / GIB)} GiB: what the "
        f"allocator and the runtime leave of {figure(hardware.memory_gib)}."
    )


def set_aside_lines(result: Result) -> list[str]:
    """One for each reason."""
    names = defaultdict[str, list[str]](list)
    for each in result.set_aside:
        names[each.reason].append(each.name)
    lines = [f"{_some(own, _MOST_NAMES, ', ')}: {reason}" for reason, own in names.items()]
    more = len(lines) - _MOST_REASONS
    return lines if more <= 0 else [*lines[:_MOST_REASONS], f"more for {more} other reason(s): see the JSON"]


def _some(names: Sequence[str], most: int, separator: str) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return separator.join(names[:most]) + more


def _doubt_sentence(result: Result) -> str:
    """For a winner that does not surely fit."""
    best = result.candidates[0]
    if best.predicted.fits or (best.measured and not best.measured.crop):
        return ""
    text = " It is tight: it probably fits, and is worth a real run."
    if best.predicted.verdict == "unknown":
        ignored = result.job.workload.stack.ignored
        deciding = [str(each) for each in ignored if (each.state, each.activations) != ((1, 1), (1, 1))]
        if host_gib := best.predicted.host_memory_gib:
            deciding.append(f"whether a host has room for {figure(host_gib)} GiB")
        text = f" Whether it fits is unknown: that depends on {'; '.join(deciding)}."
    sure = next(
        (each for each in result.candidates if each.predicted.fits and each.expected_step_time_s), None
    )
    if sure:
        return f"{text} The fastest that surely fits is {sure.layout}."
    return text + (
        " Raise --top to see those that surely fit." if result.space.fitting else " No layout surely fits."
    )


def _host_sentence(result: Result) -> str:
    """For a winner that swaps. Nothing has measured what the host can spare."""
    if not (host_gib := result.candidates[0].predicted.host_memory_gib):
        return ""
    return (
        f" It swaps {figure(host_gib)} GiB to the fullest node's host, which is taken to have "
        f"{figure(result.job.hardware.host_memory_gib)} (host_memory_gib in a --hardware file)."
    )


def job_sentence(result: Result) -> str:
    job, workload, hardware = result.job, result.job.workload, result.job.hardware
    space, narrow = result.space, f" with {workload.precision} products" if workload.is_narrow else ""
    fitting = (
        f"about {float(f'{space.fitting:.2g}'):,.0f}" if space.fitting_is_estimate else f"{space.fitting:,}"
    )
    name = f"{job.name}, a black box," if result.black_box else job.name
    return (
        f"{name} on {job.devices} x {hardware.name} ({figure(hardware.memory_gib)} GiB), "
        f"{workload.dtype}{narrow}, sequence {workload.seq_length}, "
        f"global batch {workload.global_batch_size}: {space.legal:,} legal layouts, {fitting} fit"
    )


def basis_sentence(basis: Basis, preset: str, crosses_nodes: bool = True) -> str:
    parts = {"operators": basis.operators, "links in a node": basis.node_links}
    if crosses_nodes:
        parts["links between nodes"] = basis.network_links
    sources = {"measured": "probes", "preset": f"the {preset} preset"}
    groups = [(source, [name for name in parts if parts[name] == key]) for key, source in sources.items()]
    rests = " and on ".join(f"{source} ({', '.join(names)})" for source, names in groups if names)
    runs = f"corrected by {basis.timed_runs} training run(s)" if basis.timed_runs else "with no training run"
    return f"Predictions rest on {rests}, {runs}."


def _chance(probability: float) -> str:
    """In steps of 5%, as it is no surer than that."""
    percent = 5 * round(20 * probability)
    return {0: "under 5%", 100: "over 95%"}.get(percent, f"about {percent}%")


def verdict(result: Result) -> str:
    best, others = result.candidates[0], result.candidates[1:]
    run = best.seen
    if not best.expected_step_time_s:
        return "Every candidate failed."
    if not result.has_winner:
        return f"Every layout that was run failed, so none is recommended. {best.layout} was not run."
    own = result.baseline
    unopposed = own and own.crashed_rivals and own.candidate.layout == best.layout
    how = "checked on a proxy run" if run and run.crop else "measured"
    if not (run and run.step_time_s):
        how = "predicted" if run else "predicted, not run"
    title = "Fastest that trained" if unopposed else "Best"
    text = f"{title}: {best.layout}, {figure(best.expected_step_time_s)} s a step ({how})."
    text += _doubt_sentence(result) + _host_sentence(result)
    if best.agreement and best.agreement.verdict == "agrees":
        text += f" In loss and gradient norm, {best.agreement.reason}."
    if ties := sum(other.ties_with_best for other in others):
        text += f" It is a tie with {ties} other(s): the differences are too small to tell."
    if result.chance_near_best is not None and others:
        text += f" The chance that it is within 2% of the best layout is {_chance(result.chance_near_best)}."
    rivals = (other for other in others if other.expected_step_time_s and not other.ties_with_best)
    is_beaten = any((rival.expected_step_time_s or 0) < best.expected_step_time_s for rival in rivals)
    if is_beaten and best.measured:
        text += " A layout that was not run may be faster: raise --validate."
    if skipped := result.validation_skipped:
        text += f" Nothing was validated: {skipped.cause}."
    return text


def _gain_parts_sentence(gain_parts: Sequence[GainPart], both_timed: bool) -> str:
    sources = {"measured": "from probes", "preset": "predicted"}
    parts = ", ".join(
        f"{part.use} ({figure(part.own_s)} to {figure(part.winner_s)} s, {sources[part.source]})"
        for part in gain_parts
    )
    proof = "Both layouts were timed" if both_timed else "Run both layouts before you rely on so large a gain"
    return parts and f"Most of it is {parts}. {proof}. "


def gain_sentence(baseline: Baseline) -> str:
    own, run = baseline.candidate, baseline.candidate.seen
    if not (baseline.speedup and own.expected_step_time_s):
        failure = "ran out of memory" if run and run.status == "oom" else "failed"
        return f"Your layout, {own.layout}, {failure if run else 'is not expected to fit'}."
    if baseline.crashed_rivals and (baseline.speedup <= 1 or own.ties_with_best):
        return (
            f"Whether yours can be beaten is not known: {baseline.crashed_rivals} other layout(s) crashed. "
            "Their logs say why."
        )
    if baseline.is_best and own.predicted.verdict == "unknown" and not run:
        return "No layout that surely fits is faster than yours. One whose fit is unknown may be."
    if baseline.is_best:
        return "Yours is already the best" + (", within the noise." if own.ties_with_best else ".")
    unclaimed = (
        f"A prediction of {baseline.unclaimed_speedup:.2f} times counts time that the flags which are not "
        "modelled may already save. A real run would tell."
        if baseline.unclaimed_speedup
        else ""
    )
    if unclaimed and baseline.speedup <= 1:
        return f"No gain over yours is claimed. {unclaimed}"
    took = "took" if run and run.step_time_s and not run.crop else "should take"
    return (
        f"That is {baseline.speedup:.2f} times as fast as yours (90%: {baseline.speedup_low:.2f} to "
        f"{baseline.speedup_high:.2f}), which {took} {figure(own.expected_step_time_s)} s. "
        f"{_gain_parts_sentence(baseline.gain_parts, baseline.both_timed)}{unclaimed}"
    ).rstrip()


def changes(script: Script) -> list[str]:
    """The diff of the user's script. A command that was typed has none, and gets the flags that differ."""
    flags = [*(f"  - {flag}" for flag in script.removed), *(f"  + {flag}" for flag in script.added)]
    return script.diff.splitlines() or flags


def split_sentence(split: Split) -> str:
    even = " ".join(word for word in str(split.even).split() if word.startswith(("encoder=", "language=")))
    too_large = ", too large" if split.even_predicted.verdict == "too_large" else ""
    return (
        f"The best pipeline, {split.layout}, should take {figure(split.predicted.step_time_s)} s: "
        f"{split.speedup:.2f} times as fast as with the even split ({even}, "
        f"{figure(split.even_predicted.step_time_s)} s{too_large}). "
        f"{_gain_parts_sentence(split.gain_parts, both_timed=False)}"
    ).rstrip()
