"""What a run expects of its steps, before it has made them."""

import math
from dataclasses import replace
from pathlib import Path

import pytest

from raysearch import api
from raysearch.cluster.pool import Pool
from raysearch.cost.estimator import Estimator
from raysearch.journal.records import CollectiveProbe
from raysearch.search import durations as steps
from raysearch.search.guide import Guide
from raysearch.space.legal import Space

TOOK_S = {steps.STARTING: 20, steps.CHOOSING: 1}
LLAMA = Path(__file__).parents[2] / "experiments" / "llama-3-70b.yaml"


@pytest.fixture(scope="module")
def work_and_prior(tmp_path_factory):
    """Of a script whose job is larger than the cluster."""
    fix = {"tp": 8, "pp": 8, "cp": 1, "mbs": 1, "vpp": 1}
    result = api.plan(LLAMA, fix=fix, top=1, work_dir=tmp_path_factory.mktemp("plan"))
    job, own = result.job, result.baseline.candidate.layout
    prior = Estimator(job.hardware, job.workload.dtype)
    guide, pool = Guide(prior, Space(job), (), own, "program"), Pool("npu", 4, 8)
    inside = [
        CollectiveProbe(op="all_reduce", payload_bytes=2**n, group_size=8, per_node=8) for n in range(20)
    ]
    probes = [*inside, inside[0].replace(group_size=16)]
    work = steps.work_left(
        guide, result.candidates[0].layout, 4, pool, probes, math.inf, check=True, may_confirm=False
    )
    return work, prior


def test_nodes_share_their_probes_and_ranks_start_again_for_the_rest(work_and_prior):
    work, prior = work_and_prior
    assert work.steps_s(prior, TOOK_S)[steps.PROFILING] == pytest.approx(20 + 20 * 0.4 / 4 + 20 + 0.4)
    assert replace(work, probes_most_s=30).steps_s(prior, TOOK_S)[steps.PROFILING] == 30


def test_the_users_layout_is_one_of_the_validations_and_sets_the_pace_of_the_others(work_and_prior):
    work, prior = work_and_prior
    before = work.steps_s(prior, TOOK_S)
    after = work.steps_s(prior, TOOK_S | {steps.OWN_LAYOUT: 2 * before[steps.OWN_LAYOUT]})
    assert work.trials == 3 and before[steps.OWN_LAYOUT] > 60
    assert after[steps.SEARCHING] == pytest.approx(2 * before[steps.SEARCHING], rel=0.01)


def test_trials_side_by_side_are_quicker_and_a_play_off_takes_longer(work_and_prior):
    work, prior = work_and_prior
    variants = (work, replace(work, pool=replace(work.pool, copies=3)), replace(work, may_play_off=True))
    serial, parallel, played_off = (each.steps_s(prior, TOOK_S)[steps.SEARCHING] for each in variants)
    assert (parallel, played_off) == pytest.approx((serial / 2, serial * 3 / 2), rel=0.02)


def test_what_the_journal_holds_takes_no_time(work_and_prior):
    work, prior = work_and_prior
    left = replace(work, own_trial=None, probes=(), trials=0).steps_s(prior, TOOK_S)
    assert left[steps.OWN_LAYOUT] == left[steps.PROFILING] == left[steps.SEARCHING] == 0
