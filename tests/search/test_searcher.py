"""Which trials are tried again, and on how many nodes. Nothing here starts Ray."""

import pytest
import ray

from raysearch.cluster.autoscaler import Autoscaler, NodeType
from raysearch.cluster.metrics import Metrics
from raysearch.cluster.pool import Pool
from raysearch.cost.estimator import Estimator
from raysearch.errors import NoDevicesError
from raysearch.job.presets import PRESETS
from raysearch.journal.messages import Ready
from raysearch.journal.records import Failure
from raysearch.journal.store import open_journal
from raysearch.profiling.recorder import Recorder
from raysearch.progress import Progress
from raysearch.search.agenda import Agenda
from raysearch.search.guide import Guide
from raysearch.search.searcher import LayoutSearcher
from raysearch.search.trial import ValidationTrial
from raysearch.space.legal import Space
from tests.models import LLAMA, SETUP, job, workload


@pytest.fixture
def journal(tmp_path):
    with open_journal(tmp_path) as opened:
        yield opened


@pytest.fixture
def agenda(monkeypatch, journal):
    """On a cluster whose autoscaler has taken every worker away."""
    monkeypatch.setattr(ray, "nodes", list)
    guide = Guide(Estimator(PRESETS["cpu"], "fp32"), Space(job(workload(LLAMA, 32, 4), 4, "cpu")))
    pool = Pool("cpu", 4, 1, autoscaler=Autoscaler((NodeType({"CPU": 1}, 4),), 4))
    device, recorder = Ready(setup=SETUP, memory_gib=8), Recorder(journal, Progress(), Metrics("test"))
    return Agenda(guide, 1, pool, device, recorder, lambda *_: None)


def test_a_wait_is_no_attempt_and_the_trial_goes_on_with_the_nodes_that_had_come(agenda):
    searcher = LayoutSearcher(agenda)
    assert searcher.suggest("waits")["assignment"].pool.nodes == 4 and searcher.suggest("another") is None
    agenda.devices_did_not_come(NoDevicesError("one is missing", nodes_up=3))
    searcher, retried = LayoutSearcher(agenda), []
    for trial in "abc":
        config = searcher.suggest(trial)
        assert config["assignment"].pool.nodes == 3
        searcher.actor_failed(trial, Failure(status="error", cause="it died"))
        retried.append(not agenda.not_run)
    assert retried == [True, True, False] and list(agenda.not_run.values()) == ["its actor failed"]
    assert not searcher.error


def test_no_actor_is_reused_after_a_node_was_lost(agenda):
    searcher, requests = LayoutSearcher(agenda), []
    for fault in ("killed", "node_lost", "killed"):
        requests.append(ValidationTrial.default_resource_request(searcher.suggest(fault)))
        searcher.actor_failed(fault, Failure(status="error", fault=fault, cause="it died"))
    assert requests[0] == requests[1] != requests[2]


def test_when_no_node_comes_the_candidate_is_passed_over(agenda):
    (entry,) = LayoutSearcher(agenda).suggest("waits")["assignment"].entries
    agenda.devices_did_not_come(NoDevicesError("none came"))
    assert not agenda.upcoming()
    assert agenda.not_run == {entry.proposal.layout: "none came"} and agenda.hindered_by_a_fault


def test_a_journal_that_cannot_be_written_ends_the_search_and_is_not_blamed_on_the_trial(agenda, journal):
    searcher = LayoutSearcher(agenda)
    searcher.suggest("first")
    (journal.work_dir / "logs").write_text("in the way")
    searcher.actor_failed("first", Failure(status="error", cause="it died"))
    assert "cannot write to" in str(searcher.error)
