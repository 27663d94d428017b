"""What is estimated and measured of a workload. Each quantity is a row here, and all go the same way."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from edgemeter.records.durations import ms

MB = 1 << 20  # bytes, of memory and of files alike


class Estimate(NamedTuple):
    """With the ends of its 90% interval. A measured value is its own ends."""

    value: float
    low: float
    high: float


class Quantity(NamedTuple):
    name: str
    unit: str
    limit: str  # the argument that sets a budget for it
    keys: tuple[str, str, str]  # of its Estimate in a prediction
    is_peak: bool  # a workload's is its largest step's. Otherwise it is the sum over all calls
    shown: Callable[[float], str]

    def of(self, prediction: object) -> Estimate | None:
        """None if the predictor does not know it."""
        estimate = Estimate(*(getattr(prediction, key) for key in self.keys))
        return None if estimate.value is None else estimate

    def fields(self, estimate: Estimate | None) -> dict[str, float | None]:
        return dict(zip(self.keys, estimate or (None, None, None), strict=True))

    def total(self, steps: Iterable[tuple[Estimate | None, int]]) -> Estimate | None:
        """Of one model's steps, each with its count of calls."""
        listed = list(steps)
        return max((each for each, _ in listed if each), default=None) if self.is_peak else added(listed)


def added(parts: Sequence[tuple[Estimate | None, int]]) -> Estimate | None:
    """Each so many times. Their errors are taken to move together, and one that is unknown leaves the sum so."""
    known = [(estimate, times) for estimate, times in parts if estimate]
    if not known or len(known) < len(parts):
        return None
    return Estimate(*(float(sum(estimate[end] * times for estimate, times in known)) for end in range(3)))


def _millijoules(value: float) -> str:
    return f"{value:,.0f} mJ" if value >= 100 else f"{value:.3g} mJ"


def megabytes(value: float) -> str:
    """In KB below a megabyte, as a microcontroller's memory is given."""
    return f"{value:,.1f} MB" if value >= 1 else f"{value * 1024:.{3 + (value > 0.97)}g} KB"


TIME = Quantity("time", "ms", "max_ms", ("latency_ms", "low_ms", "high_ms"), False, ms)
MEMORY = Quantity("memory", "MB", "max_mb", ("memory_mb", "memory_low_mb", "memory_high_mb"), True, megabytes)
ENERGY = Quantity("energy", "mJ", "max_mj", ("energy_mj", "energy_low_mj", "energy_high_mj"), False, _millijoules)
QUANTITIES = TIME, MEMORY, ENERGY
