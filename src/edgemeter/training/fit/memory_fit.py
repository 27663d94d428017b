"""From the peak memory of a build's networks to a memory model."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import median

import numpy as np

from edgemeter.lowering.footprint import AMOUNTS
from edgemeter.lowering.kernels import CALL_KEY
from edgemeter.lowering.rows import SIZE_FIELDS
from edgemeter.predictor.quantities.memory import EXACT, SLACK_MB, MemoryModel
from edgemeter.training.fit.dataset import Dataset, Kernels
from edgemeter.training.fit.holdout import UNKNOWN_SIGMA, sigma_of
from edgemeter.training.fit.prior import Prior, amounts_prior, knows_memory, memory_prior
from edgemeter.training.fit.solver import fit
from edgemeter.training.journal import Peak

Amounts = Mapping[str, float]

_TOO_FEW = 5  # networks, to do better than what is known of the runtime


def fit_memory(peaks: Sequence[Peak], runtime: str | None) -> MemoryModel | None:
    """None for a runtime that we know nothing of. The interval comes from leaving out one network at a time."""
    prior, rows = memory_prior(runtime), np.arange(len(peaks))
    own = [peak.runtime_mb for peak in peaks if peak.runtime_mb is not None]
    runtime_mb = round(median(own), 1) if own else None
    if len(peaks) < _TOO_FEW and knows_memory(runtime):
        return MemoryModel(samples=0, spread=UNKNOWN_SIGMA, coefficients=_usual(prior) | EXACT, runtime_mb=runtime_mb)
    if not peaks:
        return None
    sizes_mb = [max(peak.peak_mb - peak.amounts.get("state", 0), 0.01) for peak in peaks]
    data = _dataset([peak.amounts for peak in peaks], sizes_mb, AMOUNTS)
    counts_without = [_counts(data.only(rows[rows != row]), prior) for row in rows if len(rows) > 1]
    held_out = list(map(_size_mb, peaks, counts_without))
    errors = np.log((np.array(held_out) + SLACK_MB) / (data.ms[: len(held_out)] + SLACK_MB))
    coefficients = _counts(data, prior) | EXACT
    return MemoryModel(samples=len(peaks), spread=sigma_of(errors), coefficients=coefficients, runtime_mb=runtime_mb)


def _usual(prior: Prior) -> dict[str, float]:
    return {term.feature: copies for term, copies in prior.costs.items()}


def _counts(data: Dataset, prior: Prior) -> dict[str, float]:
    """The usual ones, unless the data clearly show others."""
    usual, fitted = _usual(prior), fit(data, prior).coefficients[CALL_KEY]
    is_as_usual = all(1 / prior.stands_within < fitted[name] / usual[name] < prior.stands_within for name in usual)
    return usual if is_as_usual else fitted


def _size_mb(peak: Peak, counts: Amounts) -> float:
    return sum(copies * peak.amounts.get(name, 0) for name, copies in counts.items())


def fit_amounts(amounts: Sequence[Amounts], sizes_mb: Sequence[float], expected: Amounts) -> Amounts:
    """The coefficients of the amounts that are `expected`, for a published table of sizes."""
    return fit(_dataset(amounts, sizes_mb, expected), amounts_prior("published_memory", expected)).coefficients[
        CALL_KEY
    ]


def _dataset(amounts: Sequence[Amounts], sizes_mb: Sequence[float], names: Iterable[str]) -> Dataset:
    whole = Kernels.of([(CALL_KEY, (0,) * len(SIZE_FIELDS), 1)])
    data = Dataset([whole] * len(amounts), sizes_mb)
    data.columns = {name: np.array([each.get(name, 0) for each in amounts]) for name in names}
    return data
