"""Timing small language models with llama-bench, into a build's journal. Each start of it gives a few tests."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from edgemeter.formats.language.writer import write_gguf
from edgemeter.graph.model import Graph
from edgemeter.lowering.footprint import footprint
from edgemeter.lowering.kernels import lower
from edgemeter.records.errors import RunError
from edgemeter.records.measurement import Measurement, tokens_of
from edgemeter.records.setup import Setup
from edgemeter.records.tokens import Tokens
from edgemeter.runtimes.replies import steps
from edgemeter.runtimes.target import Target
from edgemeter.runtimes.tools.llama_bench import LlamaBench
from edgemeter.runtimes.tools.program import Call
from edgemeter.training.journal import NO_YARDSTICK, Peak, Sample
from edgemeter.training.probes.decoders import TYPES, Probe, draw_probe

LEAST_PROBES = len(set(TYPES[:13]))  # one for each common type of weights, whatever the budget
_RUNS, _VALIDATE_EVERY, _GIVE_UP_AFTER = 3, 8, 5
_FULL_SIZE_BUDGET_S, _MIN_SCALE = 240.0, 0.04
_SECONDS_AT_FULL_SIZE = 4.0  # that a probe may take. A slower device gets smaller ones


class LanguageProber:
    def __init__(self, target: Target) -> None:
        self.target, self.program = target, LlamaBench(target)
        self.setup: Setup = self._run(draw_probe(0, _MIN_SCALE)._replace(prompts=[], new=1))[0].setup

    def probe(
        self,
        done: list[Sample],
        add: Callable[[list[Sample]], None],
        budget_s: float,
        report: Callable[[], float],
        first_seed: int,
    ) -> None:
        seed, refused = max((each.seed + 1 for each in done), default=first_seed), 0
        while (now := report()) < 0.96 * budget_s - 2 or seed < first_seed + LEAST_PROBES:
            rates = sorted(each.cost_s / each.scale for each in done if each.use == "memory" and each.scale > 0.3)
            speed = min(_SECONDS_AT_FULL_SIZE / rates[len(rates) // 2], 1) if rates else 0.5
            scale = round(max(min(budget_s / _FULL_SIZE_BUDGET_S, 1) * speed, _MIN_SCALE), 2)
            probe, start = draw_probe(seed, scale), time.monotonic()
            try:
                tests = self._run(probe)
                spent_s, refused = time.monotonic() - start, 0
                add(_samples(probe, tests, seed, scale, spent_s, now + spent_s))
            except RunError:  # an older llama.cpp lacks a type or an architecture
                if (refused := refused + 1) >= _GIVE_UP_AFTER:
                    raise
            seed += 1

    def _run(self, probe: Probe) -> list[Measurement]:
        device = self.target.device
        with tempfile.TemporaryDirectory(prefix="edgemeter-") as scratch:
            with open(path := Path(scratch, "probe.gguf"), "wb") as file:
                file.writelines(write_gguf(probe.sizes, probe.decoder))
            folder = scratch if device.is_local else device.put({path.name: path}, f"probe-{os.urandom(4).hex()}")
            try:
                tests = probe.prompts, probe.new, probe.cached
                return list(self.program.tests(Call("a probe", f"{folder}/{path.name}", _RUNS, 0, tests=tests)))
            finally:
                if not device.is_local:
                    device.discard(folder)


def reply_rows(graph: Graph, tokens: Tokens) -> tuple[list[Any], dict[str, float]]:
    """The kernels that a reply runs, and the most of each amount of memory that a step of it needs."""
    rows, amounts = [], dict[str, float]()
    for step in steps(graph, tokens):
        lowered = lower(step.graph, frozenset())
        rows += [(kernel.key, kernel.size, step.times) for kernel in lowered.kernels]
        amounts = _most(amounts, footprint(lowered))
    return rows, amounts


def _most(a: dict[str, float], b: dict[str, float]) -> dict[str, float]:
    return {name: max(size, a.get(name, 0)) for name, size in b.items()}


def _samples(
    probe: Probe, tests: list[Measurement], seed: int, scale: float, spent_s: float, now_s: float
) -> list[Sample]:
    """One for each test, and one for the process's memory, unless llama-bench kept a copy of a filled cache."""
    graph, samples, amounts = probe.decoder.graph("a probe", 1), [], dict[str, float]()

    def sample(found: Measurement, **own: object) -> Sample:
        bursts = [(ms, NO_YARDSTICK, NO_YARDSTICK) for ms in found.samples_ms or [found.latency_ms or 0.0]]
        arm = f"{probe.kind}_network/{probe.sizes.architecture}"
        return Sample(arm=arm, seed=seed, scale=scale, bursts=bursts, elapsed_s=round(now_s, 2), **own)  # type: ignore[arg-type]

    for found in tests:
        rows, own = reply_rows(graph, tokens_of(found) or Tokens())
        amounts = _most(amounts, own)
        use = "validate" if seed % _VALIDATE_EVERY == 1 and seed > LEAST_PROBES else "train"
        samples.append(sample(found, use=use, kernels=rows, cost_s=0))
    peak = Peak(peak_mb, amounts) if (peak_mb := tests[0].peak_memory_mb) and not probe.cached else None
    return [
        *samples,
        sample(tests[0], use="memory", kernels=samples[0].kernels[-1:], cost_s=round(spent_s, 3), memory=peak),
    ]
