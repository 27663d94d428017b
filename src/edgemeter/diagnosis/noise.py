"""Which figures of two results can be compared, and how far apart chance alone could put them."""

import math
from itertools import accumulate
from statistics import fmean, median

from edgemeter.diagnosis.layers import Result
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.results.measurement import Measurement

_FLOOR = 0.035  # for one side: two takings of a steady result differ by up to about 5%
_SIGMAS = 2.5
_UNEVEN_DRIFT = 1.5  # a slow spell slows some models this much more than the yardstick


def like_with_like(a: Result, b: Result) -> tuple[tuple[float | None, str | None], tuple[float | None, str | None]]:
    """Each side's figure and its name. Against a tool's mean, a side that has samples gives their mean."""

    def figure(own: Result, other: Result) -> tuple[float | None, str | None]:
        if isinstance(own, Prediction):
            return own.latency_ms, "prediction"
        against_mean = isinstance(other, Measurement) and not other.samples_ms and "mean" in (other.statistic or "")
        return (
            (fmean(own.samples_ms), "mean after warm-up")
            if against_mean and own.samples_ms
            else (own.latency_ms, own.statistic)
        )

    return figure(a, b), figure(b, a)


def drift(a: Result, b: Result) -> float | None:
    """The yardstick's time in B over its time in A."""
    first, second = (each.yardstick_ms if isinstance(each, Measurement) else None for each in (a, b))
    return second / first if first and second else None


def noise(a: Result, b: Result, *, same_setup: bool) -> float:
    """In the logarithm of the ratio. On one Setup, a moved yardstick means that the machine itself changed pace."""
    moved = abs(math.log(drift(a, b) or 1)) if same_setup else 0.0
    return math.hypot(_doubt(a), _doubt(b)) + _UNEVEN_DRIFT * moved


def _doubt(result: Result) -> float:
    if isinstance(result, Prediction):
        return math.log(result.high_ms / result.low_ms) / 2 if result.low_ms > 0 else _FLOOR
    if result.burst_lengths and result.latency_ms:
        # A floor that few bursts reached may not be the device's, and the other taking may never have met it.
        ends = accumulate(result.burst_lengths)
        bursts = sorted(
            median(result.samples_ms[end - n : end] or (result.latency_ms,))
            for end, n in zip(ends, result.burst_lengths, strict=True)
        )
        return max(
            _FLOOR, math.log(bursts[len(bursts) // (2 if result.noisy else 4)] / min(bursts[0], result.latency_ms))
        )
    if len(result.samples_ms) > 1:
        return max(_FLOOR, math.log(median(result.samples_ms) / min(result.samples_ms)))
    if result.std_ms and result.mean_ms:
        return max(_FLOOR, _SIGMAS * result.std_ms / result.mean_ms / math.sqrt(min(result.runs or 1, 25)))
    return _FLOOR
