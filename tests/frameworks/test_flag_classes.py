"""Every flag has a class, and one that is not modelled comes with its bounds."""

import os
import re
from pathlib import Path

import pytest

import raysearch
from raysearch.frameworks.architectures import refuse_unreadable, why_black_box
from raysearch.frameworks.flag_classes import MODELLED, class_of, unknown_flags_note
from raysearch.frameworks.not_modelled import ignored_flags, ignored_in_script
from raysearch.frameworks.options import options_of
from raysearch.frameworks.switches import flags_of
from raysearch.frameworks.unmodelled import UNMODELLED
from raysearch.job.arguments import Arguments
from tests import mindspeed

DEFAULTS = (
    "--optimizer adam --lora-r 16 --lora-target-modules --cp-comm-type p2p --fp8-format None --img-h 224 "
    "--cuda-graph-impl none --moe-zero-memory disable --swap-optimizer-times 16 --hybrid-attention-ratio 0.0 "
    "--recompute-modules core_attn --num-distributed-optimizer-instances 1 --cpu-offloading-num-layers 0 "
    "--moe-token-dispatcher-type allgather --data-parallel-sharding-strategy optim_grads_params "
    "--tensor-model-parallel-size 2 --tensor-parallel-num-weight-shards 2 --swiglu-limit 0 --yaml-cfg None"
)


def ignored(flags, framework="mindspeed"):
    return ignored_in_script(Arguments(flags.split()), framework)


def shown(flags, framework="mindspeed"):
    return list(map(str, ignored(flags, framework)))


def test_a_default_value_is_no_feature():
    refuse_unreadable("pretrain_gpt.py", Arguments(DEFAULTS.split()))
    assert why_black_box("pretrain_gpt.py", Arguments(DEFAULTS.split())) is None
    assert shown(DEFAULTS) == shown(DEFAULTS, "megatron") == []


@pytest.mark.skipif(mindspeed.VARIABLE not in os.environ, reason=f"{mindspeed.VARIABLE} names no checkouts")
@pytest.mark.slow
def test_mindspeed_llms_own_parser_has_no_flag_without_a_class():
    from experiments.flag_classes import defaults_of, faults

    folder = Path(os.environ[mindspeed.VARIABLE])
    path = ":".join(str(folder / name) for name in ("Megatron-LM", "MindSpeed", "MindSpeed-LLM"))
    assert faults(defaults_of("mindspeed_llm", path)) == []


def test_a_flag_that_is_called_modelled_is_named_by_the_code_that_reads_scripts():
    files = (path for path in Path(raysearch.__file__).parent.rglob("*.py") if path.stem != "flag_classes")
    named = set(re.findall(r'"([\w-]+)"', "".join(path.read_text() for path in files)))
    assert set(" ".join(MODELLED.values()).split()) - named == set()


def test_a_forks_flag_is_named_and_decides_nothing():
    flags = "--lr 1e-4 --smart-swap --our-secret-sauce /etc/key --log-interval 1 --bf16"
    args = Arguments(flags.split())
    assert list(map(class_of, args)) == ["without effect", "not modelled", None, "without effect", "modelled"]
    assert unknown_flags_note(args).endswith(": --our-secret-sauce")
    assert unknown_flags_note(args.without("our-secret-sauce")) is None
    assert shown("--our-secret-sauce") == []


@pytest.mark.parametrize("value", ["nan", "inf", "0", "-3", "2", "1e400", "$UNSET", "/a/b?sig=x"])
def test_any_value_gives_ordered_bounds_and_shows_no_path(value):
    words = [word for each in UNMODELLED for flag in flags_of(each.switches) for word in (f"--{flag}", value)]
    words += ["--recompute-granularity", "full", "--recompute-method", "uniform"]
    found = ignored_in_script(Arguments(words), "mindspeed")
    assert found and not re.search("[/$?]", " ".join(map(str, found)))
    assert all(0 < low <= 1 <= high for each in found for low, high in (each.state, each.activations))


def test_a_features_flags_count_once():
    (swap,) = ignored("--smart-swap --adaptive-recompute-profiling-step 5 --adaptive-memory-optimization")
    assert set(swap.flags) == {"--smart-swap", "--adaptive-memory-optimization"}


def test_bounds_follow_a_flags_value():
    groups = "--pipeline-model-parallel-size 4 --microbatch-group-size-per-virtual-pipeline-stage"
    assert ignored(f"{groups} 5")[0].activations == (1, 1.25) and not ignored(f"{groups} 4")


def test_an_absent_flag_counts_in_a_whole_script():
    ring = "--context-parallel-size 2"
    assert shown(ring) == ["no --use-cp-send-recv-overlap"]
    assert shown(ring, "megatron") == [] and ignored_flags(Arguments(ring.split())) == ()


def test_a_slight_feature_widens_little_and_leaves_a_run_usable():
    slight, large = (Arguments([flag]) for flag in ("--deterministic-mode", "--skip-train"))
    assert not ignored_flags(slight) and ignored_flags(large)
    (little,), (much,) = (options_of(args, "megatron").widening([0.2]) for args in (slight, large))
    assert 1 < little < 1.03 and much > 1.5
