"""Steering a build's probes toward the kernels of the models that it is for. Those models are never run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from edgemeter.graph.model import Graph
from edgemeter.lowering.kernels import lower
from edgemeter.lowering.rows import KernelKey, Row
from edgemeter.predictor.features import Array
from edgemeter.training.fit.dataset import Dataset, Kernels
from edgemeter.training.fit.prior import costs_of
from edgemeter.training.journal import Sample

_SIZES = ("rows", "columns", "depth", "groups", "taps")
_ENOUGH_TO_KNOW = 30
_KEPT_FOR_THE_REST = 0.1  # of the budget, so that other models can still be priced


def _outline(rows: Sequence[Row]) -> list[tuple[KernelKey, Array, Array]]:
    """For each key: its kernels' shares of the time that the prior expects, and the logarithms of their sizes."""
    data = Dataset([Kernels.of(rows)], [1])
    found = []
    for key, members in data.members.items():
        features = data.features(key)
        costs = sum(cost * features[term.feature] for term, cost in costs_of(key).items()) * data.times[members]
        found.append((key, costs, np.log(features.matrix(_SIZES).T + 1)))
    total = sum(costs.sum() for _, costs, _ in found)
    return [(key, costs / total, sizes) for key, costs, sizes in found]


class Focus:
    def __init__(self, models: Sequence[Sequence[Row]]) -> None:
        self.wanted: defaultdict[str, float] = defaultdict(float)
        by_op: defaultdict[str, list[tuple[Array, Array]]] = defaultdict(list)
        for key, shares, sizes in (each for rows in models for each in _outline(rows)):
            self.wanted[key] += shares.sum()
            by_op[key.op.family].append((shares, sizes))
        self.kernels = {op: tuple(map(np.concatenate, zip(*parts, strict=True))) for op, parts in by_op.items()}
        self._supplied: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._counts: defaultdict[str, int] = defaultdict(int)
        self._noted = self._weighed = 0

    def nearest(self, probes: Sequence[Graph]) -> int:
        return int(np.argmax([self._likeness([k.row() for k in lower(each, frozenset()).kernels]) for each in probes]))

    def _likeness(self, rows: Sequence[Row]) -> float:
        """How near a probe's costly kernels are to the wanted ones in size."""
        found = 0.0
        for key, shares, sizes in _outline(rows):
            if wanted := self.kernels.get(key.op.family):
                distances = ((sizes[:, None] - wanted[1]) ** 2).sum(axis=2)
                found += shares @ (1 + distances) ** -2 @ wanted[0]
        return found

    def note(self, samples: Sequence[Sample]) -> None:
        """A spec's first probes show which keys it supplies."""
        for sample in (sample for sample in samples if self._counts[sample.arm] < _ENOUGH_TO_KNOW):
            self._counts[sample.arm] += 1
            self._noted += 1
            for key, shares, _ in _outline(sample.kernels):
                self._supplied[sample.arm][key] += shares.sum()

    def has_news(self) -> bool:
        return self._noted > 1.2 * self._weighed

    def factors(self, shares: Mapping[str, float]) -> dict[str, float]:
        """What each spec's share is multiplied by: a wanted key's time is divided among the specs that probe it."""
        gains = dict.fromkeys(shares, 0.0)
        self._weighed = self._noted
        for key, wanted in self.wanted.items():
            supply = {name: self._supplied[name][key] / max(self._counts[name], 1) for name in shares}
            if total := sum(shares[name] * each for name, each in supply.items()):
                for name, each in supply.items():
                    gains[name] += wanted**0.5 * each / total  # a key with little of the time still needs its probes
        usual = float(np.average(list(gains.values()), weights=list(shares.values()))) or 1.0
        return {name: _KEPT_FOR_THE_REST + (1 - _KEPT_FOR_THE_REST) * gain / usual for name, gain in gains.items()}
