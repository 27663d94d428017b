"""Timing thousands of probes in one child process, on a device that is only sometimes quiet."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from edgemeter.graph.model import Graph
from edgemeter.records.errors import RunError
from edgemeter.records.quantities import MB
from edgemeter.records.setup import Setup
from edgemeter.runtimes.session import Session
from edgemeter.runtimes.target import Target
from edgemeter.timing.bursts import Burst, NoiseGate, Plan
from edgemeter.timing.drivers import WorkerDriver

_LAYER_MS, _LAYER_WARMUPS = 0.5, 2
_ONE_WARMUP_FROM_MS = 0.3
_NETWORK_OPS = 16
_NETWORK_BYTES = 4 * MB  # a single layer with so many weights takes as long to warm up
_NETWORK_RUNS, _NETWORK_MS = 3, 5.0
_THREADED_MS = 8.0  # sleeping threads take some runs to wake, and to find cores of their own
_SETTLES_BELOW_MS = 10.0
_REVISIT_S = 1.0  # a spell of noise that the yardstick misses slows two bursts in a row alike
_MAX_WAITING, _MAX_HELD_BYTES = 300, 750 * MB
_MAX_WAITING_THREADS = 400
_MAX_WAIT_S = 40.0  # so that a kill loses little
_TRIPS_PER_BATCH = 30  # a batch costs about six round trips, and making it is half its time
_NOISY_BURSTS = 2  # a probe that met no quiet spell leaves with this many
# No yardstick shows how long a word from one core takes to another, which changes as a host moves them. So a probe on
# several threads is visited whatever the noise, and its best is kept. Three visits that agree are enough.
_AGREEING_VISITS, _LAYER_VISITS, _NETWORK_VISITS = 3, 4, 8
_AGREEMENT = 1.04


@dataclass(eq=False, slots=True)
class Timed:
    key: int
    size: int
    run_ms: float
    loaded_s: float
    bursts: list[Burst] = field(default_factory=list)
    is_network: bool = False
    timed_s: float = -math.inf  # when it last had a burst


def _held_bytes(graph: Graph, data: bytes) -> int:
    """Roughly, by a runtime that has loaded the probe: copies of its weights, and of its inputs and largest tensor."""
    results = (tensor.nbytes for node in graph.nodes for tensor in node.outputs if tensor.shape is not None)
    return int(3 * len(data) + 4 * max(results, default=0) + 2 * sum(tensor.nbytes for tensor in graph.inputs))


class AnyBench(Protocol):
    """What a build needs from whatever times its probes."""

    target: Target
    setup: Setup
    clock: Callable[[], float]  # its driver's
    gate: NoiseGate
    waiting: list[Timed]
    batch_s: float  # how long to make probes for, and how many at most, before they go to the device
    batch_size: int

    def add(self, probes: Sequence[tuple[Graph, bytes]], now_s: float) -> list[tuple[Timed | None, float]]:
        """For each probe, None if the runtime refuses it, and the device's seconds that it will cost."""

    def sweep(self, now_s: float, *, last: bool = False) -> list[Timed]:
        """Time the waiting probes for as long as the device stays quiet, and return those that are done."""


