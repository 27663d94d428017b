"""Measuring with a compiler: tuning, checking what it computes, and timing tuned beside untuned."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec

from edgemeter.prepare.checking import CONVERTED, EIGHT_BITS, compare
from edgemeter.prepare.parts import parts_of
from edgemeter.prepare.quantization.requirements import is_quantized
from edgemeter.prepare.running import Runner, reference_of, slots_of
from edgemeter.prepare.samples import Feeding, gather
from edgemeter.records.errors import EdgemeterError, notify
from edgemeter.records.results.measurement import Compilation, Measurement
from edgemeter.runtimes.session import Session
from edgemeter.timing.job import Job
from edgemeter.timing.on_device import Result


def measure_compiled(jobs: Sequence[Job], trials: int, time: Callable[[list[Job]], list[Result]]) -> list[Result]:
    """One result for each job. All that compile are timed together, by `time`."""
    plans: list[tuple[list[Job], Compilation] | EdgemeterError] = []
    for job in jobs:
        try:
            plans.append(_compiled(job, trials))
        except EdgemeterError as error:
            plans.append(error)
    ready = [job for plan in plans if isinstance(plan, tuple) for job in plan[0]]
    timed = iter(time(ready) if ready else ())
    return [
        _with_compilation([next(timed) for _ in plan[0]], plan[1]) if isinstance(plan, tuple) else plan
        for plan in plans
    ]


def _compiled(job: Job, trials: int) -> tuple[list[Job], Compilation]:
    """The job to time, then its untuned twin if it is tuned. Raises if TVM's outputs are not the model's."""
    graph = job.graph
    tuned = job.target.runtime.tuned_delegate
    tuning = {}
    if trials or job.target.delegate == tuned:
        job = replace(job, target=replace(job.target, delegate=tuned))
        if trials:
            notify(f"tuning {graph.name} to {trials} trials; each new one takes some seconds")
        with Session(job.target) as session:
            tuning = session.tune(graph, trials)
        if not tuning["trials"]:
            raise EdgemeterError(graph.name, "there are no tuning records for it on this setup", "Give --tune-trials")
    notes: list[str] = []
    reference = reference_of(graph, gather(graph.name, slots_of(graph), Feeding(inputs=job.files), notes))
    with Runner(graph, job.target) as run:
        run.load()
        try:
            tolerance = EIGHT_BITS if is_quantized(graph) else CONVERTED
            check = compare(reference, run, job.target.runtime.name, tolerance, notes, parts_of(graph))
        except EdgemeterError as error:
            cause = f"compiled by TVM, {error.cause}"
            raise EdgemeterError(graph.name, cause, "Use another runtime") from error
    graph.notes += notes
    untuned = [replace(job, target=replace(job.target, delegate="none"), profile=False)] if tuning else []
    return [job, *untuned], Compilation(max_difference=check.max_difference, **tuning)


def _with_compilation(results: list[Result], found: Compilation) -> Result:
    if isinstance(results[0], EdgemeterError):
        return results[0]
    untuned = results[-1].latency_ms if len(results) > 1 and isinstance(results[-1], Measurement) else None
    return msgspec.structs.replace(results[0], compilation=msgspec.structs.replace(found, untuned_ms=untuned))
