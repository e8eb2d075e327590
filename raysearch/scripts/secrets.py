"""Keeps the secrets of an environment or a command line out of what is written down."""

import re
from collections.abc import Iterable, Mapping, Sequence

_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|apikey|webhook|cookie|private"
    r"|token$|key$|(?:^|[-_])(?:key|token|pass|pwd|pat|auth|ak|sk|dsn)(?:$|[-_])",
    re.IGNORECASE,
)
_SETTING = re.compile(r"true|false|none|null|disabled?|enabled?|offline|online|[-+\d.,]{1,7}", re.IGNORECASE)
_PASSWORD_IN_ADDRESS = re.compile(r"(?<=://)[^/\s@]+(?=@)")
# A secret may have any name. What it cannot help is being one long word that is not a path.
_OPAQUE = re.compile(r"[^\s/.~$]\S{11,}")
_ORDINARY = re.compile(
    r"(?:PYTORCH|TORCH|NCCL|HCCL|GLOO|CUDA|ASCEND|NVTE|MALLOC|LC|XDG|CONDA|MASTER)_.*|.*(?:PATH|DIR|HOME|NAME)"
    r"|TERM|LANG|USER|LS_COLORS"
)
_SHORTEST = 4


def is_secret(name: str, value: str) -> bool:
    """Whether the name says so."""
    if name == "PWD" or name.endswith("_SOCK") or len(value) < _SHORTEST or _SETTING.fullmatch(value):
        return False
    return bool(_SECRET_NAME.search(name) or _PASSWORD_IN_ADDRESS.search(value))


def secret_arguments(args: Sequence[str]) -> list[tuple[str, str]]:
    """Flags such as --hf-token, with their values."""
    pairs = []
    for word, following in zip(args, [*args[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if word.startswith("--") and (equals or not following.startswith("--")):
            pairs.append((name.lstrip("-"), value if equals else following))
    return [pair for pair in pairs if is_secret(*pair)]


class Secrets:
    """Replaces each secret, and each value that could be one, by its name."""

    def __init__(self, *environments: Mapping[str, str] | Iterable[tuple[str, str]]) -> None:
        self._names: dict[str, str] = {}
        for environment in environments:
            for name, value in dict(environment).items():
                if is_secret(name, value) or (_OPAQUE.fullmatch(value) and not _ORDINARY.fullmatch(name)):
                    # A key of several lines is printed line by line, and repr() escapes.
                    forms = {
                        value,
                        repr(value)[1:-1],
                        *value.splitlines(),
                        *_PASSWORD_IN_ADDRESS.findall(value),
                    }
                    self._names |= {form: name for form in forms if len(form) >= _SHORTEST}

    def hide(self, text: str) -> str:
        if self._names:
            values = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True)))
            text = re.sub(values, lambda match: f"<{self._names[match[0]]}>", text)
        return _PASSWORD_IN_ADDRESS.sub("<hidden>", text)
