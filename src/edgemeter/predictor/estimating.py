"""The totals of models' kernels, and how sure they are. Any number of models is estimated in one call."""

import math
from collections.abc import Sequence
from itertools import accumulate, chain, count, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgemeter.graph.ops import Op
from edgemeter.lowering.kernel_graph import Row
from edgemeter.lowering.rows import parse_key
from edgemeter.predictor.cost_models import ROW, CostModels
from edgemeter.predictor.features import Array, Features, bytes_of
from edgemeter.records.results.evaluation import Z90

# Sigmas of a logarithm, for time that the cost models were not trained on.
_OUTSIDE_SIGMA, _FALLBACK_SIGMA = 0.2, 0.5


class Estimate(NamedTuple):
    total_ms: float
    sigma: float  # of the logarithm of the total, from the kernels alone
    outside_ms: float  # in kernels outside the trained range
    fallback_ms: float  # in kernels estimated by another key's cost model
    mean_writes: float
    mean_work: float
    kernel_ms: list[float]
    keys: list[int]  # each kernel's, by the numbers of the CostModels
    outside: NDArray[np.bool_]

    def interval(self, sigma: float) -> tuple[float, float]:
        factor = math.exp(Z90 * math.hypot(sigma, self.sigma))
        return self.total_ms / factor, self.total_ms * factor


def estimate_many(cost_models: CostModels, models: Sequence[tuple[list[bytes], list[int]]]) -> list[Estimate]:
    """Each model is its kernels' rows, and how often each runs. Equal kernels are estimated once, and share one error.

    Sums run in order, so that a model's figures are the same to the last bit in any batch.
    """
    distinct: list[bytes] = []
    places: list[int] = []
    widths = []
    for rows, _ in models:
        slots = dict(zip(dict.fromkeys(rows), count(len(distinct))))
        places += map(slots.__getitem__, rows)
        distinct += slots
        widths.append(len(slots))
    table = np.frombuffer(b"".join(distinct)).reshape(len(distinct), -1)
    which, owner = np.array(places), np.arange(len(models)).repeat(widths)
    numbers, copies = table[:, 0].astype(np.intp), np.bincount(which)

    def by_model(values: Array) -> Array:
        return np.asarray(np.bincount(owner, values), np.float64)

    sizes = table[:, 1:]
    features = Features(sizes, [by_model(each * copies)[owner] for each in bytes_of(sizes)])
    chosen = cost_models.rows[numbers]
    distinct_ms = cost_models.estimate(chosen, features)
    if cost_models.is_from_table and features["batch"].max() > 1:
        _bound_dense_batches(cost_models, numbers, features, distinct_ms)
    kernel_ms = distinct_ms[which]
    if any(times.count(1) < len(times) for _, times in models):
        kernel_ms *= list(chain.from_iterable(times for _, times in models))
    own = np.asarray(np.bincount(which, kernel_ms), np.float64)
    outside, counts = cost_models.outside(chosen, features), by_model(np.asarray(copies, np.float64))
    sums = (
        by_model(own),
        by_model((own * cost_models.sigmas[chosen]) ** 2),
        by_model(own * outside),
        by_model(own * cost_models.falls_back[numbers]),
        by_model(features["writes"] * copies) / counts,
        by_model(features["macs"] * copies) / counts,
    )
    each_ms, keys, beyond = kernel_ms.tolist(), numbers[which].tolist(), outside[which]
    bounds = pairwise(accumulate((len(rows) for rows, _ in models), initial=0))
    found = []
    for (total, squares, outside_ms, fallback_ms, *means), (start, end) in zip(
        np.array(sums).T.tolist(), bounds, strict=True
    ):
        error_ms = math.hypot(math.sqrt(squares), outside_ms * _OUTSIDE_SIGMA, fallback_ms * _FALLBACK_SIGMA)
        figures = total, error_ms / total if total else 0.0, outside_ms, fallback_ms, means[0], means[1]
        found.append(Estimate(*figures, each_ms[start:end], keys[start:end], beyond[start:end]))
    return found


def _bound_dense_batches(cost_models: CostModels, numbers: NDArray[np.intp], features: Features, ms: Array) -> None:
    """Tables hold no batches, so their fits leave a dense layer of N samples unrelated to that of one.

    It reads the same weights, and at worst it takes the samples in turn.
    """
    for place in np.flatnonzero((features["rows"] == features["batch"]) & (features["batch"] > 1)).tolist():
        key = parse_key(cost_models.keys[numbers[place]])
        if key.op is Op.DENSE and not key.variant and (number := cost_models.number(f"{key}vector")) is not None:
            one_ms = cost_models.estimate(cost_models.rows[[number]], features.of_one_sample.at(place))[0]
            ms[place] = min(max(ms[place], one_ms), one_ms * features["batch"][place])


def estimate_known(cost_models: CostModels, kernels: Sequence[Row]) -> Estimate:
    """Of the kernels that have a cost model."""
    known = [(number, *kernel[1:]) for kernel in kernels if (number := cost_models.number(kernel[0])) is not None]
    return estimate_many(
        cost_models, [([ROW.pack(number, *size) for number, size, _ in known], [each[2] for each in known])]
    )[0]
