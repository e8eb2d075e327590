"""Settings that a run table has no column for are often in its notes, as flags or in words."""

import re
from collections.abc import Iterator

from raysearch.job.arguments import Arguments
from raysearch.space.dimensions import DIMENSIONS

# Each with the column that it stands for.
_WORDS = {
    "fused_cross_entropy": r"fused[ -]cross[ -]entropy",
    "latent_attention": r"mla",
    "leading_dense_layers": r"(\d+)[ -]dense[ -]layers?",
    "shared_ffn_hidden_size": r"shared[ -]expert[ -](\d+)",
}
_FLAGS = {
    "overlap_grad_reduce": ("overlap-grad-reduce",),
    "overlap_param_gather": ("overlap-param-gather",),
    "recompute_method": ("recompute-method",),
    "etp": DIMENSIONS["etp"].flags,
    "first_stage_layers": ("decoder-first-pipeline-num-layers",),
    "last_stage_layers": ("decoder-last-pipeline-num-layers",),
    "head_dim": ("kv-channels",),
    "mtp_layers": ("mtp-num-layers",),
    "latent_attention": ("multi-latent-attention", "multi-head-latent-attention"),
    "leading_dense_layers": ("first-k-dense-replace",),
    "shared_ffn_hidden_size": ("moe-shared-expert-intermediate-size",),
    "shared_experts": ("n-shared-experts",),
}
_SWITCHES = ("overlap_grad_reduce", "overlap_param_gather", "latent_attention")
_HAVE_A_COLUMN = frozenset(flag for flags in _FLAGS.values() for flag in flags)
_PROSE = ("bf16", "fp16", "swiglu", "geglu", "padded")
"""Flags and aliases that a note is more likely to have as plain words."""
_LAYOUT_STRING = "pipeline-model-parallel-layout"
_LONGEST_NOTES = 10_000

_SWITCHED_OFF = re.compile(
    r"(?<![\w-])(?:[\w-]+ *[=:] *(?:false|off|no|none|n/a|disabled?|0)"
    r"|--[\w-]+ +(?:false|off|none|disabled?|0))(?!\w|[.,]\d)"
)
# What follows one of these is not of this run, though what precedes it may be.
_CONTRAST = re.compile(
    r"(?<![\w-])(?:no(?= +\w)|non(?= )|without|w/o|sans|minus|except|excluding|instead of|rather than|unlike"
    r"|than|vs|versus|against|compar\w+|before|until)(?![\w-])|不用|不使用|不开|没有|无"
)
# With one of these, nothing in the clause is a plain statement of what ran.
_DOUBT = re.compile(
    r"(?<![\w-])(?:no|not|cannot|never|neither|nor|off|false|disabl\w+|deactivat\w+|unused|unset|absent"
    r"|missing|remov\w+|dropped|skip\w*|omit\w*|avoid\w*|lack\w*|revert\w*|replac\w+|instead|unsupported"
    r"|unavailable|todo|next|later|future|plan\w*|try|will|would|should|could|might|may|maybe|if|needs?"
    r"|consider\w*|previous\w*|earlier|used to|based on|baseline for|reference for|see)(?![\w-])"
    r"|n['\u2019]t\b|\?|[不未没关禁]|去掉|对比|对照"
)
# "A, B or C", "disabled: A, B" and "without A, B" are each one clause.
_LIST = re.compile(
    r",.* (?:n?or|and) |^[^,]*\b(?:no|not|off|disabled|without)\b[^,:]*:"
    r"|^ *(?:without|w/o|turned off|disabled)\b(?!.*, *with\b)"
)
_AFFIRMING = re.compile(r"with|us(?:es?|ed|ing)|on|enabled?|true|yes")


def _statements(notes: str) -> Iterator[str]:
    """The clauses that say what the run had: not what it lacked, was compared with or might have had."""
    text = _SWITCHED_OFF.sub(" ", notes[:_LONGEST_NOTES].lower())
    for sentence in re.split(r"[;\n。]|\. |\bbut\b", text):
        # "MLA, not used" is one clause.
        comma = r",(?!\d| *(?:off|disabled|not (?:used|enabled))\b)"
        for clause in [sentence] if _LIST.search(sentence) else re.split(comma, sentence):
            if not _DOUBT.search(said := _CONTRAST.split(clause)[0]):
                yield said


def _as_flags(notes: str) -> Arguments:
    """Every word is taken for a flag, but for a number and the value after `--flag`."""
    words = (
        word.strip(".,:()")
        for clause in _statements(notes)
        for word in re.split(r"\s+|,(?!\d)", re.sub(r"(--[\w-]+) +(?=[^-\s])", r"\1=", clause))
    )
    return Arguments(word if word[:1].isdigit() else f"--{word.lstrip('-')}" for word in words if word)


def _said_in_words(clause: str) -> Iterator[tuple[str, str]]:
    """Prose can mean anything, so amid other words a setting counts only beside one such as "with"."""
    patterns = {column: rf"(?<![a-z\d_-]){pattern}(?![a-z\d_-]|\.\d)" for column, pattern in _WORDS.items()}
    rest = re.sub("|".join(patterns.values()), " ", clause)
    is_prose = re.search(r"(?<!\S)(?!and\b)[a-z]+(?![^\s,.])", rest)
    for column, pattern in patterns.items():
        if match := re.search(pattern, clause):
            before, after = (
                re.findall(r"[a-z]+", part) for part in (clause[: match.start()], clause[match.end() :])
            )
            if not is_prose or any(map(_AFFIRMING.fullmatch, [*before, *after[-1:]])):
                yield column, match[1] if match.groups() else "true"


def settings_in(notes: str) -> dict[str, str]:
    """As cells, by column."""
    args = _as_flags(notes)
    found = {
        column: "true" if column in _SWITCHES else args.get(flag) or "true"
        for column, flags in _FLAGS.items()
        for flag in flags
        if args.has(flag) and not (args.get(flag) or "").startswith("-")
    }
    for clause in _statements(notes):
        found.update(_said_in_words(clause))
    return found


def words_in(notes: str) -> list[str]:
    """Those that may name a feature, spelt as in the `features` column."""
    args = _as_flags(notes)
    if chunks := args.get(_LAYOUT_STRING):
        # Notes are read in lower case, and Megatron's embedding and loss are capitals.
        args = args.with_(_LAYOUT_STRING, chunks.replace("e", "E").replace("l", "L"))
    names = (name for name in args if name not in _PROSE and name not in _HAVE_A_COLUMN)
    return [f"{name}={args.get(name)}" if args.get(name) else name for name in names]
