"""Each rule, on a profile where it fires and on a near one where it stays quiet."""

import pytest

from raysearch.traces.analysis import analysed
from raysearch.traces.learning import disturbance
from tests.traces.made import Ascend, steady


def repeated(made, method, count, name, length=1, every=1):
    for number in range(count):
        getattr(made, method)(name, number * every, length)
    return made


def gappy(gap, launched_late=True, syncs=False):
    made = Ascend()
    for number in range(50):
        start = number * (1000 + gap)
        made.kernel(start, 1000, launch=max(start - 1, 0) if launched_late else 0)
        if syncs:
            made.call("aclrtSynchronizeStream", start + 1, 1000)
    return made


def sequence(names):
    made = Ascend()
    for number, name in enumerate(names):
        made.operator(f"aten::{name}", 10 * number, 9).kernel(
            100 + 1000 * number, 1000, launch=10 * number + 1
        )
    return made


def paused(length):
    return steady().kernel(100_000 + length, 1000)


RULES = {
    "operator_compilation": [repeated(steady(), "call", n, "aclopCompileAndExecute") for n in (20, 3)],
    "stream_synchronization": [gappy(30, syncs=True), gappy(30)],
    "slow_allocation": [steady().call("aclrtFree", 0, length) for length in (12_000, 500)],
    "slow_data_loader": [
        paused(20_000).operator("enumerate(DataLoader)#_next", at, 15_000) for at in (100_000, 0)
    ],
    "sync_batch_norm": [
        repeated(steady(), "operator", 20, name) for name in ("SyncBatchNorm", "aten::batch_norm")
    ],
    "unfused_optimizer": [
        steady().operator(f"Optimizer.step#{name}.step", 0, 80) for name in ("AdamW", "NpuFusedAdamW")
    ],
    "fusable_operators": [sequence(["pow", "mean", "view", "add", last, "mul"]) for last in ("rsqrt", "exp")],
    "garbage_collection": [steady().collection(0, length) for length in (5000, 100)],
    "garbage_collection, suspected": [paused(300_000), paused(300_000).call("aclrtMemcpy", 100_000, 290_000)],
    "frequency_drop": [steady().frequency(0, 1800).frequency(20_000, mhz) for mhz in (1400, 1790)],
    "ai_cpu_fallback": [
        steady().kernel(100_000, 500, "IndexPut", core) for core in ("AI_CPU", "AI_VECTOR_CORE")
    ],
    "host_bound": [gappy(500), gappy(500, launched_late=False)],
}


def kinds(folder):
    return [finding.kind for finding in analysed(folder).findings]


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_of_one_rank(tmp_path, rule):
    fires, quiet = (made.write(tmp_path / str(number)) for number, made in enumerate(RULES[rule]))
    kind = rule.partition(",")[0]
    assert kind in kinds(fires) and kind not in kinds(quiet)


@pytest.mark.parametrize(
    ("lengths", "stages", "links", "expected"),
    [
        ((1000, 1500), (0, 1), None, ["unbalanced_stages"]),
        ((1000, 1050), (0, 1), None, []),
        ((1000, 1200), (0, 0), None, ["slow_rank"]),
        ((1000, 1020), (0, 0), (5, 5.4, 5), []),
        ((1000, 1000), (0, 0), (5, 12, 5), ["slow_link"]),
    ],
)
def test_the_rules_across_ranks(tmp_path, lengths, stages, links, expected):
    for rank, (length, stage) in enumerate(zip(lengths, stages, strict=True)):
        steady(length=length).write(tmp_path, rank, stage, links)
    assert kinds(tmp_path) == expected


def test_findings_are_ranked_by_their_cost_and_some_disturb_a_probe(tmp_path):
    slow = steady().collection(0, 5000).call("aclrtFree", 0, 30_000).write(tmp_path / "slow")
    assert kinds(slow) == ["slow_allocation", "garbage_collection"]
    assert "garbage collection" in disturbance(analysed(slow))
    assert disturbance(analysed(steady().call("aclrtFree", 0, 30_000).write(tmp_path / "sound"))) is None
