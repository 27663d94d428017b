"""Drawing probes, timing them and writing them to the journal, until the budget is spent."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from edgemeter.graph.model import Graph
from edgemeter.predictor.lowering import lower_for
from edgemeter.records.errors import EdgemeterError
from edgemeter.timing.bursts import Burst
from edgemeter.training.anchoring import measure_anchors
from edgemeter.training.bench import AnyBench, Timed
from edgemeter.training.fit.recorded import recorded_costs
from edgemeter.training.focus import Focus
from edgemeter.training.journal import Header, Journal, Sample
from edgemeter.training.probes.specs import ProbeSpec, draw_net, runnable, specs_for
from edgemeter.training.schedule import Schedule
from edgemeter.training.thermal import ThermalMonitor

PROBING_SHARE = 0.94  # of a budget. The rest pays for the final fit, whose time grows with the number of probes
_REFOCUS_AT = (0.25, 0.5, 0.75)
_LAYER_CANDIDATES, _NETWORK_CANDIDATES = 8, 4  # of which a focused build times the nearest to its models
_BATCH_S = 0.08  # of making probes, between sweeps
_MAX_BATCH_BYTES = 48 << 20
_MIN_PROBES = 150
_BUDGET_AN_ANCHOR_S, _MOST_ANCHORS = 20, 21
_FULL_SIZE_BUDGET_S = 120.0  # shorter builds use smaller probes
_FULL_SIZE_YARDSTICK_MS = 0.25  # so do slower devices


class _Drawn(NamedTuple):
    spec: ProbeSpec
    graph: Graph
    data: bytes
    sample: Sample
    charged_s: float


class Prober:
    def __init__(
        self,
        bench: AnyBench,
        journal: Journal,
        header: Header,
        budget_s: float,
        report: Callable[[str], float],
        thermal: ThermalMonitor,
        first_seed: int,
        models: Sequence[Graph],
        is_scaling: bool,
    ) -> None:
        self.thermal = thermal
        self.is_scaling = is_scaling
        self.bench = bench
        self.journal = journal
        self.budget_s = budget_s
        self.report = report
        self.format = bench.target.runtime.format
        self.rules = frozenset(header.rules)
        self.schedule = Schedule(specs_for(self.format), journal.samples, first_seed, not is_scaling)
        self.untimed: dict[Timed, Sample] = {}
        probes = [sample for sample in journal.samples if sample.is_probe]
        self.focus = None
        if models:
            lowered = (lower_for(graph, self.rules, self.format) for graph in models)
            self.focus = Focus([[kernel.row() for kernel in each.kernels] for each in lowered])
            self.focus.note(probes)
        bench.gate.note(reading for sample in probes for reading in sample.readings_ms)

    def run(self) -> None:
        bench = self.bench
        samples = self.journal.samples
        marks = [share * self.budget_s for share in _REFOCUS_AT]
        while (now := self.report("timing test models")) < PROBING_SHARE * self.budget_s - 1.5 or self._too_few():
            if marks and now > marks[0] and len(samples) >= _MIN_PROBES:
                marks = [mark for mark in marks if mark > now]
                self.schedule.refocus(samples, recorded_costs(bench.target.runtime.name))
                self._anchor(1 - len(marks) / len(_REFOCUS_AT), now)
                continue
            self.thermal.check()
            self._steer()
            until = self.bench.clock() + _BATCH_S
            self._add_batch(now)
            while self.bench.clock() < until:
                self._add_batch(now)
            self._keep(bench.sweep(now), now)
        self._keep(bench.sweep(now, last=True), now)

    def _steer(self) -> None:
        if self.focus and self.focus.has_news():
            self.schedule.focus |= self.focus.factors({name: spec.share for name, spec in self.schedule.specs.items()})

    def _anchor(self, share: float, now_s: float) -> None:
        """A few at each refocus, so that no one spell of noise spoils them all."""
        samples = self.journal.samples
        wanted = int(share * min(self.budget_s / _BUDGET_AN_ANCHOR_S, _MOST_ANCHORS))
        if (missing := wanted - sum(not sample.is_probe for sample in samples)) > 0 and self.bench.target.uses_worker:
            self._keep(self.bench.sweep(now_s, last=True), now_s)
            self.journal.add(measure_anchors(self.bench.target, samples, self.rules, missing, now_s))

    def _too_few(self) -> bool:
        """No budget is met by leaving an op without a probe, unless it has a cost model already."""
        count = len(self.journal.samples) + len(self.bench.waiting)
        return count < _MIN_PROBES or not (self.is_scaling or self.schedule.has_tried_all())

    def _add_batch(self, now_s: float) -> None:
        bench, schedule = self.bench, self.schedule
        if not schedule.specs:
            raise EdgemeterError(bench.target.runtime.name, "it ran none of the test models", "Reinstall the runtime")
        until = self.bench.clock() + bench.batch_s
        batch = [self._draw()]
        while self.bench.clock() < until and len(batch) < bench.batch_size:
            if sum(len(each.data) for each in batch) > _MAX_BATCH_BYTES:
                break
            batch.append(self._draw())
        results = bench.add([(each.graph, each.data) for each in batch], now_s)
        for each, (probe, device_s) in zip(batch, results, strict=True):
            cost_s = round(each.sample.cost_s + device_s, 4)
            schedule.record(each.spec, cost_s - each.charged_s, accepted=probe is not None)
            if probe:
                self.untimed[probe] = msgspec.structs.replace(each.sample, cost_s=cost_s)

    def _draw(self) -> _Drawn:
        start = self.bench.clock()
        gate = self.bench.gate
        spec, seed, use = self.schedule.next()
        is_paced = gate.readings and not self.bench.target.device.is_simulated
        speed = _FULL_SIZE_YARDSTICK_MS / gate.floor_ms if is_paced else 1
        scale = round(max(min(self.budget_s / _FULL_SIZE_BUDGET_S, 1) * min(speed, 1), 0.05), 2)
        count = 1 if not self.focus else _NETWORK_CANDIDATES if spec.generator.whole else _LAYER_CANDIDATES
        nets = [draw_net(spec, self.format, seed, scale, pick) for pick in range(count)]
        pick = self.focus.nearest([net.graph() for net in nets]) if self.focus else 0
        graph, data = runnable(nets[pick], spec.name)
        kernels = [kernel.row() for kernel in lower_for(graph, self.rules, self.format).kernels]
        made_s = self.bench.clock() - start
        # Its true cost is known once its batch is back. A guess now keeps one spec from filling the batch.
        charged_s = max(self.schedule.typical_s(spec), made_s)
        self.schedule.charge(spec, charged_s)
        sample = Sample(
            arm=spec.name,
            seed=seed,
            scale=scale,
            use=use,
            bursts=[],
            kernels=kernels,
            cost_s=made_s,
            elapsed_s=0,
            pick=pick,
        )
        if self.focus:
            self.focus.note([sample])
        return _Drawn(spec, graph, data, sample, charged_s)

    def _keep(self, done: list[Timed], elapsed_s: float) -> None:
        samples = [
            msgspec.structs.replace(
                self.untimed.pop(probe),
                bursts=[_rounded(burst) for burst in probe.bursts],
                elapsed_s=round(elapsed_s, 2),
            )
            for probe in done
        ]
        self.journal.add(samples)


def _rounded(burst: Burst) -> tuple[float, float, float]:
    before, after = burst.readings_ms
    return round(burst.median_ms, 6), round(before, 6), round(after, 6)
