"""FSDP and optimizer instances: what is read, what is held and sent, and what the search may do."""

import numpy as np
import pytest

from experiments.feature_memory.sharding import MODELS as MEASURED
from raysearch.cost.estimator import Estimator
from raysearch.cost.explain import seconds_by_use
from raysearch.cost.memory import memory_parts, state_bytes
from raysearch.errors import InputError
from raysearch.frameworks.flags import framework_args
from raysearch.frameworks.options import options_of
from raysearch.frameworks.release_defaults import with_release_defaults
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.request import read_request
from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.job.layouts import Layouts
from raysearch.job.presets import PRESETS
from raysearch.search.shortlist import shortlist
from raysearch.space.legal import Space
from raysearch.workload.features import SAVERS
from tests import mindspeed
from tests.ascend_jobs import DENSE, job_of
from tests.frameworks.test_legality import case, checkout, written
from tests.models import DEEPSEEK, FUSED, GPT, LLAMA_8B, job, workload
from tests.search.test_shortlist import MODELS, everything

STRATEGY = "--data-parallel-sharding-strategy"
CUSTOM = f"--use-custom-fsdp --use-distributed-optimizer {STRATEGY} optim_grads_params"
EIGHT = Layout(dp=8, zero_stage=1)
H100 = Estimator(PRESETS["h100"], "bf16")


def work(words, model=LLAMA_8B, length=4096, batch=64):
    return workload(model, length, batch, "bf16", stack=FUSED.replace(features=tuple(words.split())))


def costs(words, layout=EIGHT, **more):
    return H100.costs(work(words, **more), Layouts.of([layout]))


def options(flags):
    return options_of(Arguments(f"--bf16 {flags}".split()), "megatron")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (f"{STRATEGY} optim_grads_params", ""),
        ("--use-megatron-fsdp", "fsdp=optim_grads_params"),
        (f"--use-megatron-fsdp {STRATEGY} optim", "fsdp=optim"),
        ("--use-custom-fsdp", "fsdp=custom-no_shard"),
        ("--use-torch-fsdp2 --torch-fsdp2-no-reshard-after-forward", "fsdp=torch2-no-reshard"),
        (
            "--fsdp full_shard --mixed-precision default --hsdp 4",
            "fsdp=FULL_SHARD hsdp=4 mixed-precision=DEFAULT",
        ),
        ("--num-distributed-optimizer-instances 1", ""),
        ("--enable-high-availability", "high-availability"),
        ("--enable-high-availability --distributed-optimizer-no-replica", ""),
    ],
)
def test_the_flags_are_read_and_count_as_modelled(flags, words):
    read = options(flags)
    assert set(read.features) - set(options("").features) == set(words.split())
    assert read.unmodelled == options("").unmodelled


def test_an_unknown_strategy_is_named():
    with pytest.raises(InputError, match="'zero3': should be one of no_shard, optim, "):
        options(f"--use-megatron-fsdp {STRATEGY} zero3")


@pytest.mark.parametrize(("release", "strategy"), [(17, "no_shard"), (18, None)])
def test_the_default_strategy_is_the_releases(tmp_path, release, strategy):
    request, _, _ = case("optimizer-instances.sh", **checkout(tmp_path, release))
    launch = request.launch.replace(args=(*request.launch.args, "--use-megatron-fsdp"))
    assert with_release_defaults(launch, "megatron").get(STRATEGY) == strategy


@pytest.mark.parametrize(
    "words", ["fsdp=optim_grads", "fsdp=torch2", "fsdp=optim_grads_params hsdp=2 outer-sharding"]
)
def test_the_flags_written_for_a_job_without_a_script_read_back(words):
    assert set(words.split()) <= set(
        options(" ".join(framework_args("megatron", work(words), EIGHT))).features
    )


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("fsdp=no_shard", 18),
        ("fsdp=optim", 6 + 12 / 8),
        ("fsdp=optim_grads", 2 + 16 / 8),
        ("fsdp", 18 / 8),
        ("fsdp hsdp=2", 18 / 4),
        ("fsdp hsdp=2 outer-sharding", 6 / 4 + 12 / 8),
        ("hsdp=2", 6 + 12 / 4),
        ("hsdp=3", 6 + 12 / 8),
        ("high-availability", 6 + 12 / 4),
        ("fsdp=torch2", 14 / 8),
        ("fsdp=FULL_SHARD", 12 / 8),
    ],
)
def test_bytes_that_stay_for_each_parameter(words, expected):
    c = costs(words)
    assert sum(state_bytes(c).values()) / sum(c.parameters) == pytest.approx(expected)


def test_experts_are_sharded_across_their_own_replicas():
    c = costs("fsdp", Layout(dp=1024, ep=64, zero_stage=1), model=DEEPSEEK, batch=1024)
    dense, experts = c.parameters
    assert sum(state_bytes(c).values()) == pytest.approx(18 * (dense / 1024 + experts / 16))


def test_instances_scatter_within_a_copy_and_reduce_each_shard_across_them():
    c = costs("hsdp=2", Layout(dp=16, zero_stage=1))
    made = (call for block, _ in c.step_end[0] for call in block.collectives if np.all(call.calls.forward))
    sent = {
        (call.kind, call.group.size.item(), call.group.stride.item()): (
            call.payload.bytes / c.parameters[0]
        ).item()
        for call in made
        if call.payload.name in ("gradients", "weights")
    }
    assert sent == {("reduce_scatter", 8, 1): 4, ("all_reduce", 2, 8): 4 / 8, ("all_gather", 8, 1): 2}


