"""What a script's owner gets back: best.sh, the flags that differ, and a checkpoint warning."""

import json
from collections.abc import Iterator

from raysearch.frameworks.editing.best_sh import CPU_ADAPTER, NAME, best_sh
from raysearch.frameworks.editing.command import NEXT_LINE, by_flag
from raysearch.frameworks.hook import PACKAGE, hook_files
from raysearch.frameworks.mm_model import MODEL_FILE, mm_model
from raysearch.frameworks.overlap_limits import overlap_notes
from raysearch.frameworks.own_layout import as_searched
from raysearch.frameworks.rewrite import args_for
from raysearch.frameworks.secrets import masked
from raysearch.frameworks.switches import real_number
from raysearch.job import Job, Layout
from raysearch.job.arguments import Arguments
from raysearch.job.launch import Launch
from raysearch.journal.result import Candidate, Result, Script
from raysearch.workload.features import LAYER_COUNTS, SAVERS

_SITECUSTOMIZE = f"""import os

from {PACKAGE}.hook.on_cpu import as_sitecustomize

as_sitecustomize(os.path.dirname(__file__))
"""
_WEIGHTS: tuple[str, ...] = ("tp", "pp", "vpp", "ep", "etp", "first_stage_layers", "last_stage_layers")
_WEIGHTS += ("encoder_pp", "encoder_tp", "encoder_layers", "language_layers", "dualpipev")
_SHARDS, _SHARDED = ("dp", "cp", "zero_stage"), "use-distributed-optimizer"
_SINCE_MINDSPEED_LLM_2 = ("moe_zero_memory", "recompute_norm", "swap_optimizer")


def handed_back(
    result: Result, launch: Launch | None, python: str | None = None
) -> tuple[Result, dict[str, bytes]]:
    """The result in the script's own flags, and the files for the work directory. `python` ran the trials."""
    job, winner, files = result.job, result.candidates[0], {}
    if job.workload.model.vision and result.has_winner:
        original = json.loads(launch.mm_model) if launch and launch.mm_model else None
        result = result.replace(mm_model=mm_model(job.workload.model, winner.layout))
        rewritten_model = mm_model(job.workload.model, winner.layout, original)
        files[MODEL_FILE] = json.dumps(rewritten_model, indent=4, ensure_ascii=False).encode() + b"\n"
    if not launch:
        return result, files

    def rewritten(candidate: Candidate) -> Candidate:
        x, args = candidate.layout, Arguments(args_for(launch, job.framework, job.workload, candidate.layout))
        args = args.updated({"tensor-model-parallel-size": x.tp, "pipeline-model-parallel-size": x.pp})
        return candidate.replace(args=tuple(masked(word, launch.secrets) for word in args.words))

    result = result.replace(
        candidates=tuple(map(rewritten, result.candidates)),
        baseline=result.baseline and result.baseline.replace(candidate=rewritten(result.baseline.candidate)),
    )
    if not result.has_winner:
        return result, {}
    own = _own_layout(launch, result)
    warning = _checkpoint_warning(launch, job, own, winner.layout)
    if not job.workload.model.vision:
        added = (*_saver_notes(job, own, winner.layout), *overlap_notes(job, own, winner.layout))
        result = result.replace(notes=(*result.notes, *added))
    if own.micro_batch_size != winner.layout.micro_batch_size and _balances_each_micro_batch(launch):
        note = (
            "the experts' balancing loss is taken over a micro-batch, so another size changes that loss a "
            f"little. To keep yours, pass --fix micro_batch_size={own.micro_batch_size}"
        )
        result = result.replace(notes=(*result.notes, note))
    new_model = MODEL_FILE in files and json.loads(files[MODEL_FILE]) != json.loads(launch.mm_model or "{}")
    old, new = (
        by_flag(args, launch)
        for args in (launch.args, args_for(launch, job.framework, job.workload, winner.layout))
    )
    if new_model:
        new = [f'--mm-model "$here/{MODEL_FILE}"' if flag.startswith("--mm-model") else flag for flag in new]
    script = Script(
        removed=tuple(flag for flag in old if flag not in new),
        added=tuple(flag for flag in new if flag not in old),
        checkpoint_warning=warning,
        command=NEXT_LINE.join(new),
    )
    if not launch.origin:
        note = (
            f"a log does not say how it was launched, so there is no {NAME}. Change the flags in your script"
        )
        return result.replace(script=script, notes=(*result.notes, note)), files
    best = best_sh(launch, job, winner.layout, new_model=new_model, python=python, warning=warning)
    script = script.replace(command=NEXT_LINE.join([best.start, *new]), diff=best.diff, by_hand=best.by_hand)
    files[NAME] = best.content
    if job.hardware.device == "cpu":
        adapter = hook_files() | {"sitecustomize.py": _SITECUSTOMIZE.encode()}
        files |= {f"{CPU_ADAPTER}/{name}": content for name, content in adapter.items()}
    return result.replace(script=script, notes=result.notes + best.notes), files


