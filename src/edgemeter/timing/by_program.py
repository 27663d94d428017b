"""Measuring a model with a runtime's own benchmark program, which does the timing its own way."""

import hashlib
import re
from dataclasses import replace

import msgspec

from edgemeter.formats.reading import read_model
from edgemeter.records.errors import EdgemeterError, LinkError
from edgemeter.records.results.measurement import Measurement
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
    call, unsafe = _with_inputs(program, job, call)
    found = with_verdict(program.run_as_asked(call := program.runs_for(call)))
    warnings = [*job.warnings(), *unsafe, *found.warnings]
    if found.setup.threads not in (None, job.target.threads):
        warnings.append(f"the program says that it ran {found.setup.threads} threads, not {job.target.threads}")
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


def _with_inputs(program: Program, job: Job, call: Call) -> tuple[Call, list[str]]:
    """The program's own random inputs do for those of the stored shapes that hold no indices. Also returns warnings.

    It fills integers with 0 to 99, so valid ones go as files, or else as ranges, where it takes either.
    """
    specs = describe_inputs(job.graph, job.files, job.seed)
    integers = [spec for spec in specs if spec["dtype"] in ("int32", "int64") and "file" not in spec]
    as_files = integers if "input_layer_value_files" in program.flags else []
    takes_ranges = not as_files and "input_layer_value_range" in program.flags
    ranges = {spec["name"]: spec["range"] for spec in integers if takes_ranges and not re.search("[:,]", spec["name"])}
    warnings = [
        f"the program fills {spec['name']} with 0 to 99, and only {spec['range'][0]} to {spec['range'][1]} are safe"
        for spec in integers
        if program.flags and spec not in as_files and spec["name"] not in ranges and spec["range"][1] < 99
    ]
    inputs = []
    if as_files or job.files or (ranges and "input_layer" in program.flags) or _is_resized(job):
        for spec in specs:
            path = None
            if "file" in spec or spec in as_files:
                data = make_input(spec).tobytes()
                path = program.device.put({"input": data}, hashlib.sha256(data).hexdigest()[:20]) + "/input"
            inputs.append(Input(spec["name"], spec["shape"], path))
    return replace(call, inputs=inputs, ranges=ranges), warnings


def _is_resized(job: Job) -> bool:
    try:
        stored = read_model(job.graph.files()[0], None, job.graph.signature)
    except EdgemeterError:  # it has free dimensions
        return True
    return [tensor.shape for tensor in stored.inputs] != [tensor.shape for tensor in job.graph.inputs]
