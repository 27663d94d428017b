"""The times of models' kernels, their totals, and how sure those are. Any number of models takes one call."""

import math
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgemeter.lowering.rows import Row
from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.domain import OodScore
from edgemeter.predictor.features import Array
from edgemeter.predictor.prices import (
    ERROR_MS,
    FALLBACK_MS,
    ID_BYTES,
    IS_CONVOLUTION,
    MS,
    NUMBER,
    OP,
    OUTSIDE_MS,
    WORK,
    WRITES,
    Prices,
)
from edgemeter.records.results.evaluation import Z90

# Sigmas of a logarithm, for time that the cost models were not trained on.
_OUTSIDE_SIGMA = 0.2
_FALLBACK_SIGMA = 0.5


class Times(msgspec.Struct, gc=False):
    """Of one model."""

    total_ms: float
    sigma: float  # of the logarithm of the total, from the kernels alone
    outside_ms: float  # in kernels outside the trained range
    fallback_ms: float  # in kernels estimated by another key's cost model
    fallback_ms_by_key: dict[int, float]  # by the keys' numbers, in the order in which they first run
    has_convolution: bool
    ood_sigma: float  # from how unlike the training networks it is
    priced: Array  # a row for each kernel, with all of its runs

    @property
    def kernel_ms(self) -> list[float]:
        return self.priced[:, MS].tolist()  # type: ignore[no-any-return]

    @property
    def numbers(self) -> NDArray[np.intp]:
        """Each kernel's key, as the CostModels number them."""
        return self.priced[:, NUMBER].astype(np.intp)

    @property
    def untimed_size_ms(self) -> Array:
        """Each kernel's time, if it is far larger than any that its own cost model was trained on."""
        return np.asarray(self.priced[:, OUTSIDE_MS] * (self.priced[:, FALLBACK_MS] == 0))

    def interval(self, sigma: float) -> tuple[float, float]:
        factor = math.exp(Z90 * math.hypot(sigma, self.sigma))
        return self.total_ms / factor, self.total_ms * factor


def estimate_many(
    prices: Prices, models: Sequence[tuple[bytes, list[int] | None]], ood_score: OodScore | None = None
) -> list[Times]:
    """Each model is its kernels' ids, and how often each runs, or None for once. Equal kernels share one error.

    Sums run in order, so that a model's figures are the same to the last bit in any batch.
    """
    lengths = [len(ids) // ID_BYTES for ids, _ in models]
    *starts, _ = ends = list(accumulate(lengths, initial=0))
    ids = np.frombuffer(b"".join([ids for ids, _ in models]), np.int64)
    owners = np.arange(len(models)).repeat(lengths)
    twins = _twins(ids, ends, len(prices))
    priced = prices.of(ids, owners, twins)
    if any(times for _, times in models):
        runs = chain.from_iterable(times or [1] * length for (_, times), length in zip(models, lengths, strict=True))
        priced[:, :WRITES] *= np.array(list(runs))[:, None]
    errors = priced[:, ERROR_MS]
    errors *= np.bincount(twins, errors)[twins]  # which add up to the squares of the equal kernels' sums
    sums = np.add.reduceat(priced, starts).tolist()
    found = []
    for (start, end), own in zip(pairwise(ends), sums, strict=True):
        total_ms, square, outside_ms, fallback_ms = own[:WRITES]
        convolves = own[IS_CONVOLUTION] > 0
        error_ms = math.hypot(math.sqrt(square), outside_ms * _OUTSIDE_SIGMA, fallback_ms * _FALLBACK_SIGMA)
        sigma = error_ms / total_ms if total_ms else 0.0
        found.append(Times(total_ms, sigma, outside_ms, fallback_ms, {}, convolves, 0.0, priced[start:end].copy()))
    if any(times.fallback_ms for times in found):
        untimed = priced[:, FALLBACK_MS].nonzero()[0]
        for owner, row in zip(owners.take(untimed).tolist(), priced.take(untimed, 0).tolist(), strict=True):
            by_key = found[owner].fallback_ms_by_key
            by_key[int(row[NUMBER])] = by_key.get(int(row[NUMBER]), 0.0) + row[FALLBACK_MS]
    if ood_score:
        totals = [(length, own[WRITES], own[WORK]) for length, own in zip(lengths, sums, strict=True)]
        for times, sigma in zip(found, ood_score.sigmas(owners, priced[:, OP].astype(np.intp), totals), strict=True):
            times.ood_sigma = sigma
    return found


def _twins(ids: NDArray[np.int64], ends: list[int], count: int) -> NDArray[np.intp]:
    """For each kernel, the place of one in its model that stands for all that equal it."""
    twins = np.arange(len(ids))
    places = np.empty(count, np.intp)  # by id
    for start, end in pairwise(ends):
        own = ids[start:end]
        places[own] = twins[start:end]
        twins[start:end] = places[own]
    return twins


def estimate_known(cost_models: CostModels, kernels: Sequence[Row]) -> Times:
    """Of the kernels that have a cost model."""
    known = [row for row in kernels if cost_models.numbers[row[0]] is not None]
    prices = Prices(cost_models)
    ids = b"".join([prices.id_of(key, size) or b"" for key, size, _ in known])
    return estimate_many(prices, [(ids, [times for _, _, times in known])])[0]
