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
from edgemeter.training.fit.prior import amounts_prior, knows_memory, memory_prior
from edgemeter.training.fit.solver import fit
from edgemeter.training.journal import Peak

Amounts = Mapping[str, float]

_TOO_FEW = 5  # networks, to do better than what is known of the runtime
_CLEARLY_OTHER = 1.2  # a build's networks are few and small, so its fit strays up to 16% from what suits real models


def fit_memory(peaks: Sequence[Peak], runtime: str | None) -> MemoryModel | None:
    """None for a runtime that we know nothing of. The interval comes from leaving out one network at a time."""
    prior, rows = memory_prior(runtime), np.arange(len(peaks))
    own = [peak.runtime_mb for peak in peaks if peak.runtime_mb is not None]
    runtime_mb = round(median(own), 1) if own else None
    usual = {term.feature: copies for term, copies in prior.costs.items()}
    if len(peaks) < _TOO_FEW and knows_memory(runtime):
        return MemoryModel(samples=0, spread=UNKNOWN_SIGMA, coefficients=usual | EXACT, runtime_mb=runtime_mb)
    if not peaks:
        return None
    sizes_mb = [max(peak.peak_mb - peak.amounts.get("state", 0), 0.01) for peak in peaks]
    data = _dataset([peak.amounts for peak in peaks], sizes_mb, AMOUNTS)
    held_out = np.array([fit(data.only(rows[rows != row]), prior).ms[row] for row in rows if len(rows) > 1])
    errors = np.log((held_out + SLACK_MB) / (data.ms[: len(held_out)] + SLACK_MB))
    fitted = fit(data, prior).coefficients[CALL_KEY]
    is_as_usual = all(abs(np.log(fitted[name] / copies)) < np.log(_CLEARLY_OTHER) for name, copies in usual.items())
    coefficients = (usual if is_as_usual and knows_memory(runtime) else fitted) | EXACT
    return MemoryModel(samples=len(peaks), spread=sigma_of(errors), coefficients=coefficients, runtime_mb=runtime_mb)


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
