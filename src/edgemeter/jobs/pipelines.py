"""Predicting a pipeline, with a predictor or on devices."""

from collections.abc import Sequence

from msgspec.structs import replace

from edgemeter.jobs.by_device import DeviceAnswer, check_alone, in_order, one_device, predictions_in
from edgemeter.jobs.predicting import as_predictor, local_predictor
from edgemeter.predicting.by_device import AskedDevice, On, devices_named, preference
from edgemeter.predicting.options import PredictOptions
from edgemeter.predicting.pipelines import Stage, joined, stages_of
from edgemeter.predicting.predictor import Predictor, on_threads, predict_one
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.errors import EdgemeterError, UsageError
from edgemeter.records.files import StrPath
from edgemeter.records.pipeline import Step
from edgemeter.records.results.shown import Results
from edgemeter.records.runtimes import processor_of

_PROCESSORS = ("cpu", "gpu", "npu")


def predict_steps(
    steps: Sequence[Step],
    predictor: Predictor | StrPath | None,
    on: On | None,
    options: PredictOptions,
    threads: int | None,
) -> Prediction | Results[Prediction]:
    if on is None:
        return predict_best(stages_of(steps, options), predictor, None, options, threads)
    check_alone(predictor=predictor, threads=threads)
    devices = devices_named(on)
    return Results(predictions_in(pipeline_on(stages_of(steps, options), devices, options)))


def predict_best(
    stages: Sequence[Stage],
    predictor: Predictor | StrPath | None,
    on: On | None,
    options: PredictOptions,
    threads: int | None,
) -> Prediction:
    """With one predictor, or on one device."""
    if on is None:
        return predict_pipeline(stages, None if predictor is None else as_predictor(predictor), options, threads)
    check_alone(predictor=predictor, threads=threads)
    return predictions_in(pipeline_on(stages, [one_device(on)], options))[0]


def predict_pipeline(
    stages: Sequence[Stage], predictor: Predictor | None, options: PredictOptions, threads: int | None
) -> Prediction:
    """A step's `unit` names a predictor of its own. With none at all, each has this machine's for its format."""
    parts = []
    for stage in stages:
        if (unit := stage.step.unit) in _PROCESSORS:
            raise UsageError("--unit", f"{unit} is a unit of no named device", "Give --on too, or name a predictor")
        chosen = (
            as_predictor(unit)
            if unit
            else on_threads(predictor or local_predictor(stage.graph, threads=threads or 1), threads)
        )
        parts.append(predict_one(chosen, stage.graph, stage.options))
    return joined(stages, parts, options)


def pipeline_on(stages: Sequence[Stage], devices: Sequence[AskedDevice], options: PredictOptions) -> list[DeviceAnswer]:
    return in_order([_on_device(stages, device, options) for device in devices])


def _on_device(stages: Sequence[Stage], device: AskedDevice, options: PredictOptions) -> DeviceAnswer:
    """On each predictor that runs every step, and with each step on its own best."""
    hardware = device.hardware
    try:
        choices = [_choices(stage, device) for stage in stages]
    except EdgemeterError as error:
        return DeviceAnswer(hardware, device.is_named, [], [], error)
    plans = {(name,) * len(stages): None for name in choices[0] if all(name in own for own in choices)}
    plans[tuple(min(own.values(), key=preference).predictor for own in choices)] = None
    every = ([own[name] for own, name in zip(choices, plan, strict=True)] for plan in plans)
    found = [replace(joined(stages, parts, options), device=hardware.name) for parts in every]
    used = [each for each in device.predictors if any(each.name in own for own in choices)]
    gaps = [] if any(stage.step.unit for stage in stages) else device.gaps(used)
    return DeviceAnswer(hardware, device.is_named, sorted(found, key=preference), gaps)


def _choices(stage: Stage, device: AskedDevice) -> dict[str, Prediction]:
    if not (running := device.running(stage.graph)):
        raise device.nothing_runs(stage.graph)
    unit = stage.step.unit
    if not (chosen := [each for each in running if unit in (None, each.name, processor_of(each.setup))]):
        cause = f"no predictor for {unit} on {device.hardware.name} runs it"
        raise EdgemeterError(stage.name, cause, "Give its step another --unit")
    return {each.name: predict_one(each, stage.graph, stage.options) for each in chosen}
