"""Measuring a language model's reply. Its prompt and its new tokens are timed in processes of their own, in turn."""

import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from edgemeter.records.errors import EdgemeterError
from edgemeter.records.results.measurement import Measurement, Part, of_reply, summary
from edgemeter.runtimes.driver import Driver, Runs
from edgemeter.runtimes.replies import tokens_for
from edgemeter.timing.job import Job
from edgemeter.timing.steady import PATIENCE, noise_cause, steady_state

_RUNS, _LEAST_VISITS = 2, 2  # runs in each process, and processes for each phase: a slow spell can outlast one


def measure_reply(driver: Driver[Any], job: Job, seconds: float) -> Measurement:
    tokens = tokens_for(job.graph, job.tokens)
    if job.files or job.pace_ms or job.profile:
        cause = f"{job.target.runtime.program} runs its own tokens, back to back and with no profile"
        raise EdgemeterError(job.graph.name, cause, "Leave out --input, --pace-ms and --profile")
    model = driver.load(job.model)
    phases = {"prefill": Runs(_RUNS, prompts=[tokens.prompt], cache=tokens.cache)} if tokens.prompt else {}
    if tokens.new:
        phases["decode"] = Runs(_RUNS, new_tokens=tokens.new, cached=tokens.prompt, cache=tokens.cache)
    visits: dict[str, list[Measurement]] = {phase: [] for phase in phases}
    start = time.monotonic()
    waiting = list(phases)
    while waiting:
        for phase in waiting:
            visits[phase] += driver.time_tokens(model, phases[phase])
        spent = (time.monotonic() - start) / seconds
        is_early = spent < 1 or min(map(len, visits.values())) < _LEAST_VISITS
        waiting = [each for each in phases if is_early or (spent < PATIENCE and _pooled(visits[each]).noisy)]
    found = of_reply(tokens, [Part(phase, 1, _pooled(each)) for phase, each in visits.items()], tokens.new)
    warnings = job.warnings()
    if tokens.context > tokens.prompt + tokens.new:
        warnings.append("llama-bench makes its cache only as large as its tokens, so the peak leaves out the rest")
    described = job.described() | {"macs": None, "input_shapes": None}
    return replace(found, warnings=(*warnings, *found.warnings), **described)


def _pooled(visits: Sequence[Measurement]) -> Measurement:
    runs = [ms for visit in visits for ms in visit.samples_ms]
    noise = noise_cause(runs, runs, latency_ms := steady_state(runs, ()))
    return replace(
        visits[0],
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
