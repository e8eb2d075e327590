"""report.html: one file that needs no network."""

import base64
import hashlib
import json
import shlex
from importlib import resources

import jinja2

from raysearch.cost.estimator import Estimator
from raysearch.cost.explain import memory_by_stage, seconds_by_use
from raysearch.job import GIB, Layout, Workload
from raysearch.job.layout import feature_settings
from raysearch.journal.checks import CheckReport
from raysearch.journal.result import Result
from raysearch.report import charts, checks, planning, wording
from raysearch.report.overview import scored_space, timed_step
from raysearch.report.perfetto import as_trace
from raysearch.space.dimensions import DIMENSIONS, KEPT_FEATURES
from raysearch.space.legal import Space

PAGE_NAME, SCHEDULE_NAME = "report.html", "schedule.json"
_MOST_EXPLAINED, _MOST_ROWS, _MOST_STAGES = 5, 500, 64
_PASSES_ACROSS, _MOST_PASSES = 100, 50_000


def _asset(name: str) -> str:
    return (resources.files("raysearch.report") / "assets" / name).read_text(encoding="utf-8")


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": wording.figure, "interval": wording.interval, "count": "{:,}".format}
    environment.filters |= {"fit": wording.fit_of, "changes": wording.changes}
    environment.filters |= {"percent": "{:.1%}".format, "change": "{:+.1%}".format}
    environment.filters |= {"short": planning.short}
    return environment.get_template("page.html")


def page_files(result: Result, estimator: Estimator, check: CheckReport | None) -> dict[str, bytes]:
    """The page and the winner's schedule. `estimator` is fitted to all that the result rests on."""
    job, winner = result.job, result.candidates[0]
    workload, hardware, script = job.workload, job.hardware, _asset("page.js")
    own = [result.baseline.candidate] if result.baseline else []
    listed = list(result.candidates[:_MOST_ROWS])
    listed += [each for each in own if each.layout not in (other.layout for other in listed)]
    sound = [each.layout for each in result.candidates if each.expected_step_time_s]
    explained = dict.fromkeys([*sound[:_MOST_EXPLAINED], *(each.layout for each in own)]) or [winner.layout]
    labels = {x: f"{x} (yours)" if own and x == own[0].layout else str(x) for x in explained}
    marked = [winner.layout, *(each.layout for each in own)]
    stages = memory_by_stage(estimator, workload, winner.layout)
    step = timed_step(estimator, workload, winner.layout, min(_PASSES_ACROSS * len(stages), _MOST_PASSES))
    whole_step = timed_step(estimator, workload, winner.layout, _MOST_PASSES)
    limit_gib = hardware.usable_bytes() / GIB
    page = _template().render(
        result=result,
        winner=winner,
        yours=own[0].layout if own else None,
        listed=listed,
        headline=wording.job_sentence(result),
        verdict=wording.verdict(result),
        gain=result.baseline and wording.gain_sentence(result.baseline),
        days=planning.days_sentence(result),
        sizes=result.sizes and planning.sizes_table(result),
        sizes_lines=list(planning.sizes_lines(result)),
        sizes_chart=charts.days_against_cost(result.sizes),
        split=result.split and wording.split_sentence(result.split),
        basis=wording.basis_sentence(result.basis, hardware.name, job.devices > hardware.devices_per_node),
        limit=wording.limit_sentence(result),
        set_aside=wording.set_aside_lines(result),
        command=_command(result),
        settings=_settings(workload, winner.layout),
        mm_model=result.mm_model and json.dumps(result.mm_model),
        limit_gib=limit_gib,
        scatter=charts.scatter(scored_space(estimator, Space(job), marked), len(marked), limit_gib),
        time=charts.stacked([(label, seconds_by_use(estimator, workload, x)) for x, label in labels.items()]),
        memory=charts.stacked(
            [(f"stage {n}", parts) for n, parts in enumerate(stages[:_MOST_STAGES])], hardware.memory_gib
        ),
        step=step,
        gantt=charts.gantt(step),
        runs=charts.against_measured(listed),
        check=check
        and {"report": check, "verdict": checks.verdict(check), "failures": checks.failure_lines(check)},
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return {PAGE_NAME: page.encode(errors="replace"), SCHEDULE_NAME: as_trace(whole_step).encode()}


def _settings(workload: Workload, layout: Layout) -> dict[str, str]:
    """What each dimension that is in use means, and each feature that all layouts have."""
    used = [each for name, each in DIMENSIONS.items() if layout.setting(name) != Layout().setting(name)]
    kept = [each for each in KEPT_FEATURES if each.name in feature_settings(workload.stack.features)]
    settings = {f"{each.name}={layout.setting(each.name)}".lower(): each.summary for each in used}
    return settings | {f"{each.name}, as you set it": each.summary for each in kept}


def _command(result: Result) -> str:
    """A script's full command needs the variables that best.sh sets, so the file is what is launched."""
    if result.script and result.script.diff:
        return shlex.quote(f"{result.work_dir}/best.sh")
    return shlex.join(result.candidates[0].args)
