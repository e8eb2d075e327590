"""What may be written down of a user's values and of their program's output. The rest is withheld.

A secret can have any name and any shape, so the rules here say what is known to be harmless.
"""

import re
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any

HIDDEN = "<hidden>"

# The names whose value may be a word. Any other name may have only numbers, switches and paths.
_TAKES_A_WORD = re.compile(
    r"(?:.*_)?(?:d?types?|method|impl|algo|algorithm|backend|style|format|mode|modules?|spec|name|model|arch"
    r"|policy|strategy|recipe|granularity|function|func|activation|normalization|norm|optimizer|scheduler"
    r"|schedule|layout|pattern|freq|list|layers?|size|len|length|level|stage|split|template|task|precision"
    r"|scaling|scope|device|conf|config|version|project|keys|date|time|timestamp|addr|hosts?|ip|port|ifname"
    r"|path|dir|directory|folder|root|home|file|logs?|prefix|save|load|checkpoint|ckpt|data|dataset|image"
    r"|tokenizer|pythonpath|pwd|term|lang|hostname|script|launcher|python|endpoint|framework|order|side"
    r"|provider|strictness|option|state|states|mounts|partition|output|error|gres|type_hf|entity|variant"
    r"|scheme|probs|factor|filename|cfg|fmt|thinking|reduction|selection|language|datasets|groups?"
    r"|account|qos|constraint|reservation|nodelist|exclude|mem|quant|effort)"
    r"|(?:pytorch|torch|nccl|hccl|gloo|cuda|ascend|nvte|omp|malloc|lc|moe|lora|fp[48]|recompute|rope|profile"
    r"|attention|pipeline|cp|tp|pp|ep|ddp|rdzv|muon|fim|compress)(?:_.*)?"
)
# These overrule all else, so that a password made of digits or an --auth-name is withheld too.
_SOUNDS_SECRET = re.compile(
    r"secret|passw|passphrase|credential|apikey|webhook|cookie|private|authorization|signature"
    r"|token$|key$|(?:^|_)(?:key|token|pass|pwd|pin|pat|auth|ak|sk|dsn|sig)(?:$|_)"
)
_OF_TRAINING = re.compile(
    r"(?:^|_)(?:pad|eod|eos|bos|unk|mask|prefix|middle|suffix|image|moe|per|json|query|num|linear)_(?:token|key)"
    r"|(?:token|key)_(?:dispatcher|permute|drop|len|count|head|value|layer)|^(?:old)?pwd$|_sock$"
)
_SWITCH = re.compile(
    r"true|false|none|null|yes|no|on|off|auto|(?:dis|en)abled?|offline|online|", re.IGNORECASE
)
_NUMBERS = re.compile(r"(?:[-+*/\d.,:%()\[\] ]|(?<=[\d.])[eE](?=[-+\d]))+[kKmMgGbB]?")
_PATH = re.compile(
    r"(?:\.{0,2}|~)/\S*|[a-z\d_.-]+/[a-z\d_./-]*|[\w./-]+\.(?:py|sh|jsonl?|ya?ml|txt|log|model|bin|pt)|\.\.?"
)
# A webhook's path is its key.
_ADDRESSES_AN_ACCOUNT = re.compile(r"https?://[^/]*/.|:[^/\s]*@")
_REFERENCE = re.compile(r"\$\{\w+(?::\?)?\}|<\w+>")
_LONGEST_WORD, _LONGEST_NUMBER = 12, 20

_ADDRESS = re.compile(r"(?<=://)([^\s'\"]{1,500}@)?([^\s'\"?#]*)([?#][^\s'\"]+)?")
# The Hugging Face cache names a folder after a commit.
_LONG_TOKEN = re.compile(rf"(?<![A-Za-z\d_+-])(?<!/snapshots/)[A-Za-z\d_+-]{{{_LONGEST_WORD + 1},}}")
# A layout in a folder's name.
_LAYOUT = re.compile(r"(?i:[tpcde]p|vpp?|[mg]?bs|seq)\d+")
# Megatron's layout strings and hybrid patterns, and the marks of layers that share an indexer.
_A_LETTER_FOR_EACH_LAYER = re.compile(r"[EtmL]+|[MGDE]+|[CFS]+")
_UUID = re.compile(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}", re.IGNORECASE)
_HEXADECIMAL = re.compile(r"(?=\d*[a-f])[\da-f]{16,}", re.IGNORECASE)
_SYLLABLES = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_UNSPEAKABLE = re.compile(r"[^aeiouy]{8}|(.)\1{3}|.{25}", re.IGNORECASE)
_SCHEME = re.compile(r"\b((?:Bearer|Basic) +)(?![a-z]+\b)[\w.+/=~-]{6,}")
# A name and its value as programs print them: Megatron's arguments, `env`, and a dict or a Namespace.
_PRINTED = (
    re.compile(r"(?<![\w-])(?P<name>\w+) \.{3,} (?P<value>[^\n]+)"),
    re.compile(r"(?m)^(?:\[\w+\]: ?|declare -x |export )?(?P<name>[A-Z][A-Z\d_]+)=(?P<value>[^\n]+)"),
    re.compile(r"""(?<![\w-])(?P<name>[\w-]+)(?:['"]: |=)(['"])(?P<value>(?:\\.|[^\\\n]){0,4000}?)\2"""),
)
_AFTER_A_NAME = re.compile(r"""(?<![\w-])(?P<name>[\w-]+)(?:=|: )(?P<value>[^\s'",;&)]+)""")


