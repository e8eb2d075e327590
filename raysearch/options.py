"""The flags that stand for a job file's keys. Each is declared here, and a command names those it takes."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

# Importing the presets would double the time that --help takes. A test holds this list to them.
_PRESET_NAMES = (
    "cpu, a100, a800, h100, h800, h20, h200, gh200, b200, b300, gb200, gb300, ascend-910b, ascend-910c, "
    "ascend-910c-roce, ascend-950, ascend-910-9362, ascend-910-9372, ascend-910-9381, ascend-910-9382, "
    "ascend-910-9391, ascend-910-9392, ascend-910b1, ascend-910b2, ascend-910b2c, ascend-910b3, "
    "ascend-910b4, ascend-910b4-1"
)


def _option(kind: Any, metavar: str, about: str, **bounds: Any) -> Any:
    return Annotated[kind | None, Option(metavar=metavar, help=about, **bounds)]


_OPTIONS = {
    "devices": _option(str, "N", "The target world size. plan compares N,N,..."),
    "devices_per_node": _option(int, "N", "Devices in one node.", min=1),
    "hardware": _option(str, "NAME|FILE", f"{_PRESET_NAMES}, or a YAML file. plan compares NAME,NAME,..."),
    "memory_gib": _option(float, "X", "Memory of one device."),
    "seq_length": _option(int, "N", "Tokens in a sequence."),
    "global_batch_size": _option(int, "N", "Sequences in an optimizer step."),
    "dtype": _option(str, "NAME", "fp32, bf16 or fp16. [default: bf16; fp32 on a CPU]"),
    "precision": _option(str, "NAME", "Of the matrix products: fp8, mxfp8 or nvfp4. [default: the dtype]"),
    "framework": _option(str, "NAME", "megatron or mindspeed. [default: by hardware]"),
    "features": _option(list[str], "WORDS", "What else the job uses, as in 'lora packed'. Repeatable."),
    "fix": _option(list[str], "DIM=A,B", "Limit a dimension, as in tp=2,4. Repeatable."),
    "compare": _option(
        list[str], "LAYOUT", "Explain a layout such as 'tp=8 pp=2' beside the winner, or give two."
    ),
    "measured": _option(
        list[str],
        "PATH",
        "A training log or a folder of them, a run table, a work directory or a profile. Repeatable.",
    ),
    "tokens": _option(str, "N", "Tokens to train on, as in 2e12 or 2T. Gives the days."),
    "price": _option(list[str], "X", "Of a device-hour: 2.5, or h100=2.5,gb200=6. Gives the cost."),
    "validate": _option(int, "K", "At most K candidates really run. [default: 3]"),
    "budget": _option(str, "TIME", "At most this long (45m, 2h), or these device-hours (8dh)."),
    "max_nodes": _option(int, "N", "Use, and let the autoscaler add, at most N nodes."),
    "resource": _option(str, "NAME", "Ray's name for the devices. [default: NPU, GPU or CPU]"),
    "env": _option(list[str], "NAME=VALUE", "A variable of the script. Repeatable."),
    "vocab_size": _option(int, "N", "For a script whose tokenizer cannot be read."),
    "images_per_sample": _option(int, "N", "For a vision-language model. [default: 1]"),
    "image_size": _option(str, "PIXELS", "896 or 1280x720. [default: the encoder's own]"),
    "image_tokens": _option(int, "N", "Tokens of one image, in place of its size."),
    "freeze": _option(str, "PARTS", "Any of encoder,projector,language, or none."),
    "python": _option(str, "PATH", "The interpreter of every rank."),
    "setup": _option(str, "COMMAND", "Run first in every rank, as to source CANN's and NNAL's set_env.sh."),
    "check": Annotated[
        bool | None, Option("--check/--no-check", help="Check the devices quickly first. [default: check]")
    ],
    "black_box": Annotated[
        bool | None,
        Option(
            "--black-box",
            help="Tune a script by measuring alone, as is done unasked for a model with no description.",
        ),
    ],
    "confirm": _option(int, "K", "Confirm K finalists' memory with a shape-only step of megatron-core."),
    "top": _option(int, "K", "Candidates to list. [default: 10]"),
    "work_dir": _option(str, "DIR", "Where the results go: a path or a URI."),
}

ALL = tuple(_OPTIONS)
JOB = (
    "devices",
    "devices_per_node",
    "hardware",
    "memory_gib",
    "seq_length",
    "global_batch_size",
    "dtype",
    "precision",
)
PLANNING = ("tokens", "price")
MODEL = ("env", "vocab_size", "images_per_sample", "image_size", "image_tokens", "freeze")
"""What a script or a config leaves open about the model."""

Command = Callable[..., None]


def with_options(*names: str) -> Callable[[Command], Command]:
    """Shows typer these flags after a command's first argument. They arrive in its `**options`."""

    def declare(command: Command) -> Command:
        first, *own, _ = inspect.signature(command).parameters.values()
        shared = [first.replace(name=name, annotation=_OPTIONS[name], default=None) for name in names]
        command.__signature__ = inspect.Signature([first, *shared, *own])  # type: ignore[attr-defined]
        return command

    return declare
