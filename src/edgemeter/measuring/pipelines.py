"""Measuring a job of several models. Each is timed as it would be alone, and the times are added."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from edgemeter.formats.sweeps import listed, points
from edgemeter.graph.model import Graph
from edgemeter.measuring.request import Request, measure_request
from edgemeter.records.errors import EdgemeterError, UsageError
from edgemeter.records.files import StrPath, check_output
from edgemeter.records.pipeline import Step, check_unswept, distinct_names
from edgemeter.records.results.measurement import Measurement, Part, of_parts, save_measurements, with_budget
from edgemeter.records.results.steps import StepTime, audio_fields
from edgemeter.runtimes.inputs import named_inputs
from edgemeter.runtimes.loading import shapes_of_step
from edgemeter.runtimes.replies import shared_with, writes_tokens

_FOR_TOKENS = ("prompt_tokens", "new_tokens", "context", "cache_type", "flash_attention")
_OF_ONE_MODEL = """
sha256 model_bytes parameters signature input_shapes load_ms delegation compilation runs warmup_mean_ms
prompt_tokens new_tokens cached_tokens first_token_ms prefill_tokens_per_s decode_tokens_per_s
"""


class MeasuredPipeline:
    """Its models are read once, and may be measured again and again."""

    def __init__(self, steps: Sequence[Step], request: Request) -> None:
        if request.sustain is not None or request.profile or request.inputs or request.min_tokens_per_s:
            cause = "--sustain, --profile, --min-tokens-per-s and an --input of no step are each for one model"
            raise UsageError("--pipeline", cause, "Leave them out, and give inputs as --input STEP:NAME=FILE.npy")
        request.budget.checked()  # no step has the budget, so none checks it
        self._steps, self._request = steps, request
        self._requests = [_own(step, request) for step in steps]
        self.graphs: list[Graph] = [own.graph(step.model) for step, own in zip(steps, self._requests, strict=True)]

    def measure(self, on_progress: Callable[[float], None] | None = None) -> Measurement:
        parts = self._parts(on_progress)
        whole = of_parts(parts)
        made_s = next((x.found.audio_seconds * x.calls for x in parts if x.found.audio_seconds), None)
        fields: dict[str, Any] = dict.fromkeys(_OF_ONE_MODEL.split())
        found = msgspec.structs.replace(
            whole,
            model=" + ".join(part.name for part in parts),
            dims={},
            steps=tuple(
                StepTime(name, calls, calls * (found.latency_ms or 0), found.setup.delegate)
                for name, calls, found, _ in parts
            ),
            **fields | audio_fields(whole.latency_ms, self._request.audio.seconds or made_s),
        )
        return with_budget(found, self._request.budget)

    def _parts(self, on_progress: Callable[[float], None] | None) -> list[Part]:
        """Steps with the same settings take turns."""
        read = [replace(own, input_shapes=None) for own in self._requests]
        results: dict[int, Measurement | EdgemeterError] = {}
        for place, own in enumerate(read):
            if place not in results:
                alike = [
                    i
                    for i, other in enumerate(read)
                    if i == place or (not (own.inputs or other.inputs) and other == own)
                ]
                measured = measure_request([self.graphs[i] for i in alike], own, on_progress=on_progress)
                results.update(zip(alike, measured, strict=True))
        parts = []
        for place, name in enumerate(distinct_names(graph.name for graph in self.graphs)):
            if isinstance(found := results[place], EdgemeterError):
                raise found
            parts.append(Part(name, self._steps[place].calls, found, name))
        return parts


def measure_steps(
    steps: Sequence[Step], output: StrPath | None, on_progress: Callable[[float], None] | None, **arguments: Any
) -> Measurement:
    """`arguments` are those of `measure`."""
    dims, threads = arguments.pop("dims", None), arguments.pop("threads", None)
    arguments["inputs"] = named_inputs(arguments.get("inputs"))
    request = Request(**{name: value for name, value in arguments.items() if value is not None})
    every, counts = points(request.input_shapes, dims), listed("--threads", threads or 1)
    check_unswept(len(every) * len(counts) > 1)
    pipeline = MeasuredPipeline(steps, replace(request, input_shapes=every[0], threads=counts[0]))
    if output is not None:
        inputs = (each for step in steps for each in named_inputs(step.inputs).values() if isinstance(each, str))
        check_output(output, [*inputs, *(path for graph in pipeline.graphs for path in graph.source_files())])
    found = pipeline.measure(on_progress)
    save_measurements(output, [found])
    return found


def _own(step: Step, request: Request) -> Request:
    shapes = shapes_of_step(step, shared_with(step.model, request.input_shapes))
    cleared: dict[str, Any] = dict.fromkeys(("max_ms", "min_fps", "max_mb", "percentile"))
    if not writes_tokens(step.model, shapes):
        cleared |= dict.fromkeys(_FOR_TOKENS)
    delegate = step.unit or request.delegate
    return replace(request, input_shapes=shapes, inputs=named_inputs(step.inputs), delegate=delegate, **cleared)
