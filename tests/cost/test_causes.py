"""What libraries do to time and memory, against their sources and against measurements."""

import re
import shutil
import subprocess
import sys

import pytest

from raysearch.commands.predict import predict
from raysearch.cost.estimator import Estimator
from raysearch.cost.timing import BACKWARD, FORWARD, Timing
from raysearch.inputs.run_table import read_rows
from raysearch.job.layouts import Layouts
from raysearch.job.presets import PRESETS
from tests.workload.features.megatron_jobs import DENSE, EXPERTS, HIDDEN, TOKENS, script


def footprints(flags):
    own = script(flags)
    return Estimator(own.job.hardware, "bf16").costs(own.job.workload, Layouts.of([own.layout])).footprints


@pytest.mark.parametrize(
    ("device", "precision", "expected"),
    [("h100", "fp8", 0.85), ("h100", "blockwise fp8", 1), ("h100", "bf16", 1), ("b200", "fp8", 1)],
)
def test_only_hoppers_fp8_gradients_are_slower_than_their_product(device, precision, expected):
    timing = Timing(PRESETS[device])
    forward, backward = (timing.operator("linear", precision, each) for each in (FORWARD, BACKWARD))
    assert backward.flops_per_s / forward.flops_per_s == pytest.approx(expected)


@pytest.mark.parametrize(
    ("backend", "expected"),
    [("deepep", 10 * 4 * 256 * (2 * HIDDEN + 2048)), ("hybridep", 4 * TOKENS * (2 * HIDDEN + 64 + 32))],
)
def test_a_flex_dispatcher_keeps_its_buffers(backend, expected):
    flex = EXPERTS.replace("alltoall", f"flex --moe-flex-dispatcher-backend {backend}")
    assert footprints(flex).buffer_bytes.max() == expected
    assert footprints(EXPERTS).buffer_bytes.max() == 0


def test_transformer_engine_frees_the_projection_unless_a_norm_keeps_it():
    freed, kept = (footprints(f"{DENSE} {more}").saved_bytes.sum() for more in ("", "--qk-layernorm"))
    statistics = 2 * 16 * 4
    assert kept - freed == TOKENS * (3 * HIDDEN * 2 + statistics)


def test_llamas_measured_peaks_show_that_it_is_freed(data):
    path = data / "runs" / "simumax_b200.csv"
    errors_gib = [
        answer["peak_allocated_gib"] - row.real("peak_allocated_gib")
        for row, answer in zip(read_rows(path), predict(path).rows, strict=True)
        if "llama3_70b" in row.text("model") and row.whole("cp") == 1 and row.text("peak_allocated_gib")
    ]
    # At tp=1 the projections that are in flight would be 0.84 GiB.
    assert len(errors_gib) == 4 and max(map(abs, errors_gib)) < 0.15


COMPILE_THE_LOSS = """
import torch
from megatron.core.fusions.fused_cross_entropy import calculate_gradients
from torch._inductor.utils import run_and_get_code

softmax, ones = torch.rand(64, 1, 1000), torch.ones(64, 1)
print(*run_and_get_code(calculate_gradients, softmax, ones, ones < 0, torch.arange(64))[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_megatrons_compiled_loss_copies_its_softmax(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    code = subprocess.check_output([sys.executable, "-c", COMPILE_THE_LOSS], text=True)
    allocated = re.findall(r"empty_strided_cpu\(\(64, (?:1, )?1000\), .*torch\.(\w+)\)", code)
    assert sorted(allocated) == ["bfloat16", "float32"]
