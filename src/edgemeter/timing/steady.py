"""From bursts to one figure."""

from collections.abc import Sequence

from edgemeter.records.results.measurement import CONTENDED

PATIENCE = 4  # on a noisy device, take up to this many times the time asked for


def steady_state(medians: Sequence[float], quiet: Sequence[float]) -> float:
    """The lower quartile of the quiet bursts' medians, or the lowest decile of all, whichever is less.

    Disturbances only add time. Quiet spells can be too rare for a decile to reach, and a long run can be
    disturbed between two quiet readings, so each figure bounds the other.
    """
    return min([sorted(medians)[len(medians) // 10], *sorted(quiet)[len(quiet) // 4 :][:1]])


def noise_cause(
    medians: Sequence[float], quiet: Sequence[float], latency_ms: float, waiting_share: float | None = None
) -> str | None:
    """Why `latency_ms` can't be trusted, if it can't."""
    if (waiting_share or 0) >= CONTENDED:  # steady contention slows the yardstick too, and so looks quiet
        return f"contention: for {waiting_share:.0%} of the time the runtime waited for a core that other work held"
    if not quiet:
        return f"the device was disturbed during all {len(medians)} rounds of timing"
    if min(medians) < latency_ms * 0.9:
        return f"one round of timing was {1 - min(medians) / latency_ms:.0%} faster than the steady ones"
    if (near := sum(abs(ms / latency_ms - 1) <= 0.05 for ms in medians)) < min(3, len(medians)):
        return f"only {near} of {len(medians)} rounds of timing came within 5% of this figure"
    return None
