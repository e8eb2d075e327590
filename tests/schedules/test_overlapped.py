"""The schedules with pairs of passes, and dualpipev."""

import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raysearch.job import Layout
from raysearch.job.layouts import Layouts
from raysearch.schedules import schedule_of
from raysearch.schedules.simulation import ChunkTimes, duration_s
from tests import mindspeed
from tests.schedules import recorded
from tests.schedules.recorded import words

PAIRS, V = ("moe-fb-overlap",), ("dualpipev",)
DETACHED = (*V, *PAIRS, "dualpipev-dw-detach")
needs_mindspeed = pytest.mark.skipif(
    mindspeed.VARIABLE not in os.environ, reason=f"{mindspeed.VARIABLE} does not name MindSpeed's source"
)


def schedule(pp, vpp, features):
    return schedule_of(Layouts.of([Layout(pp=pp, vpp=vpp, features=features)]))


def order(pp, vpp, micro_batches, stage, features):
    return words(schedule(pp, vpp, features).order(pp, vpp, micro_batches, stage))


def source():
    return Path(os.environ[mindspeed.VARIABLE], "MindSpeed", "mindspeed")


@pytest.mark.parametrize(
    ("pp", "vpp", "micro_batches"), [(1, 1, 1), (1, 1, 4), (2, 2, 2), (2, 3, 6), (3, 2, 9)]
)
def test_pairs_run_in_megatrons_order(device, as_rank, monkeypatch, pp, vpp, micro_batches):
    import torch
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import combined_1f1b, schedules
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(
        num_layers=1, hidden_size=4, num_attention_heads=1, pipeline_dtype=torch.float32
    )
    config.overlap_moe_expert_parallel_comm, config.microbatch_group_size_per_vp_stage = True, pp
    config.virtual_pipeline_model_parallel_size = vpp if pp > 1 else None
    models, seen = [torch.nn.Module() for _ in range(vpp)], []
    for model in models:
        model.config, model.model_type = config, None

    def step(_function, _data, forward_model, _count, _input, _store, backward_model, *_, **__):
        passes = zip("FB", (forward_model, backward_model), strict=True)
        seen.append("+".join(f"{letter}{models.index(model)}" for letter, model in passes if model))
        return torch.zeros(8, 1, 4), torch.tensor(0), torch.zeros(8, 1, 4)

    monkeypatch.setattr(combined_1f1b, "combined_forward_backward_step", step)
    monkeypatch.setattr(combined_1f1b, "set_streams", lambda: None)
    for stage in range(pp):
        with as_rank(stage, pp):
            parallel_state.initialize_model_parallel(1, pp, config.virtual_pipeline_model_parallel_size)
            schedules.get_forward_backward_func()(
                forward_step_func=None,
                data_iterator=[None] * vpp,
                model=models,
                num_microbatches=micro_batches,
                seq_length=8,
                micro_batch_size=1,
            )
        assert " ".join(seen) == order(pp, vpp, micro_batches, stage, ("a2a-overlap",))
        seen.clear()


@needs_mindspeed
@pytest.mark.parametrize(("pp", "vpp", "micro_batches"), [(1, 1, 4), (2, 2, 4), (3, 3, 9)])
def test_pairs_run_in_mindspeeds_order(pp, vpp, micro_batches):
    for stage in range(pp):
        theirs = recorded.of_fb_overlap(source(), pp, vpp, micro_batches, stage)
        assert order(pp, vpp, micro_batches, stage, PAIRS) == theirs


@needs_mindspeed
@pytest.mark.parametrize("features", [V, V + PAIRS, DETACHED])
@pytest.mark.parametrize(("pp", "micro_batches"), [(2, 3), (2, 4), (3, 8), (4, 7)])
def test_dualpipev_runs_in_mindspeeds_order(pp, micro_batches, features):
    for stage in range(pp):
        theirs = recorded.of_dualpipev(
            source(), pp, micro_batches, stage, features != V, features == DETACHED
        )
        assert order(pp, 2, micro_batches, stage, features) == theirs


