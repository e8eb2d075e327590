"""Days, cost, and the comparison of clusters, as the terminal and the page both word them."""

from collections.abc import Iterator, Sequence

from raysearch.journal.result import Basis, ClusterSize, DaysAndCost, Result
from raysearch.report.wording import figure, fit_of, interval

LEFT_OUT = "The days leave out start-up, checkpoints, evaluation, failures and restarts."
_SUFFIXES = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))


def short(value: float) -> str:
    """At most three significant digits, as in 1.25M or 2T."""
    rounded = float(f"{value:.3g}")
    if rounded < 10_000:
        return figure(rounded)
    unit, suffix = next(each for each in _SUFFIXES if rounded >= each[0])
    return f"{rounded / unit:g}{suffix}"


def days_interval(each: DaysAndCost) -> str:
    """Empty without days."""
    ends = [figure(end) for end in (each.days, each.days_low, each.days_high) if end]
    return "{} ({}-{})".format(*ends) if ends else ""


def cost_interval(each: DaysAndCost) -> str:
    """Empty without a cost."""
    ends = [short(end) for end in (each.cost, each.cost_low, each.cost_high) if end]
    return "{} ({}-{})".format(*ends) if ends else ""


def cluster_name(result: Result, size: ClusterSize) -> str:
    """Older results have one hardware, and their sizes do not name it."""
    return f"{size.devices} x {size.hardware or result.job.hardware.name}"


def _rests_on(basis: Basis | None) -> str:
    if basis and basis.timed_runs:
        return f"{basis.timed_runs} run(s)"
    is_probed = basis and "measured" in (basis.operators, basis.node_links, basis.network_links)
    return "probes" if is_probed else "preset"


def sizes_table(result: Result) -> tuple[list[str], list[list[str]]]:
    """Headers and rows. The first two columns are text, and those that would say nothing are left out."""
    has_days = any(size.days for size in result.sizes)
    has_evidence = any(_rests_on(size.basis) != "preset" for size in result.sizes)

    def cells(size: ClusterSize) -> dict[str, str]:
        if not (best := size.best):
            return {"cluster": cluster_name(result, size), "best layout": "none: see below"}
        per_billion = size.device_hours_per_billion_tokens
        return {
            "cluster": cluster_name(result, size),
            "best layout": str(best.layout) + ("" if best.predicted.fits else f"; {fit_of(best)}"),
            "rests on": _rests_on(size.basis) if has_evidence else "",
            "step s (90%)": "" if has_days else interval(best.predicted),
            "tokens/s": figure(best.tokens_per_s) if best.tokens_per_s and not has_days else "",
            "device-hours/1B tokens": figure(per_billion) if per_billion and not size.cost else "",
            "days (90%)": days_interval(size),
            "price": f"{size.price:g}" if size.price and size.cost else "",
            "cost (90%)": cost_interval(size),
        }

    rows = list(map(cells, result.sizes))
    headers = [header for header in max(rows, key=len) if any(row.get(header) for row in rows)]
    return headers, [[row.get(header, "") for header in headers] for row in rows]


def _least(result: Result, title: str, name: str, unit: str = "") -> str:
    """`name` is days or cost. One hardware's sizes err alike, so only other hardware can be a close call."""
    sizes: Sequence[ClusterSize] = [size for size in result.sizes if getattr(size, name)]
    if len(sizes) < 2:
        return ""
    first, *others = sorted(sizes, key=lambda size: getattr(size, name))
    text = f"{title}: {cluster_name(result, first)}, {short(getattr(first, name))}{unit}."
    rival = next((size for size in others if size.hardware != first.hardware), None)
    if rival and getattr(rival, f"{name}_low") < getattr(first, f"{name}_high"):
        text += f" Its interval overlaps that of {cluster_name(result, rival)}."
    return text


def sizes_lines(result: Result) -> Iterator[str]:
    """What goes under the table of sizes."""
    refused: dict[str, list[str]] = {}
    for size in result.sizes:
        if size.refused:
            refused.setdefault(size.refused, []).append(cluster_name(result, size))
    yield from (f"{', '.join(names)}: {reason}" for reason, names in refused.items())
    yield from filter(None, [_least(result, "Fastest", "days", " days"), _least(result, "Cheapest", "cost")])
    job, has_script = result.job, result.script and result.script.diff
    yield (
        f"All else{', and best.sh,' if has_script else ''} is for {job.devices} x {job.hardware.name}, the "
        "first that fits. For another, plan it alone."
    )


def days_sentence(result: Result) -> str:
    """The winner's days and cost, beside those of the user's layout. Empty without --tokens."""
    best = result.candidates[0]
    if not (result.tokens and best.days and result.has_winner):
        return ""
    text = f"{short(result.tokens)} tokens take {figure(best.days)} days"
    text += f" (90%: {figure(best.days_low or 0)} to {figure(best.days_high or 0)})"
    if best.cost:
        text += f" and cost {short(best.cost)} ({short(best.cost_low or 0)} to {short(best.cost_high or 0)})"
        text += f" at {result.price:g} a device-hour"
    own = result.baseline and result.baseline.candidate
    if own and own.days and own.layout != best.layout:
        text += f". With your layout: {figure(own.days)} days" + (
            f" and {short(own.cost)}" if own.cost else ""
        )
    return f"{text}. {LEFT_OUT}"
