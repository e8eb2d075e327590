"""Turns a ranking into the final result, and writes it and its report into the work directory."""

from collections.abc import Sequence
from contextlib import suppress

from raysearch.cost.estimator import Estimator
from raysearch.cost.explain import explain
from raysearch.errors import InputError
from raysearch.frameworks.best import handed_back
from raysearch.frameworks.secrets import Secrets
from raysearch.inputs.measured import Learned, findings_of
from raysearch.job import Layout
from raysearch.job.launch import Launch
from raysearch.journal.checks import FULL_CHECK, QUICK_CHECK, CheckReport
from raysearch.journal.records import Measurement
from raysearch.journal.result import RESULT_NAME, Result, TraceFinding, read_result
from raysearch.journal.store import Journal, as_lines, parse_journal
from raysearch.report.withholding import for_a_uri, shown_result
from raysearch.search.agreement import without_diverging
from raysearch.search.split_gain import with_split
from raysearch.traces.analysis import analysed

LEARNED_NAME = "learned.jsonl"
"""What --measured gave, in the journal's format, so that the report does not depend on those files."""


def publish(
    result: Result,
    estimator: Estimator,
    learned: Learned,
    compared: Sequence[Layout],
    launch: Launch | None,
    journal: Journal | None,
    python: str | None = None,
) -> Result:
    """One layout alone is `compared` with the winner. `python` ran the trials. No journal, no files."""
    if len(compared) == 1:
        compared = [compared[0], result.candidates[0].layout]
    comparison = tuple(explain(estimator, result.job.workload, layout) for layout in compared)
    result = with_split(estimator, result).replace(comparison=comparison)
    result, files = handed_back(result, launch, python)
    result = result.replace(
        findings=learned.findings,
        learned=len(learned.measurements),
        set_aside=learned.set_aside + result.set_aside,
    )
    secrets = Secrets.of(launch)
    if not journal:
        return shown_result(result, secrets)
    withheld: tuple[str, ...] = ()
    if journal.is_uri:
        files, withheld = for_a_uri(files, secrets)
    if learned.measurements:
        files[LEARNED_NAME] = as_lines(learned.measurements)
    journal.store(files)
    result = result.replace(findings=(*result.findings, *_trial_findings(result, journal)))
    result = shown_result(result, secrets)
    # The result is safe on disk before anything is drawn.
    result = journal.publish(result.replace(notes=(*result.notes, *withheld)))
    _write_page(result, estimator, journal)
    return result


def write_again(journal: Journal) -> None:
    """The report of the result in this work directory, with the predictors refitted from its journal."""
    # The directory may have been moved since.
    result = read_result(journal.work_dir / RESULT_NAME).replace(
        work_dir=journal.shown(str(journal.work_dir))
    )
    learned = parse_journal(journal.read(LEARNED_NAME), LEARNED_NAME) if result.learned else []
    own = _own_evidence(result, journal)
    runs = [m for m in own if m.proposal and m.proposal.workload == result.job.workload]
    baseline = result.baseline.candidate.layout if result.baseline else None
    evidence = without_diverging([*learned, *own], runs, baseline)
    estimator = Estimator(result.job.hardware, result.job.workload.precision, evidence)
    _write_page(result, estimator, journal)


def _write_page(result: Result, estimator: Estimator, journal: Journal) -> None:
    # A plan with no work directory has no page, and starts sooner without its libraries.
    from raysearch.report.page import page_files

    journal.store(page_files(result, estimator, _check(journal)))


def _own_evidence(result: Result, journal: Journal) -> list[Measurement]:
    return journal.evidence(result.setup, result.program) if result.setup else []


def _trial_findings(result: Result, journal: Journal) -> list[TraceFinding]:
    findings = []
    for run in {m.key: m for m in _own_evidence(result, journal)}.values():
        folder = journal.work_dir / "traces" / run.key
        if run.proposal and run.proposal.workload == result.job.workload and folder.is_dir():
            # `raysearch trace` says why a profile cannot be read.
            with suppress(InputError):
                findings += findings_of(analysed(folder), f"the trial of {run.proposal.layout}")
    return findings


def _check(journal: Journal) -> CheckReport | None:
    for stem in (FULL_CHECK, QUICK_CHECK):
        with suppress(ValueError):
            return CheckReport.model_validate_json(journal.read(f"{stem}.json"))
    return None
