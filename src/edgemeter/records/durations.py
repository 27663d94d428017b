"""Lengths of time as people write them."""

import re

from edgemeter.records.errors import UsageError

_UNITS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_PART = r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(ms|sec|min|s|m|h)"
_MAX_S = 7 * 24 * 3600


def seconds(value: str | float, option: str) -> float:
    """`90`, `90s`, `200ms`, `1m30s`, `2h`. A bare number is seconds."""
    text = str(value).replace(" ", "").lower()
    text += "s" if re.fullmatch(r"[0-9.]+", text) else ""
    if isinstance(value, int | float):
        total = float(value)
    elif re.fullmatch(f"({_PART}){{1,3}}", text):
        total = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))
    else:
        raise UsageError(option, f"{value!r} is not a length of time", "Write it as 200ms, 90s, 10m or 1h")
    if not 0 < total <= _MAX_S:
        raise UsageError(option, f"{value} is out of range", "Give more than zero and at most a week")
    return total


def ms(value: float | None) -> str:
    if value is None:
        return "unknown"
    return (
        f"{value:,.{0 if value >= 1000 else 1 if value >= 100 else 2 if value >= 1 else 3 if value >= 0.01 else 4}f} ms"
    )
