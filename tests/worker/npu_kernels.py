"""What torch_npu launches for the probes and the trainer. test_null_cann.py runs this file."""

import os
from pathlib import Path

import pytest
import torch

from raysearch.job import FrameworkOptions, Layout
from raysearch.job.framework_options import NpuKernels
from raysearch.journal.records import OperatorProbe, TrainingProbe
from raysearch.worker.hook.meters import meter_for
from tests.models import HYBRIDS, LLAMA, MIXTRAL, workload
from tests.null_cann import kernels_in

GIB = 2**30
FUSED = {"FlashAttentionScore", "RmsNorm", "SwiGlu", "RotaryPositionEmbedding", "ApplyAdamWV2"}


@pytest.fixture
def launched(measure):
    def run(probe):
        log = Path(os.environ["NULL_CANN_LOG"])
        log.write_text("")
        measure(probe)
        return kernels_in(log)

    return run


def names(kernels):
    """Without the version that CANN appends to some."""
    return {kernel.name for kernel in kernels} | {kernel.name.rpartition("V")[0] for kernel in kernels}


@pytest.mark.parametrize(
    ("op", "shape", "expected"),
    [
        ("rms_norm", (64, 128), {"RmsNorm", "RmsNormGrad"}),
        ("fused_swiglu", (64, 128), {"SwiGlu", "SwiGluGrad"}),
        ("fused_rope", (64, 4, 128), {"RotaryPositionEmbedding"}),
        ("adam", (4096,), {"ApplyAdamWV2"}),
        ("grouped_matmul", (4, 64, 128, 256), {"GroupedMatmul"}),
    ],
)
def test_a_probe_times_the_fused_kernel(launched, op, shape, expected):
    assert expected <= names(launched(OperatorProbe(op=op, shape=shape, dtype="bf16")))


@pytest.mark.parametrize(
    ("op", "shape", "expected"),
    [("unfused_rms_norm", (64, 128), "Rsqrt"), ("swiglu", (64, 128), "Silu"), ("rope", (64, 4, 128), "Neg")],
)
def test_the_unfused_form_launches_no_fused_kernel(launched, op, shape, expected):
    found = names(launched(OperatorProbe(op=op, shape=shape, dtype="bf16")))
    assert expected in found and not found & FUSED


@pytest.mark.parametrize(
    ("precision", "cast"),
    [("fp8", "DynamicQuant"), ("mxfp8", "DynamicMxQuant"), ("blockwise fp8", "DynamicBlockQuant")],
)
def test_a_narrow_product_is_mindspeeds(launched, precision, cast):
    kernels = launched(OperatorProbe(op="linear", shape=(256, 512, 384), dtype=precision))
    results = {kernel.tensors[-1] for kernel in kernels if kernel.name.startswith("QuantMatmul")}
    assert cast in names(kernels) and results == {"bf16[256,384]", "bf16[256,512]", "bf16[384,512]"}


@pytest.mark.parametrize("queries", [2048, 8192])
def test_attention_is_flash_with_a_boolean_mask(device, launched, queries):
    device.api.reset_peak_memory_stats()
    kernels = launched(OperatorProbe(op="attention", shape=(1, 32, 8, queries, 8192, 128), dtype="bf16"))
    attention = [kernel for kernel in kernels if kernel.name.startswith("FlashAttentionScore")]
    assert {"FlashAttentionScore", "FlashAttentionScoreGrad"} <= names(attention)
    assert all("bool[2048,2048]" in kernel.tensors for kernel in attention)
    # The scores alone would take 1 GiB for each 2,048 queries.
    assert device.api.max_memory_allocated() < 0.75 * GIB


@pytest.mark.parametrize(("model", "more"), [(LLAMA, set()), (MIXTRAL, {"GroupedMatmul"})])
def test_the_trainer_launches_what_mindspeed_does(launched, model, more):
    work = workload(model, 32, 2, "bf16", stack=FrameworkOptions(npu_kernels=NpuKernels()))
    found = names(launched(TrainingProbe(workload=work, layout=Layout(), devices_per_node=1)))
    assert FUSED | more <= found and "Silu" not in found


@pytest.mark.parametrize("name", HYBRIDS)
def test_every_kind_of_layer_attends_to_the_whole_sequence_with_the_fused_kernel(launched, name):
    work = workload(HYBRIDS[name], 64, 1, "bf16", stack=FrameworkOptions(npu_kernels=NpuKernels()))
    kernels = launched(TrainingProbe(workload=work, layout=Layout(), devices_per_node=1))
    attention = [kernel for kernel in kernels if kernel.name.startswith("FlashAttentionScoreGrad")]
    assert attention and all("bool[2048,2048]" in kernel.tensors for kernel in attention)
    assert len({tuple(kernel.tensors) for kernel in attention}) == 1


def test_flops_are_counted_with_grouped_query_attention(device):
    query, key = (torch.ones(64, 2, heads, 16, device=device.torch_device).bfloat16() for heads in (4, 2))
    with device.observe(None) as seen:
        device.attention(query, key, key)
    assert seen.flops == 4 * 2 * 4 * 64 * 64 * 16


def test_the_hooks_meter_reads_the_allocator_and_its_profiler_starts(device, tmp_path):
    meter = meter_for("npu", None)
    meter.start()
    meter.take_peak_bytes()
    before = meter.take_peak_bytes()
    with meter.profiler(tmp_path, 0, steps=1) as profiler:
        for _ in range(2):
            torch.empty(GIB, dtype=torch.uint8, device=device.torch_device)
            meter.synchronize()
            profiler.step()
    assert meter.take_peak_bytes() - before == pytest.approx(GIB, rel=0.01)
