"""A clock, as users write it."""

import re

from edgemeter.records.errors import UsageError

_KHZ = {"ghz": 1e6, "mhz": 1e3, "khz": 1.0}


def khz_of(frequency: str | int) -> int | None:
    """None for what is no clock. A bare number is in kHz."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([gmk]hz)?", str(frequency).lower().replace(" ", ""))
    khz = round(float(match[1]) * _KHZ[match[2] or "khz"]) if match else 0
    return khz if 10_000 <= khz <= 10_000_000 else None


def parse_frequency(frequency: str | int) -> int | str:
    """kHz, or `max` or `min`."""
    if (text := str(frequency).lower().strip()) in ("max", "min"):
        return text
    if not (khz := khz_of(frequency)):
        raise UsageError("--frequency", f"{frequency!r} is not a clock", "Write 1.8GHz, 1800MHz, kHz, max or min")
    return khz