class Bench:
    """Probes wait, loaded, for the yardstick to say that the device is quiet. While it is not, more are loaded.

    Each is also timed once on arrival, whatever the noise. Those timed both ways show how much noise
    slows each kind of probe, which rescues the ones that never see a quiet spell.
    """

    def __init__(self, driver: WorkerDriver) -> None:
        self.driver = driver
        self.target = target = driver.target
        self.clock: Callable[[], float] = driver.clock
        self.gate = NoiseGate()
        self.waiting: list[Timed] = []
        self._max_waiting = min(_MAX_WAITING, max(_MAX_WAITING_THREADS // target.threads, 1))
        self._room_bytes = min((target.device.facts.ram_bytes or 2 << 30) // 8, _MAX_HELD_BYTES)
        self.setup = self.session.setup
        start = time.monotonic()
        self.session.call("the link", "unload", keys=[])
        # With several threads, each model keeps threads that spin after it runs, and would slow the next one's load.
        batched = target.threads == 1 and not target.device.is_local
        self.batch_s = min(max(_TRIPS_PER_BATCH * (time.monotonic() - start), 0.05), 2) * batched
        self.batch_size = _MAX_WAITING // 3

    @property
    def session(self) -> Session:
        return self.driver.session

    def add(self, probes: Sequence[tuple[Graph, bytes]], now_s: float) -> list[tuple[Timed | None, float]]:
        if self.driver.revive():  # the probes that it held are lost, and others take their place
            self.waiting = []
        keyed = [(next(self.driver.keys), *probe) for probe in probes]
        start = time.monotonic()
        try:
            results = self.session.try_out(keyed)
            self.session.settle("a probe")
        except RunError:  # one of them crashed the runtime, and alone it will again
            if len(probes) > 1:
                return [result for probe in probes for result in self.add([probe], now_s)]
            return [(None, time.monotonic() - start)]
        found: list[tuple[Timed | None, float]] = []
        for (key, graph, data), (first_ms, seconds) in zip(keyed, results, strict=True):
            if first_ms is None:
                found.append((None, seconds))
            else:
                is_network = len(graph.nodes) >= _NETWORK_OPS or len(data) >= _NETWORK_BYTES
                self.waiting.append(Timed(key, _held_bytes(graph, data), first_ms, now_s, is_network=is_network))
                found.append((self.waiting[-1], seconds + self._timing_s(self.waiting[-1])))
        return found

    def _timing_s(self, probe: Timed) -> float:
        """A guess at what its bursts will take."""
        burst_ms = self._plan(probe, True).total_ms + probe.run_ms
        if self.target.threads == 1:
            return (_NOISY_BURSTS + 1) * burst_ms / 1000
        return _most_visits(probe) * (burst_ms + _THREADED_MS) / 1000

    def sweep(self, now_s: float, *, last: bool = False) -> list[Timed]:
        try:
            self._time([probe for probe in self.waiting if not probe.bursts], now_s, force=True)
            # Newest first: they are the likeliest to have a noisy burst to compare with, from the same minute.
            due = [probe for probe in self.waiting[::-1] if now_s - probe.timed_s >= _REVISIT_S]
            self._time(due, now_s, force=self.target.threads > 1)
            done = {probe for probe in self.waiting if self._settled(probe)}
            leaving = self._overdue([probe for probe in self.waiting if probe not in done], now_s, last)
            self._time([probe for probe in leaving if len(probe.bursts) < _NOISY_BURSTS], now_s, force=not last)
            done.update(leaving)
            self.session.call("a probe", "unload", keys=[probe.key for probe in done])
        except RunError:
            self.session.close()
            self.waiting = []
            return []
        finished = [probe for probe in self.waiting if probe in done]
        self.waiting = [probe for probe in self.waiting if probe not in done]
        return finished

    def _time(self, probes: list[Timed], now_s: float, *, force: bool) -> None:
        plans = [self._plan(probe, force) for probe in probes]
        bursts = self.gate.run(self.session, "a probe", plans, 0) if plans else []
        for probe, burst in zip(probes, bursts, strict=False):
            if probe.is_network and self.target.threads == 1:  # its fastest run is the least disturbed
                burst = replace(burst, samples_ms=[min(burst.samples_ms)])
            probe.bursts.append(burst)
            probe.run_ms = min(probe.run_ms, burst.median_ms)
            probe.timed_s = now_s

    def _plan(self, probe: Timed, force: bool) -> Plan:
        plan = Plan(probe.key, probe.run_ms, _THREADED_MS, force=force, held_bytes=probe.size)
        if not probe.is_network:
            settling = self.target.runtime.settling_runs if probe.run_ms < _SETTLES_BELOW_MS else 0
            plan = replace(plan, most_warmups=settling + (_LAYER_WARMUPS if probe.run_ms < _ONE_WARMUP_FROM_MS else 1))
        if self.target.threads > 1:
            return plan
        return replace(plan, ms=min(_NETWORK_RUNS * probe.run_ms, _NETWORK_MS) if probe.is_network else _LAYER_MS)

    def _settled(self, probe: Timed) -> bool:
        """Quiet bursts that agree, or enough tries."""
        quiet = self.gate.quiet(probe.bursts)
        if self.target.threads > 1:
            return _agree(quiet, _AGREEING_VISITS) or len(probe.bursts) >= _most_visits(probe)
        return _agree(quiet, 2) or len(quiet) >= 4 or len(probe.bursts) >= 7

    def _overdue(self, probes: list[Timed], now_s: float, last: bool) -> list[Timed]:
        if last:
            return probes
        leaving = [probe for probe in probes if now_s - probe.loaded_s > _MAX_WAIT_S]
        # The largest are also the most like real models, so each gets its time before it makes room.
        staying = sorted(probes[len(leaving) :], key=lambda probe: (now_s - probe.loaded_s) ** 2 * probe.size)
        while sum(probe.size for probe in staying) > self._room_bytes:
            leaving.append(staying.pop())
        # A probe that cost much to make is worth more waiting.
        staying.sort(key=lambda probe: (now_s - probe.loaded_s) / (1 + min(probe.run_ms, 8)))
        return leaving + staying[self._max_waiting :]


def _most_visits(probe: Timed) -> int:
    return _NETWORK_VISITS if probe.is_network else _LAYER_VISITS


def _agree(fastest_first: Sequence[float], count: int) -> bool:
    return len(fastest_first) >= count and fastest_first[count - 1] <= fastest_first[0] * _AGREEMENT
