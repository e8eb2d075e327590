"""What hides the experts' traffic within a layer, against the order in the frameworks' own code."""

import numpy as np
import pytest

from raysearch.cost.pairing import hidden_in_a_layer_s
from raysearch.job import Layout
from raysearch.job.layouts import Layouts
from raysearch.workload.builder import Builder
from raysearch.workload.features import with_features
from raysearch.workload.layers.experts import routed_experts
from tests.frameworks.test_rewrite import job_of
from tests.schedules import recorded_layers as recorded
from tests.schedules.test_overlapped import needs_mindspeed, source

# Each collective of the tokens in the forward and the backward pass, with the products that run beside it.
ALLGATHER = (
    [("all_gather", ["shared F"]), ("reduce_scatter", [])],
    [("all_gather", ["shared B"]), ("all_gather", ["fc1 B"]), ("reduce_scatter", ["fc1 W"])],
)
ALLTOALL = ([("all_to_all", ["shared fc1 F"]), ("all_to_all", ["shared fc2 F"])], [("all_to_all", ["fc1 W"])])
SCRIPT = (
    "--num-layers 2 --num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 512 --moe-grouped-gemm "
    "--moe-shared-expert-intermediate-size 768 --use-flash-attn --tokenizer-not-use-fast --fix-router"
)
# 1,024 tokens of 1,024 values. Each visits the shared experts, and two routed ones.
SHARED, FC1 = 2 * 1024 * 1024 * 768 * 3, 2 * (2 * 1024) * 1024 * (2 * 512)


def assert_a_pair_hides_what_its_order_hides(record, features):
    few, more = record(layers=2), record(layers=3)
    x = Layouts.of([Layout(features=features)])
    for times in np.random.default_rng(0).uniform(0.1, 3, (200, 3, 3)):
        (there, back, _), attention, experts = times * [[2], [1], [1]]
        seconds = {f"{way} {p}": s for way in ("dispatch", "combine") for p, s in (("F", there), ("B", back))}
        for name, own in (("attention", attention), ("experts", experts)):
            seconds |= {f"{name} {letter}": s for letter, s in zip("FBW", own, strict=True)}
        layer_s = recorded.played_s(more, seconds) - recorded.played_s(few, seconds)
        parts = (np.array([[f], [b + w], [w]]) for f, b, w in (attention, experts))
        hidden_s = hidden_in_a_layer_s(np.array([[there], [back]]), *parts, x)
        assert hidden_s[0] == pytest.approx(sum(seconds.values()) - layer_s)


@pytest.mark.parametrize("delayed", [False, True])
def test_a_pair_hides_what_megatrons_order_hides(device, delayed):
    features = ("a2a-overlap", "delay-wgrad-compute") if delayed else ("a2a-overlap",)
    assert_a_pair_hides_what_its_order_hides(
        lambda layers: recorded.of_megatrons_pairs(layers, delayed), features
    )


@needs_mindspeed
def test_a_pair_hides_what_mindspeeds_order_hides():
    assert_a_pair_hides_what_its_order_hides(
        lambda layers: recorded.of_mindspeeds_pairs(source(), layers), ("moe-fb-overlap",)
    )


@needs_mindspeed
@pytest.mark.parametrize(
    ("record", "passes"),
    [(recorded.of_allgather_overlap, ALLGATHER), (recorded.of_alltoall_overlap, ALLTOALL)],
)
def test_mindspeeds_layers_run_in_the_recorded_order(record, passes):
    assert tuple(map(recorded.beside_traffic, record(source()))) == passes


def described(dispatcher, *features):
    """Each collective of the tokens in the forward and the backward pass, with the FLOPs that hide it."""
    _, job = job_of(f"{SCRIPT} --moe-token-dispatcher-type {dispatcher}")
    b = Builder(job.workload, Layouts.of([Layout(dp=16, ep=4, features=features)]).with_(tokens=1024))
    routed_experts(b)
    (dispatch,) = with_features(b).named("dispatch")
    found = [], []
    for call in [each for each in dispatch.collectives if each.payload.name.startswith("tokens")]:
        counts = call.calls.forward, call.calls.input_gradient + call.calls.recompute
        for own, count in zip(found, counts, strict=True):
            own += [(call.kind, float(np.max(call.overlap_flops)))] * int(np.max(count))
    return tuple(map(sorted, found))


def in_flops(recorded_pass, flops):
    return sorted((kind, sum(flops[name] for name in names)) for kind, names in recorded_pass)


def test_the_allgather_overlap_hides_behind_the_recorded_products():
    # The shared experts' backward pass is credited only with its inputs' gradients.
    flops = {"shared F": SHARED, "shared B": SHARED, "fc1 B": FC1, "fc1 W": FC1}
    assert described("allgather", "moe-allgather-overlap-comm") == tuple(
        in_flops(p, flops) for p in ALLGATHER
    )
    assert described("allgather") == 2 * ([("all_gather", 0), ("reduce_scatter", 0)],)


def test_the_alltoall_overlap_hides_behind_the_recorded_products():
    # The shared experts' two products are taken to be alike, and hide the backward pass's first one too.
    flops = {"shared fc1 F": SHARED / 2, "shared fc2 F": SHARED / 2, "fc1 W": FC1}
    forward, backward = (in_flops(each, flops) for each in ALLTOALL)
    backward = sorted([("all_to_all", SHARED / 2), *backward])
    assert described("alltoall", "moe-alltoall-overlap-comm") == (forward, backward)
