"""Dispatchers, routing, capacity and CUDA graphs. Sizes are worked out from the frameworks' source."""

import numpy as np
import pytest

from raysearch import api
from raysearch.cost.estimator import Estimator
from raysearch.cost.explain import seconds_by_use
from raysearch.cost.terms import TERMS
from raysearch.errors import InputError
from raysearch.frameworks.flags import framework_args
from raysearch.frameworks.log_arguments import flags_in
from raysearch.frameworks.options import options_of
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.request import read_request
from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.job.layouts import Layouts
from raysearch.job.presets import PRESETS
from raysearch.workload.builder import Builder
from raysearch.workload.description import describe, model_flops
from raysearch.workload.footprint import footprint
from raysearch.workload.layers.routing import busiest_load, places_reached
from tests import ascend_jobs, mindspeed
from tests.workload.features.megatron_jobs import DENSE, EXPERTS, HIDDEN, TOKENS, script

FINE = f"{EXPERTS} --num-experts 128 --moe-router-topk 8 --moe-permute-fusion"
DEEPEP = "--moe-token-dispatcher-type flex --moe-enable-deepep"
PADDED = "--moe-expert-capacity-factor 1.5 --moe-pad-expert-input-to-capacity"
TP = Layout(tp=2, ep=4, dp=4, sequence_parallel=True, zero_stage=1)


def workload_of(flags):
    return script(flags).job.workload


def routed_block(workload, layout):
    blocks = (
        each.block(each.submodel.layouts(Layouts.of([layout]))) for each in describe(workload).sublayers
    )
    return next(block for block in blocks if block.named("dispatch"))


def traffic(workload, layout):
    """Of the tokens in a forward pass: each collective's kind, ranks, calls, and rows of the hidden size."""
    return {
        (c.kind, int(c.group.size[0]), c.calls.forward, c.payload.elements[0] / workload.model.hidden_size)
        for c in routed_block(workload, layout).collectives
        if c.payload.name.endswith("tokens") and c.group.size[0] > 1
    }


def seconds(flags, layout):
    job = script(flags).job
    return seconds_by_use(Estimator(job.hardware, "bf16"), job.workload, layout)


@pytest.mark.parametrize(
    ("dispatcher", "calls"),
    [
        ("alltoall", {("all_to_all", 4, 2, 1), ("all_gather", 2, 1, 2), ("reduce_scatter", 2, 1, 2)}),
        ("allgather", {("all_gather", 8, 1, 4), ("reduce_scatter", 8, 1, 4)}),
        ("flex", {("all_to_all", 8, 2, 2)}),
        (
            "alltoall_seq",
            {("all_to_all", 2, 2, 0.5), ("all_to_all", 4, 2, 1)}
            | {("all_gather", 2, 1, 2), ("reduce_scatter", 2, 1, 2)},
        ),
    ],
)
def test_each_dispatcher_makes_its_own_collectives(dispatcher, calls):
    found = traffic(workload_of(f"{EXPERTS} --moe-token-dispatcher-type {dispatcher}"), TP)
    assert found == {(*call, sequences * TOKENS) for *call, sequences in calls}


def test_experts_over_tp_are_whole_and_need_no_gather(tmp_path):
    split, whole = (
        ascend_jobs.job_of(tmp_path, f"{ascend_jobs.EXPERTS} {flag}").workload
        for flag in ("", "--moe-tp-extend-ep")
    )
    assert traffic(whole, TP) == {("all_to_all", 8, 2, 2048 * 8)}
    before, after = (footprint(routed_block(each, TP)) for each in (split, whole))
    assert before.expert_parameters == after.expert_parameters
    # Each of the two ranks no longer keeps the other's copies of the tokens, nor its routing map.
    assert before.saved_bytes - after.saved_bytes == 2048 * (8 * 2048 * 2 + 128 * 2 + 8 * 24)


@pytest.mark.parametrize(
    ("flags", "allocator_gib"),
    [
        ("", 8.87),
        ("--moe-tp-extend-ep", 8.11),
        (
            "--moe-token-dispatcher-type allgather --num-experts 8 --moe-router-topk 4 --num-layers 2 "
            "--hidden-size 4096 --seq-length 2048",
            1.93,
        ),
    ],
)
def test_peaks_that_torch_npus_allocator_reached(tmp_path, flags, allocator_gib):
    model = f"{ascend_jobs.EXPERTS} --num-layers 4 --num-query-groups 4 --vocab-size 7999 --seq-length 4096"
    (tmp_path / "train.sh").write_text(mindspeed.script(f"{model} --num-attention-heads 32 {flags}"))
    request, _ = read_request([str(tmp_path / "train.sh")], {"global_batch_size": 32})
    job = job_to_plan(request, PRESETS["ascend-910b"], 8)
    estimate = Estimator(job.hardware, "bf16").estimate(job.workload, TP.replace(micro_batch_size=2))
    assert estimate.peak_allocated_gib == pytest.approx(allocator_gib, rel=0.03)


