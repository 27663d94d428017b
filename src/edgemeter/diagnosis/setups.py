"""Differences between two Setups, as causes."""

from collections.abc import Iterator
from typing import NamedTuple

from edgemeter.diagnosis.commands import again
from edgemeter.diagnosis.layers import Result
from edgemeter.records.results.explanation import Cause
from edgemeter.records.results.measurement import Measurement
from edgemeter.records.setup import Setup

# The fields behind each cause, those that usually matter most first.
FIELDS: dict[Cause, tuple[str, ...]] = {
    "delegate": ("delegate",),
    "settings": ("cache_type", "flash_attention", "options"),
    "threads": ("threads",),
    "abi": ("abi",),
    "runtime": ("runtime", "runtime_version", "binary_sha256"),
    "frequency": ("frequency_khz", "governor"),
    "affinity": ("cpus",),
}
_HARDWARE = ("product", "cpu")
_WORTH_KNOWING = (
    "cpu",
    "abi",
    "runtime",
    "runtime_version",
    "delegate",
    "threads",
    "cpus",
    "governor",
    "frequency_khz",
)
_NAMES = {"cpus": "cores", "frequency_khz": "clock", "binary_sha256": "binary", "runtime_version": "version"}
_NAMES |= {"cache_type": "the cache's type", "flash_attention": "flash attention"}

_SUSPECTS: tuple[tuple[Cause, str, str, str], ...] = (
    ("abi", "abi", "the binary's ABI", "a 32-bit build can take 1.5 times as long"),
    ("frequency", "frequency_khz", "the clock", "time follows the clock"),
    ("affinity", "cpus", "the choice of cores", "big and little cores can differ severalfold"),
    ("threads", "threads", "the count of threads", "the tools' defaults differ"),
    ("delegate", "delegate", "the delegate", "newer builds apply XNNPACK unasked"),
)

# For each cause, the option of `measure` that sets it, and a value to try.
OPTIONS: dict[Cause, tuple[str, str]] = {
    "delegate": ("delegate", "NAME"),
    "threads": ("threads", "N"),
    "abi": ("binary", "BUILD_FOR_THE_DEVICE"),
    "runtime": ("runtime", "NAME"),
    "frequency": ("frequency", "max"),
    "affinity": ("cpus", "big"),
}


class Difference(NamedTuple):
    cause: Cause
    text: str


def shown(setup: Setup, field: str) -> str:
    value = getattr(setup, field)
    if value is None:
        return {"cpus": "not pinned", "frequency_khz": "not fixed"}.get(field, "unknown")
    if isinstance(value, bool) or value == "":
        return {True: "on", False: "off"}.get(value, "the defaults")
    if field == "cpus":
        return ",".join(map(str, value))
    return (
        f"{value / 1000:g} MHz" if field == "frequency_khz" else str(value)[: 12 if field == "binary_sha256" else None]
    )


def trying(cause: Cause, result: Result) -> str | None:
    """The command that measures the model with that cause under control."""
    return again(result, **dict([OPTIONS[cause]]))


def matching(cause: Cause, a: Result, b: Result) -> str | None:
    """The command that measures one side as the other was taken. Cores and clocks carry over only on one device."""
    field = FIELDS[cause][0]
    for model, follower in ((a, b), (b, a)):
        carries_over = cause not in ("affinity", "frequency") or not is_ours(follower) or _is_one_device(a, b)
        if cause != "abi" and getattr(model.setup, field) and isinstance(follower, Measurement) and carries_over:
            value = shown(model.setup, field).replace(" ", "")
            if value != getattr(follower.setup, field) and (command := again(follower, **{OPTIONS[cause][0]: value})):
                return command
    return trying(cause, b)


def _is_one_device(a: Result, b: Result) -> bool:
    return (a.setup.device, a.setup.cpu) == (b.setup.device, b.setup.cpu)


def differences(a: Setup, b: Setup) -> Iterator[Difference]:
    """A side that is pinned differs from one that does not say so. Other unknowns are not differences."""

    def differing(fields: tuple[str, ...]) -> str:
        values = ((field, getattr(a, field), getattr(b, field)) for field in fields)
        unequal = [f for f, x, y in values if x != y and (None not in (x, y) or f in ("cpus", "frequency_khz"))]
        return "; ".join(
            f"{_NAMES.get(field, field)}: {shown(a, field)} in A, {shown(b, field)} in B" for field in unequal
        )

    if text := differing(_HARDWARE):
        yield Difference("constant_factor", f"these are different devices ({text})")
    yield from (Difference(cause, text) for cause, fields in FIELDS.items() if (text := differing(fields)))


def unknown_fields(result: Result) -> tuple[str, ...]:
    """Where edgemeter looked at the device, no cores and no clock mean that none were set."""
    looked = ("cpus", "frequency_khz") if result.setup.device_abi else ()
    return tuple(field for field in _WORTH_KNOWING if getattr(result.setup, field) is None and field not in looked)


def suspects(a: Result, b: Result) -> Iterator[Difference]:
    """What could differ, because a side does not record it."""
    for cause, field, name, why in _SUSPECTS:
        sides = {label: field in unknown_fields(result) for label, result in (("A", a), ("B", b))}
        if missing := [label for label, unknown in sides.items() if unknown]:
            other = "" if len(missing) == 2 else f" ({shown((b if sides['A'] else a).setup, field)} in the other)"
            yield Difference(cause, f"{name} is not recorded in {' or '.join(missing)}{other}; {why}")


def is_ours(result: Result) -> bool:
    """Whether edgemeter took it and looked at the device, so that its Setup is whole."""
    return isinstance(result, Measurement) and result.setup.device_abi is not None
