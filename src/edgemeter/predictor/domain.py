"""How unlike its training networks a model is. This only ever widens an interval; it never moves a prediction."""

import math
from collections.abc import Sequence
from typing import Annotated, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgemeter.graph.ops import Op
from edgemeter.predictor.features import Array

OP_PLACES = {op: place for place, op in enumerate(Op)}
DESCRIPTORS = (*map(str, Op), "(count)", "(size)", "(intensity)")
Totals = tuple[int, float, float]  # of a model: its kernels, and all that they write and multiply

_TRANSFORMERS_SHARE = 0.05
_RAMP = 0.04
_Figure = Annotated[float, msgspec.Meta(ge=-100, le=100)]
_Reach = Annotated[float, msgspec.Meta(ge=0, le=10)]


class TrainingDomain(msgspec.Struct, frozen=True, kw_only=True):
    """Centres of the training networks' descriptors, and how the error grows with the distance from the nearest.

    Families that were left out of the fit erred by `step` more past `near`, and transformers by `attention_step`.
    Past `radius` there were too few of them to tell, and the error is taken to grow by `slope`.
    """

    centres: Annotated[tuple[dict[str, _Figure], ...], msgspec.Meta(min_length=1, max_length=256)]
    radius: _Reach
    slope: _Reach
    near: _Reach = 0
    step: _Reach = 0
    attention_step: _Reach = 0

    @property
    def largest_step(self) -> float:
        return max(self.step, self.attention_step)


def unfamiliarity(distance: float, near: float) -> float:
    """From 0 to 1, with no jump at `near`."""
    return min(max((distance - near) / _RAMP, 0), 1)


def attentiveness(found: Array) -> list[float]:
    """For each row of descriptors: from 0 for a CNN, to 1 where products of two activations are common."""
    return np.minimum(found[:, OP_PLACES[Op.MATMUL]] / _TRANSFORMERS_SHARE, 1).tolist()  # type: ignore[no-any-return]


def descriptors(owners: NDArray[np.intp], ops: NDArray[np.intp], totals: Sequence[Totals]) -> Array:
    """A row for each model: each op's share of its kernels, and the logarithms of their count, size and arithmetic.

    `owners` and `ops` have each kernel's model and its op's place in OP_PLACES.
    """
    width = len(DESCRIPTORS)
    shares = np.array([1.5 / count for count, _, _ in totals]).take(owners)
    found = np.bincount(owners * width + ops, shares, len(totals) * width).reshape(-1, width)
    found[:, -3:] = [_logarithms(*total) for total in totals]
    return cast(Array, found)


def _logarithms(count: int, writes: float, work: float) -> tuple[float, float, float]:
    size = writes / count + 1
    return 0.25 * math.log(count), 0.15 * math.log(size), 0.1 * math.log((work / count + 1) / size)


class OodScore:
    """Distances from a `TrainingDomain`'s centres."""

    def __init__(self, domain: TrainingDomain) -> None:
        self.domain = domain
        names = {name for centre in domain.centres for name in centre}
        self._used = np.array([place for place, name in enumerate(DESCRIPTORS) if name in names], np.intp)
        self._doubled = 2 * np.array(
            [[centre.get(DESCRIPTORS[i], 0.0) for i in self._used.tolist()] for centre in domain.centres]
        )
        self._squares = np.array([math.hypot(*centre.values()) ** 2 for centre in domain.centres])

    def sigmas(self, owners: NDArray[np.intp], ops: NDArray[np.intp], totals: Sequence[Totals]) -> list[float]:
        """Of the logarithm of each model's time."""
        found = descriptors(owners, ops, totals)
        # A matrix product would round a model's figure differently in each size of batch.
        products = np.einsum("md,cd->mc", found.take(self._used, 1), self._doubled)
        squares = np.minimum.reduce(self._squares - products, 1) + np.add.reduce(found * found, 1)
        return list(map(self._sigma, squares.tolist(), attentiveness(found)))

    def _sigma(self, square: float, attention: float) -> float:
        domain, distance = self.domain, math.sqrt(max(square, 0))
        unchecked = domain.slope * math.sqrt(max(distance - domain.radius, 0))
        return max(domain.step * unfamiliarity(distance, domain.near), domain.attention_step * attention) + unchecked
