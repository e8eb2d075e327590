"""`--features`: what else a job uses, in the words of a run table's `features` column."""

from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import ValidationError

from raysearch.errors import InputError
from raysearch.frameworks.added_flags import AddedFlags
from raysearch.frameworks.feature_words import (
    KNOWN_WORDS,
    MOST_WORDS,
    as_flags,
    flags_of_word,
    is_only_read,
    set_by_name,
    split_words,
)
from raysearch.frameworks.flag_classes import MODELLED
from raysearch.frameworks.release_defaults import with_release_defaults
from raysearch.frameworks.stage_flags import STAGE_FLAGS
from raysearch.frameworks.versions import RELEASES, Version, unknown_version
from raysearch.job import Framework, Layout, Workload
from raysearch.job.arguments import Arguments
from raysearch.job.launch import Launch
from raysearch.job.layout import feature_settings
from raysearch.job.value import reason_of
from raysearch.space.dimensions import DIMENSIONS, KEPT_FEATURES
from raysearch.text_files import nearest
from raysearch.workload.features import FEATURES, LAYER_COUNTS, activation_offload, lora, recompute_modules

_SIZES = " ".join(
    MODELLED[topic] for topic in ("the model", "latent attention", "the vocabulary", "the batch")
)
_SAID_OTHERWISE = frozenset((*_SIZES.split(), "num-experts", "bf16", "fp16", *STAGE_FLAGS))
_WORDS_ONLY = ("fsdp", "hsdp", "mixed-precision")
"""They are read as flags, and neither framework has them."""
_MODULES = {
    "lora-target-modules": lora.TARGETS,
    "offload-modules": activation_offload.MODULES,
    "recompute-modules": ("core_attn", *recompute_modules.MODULE_SAVERS.values()),
}
_KEPT = frozenset(each.name for each in KEPT_FEATURES)
# Some dimensions read as off unless there are ranks to share the work.
_ANY_PARALLEL_LAYOUT = Layout(tp=2, cp=2, pp=2, dp=2)


class Features(NamedTuple):
    workload: Workload
    held: dict[str, Any]
    """The dimensions that the words set, by name."""
    flags: Arguments = Arguments(())
    """What the words stand for, if there is no script."""


def read_words(value: object) -> tuple[str, ...]:
    """Of text, or of a list of texts. Raises InputError for a word that is not known."""
    texts = [] if value is None else value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise InputError("features should be words, as in `features: lora packed document-length=1500`")
    words = tuple(dict.fromkeys(word for text in texts for word in split_words(str(text))))
    if len(words) > MOST_WORDS:
        raise InputError(f"features has {len(words):,} words, and the limit is {MOST_WORDS}")
    for word in words:
        if flags_of_word(word, "megatron") is None:
            raise InputError(f"features: {word[:60]!r} is not known. {_hint(word.partition('=')[0][:60])}")
    return words


def read_features(
    words: tuple[str, ...], framework: Framework, workload: Workload, launch: Launch | None
) -> Features:
    """The workload with these words. Raises InputError for one that cannot hold of the job."""
    try:
        for word in words:
            _check(word, framework, launch is not None)
        if launch:
            script = with_release_defaults(launch, framework)
            words = tuple(word for word in words if _adds_to(script, word, framework, workload))
        if not words:
            return Features(workload, {})
        added = AddedFlags(words, framework, workload, _ANY_PARALLEL_LAYOUT, script if launch else None)
        found = Features(added.with_them(), added.settings(), Arguments(()) if launch else added.added)
    except ValidationError as error:
        raise InputError(f"features: {reason_of(error.errors()[0])}") from error
    except InputError as error:
        raise InputError(f"features: {error}") from error
    kept = feature_settings(found.workload.stack.features)
    for word in words:
        name, _, value = word.replace("-", "_").partition("=")
        if (name in _KEPT and name not in kept and not value) or (name in DIMENSIONS and not found.held):
            raise InputError(
                f"features: {word} does nothing here. It may need another word, or another value"
            )
    if not launch:
        _require_that_it_starts(found, framework)
    # A saver's flag with no count acts on all the layers. The search would cut it to the fewest that fit.
    on_all = {each.name: 0 for each in LAYER_COUNTS if found.held.get(each.of) and not launch}
    return found._replace(held=on_all | found.held)


