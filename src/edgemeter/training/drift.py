"""Each probe's time on the undisturbed device, from bursts that may all have been disturbed."""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean, median, stdev
from typing import NamedTuple

import msgspec

from edgemeter.timing.bursts import NoiseGate
from edgemeter.training.journal import NO_YARDSTICK, Sample
from edgemeter.training.slowdown import Disturbed, Slowdowns

_ANCHORS_FOR_SLOPE = 10
_MAX_OFFSET = 0.2
_ANCHOR_WEIGHT = 2.0
_WEIGHTED_OPS = ("conv", "depthwise_conv", "dense", "matmul")


class Steady(NamedTuple):
    ms: float
    sample_weight: float  # up to 1 for a probe's own timing
    noise: float | None  # the spread of log(ms), where it comes from disturbed bursts


class _Offset:
    """What `measure` reports, over a probe's own figure.

    It differs most for short networks, which feel the state of the caches most. A single layer has little to
    refill, and takes the offset of the longest networks.
    """

    def __init__(self, pairs: list[tuple[float, float]]) -> None:
        """Each pair is a network's time as a probe, then as an anchor."""
        # A larger gap means that one of the two timings went wrong, as when two threads shared a core.
        pairs = [(probe, anchor) for probe, anchor in pairs if abs(math.log(anchor / probe)) < _MAX_OFFSET]
        points = sorted((math.log(probe), math.log(anchor / probe)) for probe, anchor in pairs) or [(0.0, 0.0)]
        slopes = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in combinations(points, 2) if b[0] > a[0]]
        self.slope = median(slopes) if len(points) >= _ANCHORS_FOR_SLOPE and slopes else 0.0
        self.intercept = median(offset - self.slope * size for size, offset in points)
        self.low = points[0][0]
        self.high = points[-1][0]
        self.confidence = len(pairs) ** 2 / (len(pairs) ** 2 + 30)  # a few anchors move it only part of the way

    def factor(self, ms: float) -> float:
        size = min(max(math.log(ms), self.low), self.high)
        return math.exp(self.confidence * (self.intercept + self.slope * size))


class DriftCorrector:
    def __init__(self, samples: Sequence[Sample]) -> None:
        anchors = [sample for sample in samples if sample.use == "anchor"]
        samples = [sample for sample in samples if sample.is_probe]
        gate = NoiseGate()
        gate.readings = sorted(reading for sample in samples for reading in sample.readings_ms)
        self.reference_ms = gate.level_ms()
        self._quiet_ms = gate.quiet_ms
        self._slowdowns = Slowdowns(
            [
                (burst, math.log(ms / min(quiet)))
                for sample in samples
                if (quiet := self._quiet(sample))
                for ms, burst in self._disturbed(sample)
            ]
        )
        self._anchors = {
            (each.arm, each.seed): each.bursts[0][0] * self.reference_ms / each.bursts[0][1] for each in anchors
        }
        anchored = ((sample, self._anchors.get((sample.arm, sample.seed))) for sample in samples)
        self._offset = _Offset([(self._unanchored(sample).ms, ms) for sample, ms in anchored if ms])

    def _quiet(self, sample: Sample) -> list[float]:
        """At the reference clock. Noise can only raise a reading, so the lower of a burst's two is its clock."""
        calm = ((ms, readings) for ms, *readings in sample.bursts if max(readings) <= self._quiet_ms)
        return [ms * self.reference_ms / min(readings) for ms, readings in calm]

    def _disturbed(self, sample: Sample) -> list[tuple[float, Disturbed]]:
        """Its bursts that were not quiet, each with its time."""
        groups = _groups(sample)
        return [
            (ms, Disturbed(groups, ms / reading, math.log(reading / self.reference_ms)))
            for ms, before, after in sample.bursts
            if max(before, after) > self._quiet_ms
            for reading in [math.sqrt(before * after)]
        ]

    def steady(self, sample: Sample) -> Steady:
        if ms := self._anchors.get((sample.arm, sample.seed)):
            return Steady(ms, _ANCHOR_WEIGHT, None)
        found = self._unanchored(sample)
        return found._replace(ms=found.ms * self._offset.factor(found.ms if sample.whole else math.inf))

    def _unanchored(self, sample: Sample) -> Steady:
        if self.reference_ms == NO_YARDSTICK:
            return Steady(min(burst[0] for burst in sample.bursts), 1.0, None)
        fastest = min(ms * max(self.reference_ms / min(readings), 1) for ms, *readings in sample.bursts)
        fastest *= 1.03  # noise never makes a run faster
        if quiet := self._quiet(sample):
            # A run can be disturbed between two quiet readings. A second that agrees shows that it was not.
            if sum(ms <= min(quiet) * 1.05 for ms in quiet) > 1 and min(quiet) <= fastest * 1.05:
                return Steady(min(quiet), 1.0, None)
            return Steady(min(*quiet, fastest), 0.5, 0.06)
        bursts = self._disturbed(sample)
        slowdowns = [burst.yardstick_slowdown for _, burst in bursts]
        logs = [math.log(ms) - self._slowdowns.of(burst) for ms, burst in bursts]
        sigma = 0.15 * fmean(slowdowns)  # probes of one generator differ in sensitivity by about this much
        noise = math.hypot(sigma, stdev(logs) / len(logs) ** 0.5 if len(logs) > 1 else sigma)
        return Steady(min(math.exp(median(logs)), fastest), max(0.5 * math.exp(-2 * min(slowdowns)), 0.05), noise)


def at_one_pace(devices: Sequence[Sequence[Sample]]) -> list[Sample]:
    """The samples of like devices, scaled so that the yardstick reads on each what it reads on the median one."""
    levels = [DriftCorrector(samples).reference_ms for samples in devices]
    return [
        msgspec.structs.replace(
            sample, bursts=[(ms * factor, before * factor, after * factor) for ms, before, after in sample.bursts]
        )
        for samples, level in zip(devices, levels, strict=True)
        for factor in [median(levels) / level]
        for sample in samples
    ]


def _groups(sample: Sample) -> tuple[str, ...]:
    computes = any(kind.startswith(_WEIGHTED_OPS) for kind, _, _ in sample.kernels)
    precision = sample.arm.rpartition("/")[2]
    return (
        "compute" if computes else "stream",
        "float" if precision == "float32" else "integer",
        precision,
        sample.arm,
    )
