"""How fast the scorer is beside llm-analysis, and `plan` beside earlier commits."""

import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from raysearch.cost.estimator import Estimator
from raysearch.job import FrameworkOptions, Job, Layout, Model, Workload
from raysearch.job.presets import PRESETS
from raysearch.space.legal import Space

GPT3 = Model(
    num_layers=96,
    hidden_size=12288,
    num_attention_heads=96,
    ffn_hidden_size=49152,
    vocab_size=50257,
    activation="gelu",
    norm="layer",
    learned_positions=2048,
    tied_embeddings=True,
    linear_bias=True,
)
STACK = FrameworkOptions(fused_kernels=True, overlap_grad_reduce=True, overlap_param_gather=True)
WORKLOAD = Workload(model=GPT3, seq_length=2048, global_batch_size=1536, dtype="bf16", stack=STACK)
JOB = Job(name="gpt3", workload=WORKLOAD, devices=1024, hardware=PRESETS["a100"])
REPOSITORY, FIRST_RELEASE = Path(__file__).resolve().parents[2], "1b08df2"
WITHOUT_SAVERS = "1462ede"
"""The last commit whose search had none."""
PEER_LAYOUTS = 2000
ROUNDS, SCORING_ROUNDS = 5, 15


def _peer_rate(layouts: list[Layout]) -> float:
    from llm_analysis import analysis, config

    logging.disable(logging.CRITICAL)
    model = config.get_model_config_by_name("megatron-lm-175b")
    gpu = config.get_gpu_config_by_name("a100-sxm-80gb")
    dtype = config.get_dtype_config_by_name("w16a16e16")
    modes = list(analysis.ActivationRecomputation)
    start = time.process_time()
    for x in layouts:
        degrees = config.ParallelismConfig(x.tp, x.pp, x.dp, sp_size=x.tp if x.sequence_parallel else 1)
        # It raises when a layout does not fit, so only layouts that it answers in full are given to it.
        analysis.LLMAnalysis(model, gpu, dtype, degrees).training(
            batch_size_per_gpu=x.micro_batch_size,
            global_batch_size=WORKLOAD.global_batch_size,
            seq_len=WORKLOAD.seq_length,
            activation_recomputation=modes[-1] if x.recompute == "full" else modes[x.recompute != "none"],
            ds_zero=analysis.DSZeRO(x.zero_stage),
        )
    return len(layouts) / (time.process_time() - start)


def _answerable(layouts: list[Layout]) -> list[Layout]:
    def answers(layout: Layout) -> bool:
        try:
            return bool(_peer_rate([layout]))
        except (AssertionError, ValueError):
            return False

    return list(filter(answers, layouts))


def scoring_rates() -> dict[str, float]:
    """Layouts per CPU-second, as medians of alternating rounds. Ours includes the fit of the preset."""
    space = Space(JOB).layouts()
    plain = space.take(
        (space.cp == 1) & (space.vpp == 1) & (space.first_stage_layers == 0) & (space.tp_overlap == 0)
    )
    answerable = _answerable(list(plain))
    sample = [answerable[i] for i in np.random.default_rng(0).integers(len(answerable), size=PEER_LAYOUTS)]
    ours, theirs = [], []
    for _ in range(SCORING_ROUNDS):
        start = time.process_time()
        Estimator(JOB.hardware, WORKLOAD.dtype).score(WORKLOAD, space)
        ours.append(len(space) / (time.process_time() - start))
        theirs.append(_peer_rate(sample))
    return {"layouts": len(space), "raysearch": np.median(ours), "llm-analysis": np.median(theirs)}


def _plan(code: Path, words: list[str], with_work_dir: bool) -> tuple[int, float, float]:
    """Legal layouts, and the wall seconds and peak resident GiB of the whole command."""
    with tempfile.TemporaryDirectory() as work_dir:
        command = [sys.executable, "-m", "raysearch", "plan", *words]
        command += ["--work-dir", work_dir] if with_work_dir else []
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
        start = time.perf_counter()
        # Python takes the package in the current directory before any that is installed.
        with subprocess.Popen(command, cwd=code, env=env, stdout=subprocess.PIPE) as process:
            output = process.stdout.read()
            usage = os.wait4(process.pid, 0)[2]
            process.returncode = 0
        return json.loads(output)["space"]["legal"], time.perf_counter() - start, usage.ru_maxrss / 2**20


def deepseek(config: Path, devices: int, global_batch_size: int) -> list[str]:
    flags = f"--devices {devices} --global-batch-size {global_batch_size} --seq-length 4096 --hardware h100"
    return [str(config.resolve()), *flags.split()]


def plan_cost(job: list[str], with_work_dir: bool = False, commit: str = FIRST_RELEASE) -> dict[str, float]:
    """Medians of rounds in which this code and that commit take turns."""
    words = [*job, "--json"]
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", commit], cwd=REPOSITORY)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        rounds = [
            [_plan(code, words, with_work_dir) for code in (REPOSITORY, Path(old))] for _ in range(1 + ROUNDS)
        ]
    # The first round compiles the code.
    ours, theirs = np.array(rounds[1:]).transpose(1, 2, 0)
    return {
        "legal layouts": int(ours[0, 0]),
        "seconds": np.median(ours[1]),
        f"times faster than {commit}": np.median(theirs[1] / ours[1]),
        "GiB": np.median(ours[2]),
        f"{commit}'s GiB": np.median(theirs[2]),
    }
