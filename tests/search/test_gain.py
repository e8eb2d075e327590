"""What a large gain is made of, and which of that was measured."""

import pytest

from raysearch import api
from raysearch.cost.estimator import Estimator
from raysearch.cost.provenance import assumptions
from raysearch.job import Layout
from raysearch.job.presets import PRESETS
from raysearch.journal.records import (
    CollectiveProbe,
    CollectiveTiming,
    Measurement,
    OperatorProbe,
    OperatorTiming,
    Setup,
)
from raysearch.report.wording import split_sentence
from raysearch.search.gain import Gains
from tests import ascend_jobs
from tests.models import large_job

SETUP = Setup(device="cuda", device_name="any", software="", busy_devices=8)
PLAIN = Layout(dp=8, zero_stage=1)


def product(dtype):
    probe = OperatorProbe(op="linear", shape=(4096,) * 3, dtype=dtype)
    return Measurement(setup=SETUP, probe=probe, outcome=OperatorTiming(forward_s=5e-4, backward_s=1e-3))


def gather(per_node, beyond=0):
    probe = CollectiveProbe(
        op="all_gather", payload_bytes=2**28, group_size=2, per_node=per_node, beyond=beyond
    )
    return Measurement(setup=SETUP, probe=probe, outcome=CollectiveTiming(time_s=3e-3 if beyond else 3e-4))


def sources(job, other, own, *probes):
    parts = Gains(Estimator(job.hardware, job.workload.precision, probes), job, None).parts(other, own)
    return {part.use: part.source for part in parts}


def test_a_gain_in_compute_names_its_kernels(tmp_path):
    job, own = ascend_jobs.job_of(tmp_path, ascend_jobs.EXPERTS), PLAIN.replace(ep=8)
    fused = own.replace(fused_permute=True)
    assert sources(job, fused, own)["memory-bound kernels"] == "preset"
    assert "matrix products" not in sources(job, fused, own)


def test_no_probe_times_a_swap_of_the_optimizer(tmp_path):
    job = ascend_jobs.job_of(tmp_path, ascend_jobs.DENSE)
    swapped = PLAIN.with_settings({"swap_optimizer": 1})
    assert sources(job, PLAIN, swapped, product("bf16")) == {"swapping the optimizer": "preset"}
    assert sources(job, PLAIN, PLAIN.replace(recompute="full"), product("bf16")) == {"recompute": "measured"}


def test_16_bit_probes_do_not_measure_a_gain_in_fp8():
    job = large_job(devices=8)
    stack = job.workload.stack.replace(features=("precision=fp8",))
    job = job.replace(hardware=PRESETS["h100"], workload=job.workload.replace(stack=stack))
    wasteful = PLAIN.replace(recompute="full")
    assert sources(job, PLAIN, wasteful, product("bf16"))["recompute"] == "preset"
    assert sources(job, PLAIN, wasteful, product("bf16"), product("fp8"))["recompute"] == "measured"


@pytest.mark.parametrize(("beyond", "source"), [((0,), "preset"), ((72,), "preset"), ((0, 72), "measured")])
def test_traffic_is_measured_only_if_each_tier_that_the_job_spans_was(beyond, source):
    job = large_job(devices=256)
    job = job.replace(hardware=PRESETS["gb200"], workload=job.workload.replace(global_batch_size=1024))
    probes = gather(2), *(gather(1, each) for each in beyond)
    assert sources(job, Layout(dp=256), Layout(dp=16, tp=16), *probes)["tp communication"] == source


def test_a_presets_superpod_is_named_until_probes_have_timed_it():
    def notes(hardware, devices, *probes):
        job = large_job(devices=devices).replace(hardware=hardware)
        return " ".join(assumptions(Estimator(hardware, "bf16", probes), job))

    pod = PRESETS["ascend-910c"]
    assert "share a superpod of 768 devices" in notes(pod, 32) and "ascend-910c-roce" in notes(pod, 32)
    assert "12 GB/s apply only beyond it" in notes(pod.replace(inter_node_gb_per_s=12), 32)
    described = pod.replace(tiers=[{"devices": 64, "gb_per_s": 99}])
    assert not (notes(pod, 16) or notes(pod, 32, gather(1)) or notes(described, 32))


def test_a_large_gain_over_the_even_split_is_explained_too(tmp_path):
    sizes = "hidden_size: 2048, num_attention_heads: 16, ffn_hidden_size: 8192"
    encoder = f"num_layers: 16, {sizes}, patch_size: 14, image_size: 448"
    (tmp_path / "job.yaml").write_text(
        f"model: {{num_layers: 16, {sizes}, vocab_size: 8192, vision: {{{encoder}}}}}\n"
        "images_per_sample: 4\nseq_length: 4096\nglobal_batch_size: 32\n"
    )
    fix = {"pp": 4, "tp": 1, "micro_batch_size": 1}
    split = api.plan(tmp_path / "job.yaml", hardware="a100", devices=4, fix=fix, top=1).split
    assert split.speedup > 1.3 and {part.source for part in split.gain_parts} == {"preset"}
    assert "Most of it is" in split_sentence(split)
