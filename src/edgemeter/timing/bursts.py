"""Bursts of runs, each between two yardstick readings."""

import bisect
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median

from edgemeter.records.quantities import MB
from edgemeter.runtimes.session import Session
from edgemeter.timing.yardstick import QUIET_MARGIN

_NO_LIMIT = 1e9
# After another model's turn, a network gets faster for about this long, or this many runs: its weights, its code and
# its branches come back into the caches. One warm-up run leaves a small one up to a quarter slower.
_REWARM_MS, _REWARM_RUNS = 15.0, 12
_REWARM_BELOW_MS = 60.0  # a longer run refills the caches in a negligible part of its time
# Neither one freak reading nor a rare moment of a higher clock sets the floor.
_FLOOR_RANK, _FLOOR_SHARE = 3, 0.005
_LIKE_BURSTS = 1.03  # times a model's figure, up to which a burst is one of those that gave it
_IN_CACHES_BYTES = 4 * MB  # a model that holds less hardly waits for the memory
_SMOOTHED = 7  # readings of the memory gauge, since one alone is off by a quarter
_MEMORY_SHARE = 0.5  # of the memory's slowdown, that a large model is taken to feel


@dataclass(frozen=True, slots=True)
class Burst:
    warmup_ms: list[float]
    samples_ms: list[float]
    readings_ms: tuple[float, float]  # of the yardstick, before and after
    waited_ms: float | None = None  # for a core
    memory_ms: float | None = None  # the memory gauge's reading after it

    @property
    def median_ms(self) -> float:
        return median(self.samples_ms)


@dataclass(frozen=True, slots=True)
class Plan:
    """One burst: runs that refill the caches, then at least one more, for about `ms`."""

    key: int
    run_ms: float  # a rough figure for one run
    ms: float
    pace_ms: float = 0.0
    force: bool = False  # run even if the device is noisy
    most_warmups: int = _REWARM_RUNS
    held_bytes: float = 0  # by the model

    @property
    def warmups(self) -> int:
        if self.run_ms > _REWARM_BELOW_MS or self.pace_ms:
            return 0
        return max(round(_REWARM_MS / max(self.run_ms, _REWARM_MS / self.most_warmups)), 1)

    @property
    def total_ms(self) -> float:
        return self.warmups * self.run_ms + self.ms

    def request(self) -> dict[str, float]:
        """As the worker takes it."""
        timing = {"key": self.key, "runs": self.warmups + 1, "ms": self.total_ms, "pace_ms": self.pace_ms}
        return timing | {"force": self.force, "reads_memory": self.held_bytes > _IN_CACHES_BYTES}


def _floor(ordered: Sequence[float]) -> float:
    rank = max(_FLOOR_RANK, round(_FLOOR_SHARE * len(ordered)))
    return ordered[min(rank, len(ordered)) - 1] if ordered else _NO_LIMIT


class NoiseGate:
    """Knows what the yardstick reads on an undisturbed device, and times bursts when it reads that."""

    def __init__(self, expected_ms: float | None = None) -> None:
        self.expected_ms = expected_ms or _NO_LIMIT
        self.readings: list[float] = []  # in order of size
        self._by_core: defaultdict[str, list[float]] = defaultdict(list)  # in order, too
        self._latest_memory: deque[float] = deque(maxlen=_SMOOTHED)
        self._memory_levels: list[float] = []

    @property
    def floor_ms(self) -> float:
        return min(_floor(self.readings), self.expected_ms)

    @property
    def quiet_ms(self) -> float:
        """The highest reading of an undisturbed device."""
        return self.floor_ms * QUIET_MARGIN

    def note(self, readings_ms: Iterable[float]) -> None:
        for reading in readings_ms:
            bisect.insort(self.readings, reading)

    def quiet(self, bursts: Sequence[Burst]) -> list[float]:
        """The medians of the undisturbed bursts, fastest first."""
        limit = self.quiet_ms
        return sorted(burst.median_ms for burst in bursts if max(burst.readings_ms) <= limit)

    def level_ms(self) -> float:
        """The lower quartile of the readings in the calmest state seen. Two levels' ratio is the drift."""
        return self.readings[bisect.bisect(self.readings, self._calm_ms) // 4]

    def level_beside(self, bursts: Sequence[Burst], latency_ms: float) -> float:
        """The level at the bursts that gave a model's figure. A clock can change by a tenth from second to second."""
        beside = (min(burst.readings_ms) for burst in bursts if burst.median_ms <= _LIKE_BURSTS * latency_ms)
        return median([reading for reading in beside if reading <= self._calm_ms] or [self.level_ms()])

    @property
    def _calm_ms(self) -> float:
        return _floor(self.readings) * QUIET_MARGIN

    def run(self, session: Session, subject: str, plans: Sequence[Plan], wait_ms: float) -> list[Burst]:
        """The bursts of as many plans as ran before the device stayed noisy for `wait_ms`."""
        if session.target.threads == 1:
            return self._run(session, subject, plans, wait_ms)
        bursts: list[Burst] = []
        before = self._core_slowdown(session)
        for plan in plans:
            if not (ran := self._run(session, subject, [plan], wait_ms)):
                break
            session.settle(subject)  # or its threads would take cores from whatever is timed next
            after = self._core_slowdown(session)
            bursts.append(self._disturbed(ran[0], max(before, after)))
            before = after
        return bursts

    def _run(self, session: Session, subject: str, plans: Sequence[Plan], wait_ms: float) -> list[Burst]:
        replies = session.call(
            subject,
            "bursts",
            timeout_s=session.target.timeout_s + sum(wait_ms + p.total_ms + 2 * p.pace_ms for p in plans) / 1000,
            plans=[plan.request() for plan in plans],
            quiet_ms=self.quiet_ms,
            wait_ms=wait_ms,
            roam=session.target.threads == 1,
        )
        bursts = []
        for plan, reply in zip(plans, replies, strict=False):
            samples = reply["samples_ms"]
            readings = (reply["before_ms"], reply["after_ms"])
            self.note(readings)
            warmups = plan.warmups
            burst = Burst(samples[:warmups], samples[warmups:], readings, reply["waited_ms"], reply["memory_ms"])
            slowdown = self._memory_slowdown(burst.memory_ms) ** _MEMORY_SHARE if burst.memory_ms else 1
            bursts.append(self._disturbed(burst, slowdown))
        return bursts

    def _core_slowdown(self, session: Session) -> float:
        """Of the slowest core in use, against its own best. The runtime's threads must be asleep."""
        worst = 1.0
        for core, reading in session.call("the yardstick", "yardstick_by_core", threads=session.target.threads).items():
            bisect.insort(own := self._by_core[core], reading)
            worst = max(worst, reading / _floor(own))
        return worst

    def _memory_slowdown(self, reading_ms: float) -> float:
        self._latest_memory.append(reading_ms)
        if len(self._latest_memory) < _SMOOTHED:
            return 1.0
        bisect.insort(self._memory_levels, level := median(self._latest_memory))
        return level / self._memory_levels[len(self._memory_levels) // 4]

    def _disturbed(self, burst: Burst, slowdown: float) -> Burst:
        """With the readings that the yardstick would have given, had it felt this slowdown too."""
        if slowdown <= QUIET_MARGIN:
            return burst
        before, after = (max(reading, self.floor_ms * slowdown) for reading in burst.readings_ms)
        return replace(burst, readings_ms=(before, after))
