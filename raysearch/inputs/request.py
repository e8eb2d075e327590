"""What the user asked for: a job file, a model config, a script or a log, with the flags on top."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import resources
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, InstanceOf
from pydantic.json_schema import SkipJsonSchema

from raysearch.errors import InputError
from raysearch.frameworks.black_box import why_measured_alone
from raysearch.inputs.features import read_words
from raysearch.inputs.images import ImageSettings, with_images
from raysearch.inputs.log_files import is_log
from raysearch.inputs.logs import Logs, is_logged, read_job, read_logs
from raysearch.inputs.model_config import read_model
from raysearch.inputs.precision import in_precision
from raysearch.inputs.script import is_script, read_script, read_variables, script_words
from raysearch.job import Dtype, Framework, FrameworkOptions, Hardware, Layout, Model
from raysearch.job.budget import Budget
from raysearch.job.job import Devices, GlobalBatchSize
from raysearch.job.planning import Planning, named_prices
from raysearch.job.precision import JobPrecision
from raysearch.job.presets import PRESETS
from raysearch.job.settings import AS_LIST, ClusterSettings, RankSettings
from raysearch.job.value import Positive, Size, V, Whole
from raysearch.space.fix import fix_pairs, read_fix, read_layout
from raysearch.text_files import nearest, read_fields, read_json, validated

DEFAULT_JOB_FILE = Path("raysearch.yaml")
ONLY_PLAN_COMPARES = "give one hardware; only `plan` compares several"
_MOST_HARDWARE = 16
_YAML = (".yaml", ".yml")
_ONLY_FOR_A_SCRIPT = ("env", "real_data", "profile_ranks", "profile_steps", "vocab_size")
_READ_WITH_A_SCRIPT = (
    "env",
    "python",
    "setup",
    "vocab_size",
    "seq_length",
    "global_batch_size",
    "hardware",
    "black_box",
)
_OF_A_RUN = ("devices", "seq_length", "global_batch_size", "dtype")
_ANY_MODEL = Model(num_layers=1, hidden_size=2, num_attention_heads=1, ffn_hidden_size=1, vocab_size=1)
_LOWER_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Request(ImageSettings, ClusterSettings, RankSettings, Planning):
    """The keys of a job file. A flag of the same name overrides each.

    Only the commands and `inputs` see it. The rest get a job, or one `part`.
    """

    name: str | None = None
    """What to call the job; by default the name of its file."""
    model: Model
    """A Hugging Face config (a file, a folder or a hub name), or the model's fields."""
    script: tuple[str, ...] = ()
    """In place of `model`: a launch script with its arguments, or a training command."""
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    """Values for the script's variables."""
    unsaid: SkipJsonSchema[dict[str, str]] = Field(default_factory=dict)
    """What the script leaves open, each with a sentence on how to supply it."""
    vocab_size: Size | None = None
    """For a script whose tokenizer cannot be read."""
    seq_length: Size | None = None
    global_batch_size: GlobalBatchSize | None = None
    dtype: Annotated[Dtype, _LOWER_CASE] | None = None
    """By default fp32 on a CPU and bf16 elsewhere."""
    precision: Annotated[JobPrecision, _LOWER_CASE] | None = None
    """Of the layers' matrix products, if narrower than `dtype`. It overrides a script's, in best.sh too."""
    devices: Annotated[tuple[Devices, ...], AS_LIST, Field(max_length=32)] = ()
    """The target world size. `plan` compares several."""
    hardware: Hardware | None = None
    """A preset's name, a file, or the fields. `run` detects it, and `plan` compares several."""
    other_hardware: SkipJsonSchema[tuple[Hardware, ...]] = ()
    """Those that `hardware` lists after its first."""
    memory_gib: Positive | None = None
    """Memory of one device."""
    framework: Annotated[Framework, _LOWER_CASE] | None = None
    """Whose flags to write; by default MindSpeed's on Ascend and Megatron-LM's elsewhere."""
    stack: FrameworkOptions = FrameworkOptions()
    """For `plan`: where the training software differs from the framework's usual set-up."""
    features: tuple[str, ...] = ()
    """What else the job uses, in the words of a run table's `features` column, such as `lora packed`."""
    layout: Layout | None = None
    """The layout in use today, to be explained beside the winner."""
    compare: tuple[Layout, ...] = Field((), max_length=2)
    """One or two layouts to explain instead."""
    fix: dict[str, tuple[int, ...]] = Field(default_factory=dict)
    """The values allowed for some dimensions."""
    measured: tuple[SkipJsonSchema[InstanceOf[Logs]] | Path, ...] = ()
    """Training logs, run tables, profiles and earlier work directories to learn from."""
    validations: Whole = Field(3, ge=0, le=1000, alias="validate")
    """At most this many candidates really run, your own layout among them; by default it and three more."""
    check: bool = True
    """Whether `run` first checks quickly that each device is right and at full speed."""
    black_box: bool = False
    """Tune a script by measuring alone, as is done unasked for a model with no description."""
    confirm: Whole | None = Field(None, ge=0, le=100)
    """How many finalists get a shape-only step to confirm their memory."""
    top: Size = Field(10, le=10_000)
    """How many candidates to list."""
    work_dir: str | Path | None = None
    """A path, or a URI that pyarrow can open."""
    budget: Budget | None = None
    """The most that `run` may spend: a time, or device-hours."""

    @property
    def words(self) -> tuple[str, ...]:
        """`features`, with the precision. A script has that among its flags."""
        return (
            (f"precision={self.precision}", *self.features)
            if self.precision and not self.launch
            else self.features
        )

    @property
    def compared_hardware(self) -> tuple[Hardware, ...]:
        return (self.hardware, *self.other_hardware) if self.hardware else ()

    @property
    def trials_at_once(self) -> int:
        """At most. Side by side they save no device-hours, and learn less from each other."""
        return 1 if self.budget and self.budget.device_hours else self.validations

    def part(self, kind: type[V]) -> V:
        return kind(**{name: getattr(self, name) for name in kind.model_fields})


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
        if not path.is_file() and not value.endswith((*_YAML, ".json")):
            raise InputError(
                f"hardware {value!r} is neither a preset nor a file. {nearest(value.lower(), PRESETS)}"
            )
        source, value = str(path), {"name": path.stem, **read_fields(path)}
    fields = dict(value)
    if (preset := fields.pop("base", None)) is not None:
        if str(preset).lower() not in PRESETS:
            raise InputError(f"{source}: base {preset!r} is not a preset. {nearest(str(preset), PRESETS)}")
        fields = {**dict(PRESETS[str(preset).lower()]), **fields}
    hardware = validated(Hardware, fields, source)
    if "tiers" in value and (problem := hardware.tiers_problem()):
        raise InputError(f"{source}: tiers: {problem}")
    return hardware


