"""Running `explain`'s experiment on a device."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec

from edgemeter.devices.device import Device
from edgemeter.diagnosis.experiment import Settings, factors_between, prove, remedies, settings_of
from edgemeter.diagnosis.layers import Result
from edgemeter.graph.model import Graph
from edgemeter.measuring.references import conditions_of, was_measured
from edgemeter.measuring.request import Request
from edgemeter.records.durations import seconds
from edgemeter.records.errors import EdgemeterError, UsageError
from edgemeter.records.files import StrPath
from edgemeter.records.results.explanation import Explanation
from edgemeter.records.results.measurement import Measurement
from edgemeter.runtimes.catalog import FOR_PHONES, RUNTIMES, runtime_for
from edgemeter.runtimes.survey import installed_runtimes
from edgemeter.timing.job import Job
from edgemeter.timing.on_device import measure_on_device


def run_experiment(
    found: Explanation,
    first: Sequence[Result],
    second: Sequence[Result],
    request: Request,
    model: StrPath | None,
    binaries: Sequence[str],
    on_progress: Callable[[float], None] | None,
) -> Explanation:
    """`binaries` has one program for both sides, or one for each."""
    if len(first) > 1:
        raise UsageError(
            "--device", "an experiment needs one model, and these are tables", "Give one result for each side"
        )
    sides = [*first, *second]
    if len(binaries) > len(sides):
        raise UsageError("--binary", "it is given more often than there are sides", "Give A's, then B's")
    graph = _model(sides, request, model)
    warnings = list(found.warnings)
    with Device(request.device).connected() as device:
        has_program = bool(device.spec.binary) or FOR_PHONES.name in installed_runtimes(device).programs
    settings = []
    for side, binary in zip(sides, [*binaries, *binaries, None, None], strict=False):
        runtime = RUNTIMES.get(side.setup.runtime or "")
        absent = runtime is FOR_PHONES and not (binary or has_program)
        if not runtime or absent or graph.format not in runtime.formats:
            runtime = FOR_PHONES if binary else runtime_for(graph.name, graph.format)
            warnings.append(
                f"the experiment uses {runtime.name} in place of {side.setup.runtime or 'an unknown runtime'}"
            )
        settings.append(settings_of(side.setup, runtime.name, binary))
    if len(sides) == 1:
        factors = remedies(found, settings[0])
    else:
        factors = factors_between(sides[0].setup, sides[1].setup, *settings)
    if not factors:
        warnings.append("no difference that can be changed from here is known, so nothing was measured")
    found = msgspec.structs.replace(found, warnings=tuple(dict.fromkeys(warnings)))
    if not factors:
        return found
    return prove(found, settings[0], factors, lambda trials: _measure(graph, request, trials, on_progress))


def _model(sides: Sequence[Result], request: Request, given: StrPath | None) -> Graph:
    """The file that was measured, at the shapes that it was measured at."""
    path = given or next((side.model for side in sides if os.path.exists(side.model)), None)
    if path is None:
        raise UsageError("--device", f"the model {sides[0].model} is not on this machine", "Name its file with --model")
    known = next((side for side in sides if isinstance(side, Measurement) and side.sha256), None)
    if known and was_measured(path, known):
        request = replace(request, input_shapes=request.input_shapes or known.input_shapes, signature=known.signature)
    elif not known and isinstance(sides[-1], Measurement):
        shapes, signature = conditions_of(sides[-1])
        request = replace(
            request, input_shapes=request.input_shapes or shapes, signature=request.signature or signature
        )
    elif known and not given:
        raise EdgemeterError(path, "the file has changed since it was measured", "Name the right one with --model")
    return request.graph(path)


def _measure(
    graph: Graph, request: Request, trials: Sequence[Settings], on_progress: Callable[[float], None] | None
) -> list[Measurement | EdgemeterError]:
    """Trials at one clock take turns. A trial that the device refuses gives its error in its place."""
    results: dict[int, Measurement | EdgemeterError] = {}
    for frequency in dict.fromkeys(trial["frequency"] for trial in trials):
        with Device(request.device).connected() as device:
            jobs: dict[int, Job] = {}
            for index, trial in enumerate(trials):
                try:
                    if trial["frequency"] == frequency:
                        jobs[index] = Job(graph, replace(request, **trial).target(device, graph.format))
                except EdgemeterError as error:
                    results[index] = error
            try:
                for job in list(jobs.values())[:1]:
                    pinned = [job.target.cpus for job in jobs.values()]
                    cpus = None if None in pinned else tuple({cpu for each in pinned for cpu in each or ()})
                    replace(job.target, cpus=cpus).occupy()
                    measured = measure_on_device(
                        list(jobs.values()), seconds(request.duration, "--duration"), None, on_progress
                    )
                    results.update(zip(jobs, measured, strict=True))
            except EdgemeterError as error:
                results.update(dict.fromkeys(jobs, error))
    return [results[index] for index in range(len(trials))]
