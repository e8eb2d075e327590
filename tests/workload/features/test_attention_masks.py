"""Masks, the kernels around MindSpeed's ring, and those that bound a layer's outputs."""

import numpy as np
import pytest

from raysearch.job import GIB, Layout
from raysearch.job.layouts import Layouts
from raysearch.workload.description import describe
from raysearch.workload.operators import KINDS
from tests.ascend_jobs import DENSE, estimate, job_of

ONE = Layout(dp=8, zero_stage=1)
RING = Layout(dp=2, cp=4, cp_method="ring", zero_stage=1)
GENERAL = "--attention-mask-type general"
ALL_SCORES = 4096**2


def operators(folder, flags, layout):
    job = job_of(folder, f"{DENSE} {flags}")
    sublayer = describe(job.workload).sublayers[1]
    block = sublayer.block(sublayer.submodel.layouts(Layouts.of([layout]))).named("core attention")
    return job.hardware, block.operators


def scores(folder, flags, layout=ONE):
    """That each of the 32 heads computes, over all the cp ranks."""
    hardware, found = operators(folder, flags, layout)
    flops = sum(op.calls.forward * KINDS[op.kind].demand(hardware, 2, *op.shape)[0].flops for op in found)
    return float(np.sum(flops)) * layout.cp / (4 * 32 * 128)


@pytest.mark.parametrize(
    ("flags", "share"),
    [
        ("--sliding-window 1024", 1 / 4 - 1 / 32),
        ("--window-size 1024,0", 1 / 4 - 1 / 32),
        ("--sliding-window 4096", 1 / 2),
        ("--sliding-window 100000", 1 / 2),
        ("--window-size -1,0", 1 / 2),
        # Of the first layer.
        ("--window-size 1024,0 --window-attn-skip-freq 2", 1 / 4 - 1 / 32),
        ("--window-size 1024,0 --window-attn-skip-freq 1", 1 / 2),
    ],
)
def test_a_window_computes_only_its_band(tmp_path, flags, share):
    assert scores(tmp_path, flags) == pytest.approx(share * ALL_SCORES, rel=0.002)


def test_a_window_keeps_as_much(tmp_path):
    full, windowed = (estimate(tmp_path, f"{DENSE} {flags}", ONE) for flags in ("", "--sliding-window 512"))
    assert windowed.peak_allocated_gib == full.peak_allocated_gib
    assert windowed.step_time_s < full.step_time_s


def test_reset_positions_pack_documents_once(tmp_path):
    packed = scores(tmp_path, "--reset-attention-mask")
    assert scores(tmp_path, "--reset-position-ids") == packed < ALL_SCORES / 4
    assert scores(tmp_path, "--reset-position-ids --reset-attention-mask") == packed


@pytest.mark.parametrize("packing", ["", "--reset-attention-mask"])
def test_a_ring_computes_all_that_a_general_mask_hides(tmp_path, packing):
    assert scores(tmp_path, f"{GENERAL} {packing}", RING) == pytest.approx(ALL_SCORES)
    assert scores(tmp_path, f"{GENERAL} {packing}") == scores(tmp_path, packing)
    _, found = operators(tmp_path, f"{GENERAL} {packing}", RING)
    assert any(op.awaited for op in found) == bool(packing)


def test_a_ring_merges_in_18_kernels_unless_that_is_fused(tmp_path):
    unfused, fused = (
        sum(np.sum(op.calls.forward) for op in operators(tmp_path, flags, RING)[1])
        for flags in ("", "--use-fused-ring-attention-update")
    )
    assert unfused - fused == 3 * 17


@pytest.mark.parametrize(
    ("flags", "elements"),
    [("--post-norm", 2 * 10 * 4096 * 4096), ("--output-logit-softcapping 30", 4096 * 128256)],
)
def test_what_bounds_an_output_keeps_a_copy_of_it(tmp_path, flags, elements):
    without, bounded = (estimate(tmp_path, f"{DENSE} {each}", ONE) for each in ("", flags))
    assert (bounded.peak_allocated_gib - without.peak_allocated_gib) * GIB == pytest.approx(
        2 * elements, rel=2e-3
    )
    assert bounded.step_time_s > without.step_time_s
