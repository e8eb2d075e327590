"""Tiny models with each of the mixers that are not plain attention."""

from raysearch.job.layouts import Layouts
from raysearch.job.submodels import submodels
from raysearch.workload.block import Block
from raysearch.workload.description import Sublayer
from tests.models import DEEPSEEK, LLAMA

DELTA_NET = LLAMA.replace(
    mixers=["delta_net", "attention"],
    delta_net={"key_heads": 2, "value_heads": 4, "key_head_dim": 48, "value_head_dim": 32, "conv_kernel": 4},
)
MAMBA = LLAMA.replace(
    mixers=["mamba", "none", "attention", "none"],
    mlps=["none", "dense"],
    mamba={"heads": 16, "head_dim": 8, "state_size": 24, "groups": 4, "conv_kernel": 4},
)
SPARSE = DEEPSEEK.replace(sparse_attention={"index_heads": 6, "index_head_dim": 16, "topk": 32})
LONGCAT = DEEPSEEK.replace(
    experts=DEEPSEEK.experts.replace(
        zero_count=4, shortcut=True, shared_ffn_hidden_size=192, leading_dense_layers=0
    )
)


def block_of(describe, work, layout):
    (language,) = submodels(work)
    return Sublayer(describe, language, language.mode).block(language.layouts(Layouts.of([layout])))


def without_first_norm(block):
    return Block(block[1:])
