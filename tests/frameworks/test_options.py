"""Flags that choose a kernel, by the bytes and the time that they cost."""

from pathlib import Path

import pytest

from raysearch.cost.estimator import Estimator
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.layouts import completed
from raysearch.inputs.request import read_request
from raysearch.job import GIB, Layout
from raysearch.job.presets import PRESETS
from tests import ascend_jobs
from tests.ascend_jobs import DENSE, EXPERTS

CASES = Path(__file__).parents[1] / "cases"
SHARDED, SPREAD = Layout(dp=8, zero_stage=1), Layout(dp=8, ep=8, zero_stage=1)
LATENT = f"{EXPERTS} --multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512"
LOSS, FUSION = "native-loss-fusion.sh", "--cross-entropy-loss-fusion"


@pytest.fixture
def on_h100(tmp_path):
    def estimate(case, old="", new=""):
        """A case's own layout, with one piece of its text replaced."""
        (tmp_path / case).write_text((CASES / case).read_text().replace(old, new))
        request, _ = read_request([str(tmp_path / case)], {})
        job = job_to_plan(request, PRESETS["h100"], request.devices[0])
        layout = completed(request.layout, job.workload, job.devices)
        return Estimator(job.hardware, job.workload.dtype).estimate(job.workload, layout)

    return estimate


def test_only_transformer_engines_loss_keeps_no_fp32_softmax(on_h100):
    native, plain = on_h100(LOSS), on_h100(LOSS, FUSION, "")
    engines = on_h100(LOSS, FUSION, f"{FUSION} --cross-entropy-fusion-impl te")
    assert native.peak_allocated_gib >= 56.3
    # The compiled backward pass has a second softmax, of 16,384 tokens by the padded vocabulary.
    assert native.peak_allocated_gib - plain.peak_allocated_gib == pytest.approx(
        4 * 16384 * 152064 / GIB, 0.002
    )
    assert plain.peak_allocated_gib - engines.peak_allocated_gib > 8
    assert engines.peak_allocated_gib < 49
    assert engines.step_time_s < native.step_time_s < plain.step_time_s


def test_a_repeated_prediction_layer_has_one_layers_weights(on_h100):
    repeated, separate = on_h100("mtp-repeated.sh"), on_h100("mtp-repeated.sh", "--mtp-use-repeated-layer")
    # Attention, the MLP and the projection at tp=2, with 6 + 12 / dp bytes for each parameter.
    layer_bytes = 4096 * (6144 + 4096 + 3 * 14336 + 2 * 4096) / 2 * (6 + 12 / 4)
    saved_gib = separate.peak_allocated_gib - repeated.peak_allocated_gib
    assert saved_gib == pytest.approx(2 * layer_bytes / GIB, rel=0.001)
    assert repeated.step_time_s == pytest.approx(separate.step_time_s, rel=0.01)


def test_the_data_loaders_mask_has_a_byte_for_each_pair_of_tokens(on_h100):
    without = on_h100(LOSS, FUSION, f"{FUSION} --no-create-attention-mask-in-dataloader")
    assert on_h100(LOSS).peak_allocated_gib - without.peak_allocated_gib == pytest.approx(16384**2 / GIB)


def test_flash_attention_keeps_no_mask_for_its_own_dropout(on_h100):
    assert on_h100(LOSS, "--attention-dropout 0", "--attention-dropout 0.1") == on_h100(LOSS)


@pytest.mark.parametrize(
    ("case", "old", "new"),
    [
        (LOSS, "--bf16", "--bf16 --no-gradient-accumulation-fusion"),
        (LOSS, "--bf16", "--bf16 --no-rope-fusion"),
        (LOSS, "--bf16", "--bf16 --no-bias-swiglu-fusion"),
        ("optimizer-instances.sh", "--moe-grouped-gemm", ""),
        ("micro-batch-groups.sh", "--bf16", "--bf16 --no-overlap-p2p-communication"),
    ],
)
def test_a_fusion_or_an_overlap_that_is_off_costs_time(on_h100, case, old, new):
    assert on_h100(case, old, new).step_time_s > on_h100(case).step_time_s


@pytest.mark.parametrize(
    ("model", "layout", "flag", "added_gib"),
    [
        (DENSE, SHARDED, "--no-bias-swiglu-fusion", 22.48 - 21.39),
        (DENSE, SHARDED, "--gelu-tanh", 25.76 - 21.39),
        (EXPERTS, SPREAD, "--moe-router-dtype fp32", 8.45 - 8.37),
        (LATENT, SPREAD, "--mla-fa-without-pad", 8.76 - 9.26),
    ],
)
def test_a_flag_adds_what_it_does_in_torch_npus_allocator(tmp_path, model, layout, flag, added_gib):
    """The peaks are from experiments/flag_memory.py."""
    without, with_it = (
        ascend_jobs.estimate(tmp_path, f"{model} --vocab-size 8191 {flags}", layout).peak_allocated_gib
        for flags in ("", flag)
    )
    assert with_it - without == pytest.approx(added_gib, abs=0.03)
