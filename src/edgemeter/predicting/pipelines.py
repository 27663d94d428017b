"""The prediction of a job of several models, from those of its steps."""

import math
from collections.abc import Sequence
from typing import NamedTuple, get_args

from msgspec.structs import replace

from edgemeter.graph import workload
from edgemeter.graph.model import Graph
from edgemeter.predicting.answers import load_for
from edgemeter.predicting.options import PredictOptions
from edgemeter.predictor.prediction import Basis, KernelCost, Prediction, judged
from edgemeter.predictor.workloads import Priced, combined
from edgemeter.records.budget import NO_BUDGET
from edgemeter.records.errors import UsageError
from edgemeter.records.pipeline import Step, distinct_names
from edgemeter.records.quantities import QUANTITIES
from edgemeter.records.results.steps import StepTime, audio_fields
from edgemeter.runtimes.loading import shapes_of_step
from edgemeter.runtimes.replies import shared_with, writes_tokens

# Of two models' errors on one device. Part of each is the device's own, and part is the model's.
_CORRELATION = 0.5
_OF_A_STEP = (
    *("model", "predictor", "setup", "lower_bound", "unsupported", "warnings", "doubts", "untimed_share"),
    *("precision", "basis", "energy_includes", *(key for quantity in QUANTITIES for key in quantity.keys)),
)


class Stage(NamedTuple):
    """A step that has been read."""

    name: str
    graph: Graph
    step: Step
    options: PredictOptions  # that it is predicted with


def stages_of(steps: Sequence[Step], options: PredictOptions) -> list[Stage]:
    """The options for tokens are for the steps that write them."""
    if options.budget.min_tokens_per_s is not None:
        raise UsageError("--min-tokens-per-s", "it is a limit for one language model", "Give the pipeline --max-ms")
    loaded = []
    for step in steps:
        own = options._replace(shapes=shapes_of_step(step, shared_with(step.model, options.shapes)), budget=NO_BUDGET)
        if not writes_tokens(step.model, own.shapes):
            own = own._replace(tokens=None, weights=None)
        loaded.append((load_for(step.model, own), step, own.once_loaded()))
    names = distinct_names(graph.name for graph, _, _ in loaded)
    return [Stage(name, *each) for name, each in zip(names, loaded, strict=True)]


def joined(stages: Sequence[Stage], parts: Sequence[Prediction], options: PredictOptions) -> Prediction:
    """With the verdict on the whole."""
    priced = [
        Priced(workload.Step(f"step {place}", stage.graph, stage.step.calls, stage.name), _as_step(place, part))
        for place, (stage, part) in enumerate(zip(stages, parts, strict=True), 1)
    ]
    whole = combined(priced)
    calls = [stage.step.calls for stage in stages]
    audio_s = options.audio.seconds or next(
        (x.audio_seconds * n for x, n in zip(parts, calls, strict=True) if x.audio_seconds), None
    )
    found = replace(
        whole,
        model=" + ".join(stage.name for stage in stages),
        predictor=" + ".join(dict.fromkeys(part.predictor for part in parts)),
        basis=max((part.basis for part in parts), key=get_args(Basis).index),
        low_ms=whole.latency_ms - _reach(parts, calls, is_up=False),
        high_ms=whole.latency_ms + _reach(parts, calls, is_up=True),
        steps=tuple(
            StepTime(stage.name, count, count * part.latency_ms, part.predictor)
            for stage, part, count in zip(stages, parts, calls, strict=True)
        ),
        **audio_fields(whole.latency_ms, audio_s),
    )
    return judged(found, options.budget)


def _as_step(place: int, part: Prediction) -> Prediction:
    """Without what describes one model alone. Its kernels are named by its place, so that two pipelines' pair up."""

    def placed(cost: KernelCost) -> KernelCost:
        return replace(cost, name=f"{place}:{cost.name}", module=f"step {place}.{cost.module}".rstrip("."))

    fields = {name: getattr(part, name) for name in _OF_A_STEP}
    return Prediction(**fields, kernels=tuple(map(placed, part.kernels)), free={})


def _reach(parts: Sequence[Prediction], calls: Sequence[int], *, is_up: bool) -> float:
    """From the total to one end of its interval. The bounds of doubts are worst cases, and simply add up."""
    errors, bounds = [], 0.0
    for part, count in zip(parts, calls, strict=True):
        whole = part.high_ms - part.latency_ms if is_up else part.latency_ms - part.low_ms
        bound = min(sum(doubt.rise_ms if is_up else doubt.fall_ms for doubt in part.doubts), whole)
        errors.append(count * (whole - bound))
        bounds += count * bound
    return bounds + math.sqrt(_CORRELATION * sum(errors) ** 2 + (1 - _CORRELATION) * math.hypot(*errors) ** 2)
