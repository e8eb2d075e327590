"""A run's `features`, its `precision` and the flags in its notes, read with the code that reads a script."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from pydantic import ValidationError

from raysearch.errors import InputError
from raysearch.frameworks.added_flags import AddedFlags
from raysearch.frameworks.architectures import ARCHITECTURE_FLAGS
from raysearch.frameworks.feature_words import MOST_WORDS, as_flags, flags_of_word, split_words
from raysearch.frameworks.kind_words import KIND_SWITCHES, with_kind_words
from raysearch.frameworks.not_modelled import ignored_flags
from raysearch.frameworks.recorded_layout import real_layer_count, unread_stage_flags
from raysearch.frameworks.switches import flags_of
from raysearch.inputs.run_notes import words_in
from raysearch.inputs.sheet import CellError, Row
from raysearch.job import Framework, Layout, Workload
from raysearch.job.arguments import Arguments
from raysearch.job.framework_options import Ignored
from raysearch.job.job import DTYPE_BYTES, TORCH_DTYPE_NAMES
from raysearch.job.presets import chip_named_in
from raysearch.job.value import reason_of
from raysearch.space.dimensions import DIMENSIONS
from raysearch.workload.features import FEATURES

_UNEVEN = "uneven-middle-stages"
_OF_A_LIST = (0.5, 1.5)
"""A judgement of how far a list of layers moves the fullest stage's memory from the even split's."""
# `use-mc2` overlapped in the releases of 2024 and no longer does. `recorded_layout` deals the layers out.
_AS_THE_CELL_SAYS = ("tp_overlap", "recompute_num_layers")
_OF_COMPOSER = ("composer-loss", "triton-attention")
"""What LLM Foundry runs unless the row says otherwise."""
_MINDSPEEDS_KERNELS = ("npu_kernels", "unfused", "latent_head_multiple")


class Featured(NamedTuple):
    workload: Workload
    layout: Layout
    args: Arguments = Arguments(())
    """The flags that the row comes to."""
    not_modelled: tuple[str, ...] = ()
    unknown: tuple[str, ...] = ()


def framework_of(row: Row) -> Framework:
    chip = chip_named_in(row.text("device") or "")
    return "mindspeed" if chip and chip.preset.device == "npu" else "megatron"


def with_features(row: Row, workload: Workload, layout: Layout, more: Sequence[str] = ()) -> Featured:
    """What the other columns gave, with these and `more` words. Raises CellError if they cannot be read."""
    framework = framework_of(row)
    listed, noted = [*_listed(row), *more], _noted(row, framework)
    if not (listed or noted):
        return Featured(workload, layout)
    with suppress(InputError, ValidationError):
        return _read(row, noted, listed, framework, workload, layout)
    # Notes are prose, so what cannot be read of them is no fault.
    readable = []
    for word in noted:
        with suppress(InputError, ValidationError):
            _read(row, [word], [], framework, workload, layout)
            readable.append(word)
    try:
        return _read(row, readable, listed, framework, workload, layout)
    except InputError as error:
        raise CellError(f"{row.where('features')}: {error}") from error
    except ValidationError as error:
        raise CellError(f"{row.where('features')}: {reason_of(error.errors()[0])}") from error


def _listed(row: Row) -> list[str]:
    words = split_words(row.text("features") or "")
    if len(words) > MOST_WORDS:
        raise CellError(f"{row.where('features')} has {len(words):,} words, and the limit is {MOST_WORDS}")
    if "composer" in (row.text("framework") or "").lower():
        own = {word.partition("=")[0] for word in re.split(r"[\s,;]+", row.text("features") or "")}
        words = [*(word for word in _OF_COMPOSER if word not in own), *words]
    precision = (row.text("precision") or "bf16").lower()
    is_wide = precision in DTYPE_BYTES or precision in TORCH_DTYPE_NAMES
    return words if is_wide else [*_of_nemo(row, precision), *words, f"precision={precision}"]


def _of_nemo(row: Row, precision: str) -> list[str]:
    """What the FP8 recipes of NeMo and Megatron-Bridge switch on, unless the row names one."""
    framework = (row.text("framework") or "").lower()
    if "fp8" not in precision or "fp8" in (row.text("features") or "").lower():
        return []
    recipe = ["fp8-recipe=tensorwise"] if "bridge" in framework and precision == "fp8" else []
    return ["fp8-param-gather", *recipe] if re.search("nemo|bridge", framework) else []


def _noted(row: Row, framework: Framework) -> list[str]:
    """A cell outranks the notes, and only a cell gives a degree."""
    taken = [each for name, each in DIMENSIONS.items() if each not in FEATURES or row.text(name)]
    flags = {flag for each in taken for flag in each.spelling.values()}
    words = (word for word in words_in(row.text("notes") or "") if word.partition("=")[0] not in flags)
    found = (
        w
        for w in words
        if flags_of_word(w, framework) is not None or w.partition("=")[0] in ARCHITECTURE_FLAGS
    )
    return list(islice(found, MOST_WORDS))


def _read(
    row: Row, noted: list[str], listed: list[str], framework: Framework, workload: Workload, layout: Layout
) -> Featured:
    words = [*noted, *listed]
    if framework == "mindspeed" and (row.text("framework") or "").lower().endswith("legacy"):
        words.append("use-legacy-models")
    if "swap-attention" in words and layout.recompute == "none" and layout.recompute_num_layers:
        # Beside that swap the number counts MLPs, with no granularity.
        words.append(f"recompute-num-layers={layout.recompute_num_layers}")
    workload = _without_no_ops(workload, as_flags(words, framework))
    unfit = _unfit_kind_words(words, framework, workload, layout)
    flags = AddedFlags(tuple(word for word in words if word not in unfit), framework, workload, layout)
    args = flags.args.updated({_UNEVEN: _UNEVEN in words})

    # A cell outranks a word.
    options = {name: value for name, value in workload.stack if name != "features" and row.text(name)}
    if framework == "mindspeed" and row.text("features"):
        options |= {name: getattr(flags.whole_options, name) for name in _MINDSPEEDS_KERNELS}
    settings = {
        name: v for name, v in flags.settings().items() if not (name in _AS_THE_CELL_SAYS and row.text(name))
    }

    lists = unread_stage_flags(args)
    unknown = tuple(_shown(word) for word in words if flags_of_word(word, framework) is None)
    ignored = (
        *ignored_flags(flags.args),
        *(Ignored(flags=[f"--{flag}"], state=_OF_A_LIST, activations=_OF_A_LIST) for flag in lists),
        *(Ignored(flags=[_shown(word)], state=_OF_A_LIST, activations=_OF_A_LIST) for word in unfit),
        *(Ignored(flags=[word]) for word in unknown),
    )
    options |= {"ignored": ignored, "unmodelled": tuple(map(str, ignored))}
    workload = flags.with_them()
    workload = workload.replace(stack=workload.stack.replace(**options))
    return Featured(
        workload, layout.with_settings(settings), args, _named(ignored, words, framework), unknown
    )


def _unfit_kind_words(
    words: list[str], framework: Framework, workload: Workload, layout: Layout
) -> list[str]:
    """The words that name kinds of layer, if they lack a size or do not suit the row's model."""
    flags = AddedFlags(tuple(words), framework, workload, layout)
    with suppress(InputError, ValidationError):
        with_kind_words(workload.model, flags.added, flags.args)
        return []
    named = {switch for switch in flags_of(KIND_SWITCHES) if flags.added.has(switch)}
    return [word for word in words if word.partition("=")[0] in named]


def _without_no_ops(workload: Workload, args: Arguments) -> Workload:
    """A table's counts of layers are those of the flags, which include no-op layers."""
    if not args.get("noop-layers"):
        return workload
    kinds = workload.model.layer_kinds
    real = [kinds[n] for n in range(len(kinds)) if real_layer_count(args, n + 1) > real_layer_count(args, n)]
    return workload.replace(model=workload.model.with_layers(real))


def _shown(word: str) -> str:
    """Results are shared, so they show no value that could be a path or an address."""
    name, _, value = word.partition("=")
    return word if len(name) <= 60 and re.fullmatch(r"[\w.,+-]{0,40}", value) else name[:60]


def _named(ignored: Iterable[Ignored], words: list[str], framework: Framework) -> tuple[str, ...]:
    """As the row spells them, such as `deepep` or `lora-r=8`."""
    by_flag = {flag: _shown(word) for word in words for flag in as_flags([word], framework)}
    uses = (use.removeprefix("--") for each in ignored for use in each.flags)
    return tuple(dict.fromkeys(by_flag.get(use.split()[0], use.replace(" ", "=", 1)) for use in uses))
