"""Validation on four logical nodes, against the same trials one after another.

    python experiments/parallel_trials.py [--trials 4] [--seconds 60]

Each rank waits in place of training, so this measures only Tune, the actors and the choosing of layouts.
There is no play-off, so that both sides make the same number of runs.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

NODES = 4
SETUP = {"device": "cpu", "device_name": "waiting", "software": "none", "busy_devices": 1}


def waiting_rank(seconds: float) -> None:
    from raysearch.worker.protocol import Task

    events = os.fdopen(int(os.environ["RAYSEARCH_EVENTS_FD"]), "w", buffering=1)
    print(json.dumps({"event": "ready", "setup": SETUP, "memory_gib": 8}), file=events)
    for line in sys.stdin:
        (training,) = Task.from_line(line).work
        time.sleep(seconds)
        step_s = 0.02 * (1 + training.micro_batches)
        report = {"kind": "training", "step_times_s": [step_s] * 3, "peak_bytes": [0], "flops": [0]}
        report |= {"losses": [1], "grad_norms": [1]}
        print(json.dumps({"event": "measured", "probe_index": 0, "outcome": report}), file=events)
        print(json.dumps({"event": "done"}), file=events)


def validation_s(at_once: int, trials: int, seconds: float) -> float:
    from rich.console import Console

    from raysearch.cluster.command import NODES_PYTHON, Command
    from raysearch.cluster.metrics import Metrics
    from raysearch.cluster.pool import find_pool
    from raysearch.inputs.jobs import job_to_run
    from raysearch.inputs.request import default_input, read_request
    from raysearch.job.presets import PRESETS
    from raysearch.journal.messages import Ready
    from raysearch.journal.store import open_journal
    from raysearch.profiling.recorder import Recorder
    from raysearch.profiling.trainer import Trainer
    from raysearch.progress import Progress
    from raysearch.search.guide import fit_predictors
    from raysearch.search.tuning import tune_layouts
    from raysearch.space.legal import Space

    job, _ = job_to_run(read_request(default_input()[0], {})[0], PRESETS["cpu"], 1)
    guide, device = fit_predictors(Space(job), [], None, None), Ready(setup=SETUP, memory_gib=8)
    guide.stop_below = 0
    trainer = Trainer(Command((NODES_PYTHON, str(Path(__file__).resolve()), str(seconds))), None)
    pool = find_pool("cpu", 300).trimmed(1, None).with_copies(at_once)
    with tempfile.TemporaryDirectory() as scratch, open_journal(scratch) as journal:
        start = time.perf_counter()
        recorder = Recorder(journal, Progress(Console(quiet=True)), Metrics("parallel trials"))
        tune_layouts(guide, trials, pool, device, trainer, recorder, play_off=False)
        if (runs := sum(run.settled for run in journal.on(device.setup))) != trials or pool.copies != at_once:
            raise SystemExit(f"{runs} runs were made, {pool.copies} at a time")
        return time.perf_counter() - start


def main() -> None:
    import ray
    from ray.cluster_utils import Cluster

    from raysearch.cluster.start import environment, loopback_variables

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--trials", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, environment(loopback_variables(Path(home))):
        cluster, small = Cluster(), {"include_dashboard": False, "object_store_memory": 10**8}
        try:
            for cpus in (0, *[1] * NODES):
                cluster.add_node(num_cpus=cpus, **small)
            ray.init(cluster.address, log_to_driver=False, logging_level="error")
            # Each node's own agents take a while to load, on the cores that all the nodes share.
            time.sleep(2 * NODES)
            parallel_s, serial_s = (validation_s(n, options.trials, options.seconds) for n in (NODES, 1))
        finally:
            ray.shutdown()
            cluster.shutdown()
    print(f"{options.trials} trials of {options.seconds:g} s: {parallel_s:.0f} s against {serial_s:.0f} s")
    print(f"of the serial time: {parallel_s / serial_s:.2f}")


if __name__ == "__main__":
    if "RAYSEARCH_EVENTS_FD" in os.environ:
        waiting_rank(float(sys.argv[1]))
    else:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        main()