def test_traffic_hides_behind_long_micro_batches_and_recompute_adds_none():
    def uses(length, **settings):
        own, layout = work("fsdp", length=length, batch=256), Layout(dp=64, zero_stage=1, **settings)
        seconds = seconds_by_use(H100, own, layout)
        assert sum(seconds.values()) == pytest.approx(H100.estimate(own, layout).step_time_s)
        hidden_s = seconds["slowdown from overlap"] / H100.hardware.overlap_cost
        return seconds["dp communication"], seconds["dp communication"] + hidden_s

    (short_s, _), (long_s, all_s) = uses(256), uses(16384)
    assert short_s > 0.4 * all_s > 4 * long_s > 0
    assert uses(16384, recompute="full")[1] == pytest.approx(all_s, rel=1e-3)


def test_where_the_links_set_the_pace_more_computation_is_free():
    slow = Estimator(PRESETS["h100"].replace(inter_node_gb_per_s=1), "bf16")
    own, layout = work("fsdp", batch=256), Layout(dp=64, zero_stage=1)
    plain, recomputed = (slow.estimate(own, layout.replace(recompute=each)) for each in ("none", "full"))
    assert recomputed.step_time_s == pytest.approx(plain.step_time_s, rel=1e-3)
    assert seconds_by_use(slow, own, layout).get("slowdown from overlap", 0) == 0


@pytest.mark.parametrize(
    ("strategy", "policy", "vocab", "length", "micro_batches", "recompute"),
    [
        ("FULL_SHARD", "PURE", 256, 16, 1, "none"),
        ("FULL_SHARD", "DEFAULT", 4096, 4, 2, "full"),
        ("SHARD_GRAD_OP", "DEFAULT", 256, 4, 1, "full"),
        ("torch2", "DEFAULT", 256, 4, 2, "none"),
    ],
)
def test_memory_matches_pytorchs_own_fsdp(as_rank, strategy, policy, vocab, length, micro_batches, recompute):
    from tests.torch_fsdp import peak_bytes

    sizes = {"hidden_size": 256, "ffn_hidden_size": 1024, "num_attention_heads": 4, "vocab_size": vocab}
    model = GPT.replace(**sizes, num_layers=4, learned_positions=length, tied_embeddings=policy == "PURE")
    own = work(f"fsdp={strategy} mixed-precision={policy}", model, length, 8 * micro_batches)
    layout = Layout(dp=8, recompute=recompute)
    with as_rank(0, 8):
        real = peak_bytes(own, layout, strategy, policy)
    *parts, _workspace = memory_parts(H100.costs(own, Layouts.of([layout])))
    assert np.sum(parts) == pytest.approx(real, rel=0.03)


@pytest.mark.parametrize("words", ["fsdp=custom-optim_grads_params", "fsdp=FULL_SHARD"])
def test_the_search_stays_exact(words):
    fix = {"cp": (1,)} | {saver.name: (0,) for saver in SAVERS}
    own = job(work(words, MODELS[2].replace(num_layers=4), 2048, 8), 4, "a100", fix=fix)
    x = everything(Space(own))
    needed_gib = np.quantile(H100.peak_high_bytes(own.workload, x), 0.2) * 1.05 / 2**30
    own = own.replace(hardware=own.hardware.replace(memory_gib=needed_gib + 2, devices_per_node=2))
    estimator = Estimator(own.hardware, "bf16")
    fitting, found = x.take(estimator.fits(own.workload, x)), shortlist(estimator, Space(own), 1)
    best_s, found_s = (
        estimator.step_times_s(own.workload, each, "simulated").min() for each in (fitting, found)
    )
    assert found_s == pytest.approx(best_s, rel=0.0011)


def test_instances_stay_in_the_script_when_dp_changes():
    request, own, _ = case("optimizer-instances.sh")
    assert written(request, own, Layout(dp=8, pp=2, ep=4, zero_stage=1)).has(
        "num-distributed-optimizer-instances"
    )


def test_the_search_keeps_to_what_the_sharding_allows(tmp_path):
    def offered(flags):
        return Space(job_of(tmp_path, f"{DENSE} {flags}")).layouts()

    def bounds(flags):
        return {limit.quantity: limit.most for limit in job_of(tmp_path, f"{DENSE} {flags}").limits}

    x = offered("--enable-high-availability --use-distributed-optimizer")
    assert set(x.dp * x.cp) == {2, 4, 8}
    assert bounds(CUSTOM)["swap_optimizer"] == bounds(CUSTOM)["reuse_fp32_param"] == 0
    assert set(offered(CUSTOM).pp) == {1}


def test_muon_is_refused(tmp_path):
    with pytest.raises(InputError, match="Muon beside FSDP"):
        job_of(tmp_path, f"{DENSE} {CUSTOM} --optimizer muon")


@pytest.mark.parametrize(
    ("name", "row", "allocator_gib"),
    [
        ("llama-3-8b custom FSDP", 0, 13.292),
        ("llama-2-13b custom FSDP", 1, 12.841),
        ("llama-2-13b optimizer instances", 0, 29.974),
    ],
)
def test_memory_matches_mindspeed_llms_on_the_null_cann(tmp_path, name, row, allocator_gib):
    flags, layouts = MEASURED[name]
    (script := tmp_path / "train.sh").write_text(mindspeed.script(flags))
    own = job_to_plan(read_request([str(script)], {"global_batch_size": 32})[0], PRESETS["ascend-910b"], 8)
    found = Estimator(own.hardware, "bf16").estimate(own.workload, Layout(dp=8, **layouts[row]))
    assert found.peak_allocated_gib == pytest.approx(allocator_gib, rel=0.03)
