"""How much other work on the device slows a probe, learned from the probes that were timed both with and without it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

_FULLY_BUSY = 0.25  # a yardstick that is this much slower shows a neighbour at work throughout
# The coefficients of `_terms` until pairs say otherwise, and how firmly each is held. Few long probes have a pair.
_USUAL, _FIRMNESS = np.array([0.65, 0.25, -0.06]), np.array([0.5, 0.5, 20])
_NOISE = 0.1
_CLEAR_EFFECT = 0.1
_PRIOR_PAIRS = 5  # a group with fewer pairs leans on the wider group


class Disturbed(NamedTuple):
    """One burst. Every slowdown here is the logarithm of a ratio of times."""

    groups: tuple[str, ...]  # ever narrower groups of probes that feel noise alike
    yardsticks: float  # the length of one run
    yardstick_slowdown: float


def _terms(burst: Disturbed) -> tuple[float, float, float]:
    """A busy neighbour has a cost that the yardstick's two readings gauge only roughly. Long runs feel less of it."""
    busy = min(max(burst.yardstick_slowdown, 0) / _FULLY_BUSY, 1)
    return burst.yardstick_slowdown, busy, busy * math.log1p(burst.yardsticks)


class Slowdowns:
    def __init__(self, pairs: Sequence[tuple[Disturbed, float]]) -> None:
        """Each pair is a burst, and its slowdown from a quiet burst of the same probe."""
        terms = np.array([_terms(burst) for burst, _ in pairs]).reshape(-1, len(_USUAL))
        seen = np.array([slowdown for _, slowdown in pairs])
        fitted = least_squares(
            lambda at: np.append(terms @ at - seen, _FIRMNESS * (at - _USUAL)),
            _USUAL,
            loss="soft_l1",
            f_scale=_NOISE,
        )
        self._coefficients: list[float] = fitted.x.tolist()
        self._ratios: defaultdict[tuple[str, ...], list[float]] = defaultdict(list)
        self._known: dict[tuple[str, ...], float] = {(): 1.0}
        for burst, slowdown in pairs:
            if (usual := self._usual(burst)) > _CLEAR_EFFECT:
                for depth in range(len(burst.groups)):
                    self._ratios[burst.groups[: depth + 1]].append(slowdown / usual)

    def of(self, burst: Disturbed) -> float:
        return self._usual(burst) * self._sensitivity(burst.groups)

    def _usual(self, burst: Disturbed) -> float:
        return max(sum(a * b for a, b in zip(self._coefficients, _terms(burst), strict=True)), 0)

    def _sensitivity(self, group: tuple[str, ...]) -> float:
        if group not in self._known:
            ratios = self._ratios[group]
            prior = self._sensitivity(group[:-1])
            own = min(max(median(ratios or [prior]), 0), 2)
            self._known[group] = (own * len(ratios) + prior * _PRIOR_PAIRS) / (len(ratios) + _PRIOR_PAIRS)
        return self._known[group]
