"""Timed models as arrays."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgemeter.lowering.kernel_graph import Row
from edgemeter.lowering.rows import WEIGHT_BYTES
from edgemeter.predictor.features import Array, Features


class Kernels(NamedTuple):
    """One model's kernels, packed so that tens of thousands of models fit in memory."""

    kinds: tuple[str, ...]
    sizes: Array
    times: tuple[int, ...]

    @staticmethod
    def of(rows: Sequence[Row]) -> "Kernels":
        kinds, sizes, times = zip(*rows, strict=True)
        return Kernels(tuple(map(sys.intern, kinds)), np.array(sizes, np.float64), times)

    def rows(self) -> list[Row]:
        return list(zip(self.kinds, map(tuple, self.sizes.tolist()), self.times, strict=True))


class Dataset:
    """`ms` and `sample_weight` have one entry for each model; the other arrays have one for each kernel."""

    def __init__(self, models: Sequence[Kernels], ms: ArrayLike, sample_weight: ArrayLike = 1.0) -> None:
        self.ms = np.array(ms, np.float64)
        self.sample_weight = np.ones(len(models)) * np.asarray(sample_weight, np.float64)
        self.probe = np.repeat(np.arange(len(models)), [len(model.kinds) for model in models])
        self.times = np.concatenate([model.times for model in models]).astype(np.float64)
        self._sizes = np.concatenate([model.sizes for model in models])
        self._footprint = np.bincount(self.probe, self._sizes[:, WEIGHT_BYTES]).astype(np.float64)[self.probe]
        codes = {kind: i for i, kind in enumerate(sorted({kind for model in models for kind in model.kinds}))}
        coded = np.array([codes[kind] for model in models for kind in model.kinds])
        self.kinds: dict[str, NDArray[np.intp]] = {kind: np.flatnonzero(coded == i) for kind, i in codes.items()}

    def features(self, members: NDArray[np.intp]) -> Features:
        return Features(self._sizes[members], self._footprint[members])

    def sums(self, members: NDArray[np.intp], values: Array) -> Array:
        """For each model, the sum of `values` over every run of those of its kernels that are `members`."""
        return np.bincount(self.probe[members], values * self.times[members], len(self.ms)).astype(np.float64)

    def totals(self, kernel_ms: Array) -> Array:
        return np.maximum(np.bincount(self.probe, kernel_ms, len(self.ms)), 1e-6)
