import pytest

from raysearch.cluster.plans import training_plan
from raysearch.cost.memory import memory_parts
from raysearch.frameworks.flags import framework_args
from raysearch.job import FrameworkOptions, Layout
from raysearch.space.limits import broken_limits
from raysearch.workload.features.recompute_modules import MODULE_SAVERS
from tests.models import TINY, workload
from tests.workload.features.megatron_jobs import (
    DENSE,
    EXPERTS,
    FFN,
    HIDDEN,
    LATENT,
    LAYERS,
    TOKENS,
    saved_bytes,
    script,
)
from tests.workload.test_description import costs_of, executed_flops, per_step

LIST = "--recompute-granularity selective --recompute-modules"


@pytest.mark.parametrize(
    ("model", "modules", "elements"),
    [
        (DENSE, "mlp", 3 * FFN + HIDDEN),
        (EXPERTS, "layernorm", HIDDEN),
        (LATENT, "layernorm", 2 * HIDDEN),
        (LATENT, "mla_up_proj", 16 * (192 + 192 + 128)),
        (EXPERTS, "moe_act", 2 * 1024),
        (EXPERTS, "shared_experts", 3 * 512),
        (EXPERTS, "moe", 2 * (HIDDEN + 3 * 1024) + 3 * 512),
        (EXPERTS, "moe layernorm", 2 * (HIDDEN + 3 * 1024) + 3 * 512 + HIDDEN),
    ],
    ids=lambda value: "" if " --" in str(value) else None,
)
def test_each_module_drops_these_elements_of_a_token(model, modules, elements):
    assert saved_bytes(model, f"{LIST} {modules}") == pytest.approx(LAYERS * TOKENS * elements * 2, rel=0.005)


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        (f"{LIST} moe_act layernorm", "recompute-layernorm recompute-moe-act"),
        (f"{LIST} core_attn moe moe_act", "recompute-moe recompute=selective"),
        ("--moe-layer-recompute", "recompute-moe recompute=selective"),
        (f"{LIST} mlp", ""),
        ("--recompute-modules moe", ""),
    ],
)
def test_a_list_is_read_as_savers_and_written_back_as_it_was(flags, layout):
    own = script(f"{EXPERTS} {flags}")
    assert str(own.layout).partition("zero1")[2].strip() == layout
    assert own.written().words == own.launch.args
    assert own.job.workload.stack.unmodelled == ()


def test_the_list_and_the_granularity_follow_the_layout():
    own = script(f"{EXPERTS} {LIST} moe_act layernorm")
    assert own.written(pp=2, dp=4).values("recompute-modules") == ("moe_act", "layernorm")
    assert own.written(recompute="selective", recompute_moe_act=0).values("recompute-modules") == (
        "layernorm",
        "core_attn",
    )
    off = {"recompute_moe_act": 0, "recompute_layernorm": 0}
    assert not own.written(**off).has("recompute-modules", "recompute-granularity")
    assert not own.written(**off, recompute="full").has("recompute-modules")
    assert script(DENSE).written(recompute_mlp=1).get("recompute-granularity") == "selective"
    assert (
        own.read([*EXPERTS.split(), *framework_args("megatron", own.job.workload, own.layout)]) == own.layout
    )


@pytest.mark.parametrize(
    ("flags", "offered"),
    [
        (DENSE, "mlp"),
        (f"{DENSE} --transformer-impl local", ""),
        (f"{DENSE} --cuda-graph-impl local", ""),
        (f"{DENSE} --use-fused-rmsnorm", ""),
        (EXPERTS, "layernorm moe moe_act"),
        (f"{LATENT} {LIST} shared_experts", "layernorm mla_up_proj moe moe_act shared_experts"),
        (f"{EXPERTS} --overlap-moe-expert-parallel-comm --fp8-format hybrid", "shared_experts"),
    ],
    ids=range(7),
)
def test_only_what_the_release_surely_takes_and_acts_on_is_offered(flags, offered):
    found = [module for name, module in MODULE_SAVERS.items() if name in script(flags).offered]
    assert found == offered.split()


def test_a_script_that_recomputes_shared_experts_shows_its_release_to_have_that():
    own = script(f"{EXPERTS} {LIST} shared_experts")
    assert not broken_limits(own.job.limits, own.job.workload, own.layout)


@pytest.fixture
def discards_are_seen(monkeypatch):
    """Megatron discards an output by resizing its storage, which no dispatch mode sees."""
    import torch
    from megatron.core.tensor_parallel import CheckpointWithoutOutput

    from raysearch.worker.devices.observers import MemoryTracker

    trackers, start, resize = [], MemoryTracker.__init__, torch.UntypedStorage.resize_

    def resized(storage, size):
        trackers[-1].live_bytes += size - storage.nbytes()
        return resize(storage, size)

    monkeypatch.setattr(MemoryTracker, "__init__", lambda it, *args: trackers.append(it) or start(it, *args))
    monkeypatch.setattr(torch.UntypedStorage, "resize_", resized)
    # Some releases take the default, False, to mean FP8, and then need Transformer Engine.
    monkeypatch.setattr(CheckpointWithoutOutput.__init__, "__defaults__", (None,))


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("llama", "mlp layernorm"),
        ("deepseek", "moe layernorm"),
        ("deepseek", "mla_up_proj"),
        ("deepseek", "shared_experts"),
    ],
)
def test_flops_and_memory_match_megatron(device, as_rank, discards_are_seen, name, modules):
    from raysearch.worker.trainer import Trainer, train

    if device.kind != "cpu":
        pytest.skip("an accelerator's library workspace would dwarf these tiny models")
    layout = Layout(micro_batch_size=2, dp=2, ep=2 if TINY[name].experts else 1)
    work = workload(TINY[name], 256, 4, "fp32", stack=FrameworkOptions(routing_spread=0))
    plan = training_plan(work, layout, fake_rank=0)
    plan.language.settings.update(recompute_granularity="selective", recompute_modules=modules.split())
    with as_rank(0, layout.world_size):
        trainer, report = train(Trainer, device, plan, 0, lambda: None)
        trainer.close()
    costs = costs_of(work, layout.with_settings({f"recompute_{each}": 1 for each in modules.split()}))
    assert report["flops"][0] == pytest.approx(per_step(costs, 0, executed_flops), rel=0.01)
    assert memory_parts(costs)[:, 0].sum() == pytest.approx(report["peak_bytes"][0], rel=0.03)
