"""`predict --on`."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import click

from edgemeter.cli.output import Output
from edgemeter.formats.input_shapes import InputShapes
from edgemeter.jobs.by_device import DeviceAnswer, answered, answers_on, unanswered
from edgemeter.predicting.answers import swept
from edgemeter.predicting.by_device import devices_named
from edgemeter.predicting.options import PredictOptions
from edgemeter.predicting.streaming import each_model
from edgemeter.records.errors import EdgemeterError
from edgemeter.reports.by_device import device_lines


def predict_on(
    on: Sequence[str], models: Iterable[Any], every: Sequence[InputShapes], options: PredictOptions, out: Output
) -> int:
    devices = devices_named(on)
    click.get_current_context().with_resource(out.grouping())
    for graph in _graphs(models, every, options, out):
        with out.guarding(graph.name):
            show_devices(graph.name, answers_on(graph, devices, options), out)
    return out.status


def _graphs(models: Iterable[Any], every: Sequence[InputShapes], options: PredictOptions, out: Output) -> Iterator[Any]:
    for model in each_model(list(models)):
        for graph in [model] if isinstance(model, EdgemeterError) else swept([model], every, options):
            if isinstance(graph, EdgemeterError):
                out.error(graph.subject, graph)
            else:
                yield graph


def show_devices(model: str, found: list[DeviceAnswer], out: Output) -> None:
    """A device meets the budget if its best unit does."""
    for each in answered(found):
        for prediction in each.standalone():
            out.result(prediction, list)
        best = each.predictions[0]
        subject = f"{model} on {best.predictor}"
        out.warn(subject, best.warnings)
        out.gate(subject, best.verdict, best.verdict_reason)
    if not out.as_json:
        out.result({}, partial(device_lines, model, [(each.hardware, each.predictions, each.gaps) for each in found]))
    for device, error in unanswered(found):
        out.error(model, error, device=device)
