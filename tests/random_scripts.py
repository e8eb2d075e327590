"""Training commands with their layout and their other flags drawn at random, and what must hold for each."""

import math
import random
import re
import shlex
from collections import Counter

import numpy as np

from raysearch.cost.estimator import Estimator
from raysearch.errors import InputError
from raysearch.frameworks.own_layout import why_refused
from raysearch.frameworks.rewrite import args_for, variables_for
from raysearch.frameworks.trial_args import for_a_trial
from raysearch.frameworks.versions import version_of
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.layouts import own_layout
from raysearch.inputs.request import read_request
from raysearch.inputs.script import read_script
from raysearch.job.arguments import Arguments
from raysearch.job.dimension import keeps_to
from raysearch.job.layouts import Layouts
from raysearch.job.presets import PRESETS
from raysearch.job.stages import splits
from raysearch.search.shortlist import shortlist
from raysearch.space.legal import Space
from raysearch.space.limits import broken_limits

_BASE = (
    "--hidden-size 1024 --ffn-hidden-size 4096 --num-attention-heads 16 --seq-length 2048 "
    "--max-position-embeddings 2048 --tokenizer-type NullTokenizer --vocab-size 32000 --mock-data "
    "--train-samples 100000 --lr 1e-4 --swiglu --normalization RMSNorm --position-embedding-type rope "
    "--no-rope-fusion --attention-dropout 0 --hidden-dropout 0 --untie-embeddings-and-output-weights"
)
_OF_DIALECT = {
    "megatron": "",
    "mindspeed": "--use-flash-attn --use-fused-rmsnorm --use-fused-swiglu",
    "llm": "--use-flash-attn --use-fused-rmsnorm --tokenizer-not-use-fast --transformer-impl local",
}
_FULL = "--recompute-granularity full --recompute-method"
_ZERO, _GEMM = "--use-distributed-optimizer", "--moe-grouped-gemm --moe-permutation-async-comm"
_ALL_TO_ALL = "--moe-token-dispatcher-type alltoall"
_MLA = "--multi-latent-attention --kv-lora-rank 100 --q-lora-rank 96 --qk-pos-emb-head-dim 16"
_IN_BOTH = (
    f"{_ZERO} --overlap-grad-reduce --overlap-param-gather",
    f"{_ZERO} --overlap-grad-reduce --overlap-param-gather --overlap-param-gather-with-optimizer-step "
    "--ckpt-format torch",
    f"{_ZERO} --num-distributed-optimizer-instances 2",
    f"{_ZERO} --use-precision-aware-optimizer",
    "--disable-gloo-process-groups --ckpt-format torch",
    "--no-overlap-p2p-communication",
    "--overlap-p2p-communication-warmup-flush",
    "--microbatch-group-size-per-virtual-pipeline-stage 3",
    "--microbatch-group-size-per-virtual-pipeline-stage 6",
    "--rampup-batch-size 16 16 1000",
    "--rampup-batch-size 24 24 1000",
    "--decrease-batch-size-if-needed",
    "--use-tp-pp-dp-mapping",
    "--mtp-num-layers 1",
    f"{_FULL} uniform --recompute-num-layers 1 --distribute-saved-activations",
    "--recompute-granularity selective --recompute-modules mlp",
    "--recompute-activations",
    "--use-legacy-models --ckpt-format torch",
    "--use-torch-fsdp2 --no-gradient-accumulation-fusion",
    _MLA,
)
_OTHERS = {
    "megatron": (
        *_IN_BOTH,
        *(
            "--attention-backend unfused",
            "--transformer-impl local",
            "--tp-comm-overlap",
            "--enable-cuda-graph",
        ),
        "--defer-embedding-wgrad-compute",
        *("--external-cuda-graph", "--cuda-graph-impl transformer_engine", "--cuda-graph-impl local"),
        *("--cpu-offloading-num-layers 2", "--batch-invariant-mode --attention-backend flash"),
        *("--eval-global-batch-size 8", "--eval-micro-batch-size 4", "--optimizer muon"),
        "--fine-grained-activation-offloading --offload-modules core_attn attn_proj",
        f"{_ZERO} --use-precision-aware-optimizer --optimizer-cpu-offload --optimizer-offload-fraction 0.3",
        "--step-batch-size-schedule '0:16 1M:48'",
        "--cp-comm-type a2a+p2p --hierarchical-context-parallel-sizes 2 2 --context-parallel-size 4",
        "--fp8-format hybrid --fp8-recipe tensorwise --first-last-layers-bf16 --num-layers-at-end-in-bf16 5",
        f"--fp8-format hybrid --fp8-param-gather {_ZERO}",
        "--use-megatron-fsdp --ckpt-format fsdp_dtensor --no-gradient-accumulation-fusion",
        "--hybrid-context-parallel --calculate-per-token-loss --dataloader-type single",
    ),
    "mindspeed": (
        *_IN_BOTH,
        *(f"{_ZERO} --swap-optimizer", "--reuse-fp32-param", "--recompute-norm", "--use-ascend-mc2"),
        *("--recompute-activation-function", "--recompute-in-bubble", "--optimize-send-recv-comm"),
        *("--swap-attention --recompute-num-layers 2", "--reset-attention-mask --reset-position-ids"),
        *2 * ("--schedules-method dualpipev",),
        f"{_FULL} block --recompute-num-layers 1 --recompute-in-advance",
        f"{_FULL} block --recompute-num-layers 3 --enable-recompute-layers-per-pp-rank",
        "--use-ascend-coc --coc-parallel-num 2 --transformer-impl local",
        "--context-parallel-size 4 --context-parallel-algo hybrid_cp_algo --ulysses-degree-in-cp 2",
        "--context-parallel-size 4 --context-parallel-algo megatron_cp_algo --cp-window-size 2",
        "--context-parallel-size 2 --context-parallel-kv-cache-policy full",
        "--position-embedding-type alibi --alibi-fusion-attn-type 2",
    ),
}
_OTHERS["llm"] = (
    *_OTHERS["mindspeed"],
    *("--sliding-window 512", "--use-global-aux-loss", "--padded-vocab-size 32004"),
    *(f"{_MLA} --recompute-mla-up-proj", f"{_MLA} --mla-mm-split --mla-up-proj-tp-overlap"),
)
_OF_EXPERTS = {
    "megatron": (
        *("--moe-token-dispatcher-type flex", "--moe-token-dispatcher-type alltoall_seq"),
        *("--moe-permute-fusion", "--moe-layer-recompute", "--moe-expert-capacity-factor 1"),
        *("--overlap-moe-expert-parallel-comm", "--overlap-moe-expert-parallel-comm --delay-wgrad-compute"),
        "--moe-grouped-gemm --moe-shared-expert-intermediate-size 256",
        "--moe-grouped-gemm --moe-shared-expert-intermediate-size 256 --moe-shared-expert-overlap",
        "--moe-grouped-gemm --fine-grained-activation-offloading --offload-modules expert_fc1 moe_act",
    ),
    "mindspeed": (
        *(
            "--moe-permute-fusion",
            "--fix-router",
            "--moe-token-dispatcher-type allgather",
            "--moe-alltoall-mc2",
        ),
        *(f"{_GEMM} --moe-fb-overlap", f"{_GEMM} --moe-fb-overlap --moe-zero-memory level0"),
        f"{_GEMM} --moe-alltoall-overlap-comm --moe-zero-memory level0 --moe-zero-memory-num-layers 3",
        f"{_GEMM} --moe-token-dispatcher-type alltoall_seq --moe-alltoall-overlap-comm",
        f"{_GEMM} --moe-token-dispatcher-type alltoall_seq --moe-tp-extend-ep",
    ),
}
_OF_EXPERTS["llm"] = (*_OF_EXPERTS["mindspeed"], *3 * ("--first-k-dense-replace 3 --moe-layer-freq 1",))


