"""Timing thousands of probes in one child process, on a device that is only sometimes quiet."""

from dataclasses import dataclass, field

from edgemeter.devices import local
from edgemeter.graph.model import Graph
from edgemeter.records.errors import RunError
from edgemeter.runtimes.session import Target
from edgemeter.timing.bursts import Burst, Gate, Plan
from edgemeter.timing.yardstick import open_session

_SCRATCH_KEY = 0
_BURST_MS = 0.6
_SETTLES_BELOW_MS = 10.0
_MAX_WAITING = 300
_MAX_WAIT_S = 40.0  # so that a kill loses little
_NOISY_BURSTS = 2  # a probe that met no quiet spell leaves with this many


@dataclass(eq=False, slots=True)
class Timed:
    key: int
    size: int
    run_ms: float
    loaded_s: float
    bursts: list[Burst] = field(default_factory=list)


class Bench:
    """Probes wait, loaded, for the yardstick to say that the device is quiet. While it is not, more are loaded.

    Each is also timed once on arrival, whatever the noise. Those timed both ways show how much noise
    slows each kind of probe, which rescues the ones that never see a quiet spell.
    """

    def __init__(self, target: Target) -> None:
        self.target, self.gate = target, Gate()
        self.session = open_session(target)
        self.waiting: list[Timed] = []
        self._keys = _SCRATCH_KEY
        self._room_bytes = min(
            (local.memory_bytes() or 2 << 30) // 16, 1 << 30
        )  # a loaded model takes about 3 times its file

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

    def add(self, graph: Graph, data: bytes, now_s: float) -> Timed:
        """Raises RunError when the runtime refuses the probe."""
        self._keys += 1
        self._load(self._keys, graph, data)
        try:
            first_ms = self.session.call(graph.name, "time", key=self._keys, runs=1)[0]
        except RunError:
            if self.session.alive:
                self.session.call(graph.name, "unload", keys=[self._keys])
            raise
        self.waiting.append(Timed(self._keys, len(data), first_ms, now_s))
        return self.waiting[-1]

    def sweep(self, now_s: float, *, last: bool = False) -> list[Timed]:
        """Time the waiting probes for as long as the device stays quiet, and return those that are done."""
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
        except RunError:
            self.session.close()
            self.waiting = []
            return []
        finished = [probe for probe in self.waiting if probe in done]
        self.waiting = [probe for probe in self.waiting if probe not in done]
        return finished

    def _time(self, probes: list[Timed], *, force: bool) -> None:
        ms, settling = _BURST_MS * self.target.threads, self.target.runtime.settling_runs
        plans = [
            Plan(probe.key, probe.run_ms, ms, force=force, extra_warmups=settling * (probe.run_ms < _SETTLES_BELOW_MS))
            for probe in probes
        ]
        bursts = self.gate.run(self.session, "a probe", plans, 0) if plans else []
        for probe, burst in zip(probes, bursts, strict=False):
            probe.bursts.append(burst)
            probe.run_ms = min(probe.run_ms, burst.median_ms)

    def _settled(self, probe: Timed) -> bool:
        """Two quiet bursts that agree, or enough tries."""
        quiet = self.gate.quiet(probe.bursts)
        return (len(quiet) >= 2 and quiet[1] <= quiet[0] * 1.04) or len(quiet) >= 4 or len(probe.bursts) >= 7

    def _overdue(self, probes: list[Timed], now_s: float, last: bool) -> list[Timed]:
        # With several threads, each loaded model keeps threads that spin after it runs, so none may wait.
        if last or self.target.threads > 1:
            return probes
        leaving = [probe for probe in probes if now_s - probe.loaded_s > _MAX_WAIT_S]
        staying = probes[len(leaving) :]
        while sum(probe.size for probe in staying) > self._room_bytes:
            leaving.append(staying.pop(max(range(len(staying)), key=lambda i: staying[i].size)))
        # A probe that cost much to make is worth more waiting.
        staying.sort(key=lambda probe: (now_s - probe.loaded_s) / (1 + min(probe.run_ms, 8)))
        return leaving + staying[_MAX_WAITING:]
