"""Timing thousands of probes in one child process, on a device that is only sometimes quiet."""

import time
from collections.abc import Sequence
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

_BURST_MS = 0.6
# A network gets faster for several runs, as its weights, its code and its branches come back into the caches.
_NETWORK_OPS, _NETWORK_RUNS, _NETWORK_BURST_MS = 16, 10, 12.0
_NETWORK_BYTES = 4 * MB  # so does a single layer with so many weights
_THREADED_BURST_MS = 10.0  # sleeping threads take some runs to wake, and to find cores of their own
_SETTLES_BELOW_MS = 10.0
_MAX_WAITING, _MAX_HELD_BYTES = 300, 750 * MB
_MAX_WAIT_S = 40.0  # so that a kill loses little
_TRIPS_PER_BATCH = 30  # a batch costs about six round trips, and making it is half its time
_NOISY_BURSTS = 2  # a probe that met no quiet spell leaves with this many


@dataclass(eq=False, slots=True)
class Timed:
    key: int
    size: int
    run_ms: float
    loaded_s: float
    bursts: list[Burst] = field(default_factory=list)
    is_network: bool = False


def _held_bytes(graph: Graph, data: bytes) -> int:
    """Roughly, by a runtime that has loaded the probe: copies of its weights, and of its inputs and largest tensor."""
    results = (tensor.nbytes for node in graph.nodes for tensor in node.outputs if tensor.shape is not None)
    return int(3 * len(data) + 4 * max(results, default=0) + 2 * sum(tensor.nbytes for tensor in graph.inputs))


class AnyBench(Protocol):
    """What a build needs from whatever times its probes."""

    target: Target
    setup: Setup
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
        self.gate = NoiseGate()
        self.waiting: list[Timed] = []
        self._core_slowdown = 1.0
        self._room_bytes = min((target.device.facts.ram_bytes or 2 << 30) // 8, _MAX_HELD_BYTES)
        self.setup = self.session.setup
        start = time.monotonic()
        self.session.call("the link", "unload", keys=[])
        # With several threads, each loaded model keeps threads that spin after it runs, so none may wait.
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
        except RunError:  # one of them crashed the runtime, and alone it will again
            if len(probes) > 1:
                return [result for probe in probes for result in self.add([probe], now_s)]
            return [(None, time.monotonic() - start)]
        found: list[tuple[Timed | None, float]] = []
        for (key, graph, data), (first_ms, seconds) in zip(keyed, results, strict=True):
            if first_ms is None:
                found.append((None, seconds))
            else:
                is_large = len(graph.nodes) >= _NETWORK_OPS or len(data) >= _NETWORK_BYTES
                is_network = is_large and self.target.threads == 1
                self.waiting.append(Timed(key, _held_bytes(graph, data), first_ms, now_s, is_network=is_network))
                found.append((self.waiting[-1], seconds + 0.005 * (first_ms + 0.3)))  # timing takes a few more runs
        return found

    def sweep(self, now_s: float, *, last: bool = False) -> list[Timed]:
        try:
            self._time([probe for probe in self.waiting if not probe.bursts], force=True)
            # Newest first: they are the likeliest to have a noisy burst to compare with, from the same minute.
            for _ in range(2):
                self._time([probe for probe in self.waiting[::-1] if not self._settled(probe)], force=False)
            done = {probe for probe in self.waiting if self._settled(probe)}
            leaving = self._overdue([probe for probe in self.waiting if probe not in done], now_s, last)
            wanted = 1 if last else _NOISY_BURSTS * min(self.target.threads, 2)
            for _ in range(wanted - 1):
                self._time([probe for probe in leaving if len(probe.bursts) < wanted], force=True)
            done.update(leaving)
            self.session.call("a probe", "unload", keys=[probe.key for probe in done])
            if self.target.threads > 1:
                self._check_cores(done)
        except RunError:
            self.session.close()
            self.waiting = []
            return []
        finished = [probe for probe in self.waiting if probe in done]
        self.waiting = [probe for probe in self.waiting if probe not in done]
        return finished

    def _check_cores(self, probes: set[Timed]) -> None:
        """Between probes, when no thread spins. A neighbour on any core, before them or after, disturbed them."""
        before = self._core_slowdown
        self._core_slowdown = self.gate.core_slowdown(self.session)
        for probe in probes:
            probe.bursts = [self.gate.disturbed(burst, max(before, self._core_slowdown)) for burst in probe.bursts]

    def _time(self, probes: list[Timed], *, force: bool) -> None:
        plans = [self._plan(probe, force) for probe in probes]
        bursts = self.gate.run(self.session, "a probe", plans, 0) if plans else []
        for probe, burst in zip(probes, bursts, strict=False):
            if probe.is_network:  # its last runs are the warmest, and its fastest the least disturbed
                burst = replace(burst, samples_ms=[min(burst.samples_ms)])
            probe.bursts.append(burst)
            probe.run_ms = min(probe.run_ms, burst.median_ms)

    def _plan(self, probe: Timed, force: bool) -> Plan:
        if probe.is_network:
            ms = min(_NETWORK_RUNS * probe.run_ms, _NETWORK_BURST_MS)
            return Plan(probe.key, probe.run_ms, ms, force=force, held_bytes=probe.size)
        settling = self.target.runtime.settling_runs if probe.run_ms < _SETTLES_BELOW_MS else 0
        ms = _BURST_MS if self.target.threads == 1 else _THREADED_BURST_MS
        return Plan(probe.key, probe.run_ms, ms, force=force, extra_warmups=settling, held_bytes=probe.size)

    def _settled(self, probe: Timed) -> bool:
        """Two quiet bursts that agree, or enough tries."""
        quiet = self.gate.quiet(probe.bursts)
        return (len(quiet) >= 2 and quiet[1] <= quiet[0] * 1.04) or len(quiet) >= 4 or len(probe.bursts) >= 7

    def _overdue(self, probes: list[Timed], now_s: float, last: bool) -> list[Timed]:
        if last or self.target.threads > 1:
            return probes
        leaving = [probe for probe in probes if now_s - probe.loaded_s > _MAX_WAIT_S]
        staying = probes[len(leaving) :]
        while sum(probe.size for probe in staying) > self._room_bytes:
            leaving.append(staying.pop(max(range(len(staying)), key=lambda i: staying[i].size)))
        # A probe that cost much to make is worth more waiting.
        staying.sort(key=lambda probe: (now_s - probe.loaded_s) / (1 + min(probe.run_ms, 8)))
        return leaving + staying[_MAX_WAITING:]
