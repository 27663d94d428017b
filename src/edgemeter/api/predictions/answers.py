"""One batch of models on several predictors, with each model read once."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from edgemeter.formats.input_shapes import InputShapes
from edgemeter.formats.nn_meter.json_lines import Line
from edgemeter.formats.reading import read_ir_named
from edgemeter.graph.model import Graph
from edgemeter.lowering.quantizers import PRECISIONS
from edgemeter.predictor.engine import Engine, Outcome, lower_for
from edgemeter.records.collecting import collector_paused
from edgemeter.records.errors import EdgemeterError, UsageError
from edgemeter.runtimes.loading import load_graph

Answer = tuple[str, list[Outcome] | EdgemeterError]  # a model's name; each predictor's outcome, or why it can't be read


class PredictOptions(NamedTuple):
    """The options of a prediction. The keys of `costs` are in lower case."""

    shapes: InputShapes
    signature: str | None
    costs: dict[str, float]
    precision: str | None

    @staticmethod
    def of(
        shapes: InputShapes | None,
        signature: str | None,
        op_costs: Mapping[str, float] | None,
        precision: str | None = None,
    ) -> "PredictOptions":
        if precision is not None and precision not in PRECISIONS:
            raise UsageError("--precision", f"{precision!r} is not a precision", f"Use one of {', '.join(PRECISIONS)}")
        try:
            costs = {name.lower(): float(ms) for name, ms in (op_costs or {}).items()}
        except (AttributeError, TypeError, ValueError) as error:
            raise UsageError("op_costs", "it is not names with numbers", 'Write it as {"MyOp": 0.4}') from error
        if not all(0 <= ms < math.inf for ms in costs.values()):
            raise UsageError("--op-cost", "a cost is negative or not finite", "Give milliseconds")
        return PredictOptions(shapes or {}, signature, costs, precision)


def _load(model: Any, options: PredictOptions) -> Graph:
    """A model, or a line of JSON Lines."""
    if isinstance(model, Line):
        return read_ir_named(*model.named_ir(), options.shapes, options.signature)
    return load_graph(model, options.shapes, options.signature)


@collector_paused()
def answer(engines: Sequence[Engine], models: Sequence[Any], predict_options: PredictOptions) -> list[Answer]:
    opened: list[Any] = []
    for model in models:
        try:
            opened.append(model if isinstance(model, EdgemeterError) else _load(model, predict_options))
        except EdgemeterError as error:
            opened.append(error)
    pricing = predict_options.costs, predict_options.precision, cache(lower_for) if len(engines) > 1 else None
    outcomes = zip(*(engine.predict(opened, *pricing) for engine in engines), strict=True)
    return [
        (each.name, list(found)) if isinstance(each, Graph) else (_name(model, each), each)
        for model, each, found in zip(models, opened, outcomes, strict=True)
    ]


def _name(model: Any, error: EdgemeterError) -> str:
    if isinstance(model, Line):
        with suppress(EdgemeterError):
            return model.entry().name
    return os.fspath(model) if isinstance(model, str | os.PathLike) else error.subject


def only(answer: Answer) -> Outcome:
    """Of a stream with one predictor."""
    return answer[1] if isinstance(answer[1], EdgemeterError) else answer[1][0]
