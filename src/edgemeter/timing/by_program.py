"""Measuring a model with a runtime's own benchmark program, which does the timing its own way."""

import hashlib
import os
from dataclasses import replace

import msgspec

from edgemeter.formats.reading import read_model
from edgemeter.records.errors import EdgemeterError, LinkError
from edgemeter.records.measurement import Measurement, of_reply
from edgemeter.records.tokens import Tokens
from edgemeter.runtimes.child.arrays import make_input
from edgemeter.runtimes.inputs import describe_inputs
from edgemeter.runtimes.logs.reading import with_verdict
from edgemeter.runtimes.session import check_files
from edgemeter.runtimes.tools.llama_bench import LlamaBench
from edgemeter.runtimes.tools.program import Call, Input, Program
from edgemeter.timing.job import Job

_MIN_RUNS, _MIN_REPLIES = 10, 3
_WARMUP_S = 0.5


def measure_by_program(program: Program, job: Job, seconds: float) -> Measurement:
    graph = job.graph
    check_files(graph)
    if isinstance(program, LlamaBench):
        return _reply(program, job, seconds)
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


def _reply(program: LlamaBench, job: Job, seconds: float) -> Measurement:
    """The new tokens are timed in a process of their own, after a prompt that fills the cache."""
    graph, tokens, device = job.graph, job.tokens or Tokens(), program.device
    if job.files or job.pace_ms or job.profile:
        cause = "llama-bench runs its own tokens, back to back and with no profile"
        raise EdgemeterError(graph.name, cause, "Leave out --input, --pace-ms and --profile")
    path = os.path.abspath(graph.files()[0])
    if not device.is_local or "," in path:  # the parts of a split file find each other by their names
        path = device.put_file(
            path, os.path.basename(path) if graph.external_files else "model.gguf", graph.external_files
        )
    call, parts = Call(graph.name, path, max(round(seconds), _MIN_REPLIES), 0), []
    for phase, tests in (("prefill", ([tokens.prompt], 0, 0)), ("decode", ([], tokens.new, tokens.prompt))):
        if any(tests[0]) or tests[1]:
            parts.append((phase, 1, with_verdict(program.tests(replace(call, tests=tests))[0])))
    found, warnings = of_reply(tokens, parts), job.warnings()
    if tokens.context > tokens.prompt + tokens.new:
        warnings.append("llama-bench makes its cache only as large as its tokens, so the peak leaves out the rest")
    described = job.described() | {"macs": None, "input_shapes": None}
    return msgspec.structs.replace(found, warnings=(*warnings, *found.warnings), **described)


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
