"""The parallel degrees and the micro-batch, with Megatron's rules for them."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from raysearch.job import Framework, Job, Layout, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.dimension import Dimension, Rule, beside, in_both
from raysearch.job.layout import feature_settings
from raysearch.job.layouts import Layouts, Mask
from raysearch.schedules.interleaved import GROUP_SIZE_FLAGS
from raysearch.workload.features.tp_2d import second_dimension


def divisors(number: int) -> list[int]:
    low = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*low, *(number // d for d in low)})


def _split_widths(w: Workload) -> dict[str, int]:
    """The widths that tensor parallelism cuts, apart from the heads."""
    model, widths = w.model, {}
    if model.dense_layers or (model.experts and model.experts.shortcut):
        widths["the MLP's width"] = model.ffn_hidden_size
    if model.experts:
        widths["the shared experts' width"] = model.experts.shared_ffn_hidden_size
    if model.attention_layers and not model.latent_attention:
        widths["the QKV projection"] = (model.num_attention_heads + 2 * model.kv_heads) * model.head_width
    return widths


def _mixer_heads(w: Workload) -> dict[str, int]:
    """cp shares these out as well as tp, since a state runs along the whole sequence."""
    net, mamba = w.model.delta_net, w.model.mamba
    heads = {"the delta net's key heads": net and net.key_heads, "Mamba's heads": mamba and mamba.heads}
    return {name: count for name, count in heads.items() if count}


def _mamba_groups(w: Workload) -> int:
    return w.model.mamba.groups if w.model.mamba else 0


def _why_not_mixer_heads(w: Workload, x: Layout) -> str:
    name, count = next(item for item in _mixer_heads(w).items() if item[1] % (x.tp * x.cp))
    return f"tp={x.tp} x cp={x.cp} does not divide {name}, {count}"


def _latent_widths(w: Workload) -> dict[str, int]:
    """Only Megatron's local layers cut these. The others give each rank the whole projection."""
    if not (latent := w.model.latent_attention) or w.model.sparse_attention:
        return {}
    return {
        "the compressed query": latent.q_lora_rank or 0,
        "the compressed keys and values": latent.kv_lora_rank + latent.rope_head_dim,
    }


def _tp_divides(
    widths: Callable[[Workload], dict[str, int]], waived: Callable[[Framework, Arguments], bool]
) -> Rule:
    def why(w: Workload, x: Layout) -> str:
        name, width = next(item for item in widths(w).items() if item[1] % x.tp)
        return f"tp={x.tp} does not divide {name}, {width}"

    return Rule(lambda w, x: math.gcd(*widths(w).values()) % x.tp != 0, why, waived=waived)


def _experts(w: Workload) -> int:
    return w.model.experts.count if w.model.experts else 0


def _zero_experts(w: Workload) -> int:
    return w.model.experts.zero_count if w.model.experts else 0


def _expert_width(w: Workload) -> int:
    return w.model.experts.ffn_hidden_size if w.model.experts else 0


class Degree(Dimension):
    in_parallel_config, is_switch = True, False

    def values(self, job: Job) -> Sequence[int]:
        return divisors(job.devices)