def read_compared_hardware(value: object, base: Path = Path()) -> tuple[Hardware, ...]:
    """One, a list, or names and files with commas between them. Each must have a name of its own."""
    if isinstance(value, str) and not os.path.isfile(base / value):
        value = [word.strip() for word in value.split(",")]
    listed = value if isinstance(value, list) else [value]
    if not 0 < len(listed) <= _MOST_HARDWARE:
        raise InputError(f"hardware lists {len(listed)}: should be 1 to {_MOST_HARDWARE}")
    found: dict[str, Hardware] = {}
    for each in listed:
        if not each or not isinstance(each, str | dict | Hardware):
            raise InputError(f"hardware has {each!r}: should be a preset's name, a file, or the fields")
        hardware = each if isinstance(each, Hardware) else read_hardware(each, base)
        if found.setdefault(hardware.name.lower(), hardware) != hardware:
            raise InputError(f"hardware lists two that are both called {hardware.name}. Give each a `name`")
    return tuple(found.values())


def read_request(
    source: str | Sequence[str],
    flags: Mapping[str, Any],
    fix: Sequence[str] = (),
    compare: Sequence[str] = (),
) -> tuple[Request, tuple[str, ...]]:
    """The request, and notes on how its input was understood. Flags that are None were not given.

    Several words are a script with its arguments or a training command, which a job file may come before.
    They may also all be logs.
    """
    first, *rest = [source] if isinstance(source, str) else source
    file = first if _is_job_file(first) else ""
    base = Path(file).parent
    fields = _job_file(Path(file)) if file else {}
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    _resolve(fields, base)
    _resolve(given, Path())
    logs = None
    if not file and all(map(_is_log, (first, *rest))):
        logs = read_logs([Path(word) for word in (first, *rest)])
    elif rest or (not file and (is_script(first) or " --" in first)):
        given["script"] = script_words(rest if file else [first, *rest], Path())
    elif not file:
        given["model"] = first
    fields["fix"] = read_fix([*_fix_pairs(fields.get("fix", {}), file), *chain(*map(fix_pairs, fix))])
    if compare:
        given["compare"] = [read_layout(text) for text in compare]
    given["env"] = fields.get("env", {}) | given.get("env", {})

    implied, notes = _implied(fields | given, base, logs)
    if file:
        fields.setdefault("name", Path(file).stem)
    if "model" in implied:
        fields.pop("model", None)
        given.pop("model", None)
    # The file is checked alone first, so that an error in it names it.
    of_file = validated(Request, implied | fields, file)
    request = validated(Request, implied | fields | given, "")
    # A file's prices are for its own hardware, whichever of that a flag now picks.
    priced = of_file if of_file.hardware and "price" not in given else request
    names = [each.name for each in priced.compared_hardware]
    request = request.model_copy(update={"price": named_prices(request.price, names)})
    if request.layout and "validations" not in request.model_fields_set:
        request = request.model_copy(update={"validations": request.validations + 1})
    model, remarks = with_images(request.model, request)
    beside = (
        {"model": model, "devices": request.devices, "features": request.features}
        if logs
        else _as_it_stands(implied, fields, given, base)
    )
    measured = _with_logs_read(request.measured, logs, beside)
    if request.precision and request.launch:
        launch, changed = in_precision(request.launch, request.precision)
        request, notes = request.model_copy(update={"launch": launch}), changed + notes
    return request.model_copy(update={"model": model, "measured": measured}), notes + remarks


