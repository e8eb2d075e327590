"""Hybrid context parallelism, the double ring and 2D tensor parallelism."""

import numpy as np
import pytest

from raysearch.cost.estimator import Estimator
from raysearch.frameworks.own_layout import as_searched, why_refused
from raysearch.frameworks.rewrite import args_for
from raysearch.inputs.layouts import own_layout
from raysearch.job import GIB, Layout
from raysearch.job.arguments import Arguments
from raysearch.job.layouts import Layouts
from raysearch.space.fix import read_layout
from raysearch.space.legal import Space
from raysearch.workload.description import describe
from tests import ascend_jobs
from tests.frameworks.test_rewrite import job_of

LLM = "--num-layers 4 --use-flash-attn --tokenizer-not-use-fast"
HYBRID = f"{LLM} --context-parallel-size 8 --context-parallel-algo hybrid_cp_algo --ulysses-degree-in-cp 2"
MEGATRON = (
    "--num-layers 4 --context-parallel-size 8 --cp-comm-type a2a+p2p "
    "--hierarchical-context-parallel-sizes 2 4"
)
TWO_D = f"{LLM} --tensor-model-parallel-size 8 --tp-2d --tp-x 4 --tp-y 2"


def attention(flags):
    request, job = job_of(flags)
    own, _ = own_layout(request, job)
    sublayer = describe(job.workload).sublayers[1]
    return sublayer.block(sublayer.submodel.layouts(Layouts.of([own])))


def forward_calls(block):
    """Each as its kind, its group's size and stride, its elements, and how often it runs."""
    calls = [(c.kind, *c.group[1:], c.payload.elements, c.calls.forward) for c in block.collectives]
    calls = [(kind, *(int(np.sum(number)) for number in numbers)) for kind, *numbers in calls]
    return [call for call in calls if call[-1] and call[1] > 1]


@pytest.mark.parametrize("flags", [HYBRID, MEGATRON])
def test_a_hybrid_trades_heads_between_neighbours_and_rings_between_their_groups(flags):
    queries = 1024 // 8 * 1024
    assert forward_calls(attention(flags).named("core attention")) == [
        ("send_recv", 4, 2, 2 * queries, 3),
        *[("all_to_all", 2, 1, queries, 2)] * 2,
    ]


def test_a_double_ring_leaves_its_window_once_a_round():
    block = attention(f"{LLM} --context-parallel-size 8 --cp-window-size 4").named("core attention")
    assert forward_calls(block) == [("send_recv", 2, 4, 2**18, 1), ("send_recv", 4, 1, 2**18, 6)]


@pytest.mark.parametrize("flags", [f"{HYBRID} --cp-window-size 2", MEGATRON])
def test_the_scripts_levels_are_searched_on_and_off_and_read_back(flags):
    request, job = job_of(flags)
    x = Space(job).layouts()
    assert not any("cp-comm" in each or "-algo" in each for each in job.workload.stack.unmodelled)
    assert set(x.column("ulysses_degree_in_cp")) == {0, 2}
    for layout in x.take(x.distinct("cp", "cp_method", "ulysses_degree_in_cp", "cp_window_size")[0]):
        written = Arguments(args_for(request.launch, job.framework, job.workload, layout))
        assert as_searched(written, job.workload, 16) == layout
        assert why_refused(written, job.workload, 16) is None


def test_2d_gathers_along_x_and_scatters_along_y_and_then_the_other_way():
    block, tokens = attention(TWO_D), 1024
    assert forward_calls(block.named("qkv", "output projection")) == [
        ("all_gather", 4, 1, tokens * 1024 // 2, 1),
        ("reduce_scatter", 2, 4, tokens * 3072 // 4, 1),
        ("all_gather", 2, 4, tokens * 1024 // 4, 1),
        ("reduce_scatter", 4, 1, tokens * 1024 // 2, 1),
    ]
    assert forward_calls(block.named("core attention")) == [("send_recv", 2, 4, tokens * 2048 // 8, 1)]


def test_2d_keeps_its_split_in_step_with_tp_and_a_wrong_one_is_refused():
    request, job = job_of(TWO_D)
    written = Arguments(args_for(request.launch, job.framework, job.workload, Layout(tp=4, dp=4)))
    assert (written.has("tp-2d"), written.get("tp-x"), written.get("tp-y")) == (True, "2", "2")
    assert "--tp-x 8 times --tp-y 2 is not tp=8" in why_refused(
        written.with_("tp-x", 8).with_("tensor-model-parallel-size", 8), job.workload, 16
    )


@pytest.mark.parametrize(
    ("flags", "layout", "peak_gib"),
    [
        ("--num-layers 4", "dp=1 cp=8 mbs=4 ring zero1 ulysses-degree-in-cp=4", 11.11),
        ("--num-layers 4 --tp-2d --tp-x 2 --tp-y 2", "dp=2 tp=4 mbs=2 zero1", 6.72),
        ("--num-layers 8", "dp=2 tp=2 pp=2 vpp=2 mbs=2 sp zero1 language=3+2+1+2", 20.54),
        ("--num-layers 8", "dp=2 tp=2 pp=2 vpp=2 mbs=2 sp zero1 recompute=full:1+1+0+0", 14.16),
    ],
)
def test_the_first_stage_has_the_peak_that_mindspeed_llm_allocates(tmp_path, flags, layout, peak_gib):
    """From experiments/feature_memory/layouts.py."""
    widths = "--hidden-size 4096 --ffn-hidden-size 14336 --num-query-groups 8 --vocab-size 31999"
    job = ascend_jobs.job_of(tmp_path, f"{widths} {flags}")
    estimator, workload = Estimator(job.hardware, "bf16"), job.workload.replace(seq_length=8192)
    costs = estimator.costs(workload, Layouts.of([read_layout(layout)]), all_stages=True)
    assert estimator.peaks(costs).predicted[0, 0] / GIB == pytest.approx(peak_gib, rel=0.015)
