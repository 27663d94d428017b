"""Running probes on a simulated core, which has no noise to wait out or to correct."""

from collections.abc import Callable, Sequence
from typing import Any

from edgemeter.graph.model import Graph
from edgemeter.records.results.measurement import Measurement
from edgemeter.runtimes.driver import Driver, ModelFile, Runs
from edgemeter.timing.bursts import Burst, NoiseGate
from edgemeter.timing.yardstick import yardstick_model
from edgemeter.training.bench import Timed

_AGREEING_BURSTS = 2  # a fit doubts a time until a second confirms it, and here a second would be the same


class SimulatedBench:
    """The yardstick runs once, and that reading stands beside every probe. A slow core's probes cost no more."""

    batch_s = 0.0
    batch_size = 1

    def __init__(self, driver: Driver[Any]) -> None:
        self.driver = driver
        self.target = driver.target
        self.clock: Callable[[], float] = driver.clock
        self.gate = NoiseGate()
        self.waiting: list[Timed] = []
        found = driver.time(driver.load(yardstick_model(self.target.runtime.format)), Runs())
        self.setup = found.setup
        self._readings = (found.latency_ms or 0.0,) * 2

    def add(self, probes: Sequence[tuple[Graph, bytes]], now_s: float) -> list[tuple[Timed | None, float]]:
        return [self._run(ModelFile(*probe, is_probe=True), now_s) for probe in probes]

    def _run(self, probe: ModelFile, now_s: float) -> tuple[Timed | None, float]:
        start = self.clock()
        (found,) = self.driver.time_each([(probe, Runs())])
        if not (isinstance(found, Measurement) and (ms := found.latency_ms)):
            return None, self.clock() - start
        bursts = [Burst([], [ms], self._readings)] * _AGREEING_BURSTS
        self.waiting.append(Timed(0, len(probe.data), ms, now_s, bursts))
        return self.waiting[-1], self.clock() - start

    def sweep(self, now_s: float, *, last: bool = False) -> list[Timed]:
        done = self.waiting
        self.waiting = []
        return done
