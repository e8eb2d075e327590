"""Real ranks on real Ray actors, training with megatron-core over gloo."""

import os
import signal
import threading
import time
from dataclasses import replace

import psutil
import pytest

from raysearch.cluster.gang import Gang
from raysearch.cluster.placement import reserve
from raysearch.cluster.pool import Pool, find_pool
from raysearch.cluster.rank_code import warm_ranks
from raysearch.cost.estimator import Estimator
from raysearch.errors import ClusterError
from raysearch.job import Layout
from raysearch.job.presets import PRESETS
from raysearch.journal.records import CollectiveProbe, OperatorProbe, TrainingProbe, TrainingReport
from tests.models import HYBRIDS, LLAMA, LLAVA, QWEN_VL, TINY, workload

pytestmark = pytest.mark.slow

SP = {"tp": 2, "sequence_parallel": True}


def ranks():
    """The live rank processes that this test's Ray has started."""
    found = []
    for child in psutil.Process().children(recursive=True):
        try:
            if "raysearch.worker" in child.cmdline():
                found.append(child)
        except psutil.Error:
            continue
    return found


@pytest.fixture(scope="module")
def group(two_nodes):
    with reserve(find_pool(None, 120), "test") as held:
        yield held


@pytest.fixture(scope="class")
def four(group):
    gang = Gang(Pool("cpu", 2, 2, 120), group, [0, 1], "test", warm_ranks())
    yield gang
    gang.close()


@pytest.fixture(scope="class")
def two(group):
    gang = Gang(Pool("cpu", 2, 2, 120), group, [0], "test", warm_ranks())
    yield gang
    gang.close()


def probe(model=LLAMA, memory_gib=None, **settings):
    return TrainingProbe(
        workload=workload(model, 32, 8), layout=Layout(**settings), devices_per_node=2, memory_gib=memory_gib
    )


def outcome(gang, one, **more):
    ((_, result),) = gang.measure([one], **more)
    return result


class TestFourRanksOnTwoNodes:
    @pytest.mark.parametrize(
        ("name", "layouts"),
        [
            (
                "qwen",
                [
                    {"dp": 4, "zero_stage": 1, "micro_batch_size": 2},
                    {"tp": 2, "dp": 2, "micro_batch_size": 4, "recompute": "selective"},
                    {"pp": 2, "vpp": 2, "dp": 2},
                    {"pp": 4, "recompute": "full", "micro_batch_size": 2},
                    {"cp": 4, "cp_method": "all_gather", "micro_batch_size": 8, "zero_stage": 1},
                    {"cp": 2, "cp_method": "ulysses", "dp": 2, "micro_batch_size": 4},
                ],
            ),
            (
                "gpt",
                [
                    {**SP, "pp": 2, "first_stage_layers": 3, "last_stage_layers": 1, "micro_batch_size": 4},
                    {**SP, "cp": 2, "cp_method": "all_gather", "micro_batch_size": 8},
                    {
                        "pp": 3,
                        "first_stage_layers": 2,
                        "last_stage_layers": 1,
                        "recompute": "full",
                        "recompute_num_layers": 1,
                    },
                ],
            ),
            ("gemma", [{"tp": 4, "micro_batch_size": 8}]),
            (
                "mixtral",
                [
                    {"dp": 4, "ep": 2, "zero_stage": 1, "micro_batch_size": 2},
                    {**SP, "dp": 2, "ep": 2, "micro_batch_size": 4},
                    {**SP, "dp": 2, "ep": 4, "etp": 1, "micro_batch_size": 4},
                ],
            ),
            ("deepseek", [{"dp": 2, "ep": 2, "pp": 2, "vpp": 2, "micro_batch_size": 2}]),
            ("halves", [{"pp": 4, "recompute": "full"}, {**SP, "dp": 2, "ep": 2, "micro_batch_size": 4}]),
            ("gated", [{**SP, "pp": 2, "micro_batch_size": 4}]),
            ("bounded", [{"pp": 2, "dp": 2, "micro_batch_size": 2}]),
            ("windowed", [{**SP, "cp": 2, "cp_method": "all_gather", "micro_batch_size": 8}]),
        ],
    )
    def test_every_layout_trains_as_one_rank_does(self, four, name, layouts):
        if name in ("gemma", "gated") and not four.start().tp_above_query_groups:
            pytest.skip("megatron-core before 0.16 can neither split a query group nor gate attention")
        model = (TINY | HYBRIDS)[name]
        alone = outcome(four, probe(model, micro_batch_size=8))
        for settings in layouts:
            report = outcome(four, probe(model, **settings))
            assert isinstance(report, TrainingReport), report
            assert report.losses == pytest.approx(alone.losses, rel=1e-5), settings
            assert report.grad_norms == pytest.approx(alone.grad_norms, rel=1e-3), settings
            assert len(report.peak_bytes) == len(report.flops) == Layout(**settings).world_size

    @pytest.mark.parametrize(
        ("model", "layouts"),
        [
            (
                QWEN_VL,
                [
                    {"dp": 2, "pp": 2, "zero_stage": 1, "encoder_layers": "3+0", "language_layers": "1+3"},
                    {
                        "pp": 4,
                        "encoder_layers": "2+1+0+0",
                        "language_layers": "0+0+3+1",
                        "encoder_recompute": True,
                    },
                    {**SP, "encoder_pp": 1, "encoder_tp": 1, "encoder_dp": 2, "micro_batch_size": 2},
                    {"dp": 2, "encoder_pp": 1, "encoder_tp": 1, "encoder_dp": 2, "recompute": "full"},
                    {"pp": 2, "encoder_pp": 1, "encoder_tp": 2, "encoder_dp": 1, "micro_batch_size": 4},
                    {**SP, "pp": 2, "encoder_layers": "3+0", "language_layers": "2+2", "micro_batch_size": 4},
                ],
            ),
            (
                LLAVA.replace(frozen=("encoder", "language")),
                [
                    {
                        "pp": 4,
                        "encoder_layers": "1+1+0+0",
                        "language_layers": "0+1+2+1",
                        "micro_batch_size": 4,
                    },
                    {"tp": 2, "encoder_pp": 2, "encoder_tp": 1, "encoder_dp": 1, "micro_batch_size": 4},
                ],
            ),
        ],
        ids=["trained", "frozen"],
    )
    def test_both_placements_of_an_encoder_train_as_one_rank_does(self, four, model, layouts):
        alone = outcome(four, probe(model, micro_batch_size=8))
        for settings in layouts:
            report = outcome(four, placed := probe(model, **settings))
            assert isinstance(report, TrainingReport), report.log
            assert report.losses == pytest.approx(alone.losses, rel=1e-5), settings
            assert report.grad_norms == pytest.approx(alone.grad_norms, rel=1e-3), settings
            described_gib = Estimator(PRESETS["cpu"], "fp32").estimate_probe(placed).peak_allocated_gib
            assert described_gib == pytest.approx(report.peak_allocated_gib, rel=0.06), settings

    def test_uneven_interleaved_chunks_train_the_same(self, four):
        model = LLAMA.replace(num_layers=6)
        uneven = outcome(four, probe(model, pp=2, vpp=2, first_stage_layers=1, last_stage_layers=1))
        assert uneven.losses == pytest.approx(
            outcome(four, probe(model, micro_batch_size=8)).losses, rel=1e-5
        )

    def test_collectives_run_inside_nodes_and_across_them(self, four):
        probes = [
            CollectiveProbe(op=op, payload_bytes=4096, group_size=size, per_node=per_node)
            for op, size, per_node in [("send_recv", 2, 1), ("all_to_all", 4, 2), ("reduce_scatter", 2, 2)]
        ]
        results = dict(four.measure(probes))
        assert list(results) == probes and all(timing.time_s > 0 for timing in results.values())


