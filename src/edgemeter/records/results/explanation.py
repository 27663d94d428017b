"""What `explain` answers."""

from typing import Literal

import msgspec

from edgemeter.records.results.shown import Shown
from edgemeter.records.setup import Setup

Certainty = Literal["shown", "suspected"]
Cause = Literal[
    "warmup",
    "unstable",
    "throttling",
    "contention",
    "affinity",
    "frequency",
    "threads",
    "abi",
    "runtime",
    "delegate",
    "settings",
    "fallback",
    "constant_factor",
    "hotspot",
    "model",
    "unsupported",
    "noise",
]


class Finding(msgspec.Struct, frozen=True):
    """`ms` is the time that it accounts for, and `share` its part of the gap, or of the one result."""

    cause: Cause
    evidence: str
    advice: str
    certainty: Certainty = "shown"
    ms: float | None = None
    share: float | None = None


class Side(msgspec.Struct, frozen=True):
    """`latency_ms` is the figure that was compared, and None for a table."""

    source: str
    kind: Literal["measurement", "prediction", "table"]
    model: str | None
    latency_ms: float | None
    statistic: str | None
    setup: Setup


class Pair(msgspec.Struct, frozen=True):
    """One layer, op type or model, on both sides."""

    name: str
    a_ms: float | None
    b_ms: float | None
    op: str | None = None

    @property
    def gap_ms(self) -> float:
        return (self.b_ms or 0.0) - (self.a_ms or 0.0)


class Explanation(Shown, frozen=True, kw_only=True):
    """Findings come in the order of the time that they account for. `ratio` is B over A."""

    ratio: float | None
    findings: tuple[Finding, ...]
    a: Side
    b: Side | None = None
    noise: float | None = None  # the gap that two takings of one result could show, as a share
    differences: tuple[str, ...] = ()
    unknown: dict[str, tuple[str, ...]] = {}  # the Setup's fields that side `a` or `b` does not record
    op_types: tuple[Pair, ...] = ()
    layers: tuple[Pair, ...] = ()
    models: tuple[Pair, ...] = ()
    warnings: tuple[str, ...] = ()


def ranked(findings: list[Finding]) -> tuple[Finding, ...]:
    """Those of unknown size keep their order, after those that account for some time and before the rest."""
    return tuple(sorted(findings, key=lambda each: (each.ms == 0, each.ms is None, -abs(each.ms or 0))))
