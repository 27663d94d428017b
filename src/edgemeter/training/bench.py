"""Timing thousands of probes in one child process, on a device that is only sometimes quiet."""

import time
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from edgemeter.graph.model import Graph
from edgemeter.records.errors import RunError
from edgemeter.runtimes.session import Target
from edgemeter.timing.bursts import Burst, Gate, Plan
from edgemeter.timing.yardstick import open_session

T = TypeVar("T")

_SCRATCH_KEY = 0
_BURST_MS = 0.8
_MAX_WAITING, _MAX_WAITING_BYTES = 120, 400 << 20
_MAX_AGE_S = 12.0


@dataclass(slots=True)
class Timed(Generic[T]):
    tag: T
    key: int
    size: int
    run_ms: float
    loaded_at: float
    spent_s: float
    bursts: list[Burst] = field(default_factory=list)


class Bench:
    """Probes wait, loaded, until the yardstick says that the device is quiet. While it is not, more are loaded."""

    def __init__(self, target: Target) -> None:
        self.target, self.gate = target, Gate()
        self.session = open_session(target)
        self.waiting: list[Timed[object]] = []
        self._keys = _SCRATCH_KEY

    def close(self) -> None:
        self.session.close()

    def kernels(self, graph: Graph, data: bytes) -> list[str]:
        """The types of the kernels that the runtime runs."""
        self._load(_SCRATCH_KEY, graph, data)
        return [op for _, op, _ in self.session.call(graph.name, "profile", key=_SCRATCH_KEY, runs=1)[0]]

    def fastest(self, graph: Graph, data: bytes) -> float:
        self._load(_SCRATCH_KEY, graph, data)
        return float(min(self.session.call(graph.name, "time", key=_SCRATCH_KEY, runs=5, ms=5)))

    def _load(self, key: int, graph: Graph, data: bytes) -> None:
        if not self.session.alive:  # the probes that it held are lost, and others take their place
            self.session.close()
            self.session, self.waiting = open_session(self.target), []
        self.session.load(key, graph, data)

    def add(self, tag: object, graph: Graph, data: bytes) -> None:
        """Raises RunError when the runtime refuses the probe."""
        self._keys += 1
        self._load(self._keys, graph, data)
        try:
            first_ms = self.session.call(graph.name, "time", key=self._keys, runs=1)[0]
        except RunError:
            if self.session.alive:
                self.session.call(graph.name, "unload", keys=[self._keys])
            raise
        self.waiting.append(Timed(tag, self._keys, len(data), first_ms, time.monotonic(), 0.0))

    def is_full(self) -> bool:
        if self.target.threads > 1:  # each loaded model keeps threads that spin for a while after it runs
            return bool(self.waiting)
        return len(self.waiting) >= _MAX_WAITING or sum(probe.size for probe in self.waiting) > _MAX_WAITING_BYTES

    def sweep(self, *, hurry: bool = False) -> list[Timed[object]]:
        """Time the waiting probes for as long as the device stays quiet, and return those that are done."""
        now, threaded = time.monotonic(), self.target.threads > 1
        overdue = [hurry or threaded or now - probe.loaded_at > _MAX_AGE_S for probe in self.waiting]
        plans = [
            Plan.sized(probe.key, probe.run_ms, _BURST_MS * (2 if threaded else 1), force=late)
            for probe, late in zip(self.waiting, overdue, strict=True)
        ]
        try:
            bursts = self.gate.run(self.session, "a probe", plans, 20 if self.is_full() and not any(overdue) else 0.5)
            done = []
            for probe, burst, late in zip(self.waiting, bursts, overdue, strict=False):
                probe.bursts.append(burst)
                probe.run_ms = min(probe.run_ms, burst.median_ms)
                if self._settled(probe) or (late and len(probe.bursts) >= (4 if threaded else 1 if hurry else 3)):
                    done.append(probe)
            self.session.call("a probe", "unload", keys=[probe.key for probe in done])
        except RunError:
            self.session.close()
            self.waiting = []
            return []
        self.waiting = [probe for probe in self.waiting if all(probe is not other for other in done)]
        return done

    def _settled(self, probe: Timed[object]) -> bool:
        """Two quiet bursts that agree, or enough tries."""
        quiet = sorted(burst.median_ms for burst in probe.bursts if self.gate.is_quiet(burst))
        agree = len(quiet) >= 2 and quiet[1] <= min(burst.median_ms for burst in probe.bursts) * 1.04
        return agree or len(quiet) >= 4 or len(probe.bursts) >= 7
