"""Timed probes as arrays, with the device's drift taken out."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgemeter.predictor.estimating import WEIGHT_BYTES
from edgemeter.predictor.features import Features
from edgemeter.training.denoising import Denoiser
from edgemeter.training.journal import Sample

_NETWORK_WEIGHT = 4.0  # whole networks are what users predict, and their timings average more noise out


class Dataset:
    """`ms` and `trust` have one entry for each probe; the other arrays have one for each kernel."""

    def __init__(self, samples: Sequence[Sample], denoiser: Denoiser) -> None:
        self.ms, self.trust = np.array([denoiser.steady(sample)[:2] for sample in samples]).T
        self.trust *= [_NETWORK_WEIGHT if sample.whole else 1 for sample in samples]
        kernels = [kernel for sample in samples for kernel in sample.kernels]
        self.probe = np.repeat(np.arange(len(samples)), [len(sample.kernels) for sample in samples])
        self.times = np.array([kernel[2] for kernel in kernels], np.float64)
        sizes = np.array([kernel[1] for kernel in kernels], np.float64)
        self.features = Features(sizes, np.bincount(self.probe, sizes[:, WEIGHT_BYTES]).astype(float)[self.probe])
        members: dict[str, list[int]] = {}
        for index, kernel in enumerate(kernels):
            members.setdefault(kernel[0], []).append(index)
        self.kinds: dict[str, NDArray[np.intp]] = {kind: np.array(members[kind]) for kind in sorted(members)}

    def totals(self, kernel_ms: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.maximum(np.bincount(self.probe, kernel_ms, len(self.ms)), 1e-6)
