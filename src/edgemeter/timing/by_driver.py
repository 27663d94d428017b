"""Measuring a model with a runtime's own driver, such as a benchmark program, which does the timing its own way."""

import dataclasses
from typing import Any

from msgspec.structs import replace

from edgemeter.records.errors import EdgemeterError, LinkError
from edgemeter.records.results.measurement import Measurement
from edgemeter.runtimes.driver import Driver, Runs
from edgemeter.runtimes.logs.checking import with_noise
from edgemeter.timing.job import Job

_MIN_RUNS = 10
_WARMUP_S = 0.5


def measure_by_driver(driver: Driver[Any], job: Job, seconds: float) -> Measurement:
    model = driver.load(job.model)
    runs = Runs(_MIN_RUNS, seconds, min(_WARMUP_S, seconds), job.pace_ms)
    found = with_noise(driver.time(model, runs))
    warnings = [*job.warnings(), *found.warnings]
    if found.setup.threads not in (None, job.target.threads):
        warnings.append(f"the program says that it ran {found.setup.threads} threads, not {job.target.threads}")
    if found.latency_ms is None:
        fix = "Check that --binary is a whole build"
        raise EdgemeterError(job.graph.name, "the program printed no end-to-end time", fix)
    if job.profile:  # apart, since the profiler slows the run
        try:
            profiled = driver.profile(model, dataclasses.replace(runs, seconds=min(seconds, 1)))
            warnings += ["no time per op: the program printed no profile"] if not profiled.layers else []
            found = replace(
                found,
                layers=profiled.layers,
                delegation=profiled.delegation or found.delegation,
                peak_memory_mb=profiled.peak_memory_mb or found.peak_memory_mb,
            )
        except LinkError:
            raise
        except EdgemeterError as error:
            warnings.append(f"no time per op: {error.cause}")
    described = job.described() | {"doubts": job.doubts() + found.doubts}
    return replace(found, warnings=tuple(warnings), **described)
