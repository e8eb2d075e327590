"""How much more than its live tensors torch_npu's allocator needs, with and without expandable segments.

    RAYSEARCH_MINDSPEED=FOLDER python -m experiments.npu_fragmentation [MODEL ...]

Each layout trains on the null CANN, as in npu_memory.py, and its allocations are recorded. They are then
played back on one stream under ever lower limits. Near a limit the allocator frees its cache and tries again,
so the least limit that works is below what it reserves when it has room. Routing is even and lengths are
equal, so real jobs fragment more.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from experiments.npu_memory import MODELS, RING, SP, ULYSSES, ZERO, allocator_peak_bytes, cases
from raysearch.job import GIB
from raysearch.job.arguments import Arguments
from tests.mindspeed import MindSpeed

_LLAMA, _QWEN, _QWEN_MOE = (MODELS[name][0] for name in ("llama-3-8b", "qwen2.5-14b", "qwen3-30b-a3b"))
_MIXTRAL = MODELS["mixtral-8x7b"][0].replace("--moe-grouped-gemm", "").replace("alltoall_seq", "allgather")
_RING = "--attention-mask-type general --cp-window-size 2 --use-fused-ring-attention-update"
CASES = {
    "pipeline": (f"{_LLAMA} --num-layers 16 --seq-length 8192", [{"tp": 2, **SP, "pp": 2, **ZERO}]),
    "ring": (_QWEN, [{"tp": 2, **SP, **RING, **ZERO}]),
    "all-gather": (_MIXTRAL, [{"tp": 4, **SP, **ULYSSES, "ep": 2, "expert_tp": 4, **ZERO}]),
    "recompute": (_LLAMA, [{"recompute": "full", "micro_batch_size": 2, **ZERO}]),
    "experts": (f"{_QWEN_MOE} --num-layers 8", [{"ep": 8, "micro_batch_size": 2, **ZERO}]),
    "interleaved": (
        f"{_LLAMA} --num-layers 16 --vocab-size 31999",
        [{"tp": 2, **SP, "pp": 4, "vpp": 2, "micro_batch_size": 2, **ZERO}],
    ),
    "general mask": (
        f"{_LLAMA} --num-layers 4 --vocab-size 31999 {_RING}",
        [{"tp": 2, **SP, **RING, "cp": 4, **ZERO}],
    ),
}
_RECORD = """
def _take_peak_bytes(self):
    import pickle
    with open({path!r}, "wb") as file:
        pickle.dump(self.api.memory._snapshot()["device_traces"][0], file)
    return Meter.take_peak_bytes(self)

NpuMeter.start = lambda self: self.api.memory._record_memory_history(context=None, stacks="python")
NpuMeter.take_peak_bytes = _take_peak_bytes
"""
_PLAY_BACK = """
import pickle, sys, torch, torch_npu
events, npu = pickle.load(open(sys.argv[1], "rb")), torch.npu
npu.set_device(0)
total = npu.get_device_properties(0).total_memory

def runs_within(limit):
    npu.empty_cache()
    npu.set_per_process_memory_fraction(min(1.0, limit / total))
    live = {}
    try:
        for event in events:
            if event["action"] == "alloc":
                # The allocator pads each request by 32 bytes.
                live[event["addr"]] = torch.empty(max(event["size"] - 32, 1), dtype=torch.uint8, device="npu")
            elif event["action"] == "free_completed":
                live.pop(event["addr"], None)
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        return False
    return True

assert runs_within(total)
allocated, reserved = low, high = npu.max_memory_allocated(), npu.max_memory_reserved()
while high - low > 0.004 * allocated:
    middle = (low + high) / 2
    low, high = (low, middle) if runs_within(middle) else (middle, high)
print(f"{reserved / allocated - 1:.1%} | {high / allocated - 1:.1%}")
"""


def played_back(stack: MindSpeed, trace: Path, expandable: bool) -> str:
    command = shlex.join([str(stack.python), "-c", _PLAY_BACK, str(trace)])
    variables = os.environ | {"PYTORCH_NPU_ALLOC_CONF": f"expandable_segments:{expandable}"}
    output = subprocess.check_output(["bash", "-c", f"{stack.setup}; {command}"], env=variables, text=True)
    return output.splitlines()[-1]


def main(names: list[str]) -> None:
    MODELS.update(CASES)
    print("| Case | Allocated GiB | Expandable: reserves | needs | Fixed: reserves | needs |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        stack, trace = MindSpeed(Path(folder)), Path(folder, "trace")
        for name in names or CASES:
            ((layout, args, _),) = cases(stack, name, Path(folder))
            batch = 2 * layout.pp * layout.dp * layout.micro_batch_size
            args = Arguments(args).updated({"global-batch-size": batch}).words
            peak = allocator_peak_bytes(stack, args, 8, _RECORD.format(path=str(trace)))
            found = " | ".join(played_back(stack, trace, expandable) for expandable in (True, False))
            print(f"| {name} | {peak / GIB:.1f} | {found} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
