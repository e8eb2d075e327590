"""Predicted memory against torch_npu's allocator, under MindSpeed-LLM's pretrain_gpt.py on the null CANN.

    RAYSEARCH_MINDSPEED=FOLDER python -m experiments.npu_memory [--keep FILE] [--jobs N] [MODEL ...]

CONTRIBUTING.md says what FOLDER holds. Each layout gets the flags that raysearch writes for it, and trains as
rank 0 of the job, alone. The prediction is the preset's for that rank. On the null CANN routing is even, and
kernels ask for no workspace. Each file in feature_memory adds the models of some features.
"""

import argparse
import importlib
import json
import os
import shlex
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from raysearch.cost.estimator import Estimator
from raysearch.frameworks.hook import START, events, hook_files
from raysearch.frameworks.rewrite import args_for
from raysearch.frameworks.trial_args import for_a_trial
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.layouts import completed
from raysearch.inputs.request import read_request
from raysearch.job import GIB, Layout
from raysearch.job.arguments import Arguments
from raysearch.job.layout import feature_words
from raysearch.job.layouts import Layouts
from raysearch.job.presets import PRESETS
from tests.mindspeed import EXPERTS, MindSpeed

STEPS = 3
SP, ZERO = {"sequence_parallel": True}, {"zero_stage": 1}
RING, ULYSSES = {"cp": 2, "cp_method": "ring"}, {"cp": 2, "cp_method": "ulysses"}
NO_OPS = {"pp": 2, "vpp": 2, "first_stage_layers": 2, "last_stage_layers": 2}
BLOCK = {"recompute": "full", "recompute_num_layers": 1}
# Public models' widths at fewer layers, each with its layouts of 8 devices.
MODELS = {
    "llama-3-8b": (
        "--num-layers 10 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 "
        "--num-query-groups 8 --vocab-size 128255 --seq-length 4096",
        [
            {**ZERO},
            {"tp": 2, **ZERO},
            {"tp": 4, **SP, "micro_batch_size": 2},
            {"tp": 4, **SP, "tp_overlap": True},
            {"tp": 2, **SP, **RING, **ZERO},
            {"tp": 2, **SP, **ULYSSES, **ZERO},
            {"tp": 2, **SP, "recompute": "full", "micro_batch_size": 2},
            {"tp": 2, **SP, "pp": 4, "first_stage_layers": 2, "last_stage_layers": 2},
            {"tp": 2, **SP, **NO_OPS, **BLOCK, **ZERO},
        ],
    ),
    "qwen3-30b-a3b": (
        f"{EXPERTS} --num-layers 4 --hidden-size 2048 --ffn-hidden-size 6144 --num-attention-heads 32 "
        "--num-query-groups 4 --kv-channels 128 --qk-layernorm --num-experts 128 --moe-router-topk 8 "
        "--moe-ffn-hidden-size 768 --vocab-size 151935 --seq-length 4096",
        [
            {"ep": 8, **ZERO},
            {"ep": 4, "pp": 2, **ZERO},
            {"ep": 4, "tp": 2, **SP, **ZERO},
            {"ep": 8, "recompute": "full", "micro_batch_size": 2, **ZERO},
            {"ep": 4, "pp": 2, **RING, **ZERO},
            {"ep": 4, "pp": 2, "fused_permute": True, **ZERO},
        ],
    ),
    # The description was corrected against the two above, and not against these.
    "qwen2.5-14b": (
        "--num-layers 8 --hidden-size 5120 --ffn-hidden-size 13824 --num-attention-heads 40 "
        "--num-query-groups 8 --add-qkv-bias --vocab-size 152063 --seq-length 8192",
        [
            {"tp": 4, **SP, **ZERO},
            {"tp": 2, **SP, "pp": 2, "vpp": 2, **ZERO},
            {"tp": 2, "pp": 2, **ULYSSES, **ZERO},
            {"tp": 2, **SP, "pp": 2, "recompute": "selective"},
        ],
    ),
    "mixtral-8x7b": (
        f"{EXPERTS} --num-layers 4 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 "
        "--num-query-groups 8 --moe-ffn-hidden-size 14336 --vocab-size 31999 --seq-length 4096",
        [
            {"ep": 4, **ZERO},
            {"ep": 2, "tp": 2, **SP, "pp": 2, **ZERO},
            {"ep": 4, "pp": 2, **BLOCK, "micro_batch_size": 2, **ZERO},
        ],
    ),
}


def all_models() -> dict[str, tuple[str, list[dict[str, Any]]]]:
    """These, and the `MODELS` of each file in feature_memory, whose names start with the file's."""
    found = dict(MODELS)
    for path in sorted(Path(__file__).with_name("feature_memory").glob("[!_]*.py")):
        own = getattr(importlib.import_module(f"experiments.feature_memory.{path.stem}"), "MODELS", {})
        found |= {f"{path.stem}: {name}": case for name, case in own.items()}
    return found


