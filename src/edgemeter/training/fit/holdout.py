"""Timed networks, and what predictions of held-out ones say about a fit."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgemeter.predictor.features import Array
from edgemeter.records.results.evaluation import Z90, Evaluation, Scored, score
from edgemeter.training.fit.dataset import Kernels

UNKNOWN_SIGMA = 0.25

_MIN_SIGMA = 0.02
_PRIOR_SIGMA = 0.1


class Timed(NamedTuple):
    name: str
    kernels: Kernels
    ms: float
    mj: float | None = None


def folds(timed: Sequence[Timed], count: int) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """Rows to train on, and rows to predict. Repeats of a network stay together, not to vouch for each other."""
    keys = [hash((network.kernels.keys, network.kernels.sizes.tobytes())) for network in timed]
    distinct = {key: i for i, key in enumerate(dict.fromkeys(keys))}
    fold = np.random.default_rng(0).permutation(len(distinct))[[distinct[key] for key in keys]] % count
    for label in range(min(count, len(distinct)) if len(distinct) > 1 else 0):
        yield np.flatnonzero(fold != label), np.flatnonzero(fold == label)


def sigma_of(errors: Array) -> float:
    """The sigma whose interval should hold nine in ten more errors like these. A few errors prove little."""
    if len(errors) == 0:
        return UNKNOWN_SIGMA
    rank = math.ceil(0.9 * (len(errors) + 1))
    reach = float(np.sort(np.abs(errors))[min(rank, len(errors)) - 1]) / Z90
    scarcity = max(1 - len(errors) / 15, 0)
    return round(min(max(math.hypot(reach * (1 + scarcity / 2), _PRIOR_SIGMA * scarcity), _MIN_SIGMA), 10), 4)


def validation(timed: Sequence[Timed], predicted: Array) -> Evaluation:
    """Each half is judged by the interval that the other half sets."""
    errors = np.log(predicted / [network.ms for network in timed])
    reaches = [math.exp(Z90 * sigma_of(errors[1 - half :: 2])) for half in (0, 1)]
    rows = [
        Scored(each.name, each.ms, ms, ms / reaches[i % 2], ms * reaches[i % 2])
        for i, (each, ms) in enumerate(zip(timed, predicted.tolist(), strict=True))
    ]
    return msgspec.structs.replace(score(rows), models=(), raw=None)
