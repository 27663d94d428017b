"""One batch of models on several predictors, with each model read once."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from edgemeter.formats.input_shapes import InputShapes
from edgemeter.formats.language.sizes import recipe_named
from edgemeter.formats.nn_meter.json_lines import Line
from edgemeter.formats.reading import read_ir_named
from edgemeter.graph.model import Graph
from edgemeter.lowering.quantizers import PRECISIONS
from edgemeter.predictor.engine import Engine, Outcome, lower_for
from edgemeter.predictor.file import ANY_FORMAT
from edgemeter.predictor.replies import Priced, bandwidth, reply
from edgemeter.records.collecting import collector_paused
from edgemeter.records.errors import EdgemeterError, UsageError
from edgemeter.records.tokens import Tokens
from edgemeter.runtimes.loading import load_graph
from edgemeter.runtimes.replies import Step, load_for_tokens, longest_context, steps, tokens_for, with_weights

Answer = tuple[str, list[Outcome] | EdgemeterError]  # a model's name; each predictor's outcome, or why it can't be read

_PLOTTED_CONTEXT = 4096


class PredictOptions(NamedTuple):
    """The options of a prediction. The keys of `costs` are in lower case."""

    shapes: InputShapes
    signature: str | None
    costs: dict[str, float]
    precision: str | None
    tokens: Tokens | None = None  # None: only a model that can be nothing else is taken for a language model
    weights: str | None = None

    @staticmethod
    def of(
        shapes: InputShapes | None,
        signature: str | None,
        op_costs: Mapping[str, float] | None,
        precision: str | None = None,
        tokens: Tokens | None = None,
        weights: str | None = None,
    ) -> "PredictOptions":
        if precision is not None and precision not in PRECISIONS:
            raise UsageError("--precision", f"{precision!r} is not a precision", f"Use one of {', '.join(PRECISIONS)}")
        try:
            costs = {name.lower(): float(ms) for name, ms in (op_costs or {}).items()}
        except (AttributeError, TypeError, ValueError) as error:
            raise UsageError("op_costs", "it is not names with numbers", 'Write it as {"MyOp": 0.4}') from error
        if not all(0 <= ms < math.inf for ms in costs.values()):
            raise UsageError("--op-cost", "a cost is negative or not finite", "Give milliseconds")
        return PredictOptions(shapes or {}, signature, costs, precision, tokens, weights and recipe_named(weights))


def load_for(model: Any, options: PredictOptions) -> Graph:
    """A model, or a line of JSON Lines."""
    if isinstance(model, Line):
        return read_ir_named(*model.named_ir(), options.shapes, options.signature)
    graph = (load_for_tokens if options.tokens else load_graph)(model, options.shapes, options.signature)
    if graph.decoder and options.precision:
        raise EdgemeterError(graph.name, "--precision is for models that state their ops", "Use --weights")
    return with_weights(graph, options.weights) if options.weights else graph


class _Reply(NamedTuple):
    name: str
    tokens: Tokens
    steps: list[Step]
    curve: list[Step]  # of decoding, with the tokens in the cache for its times
    longest_context: int | None


def _open(model: Any, options: PredictOptions) -> Graph | _Reply:
    graph = load_for(model, options)
    if not (graph.decoder or options.tokens):
        return graph
    tokens = tokens_for(graph, options.tokens)
    contexts = [round(max(tokens.room, _PLOTTED_CONTEXT) * share) - 1 for share in (1 / 16, 1 / 4, 1)]
    generates = graph.decoder and not graph.decoder.embeds
    curve = [steps(graph, Tokens(0, 1, 0, each))[0]._replace(times=each + 1) for each in contexts if generates]
    parts = steps(graph, tokens)
    return _Reply(graph.name, tokens, parts, curve, longest_context(graph, parts))


def _predict(engine: Engine, opened: Sequence[Any], *pricing: Any) -> list[Outcome]:
    plain = iter(engine.predict([each for each in opened if not isinstance(each, _Reply)], *pricing))
    return [_predict_reply(engine, each, *pricing) if isinstance(each, _Reply) else next(plain) for each in opened]


def _predict_reply(engine: Engine, wanted: _Reply, *pricing: Any) -> Outcome:
    every, priced = wanted.steps + wanted.curve, []
    for step, found in zip(every, engine.predict([step.graph for step in every], *pricing), strict=True):
        if isinstance(found, EdgemeterError):
            return found
        priced.append(Priced(*step, found))
    count = len(wanted.steps)
    # A table of CNNs does not show how fast its device reads weights.
    bytes_per_ms = 0.0 if engine.stored.model_format == ANY_FORMAT else bandwidth(engine.cost_models)
    return reply(priced[:count], priced[count:], wanted.tokens, wanted.longest_context, bytes_per_ms)


@collector_paused()
def answer(engines: Sequence[Engine], models: Sequence[Any], predict_options: PredictOptions) -> list[Answer]:
    opened: list[Any] = []
    for model in models:
        try:
            opened.append(model if isinstance(model, EdgemeterError) else _open(model, predict_options))
        except EdgemeterError as error:
            opened.append(error)
    pricing = predict_options.costs, predict_options.precision, cache(lower_for) if len(engines) > 1 else None
    outcomes = zip(*(_predict(engine, opened, *pricing) for engine in engines), strict=True)
    return [
        (each.name, list(found)) if isinstance(each, Graph | _Reply) else (_name(model, each), each)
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
