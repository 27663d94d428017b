"""Measuring a model with a runtime's own benchmark program, which does the timing its own way."""

import hashlib
from dataclasses import replace

import msgspec

from edgemeter.formats.reading import read_model
from edgemeter.records.errors import EdgemeterError, LinkError
from edgemeter.records.measurement import Measurement
from edgemeter.runtimes.child.arrays import make_input
from edgemeter.runtimes.inputs import describe_inputs
from edgemeter.runtimes.logs.reading import with_verdict
from edgemeter.runtimes.session import check_files
from edgemeter.runtimes.tools.program import Call, Input, Program
from edgemeter.timing.job import Job

_MIN_RUNS = 10
_WARMUP_S = 0.5


def measure_by_program(program: Program, job: Job, seconds: float) -> Measurement:
    graph = job.graph
    check_files(graph)
    path = program.device.put_file(graph.files()[0], "model.tflite")
    signature = graph.signature if len(graph.signatures) > 1 else None
    call = Call(graph.name, path, _MIN_RUNS, seconds, min(_WARMUP_S, seconds), pace_ms=job.pace_ms, signature=signature)
    call = program.runs_for(replace(call, inputs=_inputs(program, job)))
    found = with_verdict(program.run(call))
    warnings = [*job.warnings(), *found.warnings]
    if found.latency_ms is None:
        raise EdgemeterError(
            graph.name, "the program printed no end-to-end time", "Check that --binary is a whole build"
        )
    if job.profile:  # apart, since the profiler slows the run
        try:
            profiled = program.run(replace(call, profile=True, seconds=min(seconds, 1)))
            warnings += ["no time per op: the program printed no profile"] if not profiled.layers else []
            found = msgspec.structs.replace(
                found,
                layers=profiled.layers,
                delegation=profiled.delegation or found.delegation,
                peak_memory_mb=profiled.peak_memory_mb or found.peak_memory_mb,
            )
        except LinkError:
            raise
        except EdgemeterError as error:
            warnings.append(f"no time per op: {error.cause}")
    return msgspec.structs.replace(found, warnings=tuple(warnings), **job.described())


def _inputs(program: Program, job: Job) -> list[Input]:
    """None while the program's own random inputs will do: those of the stored shapes that hold no indices."""
    specs = describe_inputs(job.graph, job.files, job.seed)
    can_be_given = "input_layer_value_files" in getattr(program, "flags", ())
    given = [("file" in spec or (spec["dtype"] in ("int32", "int64") and can_be_given)) for spec in specs]
    if not any(given) and not _is_resized(job):
        return []
    inputs = []
    for spec, wanted in zip(specs, given, strict=True):
        path = None
        if wanted:
            data = make_input(spec).tobytes()
            path = program.device.put({"input": data}, hashlib.sha256(data).hexdigest()[:20]) + "/input"
        inputs.append(Input(spec["name"], spec["shape"], path))
    return inputs


def _is_resized(job: Job) -> bool:
    try:
        stored = read_model(job.graph.files()[0], None, job.graph.signature)
    except EdgemeterError:  # it has free dimensions
        return True
    return [tensor.shape for tensor in stored.inputs] != [tensor.shape for tensor in job.graph.inputs]
