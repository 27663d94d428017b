"""Building a predictor within a budget of time."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from edgemeter.predictor.kernels import lower
from edgemeter.predictor.stored import Stored, write_stored
from edgemeter.records.errors import EdgemeterError, RunError
from edgemeter.runtimes.session import Target
from edgemeter.timing.bursts import Burst
from edgemeter.training.anchoring import measure_anchors
from edgemeter.training.bench import Bench, Timed
from edgemeter.training.discovery import Discovery
from edgemeter.training.fitting import fit
from edgemeter.training.journal import Header, Journal, Sample
from edgemeter.training.probes import arms_for, draw_net, runnable
from edgemeter.training.schedule import Schedule

_REFOCUS_AT = (0.25, 0.5, 0.75)
_BATCH_S = 0.08  # of making probes, between sweeps
_PROBE_TIMEOUT_S = 30.0
_MIN_PROBES = 150
_BUDGET_PER_ANCHOR_S, _MAX_ANCHORS = 20, 21
_FULL_SIZE_BUDGET_S = 120.0  # shorter builds use smaller probes
_FULL_SIZE_YARDSTICK_MS = 0.25  # so do slower devices


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a build is. `elapsed_s` includes the time before a resume."""

    stage: str
    elapsed_s: float
    budget_s: float
    probes: int


def journal_path(output: Path) -> Path:
    return output.with_name(output.name + ".journal")


def build_predictor(
    target: Target, budget_s: float, output: Path, on_progress: Callable[[Progress], None], keep_journal: bool
) -> Stored:
    """Resumes from the journal beside `output`, if there is one."""
    started = time.monotonic()
    with Journal(journal_path(output)) as journal:
        started -= max((sample.elapsed_s for sample in journal.samples), default=0.0)

        def report(stage: str) -> float:
            elapsed = time.monotonic() - started
            on_progress(Progress(stage, elapsed, budget_s, len(journal.samples)))
            return elapsed

        report("resuming" if journal.samples else "finding fusions")
        with closing(Bench(replace(target, timeout_s=min(target.timeout_s, _PROBE_TIMEOUT_S)))) as bench:
            header = _header(journal, bench)
            _Prober(bench, journal, header, budget_s, report).run()
        report("fitting")
        stored = fit(header, journal.samples, target.runtime.format)
        stored = msgspec.structs.replace(stored, seconds=round(time.monotonic() - started, 1))
        write_stored(output, stored)
        if not keep_journal:
            journal.path.unlink()
    return stored


def _header(journal: Journal, bench: Bench) -> Header:
    setup = bench.session.setup
    if journal.header is None:
        journal.begin(Header(setup=setup, rules=tuple(Discovery(bench).rules())))
    assert journal.header
    if journal.header.setup != setup:
        what = "; ".join(journal.header.setup.differences(setup)) or "cores or clock"
        cause = f"this unfinished build had another setup ({what})"
        raise EdgemeterError(journal.path, cause, "Use the same options to resume it, or delete it")
    return journal.header


class _Prober:
    def __init__(
        self, bench: Bench, journal: Journal, header: Header, budget_s: float, report: Callable[[str], float]
    ) -> None:
        self.bench, self.journal, self.budget_s, self.report = bench, journal, budget_s, report
        self.format, self.rules = bench.target.runtime.format, frozenset(header.rules)
        self.schedule = Schedule(arms_for(self.format), journal.samples)
        self.untimed: dict[Timed, Sample] = {}
        probes = (sample for sample in journal.samples if sample.use != "anchor")
        bench.gate.note(reading for sample in probes for reading in sample.readings_ms)

    def run(self) -> None:
        bench, samples = self.bench, self.journal.samples
        marks = [share * self.budget_s for share in _REFOCUS_AT]
        # What is left pays for the final fit, whose time grows with the number of probes.
        while (now := self.report("probing")) < 0.955 * self.budget_s - 1.5 or self._too_few():
            if marks and now > marks[0] and len(samples) >= _MIN_PROBES:
                marks = [mark for mark in marks if mark > now]
                self.schedule.refocus(samples)
                self._anchor(1 - len(marks) / len(_REFOCUS_AT), now)
                continue
            until = time.monotonic() + (_BATCH_S if bench.target.threads == 1 else 0)
            self._add_probe(now)
            while time.monotonic() < until:
                self._add_probe(now)
            self._keep(bench.sweep(now), now)
        self._keep(bench.sweep(now, last=True), now)

    def _anchor(self, share: float, now_s: float) -> None:
        """A few at each refocus, so that no one spell of noise spoils them all."""
        samples = self.journal.samples
        wanted = int(share * min(self.budget_s / _BUDGET_PER_ANCHOR_S, _MAX_ANCHORS))
        if (missing := wanted - sum(each.use == "anchor" for each in samples)) > 0:
            self._keep(self.bench.sweep(now_s, last=True), now_s)
            self.journal.add(measure_anchors(self.bench.target, samples, self.rules, missing, now_s))

    def _too_few(self) -> bool:
        """No budget is met by leaving an op without a probe."""
        count = len(self.journal.samples) + len(self.bench.waiting)
        return count < _MIN_PROBES or not self.schedule.has_tried_all()

    def _add_probe(self, now_s: float) -> None:
        if not self.schedule.arms:
            raise EdgemeterError(self.bench.target.runtime.name, "it ran none of the probes", "Reinstall the runtime")
        start = time.monotonic()
        arm, seed, use = self.schedule.next()
        speed = _FULL_SIZE_YARDSTICK_MS / self.bench.gate.floor_ms if self.bench.gate.readings else 1
        scale = round(max(min(self.budget_s / _FULL_SIZE_BUDGET_S, 1) * min(speed, 1), 0.05), 2)
        graph, data = runnable(draw_net(arm, self.format, seed, scale), arm.name)
        try:
            probe = self.bench.add(graph, data, now_s)
        except RunError:
            self.schedule.record(arm, time.monotonic() - start, accepted=False)
            return
        kernels = [kernel[:3] for kernel in lower(graph, self.rules).kernels]
        # Timing comes later and takes a few runs; charge for it now, so that no arm runs ahead.
        cost_s = round(time.monotonic() - start + 0.003 * (probe.run_ms + 0.5), 4)
        self.schedule.record(arm, cost_s, accepted=True)
        self.untimed[probe] = Sample(
            arm=arm.name,
            seed=seed,
            scale=scale,
            use=use,
            bursts=[],
            kernels=kernels,
            cost_s=cost_s,
            elapsed_s=0,
        )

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