class TestTwoRanks:
    def test_the_description_knows_gloos_copy_of_the_gradients(self, two):
        sharded = probe(dp=2, zero_stage=1, recompute="full")
        described_gib = Estimator(PRESETS["cpu"], "fp32").estimate_probe(sharded).peak_allocated_gib
        assert described_gib == pytest.approx(outcome(two, sharded).peak_allocated_gib, rel=0.02)

    def test_warm_ranks_do_not_pile_up_threads(self, two):
        counts = []
        for _ in range(3):
            outcome(two, probe(dp=2, zero_stage=1, micro_batch_size=4))
            counts.append(ranks()[0].num_threads())
        assert max(counts) - min(counts) < 3

    def test_passing_the_memory_limit_is_out_of_memory(self, two):
        peak_gib = outcome(two, probe(pp=2)).peak_allocated_gib
        assert isinstance(outcome(two, probe(pp=2, memory_gib=1.02 * peak_gib)), TrainingReport)
        failure = outcome(two, probe(pp=2, memory_gib=0.97 * peak_gib))
        assert failure.status == "oom" and "out of memory" in failure.cause and "Traceback" in failure.log
        assert not ranks()

    def test_a_probe_that_crashes_fails_alone(self, two):
        probes = [OperatorProbe(op=op, shape=(8, 8), dtype="fp32") for op in ("gelu", "no_such_op", "swiglu")]
        results = dict(two.measure(probes))
        assert [results[each].kind for each in probes] == ["operator", "failure", "operator"]
        assert "KeyError: 'no_such_op'" in results[probes[1]].cause

    @pytest.mark.parametrize(
        ("victim", "how", "status", "cause"),
        [
            (lambda rank: rank, signal.SIGKILL, "error", "killed by signal 9"),
            (lambda rank: rank, signal.SIGSTOP, "timeout", "no progress for 3 s"),
            (lambda rank: rank.parent(), signal.SIGKILL, "error", "actor failed"),
        ],
        ids=["rank killed", "rank hung", "actor killed"],
    )
    def test_a_fault_is_recorded_and_leaves_no_rank(self, two, monkeypatch, victim, how, status, cause):
        two.start()
        monkeypatch.setattr(two, "pool", replace(two.pool, stall_timeout_s=3))
        before = ranks()
        threading.Timer(0.3, os.kill, (victim(before[-1]).pid, how)).start()
        long = probe(tp=2).replace(workload=workload(LLAMA, 32, 512))
        failure = outcome(two, long)
        assert failure.status == status and cause in failure.cause
        deadline = time.monotonic() + 30
        while any(rank.is_running() and rank.status() != "zombie" for rank in before):
            assert time.monotonic() < deadline
            time.sleep(0.1)


def test_devices_that_are_taken_or_missing_are_reported(group):
    with (
        pytest.raises(ClusterError, match=r"waited \d+ s for 1 node.* 0 are free"),
        reserve(Pool("cpu", 1, 2, 1), "more"),
    ):
        pass
    with pytest.raises(ClusterError, match="the cluster has no NPU"):
        find_pool("npu", 1)
