"""From bursts to one figure."""

from collections.abc import Sequence

STATISTIC = "lower quartile of the calmest bursts' medians"

_CALM_MARGIN = 1.06


def steady_state(bursts: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """The model's time, and the yardstick's at those moments, from each burst's (median, yardstick reading).

    The yardstick picks the bursts. Picking by the model's own time would favour bursts with a quiet moment
    inside, which no reading beside them shows, and the two figures would describe different states.
    """
    by_reading = sorted(bursts, key=lambda burst: burst[1])
    calm = [burst for burst in by_reading if burst[1] <= by_reading[0][1] * _CALM_MARGIN]
    times = sorted(ms for ms, _ in calm)
    # A long run can be disturbed between two calm readings, so other bursts bound it from above.
    bound = sorted(ms for ms, _ in bursts)[len(bursts) // 4]
    return min(times[len(times) // 4], bound), calm[len(calm) // 4][1]


def noise_verdict(medians: Sequence[float], latency_ms: float, slowdown: float) -> str | None:
    """Why `latency_ms` can't be trusted, if it can't. `slowdown` is the yardstick's reading over its best."""
    if slowdown > 1.15:
        return f"the device was never quiet, and ran {slowdown - 1:.0%} slower than it has been seen to"
    if min(medians) < latency_ms * 0.9:
        return f"one burst was {1 - min(medians) / latency_ms:.0%} faster than the steady ones"
    if (near := sum(abs(ms / latency_ms - 1) <= 0.05 for ms in medians)) < min(3, len(medians)):
        return f"only {near} of {len(medians)} bursts came within 5% of this figure"
    return None
