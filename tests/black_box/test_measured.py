"""A layer that raysearch does not know, really trained by megatron-core under the hook."""

import pytest

from raysearch.cost.estimator import Estimator
from raysearch.job import Layout
from raysearch.job.layouts import Layouts
from raysearch.journal.store import as_lines
from raysearch.profiling.probes import choose_probes
from raysearch.search.capacity import likely_layouts
from raysearch.search.measured_layers import notes_on_layers
from raysearch.space.legal import Space
from tests.black_box.lab import SPEC, job_in, script_in
from tests.local_ranks import LocalRanks, measured

HIDDEN = 64
# Two norms, and an MLP with its biases.
REST = 4 * HIDDEN + 8 * HIDDEN**2 + 5 * HIDDEN
ATTENTION = 4 * HIDDEN**2 + 4 * HIDDEN + REST
CONVOLUTION = (1 + 6 + 2) * HIDDEN**2 + 32 * 2 * HIDDEN + REST
WHOLE = (Layout(dp=2, micro_batch_size=4), Layout(tp=2, micro_batch_size=4, recompute="full"))


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Its job, its proxy runs, and two runs at full depth."""
    request, job = job_in(tmp_path_factory.mktemp("lab"))
    prior = Estimator(job.hardware, "fp32")
    likely = likely_layouts(prior, Space(job))
    probes = choose_probes(prior, job, likely, LocalRanks.pool, 4, "digest", own=Layout(dp=2)).proxy_runs
    whole = [probes[0].replace(workload=job.workload, layout=layout) for layout in WHOLE]
    return (
        job,
        [measured(request, job, x) for x in probes],
        [measured(request, job, x, purpose) for x, purpose in zip(whole, ("trial", "heat"), strict=True)],
    )


def test_the_hook_reports_each_layers_parameters_memory_time_and_collectives(lab):
    _, proxies, (whole, recomputed) = lab
    assert {len(m.outcome.layers) for m in proxies} == {2, 4}
    layers = whole.outcome.layers
    assert [layer.parameters for layer in layers] == [CONVOLUTION, CONVOLUTION, CONVOLUTION, ATTENTION] * 2
    assert len({layer.kind for layer in layers}) == 2 and layers[0].kind == layers[1].kind
    assert whole.outcome.head.parameters == (512 + 64 + 2) * HIDDEN
    assert all(layer.peak_bytes > layer.saved_bytes > 10 * 4 * 64 * HIDDEN * 4 for layer in layers)
    assert layers[0].forward_s is recomputed.outcome.layers[0].forward_s is None, (
        "nothing may slow a trial's steps"
    )

    split = next(m for m in proxies if m.probe.layout.tp == 2)
    activations_bytes = split.probe.layout.micro_batch_size * 64 * HIDDEN * 4
    for layer in split.outcome.layers:
        assert [(each.kind, each.purpose, each.calls, each.total_bytes) for each in layer.collectives] == [
            ("all_reduce", "tp", 4, 4 * activations_bytes)
        ]
    in_layers_s = 2 * sum(layer.forward_s + layer.backward_s for layer in split.outcome.layers)
    assert 0 < in_layers_s < max(split.outcome.step_times_s)
    assert recomputed.outcome.layers[0].saved_bytes > 0


def test_proxy_runs_predict_the_memory_at_full_depth_where_the_stand_in_cannot(lab):
    job, proxies, whole = lab
    prior, fitted = (Estimator(job.hardware, "fp32", evidence) for evidence in ((), proxies))
    for run in whole:
        true_gib, estimate = run.outcome.peak_allocated_gib, fitted.estimate_probe(run.probe)
        assert estimate.peak_allocated_gib == pytest.approx(true_gib, rel=0.05)
        assert estimate.peak_allocated_high_gib > true_gib
        assert prior.estimate_probe(run.probe).peak_allocated_gib < 0.9 * true_gib


def test_each_stage_gets_the_kinds_of_layer_that_the_pattern_gives_it(lab):
    job, proxies, _ = lab
    uneven = Layouts.of([Layout(pp=3, language_layers=(3, 2, 3))])
    costs = Estimator(job.hardware, "fp32", proxies).costs(job.workload, uneven, all_stages=True)
    assert costs.description.is_hybrid
    assert costs.parameters[0][1, 0] == pytest.approx(ATTENTION + CONVOLUTION, rel=1e-3)


def test_a_measurement_wins_over_a_description_and_the_result_says_so(lab, tmp_path):
    """As if the lab had changed Megatron's own layer, which no flag would show."""
    _, proxies, (whole, _) = lab
    _, job = job_in(tmp_path, flags="")

    def described(run):
        return run.replace(
            probe=run.probe.replace(workload=run.probe.workload.replace(stack=job.workload.stack))
        )

    estimator = Estimator(job.hardware, "fp32", list(map(described, proxies)))
    predicted = estimator.estimate(job.workload, whole.probe.layout)
    assert predicted.peak_allocated_gib == pytest.approx(whole.outcome.peak_allocated_gib, rel=0.05)
    note = next(each for each in notes_on_layers(estimator, job, None) if "a layer (dense)" in each)
    assert "the measurement is used" in note and "times the parameters" in note


def test_plan_answers_from_a_journal_and_says_what_it_cannot_know(lab, tmp_path, cli):
    (tmp_path / "journal.jsonl").write_bytes(as_lines(lab[1]))
    options = ("--hardware", "cpu", "--measured", tmp_path / "journal.jsonl", "--json")
    status, result, err = cli(
        "plan", script_in(tmp_path), *options, "--devices", 8, "--work-dir", tmp_path / "out"
    )
    assert status == 0, err
    assert result["black_box"] == "it has a spec of its own (--spec own_layer layer_spec)"
    assert all(each["mfu"] is None and each["layout"]["tp"] <= 2 for each in result["candidates"])
    assert "no run of this black box had tp=4" in str(result["space"]["refused"])
    notes = " ".join(result["notes"])
    assert "with 2 and 4 of its 8 layers" in notes and "its layers after the first 4" in notes
    assert "a black box" in (tmp_path / "out" / "report.html").read_text()

    status, _, err = cli("plan", script_in(tmp_path, f"{SPEC} --filter-length 64"), *options)
    assert status == 2 and "those of --measured had other flags" in err