def for_training(request: Request, notes: tuple[str, ...]) -> tuple[Request, tuple[str, ...]]:
    """For the commands that start ranks. A log has a job, but no program."""
    if request.other_hardware:
        raise InputError(ONLY_PLAN_COMPARES)
    if not is_logged(request.launch):
        return request, notes
    if reason := why_measured_alone(request.launch, request.black_box):
        raise InputError(
            f"the job is a black box, as {reason}. That is measured in your own code, which a log does not "
            "name. Give its launch script or training command, and the log as --measured"
        )
    note = (
        "a log does not say how to start your code, so the built-in trainer is measured on its model. "
        "To tune your own code, give its script, and the log as --measured"
    )
    return request.model_copy(update={"launch": None, "layout": None}), (note, *notes)


def _is_job_file(word: str) -> bool:
    name = word.lower()
    return " --" not in word and (name.endswith(_YAML) or (name.endswith(".json") and _is_json_job(word)))


def _is_json_job(word: str) -> bool:
    """A model's config has a model_type, or else none of the keys that a job has."""
    with suppress(InputError):
        keys = {key.lower().replace("-", "_") for key in read_json(Path(word))}
        return "model_type" not in keys and bool(keys & {"model", "script", "devices", "hardware"})
    return False


def _is_log(word: str) -> bool:
    """A model's folder, or a script that prints what a log has, is none."""
    path = Path(word)
    return not is_script(word) and not os.path.isfile(path / "config.json") and is_log(path)


