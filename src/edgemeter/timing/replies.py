"""Measuring a language model's reply. Its prompt and its new tokens are timed in processes of their own, in turn."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from edgemeter.records.errors import EdgemeterError
from edgemeter.records.results.measurement import Measurement, Part, of_reply, summary
from edgemeter.records.tokens import Tokens
from edgemeter.runtimes.driver import Driver, Runs
from edgemeter.runtimes.replies import tokens_for
from edgemeter.timing.bursts import Burst, NoiseGate
from edgemeter.timing.job import Job
from edgemeter.timing.language_yardstick import language_yardstick
from edgemeter.timing.steady import PATIENCE, noise_cause, steady_state

_RUNS, _LEAST_VISITS = 2, 2  # runs in each process, and processes for each phase: a slow spell can outlast one


class _Visit(NamedTuple):
    """One start of the program."""

    test: Measurement
    readings_ms: tuple[float, float]  # of the yardstick, before and after


def _phases(tokens: Tokens) -> dict[str, Runs]:
    phases = {"prefill": Runs(_RUNS, prompts=[tokens.prompt], cache=tokens.cache)} if tokens.prompt else {}
    if tokens.new:
        phases["decode"] = Runs(_RUNS, new_tokens=tokens.new, cached=tokens.prompt, cache=tokens.cache)
    return phases


def reply_ms(driver: Driver[Any], model: Any, job: Job) -> float:
    """From one start of the program for each phase, with no yardstick between them."""
    phases = _phases(tokens_for(job.graph, job.tokens)).values()
    return sum(test.latency_ms or 0 for runs in phases for test in driver.time_tokens(model, runs))


def measure_reply(driver: Driver[Any], job: Job, seconds: float, expected_yardstick_ms: float | None) -> Measurement:
    tokens = tokens_for(job.graph, job.tokens)
    if job.files or job.pace_ms or job.profile:
        cause = f"{job.target.runtime.program} runs its own tokens, back to back and with no profile"
        raise EdgemeterError(job.graph.name, cause, "Leave out --input, --pace-ms and --profile")
    model = driver.load(job.model)
    phases = _phases(tokens)
    visits: dict[str, list[_Visit]] = {phase: [] for phase in phases}
    gate = NoiseGate(expected_yardstick_ms)
    with language_yardstick(driver) as yardstick:
        gate.note([yardstick.latest_ms])
        start = time.monotonic()
        waiting = list(phases)
        while waiting:
            for phase in waiting:
                tests = driver.time_tokens(model, phases[phase])
                readings = yardstick.around_latest()
                gate.note(readings[1:])
                visits[phase] += [_Visit(test, readings) for test in tests]
            spent = (time.monotonic() - start) / seconds
            is_early = spent < 1 or min(map(len, visits.values())) < _LEAST_VISITS
            waiting = [x for x in phases if is_early or (spent < PATIENCE and _pooled(visits[x], gate).noisy)]
    found = of_reply(tokens, [Part(phase, 1, _pooled(each, gate)) for phase, each in visits.items()], tokens.new)
    warnings = job.warnings()
    if tokens.context > tokens.prompt + tokens.new:
        warnings.append("llama-bench makes its cache only as large as its tokens, so the peak leaves out the rest")
    described = job.described() | {"macs": None, "input_shapes": None}
    return replace(found, warnings=(*warnings, *found.warnings), **described)


def _pooled(timed: Sequence[_Visit], gate: NoiseGate) -> Measurement:
    visits = [visit.test for visit in timed]
    runs = [ms for visit in visits for ms in visit.samples_ms]
    quiet = gate.quiet([Burst([], [ms], readings) for test, readings in timed for ms in test.samples_ms])
    noise = noise_cause(runs, quiet, latency_ms := steady_state(runs, ()))
    return replace(
        visits[0],
        yardstick_ms=gate.level_ms(),
        latency_ms=latency_ms,
        statistic="lowest decile of the runs",
        peak_memory_mb=max(visit.peak_memory_mb or 0 for visit in visits) or None,
        noisy=noise is not None,
        warnings=(
            *visits[0].warnings,
            *[f"too noisy to trust: {noise}; stop other work or raise --duration"] * bool(noise),
        ),
        **summary(runs),
    )
