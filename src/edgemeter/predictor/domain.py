"""How unlike its training networks a model is. This only ever widens an interval; it never moves a prediction."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgemeter.lowering.rows import SIZE_FIELDS, parse_key
from edgemeter.predictor.features import Array

_WRITES = SIZE_FIELDS.index("writes")
_LOOPS = [SIZE_FIELDS.index(name) for name in ("rows", "columns", "depth", "groups", "taps")]

_Figure = Annotated[float, msgspec.Meta(ge=-100, le=100)]
_Reach = Annotated[float, msgspec.Meta(ge=0, le=10)]


class TrainingDomain(msgspec.Struct, frozen=True, kw_only=True):
    """Centres of the training networks' descriptors. Past `radius` from all of them, the error grows by `slope`."""

    centres: Annotated[tuple[dict[str, _Figure], ...], msgspec.Meta(min_length=1, max_length=256)]
    radius: _Reach
    slope: _Reach


def descriptor(keys: Sequence[str], sizes: Array) -> dict[str, float]:
    """The share of each op among the kernels, and the logarithms of their count, size and arithmetic."""
    return descriptor_of(Counter(keys), sizes[:, _WRITES].mean(), sizes[:, _LOOPS].prod(axis=1).mean())


def descriptor_of(keys: Mapping[str, int], mean_writes: float, mean_work: float) -> dict[str, float]:
    total = sum(keys.values())
    found = {
        "(count)": 0.25 * math.log(total),
        "(size)": 0.15 * math.log(mean_writes + 1),
        "(intensity)": 0.1 * math.log((mean_work + 1) / (mean_writes + 1)),
    }
    for key, count in keys.items():
        op = _op_of(key)
        found[op] = found.get(op, 0.0) + 1.5 * count / total
    return found


@cache
def _op_of(key: str) -> str:
    return parse_key(key).op.value


def descriptor_matrix(descriptors: Sequence[dict[str, float]]) -> tuple[list[str], Array]:
    names = sorted({name for each in descriptors for name in each})
    return names, np.array([[each.get(name, 0.0) for name in names] for each in descriptors])


class OodScore:
    """Distances from a `TrainingDomain`'s centres."""

    def __init__(self, domain: TrainingDomain) -> None:
        self.domain = domain
        self.names, self.centres = descriptor_matrix(domain.centres)
        self._squares, self._doubled = (self.centres**2).sum(axis=1), 2 * self.centres

    def distance(self, found: dict[str, float]) -> float:
        nearest = float((self._squares - self._doubled.dot([found.get(name, 0.0) for name in self.names])).min())
        return math.sqrt(max(nearest + math.hypot(*found.values()) ** 2, 0))

    def sigma(self, found: dict[str, float]) -> float:
        """Of the logarithm of the model's time."""
        return self.domain.slope * math.sqrt(max(self.distance(found) - self.domain.radius, 0))

    def sigma_of(self, keys: Sequence[str], numbers: NDArray[np.intp], mean_writes: float, mean_work: float) -> float:
        """`numbers` has each kernel's place in `keys`."""
        counts = {keys[number]: count for number, count in enumerate(np.bincount(numbers).tolist()) if count}
        return self.sigma(descriptor_of(counts, mean_writes, mean_work))
