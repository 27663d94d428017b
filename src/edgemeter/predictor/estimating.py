"""The times of models' kernels, their totals, and how sure those are. Any number of models takes one call."""

import math
from collections.abc import Sequence
from itertools import chain, count, filterfalse
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgemeter.lowering.kernel_graph import Row
from edgemeter.predictor.cost_models import ROW, CostModels
from edgemeter.predictor.features import Array, Features, bytes_of
from edgemeter.records.results.evaluation import Z90

# Sigmas of a logarithm, for time that the cost models were not trained on.
_OUTSIDE_SIGMA = 0.2
_FALLBACK_SIGMA = 0.5
# The columns of a priced kernel. The first four are times of one run.
_MS, _ERROR_MS, _OUTSIDE_MS, _FALLBACK_MS, _WRITES, _WORK, _NUMBER = range(_COLUMNS := 7)
_PRICE = np.dtype((np.void, 8 * _COLUMNS))
_MOST_REMEMBERED = 1 << 16  # kernels, for each predictor


class Times(NamedTuple):
    """Of one model."""

    total_ms: float
    sigma: float  # of the logarithm of the total, from the kernels alone
    outside_ms: float  # in kernels outside the trained range
    fallback_ms: float  # in kernels estimated by another key's cost model
    mean_writes: float
    mean_work: float
    priced: Array  # a row for each kernel, with all of its runs

    @property
    def kernel_ms(self) -> list[float]:
        return self.priced[:, _MS].tolist()  # type: ignore[no-any-return]

    @property
    def numbers(self) -> NDArray[np.intp]:
        """Each kernel's key, as the CostModels number them."""
        return self.priced[:, _NUMBER].astype(np.intp)

    @property
    def untimed_size_ms(self) -> Array:
        """Each kernel's time, if it is far larger than any that its own cost model was trained on."""
        return np.asarray(self.priced[:, _OUTSIDE_MS] * (self.priced[:, _FALLBACK_MS] == 0))

    def fallback_ms_by_key(self) -> dict[int, float]:
        """In the order in which the keys first run, so that it does not depend on how they were numbered."""
        totals: dict[int, float] = {}
        for row in self.priced[self.priced[:, _FALLBACK_MS] > 0].tolist():
            number = int(row[_NUMBER])
            totals[number] = totals.get(number, 0.0) + row[_FALLBACK_MS]
        return totals

    def interval(self, sigma: float) -> tuple[float, float]:
        factor = math.exp(Z90 * math.hypot(sigma, self.sigma))
        return self.total_ms / factor, self.total_ms * factor


def estimate_many(cost_models: CostModels, models: Sequence[tuple[list[bytes], list[int] | None]]) -> list[Times]:
    """Each model is its kernels' rows, and how often each runs, or None for once. Equal kernels share one error.

    Sums run in order, so that a model's figures are the same to the last bit in any batch.
    """
    distinct: list[bytes] = []
    places: list[int] = []
    starts = []
    first_distinct = []
    for rows, _ in models:
        starts.append(len(places))
        first_distinct.append(len(distinct))
        slots = dict(zip(dict.fromkeys(rows), count(len(distinct))))
        places += map(slots.__getitem__, rows)
        distinct += slots
    which = np.array(places)
    if cost_models.reads_whole_model:
        owner = np.arange(len(models)).repeat(np.diff([*first_distinct, len(distinct)]))
        priced = _price(cost_models, distinct, owner, np.bincount(which)).take(which, 0)
    else:
        priced = _price_or_recall(cost_models, distinct).take(which, 0)
    if any(times for _, times in models):
        runs = chain.from_iterable(times or [1] * len(rows) for rows, times in models)
        priced[:, :_WRITES] *= np.array(list(runs))[:, None]
    errors = np.bincount(which, priced[:, _ERROR_MS])
    squares = np.add.reduceat(errors * errors, first_distinct).tolist()
    sums = np.add.reduceat(priced, starts).tolist()
    found = []
    for start, end, square, own in zip(starts, [*starts[1:], len(places)], squares, sums, strict=True):
        total_ms, _, outside_ms, fallback_ms, writes, work, _ = own
        error_ms = math.hypot(math.sqrt(square), outside_ms * _OUTSIDE_SIGMA, fallback_ms * _FALLBACK_SIGMA)
        sigma = error_ms / total_ms if total_ms else 0.0
        kernels = end - start
        found.append(
            Times(total_ms, sigma, outside_ms, fallback_ms, writes / kernels, work / kernels, priced[start:end])
        )
    return found


