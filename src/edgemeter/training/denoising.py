"""Each probe's time on the undisturbed device, from bursts that may all have been disturbed."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import median

import numpy as np

from edgemeter.timing.yardstick import QUIET_MARGIN
from edgemeter.training.journal import Sample

_CLEARLY_SLOWER = 1.2
_PRIOR_PAIRS = 3  # an arm with fewer pairs leans on the others of its precision


class Denoiser:
    """Noise that slows the yardstick by a factor f slows a probe by about f ** sensitivity."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        readings = np.sort([yardstick for sample in samples for _, yardstick in sample.bursts])
        floor = readings[min(2 + len(readings) // 500, len(readings) - 1)]
        self.reference_ms = float(np.median(readings[readings <= floor * QUIET_MARGIN]))
        self._quiet_ms = floor * QUIET_MARGIN
        self._pairs: defaultdict[str, list[float]] = defaultdict(list)
        for sample in samples:
            calm_ms, calm = min(sample.bursts, key=lambda burst: burst[1])
            for ms, yardstick in sample.bursts if calm <= self._quiet_ms else ():
                if yardstick > calm * _CLEARLY_SLOWER:
                    for key in (sample.arm, _precision(sample)):
                        self._pairs[key].append(math.log(ms / calm_ms) / math.log(yardstick / calm))
        self._known: dict[str, float] = {}

    def _sensitivity(self, key: str, prior: float) -> float:
        if key not in self._known:
            pairs = self._pairs[key]
            own = min(max(median(pairs or [prior]), 0), 1.5)
            self._known[key] = (own * len(pairs) + prior * _PRIOR_PAIRS) / (len(pairs) + _PRIOR_PAIRS)
        return self._known[key]

    def steady_ms(self, sample: Sample) -> tuple[float, float]:
        """The time, and how much to trust it, up to 1."""
        sensitivity = self._sensitivity(sample.arm, self._sensitivity(_precision(sample), 1.0))
        adjusted = [ms / (yardstick / self.reference_ms) ** sensitivity for ms, yardstick in sample.bursts]
        quiet = [ms for ms, burst in zip(adjusted, sample.bursts, strict=True) if burst[1] <= self._quiet_ms]
        fastest = min(ms for ms, _ in sample.bursts) * 1.03  # noise never makes a run faster
        if quiet:
            return min(*quiet, fastest), 1.0 if len(quiet) > 1 else 0.7
        slowdown = min(yardstick for _, yardstick in sample.bursts) / self.reference_ms
        return min(math.exp(median(map(math.log, adjusted))), fastest), max(0.6 / slowdown**2, 0.05)


def _precision(sample: Sample) -> str:
    return sample.arm.rpartition("/")[2]
