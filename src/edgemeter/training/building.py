"""Building a predictor within a budget of time."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from edgemeter.graph.model import Graph
from edgemeter.lowering.kernels import lower
from edgemeter.predictor.engine import lower_for
from edgemeter.predictor.file import PredictorFile, write_predictor
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.setup import Setup
from edgemeter.runtimes.target import Target
from edgemeter.timing.bursts import Burst
from edgemeter.training.anchoring import measure_anchors
from edgemeter.training.bench import AnyBench, Bench, Timed
from edgemeter.training.discovery import Discovery
from edgemeter.training.fit.journal_fit import fit_journal
from edgemeter.training.fit.thread_fit import fit_scaling
from edgemeter.training.focus import Focus
from edgemeter.training.journal import Header, Journal, Sample
from edgemeter.training.language_probing import LanguageProber
from edgemeter.training.probes.specs import ProbeSpec, draw_net, runnable, specs_for
from edgemeter.training.schedule import Schedule
from edgemeter.training.thermal import ThermalMonitor

_REFOCUS_AT = (0.25, 0.5, 0.75)
FIRST_THREADS_SHARE = 0.65  # of the budget. Further thread counts have few coefficients to learn
_LAYER_CANDIDATES, _NETWORK_CANDIDATES = 8, 4  # of which a focused build times the nearest to its models
_BATCH_S = 0.08  # of making probes, between sweeps
_PROBE_TIMEOUT_S = 30.0
_MAX_BATCH_BYTES = 48 << 20
_MIN_PROBES = 150
# The budget for each anchor, and the most of them. With several threads a probe's few runs are much less to be trusted.
_ANCHORS, _THREADED_ANCHORS = (20, 21), (3, 72)
_FULL_SIZE_BUDGET_S = 120.0  # shorter builds use smaller probes
_FULL_SIZE_YARDSTICK_MS = 0.25  # so do slower devices


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a build is. `elapsed_s` includes the time before a resume."""

    stage: str
    elapsed_s: float
    budget_s: float
    probes: int | None  # unknown while several devices are at work


class _Drawn(NamedTuple):
    spec: ProbeSpec
    graph: Graph
    data: bytes
    sample: Sample
    charged_s: float


def journal_path(output: Path, more_threads: int | None = None) -> Path:
    return output.with_name(output.name + (f".{more_threads}threads" if more_threads else "") + ".journal")


def build_predictor(
    target: Target,
    budget_s: float,
    output: Path,
    on_progress: Callable[[Progress], None],
    keep_journal: bool,
    more_threads: Sequence[int] = (),
    models: Sequence[Graph] = (),
) -> PredictorFile:
    """Resumes from the journals beside `output`, if there are any. Each count of `more_threads` has its own."""
    first_s = budget_s * (FIRST_THREADS_SHARE if more_threads else 1)
    with ExitStack() as stack:
        journals = [stack.enter_context(Journal(journal_path(output, each))) for each in (None, *more_threads)]
        spent_s = 0.0

        def probe(journal: Journal, threads: int, own_s: float, rules: tuple[str, ...] | None) -> list[str]:
            def report(state: Progress) -> None:
                on_progress(replace(state, elapsed_s=spent_s + state.elapsed_s, budget_s=budget_s))

            on_threads = replace(target, threads=threads)
            warnings = probe_into(journal, on_threads, own_s, report, rules, 0, models, threads > target.threads)
            report(Progress("fitting", journal.elapsed_s, own_s, len(journal.samples)))
            return warnings

        started = time.monotonic() - journals[0].elapsed_s
        warnings = probe(journals[0], target.threads, first_s, None)
        assert journals[0].header
        stored = fit_journal(journals[0].header, journals[0].samples, target.runtime.format, warnings)
        for threads, journal in zip(more_threads, journals[1:], strict=True):
            spent_s = time.monotonic() - started
            started -= journal.elapsed_s
            warnings = probe(journal, threads, (budget_s - first_s) / len(more_threads), stored.rules)
            scaling = fit_scaling(stored, threads, journal.samples, warnings)
            stored = msgspec.structs.replace(stored, scalings=(*stored.scalings, scaling))
        stored = msgspec.structs.replace(stored, seconds=round(time.monotonic() - started, 1))
        write_predictor(output, stored)
        for journal in journals:
            journal.is_spent = not keep_journal
    return stored


def probe_into(
    journal: Journal,
    target: Target,
    budget_s: float,
    on_progress: Callable[[Progress], None],
    rules: tuple[str, ...] | None = None,
    first_seed: int = 0,
    models: Sequence[Graph] = (),
    is_scaling: bool = False,
) -> list[str]:
    """Returns warnings about the device. Devices that pool their probes share `rules`, and no seed.

    Most probes are like the kernels of `models`, if there are any. `is_scaling` says that the probes are for a
    further count of threads.
    """
    started = time.monotonic() - journal.elapsed_s

    def report(stage: str) -> float:
        elapsed = time.monotonic() - started
        on_progress(Progress(stage, elapsed, budget_s, len(journal.samples)))
        return elapsed

    report("resuming" if journal.samples else "finding fused ops")
    target.occupy()
    thermal = ThermalMonitor(target)

    def tick() -> float:
        thermal.check()
        return report("timing test models")

    def probe() -> Header:
        thermal.check()
        if target.runtime.times_replies:
            prober = LanguageProber(target)
            header = _header(journal, prober.setup, tuple)
            if journal.header is None:
                journal.begin(header)
            prober.probe(journal.samples, journal.add, budget_s, tick, first_seed)
            return header
        with closing(_bench(target)) as bench:
            header = _header(journal, bench.setup, lambda: Discovery(bench).rules() if rules is None else rules)
            if journal.header is None:
                journal.begin(header)
            _Prober(bench, journal, header, budget_s, report, thermal, first_seed, models, is_scaling).run()
        return header

    header = target.device.retrying(probe, lambda: len(journal.samples))
    target.device.unlock()
    return thermal.warnings(header.setup)


