"""What is to be measured and how, and carrying that out on one device."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import msgspec

from edgemeter.devices.device import DEFAULT_TIMEOUT_S, Device
from edgemeter.devices.spec import name_of
from edgemeter.formats.catalog import EXPORTED
from edgemeter.formats.hub import is_named
from edgemeter.formats.input_shapes import InputShapes, with_arrays
from edgemeter.formats.language.reader import NotUnderstood
from edgemeter.formats.sweeps import Sizes, at_each, listed, points
from edgemeter.graph.model import Graph
from edgemeter.graph.workload import DECODE, WHOLE, Step
from edgemeter.measuring.compiling import measure_compiled
from edgemeter.prepare.converting import runnable, with_file
from edgemeter.records.budget import Budget
from edgemeter.records.durations import seconds
from edgemeter.records.errors import EdgemeterError, UsageError
from edgemeter.records.files import StrPath, check_output
from edgemeter.records.results.measurement import Measurement, Part, of_reply, salvaging, save_measurements, with_budget
from edgemeter.records.results.steps import audio_fields
from edgemeter.records.setup import Setup
from edgemeter.records.tokens import Tokens
from edgemeter.runtimes.catalog import RUNTIMES, runtime_for, runtime_named
from edgemeter.runtimes.inputs import as_files, read_inputs
from edgemeter.runtimes.loading import Model
from edgemeter.runtimes.replies import load_job, steps, tokens_for
from edgemeter.runtimes.speech import Audio
from edgemeter.runtimes.target import Target, choose_target, implied_runtime
from edgemeter.timing.job import DEFAULT_DURATION_S, Job
from edgemeter.timing.on_device import measure_on_device


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """The arguments of `measure`, for any number of models."""

    device: str = "local"
    runtime: str | None = None
    delegate: str | None = None
    threads: int = 1
    cpus: str | Iterable[int] | None = None
    binary: StrPath | None = None
    frequency: str | int | None = None
    input_shapes: InputShapes | None = None
    signature: str | None = None
    inputs: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    pace_ms: float = 0.0
    profile: bool = False
    tune_trials: int = 0
    duration: str | float = DEFAULT_DURATION_S
    timeout: str | float = DEFAULT_TIMEOUT_S
    max_ms: float | None = None
    min_fps: float | None = None
    percentile: float | None = None
    max_mb: float | None = None
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    context: int | None = None
    min_tokens_per_s: float | None = None
    cache_type: str | None = None
    flash_attention: bool | None = None
    audio_seconds: float | None = None
    sample_rate: int | None = None
    sustain: str | float | None = None

    @property
    def tokens(self) -> Tokens | None:
        return Tokens.of({each.name: getattr(self, each.name) for each in fields(self)})

    @property
    def audio(self) -> Audio:
        return Audio(self.audio_seconds, self.sample_rate).checked()

    @property
    def sustain_s(self) -> float:
        return 0.0 if self.sustain is None else seconds(self.sustain, "--sustain")

    @property
    def budget(self) -> Budget:
        return Budget(self.max_ms, self.max_mb, self.min_tokens_per_s, self.percentile, min_fps=self.min_fps)

    def graph(self, model: Model) -> Graph:
        """Reads a model, and checks all that needs no device."""
        self.budget.checked()
        if not 0 <= self.pace_ms <= 60_000:
            raise UsageError("--pace-ms", f"{self.pace_ms} is out of range", "Use 0 to 60000")
        if self.seed < 0:
            raise UsageError("--seed", f"{self.seed} is negative", "Use 0 or more")
        if self.tune_trials and (
            self.tune_trials < 0 or not (self.runtime and runtime_named(self.runtime).tuned_delegate)
        ):
            raise UsageError("--tune-trials", "only TVM is tuned", "Give a positive number, with --runtime tvm")
        formats = EXPORTED if self.runtime is None else runtime_named(self.runtime).formats
        try:
            graph = self._runnable(model, formats)
        except NotUnderstood as error:
            graph = error.graph
        runtime_for(graph.name, graph.format, self.runtime)
        if self.sustain_s and self.runtime and runtime_named(self.runtime).is_estimate:
            raise UsageError("--sustain", f"{self.runtime} only estimates a run", "Leave it out")
        self.tokens_of(graph)
        if len(self.parts(graph)) > 1 and self.sustain_s:
            raise UsageError("--sustain", "it keeps one model running, and this job has several", "Measure one of them")
        return graph

    def tokens_of(self, graph: Graph) -> Tokens:
        return tokens_for(graph, self.tokens, self.audio.seconds)

    def _runnable(self, model: Model, formats: Sequence[str]) -> Graph:
        shapes = self.input_shapes
        if isinstance(model, str | os.PathLike) and not is_named(model):
            shapes = with_arrays(shapes, read_inputs(self.inputs))
        model = load_job(model, shapes, self.signature, has_tokens=bool(self.tokens)) or model
        if isinstance(model, Graph) and model.encoder_decoder:
            return model
        if isinstance(model, Graph) and model.decoder and not model.path:
            raise EdgemeterError(
                model.name, "a config has no weights to run", "Convert the model to GGUF, or predict it"
            )
        return runnable(model, shapes or {}, self.signature, formats)

    def parts(self, graph: Graph) -> list[Step]:
        """What is timed: the model, or the steps of a reply whose runtime knows nothing of tokens."""
        has_steps = graph.encoder_decoder or (self.tokens and not graph.decoder)
        return steps(graph, self.tokens_of(graph)) if has_steps else [Step(WHOLE, graph)]

    def graphs(self, models: Sequence[Model], output: StrPath | None) -> list[Graph | EdgemeterError]:
        """A bad model gives its error in its place. `output` is checked against all that was read."""
        found: list[Graph | EdgemeterError] = []
        for model in models:
            try:
                found.append(model if isinstance(model, EdgemeterError) else self.graph(model))
            except UsageError:
                raise
            except EdgemeterError as error:
                found.append(error)
        if output is not None:
            read = [
                path for each in found for path in (each.source_files() if isinstance(each, Graph) else [each.subject])
            ]
            check_output(
                output, [*read, *(x for x in (*self.inputs.values(), self.binary) if isinstance(x, str | os.PathLike))]
            )
        return found

    def target(self, device: Device, model_format: str) -> Target:
        binary = None if self.binary is None else os.fspath(self.binary)
        name = self.runtime or implied_runtime(device, binary, model_format)
        runtime = runtime_for(device.name, model_format, name)
        timeout_s = seconds(self.timeout, "--timeout")
        return choose_target(runtime, device, self.delegate, self.threads, self.cpus, timeout_s, binary, self.frequency)


def request_like(setup: Setup, request: Request, threads: int | None) -> Request:
    """What `request` leaves open follows `setup`. Its cores and its benchmark program hold only on its own device."""
    same_device = setup.device == name_of(request.device)
    known = RUNTIMES.get(setup.runtime or "")
    measured_by_us = setup.device == "local" or setup.device_abi  # and not stated for a table
    like = setup if known and measured_by_us and (same_device or not known.program) else Setup()
    runtime = request.runtime or (None if request.binary else like.runtime)
    return replace(
        request,
        runtime=runtime,
        delegate=request.delegate or (like.delegate if runtime == like.runtime else None),
        threads=threads or like.threads or 1,
        cpus=request.cpus or (like.cpus if same_device else None),
    )


def sweep_of(
    models: Sequence[Any], request: Request, dims: Mapping[str, Sizes] | None, threads: Sizes | None
) -> tuple[list[Any], Request, list[int]]:
    """A model and a count of threads for each point, and the request for them all."""
    every = points(request.input_shapes, dims)
    counts = listed("--threads", 1 if threads is None else threads)
    if len(every) > 1:
        models = [
            x for model in models for x in at_each(model, every, lambda m, s: replace(request, input_shapes=s).graph(m))
        ]
    request = replace(request, threads=counts[0], input_shapes=every[0] if len(every) == 1 else None)
    return [model for model in models for _ in counts], request, counts * len(models)


def measure_request(
    models: Sequence[Model],
    request: Request,
    output: StrPath | None = None,
    expected_yardstick_ms: float | None = None,
    on_progress: Callable[[float], None] | None = None,
    threads: Sequence[int] = (),
) -> list[Measurement | EdgemeterError]:
    """The models take turns, so that all see the same device. A bad one gives its error in its place.

    `threads` has a count for each model, in place of the request's.
    """
    duration_s = seconds(request.duration, "--duration")
    device = Device(request.device)
    graphs = request.graphs(models, output)
    readable = [graph for graph in graphs if isinstance(graph, Graph)]
    found: list[Measurement | EdgemeterError] = []
    try:
        if readable:
            with salvaging(output), device.connected(), as_files(request.inputs) as files:
                every = zip(graphs, threads or [request.threads] * len(graphs), strict=True)
                keys = [(graph.format, count) for graph, count in every if isinstance(graph, Graph)]
                targets = {key: replace(request, threads=key[1]).target(device, key[0]) for key in set(keys)}
                settings = files, request.seed, request.pace_ms, request.profile, request.tokens, request.sustain_s
                plans = list(map(request.parts, readable))
                jobs = [
                    Job(step.graph if step.name == WHOLE else with_file(step.graph), targets[key], *settings)
                    for key, plan in zip(keys, plans, strict=True)
                    for step in plan
                ]
                jobs[0].target.occupy()
                time = partial(
                    measure_on_device,
                    seconds=duration_s,
                    expected_yardstick_ms=expected_yardstick_ms,
                    on_progress=on_progress,
                )
                compiles = jobs[0].target.runtime.tuned_delegate
                timed = iter(measure_compiled(jobs, request.tune_trials, time) if compiles else time(jobs))
                found = [
                    _whole(graph, plan, [next(timed) for _ in plan], request)
                    for graph, plan in zip(readable, plans, strict=True)
                ]
    except UsageError:
        raise
    except EdgemeterError as error:
        found = [error] * len(readable)
    measured = (with_budget(x, request.budget) if isinstance(x, Measurement) else x for x in found)
    results = [next(measured) if isinstance(graph, Graph) else graph for graph in graphs]
    save_measurements(output, results)
    return results


def _whole(
    graph: Graph, plan: Sequence[Step], results: Sequence[Measurement | EdgemeterError], request: Request
) -> Measurement | EdgemeterError:
    parts = []
    for step, result in zip(plan, results, strict=True):
        if isinstance(result, EdgemeterError):
            return result
        parts.append(Part(step.name, step.calls, result, step.model))
    found = parts[0].found
    if plan[0].name != WHOLE:
        found = of_reply(request.tokens_of(graph), parts, sum(step.calls for step in plan if step.name == DECODE))
    audio_s = request.audio.seconds_of(graph) if plan[0].name == WHOLE else request.audio.seconds
    return msgspec.structs.replace(found, **audio_fields(found.latency_ms, audio_s))