@pytest.mark.parametrize(("groups", "chosen"), [(1, 1), (8, 4), (8, 2)])
def test_the_places_that_a_token_reaches_agree_with_drawing_them(groups, chosen):
    limited = f"--moe-router-num-groups {groups} --moe-router-group-topk {chosen}"
    workload, places = workload_of(f"{FINE} {DEEPEP} {limited}"), np.array([1, 2, 8, 32, 128])
    random = np.random.default_rng(0)
    is_open = random.random((4000, groups)).argsort(1) < chosen
    visited = (random.random((4000, 128)) - is_open.repeat(128 // groups, 1)).argsort(1)[:, :8]
    drawn = [np.mean([len(set(row)) for row in (visited // (128 // n)).tolist()]) for n in places]
    found = places_reached(Builder(workload, Layouts(1)), workload.model.experts, places)
    assert found == pytest.approx(drawn, rel=0.03)


def test_deepep_sends_a_token_once_to_another_node_where_alltoall_sends_four():
    plain, deepep = (seconds(f"{FINE} {more}", Layout(dp=16, ep=16)) for more in ("", DEEPEP))
    assert 3.5 < plain["ep communication"] / deepep["ep communication"] < 8


@pytest.mark.parametrize("dispatcher", ["", DEEPEP])
def test_a_tier_that_is_only_the_network_again_changes_no_traffic(dispatcher):
    job, layout = script(f"{FINE} {dispatcher}").job, Layout(dp=32, ep=32)
    leaf = {"devices": 256, "gb_per_s": 50, "efficiency": job.hardware.network_efficiency}
    plain, tiered = (
        seconds_by_use(Estimator(job.hardware.replace(tiers=tiers), "bf16"), job.workload, layout)
        for tiers in ([], [leaf])
    )
    assert tiered["ep communication"] == pytest.approx(plain["ep communication"], rel=0.01)


def test_experts_that_fold_over_tp_stay_in_a_node():
    job, split = script(FINE).job, Layout(tp=4, dp=8, ep=8, sequence_parallel=True)
    estimator, network = Estimator(job.hardware, "bf16"), TERMS.index("ep network")
    folded, spanning = (
        estimator.path(estimator.costs(job.workload, Layouts.of([layout]))).terms()[network, 0]
        for layout in (split.replace(etp=1), split)
    )
    assert folded == 0 < spanning


@pytest.mark.parametrize(("etp", "rows", "width"), [(1, TOKENS / 4, 2048), (2, TOKENS / 2, 1024)])
def test_a_grouped_product_has_each_experts_own_rows_and_width(etp, rows, width):
    # An expert gets a quarter of the tokens of its etp x ep ranks, which have half a sequence each.
    block = routed_block(workload_of(EXPERTS), Layout(tp=2, dp=4, ep=2, etp=etp, sequence_parallel=True))
    product = block.named("experts' fc1")[0].operators[0]
    assert [float(np.max(size)) for size in product.shape] == [4, rows, HIDDEN, width]


def test_the_host_makes_more_tp_slower_for_many_small_experts_unless_a_graph_replays_them():
    layout = Layout(tp=4, dp=2, ep=8, etp=1, sequence_parallel=True, fused_permute=True)
    graphs = ("none", "transformer_engine --cuda-graph-scope attn moe_router", "full_iteration")
    eager, partly, wholly = (seconds(f"{FINE} --cuda-graph-impl {each}", layout) for each in graphs)
    assert eager["host"] > partly["host"] > 5 * wholly["host"]
    assert eager["host"] > 0.25 * sum(eager.values())


def test_a_graph_keeps_its_own_input_and_temporaries():
    eager, graphed = (script(f"{DENSE} {more}").estimate for more in ("", "--external-cuda-graph"))
    inputs_gib = 2 * 8 * TOKENS * HIDDEN * 2 / 2**30
    assert inputs_gib < graphed.peak_allocated_gib - eager.peak_allocated_gib < 3 * inputs_gib


def test_shared_experts_hide_some_of_the_all_to_alls():
    plain, hidden = (seconds(f"{EXPERTS} {more}", TP) for more in ("", "--moe-shared-expert-overlap"))
    assert 0 < hidden["ep communication"] < 0.9 * plain["ep communication"]


def test_capacity_sets_the_rows_and_not_the_models_flops():
    def rows(more):
        return (
            routed_block(workload_of(f"{EXPERTS} {more}"), TP).named("experts' fc1")[0].operators[0].shape[1]
        )

    assert rows("") == rows("--moe-expert-capacity-factor 1.5") == rows("--moe-expert-capacity-factor -1")
    assert (rows(PADDED), rows("--moe-expert-capacity-factor 0.5")) == (1.5 * rows(""), 0.5 * rows(""))
    assert model_flops(workload_of(f"{EXPERTS} {PADDED}")) == model_flops(workload_of(EXPERTS))


@pytest.mark.parametrize("value", ["0", "nan", "much", "1e9"])
def test_a_bad_capacity_is_named(value):
    with pytest.raises(InputError, match=f"capacity factor is '{value}'"):
        script(f"{EXPERTS} --moe-expert-capacity-factor {value}")


@pytest.mark.parametrize("word", ["dispatcher=3", "capacity-factor=much", "expert-groups=9of8"])
def test_a_bad_word_in_a_job_is_named(word):
    workload = workload_of(EXPERTS)
    words = {each.partition("=")[0]: each for each in ("dispatcher=deepep", word)}
    workload = workload.replace(stack=workload.stack.replace(features=tuple(words.values())))
    with pytest.raises(InputError, match=word.partition("=")[2]):
        Estimator(script(EXPERTS).job.hardware, "bf16").estimate(workload, TP)


def test_real_routing_bursts_most_where_the_ranks_share_one_sequence():
    even = workload_of(FINE)
    real = even.replace(stack=even.stack.replace(routing_spread=0.15))
    x = Layouts.of([Layout(tp=8, ep=8, etp=1, sequence_parallel=True), Layout(dp=8, ep=8)])
    x = describe(real).sublayers[0].submodel.layouts(x)
    forced, routed = (busiest_load(Builder(each, x), each.model.experts) for each in (even, real))
    assert np.all(np.array(forced) == 1)
    assert routed.now == pytest.approx([1.5, 1.19], abs=0.01) and routed.lasting.max() < 1.06


@pytest.mark.parametrize(
    "flags",
    [
        "--moe-token-dispatcher-type allgather",
        f"{DEEPEP} --moe-router-num-groups 4 --moe-router-group-topk 2",
        "--moe-token-dispatcher-type flex --moe-flex-dispatcher-backend hybridep --enable-cuda-graph",
        f"{PADDED} --moe-shared-expert-overlap --cuda-graph-impl local --cuda-graph-scope full_iteration",
        "--moe-expert-capacity-factor 1.0 --cuda-graph-impl transformer_engine --cuda-graph-modules moe attn",
    ],
)
def test_they_are_modelled_and_read_back(flags):
    workload = workload_of(f"{EXPERTS} {flags}")
    written = Arguments(["--num-experts", "8", *framework_args("megatron", workload, TP)])
    assert workload.stack.features and not workload.stack.unmodelled
    assert options_of(written, "megatron").features == workload.stack.features


def test_a_log_gives_them_and_not_the_defaults_of_those_that_are_off():
    block = {
        "num_experts": "8",
        "moe_flex_dispatcher_backend": "hybridep",
        "moe_hybridep_num_sms": "16",
        "cuda_graph_scope": "[<CudaGraphScope.attn: 2>, <CudaGraphScope.moe_router: 5>]",
    }
    on = {"moe_token_dispatcher_type": "flex", "cuda_graph_impl": "transformer_engine"}
    assert flags_in(block) == ["--num-experts", "8"]
    features = options_of(Arguments(flags_in(block | on)), "megatron").features
    assert features == ("cuda-graph=attn+moe_router", "dispatcher=hybridep")


def test_qwen3_235b_is_faster_with_tp2_and_ep32_than_with_tp4_and_ep8(data):
    times_s = {row["run_id"]: row["step_time_s"] for row in api.predict(data / "runs" / "moe_zoo.csv")}
    # They took 19.7 and 29.0 s.
    assert times_s["4/H100/4k/balanced"] > 1.25 * times_s["0/H100/4k/balanced"]
