"""What the user asked for: a job file or a model config, with the command line's flags on top."""

from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from raysearch.errors import InputError
from raysearch.inputs.model_config import NamedModel, read_model
from raysearch.inputs.text import nearest, read_yaml, validated
from raysearch.job import Dtype, Framework, Hardware, Layout, Model, Stack, Value
from raysearch.job.budget import Budget
from raysearch.job.job import Devices, GlobalBatchSize
from raysearch.job.presets import PRESETS
from raysearch.job.value import Positive, Size, Whole
from raysearch.space.fix import read_fix, read_layout, split_pair

DEFAULT_JOB_FILE = Path("raysearch.yaml")
_YAML = (".yaml", ".yml")
_LOWER_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def _as_list(value: object) -> object:
    return value.split(",") if isinstance(value, str) else value


class Request(Value):
    """The keys of a job file. A flag of the same name overrides each."""

    name: str | None = None
    """What to call the job; by default the name of its file."""
    model: Model
    """A Hugging Face config (a file, a folder or a hub name), or the model's fields."""
    seq_length: Size | None = None
    global_batch_size: GlobalBatchSize | None = None
    dtype: Annotated[Dtype, _LOWER_CASE] | None = None
    """By default fp32 on a CPU and bf16 elsewhere."""
    devices: Annotated[tuple[Devices, ...], BeforeValidator(_as_list), Field(max_length=32)] = ()
    """The target world size. `plan` compares several."""
    devices_per_node: Size | None = None
    hardware: Hardware | None = None
    """A preset's name, a file, or the fields. `run` detects it."""
    memory_gib: Positive | None = None
    """Memory of one device."""
    framework: Annotated[Framework, _LOWER_CASE] | None = None
    """Whose flags to write; by default MindSpeed's on Ascend and Megatron-LM's elsewhere."""
    stack: Stack = Stack()
    """For `plan`: where the training software differs from the framework's usual set-up."""
    layout: Layout | None = None
    """The layout in use today, to be explained beside the winner."""
    compare: tuple[Layout, ...] = Field((), max_length=2)
    """One or two layouts to explain instead."""
    fix: dict[str, tuple[int, ...]] = Field(default_factory=dict)
    """The values allowed for some dimensions."""
    measured: tuple[Path, ...] = ()
    """Run tables and earlier work directories to learn from."""
    validations: Whole = Field(3, ge=0, le=1000, alias="validate")
    """At most this many candidates really run."""
    confirm: Whole | None = Field(None, ge=0, le=100)
    """How many finalists get a shape-only step to confirm their memory."""
    top: Size = Field(10, le=10_000)
    """How many candidates to list."""
    work_dir: str | Path | None = None
    """A path, or a URI that pyarrow can open."""
    budget: Budget | None = None
    """The most that `run` may spend: a time, or device-hours."""
    max_nodes: Size | None = Field(None, le=4096)
    """The most nodes that `run` uses or asks the autoscaler for; by default those that the job would take."""
    resource: str | None = Field(None, min_length=1, max_length=200)
    """Ray's name for the devices, if it is not NPU, GPU or CPU."""
    node_timeout_s: Positive = 900
    """How long the autoscaler may take to add a node."""
    stall_timeout_s: Positive = 300
    """How long ranks may show no progress, beyond five predicted steps, before they are ended."""


def default_input() -> tuple[str, str]:
    """The input when none is given, and a sentence that says which it is."""
    if DEFAULT_JOB_FILE.is_file():
        return str(DEFAULT_JOB_FILE), f"Using {DEFAULT_JOB_FILE} from this directory"
    example = resources.files("raysearch.inputs") / "example.yaml"
    return str(example), f"No input and no {DEFAULT_JOB_FILE} here, so using the built-in example, {example}"


def read_hardware(value: str | Mapping[str, Any], base: Path = Path()) -> Hardware:
    """A preset's name, a YAML file, or its fields. `base: NAME` among them starts from that preset."""
    source = "hardware"
    if isinstance(value, str):
        if value.lower() in PRESETS:
            return PRESETS[value.lower()]
        path = base / value
        if not path.is_file() and not value.endswith(_YAML):
            raise InputError(
                f"hardware {value!r} is neither a preset nor a file. {nearest(value.lower(), PRESETS)}"
            )
        source, value = str(path), {"name": path.stem, **read_yaml(path)}
    fields = dict(value)
    if (preset := fields.pop("base", None)) is not None:
        if str(preset).lower() not in PRESETS:
            raise InputError(f"{source}: base {preset!r} is not a preset. {nearest(str(preset), PRESETS)}")
        fields = {**dict(PRESETS[str(preset).lower()]), **fields}
    return validated(Hardware, fields, source)


def read_request(
    reference: str, flags: Mapping[str, Any], fix: Sequence[str] = (), compare: Sequence[str] = ()
) -> tuple[Request, tuple[str, ...]]:
    """The request, and notes on how its input was understood. Flags that are None were not given."""
    if reference.endswith(".sh"):
        raise InputError(f"{reference}: launch scripts are not read. Give a model config or a YAML job file.")
    is_job_file = reference.lower().endswith(_YAML)
    fields: dict[str, Any] = read_yaml(Path(reference)) if is_job_file else {"model": reference}
    base, source = (Path(reference).parent, reference) if is_job_file else (Path(), "")
    named: NamedModel | None = None
    if isinstance(fields.get("model"), str):
        named = read_model(fields["model"], base)
        fields["model"] = named.model
    fields.setdefault("name", named.name if named and not is_job_file else Path(reference).stem)
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    for values, folder in ((fields, base), (given, Path())):
        _resolve(values, folder)
    fields["fix"] = read_fix([*_fix_pairs(fields.get("fix", {}), source), *map(split_pair, fix)])
    if compare:
        given["compare"] = [read_layout(text) for text in compare]
    # The file is checked alone first, so that an error in it names it.
    validated(Request, fields, source)
    return validated(Request, fields | given, ""), named.notes if named else ()


def _resolve(values: dict[str, Any], base: Path) -> None:
    if isinstance(values.get("hardware"), str | dict):
        values["hardware"] = read_hardware(values["hardware"], base)
    if isinstance(values.get("work_dir"), str) and "://" not in values["work_dir"]:
        values["work_dir"] = base / Path(values["work_dir"]).expanduser()
    if isinstance(paths := values.get("measured"), str | list):
        listed = [paths] if isinstance(paths, str) else paths
        values["measured"] = [base / Path(str(path)).expanduser() for path in listed]


def _fix_pairs(fix: object, source: str) -> list[tuple[str, str | list[str]]]:
    if not isinstance(fix, dict):
        raise InputError(f"{source}: fix should map dimensions to values, as in `fix: {{tp: [2, 4]}}`")
    return [(name, list(map(str, v)) if isinstance(v, list) else str(v)) for name, v in fix.items()]
