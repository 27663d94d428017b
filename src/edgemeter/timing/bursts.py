"""Bursts of runs, each between two yardstick readings."""

from collections import deque
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np

from edgemeter.runtimes.session import Session
from edgemeter.timing.yardstick import QUIET_MARGIN

_NO_LIMIT = 1e9
_REWARM_BELOW_MS = 150.0  # a longer run refills the caches in a negligible part of its time


@dataclass(frozen=True, slots=True)
class Burst:
    warmup_ms: list[float]
    samples_ms: list[float]
    yardstick_ms: float  # the slower of the two readings

    @property
    def median_ms(self) -> float:
        return median(self.samples_ms)


@dataclass(frozen=True, slots=True)
class Plan:
    """One burst: `warmups` runs that refill the caches, then at least `runs` runs, for at least `ms` in all."""

    key: int
    warmups: int
    runs: int
    ms: float
    pace_ms: float = 0.0
    force: bool = False  # run even if the device is noisy

    @staticmethod
    def sized(key: int, run_ms: float, ms: float, *, pace_ms: float = 0.0, force: bool = False) -> "Plan":
        warmups = 0 if run_ms > _REWARM_BELOW_MS or pace_ms else 1 if run_ms > 0.3 else 2
        return Plan(key, warmups, 1, ms, pace_ms, force)


class Gate:
    """Knows what the yardstick reads on an undisturbed device, and times bursts when it reads that."""

    def __init__(self, expected_ms: float | None = None, memory: int = 6000) -> None:
        self.readings: deque[float] = deque(maxlen=memory)
        self.expected_ms = expected_ms
        self.floor_ms = expected_ms or _NO_LIMIT

    def is_quiet(self, burst: Burst) -> bool:
        return burst.yardstick_ms <= self.floor_ms * QUIET_MARGIN

    def run(self, session: Session, subject: str, plans: list[Plan], wait_ms: float) -> list[Burst]:
        """The bursts of as many plans as ran before the device stayed noisy for `wait_ms`."""
        requests: list[dict[str, Any]] = [
            {"key": p.key, "runs": p.warmups + p.runs, "ms": p.ms, "pace_ms": p.pace_ms, "force": p.force}
            for p in plans
        ]
        timeout_s = session.target.timeout_s + sum(wait_ms + p.ms + p.pace_ms * (p.runs + 1) for p in plans) / 1000
        quiet_ms = self.floor_ms * QUIET_MARGIN
        replies = session.call(subject, "bursts", timeout_s=timeout_s, plans=requests, quiet_ms=quiet_ms, wait_ms=wait_ms)
        bursts = []
        for plan, reply in zip(plans, replies, strict=False):
            samples = reply["samples_ms"]
            reading = max(reply["before_ms"], reply["after_ms"])
            bursts.append(Burst(samples[: plan.warmups], samples[plan.warmups :], reading))
            self.readings.append(reading)
        if bursts:
            rank = len(self.readings) // 30
            floor = float(np.partition(np.fromiter(self.readings, float), rank)[rank])
            self.floor_ms = min(floor, self.expected_ms or floor)
        return bursts
