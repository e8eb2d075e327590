"""The Ascend variants, and the kernels that the presets were fitted with."""

import numpy as np
import pytest

from raysearch.commands.predict import predict
from raysearch.cost.estimator import Estimator
from raysearch.inputs.run_table import read_rows
from raysearch.job import Layout
from raysearch.job.layouts import Layouts
from raysearch.job.presets import PRESETS, as_fast, chip_named_in, memory_named_in
from raysearch.workload.operators import KINDS
from tests.ascend_jobs import DENSE, EXPERTS, estimate, job_of

TP = Layout(tp=8, sequence_parallel=True, micro_batch_size=4)
OVERLAPPED = TP.replace(tp_overlap=True)


@pytest.mark.parametrize(
    ("name", "preset", "tflops", "memory_gib"),
    [
        ("Ascend910B1", "ascend-910b1", 363.7, None),
        ("Ascend910B2C", "ascend-910b2c", 353.9, None),
        ("Ascend 910B3 64GB", "ascend-910b3", 294.9, None),
        ("Ascend910B4", "ascend-910b4", 245.8, 29.49),
        ("Ascend910B4-1", "ascend-910b4-1", 245.8, None),
        ("910B4 64G", "ascend-910b4-1", 245.8, None),
        ("910B32G", "ascend-910b", 294.9, 29.49),
        ("Ascend910_9362", "ascend-910-9362", 245.8, None),
        ("Ascend910_9399", "ascend-910c", 353.9, None),
    ],
)
def test_a_devices_name_finds_its_variant(name, preset, tflops, memory_gib):
    found = chip_named_in(name).preset
    assert (found.name, found.half_tflops, memory_named_in(name)) == (preset, tflops, memory_gib)


def test_every_presets_own_name_finds_it():
    assert all(chip_named_in(name).preset == preset for name, preset in PRESETS.items())


@pytest.mark.parametrize(
    ("one", "other", "alike"),
    [("b", "b4", True), ("b2", "b2c", True), ("b2", "b3", False), ("b4", "b4-1", False), ("b2", "c", False)],
)
def test_times_carry_over_only_between_variants_that_may_be_as_fast(one, other, alike):
    one, other = PRESETS[f"ascend-910{one}"], PRESETS[f"ascend-910{other}"]
    assert as_fast(one, other) == as_fast(other, one) == alike


@pytest.mark.parametrize(
    ("kind", "shape", "recorded_us"),
    [
        ("linear", (4096, 1024, 6144), 238 + 275 + 287),
        ("attention", (1, 16, 8, 4096, 4096, 128), 874 + 2250),
        ("cross_entropy", (4096, 151936), 49_900),
    ],
)
def test_the_910b4_gives_the_kernels_of_the_qwen3_profile(kind, shape, recorded_us):
    timing = Estimator(PRESETS["ascend-910b4"], "bf16").timing
    passes = enumerate(timing.features(kind, "bf16", np.array([shape], float)))
    seconds = sum(timing.operator(kind, "bf16", direction).predict(X)[0] for direction, X in passes)
    assert seconds * 1e6 == pytest.approx(recorded_us, rel=0.1)


def test_narrow_heads_spare_an_npus_attention_no_work():
    def work(preset, width):
        return sum(KINDS["attention"].demand(PRESETS[preset], 2, 1, 32, 8, 4096, 4096, width)[0][:2])

    assert work("ascend-910b", 64) == work("ascend-910b", 128)
    assert work("a100", 64) == work("a100", 128) / 2


def test_mc2_hides_a_part_of_the_collectives_and_coc_pays_for_its_pieces(tmp_path):
    plain, mc2 = (estimate(tmp_path, DENSE, layout).step_time_s for layout in (TP, OVERLAPPED))
    coc, fused_coc = (
        estimate(tmp_path, f"{DENSE} --use-ascend-coc {flags}", OVERLAPPED).step_time_s
        for flags in ("--coc-parallel-num 4", "--coc-fused-kernel")
    )
    assert 0.8 * plain < mc2 == fused_coc < coc < plain


def test_fused_permutation_is_a_gain_where_indexed_kernels_are_slow(tmp_path):
    layouts = (Layout(dp=8, ep=8, fused_permute=fused) for fused in (False, True))
    unfused, fused = (estimate(tmp_path, EXPERTS, layout).step_time_s for layout in layouts)
    assert fused < 0.95 * unfused


def test_legacy_models_are_a_little_slower_and_still_named(tmp_path):
    job = job_of(tmp_path, f"{DENSE} --use-legacy-models")
    assert job.workload.stack.unmodelled == ("--use-legacy-models",)
    core, legacy = (estimate(tmp_path, f"{DENSE} {f}", TP) for f in ("", "--use-legacy-models"))
    assert core.step_time_s < legacy.step_time_s < 1.1 * core.step_time_s


def test_a_square_alibi_mask_is_kept_by_every_layer(tmp_path):
    def saved_mib(flags):
        job = job_of(tmp_path, f"{DENSE} --position-embedding-type alibi {flags}")
        assert not job.workload.stack.unmodelled
        costs = Estimator(job.hardware, "bf16").costs(job.workload, Layouts.of([TP]))
        return costs.per_stage(costs.footprints.saved_bytes)[0, 0] / 2**20

    # Ten layers, each with four samples of four heads of 4,096 x 4,096 in bf16.
    assert saved_mib("--square-alibi-mask --fill-neg-inf") - saved_mib("") == 10 * 4 * 4 * 32


def test_alibi_gives_the_peak_of_torch_npus_allocator(tmp_path):
    model = "--num-layers 4 --hidden-size 4096 --ffn-hidden-size 11008 --num-query-groups 32"
    found = estimate(tmp_path, f"{model} --vocab-size 31999 --position-embedding-type alibi", TP)
    assert found.peak_allocated_gib == pytest.approx(3.88, rel=0.01)


def test_the_published_runs_are_predicted_from_the_presets(data):
    table = data / "runs" / "ascend_modellink.csv"
    true_s = [row.real("step_time_s") for row in read_rows(table)]
    rows = predict(table).rows
    assert np.median([abs(row["step_time_s"] / t - 1) for row, t in zip(rows, true_s, strict=True)]) < 0.08
