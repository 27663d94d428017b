"""Changes that would bring a model within a budget."""

import msgspec

from edgemeter.records.budget import Judgement, Verdict, best
from edgemeter.records.doubts import Doubt
from edgemeter.records.results.shown import Shown
from edgemeter.records.setup import Setup


class PeakTensor(msgspec.Struct, frozen=True):
    name: str  # of the module or the op that writes it, or else of an input
    op: str | None
    shape: tuple[int, ...]
    dtype: str
    bytes: int


class Option(msgspec.Struct, frozen=True, kw_only=True):
    change: str
    latency_ms: float
    low_ms: float
    high_ms: float
    fits: bool  # its verdict is `fits`
    retrain: bool  # its weights no longer suit it
    memory_mb: float | None = None
    threads: int | None = None
    precision: str | None = None
    measured_ms: float | None = None
    file: str | None = None
    verdict: Verdict | None = None
    verdict_reason: str | None = None


class Advice(Shown, frozen=True, kw_only=True):
    model: str
    predictor: str
    setup: Setup
    max_ms: float | None
    latency_ms: float  # as the model is
    low_ms: float
    high_ms: float
    fits: bool
    options: tuple[Option, ...]  # with the least change first. If none comes within the budget, the nearest
    max_mb: float | None = None
    memory_mb: float | None = None
    peak_tensors: tuple[PeakTensor, ...] = ()  # with `max_mb`: those that are needed at one time
    measured_ms: float | None = None
    verdict: Verdict | None = None
    verdict_reason: str | None = None
    doubts: tuple[Doubt, ...] = ()
    warnings: tuple[str, ...] = ()


def budget_words(found: Advice) -> str:
    limits = (found.max_ms, "ms"), (found.max_mb, "MB")
    return " and ".join(f"{limit:g} {unit}" for limit, unit in limits if limit is not None)


def best_judgement(found: Advice) -> Judgement:
    """Of the model as it is, and of its options."""
    verdicts = [(found.verdict, found.verdict_reason), *((each.verdict, each.verdict_reason) for each in found.options)]
    return best([Judgement(verdict or "over", reason or "") for verdict, reason in verdicts])
