"""Which nodes a cluster has, and which its autoscaler could add."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml

# Ray's own default for a cluster file without max_workers.
_DEFAULT_MAX_WORKERS = 2


@dataclass(frozen=True)
class NodeType:
    resources: Mapping[str, float]
    most: int


@dataclass(frozen=True)
class Autoscaler:
    node_types: tuple[NodeType, ...] = ()
    max_workers: int = 0
    hidden: bool = False
    """KubeRay's, whose node types a job cannot read."""

    @property
    def grows(self) -> bool:
        return self.hidden or bool(self.node_types)


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def find_autoscaler() -> Autoscaler:
    """Ray does not tell a job its node types, so they are read from its autoscaler's own file."""
    with suppress(OSError, yaml.YAMLError, AttributeError, TypeError, ValueError):
        if path := _autoscalers_file():
            return read_autoscaler(yaml.safe_load(path.read_text(encoding="utf-8")))
    return Autoscaler(hidden=any(name.startswith("KUBERAY_") for name in os.environ))


def read_autoscaler(config: Mapping[str, Any]) -> Autoscaler:
    limit = int(config.get("max_workers", _DEFAULT_MAX_WORKERS))
    types = [
        NodeType({name: float(n) for name, n in each.get("resources", {}).items()}, int(most))
        for name, each in config.get("available_node_types", {}).items()
        if (most := each.get("max_workers", 0 if name == config.get("head_node_type") else limit))
    ]
    return Autoscaler(tuple(types), limit)


def _autoscalers_file() -> Path | None:
    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline"]):
        flags = dict(word.partition("=")[::2] for word in process.info["cmdline"] or ())
        file, address = flags.get("--autoscaling-config"), flags.get("--gcs-address", "")
        if file and address.endswith(f":{port}"):
            with suppress(psutil.Error):
                return Path(process.cwd(), Path(file).expanduser())
    return None
