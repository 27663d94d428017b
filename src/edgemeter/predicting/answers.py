"""One batch of models on several predictors, with each model read once."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from edgemeter.formats.input_shapes import InputShapes, arrays_of, with_arrays
from edgemeter.formats.network.network import Network, layers_of
from edgemeter.formats.nn_meter.json_lines import Line
from edgemeter.formats.reading import read_ir_named
from edgemeter.formats.sweeps import at_each
from edgemeter.graph.model import Graph
from edgemeter.graph.workload import WHOLE, Step
from edgemeter.predicting.options import PredictOptions
from edgemeter.predictor.engine import Engine, Outcome, Pricing
from edgemeter.predictor.lowering import lower_for
from edgemeter.predictor.prediction import judged
from edgemeter.predictor.workloads import Reply, Workload
from edgemeter.records.budget import NO_BUDGET
from edgemeter.records.collecting import collector_paused
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.tokens import Tokens
from edgemeter.runtimes.loading import load_graph
from edgemeter.runtimes.replies import load_job, longest_context, steps, tokens_for, with_weights

Answer = tuple[str, list[Outcome] | EdgemeterError]  # a model's name; each predictor's outcome, or why it can't be read

_PLOTTED_CONTEXT = 4096


def load_for(model: Any, options: PredictOptions) -> Graph:
    """A model, or a line of JSON Lines."""
    if isinstance(model, Line):
        return _resized(read_ir_named(*model.named_ir(), options.shapes, options.signature), options.resize)
    reading = model, options.shapes, options.signature
    graph = load_job(*reading, has_tokens=bool(options.tokens)) or load_graph(*reading)
    if graph.decoder and options.precision:
        raise EdgemeterError(graph.name, "--precision is for models that state their ops", "Use --weights")
    return _resized(with_weights(graph, options.weights) if options.weights else graph, options.resize)


def _resized(graph: Graph, lengths: tuple[int, ...]) -> Graph:
    if not lengths:
        return graph
    from edgemeter.editing.editor import at_lengths

    return at_lengths(graph, lengths)


def swept(models: Iterable[Any], points: Sequence[InputShapes], options: PredictOptions) -> Iterator[Any]:
    """Each model's Graph at each of the shapes, or an error in its place."""
    fed = [with_arrays(each, arrays_of(options.shapes)) or {} for each in points]
    for model in models:
        yield from at_each(model, fed, lambda each, shapes: load_for(each, options._replace(shapes=shapes)))


def workload_of(model: Any, options: PredictOptions) -> Workload:
    is_as_described = not (options.shapes or options.signature is not None or options.tokens or options.weights)
    if isinstance(model, Network) and is_as_described and not options.resize:
        return Workload(model.name, layers_of(model), None, True, options.audio.seconds)
    graph = load_for(model, options)
    if not (graph.decoder or graph.encoder_decoder or options.tokens):
        return Workload(graph.name, [Step(WHOLE, graph)], None, graph is model, options.audio.seconds_of(graph))
    tokens = tokens_for(graph, options.tokens, options.audio.seconds)
    curve = []
    if graph.decoder and not graph.decoder.embeds:
        contexts = (round(max(tokens.room, _PLOTTED_CONTEXT) * share) for share in (1 / 16, 1 / 4, 1))
        curve = [
            steps(graph, Tokens(0, 1, 0, context - 1, tokens.cache))[0]._replace(calls=context) for context in contexts
        ]
    parts = steps(graph, tokens)
    return Workload(
        graph.name, parts, Reply(tokens, curve, longest_context(graph, parts), graph.path), False, options.audio.seconds
    )


def answer(engines: Sequence[Engine], models: Sequence[Any], options: PredictOptions) -> list[Answer]:
    """Every prediction comes through here."""
    with collector_paused():
        workloads: list[Workload | EdgemeterError] = []
        for model in models:
            try:
                workloads.append(model if isinstance(model, EdgemeterError) else workload_of(model, options))
            except EdgemeterError as error:
                workloads.append(error)
        pricing = Pricing(options.costs, options.precision, cache(lower_for) if len(engines) > 1 else lower_for)
        by_engine = [engine.predict(workloads, pricing) for engine in engines]
        answers: list[Answer] = []
        for model, workload, *outcomes in zip(models, workloads, *by_engine, strict=True):
            if isinstance(workload, EdgemeterError):
                answers.append((_name(model, workload), workload))
                continue
            if options.budget != NO_BUDGET:
                outcomes = [x if isinstance(x, EdgemeterError) else judged(x, options.budget) for x in outcomes]
            answers.append((workload.name, outcomes))
        return answers


def _name(model: Any, error: EdgemeterError) -> str:
    if isinstance(model, Line):
        with suppress(EdgemeterError):
            return model.entry().name
    return os.fspath(model) if isinstance(model, str | os.PathLike) else error.subject


def only(answer: Answer) -> Outcome:
    """Of a stream with one predictor."""
    return answer[1] if isinstance(answer[1], EdgemeterError) else answer[1][0]
