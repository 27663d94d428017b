"""Running probes on a simulated core, which has no noise to wait out or to correct."""

import math
from collections.abc import Sequence

from edgemeter.graph.model import Graph
from edgemeter.records.results.measurement import Measurement
from edgemeter.runtimes.driver import ModelFile, Runs
from edgemeter.timing.bursts import Burst
from edgemeter.training.bench import Timed
from edgemeter.training.driver_bench import DriverBench, least_ms

_AGREEING_BURSTS = 2  # a fit doubts a time until a second confirms it, and here a second would be the same
# Times are rounded to this share. An emulator's counts now and then differ a little, and trees would magnify that.
_STEP = 0.01


class SimulatedBench(DriverBench):
    """The yardstick runs once, and that reading stands beside every probe. A slow core's probes cost no more."""

    batch_s = 0.0
    batch_size = 1

    def add(self, probes: Sequence[tuple[Graph, bytes]], now_s: float) -> list[tuple[Timed | None, float]]:
        return [self._run(ModelFile(*probe, is_probe=True), now_s) for probe in probes]

    def _run(self, probe: ModelFile, now_s: float) -> tuple[Timed | None, float]:
        start = self.clock()
        (found,) = self.driver.time_each([(probe, Runs())])
        if not (isinstance(found, Measurement) and (ms := found.latency_ms)):
            return None, self.clock() - start
        ms = math.exp(round(math.log(ms) / _STEP) * _STEP)
        bursts = [Burst([], [ms], (least_ms(self.first_reading),) * 2)] * _AGREEING_BURSTS
        self.waiting.append(Timed(0, len(probe.data), ms, now_s, bursts))
        return self.waiting[-1], self.clock() - start