def find_header(target: Target, path: Path) -> Header:
    """What the journal at `path` has, or would begin with."""
    target.occupy()
    with Journal(path) as journal:
        if target.runtime.times_replies:
            return _header(journal, LanguageProber(target).setup, tuple)
        with closing(_bench(target)) as bench:
            return _header(journal, bench.setup, lambda: Discovery(bench).rules())


def _bench(target: Target) -> AnyBench:
    from edgemeter.training.program_bench import ProgramBench

    target = replace(target, timeout_s=min(target.timeout_s, _PROBE_TIMEOUT_S))
    return ProgramBench(target) if target.uses_program else Bench(target)


def _header(journal: Journal, setup: Setup, rules: Callable[[], Iterable[str]]) -> Header:
    if journal.header is None:
        return Header(setup=setup, rules=tuple(rules()))
    begun = journal.header.setup
    if begun.differences(setup) or (begun.cpus, begun.frequency_khz) != (setup.cpus, setup.frequency_khz):
        what = "; ".join(begun.differences(setup)) or "cores or clock"
        cause = f"this unfinished build had another setup ({what})"
        raise EdgemeterError(journal.path, cause, "Use the same options to resume it, or delete it")
    return journal.header


class _Prober:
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
        self.thermal, self.is_scaling = thermal, is_scaling
        self.bench, self.journal, self.budget_s, self.report = bench, journal, budget_s, report
        self.format, self.rules = bench.target.runtime.format, frozenset(header.rules)
        self.schedule = Schedule(specs_for(self.format), journal.samples, first_seed)
        self.untimed: dict[Timed, Sample] = {}
        probes = [sample for sample in journal.samples if sample.is_probe]
        self.focus = None
        if models:
            lowered = (lower_for(graph, self.rules, self.format) for graph in models)
            self.focus = Focus([[kernel.row() for kernel in each.kernels] for each in lowered])
            self.focus.note(probes)
        bench.gate.note(reading for sample in probes for reading in sample.readings_ms)

    def run(self) -> None:
        bench, samples = self.bench, self.journal.samples
        marks = [share * self.budget_s for share in _REFOCUS_AT]
        # What is left pays for the final fit, whose time grows with the number of probes.
        while (now := self.report("timing test models")) < 0.94 * self.budget_s - 1.5 or self._too_few():
            if marks and now > marks[0] and len(samples) >= _MIN_PROBES:
                marks = [mark for mark in marks if mark > now]
                self.schedule.refocus(samples)
                self._anchor(1 - len(marks) / len(_REFOCUS_AT), now)
                continue
            self.thermal.check()
            self._steer()
            until = time.monotonic() + (_BATCH_S if bench.target.threads == 1 else 0)
            self._add_batch(now)
            while time.monotonic() < until:
                self._add_batch(now)
            self._keep(bench.sweep(now), now)
        self._keep(bench.sweep(now, last=True), now)

    def _steer(self) -> None:
        if self.focus and self.focus.has_news():
            self.schedule.focus |= self.focus.factors({name: spec.share for name, spec in self.schedule.specs.items()})

    def _anchor(self, share: float, now_s: float) -> None:
        """A few at each refocus, so that no one spell of noise spoils them all."""
        samples = self.journal.samples
        each_s, most = _ANCHORS if self.bench.target.threads == 1 else _THREADED_ANCHORS
        wanted = int(share * min(self.budget_s / each_s, most))
        if (missing := wanted - sum(not each.is_probe for each in samples)) > 0 and not self.bench.target.uses_program:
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
        until, batch = time.monotonic() + bench.batch_s, [self._draw()]
        while time.monotonic() < until and len(batch) < bench.batch_size:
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
        start, gate = time.monotonic(), self.bench.gate
        spec, seed, use = self.schedule.next()
        speed = _FULL_SIZE_YARDSTICK_MS / gate.floor_ms if gate.readings else 1
        scale = round(max(min(self.budget_s / _FULL_SIZE_BUDGET_S, 1) * min(speed, 1), 0.05), 2)
        count = 1 if not self.focus else _NETWORK_CANDIDATES if spec.generator.whole else _LAYER_CANDIDATES
        nets = [draw_net(spec, self.format, seed, scale, pick) for pick in range(count)]
        pick = self.focus.nearest([net.graph() for net in nets]) if self.focus else 0
        graph, data = runnable(nets[pick], spec.name)
        kernels = [kernel.row() for kernel in lower(graph, self.rules).kernels]
        made_s = time.monotonic() - start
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