def _price_or_recall(cost_models: CostModels, rows: list[bytes]) -> Array:
    """For cost models that read nothing but the kernel itself."""
    memo = cost_models.prices
    if len(memo) > _MOST_REMEMBERED:
        memo = cost_models.prices = {}
    if new := list(dict.fromkeys(filterfalse(memo.__contains__, rows))):
        packed: list[Any] = _price(cost_models, new).view(_PRICE).ravel().tolist()
        memo.update(zip(new, packed, strict=True))
    return np.frombuffer(b"".join(map(memo.__getitem__, rows))).reshape(-1, _COLUMNS)


def _price(
    cost_models: CostModels,
    rows: list[bytes],
    owner: NDArray[np.intp] | None = None,
    copies: NDArray[np.intp] | None = None,
) -> Array:
    """`owner` is each kernel's model, and `copies` how many of it that model has."""
    table = np.frombuffer(b"".join(rows)).reshape(len(rows), -1)
    numbers = table[:, 0].astype(np.intp)
    sizes = table[:, 1:]
    wholes: list[Any] = []
    if owner is not None and copies is not None:
        wholes = [np.bincount(owner, own * copies)[owner] for own in bytes_of(sizes)]
    features = Features(sizes, wholes)
    chosen = cost_models.rows[numbers]
    ms = cost_models.estimate(chosen, features)
    if cost_models.is_from_table:
        _bound_by_one_row(cost_models, numbers, features, ms)
    priced = np.empty((len(rows), _COLUMNS))
    priced[:, _MS] = ms
    priced[:, _ERROR_MS] = ms * cost_models.sigmas[chosen]
    priced[:, _OUTSIDE_MS] = ms * cost_models.outside(chosen, features)
    priced[:, _FALLBACK_MS] = ms * cost_models.falls_back[numbers]
    priced[:, _WRITES] = features["writes"]
    priced[:, _WORK] = features["macs"]
    priced[:, _NUMBER] = numbers
    return priced


def _bound_by_one_row(cost_models: CostModels, numbers: NDArray[np.intp], features: Features, ms: Array) -> None:
    """Tables hold no product of a few rows, so their fits leave its cost unrelated to that of one row.

    More rows read the same weights, so they are no faster. A batch of single rows is at worst taken in turn.
    A transformer's products, where the table timed those, stay as they were fitted.
    """
    is_batch = (features["rows"] == features["batch"]) & (features["batch"] > 1)
    if not len(unfitted := (is_batch | cost_models.falls_back[numbers]).nonzero()[0]):
        return
    singles = np.array([cost_models.for_one_row(number) for number in numbers[unfitted].tolist()], np.intp)
    if len(places := unfitted[singles >= 0]):
        one_ms = cost_models.estimate(cost_models.rows[singles[singles >= 0]], features.of_one_row(places))
        most_ms = np.where(is_batch[places], one_ms * features["rows"][places], np.inf)
        ms[places] = np.clip(ms[places], one_ms, most_ms)


def estimate_known(cost_models: CostModels, kernels: Sequence[Row]) -> Times:
    """Of the kernels that have a cost model."""
    rows = []
    runs = []
    for key, size, times in kernels:
        if (number := cost_models.number(key)) is not None:
            rows.append(ROW.pack(number, *size))
            runs.append(times)
    return estimate_many(cost_models, [(rows, runs)])[0]
