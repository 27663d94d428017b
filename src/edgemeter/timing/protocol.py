"""Measuring models: short bursts of each in turn, until enough of them were undisturbed."""

import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime
from statistics import median

import numpy as np

from edgemeter.devices.local import allowed_cpus
from edgemeter.graph.model import Graph
from edgemeter.records.errors import EdgemeterError, RunError
from edgemeter.records.files import open_input
from edgemeter.records.measurement import Delegation, Layer, Measurement, summary
from edgemeter.runtimes.inputs import InputFiles
from edgemeter.runtimes.session import Session, Target
from edgemeter.timing.bursts import Burst, Gate, Plan
from edgemeter.timing.yardstick import open_session

STATISTIC = "10th percentile of burst medians"

_BURST_MS = 12.0
_MIN_BURSTS = 8
_QUIET_BURSTS = 8
_PATIENCE = 4  # on a noisy device, take up to this many times the time asked for
_AT_ONCE = 32  # models loaded together, each in its own process
_NEAR_OVERHEAD_MS = 0.01


@dataclass(frozen=True, slots=True)
class Job:
    graph: Graph
    target: Target
    files: InputFiles = field(default_factory=dict)
    seed: int = 0
    pace_ms: float = 0.0
    profile: bool = False


def steady_state(bursts: Sequence[Burst]) -> float:
    """Disturbances only ever add time, so the fastest bursts are the true ones, bar a lucky few."""
    return float(np.percentile([burst.median_ms for burst in bursts], 10, method="lower"))


def measure_jobs(
    jobs: Sequence[Job],
    seconds: float,
    expected_yardstick_ms: float | None = None,
    on_progress: Callable[[float], None] | None = None,
) -> list[Measurement | EdgemeterError]:
    """One result for each job. `seconds` is the time for each model on a quiet device."""
    results: list[Measurement | EdgemeterError] = []
    for start in range(0, len(jobs), _AT_ONCE):
        gates = {job.target: Gate(expected_yardstick_ms) for job in jobs}
        with ExitStack() as stack:
            subjects = [_Subject(job, gates[job.target], seconds) for job in jobs[start : start + _AT_ONCE]]
            for subject in subjects:
                subject.attempt(subject.start, stack)
            while waiting := [subject for subject in subjects if subject.wants_more()]:
                least = min(subject.progress() for subject in waiting)
                for subject in waiting:  # slow models sit out rounds, so that all span the same time
                    if subject.progress() <= least + 0.05:
                        subject.attempt(subject.burst, len(subjects) > 1)
                if on_progress:
                    on_progress((start + sum(min(s.progress(), 1) for s in subjects)) / len(jobs))
            results += [subject.result() for subject in subjects]
    return results


