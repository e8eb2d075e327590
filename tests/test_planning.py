"""Days and cost, on one cluster and across several."""

from pathlib import Path

import pytest

from raysearch import api
from raysearch.cost.estimator import Estimator
from raysearch.frameworks.training_length import batch_phases, steps_for
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.request import read_request
from raysearch.job.planning import Planning
from raysearch.journal.result import read_result
from raysearch.journal.store import read_journal
from raysearch.search.days import with_days

TESTS = Path(__file__).parent
JOB, RUNS = TESTS / "fixtures/job.yaml", TESTS / "fixtures/runs.csv"
SCRIPT, LOG = TESTS / "fixtures/logs/megatron.sh", TESTS / "fixtures/logs/megatron.log.gz"
RAMP, SCHEDULE = TESTS / "cases/ramp-interleaved.sh", TESTS / "cases/batch-schedule.sh"
FEW = {"fix": {"tp": 1, "cp": 1, "pp": 1, "mbs": 1}, "top": 2}
DAY_S = 86_400


def noted(result, text):
    return any(text in note for note in result.notes)


def test_days_and_cost_follow_from_the_step_time_and_its_interval():
    result = api.plan(JOB, hardware="h100", memory_gib=80, tokens="1.28B", price=2.5, layout={"tp": 2}, **FEW)
    for each in (*result.candidates, result.baseline.candidate):
        step = each.predicted
        days = [1e7 * s / DAY_S for s in (step.step_time_low_s, step.step_time_s, step.step_time_high_s)]
        assert [each.days_low, each.days, each.days_high] == pytest.approx(days)
        assert [each.cost_low, each.cost, each.cost_high] == pytest.approx([d * 24 * 2 * 2.5 for d in days])
    assert (result.tokens, result.price, result.sizes) == (1_280_000_000, 2.5, ())


def test_days_need_tokens_and_a_scripts_own_length_is_only_named():
    result = api.plan(SCRIPT, hardware="h100", devices=[2, 4], price=2.5, **FEW)
    stored = result.model_dump(mode="json")
    assert all(each["days"] is each["cost"] is None for each in stored["candidates"] + stored["sizes"])
    assert noted(result, "only beside --tokens") and noted(result, "after 12,288 tokens (--train-iters 12)")
    result = api.plan(SCRIPT, hardware="h100", tokens=12_288, **FEW)
    assert result.candidates[0].days and not result.candidates[0].cost and not noted(result, "--train-iters")
    assert noted(api.plan(SCRIPT, hardware="h100", tokens=2, **FEW), "less than one step's 1,024")


def test_each_pair_is_planned_as_it_would_be_alone_and_at_its_own_price():
    prices = {"h100": 2.5, "ascend-910b": 1}
    both = api.plan(SCRIPT, hardware=list(prices), devices=[2, 4], tokens=1e9, price=prices, **FEW)
    assert [(size.hardware, size.devices) for size in both.sizes] == [(h, n) for h in prices for n in (2, 4)]
    for size in both.sizes[::3]:
        options = {"hardware": size.hardware, "devices": size.devices, "price": prices[size.hardware]}
        best = api.plan(SCRIPT, tokens=1e9, **options, **FEW).candidates[0]
        assert (size.best.layout, size.days, size.cost_high) == (best.layout, best.days, best.cost_high)
    assert (both.job.hardware.name, both.job.devices) == ("h100", 2)


def test_pairs_that_cannot_run_are_shown_and_the_result_is_of_the_first_that_can(cli, tmp_path):
    tiny = "{base: h100, name: small, memory_gib: 2.001}"
    job = JOB.read_text().replace("memory_gib: 1.5", f"hardware: [a100, {tiny}, h100, gb200]")
    (tmp_path / "job.yaml").write_text(job + "precision: fp8\nfix: {tp: 1, cp: 1, pp: 1}")
    flags = ["--devices", "3,2", "--tokens", "2T", "--price", "2.5", "--work-dir", tmp_path / "out"]
    status, text, _ = cli("plan", tmp_path / "job.yaml", *flags)
    result = read_result(tmp_path / "out/result.json")
    assert status == 0 and (result.job.hardware.name, result.job.devices) == ("h100", 2)
    assert [(size.hardware, size.devices) for size in result.sizes if size.cost] == [
        ("h100", 2),
        ("gb200", 2),
    ]
    assert "3 x a100, 2 x a100: a100 has no matrix products in fp8" in text
    assert "2 x small: no layout of tiny fits" in text and "3 x gb200: no layout of tiny is legal" in text
    fastest = min((size for size in result.sizes if size.days), key=lambda size: size.days)
    assert f"Fastest: 2 x {fastest.hardware}" in text and "All else is for 2 x h100" in text
    assert "one price, 2.5, is taken for every hardware" in text and "leave out start-up, checkpoints" in text


def test_if_no_hardware_can_run_the_job_the_error_has_each_ones_reason():
    with pytest.raises(api.NothingFitsError, match=r"a100: a100 has no matrix.*\n  h100: no layout"):
        api.plan(JOB, hardware="a100,h100", precision="fp8", **FEW)


