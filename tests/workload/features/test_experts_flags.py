"""What the frameworks refuse of the experts' flags together, and what changes their training."""

import pytest

from raysearch import api
from raysearch.errors import InputError
from raysearch.frameworks.flags import framework_args
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.request import read_request
from raysearch.job import Layout
from raysearch.job.presets import PRESETS
from tests.workload.features.megatron_jobs import EXPERTS

SIZES = "num_layers: 4, hidden_size: 1024, num_attention_heads: 8, ffn_hidden_size: 4096, vocab_size: 8192"


def job_with(
    folder, features, device="h100", experts=", experts: {count: 64, topk: 6, ffn_hidden_size: 512}"
):
    (folder / "job.yaml").write_text(
        f"model: {{{SIZES}{experts}}}\nseq_length: 1024\nglobal_batch_size: 32\n"
    )
    return job_to_plan(read_request(str(folder / "job.yaml"), {"features": features})[0], PRESETS[device], 8)


@pytest.mark.parametrize(
    ("features", "device", "message"),
    [
        ("deepep", "ascend-910b", "mindspeed has no deepep"),
        ("deepep capacity-factor=1.5 padded", "h100", "deepep cannot pad"),
        ("dispatcher=allgather capacity-factor=1.5", "ascend-910b", "allgather dispatcher has no capacity"),
        ("dispatcher=allgather moe-shared-expert-overlap", "h100", "needs the alltoall dispatcher"),
        ("moe-tp-extend-ep", "ascend-910b", "needs dispatcher=alltoall_seq"),
        ("moe-tp-extend-ep dispatcher=alltoall_seq capacity-factor=2", "ascend-910b", "excludes a capacity"),
        ("deepep moe-router-num-groups=7 moe-router-group-topk=4", "h100", "7 groups do not divide the 64"),
        (
            "deepep moe-router-num-groups=16 moe-router-group-topk=1",
            "h100",
            "have 4 experts, and a token visits 6",
        ),
        ("padded", "h100", "needs a capacity"),
        ("expert-groups=3", "h100", "as in 4of8"),
        ("cuda-graph=atn", "h100", "has no part 'atn'"),
        ("cuda-graph=moe_preprocess", "h100", "needs moe_router too"),
        ("cuda-graph=moe,moe_router hybridep", "h100", "leave out moe_router"),
        ("cuda-graph=full_iteration", "h100", "cannot wait for the experts' token counts"),
    ],
)
def test_words_with_which_the_framework_would_not_start_are_refused(tmp_path, features, device, message):
    with pytest.raises(InputError, match=message):
        job_with(tmp_path, features, device)


@pytest.mark.parametrize("word", ["deepep", "moe-router-force-load-balancing", "cuda-graph=attn,moe_router"])
def test_a_dense_model_takes_no_word_for_experts(tmp_path, word):
    with pytest.raises(InputError, match="needs a model with experts"):
        job_with(tmp_path, word, experts="")


@pytest.mark.parametrize(
    ("features", "device", "needed"),
    [
        ("deepep expert-groups=4of8", "h100", "--moe-router-group-topk"),
        ("precision=fp8 fp8-recipe=tensorwise bf16-layers=1+2", "h100", "--num-layers-at-end-in-bf16"),
        ("moe-tp-extend-ep dispatcher=alltoall_seq", "ascend-910b", "--moe-permutation-async-comm"),
        ("cuda-graph=full_iteration capacity-factor=1 padded", "h100", "--no-check-for-nan-in-loss-and-grad"),
    ],
)
def test_a_flag_brings_those_that_it_needs(tmp_path, features, device, needed):
    job = job_with(tmp_path, features, device)
    assert needed in framework_args(job.framework, job.workload, Layout(dp=8))


@pytest.mark.parametrize(
    ("flags", "size", "is_noted"),
    [
        ("--moe-aux-loss-coeff 1e-2", 2, True),
        ("--moe-aux-loss-coeff 1e-2", 1, False),
        ("--moe-aux-loss-coeff 1e-2 --moe-router-load-balancing-type seq_aux_loss", 2, False),
        ("", 2, False),
    ],
)
def test_a_new_micro_batch_size_is_said_to_change_the_balancing_loss(tmp_path, flags, size, is_noted):
    (tmp_path / "train.sh").write_text(f"torchrun --nproc_per_node 8 pretrain_gpt.py {EXPERTS} {flags}\n")
    fix = {"tp": 1, "pp": 1, "cp": 1, "ep": 4, "micro_batch_size": size}
    notes = api.plan(tmp_path / "train.sh", hardware="h100", fix=fix, top=1).notes
    assert any("balancing loss" in note and "micro_batch_size=1" in note for note in notes) == is_noted


@pytest.mark.parametrize(
    ("flags", "read_as"),
    [("alltoal", "alltoall"), ("flex --moe-flex-dispatcher-backend ncclep", "deepep"), ("flex", None)],
)
def test_a_dispatcher_that_is_not_known_gets_a_note(flags, read_as):
    words = (
        f"torchrun --nproc_per_node 8 pretrain_gpt.py {EXPERTS} --moe-token-dispatcher-type {flags}".split()
    )
    notes = [note for note in read_request(words, {})[1] if "dispatcher" in note]
    assert [note.split()[-1] for note in notes] == ([read_as] if read_as else [])
