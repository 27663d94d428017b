"""Building a predictor within a budget of time."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from edgemeter.graph.model import Graph
from edgemeter.predictor.file import PredictorFile, write_predictor
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.setup import Setup
from edgemeter.runtimes.driver import Driver
from edgemeter.runtimes.target import Target
from edgemeter.timing.drivers import WorkerDriver, open_driver
from edgemeter.timing.language_yardstick import language_yardstick
from edgemeter.training.bench import AnyBench, Bench
from edgemeter.training.discovery import Discovery
from edgemeter.training.driver_bench import DriverBench
from edgemeter.training.fit.journal_fit import fit_journal
from edgemeter.training.fit.thread_fit import fit_scaling
from edgemeter.training.journal import Header, Journal
from edgemeter.training.language_probing import LanguageProber
from edgemeter.training.prober import Prober
from edgemeter.training.simulated_bench import SimulatedBench
from edgemeter.training.thermal import ThermalMonitor

FIRST_THREADS_SHARE = 0.65  # of the budget. Further thread counts have few coefficients to learn
_PROBE_TIMEOUT_S = 30.0


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a build is. `elapsed_s` includes the time before a resume."""

    stage: str
    elapsed_s: float
    budget_s: float
    probes: int | None  # unknown while several devices are at work


class _Stopwatch:
    def __init__(self, elapsed_s: float) -> None:
        self.restart(elapsed_s, time.monotonic)

    def restart(self, elapsed_s: float, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._started = clock() - elapsed_s

    def read(self) -> float:
        return self._clock() - self._started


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

        target.occupy()  # waiting for the device is no part of the budget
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
    stopwatch = _Stopwatch(journal.elapsed_s)

    def report(stage: str) -> float:
        elapsed = stopwatch.read()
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
        with _opened(target) as (driver, bench):
            if target.device.is_simulated:
                stopwatch.restart(journal.elapsed_s, driver.clock)
            header = _header(journal, bench.setup, lambda: _rules(driver) if rules is None else rules)
            if journal.header is None:
                journal.begin(header)
            if isinstance(bench, LanguageProber):
                bench.probe(journal.samples, journal.add, budget_s, tick, first_seed)
            else:
                Prober(bench, journal, header, budget_s, report, thermal, first_seed, models, is_scaling).run()
        return header

    header = target.device.retrying(probe, lambda: len(journal.samples))
    target.device.unlock()
    return thermal.warnings(header.setup)


def find_header(target: Target, path: Path) -> Header:
    """What the journal at `path` has, or would begin with."""
    target.occupy()
    with Journal(path) as journal, _opened(target) as (driver, bench):
        return _header(journal, bench.setup, lambda: _rules(driver))


@contextmanager
def _opened(target: Target) -> Iterator[tuple[Driver[Any], AnyBench | LanguageProber]]:
    is_for_language = target.runtime.times_replies
    timeout_s = (
        target.timeout_s if is_for_language or target.device.is_simulated else min(target.timeout_s, _PROBE_TIMEOUT_S)
    )
    with open_driver(replace(target, timeout_s=timeout_s)) as driver:
        if is_for_language:
            with language_yardstick(driver) as yardstick:
                yield driver, LanguageProber(driver, yardstick)
        elif target.device.is_simulated:
            yield driver, SimulatedBench(driver)
        else:
            yield driver, Bench(driver) if isinstance(driver, WorkerDriver) else DriverBench(driver)


def _rules(driver: Driver[Any]) -> Iterable[str]:
    known = driver.target.runtime.rules
    return Discovery(driver).rules() if known is None else known


def _header(journal: Journal, setup: Setup, rules: Callable[[], Iterable[str]]) -> Header:
    if journal.header is None:
        return Header(setup=setup, rules=tuple(rules()))
    begun = journal.header.setup
    if begun.differences(setup) or (begun.cpus, begun.frequency_khz) != (setup.cpus, setup.frequency_khz):
        what = "; ".join(begun.differences(setup)) or "cores or clock"
        cause = f"this unfinished build had another setup ({what})"
        raise EdgemeterError(journal.path, cause, "Use the same options to resume it, or delete it")
    return journal.header
