"""The environment of a rank process."""

import os
import sys
from pathlib import Path

import raysearch
from raysearch.job import DeviceKind


def rank_variables(kind: DeviceKind, on_one_node: bool) -> dict[str, str]:
    """What every rank's environment gets, beyond its place in the gang."""
    variables = {
        "RAYSEARCH_DEVICE": kind,
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
        # The NPU adapter loads torch_npu itself, and elsewhere it must not load.
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    }
    if home := os.environ.get("RAYSEARCH_USER_HOME"):
        variables["HOME"] = home
    if on_one_node:
        loopback = "lo" if sys.platform == "linux" else "lo0"
        variables |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    if kind == "cpu":
        # malloc keeps freed memory, as a device's allocator does. Fresh pages would cost a fault each.
        variables |= {
            "MALLOC_MMAP_MAX_": "0",
            "MALLOC_TRIM_THRESHOLD_": str(2**40),
            "CUDA_VISIBLE_DEVICES": "",
        }
    if kind == "npu" and (visible := os.environ.get("ASCEND_RT_VISIBLE_DEVICES")):
        variables["ASCEND_RT_VISIBLE_DEVICES"] = ",".join(sorted(visible.split(","), key=int))
    root = Path(raysearch.__file__).parent.parent
    if root.name not in ("site-packages", "dist-packages"):
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    return variables
