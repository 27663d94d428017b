"""Timing small language models with llama-bench, into a build's journal. Each start of it gives a few tests.

A batch of probes is visited several times, seconds apart, and each visit stands between two readings of the yardstick.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from edgemeter.formats.language.header import stored_bytes
from edgemeter.graph.model import Graph
from edgemeter.lowering.footprint import footprint
from edgemeter.lowering.kernels import lower
from edgemeter.records.errors import RunError
from edgemeter.records.results.measurement import Measurement, tokens_of
from edgemeter.records.setup import Setup
from edgemeter.records.tokens import Tokens
from edgemeter.runtimes.driver import Driver, Runs
from edgemeter.runtimes.replies import steps
from edgemeter.timing.language_yardstick import LanguageYardstick, placed_decoder
from edgemeter.training.journal import Peak, Sample
from edgemeter.training.probes.decoders import TYPES, Probe, draw_probe

LEAST_PROBES = len(set(TYPES[:13]))  # one for each common type of weights, whatever the budget
_VISITS, _RUNS, _VALIDATE_EVERY, _GIVE_UP_AFTER = 3, 1, 8, 5
_BATCH, _BATCH_BYTES = 6, 400 << 20
_FULL_SIZE_BUDGET_S, _MIN_SCALE = 240.0, 0.04
_SECONDS_AT_FULL_SIZE = 4.0  # that a probe may take. A slower device gets smaller ones


@dataclass(slots=True)
class _Placed:
    """A probe whose file is on the device."""

    probe: Probe
    graph: Graph  # as it reads back from that file
    seed: int
    loaded: Any  # as the driver knows it
    spent_s: float
    visits: list[list[Measurement]] = field(default_factory=list)
    readings_ms: list[tuple[float, float]] = field(default_factory=list)  # around each visit


class LanguageProber:
    def __init__(self, driver: Driver[Any], yardstick: LanguageYardstick) -> None:
        self.driver = driver
        self._yardstick = yardstick
        self._refused = 0
        with ExitStack() as stack:
            first = self._place(draw_probe(0, _MIN_SCALE)._replace(prompts=[], new=1), 0, stack)
            self.setup: Setup = self._run(first)[0].setup

    def probe(
        self,
        done: list[Sample],
        add: Callable[[list[Sample]], None],
        budget_s: float,
        report: Callable[[], float],
        first_seed: int,
    ) -> None:
        seed = max((each.seed + 1 for each in done), default=first_seed)
        each_s = 1.0
        while (count := max((0.98 * budget_s - 2 - report()) // each_s, first_seed + LEAST_PROBES - seed)) > 0:
            rates = sorted(each.cost_s / each.scale for each in done if each.use == "memory" and each.scale > 0.3)
            speed = min(_SECONDS_AT_FULL_SIZE / rates[len(rates) // 2], 1) if rates else 0.5
            scale = round(max(min(budget_s / _FULL_SIZE_BUDGET_S, 1) * speed, _MIN_SCALE), 2)
            with ExitStack() as stack:
                batch = self._batch(seed, int(min(count, _BATCH)), scale, stack)
                for visit in range(_VISITS):
                    for each in (each for each in batch if len(each.visits) == visit):
                        self._visit(each)
                        now = report()
            add([sample for each in batch if each.visits for sample in _samples(each, scale, now)])
            seed = seed + len(batch)
            each_s = sum(each.spent_s for each in batch) / len(batch)

    def _batch(self, first_seed: int, count: int, scale: float, stack: ExitStack) -> list[_Placed]:
        batch: list[_Placed] = []
        size = 0
        while len(batch) < count and size < _BATCH_BYTES:
            probe = draw_probe(seed := first_seed + len(batch), scale)
            size += sum(map(stored_bytes, probe.decoder.weights.values()))
            batch.append(self._place(probe, seed, stack))
        return batch

    def _place(self, probe: Probe, seed: int, stack: ExitStack) -> _Placed:
        start = time.monotonic()
        graph, loaded = stack.enter_context(placed_decoder(self.driver, "a probe", probe.sizes, probe.decoder))
        return _Placed(probe, graph, seed, loaded, time.monotonic() - start)

    def _visit(self, placed: _Placed) -> None:
        start = time.monotonic()
        try:
            placed.visits.append(self._run(placed))
            self._refused = 0
        except RunError:  # an older llama.cpp lacks a type or an architecture
            self._refused += 1
            if self._refused >= _GIVE_UP_AFTER:
                raise
        else:
            placed.readings_ms.append(self._yardstick.around_latest())
        placed.spent_s += time.monotonic() - start

    def _run(self, placed: _Placed) -> list[Measurement]:
        probe = placed.probe
        runs = Runs(_RUNS, prompts=probe.prompts, new_tokens=probe.new, cached=probe.cached, cache=probe.cache)
        return self.driver.time_tokens(placed.loaded, runs)


def reply_rows(graph: Graph, tokens: Tokens) -> tuple[list[Any], dict[str, float]]:
    """The kernels that a reply runs, and the most of each amount of memory that a step of it needs."""
    rows = []
    amounts: dict[str, float] = {}
    for step in steps(graph, tokens):
        lowered = lower(step.graph, frozenset())
        rows += [kernel.row(step.calls) for kernel in lowered.kernels]
        amounts = _most(amounts, footprint(lowered))
    return rows, amounts


def _most(a: dict[str, float], b: dict[str, float]) -> dict[str, float]:
    return {name: max(size, a.get(name, 0)) for name, size in b.items()}


def _samples(placed: _Placed, scale: float, now_s: float) -> list[Sample]:
    """One for each test, and one for the process's memory, unless llama-bench kept a copy of a filled cache."""
    probe = placed.probe
    seed = placed.seed
    samples = []
    amounts: dict[str, float] = {}
    for visits in zip(*placed.visits, strict=True):
        rows, own = reply_rows(placed.graph, tokens_of(visits[0]) or Tokens())
        amounts = _most(amounts, own)
        sample = Sample(
            arm=f"{probe.kind}_network/{probe.sizes.architecture}",
            seed=seed,
            scale=scale,
            use="validate" if seed % _VALIDATE_EVERY == 1 and seed > LEAST_PROBES else "train",
            bursts=[
                (ms, *readings)
                for found, readings in zip(visits, placed.readings_ms, strict=True)
                for ms in found.samples_ms
            ],
            kernels=rows,
            cost_s=0,
            elapsed_s=round(now_s, 2),
        )
        samples.append(sample)
    peak_mb = max(visit[0].peak_memory_mb or 0 for visit in placed.visits)
    peak = Peak(peak_mb, amounts) if peak_mb and not probe.cached else None
    cost_s = round(placed.spent_s, 3)
    last = samples[0].kernels[-1:]
    return [*samples, replace(samples[0], use="memory", kernels=last, cost_s=cost_s, memory=peak)]
