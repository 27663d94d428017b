"""The kernels that a predictor has met. Each gets an id, and what follows from it alone is worked out once."""

import sys
from collections.abc import Iterable, Sequence
from struct import Struct

import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from edgemeter.lowering.kernel_graph import KernelNode
from edgemeter.lowering.rows import SIZE_FIELDS, KernelKey, Size
from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.features import Array, Features, wholes_of

ID_BYTES = 8
# The columns of a priced kernel. The first four are times of one run. NUMBER is its key's, and OP its op's place.
MS, ERROR_MS, OUTSIDE_MS, FALLBACK_MS, WRITES, WORK, NUMBER, OP, IS_CONVOLUTION = range(_COLUMNS := 9)
_ROW = Struct(f"{1 + len(SIZE_FIELDS)}d")  # the number of a kernel's key, then its size


class Prices:
    def __init__(self, cost_models: CostModels) -> None:
        self.cost_models = cost_models
        self._ids: dict[bytes, bytes] = {}  # by row
        self._ids_by_size: dict[Size, bytes] = {}  # the same Size object always comes with the same key
        self._new: list[bytes] = []  # the rows that are not in the table yet
        # By id: the price. Where that depends on the whole model, the row and then its trees' factor.
        self._table = np.empty((0, _COLUMNS if not cost_models.reads_whole_model else 2 + len(SIZE_FIELDS)))

    def __len__(self) -> int:
        return max(len(self._ids), len(self._ids_by_size))

    def ids(self, kernels: Iterable[KernelNode]) -> bytes | None:
        """As 64-bit integers. None if one of the kernels has no cost model."""
        ids = []
        for kernel in kernels:
            if not (found := self._ids_by_size.get(kernel.size)):
                if not (found := self.id_of(kernel.key, astuple(kernel.size))):
                    return None
                self._ids_by_size[kernel.size] = found
            ids.append(found)
        return b"".join(ids)

    def id_of(self, key: KernelKey, size: Sequence[float]) -> bytes | None:
        if (number := self.cost_models.numbers[key]) is None:
            return None
        row = _ROW.pack(number, *size)
        if row not in self._ids:
            self._ids[row] = len(self._ids).to_bytes(ID_BYTES, sys.byteorder)
            self._new.append(row)
        return self._ids[row]

    def of(self, ids: NDArray[np.int64], owners: NDArray[np.intp], twins: NDArray[np.intp]) -> Array:
        """A row for each kernel. `owners` has each one's model, and `twins` the place of one that equals it there."""
        if self._new:
            self._learn()
        found = self._table.take(ids, 0)
        if not self.cost_models.reads_whole_model:
            return found
        is_distinct = twins == np.arange(len(twins))
        wholes = [each[owners[is_distinct]] for each in wholes_of(found[:, 1:-1], owners)]
        distinct = found[is_distinct]
        factors = None if self.cost_models.trees_read_whole_model else distinct[:, -1]
        places: NDArray[np.intp] = (is_distinct.cumsum() - 1)[twins]
        return self._priced(distinct[:, :-1], wholes, factors).take(places, 0)

    def _learn(self) -> None:
        cost_models = self.cost_models
        rows = np.frombuffer(b"".join(self._new)).reshape(len(self._new), -1)
        if not cost_models.reads_whole_model:
            learned = self._priced(rows, [], None)
        elif cost_models.trees_read_whole_model:
            learned = np.column_stack((rows, np.ones(len(rows))))
        else:
            chosen = cost_models.rows[rows[:, 0].astype(np.intp)]
            factors = cost_models.correction(chosen, cost_models.features(chosen, rows[:, 1:], []))
            learned = np.column_stack((rows, factors))
        end = len(self._ids)
        if end > len(self._table):
            self._table = np.resize(self._table, (2 * end, self._table.shape[1]))
        self._table[end - len(rows) : end] = learned
        self._new = []

    def _priced(self, rows: Array, wholes: list[Array], factors: Array | None) -> Array:
        cost_models = self.cost_models
        numbers = rows[:, 0].astype(np.intp)
        chosen = cost_models.rows[numbers]
        features = cost_models.features(chosen, rows[:, 1:], wholes)
        ms = cost_models.estimate(chosen, features, factors)
        falls_back = cost_models.falls_back[numbers]
        if cost_models.is_simulated or (
            cost_models.is_from_table and (np.count_nonzero(falls_back) or np.count_nonzero(features["batch"] > 1))
        ):
            _bound_by_one_row(cost_models, numbers, features, ms)
        error_ms = ms * cost_models.sigmas[chosen]
        outside_ms = ms * cost_models.outside(chosen, features)
        kinds = rows[:, 0], cost_models.ops[numbers], cost_models.convolves[numbers]
        return np.array((ms, error_ms, outside_ms, ms * falls_back, features["writes"], features["macs"], *kinds)).T


def _bound_by_one_row(cost_models: CostModels, numbers: NDArray[np.intp], features: Features, ms: Array) -> None:
    """Tables hold no product of a few rows, so their fits leave its cost unrelated to that of one row.

    More rows read the same weights, so they are no faster. A batch of single rows is at worst taken in turn.
    A transformer's products, where the table timed those, stay as they were fitted.
    A simulated core's short build has few products of a few rows, so all of its products are bounded.
    """
    is_batch = (features["rows"] == features["batch"]) & (features["batch"] > 1)
    if not len(unfitted := (is_batch | cost_models.falls_back[numbers] | cost_models.is_simulated).nonzero()[0]):
        return
    singles = np.array([cost_models.for_one_row(number) for number in numbers[unfitted].tolist()], np.intp)
    if len(places := unfitted[singles >= 0]):
        chosen = cost_models.rows[singles[singles >= 0]]
        one_ms = cost_models.estimate(chosen, cost_models.features(chosen, *features.of_one_row(places)))
        most_ms = np.where(is_batch[places], one_ms * features["rows"][places], np.inf)
        ms[places] = np.clip(ms[places], one_ms, most_ms)