def test_best_sh_of_a_mindspeed_script_is_for_the_ascend_cluster(tmp_path):
    script = tmp_path / "train.sh"
    script.write_text(SCRIPT.read_text().replace("--swiglu", "--swiglu --use-fused-swiglu --bf16"))
    result = api.plan(script, hardware="h100,ascend-910b", work_dir=tmp_path / "out", **FEW)
    assert "runs only on Ascend" in result.sizes[0].refused and result.job.hardware.name == "ascend-910b"
    assert result.sizes[1].best.layout == result.candidates[0].layout and (tmp_path / "out/best.sh").exists()


def test_what_describes_one_cluster_is_not_taken_for_the_others():
    result = api.plan(JOB, hardware="a100,h100", memory_gib=40, tokens=1e9, price="a100=1", **FEW)
    first, second = result.sizes
    assert first.best.predicted.limit_gib < 40 < second.best.predicted.limit_gib
    assert first.cost and second.days and not second.cost
    assert noted(result, "h100 keeps its 79") and noted(result, "--price does not name h100")


@pytest.mark.parametrize(
    ("hardware", "measured", "runs"),
    [
        (["h100", "a100"], RUNS, [0, 2]),
        (["a100", {"base": "h100", "name": "offered"}], RUNS, [2, 0]),
        (["cpu", {"base": "cpu", "name": "offered"}], LOG, [1, 0]),
    ],
)
def test_measurements_teach_only_the_hardware_that_they_are_of(hardware, measured, runs):
    result = api.plan(SCRIPT, hardware=hardware, measured=[measured], **FEW)
    assert [size.basis.timed_runs for size in result.sizes] == runs


def test_a_device_count_that_your_layout_does_not_suit_is_still_planned():
    result = api.plan(JOB, hardware="h100", memory_gib=80, devices=[1, 2], layout={"tp": 2}, **FEW)
    assert all(size.best for size in result.sizes) and not result.baseline and noted(result, "no baseline")
    with pytest.raises(api.InputError, match="is not legal"):
        api.plan(JOB, hardware="h100", devices=[1, 2], layout={"tp": 4}, **FEW)


def phases_of(script, **flags):
    request, _ = read_request(str(script), {"hardware": "h100", **flags})
    return batch_phases(request.launch, job_to_plan(request, request.hardware, 32))


def test_the_steps_of_a_ramp_up_are_those_that_megatron_takes():
    from megatron.core import num_microbatches_calculator as megatron

    if not (ramp := getattr(megatron, "RampupBatchsizeNumMicroBatchesCalculator", None)):
        pytest.skip("this megatron-core has no ramp-up")
    for samples in (30_000, 1_000_000):
        calculator, consumed, steps = ramp(256, 1, 1, False, 1, 16, 16, 100_000), 0, 0
        while consumed < samples:
            calculator.update(consumed, consistency_check=True)
            consumed, steps = consumed + calculator.get_current_global_batch_size(), steps + 1
        assert steps_for(samples, phases_of(RAMP)) == pytest.approx(steps, rel=0.003)


def test_a_schedule_counts_unless_another_batch_replaces_it():
    assert phases_of(SCHEDULE) == [(0, 128), (10**9 // 4096, 256)]
    assert phases_of(SCHEDULE, global_batch_size=512) == [(0, 512)]


def test_the_days_of_a_ramp_up_are_the_sum_over_its_batches():
    fix = {"tp": 2, "pp": 4, "cp": 1, "vpp": 1, "mbs": 1, "recompute": "none"}
    result = api.plan(RAMP, hardware="h100", tokens=100_000 * 4096, fix=fix, top=1)
    best, workload = result.candidates[0], result.job.workload
    estimator, batches = Estimator(result.job.hardware, "bf16"), range(16, 256, 16)
    times_s = [
        estimator.estimate(workload.replace(global_batch_size=b), best.layout).step_time_s for b in batches
    ]
    seconds = sum(100_000 / len(batches) / batch * s for batch, s in zip(batches, times_s, strict=True))
    assert best.days * DAY_S == pytest.approx(seconds, rel=0.01)
    assert seconds > 1.05 * result.tokens / best.tokens_per_s and noted(result, "smaller batches")


def test_the_days_of_a_candidate_that_was_run_are_its_runs():
    stored = TESTS / "fixtures/format-1"
    result = read_result(stored / "result.json")
    *_, run = journal = read_journal(stored / "journal.jsonl")
    estimator = Estimator(result.job.hardware, "fp32", journal)
    # The stored journal has only one of the result's runs.
    result = result.replace(candidates=[result.candidates[0].replace(layout=run.probe.layout)])
    best = with_days(result, estimator, Planning(tokens="1B"), None).candidates[0]
    assert best.days * DAY_S == pytest.approx(1e9 / result.job.workload.tokens * best.measured.step_time_s)
    before = best.predicted.step_time_high_s / best.predicted.step_time_s
    assert 1 + estimator.run_noise < best.days_high / best.days < before


def test_predict_gives_each_row_its_days_and_cost(cli):
    _, rows, _ = cli("predict", RUNS, "--tokens", "2T", "--price", "a100=1.5", "--json")
    for row in rows:
        assert row["days"] == pytest.approx(2e12 / (4096 * 64) * row["step_time_s"] / DAY_S)
        assert row["cost_low"] < row["cost"] == pytest.approx(row["days"] * 24 * 8 * 1.5)
    assert len(rows) == 3 and api.predict(RUNS)[0]["days"] is None
    assert "cost (90%)" in cli("predict", RUNS, "--tokens", "2T", "--price", "1.5")[1]
