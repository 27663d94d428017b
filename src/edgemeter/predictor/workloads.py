"""What is predicted: named steps with counts of calls. And the prediction of the whole, from those of its steps."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from edgemeter.formats.network.layers import Layers
from edgemeter.graph.workload import Step
from edgemeter.predictor.prediction import KernelCost, Prediction
from edgemeter.records.doubts import Doubt, gravest_of_each_code, of_kind, worth_a_warning
from edgemeter.records.quantities import MB, QUANTITIES, added
from edgemeter.records.results.steps import step_times
from edgemeter.records.setup import Setup
from edgemeter.records.tokens import Tokens

_DURING = {"prefill": "in reading the prompt", "decode": "in generating"}
_DOUBTED_TIMES = ("ms", "least_ms", "most_ms")


class Reply(NamedTuple):
    """What a language model is asked for."""

    tokens: Tokens
    curve: Sequence[Step]  # of decoding at several contexts, each of which stands in place of its `calls`
    longest_context: int | None  # that the model was made for
    path: str | None = None  # of the model's file


class Workload(msgspec.Struct, frozen=True, gc=False):
    name: str
    steps: Sequence[Step] | Layers  # a described network is one step, whose Graph is made only if it is needed
    reply: Reply | None = None
    is_held: bool = False  # the caller keeps the model, so its kernels can be listed later at no cost in memory
    audio_s: float | None = None  # that it hears or makes


class Priced(NamedTuple):
    step: Step
    prediction: Prediction  # of one call


def summed(steps: Sequence[Priced]) -> dict[str, Any]:
    """The fields of a prediction that hold each quantity."""
    fields: dict[str, Any] = {}
    for quantity in QUANTITIES:
        models = {step.model: None for step, _ in steps} if quantity.is_peak else {None: None}
        parts = ([(quantity.of(own), x.calls) for x, own in steps if model in (None, x.model)] for model in models)
        fields |= quantity.fields(added([(quantity.total(part), 1) for part in parts]))
    return fields


def combined(steps: Sequence[Priced], more_doubts: Sequence[Doubt] = ()) -> Prediction:
    figures = summed(steps)
    kernels: dict[tuple[str, str, str], KernelCost] = {}
    for step, own in steps:
        for cost in own.kernels:
            earlier = kernels.get(key := (step.model, cost.name, cost.op)) or KernelCost("", "", 0)
            macs = (earlier.macs or 0) + (cost.macs or 0) * step.calls
            kernels[key] = replace(cost, latency_ms=earlier.latency_ms + cost.latency_ms * step.calls, macs=macs)
    unsupported = {op: None for _, own in steps for op in own.unsupported}
    untimed_ms = sum((own.untimed_share or 0) * own.latency_ms * step.calls for step, own in steps)
    largest = max((own for _, own in steps), key=lambda own: own.memory_mb or 0)
    doubts = [*_doubts_of_whole(largest, steps), *more_doubts]
    if len({step.model for step, _ in steps}) > 1 and not of_kind("certain", doubts):
        doubts += _past_ram(largest.setup, figures, largest.runtime_memory_mb or 0)
    notable = worth_a_warning(doubts, figures["latency_ms"])
    for name in dict.fromkeys(step.name for step, _ in steps):
        named = [step for step in steps if step.step.name == name]
        doubts += (own_doubts := _doubts_of_steps(named))
        notable += worth_a_warning(own_doubts, summed(named)["latency_ms"])
    warned = [doubt for doubt in notable if doubt.kind != "bounded"]
    warned += gravest_of_each_code(of_kind("bounded", notable))
    notes = {note: None for _, own in steps for note in _notes(own)}
    return replace(
        largest,
        lower_bound=bool(unsupported),
        unsupported=tuple(unsupported),
        kernels=tuple(kernels.values()),
        warnings=(*notes, *(doubt.message for doubt in warned)),
        doubts=tuple(doubts),
        steps=step_times((step.name, step.calls, own.latency_ms) for step, own in steps),
        fps=1000 / figures["latency_ms"],
        untimed_share=min(untimed_ms / figures["latency_ms"], 1.0),
        **figures,
    )


def _past_ram(setup: Setup, figures: Mapping[str, Any], runtime_mb: float) -> Iterator[Doubt]:
    """Of models that are held together, by one runtime."""
    ram_mb = (setup.ram_bytes or math.inf) / MB
    if figures["memory_mb"] and (needed_mb := figures["memory_mb"] + runtime_mb) > ram_mb:
        message = f"its models need {needed_mb:,.0f} MB together, and the device has {ram_mb:,.0f} MB of RAM"
        is_certain = figures["memory_low_mb"] + runtime_mb > ram_mb
        yield Doubt("over_ram", message, "certain") if is_certain else Doubt("near_ram", message, "unbounded")


def _is_of_a_step(doubt: Doubt) -> bool:
    return doubt.kind == "bounded" or doubt.ms is not None


def _doubts_of_steps(steps: Sequence[Priced]) -> list[Doubt]:
    """Of steps with one name, each summed over them. The costliest step gives the words."""
    totals: dict[tuple[str, str], Doubt] = {}
    for step, own in sorted(steps, key=lambda each: -each.prediction.latency_ms * each.step.calls):
        for doubt in filter(_is_of_a_step, own.doubts):
            start = None if doubt.ms is None else 0.0
            message = f"{_DURING.get(step.name, f'in {step.name}')}, {doubt.message}"
            blank = replace(doubt, message=message, phase=step.name, ms=start, least_ms=start, most_ms=start)
            earlier = totals.setdefault((doubt.code, doubt.subject), blank)
            if doubt.ms is not None and earlier.ms is not None:
                times = {name: getattr(earlier, name) + getattr(doubt, name) * step.calls for name in _DOUBTED_TIMES}
                totals[doubt.code, doubt.subject] = replace(earlier, **times)
    return list(totals.values())


def _doubts_of_whole(largest: Prediction, steps: Sequence[Priced]) -> list[Doubt]:
    """Once each. The step with the most memory speaks for the RAM."""
    by_code: dict[str, Doubt] = {}
    for prediction in (largest, *(own for _, own in steps)):
        for doubt in prediction.doubts:
            if not _is_of_a_step(doubt):
                by_code.setdefault(doubt.code, doubt)
    if "over_ram" in by_code:
        by_code.pop("near_ram", None)
    return list(by_code.values())


def _notes(prediction: Prediction) -> list[str]:
    """Its warnings that are no doubt's."""
    messages = {doubt.message for doubt in prediction.doubts}
    return [warning for warning in prediction.warnings if warning not in messages]
