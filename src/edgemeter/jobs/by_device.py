"""Predicting for devices, on every predictor of theirs that runs the model."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from edgemeter.formats.input_shapes import InputShapes
from edgemeter.graph.model import Graph
from edgemeter.predicting.answers import answer, load_for, swept
from edgemeter.predicting.by_device import AskedDevice, On, devices_named, preference
from edgemeter.predicting.options import PredictOptions
from edgemeter.predicting.predictor import Predictor, engine_of
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.errors import EdgemeterError, UsageError
from edgemeter.records.hardware import Hardware


class DeviceAnswer(NamedTuple):
    hardware: Hardware
    is_named: bool  # if not, a search found it, and it may go without an answer
    predictions: list[Prediction]  # the best first
    gaps: list[str]  # units and runtimes that the device has, and that no prediction stands for
    error: EdgemeterError | None = None  # why there is no prediction

    def standalone(self) -> list[Prediction]:
        """The predictions, for a reader who gets them one by one: each warns of the gaps."""
        gaps = [f"on {self.hardware.name}, {gap}" for gap in self.gaps]
        return [replace(each, warnings=(*each.warnings, *gaps)) for each in self.predictions]


def answers_on(graph: Graph, devices: Sequence[AskedDevice], options: PredictOptions) -> list[DeviceAnswer]:
    chosen = [device.running(graph) for device in devices]
    engines = [engine_of(each) for own in chosen for each in own]
    loaded = options.once_loaded()
    [(_, outcomes)] = answer(engines, [graph], loaded)
    if isinstance(outcomes, EdgemeterError):
        raise outcomes
    in_turn = iter(outcomes)
    found = [
        _of_device(device, own, [next(in_turn) for _ in own] or [device.nothing_runs(graph)])
        for device, own in zip(devices, chosen, strict=True)
    ]
    return in_order(found)


def in_order(found: Sequence[DeviceAnswer]) -> list[DeviceAnswer]:
    """By their best answers, with those that have none last."""
    ranked = sorted((each for each in found if each.predictions), key=lambda each: preference(each.predictions[0]))
    return ranked + [each for each in found if not each.predictions]


def _of_device(
    device: AskedDevice, predictors: list[Predictor], outcomes: list[Prediction | EdgemeterError]
) -> DeviceAnswer:
    hardware = device.hardware
    predictions = sorted((each for each in outcomes if isinstance(each, Prediction)), key=preference)
    if not predictions:
        return DeviceAnswer(
            hardware, device.is_named, [], [], next(e for e in outcomes if isinstance(e, EdgemeterError))
        )
    named = [replace(each, device=hardware.name) for each in predictions]
    return DeviceAnswer(hardware, device.is_named, named, device.gaps(predictors))


def answered(found: Sequence[DeviceAnswer]) -> list[DeviceAnswer]:
    """Those that have a prediction. If none has, the first one's error is raised."""
    if found[0].error:
        raise found[0].error
    return [each for each in found if each.predictions]


def unanswered(found: Sequence[DeviceAnswer]) -> list[tuple[str, EdgemeterError]]:
    """The devices that were named and have no prediction, each with the cause."""
    return [(each.hardware.name, each.error) for each in found if each.error and each.is_named]


def check_alone(**others: object) -> None:
    """`others` are the options that choose a predictor in another way."""
    for name, value in others.items():
        if value:
            raise UsageError("--on", "it chooses the predictors", f"Leave out --{name}")


def predictions_on(model: Any, on: On, every: Sequence[InputShapes], options: PredictOptions) -> Iterator[Prediction]:
    """At each of the shapes."""
    devices = devices_named(on)
    for graph in swept([model], every, options):
        if isinstance(graph, EdgemeterError):
            raise graph
        yield from predictions_in(answers_on(graph, devices, options))


def predictions_in(found: Sequence[DeviceAnswer]) -> list[Prediction]:
    for _, error in unanswered(found):
        raise error
    return [prediction for each in answered(found) for prediction in each.standalone()]


def best_predictor(model: Any, on: On, predictor: object, options: PredictOptions) -> Predictor:
    """Of one device, for a command that works with one predictor."""
    check_alone(predictor=predictor)
    device = one_device(on)
    best = answered(answers_on(load_for(model, options), [device], options))[0].predictions[0]
    return next(each for each in device.predictors if each.name == best.predictor)


def one_device(on: On) -> AskedDevice:
    devices = devices_named(on)
    if len(devices) > 1:
        raise UsageError("--on", f"it names {len(devices)} devices", f"Give one, such as {devices[0].hardware.name}")
    return devices[0]
