"""Timing probes with a runtime's own driver, such as a benchmark program, a batch at a time."""

from collections.abc import Callable, Sequence
from typing import Any

from edgemeter.graph.model import Graph
from edgemeter.records.results.measurement import Measurement
from edgemeter.runtimes.driver import Driver, ModelFile, Runs
from edgemeter.timing.bursts import Burst, NoiseGate
from edgemeter.timing.yardstick import yardstick_model
from edgemeter.training.bench import Timed

_RUNS, _SECONDS, _WARMUP_S = 4, 0.03, 0.02
PROBE_RUNS = Runs(_RUNS, _SECONDS, _WARMUP_S)
_YARDSTICK_RUNS = Runs(20, _SECONDS, _WARMUP_S, plain=True)


class DriverBench:
    """A program can't keep probes loaded until a quiet spell, so each is timed once, between two yardstick readings."""

    batch_s = 2.0
    batch_size = 16

    def __init__(self, driver: Driver[Any]) -> None:
        self.driver = driver
        self.target = driver.target
        self.clock: Callable[[], float] = driver.clock
        self.gate = NoiseGate()
        self.waiting: list[Timed] = []
        self._yardstick = yardstick_model(self.target.runtime.format)
        self.first_reading = driver.time(driver.load(self._yardstick), PROBE_RUNS)
        self.setup = self.first_reading.setup

    def add(self, probes: Sequence[tuple[Graph, bytes]], now_s: float) -> list[tuple[Timed | None, float]]:
        reading = self._yardstick, _YARDSTICK_RUNS
        jobs = [(ModelFile(*probe), PROBE_RUNS) for probe in probes]
        first, *results, last = self.driver.time_each([reading, *jobs, reading])
        if not isinstance(first, Measurement) or not isinstance(last, Measurement):
            return [(None, _SECONDS)] * len(probes)
        readings = least_ms(first), least_ms(last)
        self.gate.note(readings)
        found: list[tuple[Timed | None, float]] = []
        for (_, data), result in zip(probes, results, strict=True):
            if isinstance(result, Measurement) and (ms := result.latency_ms):
                self.waiting.append(Timed(0, len(data), ms, now_s, [Burst([], [ms], readings)]))
                found.append((self.waiting[-1], _SECONDS + ((result.load_ms or 0) + ms * _RUNS) / 1000))
            else:
                found.append((None, _SECONDS))
        return found

    def sweep(self, now_s: float, *, last: bool = False) -> list[Timed]:
        done = self.waiting
        self.waiting = []
        return done


def least_ms(found: Measurement) -> float:
    return found.min_ms or found.latency_ms or float("nan")
