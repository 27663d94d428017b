"""Changes that would bring a model within a budget."""

import msgspec

from edgemeter.records.setup import Setup
from edgemeter.records.shown import Shown


class Option(msgspec.Struct, frozen=True, kw_only=True):
    change: str
    latency_ms: float
    low_ms: float
    high_ms: float
    fits: bool
    retrain: bool  # its weights no longer suit it
    threads: int | None = None
    precision: str | None = None
    measured_ms: float | None = None
    file: str | None = None


class Advice(Shown, frozen=True, kw_only=True):
    model: str
    predictor: str
    setup: Setup
    max_ms: float
    latency_ms: float  # as the model is
    low_ms: float
    high_ms: float
    fits: bool
    options: tuple[Option, ...]  # those that fit, with the least change first. If none does, the nearest
    measured_ms: float | None = None
    warnings: tuple[str, ...] = ()
