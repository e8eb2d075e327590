"""The environment of a rank process."""

from __future__ import annotations

import os
import random
import socket
import sys
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    from raysearch.job import DeviceKind

VISIBLE_DEVICES = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
# HCCL listens on one port for each device of a host, up to 32, from a base that defaults to 60000.
_HCCL_PORTS = 32
_HCCL_BASES = range(20_000, 32_000, _HCCL_PORTS)


def device_variables(kind: DeviceKind, on_one_node: bool, address: str = "") -> dict[str, str]:
    """What any command needs in order to run on this node's devices. `address` is the node's own."""
    variables: dict[str, str] = {"RAYSEARCH_DEVICE": kind}
    if "OMP_NUM_THREADS" not in os.environ or kind == "cpu":
        variables["OMP_NUM_THREADS"] = "1"
    if home := os.environ.get("RAYSEARCH_USER_HOME"):
        variables["HOME"] = home
    if on_one_node:
        loopback = "lo" if sys.platform == "linux" else "lo0"
        variables |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    elif "GLOO_SOCKET_IFNAME" not in os.environ:
        # Left alone, gloo looks up the host's name, which often gives an address that no peer can reach.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(each.address == address for each in addresses):
                variables["GLOO_SOCKET_IFNAME"] = interface
    if kind == "cpu":
        # malloc keeps freed memory, as a device's allocator does. Fresh pages would cost a fault each.
        variables |= {
            "MALLOC_MMAP_MAX_": "0",
            "MALLOC_TRIM_THRESHOLD_": str(2**40),
            "CUDA_VISIBLE_DEVICES": "",
        }
    if kind == "npu" and (visible := os.environ.get(VISIBLE_DEVICES[kind])):
        variables[VISIBLE_DEVICES[kind]] = ",".join(sorted(visible.split(","), key=int))
    return variables


def free_hccl_base(host: str) -> int:
    """The first of a run of free ports, drawn at random so that two gangs seldom race for it."""
    for base in random.SystemRandom().sample(_HCCL_BASES, len(_HCCL_BASES)):
        with suppress(OSError), ExitStack() as stack:
            for port in range(base, base + _HCCL_PORTS):
                stack.enter_context(socket.create_server((host, port)))
            return base
    raise OSError(f"Address already in use: no {_HCCL_PORTS} ports in a row are free for HCCL")