def _own_layout(launch: Launch, result: Result) -> Layout:
    """On the script's own devices, which may not be the job's."""
    if launch.mm_model:
        return result.baseline.candidate.layout if result.baseline else Layout()
    job, args = result.job, Arguments(launch.args, launch.unknowns)
    return as_searched(args, job.workload, launch.launcher.world_size or job.devices)


def _balances_each_micro_batch(launch: Launch) -> bool:
    """Losses over each sequence, or over the global batch, are the same in every layout."""
    args = Arguments(launch.args)
    if not (args.has("num-experts") and real_number(args, "moe-aux-loss-coeff", 0)):
        return False
    kinds = set(args.values("moe-router-load-balancing-type") or ["aux_loss"])
    by_group = "group_limited_greedy" in kinds and not args.has("seq-aux")
    return (by_group or bool(kinds & {"aux_loss", "pai_megatron_aux_loss"})) and not args.has(
        "use-global-aux-loss"
    )


def _saver_notes(job: Job, own: Layout, layout: Layout) -> Iterator[str]:
    """The savers that come or go unasked, and how to forbid that."""
    free = [each.name for each in SAVERS if each.name not in job.fix]
    added = [name for name in free if layout.setting(name) and not own.setting(name)]
    dropped = [name for name in free if own.setting(name) and not layout.setting(name)]
    dropped += [each.name for each in LAYER_COUNTS if each.is_tried and each.of in dropped]
    for names, what in ((added, "adds memory savers"), (dropped, "drops memory savers of yours")):
        if names:
            fixes = " ".join(f"--fix {name}={own.setting(name)}" for name in names)
            yield f"the new layout {what}. To have them as in your script, pass {fixes}"
    if recent := [f"--{name.replace('_', '-')}" for name in added if name in _SINCE_MINDSPEED_LLM_2]:
        yield f"MindSpeed-LLM before 2.0 lacks {' and '.join(recent)}"


def _checkpoint_warning(launch: Launch, job: Job, own: Layout, layout: Layout) -> str | None:
    def changes(*names: str) -> list[str]:
        return [name for name in names if own.setting(name) != layout.setting(name)]

    args = Arguments(launch.args, launch.unknowns)
    written = Arguments(args_for(launch, job.framework, job.workload, layout))
    weights = changes(*_WEIGHTS)
    if not weights and written.get("noop-layers") != args.get("noop-layers"):
        # They move for the sake of recompute, and a checkpoint numbers its layers with them.
        weights = ["its no-op layers"]
    optimizer = changes(*_SHARDS) if own.zero_stage or layout.zero_stage else []
    if not optimizer and written.has(_SHARDED) != args.has(_SHARDED):
        # A swapped optimizer brings the flag, and its kind of checkpoint, even with nothing to shard.
        optimizer = [f"--{_SHARDED}"]
    optimizer += changes("reuse_fp32_param")
    if args.has("no-load-optim", "finetune"):
        optimizer = []
    if not args.has("load", "save", "pretrained-checkpoint") or not weights + optimizer:
        return None
    changed = f"the new layout changes {', '.join(weights + optimizer)}"
    # Megatron's default format can be loaded under any layout. MindSpeed's scripts mostly use the old one.
    if args.get("ckpt-format", "torch" if job.framework == "mindspeed" else "torch_dist") == "torch_dist":
        return (
            f"{changed}. A torch_dist checkpoint needs no conversion for its weights, but its optimizer "
            "state may not load"
        )
    if not weights:
        return f"{changed}, so a checkpoint's optimizer state needs a conversion, or --no-load-optim"
    return f"{changed}, so a checkpoint of the old layout needs a conversion before it can be loaded"