class TensorParallel(Degree):
    """Tensor-parallel size."""

    name, spelling = "tp", in_both("tensor-model-parallel-size")
    companions = ("tp-x", "tp-y")
    rules = (
        Rule(
            lambda w, x: w.model.num_attention_heads % x.tp != 0,
            lambda w, x: f"tp={x.tp} does not divide the {w.model.num_attention_heads} attention heads",
            waived=beside("unaligned-linear", "tp-2d"),
        ),
        Rule(
            lambda w, x: (w.model.kv_heads % x.tp != 0) & (x.tp % w.model.kv_heads != 0),
            lambda w, x: (
                f"the {w.model.kv_heads} query groups are neither a multiple nor a divisor of tp={x.tp}"
            ),
            waived=beside("unaligned-linear", "tp-2d"),
        ),
        _tp_divides(_split_widths, beside("unaligned-linear")),
        _tp_divides(lambda w: _mixer_heads(w) | {"Mamba's groups": _mamba_groups(w)}, beside()),
        _tp_divides(
            _latent_widths,
            lambda framework, args: framework == "mindspeed" or args.get("transformer-impl") != "local",
        ),
    )

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        flags, kept = (
            super().write(framework, workload, layout, given),
            feature_settings(workload.stack.features),
        )
        if "tp_2d" in kept:
            y = int(second_dimension(kept, layout.tp))
            flags |= {"tp-x": layout.tp // y, "tp-y": y}
        return flags


class ContextParallel(Degree):
    """Context-parallel size."""

    name, spelling = "cp", in_both("context-parallel-size")
    rules = (
        Rule(
            lambda w, x: (x.cp > 1) & (w.seq_length % (2 * x.cp) != 0),
            lambda w, x: f"2 x cp={x.cp} does not divide the sequence length {w.seq_length}",
        ),
        Rule(lambda w, x: math.gcd(*_mixer_heads(w).values()) % (x.tp * x.cp) != 0, _why_not_mixer_heads),
        Rule(
            lambda w, x: (
                (_mamba_groups(w) % (x.tp * x.cp) != 0) & (x.tp * x.cp % max(_mamba_groups(w), 1) != 0)
            ),
            lambda w, x: (
                f"Mamba's {_mamba_groups(w)} groups are neither a multiple nor a divisor of "
                f"tp={x.tp} x cp={x.cp}"
            ),
        ),
    )

    def values(self, job: Job) -> Sequence[int]:
        return (1,) if job.workload.model.vision else super().values(job)


class PipelineParallel(Degree):
    """Pipeline stages."""

    name, spelling = "pp", in_both("pipeline-model-parallel-size")
    rules = (
        Rule(
            lambda w, x: (
                (x.pp > w.model.num_layers) & (x.separate_encoder if w.model.vision else ~x.lists_stages)
            ),
            lambda w, x: f"pp={x.pp} is more stages than the {w.model.num_layers} layers",
        ),
    )


class DataParallel(Degree):
    """Data-parallel replicas. They take the devices that the other degrees leave."""

    name = "dp"

    def values(self, job: Job) -> Sequence[int]:
        return (1,)

    def choose(self, job: Job, x: Layouts, values: Sequence[int]) -> Layouts:
        if x.separate_encoder.any():
            return x.times(dp=values)
        return x.with_(dp=np.maximum(job.devices // x.world_size, 1))


class ExpertTensorParallel(Degree):
    """Tensor-parallel size of the routed experts; null is the same as `tp`. Values above `tp` are tried only
    with `--fix`."""

    name, spelling = "etp", in_both("expert-tensor-parallel-size")
    follows = ("tp",)
    rules = (
        Rule(
            lambda w, x: (x.etp > 0) & (not _experts(w)),
            lambda w, x: f"etp={x.etp} needs a model with experts",
            harmless=True,
        ),
        Rule(
            lambda w, x: _expert_width(w) % x.expert_tp != 0,
            lambda w, x: f"etp={x.etp or x.tp} does not divide an expert's width, {_expert_width(w)}",
            waived=beside("moe-tp-extend-ep"),
        ),
    )

    def values(self, job: Job) -> Sequence[int]:
        model = job.workload.model
        return divisors(math.gcd(job.devices, model.num_attention_heads)) if model.experts else (0,)

    def choose(self, job: Job, x: Layouts, values: Sequence[int]) -> Layouts:
        x = x.times(etp=values)
        x = x.take((x.etp <= x.tp) | ("etp" in job.fix))
        return x.with_(etp=np.where(x.etp == x.tp, 0, x.etp))

    def is_among(self, x: Layouts, values: Sequence[int]) -> Mask:
        return np.isin(x.expert_tp, values)

    def completed(self, workload: Workload, layout: Layout) -> int | None:
        return None if layout.etp == layout.tp else layout.etp

    def read(self, args: Arguments, layout: Layout) -> int | None:
        etp = args.size(*self.flags, default=layout.tp)
        return etp if args.number("num-experts") and etp != layout.tp else None


class ExpertParallel(Degree):
    """Expert-parallel size. Experts are laid over the same ranks as `tp`, `cp` and `dp`."""

    name, spelling = "ep", in_both("expert-model-parallel-size")
    rules = (
        Rule(
            lambda w, x: (x.ep > 1) & (not _experts(w)), lambda w, x: f"ep={x.ep} needs a model with experts"
        ),
        Rule(
            lambda w, x: _experts(w) % x.ep != 0,
            lambda w, x: f"ep={x.ep} does not divide the {_experts(w)} experts",
        ),
        Rule(
            lambda w, x: _zero_experts(w) % x.ep != 0,
            lambda w, x: f"ep={x.ep} does not divide the {_zero_experts(w)} experts that compute nothing",
        ),
        Rule(
            lambda w, x: x.tp * x.cp * x.dp % (x.expert_tp * x.ep) != 0,
            lambda w, x: (
                f"ep={x.ep} x etp={x.etp or x.tp} does not divide a stage's {x.tp * x.cp * x.dp} ranks"
            ),
        ),
    )

    def values(self, job: Job) -> Sequence[int]:
        return divisors(_experts(job.workload) or 1)

    def write(self, framework: Framework, workload: Workload, layout: Layout, given: Arguments) -> Flags:
        return super().write(framework, workload, layout, given) if workload.model.experts else {}


class SequenceParallel(Dimension):
    """Norms and residuals are split along the sequence across `tp`."""

    name, short_name, spelling = "sequence_parallel", "sp", in_both("sequence-parallel")
    follows = ("tp",)
    in_parallel_config = True
    rules = (
        Rule(
            lambda w, x: (x.sequence_parallel == 1) & (x.tp == 1),
            lambda w, x: "sequence parallelism does nothing at tp=1",
            harmless=True,
        ),
        Rule(
            lambda w, x: (x.sequence_parallel == 1) & (w.seq_length // x.cp % x.tp != 0),
            lambda w, x: (
                f"sequence parallelism needs tp={x.tp} to divide a rank's {w.seq_length // x.cp} tokens"
            ),
            waived=beside("unaligned-linear"),
        ),
        Rule(
            lambda w, x: (x.sequence_parallel == 0) & (x.tp > 1) & (w.model.experts is not None),
            lambda w, x: f"experts with tp={x.tp} need sequence parallelism",
        ),
    )

    def read(self, args: Arguments, layout: Layout) -> bool:
        return args.has(*self.flags) and layout.tp > 1


class MicroBatch(Dimension):
    """Sequences in one forward pass."""

    name, short_name, spelling = "micro_batch_size", "mbs", in_both("micro-batch-size")
    companions = (*GROUP_SIZE_FLAGS, "eval-micro-batch-size")
    follows = ("dp", "pp", "vpp")
    is_switch = False
    rules = (
        Rule(
            lambda w, x: w.global_batch_size % (x.micro_batch_size * x.dp) != 0,
            lambda w, x: (
                f"micro-batch {x.micro_batch_size} x dp={x.dp} does not divide the global batch "
                f"{w.global_batch_size}"
            ),
            waived=beside("decrease-batch-size-if-needed"),
        ),
    )

    def values(self, job: Job) -> Sequence[int]:
        return divisors(job.workload.global_batch_size)