class _Subject:
    """One model being measured."""

    session: Session

    def __init__(self, job: Job, gate: Gate, seconds: float) -> None:
        self.job, self.gate, self.seconds, self.name = job, gate, seconds, job.graph.name
        self.bursts: list[Burst] = []
        self.spent_s = 0.0
        self.error: EdgemeterError | None = None

    def attempt(self, step: Callable[..., None], *arguments: object) -> None:
        try:
            step(*arguments)
        except EdgemeterError as error:
            self.error = error

    def start(self, stack: ExitStack) -> None:
        job = self.job
        self.session = session = stack.enter_context(open_session(job.target))
        self.memory_before = session.call(self.name, "memory")
        self.load_ms = session.load(0, job.graph, files=job.files, seed=job.seed)
        self.warmup_ms: list[float] = session.call(self.name, "time", key=0, runs=1)
        if self.warmup_ms[0] < 1000:
            self.warmup_ms += session.call(self.name, "time", key=0, runs=1, ms=min(50, 100 * self.seconds))

    def progress(self) -> float:
        return min(self.spent_s / self.seconds, len(self.bursts) / _MIN_BURSTS + 0.05 * self.spent_s / self.seconds)

    def quiet_bursts(self) -> int:
        return sum(map(self.gate.is_quiet, self.bursts))

    def wants_more(self) -> bool:
        if self.error:
            return False
        if len(self.bursts) < 3 or (len(self.bursts) < _MIN_BURSTS and self.spent_s < 10 * self.seconds):
            return True
        unsure = self.quiet_bursts() < _QUIET_BURSTS or self.spread() > 0.02
        return self.spent_s < self.seconds * (_PATIENCE if unsure else 1)

    def spread(self) -> float:
        """How far the fastest few bursts disagree. A true floor is reached again and again."""
        medians = sorted(burst.median_ms for burst in self.bursts)
        return medians[min(max(len(medians) // 6, 2), len(medians) - 1)] / steady_state(self.bursts) - 1

    def burst(self, shared: bool) -> None:
        job, start = self.job, time.perf_counter()
        threaded = job.target.threads > 1
        plan = Plan.sized(0, min(self.warmup_ms), _BURST_MS * (2 if threaded else 1), pace_ms=job.pace_ms, force=True)
        wait_ms = 0.0 if job.pace_ms else min(max(min(self.warmup_ms), 20), 200)
        self.bursts += self.gate.run(self.session, self.name, [plan], wait_ms)
        if threaded and shared:
            time.sleep(0.02)  # let this model's idle threads stop spinning
        self.spent_s += time.perf_counter() - start

    def result(self) -> Measurement | EdgemeterError:
        try:
            return self.error or self._measurement()
        except EdgemeterError as error:
            return error

    def _measurement(self) -> Measurement:
        job, graph, session = self.job, self.job.graph, self.session
        samples = [sample for burst in self.bursts for sample in burst.samples_ms]
        latency_ms = steady_state(self.bursts)
        memory = session.call(self.name, "memory")
        coverage = session.call(self.name, "delegation", key=0)
        delegation = Delegation(**coverage) if coverage else None
        warnings = [*graph.notes, *self._warnings(latency_ms, samples)]
        layers: tuple[Layer, ...] = ()
        if job.profile:
            try:
                layers = self._layers(latency_ms)
            except RunError as error:
                warnings.append(f"no time per op: {error.cause}")
        with open_input(graph.path or "") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[arg-type]
        readings = [burst.yardstick_ms for burst in self.bursts]
        return Measurement(
            model=self.name,
            setup=session.setup,
            latency_ms=latency_ms,
            statistic=STATISTIC,
            load_ms=self.load_ms,
            first_run_ms=self.warmup_ms[0],
            peak_memory_mb=memory[1] - self.memory_before[0] if memory else None,
            pace_ms=job.pace_ms,
            yardstick_ms=float(np.percentile(readings, 10, method="lower")),
            sha256=digest,
            signature=graph.signature,
            input_shapes={tensor.name: tensor.dims for tensor in graph.inputs},
            seed=job.seed,
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            delegation=delegation,
            layers=layers,
            warnings=tuple(warnings),
            warmup_ms=(*self.warmup_ms, *(ms for burst in self.bursts for ms in burst.warmup_ms)),
            burst_lengths=tuple(len(burst.samples_ms) for burst in self.bursts),
            **summary(samples),
        )

    def _warnings(self, latency_ms: float, samples: list[float]) -> list[str]:
        target, found = self.job.target, []
        slowdown = median(samples) / latency_ms - 1
        if self.spread() > 0.05 or slowdown > 0.5:
            found.append(
                f"too noisy to trust: the fastest bursts differ by {self.spread():.0%} and the median run is "
                f"{slowdown:.0%} slower than they are; stop other work, pin cores with --cpus or raise --duration"
            )
        if target.threads > (cores := len(target.cpus or allowed_cpus())):
            found.append(f"{target.threads} threads share {cores} core{'s' * (cores > 1)}")
        if latency_ms < _NEAR_OVERHEAD_MS:
            found.append("a run is so short that the call from Python is a large part of it")
        return found

    def _layers(self, latency_ms: float) -> tuple[Layer, ...]:
        count = int(min(max(1000 * self.seconds / latency_ms, 3), 30))
        runs = self.session.call(self.name, "profile", key=0, runs=count)
        totals: dict[tuple[str, str], list[float]] = {}  # an op in a loop runs several times
        for position, run in enumerate(runs):
            for name, op, ms in run:
                totals.setdefault((name, op), [0.0] * len(runs))[position] += ms
        nodes = {(f"#{i}", node.source_op): node.name for i, node in enumerate(self.job.graph.nodes)}
        return tuple(
            Layer(nodes.get(key, key[0]), key[1], float(np.percentile(times, 25))) for key, times in totals.items()
        )
