"""A Megatron-LM command with more flags, as a job on eight H100s."""

from typing import NamedTuple

from raysearch.cost.estimator import Estimator
from raysearch.frameworks.own_layout import as_searched
from raysearch.frameworks.rewrite import args_for
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.request import read_request
from raysearch.job import Job
from raysearch.job.arguments import Arguments
from raysearch.job.launch import Launch
from raysearch.job.presets import PRESETS
from raysearch.workload.features import SAVERS

TOKENS, HIDDEN, FFN, LAYERS = 4096, 2048, 8192, 8
DENSE = (
    f"--num-layers {LAYERS} --hidden-size {HIDDEN} --ffn-hidden-size {FFN} --num-attention-heads 16 --swiglu "
    f"--bf16 --position-embedding-type rope --vocab-size 65536 --seq-length {TOKENS} --global-batch-size 32 "
    "--micro-batch-size 1 --normalization RMSNorm --disable-bias-linear "
    "--untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0 "
    "--use-distributed-optimizer"
)
EXPERTS = (
    f"{DENSE} --num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 1024 --moe-grouped-gemm "
    "--moe-token-dispatcher-type alltoall --moe-shared-expert-intermediate-size 512 "
    "--moe-router-force-load-balancing --expert-model-parallel-size 4"
)
LATENT = f"{EXPERTS} --multi-latent-attention --q-lora-rank 512 --kv-lora-rank 256 --qk-layernorm"


class Script(NamedTuple):
    launch: Launch
    job: Job

    @property
    def layout(self):
        return self.read(self.launch.args)

    def read(self, words):
        return as_searched(Arguments(words), self.job.workload, self.job.devices)

    def written(self, **settings):
        """Its flags for its own layout with these settings."""
        layout = self.layout.with_settings(settings)
        words = args_for(self.launch, self.job.framework, self.job.workload, layout)
        assert self.read(words) == layout
        return Arguments(words)

    @property
    def estimate(self):
        return Estimator(self.job.hardware, self.job.workload.dtype).estimate(self.job.workload, self.layout)

    @property
    def offered(self):
        return {each.name for each in SAVERS if len(each.values(self.job)) > 1}


def script(flags):
    request, _ = read_request(f"torchrun --nproc_per_node 8 pretrain_gpt.py {flags}".split(), {})
    return Script(request.launch, job_to_plan(request, PRESETS["h100"], 8))


def saved_bytes(flags, more):
    """At the peak, by adding flags that have to cost time."""
    without, saving = script(flags).estimate, script(f"{flags} {more}").estimate
    assert saving.step_time_s > without.step_time_s
    return (without.peak_allocated_gib - saving.peak_allocated_gib) * 2**30
