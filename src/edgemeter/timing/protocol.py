"""Measuring models: short bursts of each in turn, until enough of them were undisturbed."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from statistics import median

from edgemeter.records.errors import EdgemeterError, LinkError, RunError
from edgemeter.records.quantities import MB
from edgemeter.records.results.measurement import STEADY, Interrupted, Layer, Measurement, summary
from edgemeter.runtimes.driver import Runs
from edgemeter.runtimes.session import Session
from edgemeter.timing.bursts import Burst, NoiseGate, Plan
from edgemeter.timing.drivers import WorkerDriver
from edgemeter.timing.job import Job
from edgemeter.timing.steady import PATIENCE, noise_cause, steady_state

_BURST_MS = 12.0
_MIN_BURSTS = 5
_QUIET_BURSTS = 4
# Models loaded together, each in its own process. sshd allows ten sessions on a connection.
_AT_ONCE, AT_ONCE_REMOTELY = 32, 5
_NEAR_OVERHEAD_MS = 0.01


def measure_jobs(
    jobs: Sequence[Job],
    seconds: float,
    expected_yardstick_ms: float | None = None,
    on_progress: Callable[[float], None] | None = None,
    at_once: int = _AT_ONCE,
) -> list[Measurement | EdgemeterError]:
    """One result for each job. `seconds` is the time for each model on a quiet device."""
    results: list[Measurement | EdgemeterError] = []
    if not all(job.target.device.is_local for job in jobs):
        at_once = min(at_once, AT_ONCE_REMOTELY)
    for start in range(0, len(jobs), at_once):
        gates = {job.target: NoiseGate(expected_yardstick_ms) for job in jobs}
        with ExitStack() as stack:
            subjects = [_Subject(job, gates[job.target], seconds) for job in jobs[start : start + at_once]]
            for subject in subjects:
                subject.attempt(subject.start, stack)
            try:
                for share in _take_turns(subjects, seconds):
                    if on_progress:
                        on_progress((start + share * len(subjects)) / len(jobs))
                results += [subject.result() for subject in subjects]
            except KeyboardInterrupt:
                enough = (each for each in subjects if len(each.bursts) >= _MIN_BURSTS and not each.error)
                raise Interrupted([*results, *(each.measurement(cut_short=True) for each in enough)]) from None
    return results


def _take_turns(subjects: list["_Subject"], seconds: float) -> Iterator[float]:
    """Every model gets its time. Then those without a steady figure wait for a quiet spell. Yields the share done."""
    deadline = time.perf_counter() + PATIENCE * seconds * len(subjects)
    while waiting := [subject for subject in subjects if not subject.error and subject.progress() < 1]:
        least = min(subject.progress() for subject in waiting)
        for subject in waiting:  # slow models sit out rounds, so that all span the same time
            if subject.progress() <= least + 0.05:
                subject.attempt(subject.burst, True)
        yield 0.9 * least
    while time.perf_counter() < deadline and (waiting := [s for s in subjects if not (s.error or s.is_steady())]):
        subject = min(waiting, key=lambda each: (len(each.gate.quiet(each.bursts)), each.tries))
        subject.tries += 1
        subject.attempt(subject.burst, False)
        yield 1 - 0.1 * len(waiting) / len(subjects)


class _Subject:
    """One model being measured."""

    session: Session

    def __init__(self, job: Job, gate: NoiseGate, seconds: float) -> None:
        self.job = job
        self.gate = gate
        self.seconds = seconds
        self.name = job.graph.name
        self.bursts: list[Burst] = []
        self.spent_s = 0.0
        self.tries = 0
        self.error: EdgemeterError | None = None

    def attempt(self, step: Callable[..., None], *arguments: object) -> None:
        try:
            step(*arguments)
        except LinkError:
            raise
        except EdgemeterError as error:
            self.error = error

    def start(self, stack: ExitStack) -> None:
        job = self.job
        self.driver = stack.enter_context(WorkerDriver(job.target))
        self.session = session = self.driver.session
        self.memory_before = session.call(self.name, "memory")
        self.model = self.driver.load(job.model)
        self.warmup_ms: list[float] = session.call(self.name, "time", key=self.model.key, runs=1)
        if self.warmup_ms[0] < 1000:
            warmup_ms = min(50, 100 * self.seconds)
            self.warmup_ms += session.call(self.name, "time", key=self.model.key, runs=1, ms=warmup_ms)
        memory = session.call(self.name, "memory")
        self.held_bytes = (memory[0] - self.memory_before[0]) * MB if memory else math.inf
        session.settle(self.name)

    def progress(self) -> float:
        return min(self.spent_s / self.seconds, len(self.bursts) / _MIN_BURSTS)

    def is_steady(self) -> bool:
        """A true floor is reached again and again."""
        quiet = self.gate.quiet(self.bursts)
        if self.job.pace_ms or len(quiet) >= 4 * _QUIET_BURSTS:
            return True
        return len(quiet) >= _QUIET_BURSTS and quiet[len(quiet) // 3 + 1] <= quiet[0] * 1.03

    def burst(self, force: bool) -> None:
        job = self.job
        start = time.perf_counter()
        burst_ms = _BURST_MS * min(job.target.threads, 2)
        plan = Plan(self.model.key, min(self.warmup_ms), burst_ms, job.pace_ms, force, held_bytes=self.held_bytes)
        self.bursts += self.gate.run(self.session, self.name, [plan], 0 if job.pace_ms else 1 if force else 20)
        self.spent_s += time.perf_counter() - start

    def result(self) -> Measurement | EdgemeterError:
        try:
            return self.error or self.measurement()
        except LinkError:
            raise
        except EdgemeterError as error:
            return error

    def measurement(self, *, cut_short: bool = False) -> Measurement:
        """When `cut_short`, the session may be in the middle of a call, and is asked nothing more."""
        job, session = self.job, self.session
        samples = [sample for burst in self.bursts for sample in burst.samples_ms]
        medians = [burst.median_ms for burst in self.bursts]
        quiet = self.gate.quiet(self.bursts)
        latency_ms = steady_state(medians, quiet)
        memory = None if cut_short else session.call(self.name, "memory")
        noise = noise_cause(medians, quiet, latency_ms, self._waiting_share())
        warnings = [*job.warnings(), *self._warnings(latency_ms, noise)]
        if session.threads not in (None, job.target.threads):
            warnings.append(f"the runtime took {session.threads} of the {job.target.threads} threads that it was given")
        gauged = [burst.memory_ms for burst in self.bursts if burst.memory_ms]
        layers: tuple[Layer, ...] = ()
        if cut_short:
            warnings.append(f"it was interrupted after {len(self.bursts)} rounds of timing")
        elif job.profile:
            try:
                count = int(min(max(1000 * self.seconds / latency_ms, 3), 30))
                layers = self.driver.profile(self.model, Runs(count)).layers
            except RunError as error:
                warnings.append(f"no time per op: {error.cause}")
        return Measurement(
            setup=session.setup,
            latency_ms=latency_ms,
            statistic=STEADY,
            load_ms=self.model.load_ms,
            first_run_ms=self.warmup_ms[0],
            peak_memory_mb=memory[1] - self.memory_before[0] if memory else None,
            runtime_memory_mb=session.runtime_mb,
            yardstick_ms=self.gate.level_beside(self.bursts, latency_ms),
            memory_yardstick_ms=median(gauged) if gauged else None,
            seed=job.seed,
            waiting_share=self._waiting_share(),
            leading_warmups=len(self.warmup_ms),
            delegation=None if cut_short else self.driver.delegation(self.model),
            layers=layers,
            noisy=noise is not None,
            warnings=tuple(warnings),
            warmup_ms=(*self.warmup_ms, *(ms for burst in self.bursts for ms in burst.warmup_ms)),
            burst_lengths=tuple(len(burst.samples_ms) for burst in self.bursts),
            burst_yardsticks_ms=tuple(burst.readings_ms for burst in self.bursts),
            **summary(samples),
            **job.described(),
        )

    def _waiting_share(self) -> float | None:
        if any(burst.waited_ms is None for burst in self.bursts):
            return None
        total_ms = sum(sum(burst.warmup_ms) + sum(burst.samples_ms) for burst in self.bursts)
        return min(sum(burst.waited_ms or 0 for burst in self.bursts) / total_ms, 1.0)

    def _warnings(self, latency_ms: float, noise: str | None) -> list[str]:
        found = []
        if noise:
            found.append(f"too noisy to trust: {noise}; stop other work, pin cores with --cpus or raise --duration")
        if latency_ms < _NEAR_OVERHEAD_MS:
            found.append("a run is so short that the call from Python is a large part of it")
        return found
