"""Timed probes as arrays, with the device's drift taken out."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgemeter.predictor.estimating import WEIGHT_BYTES
from edgemeter.predictor.features import Features
from edgemeter.timing.yardstick import QUIET_MARGIN
from edgemeter.training.journal import Sample

_NETWORK_WEIGHT = 4.0  # whole networks are what users predict, and their timings average more noise out


def reference_yardstick(samples: Sequence[Sample]) -> float:
    """What the yardstick typically read while the device was quiet."""
    readings = np.array([yardstick for sample in samples for _, yardstick in sample.bursts])
    return float(np.percentile(readings[readings <= np.percentile(readings, 3) * QUIET_MARGIN], 30))


def steady_ms(sample: Sample, reference_ms: float, *, threaded: bool = False) -> tuple[float, float]:
    """The probe's time on the device as it was at the reference, and how much to trust that, up to 1."""
    if threaded:  # the probe's own idle threads disturb the yardstick, so it says nothing here
        return min(ms for ms, _ in sample.bursts), 1.0
    calmest = min(yardstick for _, yardstick in sample.bursts)
    fastest = min(ms for ms, yardstick in sample.bursts if yardstick <= calmest * 1.25)
    drift = calmest / reference_ms
    return fastest / drift, 1 / (1 + (max(drift - 1.03, 0) / 0.1) ** 2)


class Dataset:
    """`ms` and `trust` have one entry for each probe; the other arrays have one for each kernel."""

    def __init__(self, samples: Sequence[Sample], reference_ms: float, *, threaded: bool = False) -> None:
        self.ms, self.trust = np.array([steady_ms(sample, reference_ms, threaded=threaded) for sample in samples]).T
        self.trust *= [_NETWORK_WEIGHT if "_network/" in sample.arm else 1 for sample in samples]
        kernels = [kernel for sample in samples for kernel in sample.kernels]
        self.probe = np.repeat(np.arange(len(samples)), [len(sample.kernels) for sample in samples])
        self.times = np.array([kernel[2] for kernel in kernels], np.float64)
        sizes = np.array([kernel[1] for kernel in kernels], np.float64)
        self.features = Features(sizes, np.bincount(self.probe, sizes[:, WEIGHT_BYTES])[self.probe])
        members: dict[str, list[int]] = {}
        for index, kernel in enumerate(kernels):
            members.setdefault(kernel[0], []).append(index)
        self.kinds: dict[str, NDArray[np.intp]] = {kind: np.array(members[kind]) for kind in sorted(members)}

    def totals(self, kernel_ms: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.maximum(np.bincount(self.probe, kernel_ms, len(self.ms)), 1e-6)
