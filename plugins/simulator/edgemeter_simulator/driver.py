"""A simulated core behind edgemeter's Driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from edgemeter import EdgemeterError, Measurement, Setup
from edgemeter.extend import (
    Delegation,
    Driver,
    Graph,
    Layer,
    ModelFile,
    Op,
    RunError,
    Runs,
    Session,
    Target,
    WorkerDriver,
)
from edgemeter_simulator.cores import Core, core_named
from edgemeter_simulator.emulator import Counts, Emulator
from edgemeter_simulator.pricing import Pricer
from edgemeter_simulator.toolchain import QEMU_VERSION, Toolchain, toolchain

_RUNTIMES = "litert", "onnxruntime", "ncnn"
# The work of these depends on the values that reach them, so their models need a runtime that computes.
_VALUE_DEPENDENT = frozenset((Op.TOP_K, Op.NON_ZERO))
_VALUE_DEPENDENT_FAMILIES = "control", "detection"
# What simulating costs on a typical host. Builds spend their budget by this, and so repeat on any host.
_REQUEST_S, _INSTRUCTION_S, _WEIGHT_BYTE_S = 0.03, 3.5e-9, 1.5e-8
_HOLLOWING_GAIN = 10


# Each job has a worker of its own. A profiler's timings would change the heap, and so the later counts.
_Job = Literal["count", "compute", "list"]


class Counted(NamedTuple):
    counts: Counts
    setup: Setup
    delegation: Delegation | None


class _Emulated(WorkerDriver):
    """One runtime's worker under QEMU."""

    def __init__(self, target: Target, emulator: Emulator) -> None:
        self.emulator = emulator
        super().__init__(target)

    def open_session(self) -> Session:
        return Session(self.target, self.emulator.start)


class SimulatedCore(Driver[ModelFile]):
    """A model is loaded anew for each use, and the runtime is left as it was."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.core: Core = core_named(target.device.spec.parts["core"] or "")
        _check(target)
        self.tools: Toolchain = toolchain()
        self.tools.check()
        self.khz = target.frequency if isinstance(target.frequency, int) else 1000 * self.core.mhz
        self.pricer = Pricer(self.core, self.tools.originals())
        self._workers: dict[_Job, _Emulated] = {}
        self._worked_s = 0.0

    def clock(self) -> float:
        return self._worked_s

    def load(self, model: ModelFile) -> ModelFile:
        return model

    def count(self, model: ModelFile, *, is_hollowed: bool | None = None) -> Counted:
        is_hollowed = not depends_on_values(model.graph) if is_hollowed is None else is_hollowed
        self._worked_s += _REQUEST_S + _WEIGHT_BYTE_S * _weight_bytes(model.graph)
        with self._resident(model, "count" if is_hollowed else "compute") as (worker, resident):
            worker.session.call(model.graph.name, "count", key=resident.key)
            counts = worker.emulator.counts()
            slowness = 1 if is_hollowed else _HOLLOWING_GAIN
            self._worked_s += round(counts.instructions * _INSTRUCTION_S * slowness, 2)  # some counts vary a little
            return Counted(counts, worker.session.setup, worker.delegation(resident))

    def time(self, model: ModelFile, runs: Runs) -> Measurement:
        """One run, whatever `runs` asks for: every other would be the same."""
        counts, setup, delegation = self.count(model)
        cycles = self.pricer.cycles(counts, self.khz)
        counters = {"cycles": round(cycles), "instructions": counts.instructions}
        counters |= {f"l{level}_misses": misses.total for level, misses in enumerate(counts.misses, 1)}
        return Measurement(
            model=model.graph.name,
            setup=replace(setup, cpu=self.core.title, frequency_khz=self.khz, simulator=f"QEMU {QEMU_VERSION}"),
            latency_ms=cycles / self.khz,
            statistic="simulated",
            counters=counters,
            delegation=delegation,
        )

    def kernels(self, model: ModelFile) -> tuple[Layer, ...]:
        with self._resident(model, "list") as (worker, resident):
            return worker.kernels(resident)

    def profile(self, model: ModelFile, runs: Runs) -> Measurement:
        raise RunError(self.target.device.name, "a simulated core counts whole runs", "Leave out --profile")

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    @contextmanager
    def _resident(self, model: ModelFile, job: _Job) -> Iterator[tuple[_Emulated, Any]]:
        if job not in self._workers:
            emulator = Emulator(self.tools, self.core, self.target.runtime.worker or "", is_hollowed=job != "compute")
            self._workers[job] = _Emulated(self.target, emulator)
        worker = self._workers[job]
        resident = worker.load(model)
        try:
            yield worker, resident
        finally:
            worker.unload(resident)


def depends_on_values(graph: Graph) -> bool:
    return any(node.op in _VALUE_DEPENDENT or node.op.family in _VALUE_DEPENDENT_FAMILIES for node in graph.nodes)


def _weight_bytes(graph: Graph) -> float:
    weights = (tensor for node in graph.nodes for tensor in node.inputs if tensor.constant and tensor.shape)
    return sum(tensor.nbytes for tensor in weights)


def _check(target: Target) -> None:
    name = target.device.name
    if target.runtime.name not in _RUNTIMES:
        raise EdgemeterError(name, f"it does not simulate {target.runtime.name}", f"Use {', '.join(_RUNTIMES)}")
    if target.threads > 1:
        raise EdgemeterError(name, "a simulated core runs one thread", "Leave out --threads")
    if isinstance(target.frequency, str):
        raise EdgemeterError(name, f"it has no {target.frequency} clock", "Give --frequency a clock, such as 1.8GHz")
