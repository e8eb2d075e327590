import itertools

import numpy as np
import pytest

from raysearch.errors import InputError
from raysearch.job import FrameworkOptions, Layout
from raysearch.job.layouts import Layouts
from raysearch.job.stages import layers_by_chunk, splits
from raysearch.space.dimensions import DIMENSIONS
from raysearch.space.fix import read_fix, read_layout
from raysearch.space.legal import Space, require_space
from raysearch.space.rules import RULES, why_illegal
from tests.models import DEEPSEEK, FUSED, LLAMA, LLAMA_8B, MIXTRAL, job, large_job, workload
from tests.workload.mixer_models import DELTA_NET, LONGCAT, MAMBA, SPARSE


def test_the_space_is_what_the_rules_written_out_by_hand_allow():
    # 4 layers, 4 heads, 2 query groups, sequence 12, global batch 8, 8 devices.
    expected = set()
    for tp, cp, pp, vpp, size in itertools.product([1, 2, 4], [1, 2], [1, 2, 4], [1, 2], [1, 2, 4, 8]):
        dp, rest = divmod(8, tp * cp * pp)
        if rest or 8 % (dp * size) or (vpp == 2 and (pp != 2 or 8 // (dp * size) % 2)):
            continue
        methods = [None] if cp == 1 else ["all_gather", "ulysses"] if tp == 1 else ["all_gather"]
        splittable = [False, True] if tp > 1 and 12 // cp % tp == 0 else [False]
        for rest in itertools.product(
            methods, splittable, range(1 + (dp * cp > 1)), ["none", "selective", "full"]
        ):
            expected.add((tp, cp, pp, vpp, size, dp, *rest))
    space = Space(job(workload(seq_length=12, global_batch_size=8), 8))
    found = [
        (
            x.tp,
            x.cp,
            x.pp,
            x.vpp,
            x.micro_batch_size,
            x.dp,
            x.cp_method,
            x.sequence_parallel,
            x.zero_stage,
            x.recompute,
        )
        for x in space.layouts()
    ]
    assert set(found) == expected
    assert len(found) == len(expected) == space.count


@pytest.mark.parametrize("model", [LLAMA_8B, LLAMA_8B.replace(num_layers=13, experts=MIXTRAL.experts)])
def test_every_layout_keeps_the_batch_and_the_devices_and_the_count_is_right(model):
    space = Space(large_job(model, devices=24, global_batch_size=48))
    x = space.layouts()
    assert len(x) == space.count == len(x.distinct(*x.columns)[0])
    assert (x.world_size == 24).all() and (48 % (x.dp * x.micro_batch_size) == 0).all()
    assert all(refusal.layouts > 0 and refusal.example for refusal in space.refusals)


REFUSALS = [
    (LLAMA, {"tp": 3}, "tp=3 does not divide the 4 attention heads"),
    (LLAMA.replace(num_attention_heads=6, head_dim=8), {"tp": 3}, "2 query groups are neither"),
    (LLAMA.replace(ffn_hidden_size=191), {"tp": 2}, "the MLP's width, 191"),
    (LLAMA, {"cp": 4, "cp_method": "all_gather"}, "2 x cp=4 does not divide the sequence length 12"),
    (LLAMA, {"cp": 2}, "cp=2 goes with a cp_method"),
    (LLAMA, {"cp_method": "ulysses"}, "cp=1 goes with no cp_method"),
    (LLAMA, {"etp": 2}, "etp=2 needs a model with experts"),
    (LLAMA, {"dp": 2, "ep": 2}, "ep=2 needs a model with experts"),
    (
        LLAMA,
        {"tp": 2, "sequence_parallel": True, "tp_overlap": True},
        "tp_overlap needs the framework's fused",
    ),
    (MIXTRAL, {"fused_permute": True}, "fused_permute needs the framework's fused"),
    (LLAMA, {"cp": 2, "tp": 2, "cp_method": "ulysses"}, "Ulysses needs tp=2 x cp=2"),
    (LLAMA, {"pp": 8}, "more stages than the 4 layers"),
    (MIXTRAL, {"etp": 3}, "etp=3 does not divide an expert's width, 64"),
    (MIXTRAL, {"ep": 3}, "ep=3 does not divide the 4 experts"),
    (MIXTRAL, {"ep": 4, "dp": 2}, "does not divide a stage's 2 ranks"),
    (LLAMA, {"dp": 2, "micro_batch_size": 4}, "does not divide the global batch 4"),
    (LLAMA, {"vpp": 2}, "needs a pipeline"),
    (LLAMA, {"pp": 2, "vpp": 2, "micro_batch_size": 4}, "pp=2 to divide the 1 micro-batches"),
    (LLAMA, {"pp": 2, "first_stage_layers": 2, "last_stage_layers": 1}, "with 2 first and 1 last"),
    (LLAMA, {"sequence_parallel": True}, "does nothing at tp=1"),
    (LLAMA, {"tp": 4, "cp": 2, "cp_method": "all_gather", "sequence_parallel": True}, "a rank's 6 tokens"),
    (MIXTRAL, {"tp": 2}, "need sequence parallelism"),
    (LLAMA, {"tp": 2, "tp_overlap": True}, "tp overlap needs sequence parallelism"),
    (
        DEEPSEEK.replace(latent_attention=DEEPSEEK.latent_attention.replace(q_lora_rank=50)),
        {"tp": 4, "sequence_parallel": True},
        "the compressed query, 50",
    ),
    (LLAMA, {"fused_permute": True}, "needs a model with experts"),
    (LLAMA, {"cp": 2, "cp_method": "ring"}, "fused kernels"),
    (LLAMA, {"zero_stage": 1}, "ZeRO-1 does nothing"),
    (LLAMA, {"recompute_num_layers": 1}, "needs full recompute"),
    (LLAMA, {"pp": 2, "recompute": "full", "recomputed_layers": (3, 1)}, "too few layers to recompute 3+1"),
    (LLAMA, {"features": ["ulysses-degree-in-cp=2"]}, "needs a ring that it divides into two groups"),
    (LLAMA, {"features": ["cp-window-size=2"]}, "needs a ring that it divides into two windows"),
    (DELTA_NET, {"tp": 4}, "tp=4 does not divide the delta net's key heads, 2"),
    (MAMBA, {"cp": 3, "cp_method": "all_gather"}, "tp=1 x cp=3 does not divide Mamba's heads, 16"),
    (
        MAMBA.replace(mamba=MAMBA.mamba.replace(heads=12)),
        {"cp": 3, "cp_method": "all_gather"},
        "Mamba's 4 groups are neither a multiple nor a divisor of tp=1 x cp=3",
    ),
    (SPARSE, {"cp": 2, "cp_method": "ulysses"}, "sparse attention needs cp_method=all_gather"),
    (LONGCAT, {"ep": 8}, "ep=8 does not divide the 4 experts that compute nothing"),
]


@pytest.mark.parametrize(("model", "settings", "reason"), REFUSALS)
def test_a_refusal_gives_its_reason_with_the_numbers(model, settings, reason):
    assert reason in why_illegal(workload(model, seq_length=12), Layout(**settings))


def test_every_rule_refuses_some_layout_and_says_why():
    generator, unbroken = np.random.default_rng(0), set(RULES)
    for model, settings, _ in [*REFUSALS, (LLAMA.replace(tied_embeddings=True), {}, "")]:
        x = Layouts.of([Layout(**settings)] * 60)
        for name in sorted(DIMENSIONS.keys() - Layout.model_fields):
            x = x.with_(**{name: generator.choice([0, 0, 1, 2, 3], len(x))})
        x = Layouts.joined(
            [Layouts.of([Layout(**settings)]), x, x.with_(recompute=generator.choice(3, len(x)))]
        )
        for work in (workload(model, seq_length=12), workload(model, 12, dtype="bf16", stack=FUSED)):
            for rule in [rule for rule in unbroken if np.any(rule.broken(work, x))]:
                assert rule.why(work, x[int(np.argmax(rule.broken(work, x)))])
                unbroken.remove(rule)
    assert not [rule.broken.__code__ for rule in unbroken]


@pytest.mark.parametrize(
    ("layers", "pp", "vpp", "sizes"),
    [
        (61, 16, 1, [3, *[4] * 14, 2]),
        (61, 8, 2, [3, *[4] * 14, 2]),
        (94, 8, 1, [11, *[12] * 6, 11]),
        (5, 2, 1, [3, 2]),
    ],
)
def test_layers_that_do_not_divide_get_the_most_even_stages(layers, pp, vpp, sizes):
    fix = {"pp": (pp,), "vpp": (vpp,)}
    layout = Space(large_job(LLAMA_8B.replace(num_layers=layers), devices=64, fix=fix)).layouts()[0]
    assert layers_by_chunk(LLAMA.replace(num_layers=layers), layout) == sizes


def test_more_chunks_than_layers_are_refused():
    assert "do not split" in why_illegal(workload(global_batch_size=3), Layout(pp=3, vpp=2))


def test_splits_lists_every_legal_pair_once():
    for layers, pp, vpp in [(12, 2, 1), (12, 3, 1), (13, 2, 2), (14, 4, 1)]:
        work = workload(LLAMA.replace(num_layers=layers), global_batch_size=12)
        legal = {
            tuple(layers_by_chunk(LLAMA.replace(num_layers=layers), x))
            for first, last in itertools.product(range(1, layers), repeat=2)
            if not why_illegal(
                work, x := Layout(pp=pp, vpp=vpp, first_stage_layers=first, last_stage_layers=last)
            )
        }
        assert len(splits(layers, pp, vpp)) == len(legal)


@pytest.mark.parametrize(
    "text",
    [
        *("tp=2,4", "pp=2", "vpp=2", "cp=2", "ep=2", "etp=1", "dp=2", "mbs=2", "sp=yes", "zero=1"),
        *("recompute=full,none", "recompute_num_layers=2", "tp-overlap=1", "fused_permute=false"),
    ],
)
def test_fix_limits_any_dimension(text):
    name, values = text.split("=")
    ((key, allowed),) = (fix := read_fix([(name, values)])).items()
    x = Space(large_job(LLAMA_8B.replace(experts=MIXTRAL.experts), fix=fix)).layouts()
    assert set((x.expert_tp if key == "etp" else getattr(x, key)).tolist()) == set(allowed)


def test_the_built_in_trainer_is_offered_only_what_it_can_run():
    x = list(Space(job(workload(MIXTRAL, stack=FrameworkOptions()), 4)).layouts())
    assert not any(each.tp_overlap or each.fused_permute or each.cp_method == "ring" for each in x)


def test_an_impossible_job_says_why():
    with pytest.raises(InputError, match=r"no layout of test is legal on 7 devices: .*global batch 4"):
        require_space(job(workload(), 7))


def test_a_typed_layout_and_its_mistakes():
    assert read_layout("TP=8, pp=2 sp=true mbs=2") == Layout(
        tp=8, pp=2, sequence_parallel=True, micro_batch_size=2
    )
    for text, message in [
        ("tpp=2", "Did you mean 'tp'"),
        ("tp", "should look like"),
        ("tp=0", "tp=0: should be"),
    ]:
        with pytest.raises(InputError, match=message):
            read_layout(text)