@pytest.mark.parametrize(
    ("features", "stage", "theirs"),
    [
        (V, 0, "F0 F0 F0 F1 B1 F1 F0 B1 F1 B0 B1 F1 B0 B1 B0 B0"),
        (V + PAIRS, 0, "F0 F0 F0 F1 b1 W1 F1 F0+B1 F1+B0 B1 F1+B0 B1 B0 B0"),
        (DETACHED, 0, "F0 F0 F0 F1 b1 W1 F1 F0+B1 F1+B0 B1 F1+B0 B1 b0 W0 b0 W0"),
        (PAIRS, 0, "F0 F0 F1 F1 F0 F0+B1 F1+B1 F1+B0 B0 B1 B1 B0 B0"),
        (V, 1, "F0 F1 F0 F1 F0 B1 F1 B0 F0 B1 F1 B0 B1 B0 B1 B0"),
        (V + PAIRS, 1, "F0 F1 F0 F1 F0 B1 F1+B0 F0+B1 F1+B0 B1 B0 B1 B0"),
        (DETACHED, 1, "F0 F1 F0 F1 F0 B1 F1+B0 F0+B1 F1+B0 B1 B0 b1 b0 W1 W0"),
        (PAIRS, 1, "F0 F0 F1 F1+B1 F0+B1 F0+B0 F1+B0 F1+B1 B1 B0 B0"),
    ],
)
def test_the_orders_that_were_recorded_from_mindspeed(features, stage, theirs):
    assert order(2, 2, 4, stage, features) == theirs


@settings(max_examples=40)
@given(
    pp=st.integers(1, 5),
    more=st.integers(0, 6),
    features=st.sampled_from([PAIRS, V, V + PAIRS, DETACHED]),
    seed=st.integers(0, 999),
)
def test_what_they_say_of_themselves_holds_for_their_order(pp, more, features, seed):
    """The search is exact only while these bounds are true."""
    if features == PAIRS:
        vpp, micro_batches = 1 if pp == 1 else 2 + seed % 2, pp * (1 + more)
    else:
        pp, vpp, micro_batches = pp + 1, 2, 2 * pp + 1 + more
    own, draw = schedule(pp, vpp, features), np.random.default_rng(seed)
    forward_s, backward_s = draw.uniform(0.1, 3, (2, pp * vpp, 50))
    saved_s, weights_s = backward_s * draw.uniform(size=(2, pp * vpp, 50)) * own.pairs
    step_s = duration_s(own, ChunkTimes(forward_s, backward_s, saved_s, weights_s), pp, micro_batches)
    assert (own.least_duration_s(forward_s, backward_s - saved_s, pp, micro_batches) <= step_s * 1.001).all()
    by_chunk, _ = own.in_flight_by_chunk(pp, vpp, micro_batches)
    for stage in range(pp):
        passes = [each for each in own.order(pp, vpp, micro_batches, stage) if each.part != "weights"]
        held = np.cumsum([1 if each.forward else -1 for each in passes])
        # The forward pass of a pair saves no sooner than the other frees.
        most = (held[:-1] - [each.paired for each in passes[1:]]).max()
        assert most == by_chunk[stage].sum(1).max() == own.in_flight(pp, vpp, micro_batches, stage)
        if features != PAIRS:
            assert by_chunk[stage].min(1).max() >= own.least_depth(pp, vpp, micro_batches, stage)


def test_only_the_passes_in_pairs_gain():
    times = ChunkTimes(np.ones((1, 1)), np.full((1, 1), 2.0), saved_s=0.5)
    assert duration_s(schedule(1, 1, PAIRS), times, 1, 100) == pytest.approx(300 - 99 * 0.5)


def test_delayed_weight_gradients_shorten_dualpipevs_bubble():
    times = ChunkTimes(np.ones((8, 1)), np.full((8, 1), 2.0), weights_s=1)
    bubbles = [duration_s(schedule(4, 2, each), times, 4, 16)[0] - 96 for each in (V, V + PAIRS, DETACHED)]
    # DualPipe's own formula for the last is (pp - 1) x (F&B + B - 3 W).
    assert bubbles == [11, 12, 3 * (3 + 2 - 3)]
