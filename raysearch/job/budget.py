"""How much a run may spend."""

import re
from typing import Any

from pydantic import model_validator

from raysearch.job.value import Positive, Value

_NUMBER = r"(\d{1,9}(?:[.,]\d{1,9})?)\s*"
_DEVICE_HOURS = re.compile(rf"{_NUMBER}(?:dh|(?:device|gpu|npu)[-_ ]?(?:h|hrs?|hours?))")
_TIME = re.compile(
    rf"(?:{_NUMBER}(?:d|days?)\s*)?(?:{_NUMBER}(?:h|hrs?|hours?)\s*)?"
    rf"(?:{_NUMBER}(?:m|mins?|minutes?)\s*)?(?:{_NUMBER}(?:s|secs?|seconds?))?"
)
_UNITS_S = (86_400, 3_600, 60, 1)


class Budget(Value):
    """Written as 90s, 45m, 1h30m, or 8dh for eight device-hours."""

    seconds: Positive | None = None
    device_hours: Positive | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if isinstance(value, dict | Budget):
            return value
        text = str(value).strip().lower()
        if match := _DEVICE_HOURS.fullmatch(text):
            return {"device_hours": _number(match[1])}
        if text and (match := _TIME.fullmatch(text)):
            return {"seconds": sum(_number(n) * s for n, s in zip(match.groups("0"), _UNITS_S, strict=True))}
        raise ValueError("should be a time such as 45m or 1h30m, or device-hours such as 8dh")


def _number(text: str) -> float:
    return float(text.replace(",", "."))
