"""How close predictions came to measurements."""

from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgemeter.records.results.shown import Shown
from edgemeter.records.setup import Setup

Z90 = 1.645  # sigmas, that hold nine in ten


class Scored(msgspec.Struct, frozen=True):
    """One model, predicted and measured. `error` is relative and signed, with drift removed."""

    model: str
    measured_ms: float
    latency_ms: float
    low_ms: float
    high_ms: float
    unsupported: tuple[str, ...] = ()
    drift: float | None = None
    error: float = 0.0


class Scores(msgspec.Struct, frozen=True, kw_only=True):
    """Shares and errors run from 0 to 1."""

    count: int
    within_5: float
    within_10: float
    covered: float
    median_error: float
    median_half_width: float
    spearman: float | None


class Failure(msgspec.Struct, frozen=True):
    """A model that could not be scored."""

    model: str
    error: str


class Evaluation(Scores, Shown, frozen=True, kw_only=True):
    """Scores with the device's drift removed. `raw` has them as measured.

    `drift` is the yardstick's time now over its time at the build: 1.05 means 5% slower.
    """

    predictor: str | None = None
    setup: Setup | None = None  # the predictor's
    drift: float | None = None
    raw: Scores | None = None
    models: tuple[Scored, ...] = ()
    failures: tuple[Failure, ...] = ()
    warnings: tuple[str, ...] = ()


def score(rows: Sequence[Scored]) -> Evaluation:
    """Each model's own drift is removed from it, since a device can change between one model and the next."""
    models = [msgspec.structs.replace(r, error=r.latency_ms * (r.drift or 1) / r.measured_ms - 1) for r in rows]
    drifts = [row.drift for row in rows if row.drift]
    return Evaluation(
        **msgspec.structs.asdict(_scores(rows, remove_drift=True)),
        drift=float(np.median(drifts)) if drifts else None,
        raw=_scores(rows, remove_drift=False),
        models=tuple(models),
    )


def _scores(rows: Sequence[Scored], *, remove_drift: bool) -> Scores:
    predicted, low, high, measured = np.array(
        [(row.latency_ms, row.low_ms, row.high_ms, row.measured_ms / (row.drift or 1) ** remove_drift) for row in rows]
    ).T
    error = np.abs(predicted / measured - 1)
    ranked = np.ptp(predicted) > 0 and np.ptp(measured) > 0
    return Scores(
        count=len(rows),
        within_5=float(np.mean(error <= 0.05)),
        within_10=float(np.mean(error <= 0.10)),
        covered=float(np.mean((low <= measured) & (measured <= high))),
        median_error=float(np.median(error)),
        median_half_width=float(np.median((high - low) / 2 / predicted)),
        spearman=float(np.corrcoef(_ranks(predicted), _ranks(measured))[0, 1]) if ranked else None,
    )


def _ranks(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Ties share the mean of their ranks."""
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / 2
