"""Timed models as arrays."""

from collections.abc import Sequence
from copy import copy
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from edgemeter.lowering.rows import KernelKey, Row
from edgemeter.predictor.features import Array, Features, wholes_of
from edgemeter.predictor.machine import USUAL_MACHINE, USUAL_TILE, Machine, Tile
from edgemeter.training.fit.prior import Term


class Kernels(NamedTuple):
    """One model's kernels, packed so that tens of thousands of models fit in memory."""

    keys: tuple[KernelKey, ...]
    sizes: Array
    times: tuple[int, ...]

    @staticmethod
    def of(rows: Sequence[Row]) -> "Kernels":
        keys, sizes, times = zip(*rows, strict=True)
        return Kernels(keys, np.array(sizes, np.float64), times)

    def rows(self) -> list[Row]:
        return list(zip(self.keys, map(tuple, self.sizes.tolist()), self.times, strict=True))


class Dataset:
    """`ms`, `sample_weight` and `slow_reach` have one entry for each model, and the other arrays for each kernel."""

    def __init__(self, models: Sequence[Kernels], ms: ArrayLike, sample_weight: ArrayLike = 1.0) -> None:
        self.ms = np.array(ms, np.float64)
        self.sample_weight = np.ones(len(models)) * np.asarray(sample_weight, np.float64)
        self.slow_reach = np.ones(len(models))  # under 1 for a timing that noise may well have slowed
        self.probe = np.repeat(np.arange(len(models)), [len(model.keys) for model in models])
        self.times = np.concatenate([model.times for model in models]).astype(np.float64)
        self._sizes = np.concatenate([model.sizes for model in models])
        self._wholes = wholes_of(self._sizes, self.probe)
        codes = {key: i for i, key in enumerate(sorted({key for model in models for key in model.keys}))}
        coded = np.array([codes[key] for model in models for key in model.keys])
        self.members: dict[KernelKey, NDArray[np.intp]] = {key: np.flatnonzero(coded == i) for key, i in codes.items()}
        self.machine = USUAL_MACHINE
        self.columns: dict[str, Array] = {}  # features that don't follow from a kernel's size
        self._designs: dict[tuple[Term, ...], Any] = {}

    def only(self, rows: NDArray[np.intp]) -> "Dataset":
        """The same models, with no weight on the others."""
        found = copy(self)
        found.sample_weight = self.sample_weight * np.isin(np.arange(len(self.ms)), rows)
        return found

    def on(self, machine: Machine) -> "Dataset":
        """The same models, with the features that they have on this machine."""
        found = copy(self)
        found.machine = machine
        found._designs = {}
        return found

    def features(self, key: KernelKey) -> Features:
        """Of the kernels with this key, if there are any."""
        return self.features_at(self.members.get(key, np.zeros(0, np.intp)), self.machine.tile_of(key))

    def features_at(self, members: NDArray[np.intp], tile: Tile = USUAL_TILE) -> Features:
        wholes = [each[self.probe[members]] for each in self._wholes]
        found = Features(self._sizes[members], wholes, self.machine, tile)
        found.update((name, column[members]) for name, column in self.columns.items())
        return found

    def design(self, terms: tuple[Term, ...]) -> Any:
        """A sparse matrix: for each model and term, the sum of its feature over every run of its kernels."""
        if terms not in self._designs:
            blocks = []
            for key, own in groupby(terms, attrgetter("key")):
                members = self.members.get(key, np.zeros(0, np.intp))
                rows, which = np.unique(self.probe[members], return_inverse=True)
                features, times = self.features(key), self.times[members]
                sums = np.array([np.bincount(which, features[term.feature] * times) for term in own], np.float64)
                places = np.tile(rows, len(sums)), np.arange(len(sums) + 1) * len(rows)
                blocks.append(sparse.csc_array((sums.ravel(), *places), shape=(len(self.ms), len(sums))))
            self._designs[terms] = sparse.hstack(blocks, "csc").tocsr()
        return self._designs[terms]

    def totals(self, kernel_ms: Array) -> Array:
        return np.maximum(np.bincount(self.probe, kernel_ms, len(self.ms)), 1e-6)
