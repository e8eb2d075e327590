"""A description that is right is left alone.

The layers are as the hook reported them under MindSpeed-LLM on the null CANN, whose times mean nothing.
"""

import pytest

from raysearch.cost.estimator import Estimator
from raysearch.frameworks.hook import to_watch
from raysearch.job import Layout
from raysearch.journal.records import LayerReport, Measurement, Setup, TrainingProbe, TrainingReport
from tests import ascend_jobs

SETUP = Setup(device="npu", device_name="Ascend910B", software="", busy_devices=8)
SPLIT = Layout(tp=2, sequence_parallel=True, dp=4, zero_stage=1)
EXPERTS = f"{ascend_jobs.EXPERTS} --num-query-groups 4"
FREELY_ROUTED = EXPERTS.replace("--fix-router", "")


def layer(parameters, expert_parameters, saved_bytes, peak_bytes, **traffic_bytes):
    return LayerReport(
        parameters=parameters,
        expert_parameters=expert_parameters,
        frozen_parameters=0,
        frozen_expert_parameters=0,
        saved_bytes=saved_bytes,
        peak_bytes=peak_bytes,
        forward_s=0.01,
        backward_s=0.02,
        collectives=[
            {"kind": "all_gather", "purpose": purpose, "calls": 1, "total_bytes": size}
            for purpose, size in traffic_bytes.items()
        ],
    )


DENSE_LAYER = layer(109_060_096, 0, 293_626_880, 461_400_576, tp=335_544_320)
IN_A_RING = layer(109_060_096, 0, 146_818_048, 268_453_888, tp=167_772_160, cp=12_582_912)
EXPERT_LAYER = layer(9_703_680, 75_497_472, 354_680_320, 698_614_784, tp=656_408_576, ep=268_570_624)


def disagreements(folder, flags, layout, report, memory_times=1):
    job = ascend_jobs.job_of(folder, flags)
    report = report.replace(
        saved_bytes=memory_times * report.saved_bytes, peak_bytes=memory_times * report.peak_bytes
    )
    outcome = TrainingReport(
        step_times_s=(1, 1),
        peak_bytes=(0,) * 8,
        flops=(0,) * 8,
        losses=(),
        grad_norms=(),
        layers=[report] * job.workload.model.num_layers,
    )
    probe = TrainingProbe(workload=job.workload, layout=layout, devices_per_node=8, program="digest")
    estimator = Estimator(job.hardware, "bf16", [Measurement(setup=SETUP, probe=probe, outcome=outcome)])
    found = {each.quantity for each in estimator.corrections.disagreements(job.workload)}
    return found - {"forward_s", "backward_s"}


@pytest.mark.parametrize(
    ("flags", "layout", "report"),
    [
        (ascend_jobs.DENSE, SPLIT, DENSE_LAYER),
        (ascend_jobs.DENSE, SPLIT.replace(dp=2, cp=2, cp_method="ring"), IN_A_RING),
        (EXPERTS, SPLIT.replace(ep=4), EXPERT_LAYER),
    ],
    ids=["dense", "ring", "experts split by tp"],
)
def test_mindspeeds_layers_agree_with_their_description(tmp_path, flags, layout, report):
    assert not disagreements(tmp_path, flags, layout, report)
    assert disagreements(tmp_path, flags, layout, report, 0.5) == {"saved_bytes", "peak_bytes"}


@pytest.mark.parametrize(
    ("flags", "layout", "report"),
    [
        (f"{ascend_jobs.DENSE} --no-pad-to-seq-lengths --stage sft", SPLIT, DENSE_LAYER),
        (FREELY_ROUTED, SPLIT.replace(ep=4), EXPERT_LAYER),
    ],
    ids=["short samples", "even routing"],
)
def test_easy_data_does_not_lower_the_memory_that_other_data_needs(tmp_path, flags, layout, report):
    assert not disagreements(tmp_path, flags, layout, report, 0.5)
    assert disagreements(tmp_path, flags, layout, report, 3) == {"saved_bytes", "peak_bytes"}


def test_a_pass_that_is_paired_with_another_is_not_measured(tmp_path):
    """Under --moe-fb-overlap a layer seems to save a quarter less than it does."""
    workload = ascend_jobs.job_of(tmp_path, EXPERTS).workload
    plain = TrainingProbe(workload=workload, layout=Layout(dp=8, ep=8), devices_per_node=8)
    paired = plain.replace(layout=plain.layout.with_settings({"moe_fb_overlap": 1}))
    assert "memory" in to_watch(plain, is_trial=True) and to_watch(paired, is_trial=True) == ("parameters",)
