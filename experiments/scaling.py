"""Profiling time against the number of nodes.

    python experiments/scaling.py [waiting] [real] [--nodes 16 4]

waiting: 1 to 16 logical nodes on this machine, whose ranks sleep in place of each probe. It measures
         only the scheduling, from the first request for a node until the last is given back.
real:    the example's operator probes, really computed, on 1 and on 2 CPU devices.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

PROBE_S = 0.5
PROBES = 1280
NODES = (16, 8, 4, 2, 1)


def waiting_rank() -> None:
    from raysearch.worker.protocol import Task

    events = os.fdopen(int(os.environ["RAYSEARCH_EVENTS_FD"]), "w", buffering=1)
    setup = {"device": "cpu", "device_name": "waiting", "software": "none", "busy_devices": 1}
    print(json.dumps({"event": "ready", "setup": setup, "memory_gib": 1}), file=events)
    for line in sys.stdin:
        for index in range(len(Task.from_line(line).work)):
            time.sleep(PROBE_S)
            outcome = {"kind": "operator", "forward_s": PROBE_S, "backward_s": 0}
            print(json.dumps({"event": "measured", "probe_index": index, "outcome": outcome}), file=events)
        print(json.dumps({"event": "done"}), file=events)


def profile(pool, probes, prior, ranks) -> tuple[float, float]:
    """Seconds with the start of the ranks, and without."""
    from rich.console import Console

    from raysearch.cluster.metrics import Metrics
    from raysearch.journal.store import open_journal
    from raysearch.profiling.probes import Probes
    from raysearch.profiling.profiler import profiler_on
    from raysearch.profiling.recorder import Recorder
    from raysearch.profiling.trainer import Trainer
    from raysearch.progress import Progress

    with tempfile.TemporaryDirectory() as scratch, open_journal(scratch) as journal:
        start = time.perf_counter()
        recorder = Recorder(journal, Progress(Console(quiet=True)), Metrics("scaling"))
        with profiler_on(pool, recorder, ranks) as profiler:
            ready = time.perf_counter()
            profiler.run(Probes(probes, (), ()), prior, Trainer(ranks, None))
        end = time.perf_counter()
        if sum(m.settled for m in journal.on(profiler.device.setup)) != len(probes):
            raise SystemExit("some probes were not measured")
    return end - start, end - ready


def waiting(node_counts: list[int]) -> None:
    import ray
    from ray.cluster_utils import Cluster

    from raysearch.cluster.command import NODES_PYTHON, Command
    from raysearch.cluster.pool import find_pool
    from raysearch.cluster.start import environment, loopback_variables
    from raysearch.cost.estimator import Estimator
    from raysearch.job.presets import PRESETS
    from raysearch.journal.records import OperatorProbe

    probes = [OperatorProbe(op="stream", shape=(size + 1,), dtype="fp32") for size in range(PROBES)]
    program = Command((NODES_PYTHON, str(Path(__file__).resolve())))
    prior = Estimator(PRESETS["cpu"], "fp32")
    print(f"{PROBES} probes of {PROBE_S} s. Ideal is their sum over the nodes.\n")
    print("| nodes | seconds | of ideal | of ideal, once the ranks are up |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as home, environment(loopback_variables(Path(home))):
        cluster = Cluster()
        small = {"include_dashboard": False, "object_store_memory": 10**8}
        try:
            cluster.add_node(num_cpus=0, **small)
            ray.init(cluster.address, log_to_driver=False, logging_level="error")
            for nodes in sorted(node_counts, reverse=True):
                while len(cluster.worker_nodes) < nodes:
                    cluster.add_node(num_cpus=1, **small)
                while len(cluster.worker_nodes) > nodes:
                    cluster.remove_node(next(iter(cluster.worker_nodes)))
                # Each node's own agents take a while to load, on the cores that all the nodes share.
                time.sleep(2 * nodes)
                total_s, warm_s = profile(find_pool("cpu", 300).trimmed(nodes, None), probes, prior, program)
                ideal_s = PROBES * PROBE_S / nodes
                print(
                    f"| {nodes} | {total_s:.0f} | {ideal_s / total_s:.0%} | {ideal_s / warm_s:.0%} |",
                    flush=True,
                )
        finally:
            ray.shutdown()
            cluster.shutdown()


def real() -> None:
    from raysearch.cluster.pool import find_pool
    from raysearch.cluster.rank_code import warm_ranks
    from raysearch.cluster.start import ray_session
    from raysearch.cost.estimator import Estimator
    from raysearch.inputs.jobs import job_to_run
    from raysearch.inputs.request import default_input, read_request
    from raysearch.job.presets import PRESETS
    from raysearch.profiling.probes import choose_probes
    from raysearch.search.capacity import likely_layouts
    from raysearch.space.legal import Space

    job, _ = job_to_run(read_request(default_input()[0], {})[0], PRESETS["cpu"], 2)
    prior = Estimator(job.hardware, job.workload.dtype)
    with ray_session():
        pool = find_pool("cpu", 300)
        probes = choose_probes(
            prior, job, likely_layouts(prior, Space(job)), pool.trimmed(2, None), job.hardware.memory_gib
        ).operators
        times_s = [
            profile(pool.trimmed(devices, None), probes, prior, warm_ranks()) for devices in (1, 2, 2, 1)
        ]
    for index, words in enumerate(("with the start of the ranks", "once the ranks are up")):
        one, two, two_again, one_again = (each[index] for each in times_s)
        print(f"{len(probes)} probes, 1 to 2 devices, {words}: {(one + one_again) / (two + two_again):.2f}")


if __name__ == "__main__":
    if "RAYSEARCH_EVENTS_FD" in os.environ:
        waiting_rank()
    else:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        parser = argparse.ArgumentParser(
            description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        parser.add_argument("parts", nargs="*")
        parser.add_argument("--nodes", type=int, nargs="+", default=NODES, help="for `waiting`")
        arguments = parser.parse_args()
        for part in arguments.parts or ("waiting", "real"):
            {"waiting": lambda: waiting(arguments.nodes), "real": real}[part]()