def allocator_peak_bytes(stack: MindSpeed, args: Sequence[str], devices: int, in_meters: str = "") -> int:
    """`in_meters` is Python that ends the hook's meters.py."""
    settings = {"world_size": devices, "device": "npu", "limit_bytes": None, "warm_up": 1, "steps": STEPS}
    settings |= {"exit_interval": STEPS, "profile_ranks": [], "profile_steps": [0, 0], "watch": []}
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as pipe:
        for name, content in (hook_files() | {"settings.json": json.dumps(settings).encode()}).items():
            Path(scratch, "hook", name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, "hook", name).write_bytes(content + in_meters.encode() * name.endswith("meters.py"))
        variables = {
            **{"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": devices, "LOCAL_WORLD_SIZE": devices},
            **{"RAYSEARCH_SCRATCH": scratch, "RAYSEARCH_EVENTS_FD": pipe.fileno(), "NULL_CANN_ALONE": 1},
            "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
            # FSDP refuses a single connection.
            "CUDA_DEVICE_MAX_CONNECTIONS": 8 if any("fsdp" in word for word in args) else 1,
            "PATH": f"{stack.python.parent}:{os.environ['PATH']}",
        }
        command = shlex.join([str(stack.python), "-c", START, "pretrain_gpt.py", *args])
        done = subprocess.run(
            ["bash", "-c", f"{stack.setup}; exec {command}"],
            env=os.environ | {name: str(value) for name, value in variables.items()},
            cwd=stack.checkout,
            pass_fds=[pipe.fileno()],
            capture_output=True,
            text=True,
            timeout=600,
        )
        if done.returncode:
            raise RuntimeError(f"{' '.join(args)}\n{done.stderr[-3000:]}")
        pipe.seek(0)
        return max(step["peak_bytes"] for step in events(pipe.readlines(), "step"))


def _layout(fields: dict[str, Any]) -> Layout:
    """A key that is no field is a searched feature."""
    others = {name: value for name, value in fields.items() if name not in Layout.model_fields}
    return Layout(**{"features": feature_words(others)} | {k: fields[k] for k in fields.keys() - others})


def cases(stack: MindSpeed, name: str, folder: Path) -> list[tuple[Layout, tuple[str, ...], float]]:
    """Each layout, its flags, and the predicted bytes of rank 0."""
    flags, layouts = MODELS.get(name) or all_models()[name]
    script = folder / "script.sh"
    text = stack.script(flags + " --max-position-embeddings 8192")
    is_latent = "--multi-latent-attention" in flags
    script.write_text(text.replace("--group-query-attention", "") if is_latent else text)
    request, _ = read_request([str(script)], {"global_batch_size": 32})
    job = job_to_plan(request, PRESETS["ascend-910b"], 8)
    workload = job.workload.replace(stack=job.workload.stack.replace(routing_spread=0))
    estimator, found = Estimator(job.hardware, workload.dtype), []
    for fields in layouts:
        layout = completed(_layout(fields), workload, job.devices)
        args = Arguments(args_for(request.launch, job.framework, workload, layout))
        peaks, *_ = estimator.peaks(estimator.costs(workload, Layouts.of([layout]), all_stages=True))
        found.append((layout, for_a_trial(args, STEPS, real_data=False).words, float(peaks[0, 0])))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[""], help="how their names start, such as `savers`")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at once")
    parser.add_argument("--keep", type=Path, help="a JSON file that keeps the allocator's peaks between runs")
    options = parser.parse_args()
    kept = json.loads(options.keep.read_text()) if options.keep and options.keep.exists() else {}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as threads:
        stack = MindSpeed(Path(folder))

        def measured(args: Sequence[str]) -> int:
            return kept.get(" ".join(args)) or allocator_peak_bytes(stack, args, 8)

        print("| Model | Layout | Predicted GiB | Allocator GiB | Error |\n|---|---|---|---|---|")
        errors = []
        for name in (name for name in all_models() if name.startswith(tuple(options.models))):
            found = cases(stack, name, Path(folder))
            peaks = threads.map(measured, [args for _, args, _ in found])
            for (layout, args, predicted), peak in zip(found, peaks, strict=True):
                errors.append(predicted / peak - 1)
                print(f"| {name} | {layout} | {predicted / GIB:.2f} | {peak / GIB:.2f} | {errors[-1]:+.1%} |")
                kept[" ".join(args)] = peak
                if options.keep:
                    options.keep.write_text(json.dumps(kept))
    sizes = list(map(abs, errors))
    print(f"{len(sizes)} layouts: median {statistics.median(sizes):.1%}, worst {max(sizes):.1%}")


if __name__ == "__main__":
    main()