@lru_cache(4096)
def _plain_name(name: str) -> str:
    return name.strip("-").replace("-", "_").lower()


def sounds_secret(name: str) -> bool:
    return bool(_SOUNDS_SECRET.search(plain := _plain_name(name))) and not _OF_TRAINING.search(plain)


def is_allowed(name: str, value: str) -> bool:
    """Whether this value of a flag or a variable may be written down. A variable's name in it always may."""
    value = _REFERENCE.sub("", value).strip()
    if _SWITCH.fullmatch(value):
        return True
    says_where_it_is_kept = _plain_name(name).endswith(("_path", "_file", "_dir")) and _PATH.fullmatch(value)
    if sounds_secret(name) and not says_where_it_is_kept:
        is_a_count_of_tokens = "token" in name.lower() and value.isdigit() and len(value) <= 4
        return is_a_count_of_tokens or value in ("0", "1")
    if plain_text(value) != value or _ADDRESSES_AN_ACCOUNT.search(value):
        return False
    return bool(
        _NUMBERS.fullmatch(value) or _PATH.fullmatch(value) or _TAKES_A_WORD.fullmatch(_plain_name(name))
    )


def plain_text(text: str) -> str:
    """Only words, numbers and paths are left. An address keeps neither its user nor its query."""
    text = _ADDRESS.sub(_without_user_and_query, text)
    text = _SCHEME.sub(rf"\1{HIDDEN}", text)
    text = _AFTER_A_NAME.sub(lambda m: _judged(m) if sounds_secret(m["name"]) else m[0], text)
    return _LONG_TOKEN.sub(lambda m: m[0] if _reads_as_words(m[0]) else HIDDEN, text)


def plain_output(text: str) -> str:
    """As `plain_text`, for what a program printed, in which a named value also has to be allowed."""
    for pattern in _PRINTED:
        text = pattern.sub(_judged, text)
    return plain_text(text)


def each_text(document: Any, change: Callable[[str], str], but: Collection[str] = ()) -> Any:
    """A dumped value with every text changed, so that a field which is added later is not forgotten."""
    if isinstance(document, dict):
        return {key: each if key in but else each_text(each, change, but) for key, each in document.items()}
    if isinstance(document, list | tuple):
        return type(document)(each_text(each, change, but) for each in document)
    return change(document) if isinstance(document, str) else document


def _without_user_and_query(address: re.Match[str]) -> str:
    user, place, query = address.groups()
    return (f"{HIDDEN}@" if user else "") + place + (f"?{HIDDEN}" if query else "")


def _judged(match: re.Match[str]) -> str:
    if is_allowed(match["name"], re.sub(r"""['"]""", "", match["value"])):
        return match[0]
    start, end = (at - match.start() for at in match.span("value"))
    return match[0][:start] + HIDDEN + match[0][end:]


@lru_cache(4096)
def _reads_as_words(token: str) -> bool:
    """As `ColumnParallelLinear` and `qwen3_30b_a3b` do, and a random key does not."""
    runs = re.findall(rf"[A-Za-z\d]{{{_LONGEST_WORD + 1},}}", token)
    runs = [run for run in runs if not _A_LETTER_FOR_EACH_LAYER.fullmatch(run)]
    is_a_key = _UUID.search(token) or any(map(_HEXADECIMAL.fullmatch, runs))
    return not is_a_key and all(_is_speakable(_LAYOUT.sub("", run)) for run in runs)


def _is_speakable(run: str) -> bool:
    parts = _SYLLABLES.findall(run)
    numbers, words = [part for part in parts if part.isdigit()], [part for part in parts if part.isalpha()]
    if len(run) <= _LONGEST_WORD or not words:
        return len(run) <= _LONGEST_NUMBER
    letters_per_part = 3.2 if len(run) < 24 else 4.2
    is_choppy = len(run) < letters_per_part * len(parts) or len(numbers) > 2
    has_few_vowels = len(re.findall("[aeiou]", run.lower())) < 0.22 * sum(map(len, words))
    return not (is_choppy or has_few_vowels or any(map(_UNSPEAKABLE.search, words)))