def _stages(generator, dialect, pp):
    """The layers, and some way of splitting them."""
    vpp, size = generator.choice([1, 1, 2, 3]) if pp > 1 else 1, generator.choice([1, 2, 3, 4])
    size = max(size, -(-6 // (pp * vpp)))
    count, chunk = pp * vpp * size, f"--num-layers-per-virtual-pipeline-stage {size}" * (vpp > 1)
    sizes = [max(size + generator.choice([-2, -1, 0, 0, 0, 1]), 0) for _ in range(pp * vpp)]
    listed = "|".join("t" * n for n in sizes)
    ways = 3 * [f"--num-layers {count} {chunk}"]
    if pp > 1:
        ways += [
            f"--num-layers {count} --num-virtual-stages-per-pipeline-rank {vpp}",
            f"--num-layers {count - 1} {chunk} --account-for-loss-in-pipeline-split",
            f"--num-layers {count + vpp} --decoder-first-pipeline-num-layers {(size + 1) * vpp} {chunk}",
            f"--num-layers {count} --decoder-first-pipeline-num-layers {size * vpp + 1} "
            f"--decoder-last-pipeline-num-layers {size * vpp - 1}",
            f"--num-layers {sum(sizes)} --pipeline-model-parallel-layout E{listed}L",
        ]
    if dialect != "megatron":
        ways += [f"--num-layers {count} {chunk} --noop-layers {n}" for n in (count - 1, f"0,{count - 1}")]
    if dialect == "llm" and vpp == 1 and min(sizes):
        ways += 2 * [f"--num-layers {sum(sizes)} --num-layer-list {','.join(map(str, sizes))}"]
    return generator.choice(ways)


def drawn(generator, dialect, allowed=".*"):
    """The devices and the arguments. `dialect` is megatron, mindspeed or llm.

    Only those other flags are drawn that match `allowed`.
    """
    pool, of_experts = (
        [flags for flags in each[dialect] if re.search(allowed, flags)] for each in (_OTHERS, _OF_EXPERTS)
    )

    def maybe(chance, *flags):
        return generator.choice(flags) if generator.random() < chance else ""

    pick = generator.choice
    tp, pp, cp = pick([1, 1, 2, 2, 4]), pick([1, 2, 2, 4]), pick([1, 1, 1, 2])
    methods = ("p2p", "a2a") if dialect == "megatron" else ("megatron_cp_algo", "ulysses_cp_algo")
    flags = [
        *(_BASE, _OF_DIALECT[dialect], _stages(generator, dialect, pp), maybe(0.1, "--fp16") or "--bf16"),
        f"--tensor-model-parallel-size {tp} --pipeline-model-parallel-size {pp} --context-parallel-size {cp}",
        f"--{'cp-comm-type' if dialect == 'megatron' else 'context-parallel-algo'} {pick(methods)}",
        f"--micro-batch-size {pick([1, 1, 2])} --global-batch-size {pick([48, 96, 192, 192, 192, 40])}",
        maybe(0.6, *(f"--group-query-attention --num-query-groups {groups}" for groups in (2, 4, 8))),
        *(maybe(0.85, "--disable-bias-linear"), maybe(0.85, "--sequence-parallel"), maybe(0.6, _ZERO)),
    ]
    others = generator.sample(pool, pick([1, 1, 1, 2, 2, 3]))
    if not any("--recompute-" in each and "-norm" not in each for each in others):
        flags.append(maybe(0.4, *(f"{_FULL} {how} --recompute-num-layers 1" for how in ("uniform", "block"))))
    if generator.random() < 0.45:
        flags.append(f"--num-experts 8 {_ALL_TO_ALL} --expert-model-parallel-size {pick([1, 2, 2, 4])}")
        flags += [maybe(0.5, "--expert-tensor-parallel-size 1"), maybe(0.8, *of_experts)]
    args = Arguments(shlex.split(" ".join(flags + others)))
    if args.has("step-batch-size-schedule"):
        args = args.without("global-batch-size", "rampup-batch-size")
    if args.has("multi-latent-attention"):
        args = args.without("group-query-attention", "num-query-groups")
    if (layout := args.get("pipeline-model-parallel-layout")) and args.has("mtp-num-layers"):
        args = args.with_("pipeline-model-parallel-layout", layout.replace("L", "mL"))
    return max(tp * pp * args.number("context-parallel-size"), pick([8, 16, 32])), args.words


def offered(job, count, generator):
    """Some of the fastest layouts, and others with any split, savers and count of recomputed layers."""
    space, layers = Space(job), job.workload.model.num_layers
    if not space.count:
        return []
    found = list(shortlist(Estimator(job.hardware, job.workload.dtype), space, max(count // 4, 1)))
    for layout in space.take(np.array([generator.randrange(space.count) for _ in range(count - len(found))])):
        first, last = generator.choice(splits(layers, layout.pp, layout.vpp).tolist())
        other = layout.replace(first_stage_layers=first or None, last_stage_layers=last or None)
        if generator.random() < 0.5 and not broken_limits(job.limits, job.workload, other):
            layout = other
        if layout.recompute == "full" and (size := layers // (layout.pp * layout.vpp)) > 1:
            layout = layout.replace(recompute_num_layers=generator.randrange(size) or None)
        ways = Layouts.of([layout] * len(space.saver_sets)).with_(**space.saver_sets.columns)
        ways = ways.take(keeps_to(space.late_rules, job.workload, ways))
        found += [ways[generator.randrange(len(ways))]] if len(ways) else []
    return found


class Comparison:
    """`refusal(devices, words, variables)` is the framework's verdict: why it would not start, or nothing.

    Without one, layouts are only read back.
    """

    def __init__(self, dialect, refusal, layouts):
        self.counts, self.examples = Counter(), {}
        self._refusal, self._is_validated = refusal or (lambda *_: ""), bool(refusal)
        self._layouts, self._random = layouts, random.Random(0)
        self._hardware = PRESETS["h100" if dialect == "megatron" else "ascend-910b"]

    @property
    def faults(self):
        """The examples of what must never happen, whose kinds are in capitals."""
        return {key: example for key, example in self.examples.items() if key[0].isupper()}

    def _found(self, kind, why, example):
        self.counts[kind] += 1
        self.examples.setdefault((kind, re.sub(r"\d+", "N", why[:200])), example)

    def add_drawn(self, script, pythonpath=None):
        """With the `pythonpath` of a checkout, raysearch knows the release."""
        devices, words = script
        is_fsdp = any("fsdp" in word for word in words)
        variables = [f"CUDA_DEVICE_MAX_CONNECTIONS={8 if is_fsdp else 1}", f"PYTHONPATH={pythonpath or ''}"]
        variables.append("NVTE_CPU_OFFLOAD_V1=1")
        name = shlex.join(words[len(_BASE.split()) :])
        try:
            command = ["torchrun", "--nproc_per_node", str(devices), "pretrain_gpt.py", *words]
            request, _ = read_request(command, {"env": variables})
        except InputError:
            self.counts["scripts that are not read"] += 1
        else:
            self.add(request, f"{devices} devices, {name}", knows_release=bool(pythonpath))

    def add(self, request, name, devices=None, knows_release=True):
        job, launch = job_to_plan(request, self._hardware, devices or request.devices[0]), request.launch
        theirs = self._refusal(job.devices, launch.args, launch.variables)
        args, version = Arguments(launch.args, launch.unknowns), version_of(launch, job.framework)
        ours = why_refused(args, job.workload, job.devices, version)
        self.counts["scripts that it refuses" if theirs else "scripts that it accepts"] += 1
        if ours and not theirs and self._is_validated:
            kind = "refused later" if _CHECKED_IN_THE_LAYERS.search(ours) else "WRONGLY CALLED ILLEGAL"
            self._found(kind, ours, name)
        if theirs and (not knows_release or re.search("unrecognized arguments|invalid choice", theirs)):
            return
        lines = [
            (layout, args_for(launch, job.framework, job.workload, layout))
            for layout in offered(job, self._layouts, self._random)
        ]
        verdicts = [self._refusal(job.devices, words, variables_for(launch, x)) for x, words in lines]
        if theirs and all(verdicts):
            # Its other flags clash with each other, or this release lacks one.
            self._found("refused in any layout", (*verdicts, f"none is offered. {ours}")[0], "")
            return
        if theirs and not ours:
            self._found("not noted as illegal", theirs, name)
        if not lines:
            self._found("no layout is offered", "", name)
        for (layout, words), verdict in zip(lines, verdicts, strict=True):
            trial = for_a_trial(Arguments(words), 6, real_data=False).words
            self.counts["layouts"] += 1
            if why := verdict or self._refusal(job.devices, trial, variables_for(launch, layout)):
                self._found("OFFERED AND REFUSED", why, f"{name}: {layout}")
            if why := _difference(request, job, layout, words):
                self._found("READ BACK DIFFERENTLY", why, f"{name}: {layout}")


# The validation lets these pass, and the framework refuses them as it patches or builds the layers.
_CHECKED_IN_THE_LAYERS = re.compile(
    r"need sequence parallelism|Ulysses needs|unfused attention|transformer-impl local|ring attention"
    r"|padded-vocab-size|flex dispatcher|a2a\+p2p|instances needs ZeRO-1|instances needs ep=1"
    r"|does not divide the compressed|global-aux-loss"
)


def _difference(request, job, layout, words):
    """Between what was scored, and what a script with these words is read as."""
    launch = request.launch
    given = {
        "env": launch.variables | {"WORLD_SIZE": str(job.devices)},
        "vocab_size": job.workload.model.vocab_size,
    }
    fields, _ = read_script(["torchrun", "--nproc_per_node", str(job.devices), *launch.entry, *words], given)
    kept = {name: fields[name] for name in ("model", "dtype", "seq_length", "global_batch_size")}
    again = request.model_copy(update=kept | {"launch": launch.replace(args=words)})
    again_job = job_to_plan(again, job.hardware, job.devices)
    read, notes = own_layout(again, again_job)
    if read != layout:
        return f"as {read}. {' '.join(notes)}"
    estimator = Estimator(job.hardware, job.workload.dtype)
    scored, launched = (estimator.estimate(each.workload, layout) for each in (job, again_job))
    for name in ("step_time_s", "peak_allocated_gib"):
        if not math.isclose(getattr(scored, name), getattr(launched, name), rel_tol=1e-9):
            return f"{name} is {getattr(launched, name):.4f}, not {getattr(scored, name):.4f}"
    return None
