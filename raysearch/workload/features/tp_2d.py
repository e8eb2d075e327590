"""MindSpeed's 2D tensor parallelism, over tp = x * y ranks.

Between layers a rank has 1/x of the tokens and 1/y of the width. Inside one it has 1/y of the tokens and 1/x
of the heads or the MLP. Every tensor is thus as large as under sequence parallelism, which is how the builder
describes a layer. What differs is edited here: the products' shapes, the collectives and the norms.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from raysearch.job import Framework, Job, Layout, Model, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.layouts import Num
from raysearch.job.limit import Limit
from raysearch.workload.block import Calls, Group
from raysearch.workload.builder import BOTH_PASSES, Builder
from raysearch.workload.feature import Feature
from raysearch.workload.features.context_parallel import RING, ULYSSES, Spread, attend_across

_INTO_A_LAYER, _OUT_OF_A_LAYER = ("qkv", "fc1"), ("output projection", "fc2")
_SPLIT_NORMS = ("input norm", "pre-mlp norm", "final norm")


def second_dimension(kept: Mapping[str, Any], tp: Num) -> Num:
    """y. A run table may not say how tp is split, and then it is as square as can be."""
    return np.gcd(tp, kept["tp_y"]) if "tp_y" in kept else 2 ** (np.log2(tp & -tp).astype(np.int64) // 2)


def why_2d_refused(args: Arguments, model: Model, tp: int) -> str | None:
    if not args.has("tp-2d"):
        return None
    x, y = args.size("tp-x"), args.size("tp-y")
    if x * y != tp:
        return f"--tp-x {x} times --tp-y {y} is not tp={tp}"
    return f"--tp-x {x} does not divide the {model.kv_heads} query groups" if model.kv_heads % x else None


def _linear(b: Builder, gathers: Group, scatters: Group, narrowing: Num) -> None:
    """It gathers its input's tokens in one dimension, and sums and scatters its output's in the other."""
    product = next(each for each in b.module.operators if each.kind == "linear")
    tokens, width_in, width_out = product.shape
    product.shape = (tokens, width_in / narrowing, width_out * narrowing)
    whole_in, whole_out = (b.tensor("gathered", tokens * width) for width in product.shape[1:])
    beside = 2.0 * tokens * width_in * width_out * b.trained
    b.module.collectives = []
    b.collective("all_gather", gathers, whole_in, Calls(forward=1))
    b.collective("reduce_scatter", scatters, whole_out, Calls(forward=1))
    b.collective("all_gather", scatters, whole_out, Calls(input_gradient=1))
    b.collective("all_gather", gathers, whole_in, Calls(weight_gradient=1), beside)
    b.collective("reduce_scatter", gathers, whole_in, Calls(input_gradient=1), beside)
    b.module.tensors = [each for each in b.module.tensors if each.lifetime not in ("buffer", "temporary")]
    b.temporary(np.maximum(whole_in.elements, whole_out.elements), "buffer")
    own_in, own_out = whole_in.elements / gathers.size, whole_out.elements / scatters.size
    b.temporary(2 * whole_in.elements + own_in + own_out + width_in * width_out + b.hidden)


def _norm(b: Builder, y: Group) -> None:
    """A chain of PyTorch's operators that keeps only the normed values, and sums each token's squares."""
    rows, name = b.own_tokens * y.size, b.module.name
    b.module.parameters = [each._replace(elements=each.elements / y.size) for each in b.module.parameters]
    b.module.tensors = []
    b.save(b.tensor(f"{name} before its weight", b.hidden))
    b.temporary(8 * b.hidden)
    b.collective("all_reduce", y, b.tensor("sums", rows, "fp32"), BOTH_PASSES)


class TensorParallelIn2D(Feature):
    """Each weight is split along both of its dimensions, so that a collective spans only a part of `tp`."""

    name = "tp_2d"
    spelling = {"mindspeed": "tp-2d"}
    also_reads = ("tp-x",)
    in_parallel_config = True
    acts_on = ("parallel linear", "norm", "core attention", "other")

    def read(self, args: Arguments, layout: Layout) -> int | str:
        """Attention crosses the y ranks by the method of cp, even where cp is 1."""
        if not args.has("tp-2d"):
            return 0
        is_ulysses = args.get("context-parallel-algo") == "ulysses_cp_algo" or not args.has("use-flash-attn")
        return "ulysses" if is_ulysses else 1

    def limits(self, job: Job, args: Arguments) -> Iterator[Limit]:
        yield Limit(quantity="sequence_parallel", most=0, because="--tp-2d excludes sequence parallelism")

    def transform(self, b: Builder, setting: Num) -> None:
        name, second = b.module.name, second_dimension(b.kept, b.tp)
        x, y = Group("tp", b.tp // second, 1), Group("tp", second, b.tp // second)
        if name in _INTO_A_LAYER:
            _linear(b, x, y, y.size)
        elif name in _OUT_OF_A_LAYER:
            _linear(b, y, x, 1 / y.size)
        elif name in _SPLIT_NORMS:
            _norm(b, y)
        elif name == "split into heads":
            b.module.collectives = []
        elif name == "output layer":
            # It is split in one dimension, and gets the whole hidden state.
            b.module.tensors = [each for each in b.module.tensors if each.lifetime != "buffer"]
            b.save(b.tensor("gathered hidden state", b.tokens * b.model.hidden_size - b.hidden), b.trained)
        elif b.module.kind == "core attention":
            ranks = Group("cp", y.size * b.x.cp, x.size)
            method = np.where(b.x.cp > 1, b.x.cp_method, ULYSSES if setting == "ulysses" else RING)
            method = method * (ranks.size > 1)
            attend_across(
                b, Spread(method, ranks, np.where(method == ULYSSES, ranks.size, 1), heads_of=y.size)
            )


class SecondTensorDimension(Feature):
    """The y of 2D tensor parallelism. x is the rest of `tp`."""

    name = "tp_y"
    spelling = {"mindspeed": "tp-y"}
    is_switch = False

    def read(self, args: Arguments, layout: Layout) -> int:
        return args.size("tp-y") if args.has("tp-2d") and args.has("tp-x", "tp-y") else 0

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        """Its flag depends on tp, and is written with that."""
        return {}
