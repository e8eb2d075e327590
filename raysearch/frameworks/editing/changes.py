"""What has to change in a script: the training's flags and variables, and the size of the launch."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from raysearch.frameworks.editing.reading import (
    ENVIRONMENT,
    LAUNCHER,
    TRAINING,
    WORLD_SIZE,
    Key,
    Reading,
    flag_values,
)
from raysearch.frameworks.launchers import base_name
from raysearch.frameworks.world_size import Role, options_of
from raysearch.job import Job
from raysearch.job.arguments import Arguments
from raysearch.job.launch import Launch
from raysearch.workload.features.precision import PRECISION_FLAGS, TP_OVERLAP_FLAGS


@dataclass(frozen=True)
class Change:
    key: Key
    values: tuple[str, ...] | None
    """None removes it."""
    typed: str | None = None
    """Shell text that gives the values, where they are not to be written as they are."""

    @property
    def spellings(self) -> list[str]:
        """The values for a command, for a string that is split into words, and for one that is evaluated."""
        if self.typed:
            return [self.typed]
        words = self.values or ()
        quoted, bare = shlex.join(words), " ".join(words)
        return [bare] if quoted == bare else [quoted, bare, " ".join(rf"\"{word}\"" for word in words)]

    def __str__(self) -> str:
        name, values = self.key.name, self.spellings[0]
        if self.values is None:
            return f"remove {name}"
        return (
            f"export {name}={values}" if self.key.owner == ENVIRONMENT else f"write {name} {values}".strip()
        )


def training_changes(
    reading: Reading, launch: Launch, args: Sequence[str], variables: Mapping[str, str]
) -> list[Change]:
    old, new = (flag_values(TRAINING, Arguments(words)) for words in (launch.args, args))
    if (positions := Key(TRAINING, "--max-position-embeddings")) in reading.values:
        # Where the script leaves it unknown, `launch` already has it from --seq-length.
        old[positions] = reading.values[positions]
    for key in (
        Key(TRAINING, f"--{flag}") for flag in (*PRECISION_FLAGS, *TP_OVERLAP_FLAGS, "transformer-impl")
    ):
        # `launch` has these as --precision set them.
        old.pop(key, None)
        if key in reading.values:
            old[key] = reading.values[key]
    changes = [Change(key, new.get(key)) for key in old | new if old.get(key) != new.get(key)]
    if not changes:
        # The script runs as it is, so it finds what it needs in its environment.
        return []
    exported = {name: value for name, value in variables.items() if launch.variables.get(name) != value}
    return changes + [Change(Key(ENVIRONMENT, name), (value,)) for name, value in exported.items()]


def _nodes_for(job: Job) -> tuple[int, int]:
    """How many, and the devices of each. A launcher starts as many ranks on every node."""
    most = min(job.devices, job.hardware.devices_per_node)
    per_node = next(count for count in range(most, 0, -1) if job.devices % count == 0)
    return job.devices // per_node, per_node


def size_changes(reading: Reading, job: Job) -> Iterator[Change]:
    """The header's come first, since the launcher may take its own from what Slurm tells it."""
    launcher, (nodes, per_node) = reading.reader.launch.launcher, _nodes_for(job)
    if launcher.world_size == job.devices and launcher.per_node in (None, per_node):
        return
    tool = base_name(launcher.program[-1]) if launcher.program else None
    sizes: dict[Role, int] = {"devices": job.devices, "tasks": nodes if tool else job.devices}
    if launcher.nodes != nodes:
        sizes["nodes"] = nodes
    if launcher.per_node != per_node:
        sizes |= {"devices_per_node": per_node, "devices_per_task" if tool else "tasks_per_node": per_node}
    for count in reading.reader.counts:
        if count.role in sizes and not count.lists_hosts:
            key = Key(LAUNCHER if count.tool == tool else count.tool, count.option)
            yield Change(key, (count.text_for(sizes[count.role]),))
    if WORLD_SIZE in reading.values and launcher.world_size:
        yield Change(WORLD_SIZE, (str(job.devices),))
    spelt = {count.role for count in reading.reader.counts if count.tool == tool}
    for role, options in options_of(tool or "").items():
        if role in sizes and role not in spelt:
            yield Change(Key(LAUNCHER, options.split()[0]), (str(sizes[role]),))


def rendezvous_changes(reading: Reading, job: Job) -> Iterator[Change]:
    """For a script of one node that is to run on several: each has to be told its rank and the first one."""
    values, text, launcher = reading.values, reading.reader.source.text, reading.reader.launch.launcher
    takes_a_rank = launcher.program and "deepspeed" not in launcher.program[-1]
    if not (takes_a_rank and launcher.nodes == 1 < _nodes_for(job)[0]):
        return
    if Key(LAUNCHER, "--standalone") in values:
        yield Change(Key(LAUNCHER, "--standalone"), None)
    elif Key(LAUNCHER, "--rdzv-endpoint") in values:
        return
    for option, variable, here in (
        ("--node-rank", "NODE_RANK", "0"),
        ("--master-addr", "MASTER_ADDR", "localhost"),
    ):
        key = Key(LAUNCHER, option)
        now = " ".join(values.get(key, [here]))
        is_settable = key in values and re.search(rf"\$\{{{variable}:?[-=?]", text)
        if now in (here, "127.0.0.1") and not is_settable:
            value = reading.reader.shell.supplied.get(variable) or os.environ.get(variable) or now
            yield Change(key, (value,), f"${{{variable}:-{now}}}")
