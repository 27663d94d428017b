"""Timing probes with a runtime's own benchmark program: one copy and one call to the device for each batch."""

from collections.abc import Sequence
from dataclasses import replace

from edgemeter.graph.model import Graph
from edgemeter.records.errors import EdgemeterError, RunError
from edgemeter.records.results.measurement import Measurement
from edgemeter.runtimes.logs.op_profile import is_partition
from edgemeter.runtimes.target import Target
from edgemeter.runtimes.tools.program import Call, open_program
from edgemeter.timing.bursts import Burst, NoiseGate
from edgemeter.timing.yardstick import yardstick_model
from edgemeter.training.bench import Timed

_RUNS, _SECONDS, _WARMUP_S = 4, 0.03, 0.02


class ProgramBench:
    """A program can't keep probes loaded until a quiet spell, so each is timed once, between two yardstick readings."""

    batch_s, batch_size = 2.0, 16

    def __init__(self, target: Target) -> None:
        self.target, self.gate, self.program = target, NoiseGate(), open_program(target)
        self.waiting: list[Timed] = []
        self._batches = 0
        graph, data = yardstick_model(target.runtime.format)
        path = target.device.put({"model.tflite": data}, "yardstick") + "/model.tflite"
        self._yardstick = Call(graph.name, path, 20, _SECONDS, _WARMUP_S, plain=True)
        self.setup = self.program.run_as_asked(replace(self._yardstick, plain=False)).setup

    def close(self) -> None:
        pass

    def kernels(self, graph: Graph, data: bytes) -> list[str]:
        layers = self._one(data, profile=True).layers
        if not layers or any(map(is_partition, layers)):
            raise RunError(graph.name, "the profile does not show the delegate's kernels", "Time it")
        return [(layer.op or "").removeprefix("Delegate/") for layer in layers]

    def fastest(self, graph: Graph, data: bytes) -> float:
        return _least(self._one(data))

    def add(self, probes: Sequence[tuple[Graph, bytes]], now_s: float) -> list[tuple[Timed | None, float]]:
        first, *results, last = self._run([data for _, data in probes], between_yardsticks=True)
        if not isinstance(first, Measurement) or not isinstance(last, Measurement):
            return [(None, _SECONDS)] * len(probes)
        readings = _least(first), _least(last)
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
        done, self.waiting = self.waiting, []
        return done

    def _one(self, data: bytes, *, profile: bool = False) -> Measurement:
        (result,) = self._run([data], profile=profile)
        if isinstance(result, EdgemeterError):
            raise RunError(result.subject, result.cause, result.fix)
        return result

    def _run(
        self, models: Sequence[bytes], *, profile: bool = False, between_yardsticks: bool = False
    ) -> list[Measurement | EdgemeterError]:
        self._batches += 1
        files = {f"{index}.tflite": data for index, data in enumerate(models)}
        folder = self.target.device.put(files, f"probes-{self._batches}")
        calls = [Call("a probe", f"{folder}/{name}", _RUNS, _SECONDS, _WARMUP_S, profile) for name in files]
        ends = [self._yardstick] if between_yardsticks else []
        results = self.program.run_many(ends + calls + ends)
        self.target.device.discard(folder)
        return results


def _least(found: Measurement) -> float:
    return found.min_ms or found.latency_ms or float("nan")
