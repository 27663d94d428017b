"""Finding out which rules a runtime follows, by trying each one's probe.

The runtime's own list of kernels is the evidence. That a kernel is absent counts only if the runtime lists it, by that
name, for the op alone.
"""

from contextlib import ExitStack, suppress
from typing import Any

from edgemeter.formats.writing import new_builder
from edgemeter.graph.attrs import Axis
from edgemeter.graph.builder import GraphBuilder
from edgemeter.lowering.dialects import dialect_of, is_probed
from edgemeter.lowering.rules.rule import (
    ALONE,
    SIDE,
    Absorbed,
    Folded,
    Input,
    KeepsBlocks,
    Listed,
    Piece,
    depthwise,
    then,
)
from edgemeter.lowering.rules.switches import KEEPERS
from edgemeter.lowering.rules.table import RULES
from edgemeter.records.errors import RunError, notify, some
from edgemeter.records.results.measurement import Measurement
from edgemeter.runtimes.benchmark_model.op_profile import is_partition
from edgemeter.runtimes.driver import Driver, ModelFile, Runs
from edgemeter.training.driver_bench import PROBE_RUNS, least_ms
from edgemeter.training.placement import host_rules
from edgemeter.training.probes.specs import runnable

_TOKENS = 1, 16, 64


def probe_model(model_format: str, shape: Input, piece: Piece, precision: str = "float32") -> GraphBuilder:
    net = new_builder(model_format, precision)
    piece(net, net.input(net.image(shape, (SIDE, SIDE)) if isinstance(shape, int) else shape))
    return net


class Discovery:
    """Where the runtime has a profiler, its list of kernels is the evidence. Where not, time is."""

    def __init__(self, driver: Driver[Any]) -> None:
        self.driver = driver
        self.format = driver.target.runtime.format
        self.dialect = dialect_of(self.format)
        self._failure: str | None = None
        self._listed: dict[bytes, list[str] | None] = {}
        # A profile that shows a whole model as one kernel would make every op look fused.
        one, three = (self._kernels(probe_model(self.format, 30, then(*[depthwise] * count))) for count in (1, 3))
        self.profiles = one is not None and three is not None and self._work(three) > self._work(one)

    def rules(self) -> list[str]:
        block = self._block() if self.profiles else None
        is_met = {"": True, "profiler": self.profiles, "blocks": block}
        tried = (rule for rule in RULES.values() if is_met[rule.needs] and is_probed(rule.name, self.dialect))
        found: list[str] = []
        failures: dict[str, str] = {}
        for rule in tried:
            self._failure = None
            found += [rule.name] if rule.probe and self._holds(rule.probe) else []
            failures |= {rule.name: self._failure} if self._failure else {}
        if failures:
            cause = next(iter(failures.values()))
            notify(f"the tests for {some(list(failures))} did not run, so those are taken as not optimized: {cause}")
        found += [f"block:{block}"] if block else []
        return sorted(found + host_rules(self.driver, frozenset(found)))

    def _block(self) -> int | None:
        """The channels in a block. A pool takes the blocked layout only with whole blocks."""
        sizes = (4, 8, 16, 32)
        return next((n for n in sizes if self._reorders(probe_model(self.format, n, KEEPERS["max_pool"]))), None)

    def _holds(self, probe: Absorbed | Listed | Folded | KeepsBlocks) -> bool:
        if isinstance(probe, Absorbed):
            return self._is_absorbed(probe)
        if isinstance(probe, Folded):
            return self._is_folded(probe)
        if isinstance(probe, Listed):
            kernels = self._kernels(probe_model(self.format, probe.input, probe.piece, probe.precision))
            name = self.dialect.kernel_names.get(probe.kernel, "")
            if not kernels or kernels.count(name) not in probe.counts:
                return False
            return name in kernels or name in (
                self._kernels(probe_model(self.format, _TOKENS, ALONE[probe.kernel])) or ()
            )
        # The pool keeps the op from fusing into the convolution before it.
        between = then(depthwise, lambda net, x: net.pool(x, "max_pool", 1, 1), probe.piece, depthwise)
        net = probe_model(self.format, 32, between)
        return self._reorders(net) == len(net.inputs) + 1

    def _is_absorbed(self, probe: Absorbed) -> bool:
        base, both = (
            probe_model(self.format, probe.input, x, probe.precision) for x in (probe.without, probe.together)
        )
        if self.profiles:
            before, after = (self._kernels(net) for net in (base, both))
            return before is not None and after is not None and self._work(after) <= self._work(before)
        alone = probe_model(self.format, base.nodes[0].outputs[0].dims, probe.extra, probe.precision)
        return self._time(both) - self._time(base) < 0.3 * self._time(alone)

    def _is_folded(self, probe: Folded) -> bool:
        """Timed, since an op that works once and then returns at once still shows in a profile."""
        times = []
        for fixed, width in ((True, 512), (False, 512), (False, 1)):  # a program's own indices go up to 99
            net = new_builder(self.format)
            source = net.constant((512, width), probe.dtype) if fixed else net.input((512, width), probe.dtype)
            table = net.op(probe.op, [source], dtype="float32")
            net.op("gather", [table, net.input((1,), "int32")], (1, width), attrs=Axis(0))
            times.append(self._time(net))
        return times[0] - times[2] < (times[1] - times[2]) / 20

    def _kernels(self, net: GraphBuilder) -> list[str] | None:
        """None when the runtime can't run or profile the net."""
        probe = ModelFile(*runnable(net, "fusion"))
        if probe.data not in self._listed:
            self._listed[probe.data] = None
            with suppress(RunError), ExitStack() as loaded:
                loaded.callback(self.driver.unload, model := self.driver.load(probe))
                layers = self.driver.kernels(model)
                if layers and not any(map(is_partition, layers)):  # which would hide a delegate's kernels
                    self._listed[probe.data] = [(layer.op or "").removeprefix("Delegate/") for layer in layers]
        return self._listed[probe.data]

    def _reorders(self, net: GraphBuilder) -> int:
        kernels = self._kernels(net) or []
        return len(kernels) - self._work(kernels)

    def _work(self, kernels: list[str]) -> int:
        """The count of those that do more than change a layout."""
        reorder = self.dialect.kernel_names.get("reorder")
        return sum(not (reorder and name.startswith(reorder)) for name in kernels)

    def _time(self, net: GraphBuilder) -> float:
        runs = Runs(5, 0.005) if self.driver.target.uses_worker else PROBE_RUNS
        (found,) = self.driver.time_each([(ModelFile(*runnable(net, "fusion")), runs)])
        if isinstance(found, Measurement):
            return least_ms(found)
        self._failure = found.cause
        return float("nan")  # every comparison with it is false