def _require_that_it_starts(found: Features, framework: Framework) -> None:
    """A script shows by itself that its flags go together."""
    workload, flags = found.workload, found.flags
    if not workload.model.experts and (of_experts := [flag for flag in flags if flag.startswith("moe-")]):
        raise InputError(f"features: --{of_experts[0]} needs a model with experts")
    kept = feature_settings(workload.stack.features)
    for feature in KEPT_FEATURES:
        is_asked = feature.name in kept or flags.has(*feature.spelling.values())
        if is_asked and (reason := feature.refusal(framework, workload, flags)):
            raise InputError(f"features: {reason}")


def _hint(name: str) -> str:
    if name in KNOWN_WORDS:
        return f"{name} takes another value, or none."
    hint = nearest(name, sorted(KNOWN_WORDS))
    usual = "A word is a Megatron or MindSpeed flag without its dashes, or one such as lora, packed or fsdp."
    return hint if hint.startswith("Did") else usual


def _check(word: str, framework: Framework, is_beside_a_script: bool) -> None:
    flags, name = as_flags([word], framework), word.partition("=")[0]
    if name in _SAID_OTHERWISE and name != "position-embedding-type":
        raise InputError(
            f"{word} belongs to the model, the batch or the layout, which have options of their own"
        )
    newest = Version(framework, (RELEASES[-1],)) if framework == "megatron" else unknown_version(framework)
    dimension = DIMENSIONS.get(name.replace("-", "_"))
    is_lacking = dimension and dimension.spelling and framework not in dimension.spelling
    if is_lacking or not all(newest.accepts(flag) or is_only_read(flag, framework) for flag in flags):
        raise InputError(f"{framework} has no {word}. Leave it out, or pass another --framework")
    if framework == "mindspeed" and flags.has("use-precision-aware-optimizer") and not is_beside_a_script:
        raise InputError(
            f"{word} needs Transformer Engine's Adam. MindSpeed has o2-optimizer and quant-states"
        )
    for flag, known in _MODULES.items():
        if wrong := [each for each in flags.values(flag) if each not in known and not is_beside_a_script]:
            raise InputError(f"{flag} has no {wrong[0][:60]!r}. Its modules are {', '.join(known)}")


def _adds_to(script: Arguments, word: str, framework: Framework, workload: Workload) -> bool:
    """False if the script says it already. Raises InputError if the script could say it, and does not."""
    has, (name, _, value) = feature_settings(workload.stack.features), word.partition("=")
    if (own := has.get(name.replace("-", "_"))) and value in ("", str(own)):
        return False
    flags = as_flags([word], framework)
    added = AddedFlags((word,), framework, workload, _ANY_PARALLEL_LAYOUT, script)
    if added.with_them() == workload:
        return bool(added.settings())
    if own:
        raise InputError(f"{word} contradicts the script, which has {name}={own}")
    if set_by_name([word], framework) or all(is_only_read(flag, framework) for flag in flags):
        return True
    if added.settings() and added.with_them().stack.features == workload.stack.features:
        return True
    raise InputError(
        f"{word} contradicts the script, which does not have {' '.join(flags.words)}. "
        "Put that in the script, so that what is predicted is what runs"
    )


def why_not_built_in(words: tuple[str, ...], framework: Framework, workload: Workload) -> str | None:
    """The built-in trainer can only hold a dimension at a value that it has."""

    def runs(word: str) -> bool:
        with suppress(InputError):
            changed, held, _ = read_features((word,), framework, workload, None)
            has = (DIMENSIONS[name].as_built_in_trainer_runs_it(v) == v for name, v in held.items())
            return changed == workload and all(has)
        return False

    if not (lacking := [word for word in words if not runs(word)]):
        return None
    return (
        f"the built-in trainer cannot run {', '.join(lacking)}. Give your launch script to measure the job "
        "with your own code, or use `plan` to predict it"
    )


def flags_to_print(words: tuple[str, ...], framework: Framework) -> Arguments:
    """Those of the words' flags that no dimension or feature writes by itself."""
    flags = as_flags(words, framework)
    spelt = [each for each in FEATURES if each.spelling or each.searched]
    written = [flag for each in (*DIMENSIONS.values(), *spelt) for flag in each.flags]
    written += [flag for each in spelt for flag in each.also_reads if flag in _WORDS_ONLY or each.searched]
    return flags.without(*written, *(flag for flag in flags if is_only_read(flag, framework)))