def _as_it_stands(
    implied: dict[str, Any], fields: dict[str, Any], given: dict[str, Any], base: Path
) -> dict[str, Any]:
    """The run of the script or the job file, and not what the flags now ask about. They fill its gaps."""
    own = implied | fields
    if (
        "launch" in implied
        and "measured" in fields | given
        and given.keys() & {"seq_length", "global_batch_size"}
    ):
        with suppress(InputError):
            others = {key: value for key, value in given.items() if key not in _OF_A_RUN}
            own = _implied(fields | others, base, None)[0] | fields
    return implied | fields | given | {key: own[key] for key in _OF_A_RUN if own.get(key)}


def _with_logs_read(
    measured: Sequence[Path | Logs], as_input: Logs | None, beside: Mapping[str, Any]
) -> tuple[Path | Logs, ...]:
    paths = [each for each in measured if isinstance(each, Path) and is_log(each)]
    logs = read_logs([*(as_input.paths if as_input else ()), *paths]) if paths else as_input
    others = tuple(each for each in measured if each not in paths)
    return (replace(logs, beside=beside), *others) if logs else others


def _job_file(path: Path) -> dict[str, Any]:
    fields = read_fields(path)
    for name, meant in {"launch": "script", "unsaid": "script", "other_hardware": "hardware"}.items():
        if name in fields:
            raise InputError(f"{path}: unknown key {name!r}. Did you mean {meant!r}?")
    return fields


def _implied(
    given: Mapping[str, Any], base: Path, logs: Logs | None
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The fields that the script, the logs or the model's config gives, and notes."""
    if logs or "script" in given:
        if "model" in given:
            raise InputError("give either a model or a script, which says its own model")
        # The script is read with these, so they are checked first.
        needed = {key: given[key] for key in _READ_WITH_A_SCRIPT if key in given}
        checked = validated(Request, {"model": _ANY_MODEL, **needed}, "")
        known = {key: getattr(checked, key) for key in needed}
        return read_job(logs, known) if logs else read_script(given["script"], known)
    if given.get("black_box"):
        raise InputError(
            "--black-box measures your own code, so it needs a launch script or a training command. "
            "This input has only a model"
        )
    for key in _ONLY_FOR_A_SCRIPT:
        if given.get(key):
            raise InputError(f"{key} applies only to a launch script or a training command")
    if not isinstance(given.get("model"), str):
        return {}, ()
    named = read_model(given["model"], base)
    return {"model": named.model, "name": named.name}, named.notes


def _resolve(values: dict[str, Any], base: Path) -> None:
    if "hardware" in values:
        values["hardware"], *values["other_hardware"] = read_compared_hardware(values["hardware"], base)
    if "script" in values:
        values["script"] = script_words(values["script"], base)
    if isinstance(values.get("layout"), str):
        values["layout"] = read_layout(values["layout"])
    if isinstance(layouts := values.get("compare"), str | list):
        listed = [layouts] if isinstance(layouts, str) else layouts
        values["compare"] = [read_layout(each) if isinstance(each, str) else each for each in listed]
    if "features" in values:
        values["features"] = read_words(values["features"])
    if "env" in values:
        values["env"] = read_variables(values["env"])
    if isinstance(python := values.get("python"), str) and "/" in python:
        values["python"] = str((base / Path(python).expanduser()).absolute())
    if isinstance(values.get("work_dir"), str) and "://" not in values["work_dir"]:
        values["work_dir"] = base / Path(values["work_dir"]).expanduser()
    if isinstance(paths := values.get("measured"), str | list):
        listed = [paths] if isinstance(paths, str) else paths
        values["measured"] = [base / Path(str(path)).expanduser() for path in listed]


def _fix_pairs(fix: object, source: str) -> list[tuple[str, str | list[str]]]:
    if not isinstance(fix, dict):
        raise InputError(f"{source}: fix should map dimensions to values, as in `fix: {{tp: [2, 4]}}`")
    return [(name, list(map(str, v)) if isinstance(v, list) else str(v)) for name, v in fix.items()]
