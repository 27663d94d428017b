"""One batch of models on several predictors, with each model read once."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from edgemeter.formats.nn_meter.json_lines import Line
from edgemeter.graph.model import Graph
from edgemeter.predictor.engine import Engine, Outcome, PredictOptions, load_model
from edgemeter.records.collecting import collector_paused
from edgemeter.records.errors import EdgemeterError

Answer = tuple[str, list[Outcome] | EdgemeterError]  # a model's name; each predictor's outcome, or why it can't be read


@collector_paused()
def answer(engines: Sequence[Engine], models: Sequence[Any], predict_options: PredictOptions) -> list[Answer]:
    opened: list[Any] = []
    for model in models:
        try:
            opened.append(model if isinstance(model, EdgemeterError) else load_model(model, predict_options))
        except EdgemeterError as error:
            opened.append(error)
    outcomes = zip(*(engine.predict(opened, predict_options) for engine in engines), strict=True)
    return [
        (each.name, list(found)) if isinstance(each, Graph) else (_name(model, each), each)
        for model, each, found in zip(models, opened, outcomes, strict=True)
    ]


def _name(model: Any, error: EdgemeterError) -> str:
    if isinstance(model, Line):
        with suppress(EdgemeterError):
            return model.entry().name
    return os.fspath(model) if isinstance(model, str | os.PathLike) else error.subject
