"""Bursts of runs, each between two yardstick readings."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from edgemeter.runtimes.session import Session
from edgemeter.timing.yardstick import QUIET_MARGIN

_NO_LIMIT = 1e9
_REWARM_BELOW_MS = 60.0  # a longer run refills the caches in a negligible part of its time
_FLOOR_RANK = 3  # the floor is the third-lowest reading, so that one freak does not set it


@dataclass(frozen=True, slots=True)
class Burst:
    warmup_ms: list[float]
    samples_ms: list[float]
    readings_ms: tuple[float, float]  # of the yardstick, before and after
    waited_ms: float | None = None  # for a core

    @property
    def median_ms(self) -> float:
        return median(self.samples_ms)


@dataclass(frozen=True, slots=True)
class Plan:
    """One burst: runs that refill the caches, then at least one more, for at least `ms` in all."""

    key: int
    run_ms: float  # a rough figure for one run
    ms: float
    pace_ms: float = 0.0
    force: bool = False  # run even if the device is noisy
    extra_warmups: int = 0

    @property
    def warmups(self) -> int:
        if self.run_ms > _REWARM_BELOW_MS or self.pace_ms:
            return 0
        return self.extra_warmups + (1 if self.run_ms > 0.3 else 2)


class NoiseGate:
    """Knows what the yardstick reads on an undisturbed device, and times bursts when it reads that."""

    def __init__(self, expected_ms: float | None = None) -> None:
        self.expected_ms = expected_ms or _NO_LIMIT
        self.readings: list[float] = []  # in order of size

    @property
    def floor_ms(self) -> float:
        return min([*self.readings[:_FLOOR_RANK][-1:], self.expected_ms])

    def note(self, readings_ms: Iterable[float]) -> None:
        for reading in readings_ms:
            bisect.insort(self.readings, reading)

    def quiet(self, bursts: Sequence[Burst]) -> list[float]:
        """The medians of the undisturbed bursts, fastest first."""
        limit = self.floor_ms * QUIET_MARGIN
        return sorted(burst.median_ms for burst in bursts if max(burst.readings_ms) <= limit)

    def level_ms(self) -> float:
        """The lowest decile of the readings in the calmest state seen. Two levels' ratio is the drift."""
        limit = self.readings[:_FLOOR_RANK][-1] * QUIET_MARGIN
        return self.readings[bisect.bisect(self.readings, limit) // 10]

    def run(self, session: Session, subject: str, plans: Sequence[Plan], wait_ms: float) -> list[Burst]:
        """The bursts of as many plans as ran before the device stayed noisy for `wait_ms`."""
        requests = [
            {"key": p.key, "runs": p.warmups + 1, "ms": p.ms, "pace_ms": p.pace_ms, "force": p.force} for p in plans
        ]
        replies = session.call(
            subject,
            "bursts",
            timeout_s=session.target.timeout_s + sum(wait_ms + p.ms + 2 * p.pace_ms for p in plans) / 1000,
            plans=requests,
            quiet_ms=self.floor_ms * QUIET_MARGIN,
            wait_ms=wait_ms,
            roam=session.target.threads == 1,
        )
        bursts = []
        for plan, reply in zip(plans, replies, strict=False):
            samples = reply["samples_ms"]
            readings = (reply["before_ms"], reply["after_ms"])
            bursts.append(Burst(samples[: plan.warmups], samples[plan.warmups :], readings, reply["waited_ms"]))
            self.note(readings)
        return bursts
