"""What a script's owner gets back: best.sh, the flags that differ, and a checkpoint warning."""

import json

from raysearch.frameworks.editing.best_sh import CPU_ADAPTER, NAME, best_sh
from raysearch.frameworks.editing.command import NEXT_LINE, by_flag
from raysearch.frameworks.hook import PACKAGE, hook_files
from raysearch.frameworks.mm_model import MODEL_FILE, mm_model
from raysearch.frameworks.own_layout import as_searched
from raysearch.frameworks.rewrite import args_for
from raysearch.frameworks.secrets import masked
from raysearch.job import Layout
from raysearch.job.arguments import Arguments
from raysearch.job.launch import Launch
from raysearch.journal.result import Candidate, Result, Script

_SITECUSTOMIZE = f"""import os

from {PACKAGE}.hook.on_cpu import as_sitecustomize

as_sitecustomize(os.path.dirname(__file__))
"""
_WEIGHTS: tuple[str, ...] = ("tp", "pp", "vpp", "ep", "etp", "first_stage_layers", "last_stage_layers")
_WEIGHTS += ("encoder_pp", "encoder_tp", "encoder_layers", "language_layers")
_OPTIMIZER = ("dp", "cp", "zero_stage", "reuse_fp32_param")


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
    warning = _checkpoint_warning(launch, result)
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


def _checkpoint_warning(launch: Launch, result: Result) -> str | None:
    job, layout, args = result.job, result.candidates[0].layout, Arguments(launch.args, launch.unknowns)
    if launch.mm_model:
        own = result.baseline.candidate.layout if result.baseline else Layout()
    else:
        own = as_searched(args, job.workload, launch.launcher.world_size or job.devices)
    weights, optimizer = (
        [name for name in names if own.setting(name) != layout.setting(name)]
        for names in (_WEIGHTS, _OPTIMIZER)
    )
    written = Arguments(args_for(launch, job.framework, job.workload, layout))
    if not weights and written.get("noop-layers") != args.get("noop-layers"):
        # They move for the sake of recompute, and a checkpoint numbers its layers with them.
        weights = ["its no-op layers"]
    if not (own.zero_stage or layout.zero_stage) or args.has("no-load-optim", "finetune"):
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
