import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raysearch.cluster.plans import training_plan
from raysearch.cost.links import members_by_tier
from raysearch.job import Layout
from raysearch.job.layouts import Layouts
from raysearch.job.presets import PRESETS
from raysearch.schedules import schedule_of, simulation
from raysearch.schedules.schedule import Pass
from raysearch.schedules.simulation import ChunkTimes
from tests.models import LLAMA, workload


def schedule(vpp):
    return schedule_of(Layouts.of([Layout(vpp=vpp)]))


def duration_s(forward_s, backward_s, pp, micro_batches):
    times = (np.reshape(each, (-1, 1)) for each in (forward_s, backward_s))
    return simulation.duration_s(schedule(len(forward_s) // pp), ChunkTimes(*times), pp, micro_batches)[0]


def placement(size, stride, world_size):
    """A group's ranks, and how many share a node."""
    return tuple(members_by_tier(PRESETS["a100"].network(), False, size, stride, world_size)[::-1])


@pytest.mark.parametrize(
    ("pp", "vpp", "micro_batches"), [(2, 1, 5), (4, 1, 2), (4, 1, 9), (2, 3, 2), (3, 2, 9)]
)
def test_the_order_is_the_one_in_which_megatron_runs(device, as_rank, pp, vpp, micro_batches):
    from raysearch.worker.trainer import Trainer

    work = workload(LLAMA.replace(num_layers=pp * vpp), 8, micro_batches)
    for stage in range(pp):
        seen = []

        class Recording(Trainer):
            def _forward(self, batches, model, seen=seen):
                output, loss = super()._forward(batches, model)
                chunk = self.chunks.index(model)
                micro_batch = sum(each.forward and each.chunk == chunk for each in seen)
                seen.append(Pass(True, micro_batch, chunk))
                output.grad_fn.register_prehook(lambda _: seen.append(Pass(False, micro_batch, chunk)))
                return output, loss

        with as_rank(stage, pp):
            Recording(device, training_plan(work, Layout(pp=pp, vpp=vpp)), lambda: None).step()
        assert seen == schedule(vpp).order(pp, vpp, micro_batches, stage)


@pytest.mark.parametrize(
    ("pp", "vpp", "micro_batches"), [(1, 1, 3), (4, 1, 2), (4, 1, 16), (4, 3, 8), (8, 4, 4096)]
)
def test_equal_stages_have_the_textbook_bubble(pp, vpp, micro_batches):
    forward_s = np.full(pp * vpp, 1 / vpp)
    expected_s = 3 * (micro_batches + (pp - 1) / vpp)
    assert duration_s(forward_s, 2 * forward_s, pp, micro_batches) == pytest.approx(expected_s)


@given(
    pp=st.integers(2, 6), vpp=st.integers(1, 3), micro_batches=st.integers(1, 12), seed=st.integers(0, 999)
)
def test_what_a_schedule_says_of_itself_holds_for_its_order(pp, vpp, micro_batches, seed):
    """The contract of every schedule. The search is exact only while these bounds are true."""
    own, micro_batches = schedule(vpp), micro_batches * (pp if vpp > 1 else 1)
    forward_s, backward_s = np.random.default_rng(seed).uniform(0.1, 3, (2, pp * vpp, 50))
    step_s = simulation.duration_s(own, ChunkTimes(forward_s, backward_s), pp, micro_batches) * (1 + 1e-9)
    assert (own.least_duration_s(forward_s, backward_s, pp, micro_batches) <= step_s).all()
    stage_s = (forward_s + backward_s).reshape(vpp, pp, -1).sum(0)
    assert (
        stage_s <= own.most_stage_s(step_s, stage_s.sum(0), pp, micro_batches, np.arange(pp)[:, None])
    ).all()
    for stage in range(pp):
        waiting = np.cumsum([1 if each.forward else -1 for each in own.order(pp, vpp, micro_batches, stage)])
        assert waiting.max() == own.in_flight(pp, vpp, micro_batches, stage)


def test_a_slow_first_stage_hides_the_others():
    # It never waits: its second forward pass covers the first micro-batch's trip through the last stage.
    assert duration_s(np.array([3.0, 1.0]), np.array([6.0, 2.0]), 2, 4) == 36
    assert duration_s(np.array([1.0, 3.0]), np.array([2.0, 6.0]), 2, 4) == 39


def test_a_long_step_is_extrapolated_faithfully(monkeypatch):
    forward_s = np.random.default_rng(0).uniform(1, 2, 16)
    extrapolated_s = duration_s(forward_s, 2 * forward_s, 8, 1024)
    monkeypatch.setattr(simulation, "_MAX_PASSES", 10**9)
    assert extrapolated_s == pytest.approx(duration_s(forward_s, 2 * forward_s, 8, 1024), rel=0.005)


@pytest.mark.parametrize(
    ("tp", "cp", "dp", "pp"), [(2, 2, 4, 2), (8, 1, 4, 1), (16, 1, 2, 2), (1, 4, 4, 2), (2, 1, 2, 2)]
)
def test_groups_share_nodes_as_in_megatrons_rank_order(device, tp, cp, dp, pp):
    from megatron.core.parallel_state import RankGenerator

    generator = RankGenerator(tp=tp, ep=1, dp=dp, pp=pp, cp=cp, order="tp-cp-ep-dp-pp")
    groups = {"tp": (tp, 1), "cp": (cp, tp), "dp-cp": (dp * cp, tp), "pp": (pp, tp * cp * dp)}
    for name, (size, stride) in groups.items():
        in_first_node = sum(rank < 8 for rank in generator.get_ranks(name)[0])
        assert placement(size, stride, tp * cp * dp * pp) == (size, in_first_node), name


def test_a_small_group_that_straddles_two_nodes_crosses_the_network():
    assert placement(6, 1, 24) == (6, 3)
