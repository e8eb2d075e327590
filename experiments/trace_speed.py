"""`raysearch trace` beside msprof-analyze's timeline loader and HolisticTraceAnalysis.

    python experiments/trace_speed.py DATA/profiles PEERS_PYTHON [--megabytes 100 1000]

PEERS_PYTHON has those two installed. Large traces are real ones repeated, with new times, ids and step
numbers. Each tool is a whole process; the figures are its CPU time and its peak resident memory.
"""

import argparse
import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
from decimal import Decimal
from pathlib import Path

import msgspec

MSPROF = """
import sys
from msprof_analyze.advisor.dataset.timeline_event_dataset import ScheduleAnalysisDataset
assert ScheduleAnalysisDataset(sys.argv[1], {}).dataset_len
"""
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
table = analysis.get_temporal_breakdown(visualize=False)
print(table.to_json(orient="records"))
"""


def shifted(event: dict, copy: int, span_us: int) -> dict:
    event, ids = dict(event), 10**7 * copy
    if "ts" in event:
        event["ts"] = type(event["ts"])(Decimal(event["ts"]) + copy * span_us)
    if "id" in event:
        event["id"] += str(copy) if isinstance(event["id"], str) else 1000 * copy * span_us
    if "correlation" in event.get("args", ()):
        event["args"] = event["args"] | {"correlation": event["args"]["correlation"] + ids}
    if event.get("name", "").startswith("ProfilerStep#"):
        event["name"] = f"ProfilerStep#{int(event['name'].partition('#')[2]) + 100 * copy}"
    return event


def grow(source: Path, target: Path, megabytes: int) -> None:
    document = json.loads(
        gzip.decompress(source.read_bytes()) if source.suffix == ".gz" else source.read_bytes()
    )
    events = document.pop("traceEvents") if isinstance(document, dict) else document
    timed = [event for event in events if event["ph"] != "M"]
    times = [float(event["ts"]) + extra for event in timed for extra in (0, event.get("dur", 0))]
    span_us = int(max(times) - min(times)) + 100
    target.parent.mkdir(parents=True)
    with target.open("wb") as file:
        if wrapped := isinstance(document, dict):
            file.write(json.dumps(document, indent=1)[:-1].encode() + b', "traceEvents": ')
        file.write(msgspec.json.encode(events)[:-1])
        copy = 0
        while file.tell() < megabytes * 10**6:
            copy += 1
            batch = [shifted(event, copy, span_us) for event in timed]
            file.write(b"," + msgspec.json.encode(batch)[1:-1])
        file.write(b"]" + b"}" * wrapped)


def cost(*command: object) -> tuple[float, float, str]:
    """CPU seconds, GiB, and the output."""
    with tempfile.TemporaryFile() as out:
        # Otherwise HTA shortens each kernel to whole microseconds.
        env = os.environ | {"HTA_DISABLE_NS_ROUNDING": "1"}
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=subprocess.DEVNULL, env=env)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{command} ended with {status} at {usage.ru_maxrss / 2**20:.1f} GiB")
        out.seek(0)
        return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20, out.read().decode()


def ours(path: Path) -> tuple[float, float, str]:
    return cost(sys.executable, "-m", "raysearch", "trace", path, "--json")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("profiles", type=Path)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--megabytes", type=int, nargs="*", default=[100, 1000])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for number, source in enumerate(sorted((arguments.profiles / "kineto").rglob("*.gz"))):
            (folder := Path(scratch, str(number))).mkdir()
            shutil.copy(source, folder)
            (mine,) = json.loads(ours(folder)[2])["ranks"]
            (theirs,) = json.loads(cost(arguments.peers, "-c", HTA, folder)[2].splitlines()[-1])
            pairs = (
                f"{name} {mine[f'{name}_us']:,.0f} / {theirs[f'{name}_time(us)']:,.0f}"
                for name in ("compute", "idle")
            )
            print(f"{source.name}, ours / HTA's in us: {', '.join(pairs)}", flush=True)

    ascend = "ascend/alexnet_text_level1/rank0_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json"
    cases = (
        ("msprof-analyze", MSPROF, ascend, "rank0_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json"),
        ("HTA", HTA, "kineto/a100_rank0_of_2.json.gz", "rank0/trace.json"),
    )
    print(
        "\n| peer | MB | our s | our GiB | its s | its GiB | times faster | part of its memory |\n"
        + "|---" * 8
        + "|"
    )
    for peer, code, source, name in cases:
        for megabytes in arguments.megabytes:
            with tempfile.TemporaryDirectory() as scratch:
                grow(arguments.profiles / source, Path(scratch, name), megabytes)
                folder = Path(scratch, name.partition("/")[0])
                (our_s, our_gib, _) = ours(folder)
                (its_s, its_gib, _) = cost(arguments.peers, "-c", code, folder)
                figures = f"{our_s:.1f} | {our_gib:.2f} | {its_s:.1f} | {its_gib:.2f}"
                print(
                    f"| {peer} | {megabytes} | {figures} | {its_s / our_s:.1f} | {our_gib / its_gib:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
