"""Looking for the fastest quantized form that agrees well enough, and for the others that a user might prefer."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from edgemeter.graph.model import Graph
from edgemeter.graph.ops import Op
from edgemeter.prepare.checking import FailedCheck
from edgemeter.prepare.quantization.judging import Judge, Judged
from edgemeter.prepare.quantization.layers import Layer
from edgemeter.prepare.quantization.mixing import Costs, Forecast, Mixer
from edgemeter.prepare.quantization.requirements import is_mostly_quantized, size_of
from edgemeter.prepare.quantization.sensitivity import Noise, Sensitivity
from edgemeter.prepare.quantization.steps import IN_FLOAT, STATIC, Choice, finer_than
from edgemeter.prepare.quantization.workbench import Workbench
from edgemeter.records.results.preparation import LayerError

MOST_SIZE = 0.5  # of the float model's, for a result to pay
LEAST_SPEED = 1.3  # times the float model's

_LARGE = 1 << 18  # bytes. A smaller file is mostly its graph
_SLOW_MS = 1.0  # a faster model's time is mostly the cost of the call
_HOPE = 1.1  # a mix may prove this much faster than its forecast
_WORTH_A_SEARCH = 1.3  # how much faster than the best so far a start must be, since raising layers slows it
_ALIKE = 1.15  # times that differ by less are not worth another try


class Aim(NamedTuple):
    """The device that a model is quantized for."""

    latencies: Callable[[Sequence[Graph], bool], Sequence[float | None]]  # True: they only steer, and may be rough
    times_ms: Callable[[Graph], Mapping[str, float]]  # of each op, by its name
    takes_only_static: bool = False  # as an NPU or a microcontroller does


class Point(NamedTuple):
    choice: Choice
    graph: Graph
    judged: Judged
    latency_ms: float | None = None


class Search:
    def __init__(
        self, bench: Workbench, judge: Judge, layers: Sequence[Layer], aim: Aim, wanted: float, tolerance: float
    ) -> None:
        self.bench = bench
        self.judge = judge
        self.layers = layers
        self.aim = aim
        self.wanted = wanted
        self.tolerance = tolerance
        self.before = judge.graphs[0]
        self.kind = bench.work.kind
        self.float_ms: float | None = None
        self.points: list[Point] = []
        self._sensitivity: Sensitivity | None = None

    def agrees(self, point: Point) -> bool:
        judged = point.judged
        return (judged.least_agreement or 0) >= self.wanted and (judged.check.scaled_difference or 0) <= self.tolerance

    def shortfalls(self, choice: Choice, time: float, size: float) -> list[str]:
        """Why it does not pay. `time` and `size` are shares of the float model's."""
        has_aims = self.kind in ("int8", "dynamic")
        found = []
        if has_aims and size_of(self.before) >= _LARGE and size > MOST_SIZE:
            found.append(f"has {size:.0%} of the size")
        if has_aims and (self.float_ms or 0) >= _SLOW_MS and time > 1 / LEAST_SPEED:
            found.append(f"is {1 / time:.2f} times as fast")
        in_float = [each for each in self.layers if choice.step_of(each) in set(IN_FLOAT) - {self.kind}]
        if not found and not is_mostly_quantized(self.layers, in_float):
            found.append("computes mostly in float")
        return found

    def shortfalls_of(self, point: Point) -> list[str]:
        return self.shortfalls(point.choice, self._time(point), size_of(point.graph) / size_of(self.before))

    def _time(self, point: Point) -> float:
        """0 if it is unknown, so that it bars nothing."""
        return point.latency_ms / self.float_ms if point.latency_ms and self.float_ms else 0

    def best(self) -> Point | None:
        """The fastest that agrees and pays. Where times tell too little, the first that was tried."""
        good = [each for each in self.points if self.agrees(each) and not self.shortfalls_of(each)]
        if (self.float_ms or 0) < _SLOW_MS:
            return min(good, key=lambda each: (each.choice.kind != self.kind, len(each.choice.steps)), default=None)
        return min(good, key=self._time, default=None)

    def run(self, on_progress: Callable[[float], None]) -> None:
        """Tries the whole model at each step, and then mixes from those that are fast but do not agree."""
        (first,) = self.points
        whole = {step: self._whole(step, first.choice) for step in self._ladder(self.kind) if step != "float"}
        for step in whole.keys() - {"weights"}:
            if not self._is_in_float(whole[step]):
                self._try(whole[step])
        self._time_new()
        ratios = {each.choice.kind: self._time(each) or 0.5 for each in self.points}
        starts = [each for each in sorted(self.points, key=self._time) if not self._is_beaten(each)]
        for done, start in enumerate(starts):
            best = self.best()
            is_faster = not best or self._time(start) * _WORTH_A_SEARCH < self._time(best)
            if is_faster and not self.agrees(start) and not self.shortfalls_of(start):
                self._mix(start.choice, ratios, lambda share: on_progress((done + share) / len(starts)))  # noqa: B023
                self._time_new()
        if "weights" in whole and not any(map(self.agrees, self.points)):
            self._try(whole["weights"])
            self._time_new()

    def time(self, points: Sequence[Point], *, rough: bool) -> None:
        """Beside the float model. The other points keep their shares of its time."""
        if not points:
            return
        float_ms, *found = self.aim.latencies([self.before, *(each.graph for each in points)], rough)
        times = {each.graph: self._time(each) * (float_ms or 0) or None for each in self.points}
        times |= {each.graph: ms for each, ms in zip(points, found, strict=True)}
        self.float_ms = float_ms
        self.points = [each._replace(latency_ms=times[each.graph]) for each in self.points]

    def _time_new(self) -> None:
        self.time([each for each in self.points if not each.latency_ms], rough=True)

    def settle(self) -> Point | None:
        """The best, once it has been timed in full. That time may give another the lead."""
        settled: set[Graph] = set()
        while (best := self.best()) and best.graph not in settled:
            self.time([best], rough=False)
            settled.add(best.graph)
        return best

    def _ladder(self, kind: str) -> list[str]:
        """The finer steps that the target runs well."""
        slow = ("dynamic", "weights") if self.aim.takes_only_static else ("int16",)
        return [step for step in finer_than(kind) if step not in slow]

    def _usable(self, layer: Layer, step: str) -> str:
        if step not in STATIC and not layer.weights:
            return "float"
        if step == "weights" and layer.first.op == Op.GATHER:
            return "dynamic" if self.kind in STATIC else step
        is_slow = step == "dynamic" and layer.first.op.family in self.bench.quantizer.slow_when_dynamic
        return "weights" if is_slow else step

    def _whole(self, step: str, given: Choice) -> Choice:
        slow = {each: "weights" for each in self.layers if step == "dynamic" and self._usable(each, step) == "weights"}
        return Choice(step, slow | {layer: own for layer, own in given.steps.items() if own in finer_than(step)})

    def _is_in_float(self, choice: Choice) -> bool:
        """Whether most of its multiply-adds would be."""
        return not is_mostly_quantized(self.layers, list(choice.steps), by_work=True)

    def _is_beaten(self, point: Point) -> bool:
        agreed = point.judged.least_agreement or 0
        faster = (each for each in self.points if 0 < self._time(each) < self._time(point) * _ALIKE)
        return (self.float_ms or 0) >= _SLOW_MS and any((each.judged.least_agreement or 0) > agreed for each in faster)

    def _try(self, choice: Choice) -> bool:
        """Whether it agrees. One that the quantizer or the runtime fails on is no point."""
        with suppress(FailedCheck):
            graph = self.bench.write(choice)
            self.points.append(Point(choice, graph, self.judge.judge(graph, math.inf, steers=True)))
            return self.agrees(self.points[-1])
        return False

    def _mix(self, base: Choice, ratios: Mapping[str, float], on_progress: Callable[[float], None]) -> None:
        self._sensitivity = self._sensitivity or Sensitivity(self.bench, self.layers, self.kind)
        rounded = [each for each in self.layers if each.weights or base.kind in (*STATIC, "fp16")]
        self._sensitivity.measure(rounded, lambda share: on_progress(share / 2))
        noises = [self._sensitivity.noises.get(each, Noise()) for each in self.layers]
        costs = Costs(self.aim.times_ms(self.before), ratios)
        mixer = Mixer(self.before, self.layers, noises, base, costs)

        best = self.best()
        to_beat = self._time(best) if best else math.inf

        def affords(choice: Choice, forecast: Forecast) -> bool:
            return forecast.time < to_beat and not self.shortfalls(choice, forecast.time / _HOPE, forecast.size)

        stops = mixer.stops(self._ladder(base.kind), self._usable, affords)
        failing, passing = -1, len(stops)
        while passing - failing > 1:
            on_progress(1 - (passing - failing - 1) / len(stops) / 2)
            middle = (failing + passing + 1) // 2
            failing, passing = (failing, middle) if self._try(stops[middle].choice) else (middle, passing)
            is_timed = (self.float_ms or 0) >= _SLOW_MS
            if is_timed and passing < len(stops) and stops[passing].time < stops[failing + 1].time * _ALIKE:
                break

    def layer_errors(self, choice: Choice) -> tuple[LayerError, ...]:
        """Of the layers whose sensitivity was measured, the largest first."""
        found = [
            LayerError(
                name=layer.first.module or layer.first.name,
                op=layer.first.source_op,
                layers=1,
                error=math.sqrt(noise.weights + (noise.dynamic if choice.kind == "dynamic" else noise.result)),
                in_float=choice.step_of(layer) in IN_FLOAT,
                step=choice.step_of(layer),
            )
            for layer, noise in (self._sensitivity.noises.items() if self._sensitivity else ())
        ]
        return tuple(sorted(found, key=lambda each: -each.error))
