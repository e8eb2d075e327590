"""A MindSpeed-LLM script with more flags, as a job on eight 910Bs."""

from raysearch.cost.estimator import Estimator
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.request import read_request
from raysearch.job.presets import PRESETS
from tests import mindspeed

DENSE = "--num-layers 10 --hidden-size 4096 --ffn-hidden-size 14336 --num-query-groups 8 --vocab-size 128255"
EXPERTS = (
    f"{mindspeed.EXPERTS} --hidden-size 2048 --kv-channels 128 --qk-layernorm --num-experts 128 "
    "--moe-router-topk 8 --vocab-size 151935 --fix-router"
)


def job_of(folder, flags):
    (folder / "train.sh").write_text(mindspeed.script(f"{flags} --num-attention-heads 32 --seq-length 4096"))
    request, _ = read_request([str(folder / "train.sh")], {"global_batch_size": 32})
    return job_to_plan(request, PRESETS["ascend-910b"], 8)


def estimate(folder, flags, layout):
    job = job_of(folder, flags)
    return Estimator(job.hardware, job.workload.dtype).estimate(job.workload, layout)


def saved_gib(folder, flags, layout, **settings):
    """At the peak, by savers that have to cost time."""
    without, saving = (estimate(folder, flags, each) for each in (layout, layout.with_settings(settings)))
    assert saving.step_time_s > without.step_time_s
    return without.peak_allocated_gib - saving.peak_allocated_gib
