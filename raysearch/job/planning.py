"""How long a training is, and what its devices cost."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Annotated

from pydantic import BeforeValidator

from raysearch.errors import InputError
from raysearch.job.presets import PRESETS
from raysearch.job.value import Positive, Value

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?"
_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12, "million": 6, "billion": 9, "trillion": 12}
_COUNT = re.compile(rf"({_NUMBER})\s*({'|'.join(_POWERS)})(?:\s*tokens)?")
_IN_THOUSANDS = re.compile(r"\d{1,3}(?:[,\s]\d{3})+")
_CURRENCY = "[$€£¥￥]"
_PRICE = re.compile(rf"{_CURRENCY}?\s*({_NUMBER})\s*{_CURRENCY}?(?:/h(?:r|our)?)?")
_MOST_TOKENS, _HIGHEST_PRICE = 10**18, 1e9
_PRICE_FORMS = "should be a positive number, as in 2.5, or one for each hardware, as in h100=2.5,gb200=6"


def read_count(value: object) -> Decimal | None:
    """Of 2e12, 2T, 15 billion, 2_000_000 or 2,000,000. None for anything else."""
    text = str(value).strip().lower().replace("_", "")
    match = _COUNT.fullmatch(re.sub(r"\D", "", text) if _IN_THOUSANDS.fullmatch(text) else text)
    return Decimal(match[1]).scaleb(_POWERS[match[2]]) if match else None


def _read_tokens(value: object) -> int:
    # A float that a caller worked out, such as 20 tokens for each of 8.03e9 parameters, may not be whole.
    count = read_count(f"{value:.0f}" if isinstance(value, float) and value > 1e6 else value)
    if count is None or not 1 <= count <= _MOST_TOKENS or count % 1:
        raise ValueError("should be a whole number from 1 to 1e18, as in 2e12, 2T, 1.5B or 2_000_000")
    return int(count)


def _one_price(value: object) -> float:
    match = _PRICE.fullmatch(str(value).strip().lower())
    if not match or not 0 < float(match[1]) <= _HIGHEST_PRICE:
        raise ValueError(_PRICE_FORMS)
    return float(match[1])


def _key(hardware_name: object) -> str:
    """A job file's keys are read in lower case, and with underscores for dashes."""
    return str(hardware_name).strip().lower().replace("_", "-")


def _read_price(value: object) -> float | tuple[float, ...] | dict[str, float]:
    if len(currencies := set(re.findall(_CURRENCY, str(value)))) > 1:
        raise ValueError(f"should be in one currency, not in {' and '.join(sorted(currencies))}")
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        words = ",".join(map(str, value if isinstance(value, list | tuple) else [value])).split(",")
        if not any("=" in word for word in words):
            prices = tuple(map(_one_price, words))
            return prices if len(prices) > 1 else prices[0]
        pairs = [word.partition("=")[::2] for word in words]
    by_name = {_key(name): _one_price(price) for name, price in pairs}
    if len(by_name) < len(pairs):
        raise ValueError("should name each hardware once")
    return by_name


Prices = Positive | tuple[Positive, ...] | dict[str, Positive]


class Planning(Value):
    tokens: Annotated[int, BeforeValidator(_read_tokens)] | None = None
    """Tokens to train on, as in 2e12 or 2T. With it the result has days."""
    price: Annotated[Prices, BeforeValidator(_read_price)] | None = None
    """Of a device-hour, in any one currency: a number, or one for each hardware, by name or in order."""

    def price_of(self, hardware_name: str) -> float | None:
        """Prices that are in order must have got their names from `named_prices`."""
        assert not isinstance(self.price, tuple)
        return self.price.get(_key(hardware_name)) if isinstance(self.price, dict) else self.price


def named_prices(price: Prices | None, hardware_names: Sequence[str]) -> Prices | None:
    """Prices that are in the order of this hardware get its names. A price list may hold other presets."""
    names = list(map(_key, hardware_names))
    if isinstance(price, tuple):
        if len(price) != len(names):
            raise InputError(
                f"price has {len(price)} numbers, for {len(names)} hardware. Write a decimal point, as in "
                "2.5, or name each, as in h100=2.5,gb200=6"
            )
        return dict(zip(names, price, strict=True))
    for name in price if isinstance(price, dict) else ():
        if name not in (*names, *PRESETS):
            given = f" The hardware is {', '.join(hardware_names)}." if names else ""
            raise InputError(f"price names {name!r}, which is neither a preset nor your hardware.{given}")
    return price
