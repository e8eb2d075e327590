"""The hook around small programs that are not Megatron's, each one rank in a process of its own."""

import ast
import json
import os
import subprocess
import sys

import pytest

from raysearch.frameworks.hook import START, hook_files, report_of
from raysearch.job import Layout
from raysearch.journal.records import TrainingProbe
from tests.models import LLAMA, workload

PROBE = TrainingProbe(workload=workload(LLAMA, 32, 8), layout=Layout(), devices_per_node=1)
LINE = (
    "print(f' iteration {n}/99 | elapsed time per iteration (ms): {n}.0 | global batch size: BATCH | "
    "lm loss: 2.5 |')"
)


def hooked(folder, code):
    settings = {"world_size": 1, "device": "cpu", "limit_bytes": None, "warm_up": 2}
    settings |= {"steps": 5, "exit_interval": 5, "profile_ranks": [], "profile_steps": [0, 0], "watch": []}
    for name, content in (hook_files() | {"settings.json": json.dumps(settings).encode()}).items():
        (folder / "hook" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "hook" / name).write_bytes(content)
    (folder / "train.py").write_text(f"{code}\nopen('saved', 'w')")
    with (folder / "events").open("w") as pipe:
        env = os.environ | {
            "RANK": "0",
            "LOCAL_RANK": "0",
            "LOCAL_WORLD_SIZE": "1",
            "XDG_CACHE_HOME": str(folder),
        }
        env |= {"RAYSEARCH_SCRATCH": str(folder), "RAYSEARCH_EVENTS_FD": str(pipe.fileno())}
        command = [sys.executable, "-u", "-c", START, "train.py"]
        subprocess.run(command, env=env, cwd=folder, pass_fds=[pipe.fileno()], check=True, timeout=120)
    assert not (folder / "saved").exists()
    return report_of(PROBE, [(folder / "events").read_text().splitlines()], {})


def test_a_loop_of_the_users_own_is_timed_by_its_optimizer_and_ended_before_it_saves(tmp_path):
    code = f"""
import torch
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
weight = torch.zeros(2**20, requires_grad=True)
optimizer = torch.optim.SGD([weight], 0.1)
for n in range(1, 99):
    weight.sum().backward()
    optimizer.step()
    {LINE.replace("BATCH", "8")}
"""
    report = hooked(tmp_path, code)
    assert len(report.step_times_s) == 3 and report.losses == (2.5,) * 5
    assert report.peak_bytes[0] == pytest.approx(8 * 2**20, rel=0.01)


def test_the_log_is_the_fallback(tmp_path):
    report = hooked(tmp_path, f"for n in range(1, 99): {LINE.replace('BATCH', '8')}")
    assert report.step_times_s == (0.003, 0.004, 0.005, 0.006) and report.peak_bytes == (0,)


def test_a_program_that_changes_the_global_batch_fails(tmp_path):
    failure = hooked(tmp_path, f"for n in range(1, 99): {LINE.replace('BATCH', '16')}")
    assert failure.cause == "it trained on a global batch of 16, and not 8"


def test_the_hook_is_old_python_and_needs_only_torch_and_the_training_code():
    imported = set()
    for source in hook_files().values():
        for node in ast.walk(ast.parse(source, feature_version=(3, 8))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module)
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {
        "torch",
        "torch_npu",
        "megatron",
    }
