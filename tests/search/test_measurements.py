"""A measurement of a layout outranks any prediction of it."""

from pathlib import Path

import pytest

from raysearch import api
from raysearch.cost.estimator import Estimator
from raysearch.cost.explain import explain
from raysearch.job import Layout
from raysearch.journal.records import Failure, Measurement, RecordedRun, TrainingProbe
from raysearch.report.wording import gain_sentence
from raysearch.search.guide import Guide
from raysearch.space.legal import Space
from tests import mindspeed
from tests.ascend_jobs import DENSE
from tests.models import SETUP, large_job, ranked

CASES = Path(__file__).parents[1] / "cases"
JOB = large_job(devices=8, fix={"cp": (1,), "vpp": (1,), "tp_overlap": (0,)})
WORK, SPACE, PRIOR = JOB.workload, Space(JOB), Estimator(JOB.hardware, "bf16")
OWN = Layout(tp=8, sequence_parallel=True)
OOM = Failure(status="oom", cause="recorded")


def knowing(*runs, work=WORK, memory_gib=None):
    def probe(layout):
        return TrainingProbe(workload=work, layout=layout, devices_per_node=8, memory_gib=memory_gib)

    evidence = [Measurement(setup=SETUP, probe=probe(layout), outcome=outcome) for layout, outcome in runs]
    return Estimator(JOB.hardware, "bf16", evidence)


def times(layout, factor):
    return layout, RecordedRun(step_time_s=factor * PRIOR.estimate(WORK, layout).step_time_s)


@pytest.mark.parametrize(
    ("table", "said"), [("winner-oom", "ran out of memory"), ("winner-slow", "took 60 s")]
)
def test_a_favourite_that_failed_or_crawled_does_not_win_and_nor_does_its_twin(table, said):
    favourite = api.plan(CASES / "llama-8b.yaml").candidates[0].layout
    result = api.plan(CASES / "llama-8b.yaml", measured=[CASES / f"{table}.csv"])
    assert (
        (favourite.tp, favourite.pp)
        == (2, 1)
        != (result.candidates[0].layout.tp, result.candidates[0].layout.pp)
    )
    assert favourite not in [each.layout for each in result.candidates]
    assert any(str(favourite) in note and said in note for note in result.notes)


def test_running_out_of_memory_holds_at_another_global_batch(tmp_path):
    table = tmp_path / "runs.csv"
    table.write_text((CASES / "winner-oom.csv").read_text().replace(",8192,64,", ",8192,128,"))
    best = api.plan(CASES / "llama-8b.yaml", measured=[table], top=1).candidates[0].layout
    assert (best.tp, best.pp) != (2, 1)


@pytest.mark.parametrize(
    ("outcomes", "verdict"),
    [
        ([OOM], "too_large"),
        ([RecordedRun(peak_allocated_gib=78)], "fits"),
        ([OOM, RecordedRun(step_time_s=20)], "tight"),
    ],
)
def test_the_bounds_agree_with_a_verdict_that_runs_decided(outcomes, verdict):
    found = knowing(*((OWN, outcome) for outcome in outcomes)).estimate(WORK, OWN)
    assert found.verdict == verdict
    assert (found.peak_allocated_high_gib <= found.limit_gib) == found.fits
    assert (found.peak_allocated_low_gib > found.limit_gib) == (verdict == "too_large")


@pytest.mark.parametrize("factor", [0.6, 1.1, 1.5, 2.5, 6])
def test_one_run_is_predicted_as_it_ran_and_its_surprise_is_no_gain(factor):
    run = times(OWN, factor)
    estimator = knowing(run)
    result = ranked(estimator, SPACE, 3, baseline=OWN)
    own = result.baseline.candidate
    assert own.predicted.step_time_s == pytest.approx(run[1].step_time_s) == own.recorded.step_time_s
    assert sum(explain(estimator, WORK, OWN).seconds.values()) == pytest.approx(run[1].step_time_s, rel=0.01)
    assert result.baseline.speedup < 1.25 * ranked(PRIOR, SPACE, 3, baseline=OWN).baseline.speedup


def test_a_layout_that_ran_fastest_wins_and_is_run_first_though_it_was_not_expected_to_fit():
    large = Layout(dp=8, micro_batch_size=2, zero_stage=1)
    assert PRIOR.estimate(WORK, large).verdict == "too_large"
    estimator = knowing(times(large, 0.8), times(OWN, 1), times(Layout(tp=4, dp=2), 1))
    best = ranked(estimator, SPACE, 3).candidates[0]
    assert (best.layout, best.predicted.verdict, best.recorded.status, best.measured) == (
        large,
        "fits",
        "ok",
        None,
    )
    assert Guide(estimator, SPACE).propose() == large


def test_the_users_layout_is_too_large_once_it_ran_out_of_memory():
    result = ranked(knowing((OWN, OOM)), SPACE, 3, baseline=OWN)
    assert result.baseline.candidate.predicted.verdict == "too_large" and result.has_winner
    assert "ran out of memory" in gain_sentence(result.baseline)


def test_a_layout_that_both_ran_and_ran_out_of_memory_is_tight():
    assert knowing((OWN, OOM), times(OWN, 1)).estimate(WORK, OWN).verdict == "tight"


def test_a_run_on_another_amount_of_memory_settles_only_what_it_can():
    assert knowing((OWN, OOM), memory_gib=16).estimate(WORK, OWN).verdict == "fits"
    large = Layout(dp=8, micro_batch_size=2)
    assert knowing(times(large, 1), memory_gib=200).estimate(WORK, large).verdict == "too_large"
    assert knowing((large, RecordedRun(peak_allocated_gib=190))).estimate(WORK, large).verdict == "too_large"


def test_a_run_with_other_options_is_carried_over_by_their_predicted_effect():
    unfused = WORK.replace(stack=WORK.stack.replace(flash_attention=False))
    run = OWN, RecordedRun(step_time_s=PRIOR.estimate(unfused, OWN).step_time_s)
    carried_s = knowing(run, work=unfused).estimate(WORK, OWN).step_time_s
    assert carried_s == pytest.approx(PRIOR.estimate(WORK, OWN).step_time_s, rel=0.01)
    assert carried_s < 0.9 * run[1].step_time_s
    assert knowing((OWN, OOM), work=unfused).estimate(WORK, OWN).verdict == "fits"


def test_a_table_that_names_no_feature_is_of_the_script_as_it_is(tmp_path):
    script, table = tmp_path / "train.sh", tmp_path / "runs.csv"
    savers = "--reuse-fp32-param --recompute-activation-function --recompute-norm"
    script.write_text(mindspeed.script(f"{DENSE} --num-attention-heads 32 --seq-length 4096 {savers}"))
    options = {"hardware": "ascend-910b", "devices": 8, "memory_gib": 24, "fix": {"pp": 1, "cp": 1}}
    before = api.plan(script, **options)
    work, favourite = before.job.workload, before.candidates[0].layout
    sizes = [
        "num_layers",
        "hidden_size",
        "ffn_hidden_size",
        "num_attention_heads",
        "num_query_groups",
        "vocab_size",
    ]
    row = work.model.model_dump(include=set(sizes)) | favourite.model_dump(exclude_none=True)
    row |= work.model_dump(include={"seq_length", "global_batch_size"}) | {"gated_mlp": True, "status": "oom"}
    table.write_text(f"{','.join(row)}\n{','.join(map(str, row.values()))}\n")
    after = api.plan(script, measured=[table], compare=str(favourite), **options)
    assert after.candidates[0].layout != favourite and after.comparison[0].predicted.verdict == "too_large"
