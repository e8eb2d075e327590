"""Runs a script's proxy runs and trials under the hook, as plain processes. That saves Ray's start."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from raysearch.cluster.command import Ended, RankEnd
from raysearch.cluster.pool import Pool
from raysearch.cluster.variables import device_variables
from raysearch.frameworks.failures import classify
from raysearch.job.settings import RankSettings
from raysearch.journal.records import Measurement, Setup
from raysearch.profiling.script_trainer import trainer_for
from tests.users import free_port

SETUP = Setup(device="cpu", device_name="cpu", software="", busy_devices=2)


class LocalRanks:
    pool = Pool("cpu", 1, 2)

    def follow(self, command, timeout_s):
        with tempfile.TemporaryDirectory() as folder:
            for name, content in command.files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            env = os.environ | dict(command.variables) | device_variables("cpu", on_one_node=True)
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "LOCAL_WORLD_SIZE": "2"}
            env |= {"RAYSEARCH_SCRATCH": folder, "XDG_CACHE_HOME": folder}
            started = [self._start(command, env, Path(folder, str(rank)), rank) for rank in range(2)]
            try:
                exits = [process.wait(timeout_s) for process in started]
            finally:
                for process in started:
                    process.kill()
            read = [[Path(folder, f"{n}.{end}").read_text() for end in ("events", "log")] for n in range(2)]
        ranks = [RankEnd(exits[n], tuple(lines.splitlines()), log) for n, (lines, log) in enumerate(read)]
        diagnosis = any(exits) and classify(
            {n: log for n, (_, log) in enumerate(read)}, dict(enumerate(exits))
        )
        yield Ended(tuple(ranks), diagnosis.failure() if diagnosis else None, {})

    def _start(self, command, env, stem, rank):
        with stem.with_suffix(".events").open("w") as pipe, stem.with_suffix(".log").open("w") as log:
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "RAYSEARCH_EVENTS_FD": str(pipe.fileno())}
            streams = {"stdout": log, "stderr": log, "pass_fds": [pipe.fileno()]}
            argv = [sys.executable, *command.argv[1:]]
            return subprocess.Popen(argv, env=env | place, cwd=command.directory, **streams)


def measured(request, job, probe, purpose="proxy run"):
    outcome, _ = trainer_for(request.part(RankSettings), job).train(LocalRanks(), probe, 0, 1, purpose)
    return Measurement(setup=SETUP, probe=probe, outcome=outcome)
