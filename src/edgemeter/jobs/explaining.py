"""Explaining one result, or the gap between two."""

import os
from collections.abc import Mapping, Sequence

import msgspec

from edgemeter.diagnosis import single
from edgemeter.diagnosis.layers import Result, layers_of
from edgemeter.diagnosis.pair import explain_pair, model_key, side_of
from edgemeter.diagnosis.predictions import explain_predictions
from edgemeter.diagnosis.setups import unknown_fields
from edgemeter.diagnosis.tables import explain_tables
from edgemeter.formats.denormals import denormal_weights
from edgemeter.formats.input_shapes import InputShapes, Reading
from edgemeter.formats.nn_meter.json_lines import holds_many
from edgemeter.formats.reading import read_model
from edgemeter.graph.model import Graph
from edgemeter.jobs.predicting import as_predictor
from edgemeter.jobs.results import Given, name_of, records_in
from edgemeter.measuring.references import conditions_of, graphs_in, was_measured
from edgemeter.predicting.predictor import Predictor, predict_as_measured
from edgemeter.predictor.catalogue import WEIGHS_OPS
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.errors import EdgemeterError, UsageError
from edgemeter.records.files import StrPath
from edgemeter.records.results.explanation import Explanation, Side, ranked
from edgemeter.records.results.measurement import Measurement, tokens_of
from edgemeter.runtimes.loading import Model, load_graph
from edgemeter.runtimes.replies import load_for_tokens

_AS_STORED = Reading()


def explain(
    a: Given | Model,
    b: Given | None,
    predictor: Predictor | StrPath | None = None,
    models_file: StrPath | None = None,
    reading: Reading = _AS_STORED,
) -> tuple[Explanation, list[Result], list[Result]]:
    """With the results of each side."""
    warnings: list[str] = []
    sources = [name_of(a, "A"), name_of(b, "B")] if b is not None else [name_of(a, "A")]
    second = _results(b, warnings) if b is not None else []
    if predictor is None:
        first = _results(a, warnings)  # type: ignore[arg-type]
    elif second:
        first = _predictions(as_predictor(predictor), a, second, *reading)
    else:
        raise UsageError("--predictor", "there is no measurement to compare with", "Give MODEL and then MEASUREMENT")
    if not second and len(first) == 2 and len({(each.model, each.new_tokens) for each in first}) == 1:
        first, second = first[:1], first[1:]  # two runs in one log
        sources = [f"{sources[0]}, run {number}" for number in (1, 2)]
    if second and min(len({each.model for each in side}) for side in (first, second)) == 1:
        first, second = _match(first, second, sources[0], warnings), _match(second, first, sources[1], warnings)

    for source, side in zip(sources, (first, second), strict=False):
        logged = [each for each in side if isinstance(each, Measurement) and each.tool and len(side) == 1]
        warnings += (f"{source}: {warning}" for each in logged for warning in each.warnings)
    if not second:
        found = _alone(sources[0], first)
    elif len(first) == len(second) == 1 and isinstance(first[0], Prediction) and isinstance(second[0], Prediction):
        found = explain_predictions(sources, first[0], second[0])
    elif len(first) == len(second) == 1:
        found = explain_pair(sources, first[0], second[0], [_denormals(first[0]), _denormals(second[0])])
    else:
        found = explain_tables(sources, first, second, lambda names: _op_shares(names, models_file))
    return msgspec.structs.replace(found, warnings=(*warnings, *found.warnings)), first, second


def _results(given: Given, warnings: list[str]) -> list[Result]:
    found = records_in(given, warnings)
    results = [each for each in found if isinstance(each, Measurement | Prediction)]
    if len(results) < len(found) or not all((each.latency_ms or 0) > 0 or _layer_ms(each) > 0 for each in results):
        fix = "Give a log, a measurement, a prediction or a table"
        raise EdgemeterError(name_of(given, "the result"), "it holds no latency to explain", fix)
    return results


def _layer_ms(result: Result) -> float:
    return sum(layer.latency_ms for layer in layers_of(result))


def _predictions(
    predictor: Predictor, model: Model, measured: list[Result], shapes: InputShapes | None, signature: str | None
) -> list[Result]:
    """A model is predicted at the shapes that it was measured at. Of JSON Lines, those that were measured are."""
    if not holds_many(model):
        known = measured[-1]
        is_of_one = len({each.model for each in measured}) == 1
        if is_of_one and isinstance(known, Measurement) and (known.tool or was_measured(model, known)):
            stated = conditions_of(known)
            shapes = shapes or stated[0]
            signature = signature or stated[1]
        if is_of_one and isinstance(known, Measurement) and tokens_of(known):
            return [predict_as_measured(predictor, load_for_tokens(model, shapes, signature), known)]
        return [predictor.predict(load_graph(model, shapes, signature))]
    wanted = {model_key(each.model) for each in measured}
    found = []
    for name, graph in graphs_in(model, shapes, signature):
        if isinstance(graph, EdgemeterError):
            raise graph
        found += [predictor.predict(graph)] if model_key(name) in wanted else []
    if not found:
        raise EdgemeterError(name_of(model, "models"), "none of its ids was measured", "Give both the same ids")
    return list(found)


def _match(own: list[Result], other: list[Result], source: str, warnings: list[str]) -> list[Result]:
    """The one result of this side to compare with the other side's one model."""
    if len({each.model for each in own}) > 1:
        own = [each for each in own if model_key(each.model) == model_key(other[0].model)]
        if not own:
            raise EdgemeterError(source, f"it has no row for {model_key(other[0].model)}", "Give both the same names")
    tokens = other[-1].prompt_tokens, other[-1].new_tokens
    own = [each for each in own if (each.prompt_tokens, each.new_tokens) == tokens] or own
    if len(own) > 1:
        warnings.append(f"{source} holds {len(own)} results for the model, and the last was used")
    return own[-1:]


def _alone(source: str, results: list[Result]) -> Explanation:
    first = results[0]
    findings = []
    is_of_one = len({result.model for result in results}) == 1
    for number, result in enumerate(results, 1):
        prefix = "" if len(results) == 1 else f"run {number} ({result.setup}): " if is_of_one else f"{result.model}: "
        findings += [
            msgspec.structs.replace(each, evidence=prefix + each.evidence) for each in single.findings_in(result)
        ]
    statistic = first.statistic if isinstance(first, Measurement) else "prediction"
    side = side_of(source, first, (first.latency_ms, statistic))
    return Explanation(
        ratio=None,
        findings=ranked(findings),
        a=side if len(results) == 1 else Side(source, "table", None, None, None, first.setup),
        unknown={"a": unknown_fields(first)},
    )


def _denormals(result: Result) -> list[str] | None:
    """None unless the very file that was measured is here."""
    try:
        if isinstance(result, Measurement) and was_measured(result.model, result):
            return denormal_weights(read_model(result.model, result.input_shapes, result.signature))
    except EdgemeterError:
        pass
    return None


def _op_shares(names: Sequence[str], models_file: StrPath | None) -> Mapping[str, Mapping[str, float]]:
    """Of the models that can be read."""
    from edgemeter.predicting.predictor import op_shares

    predictor = Predictor.load(WEIGHS_OPS)
    wanted = set(names)
    found = {}
    for source in [models_file] if models_file else filter(os.path.isfile, names):
        for name, graph in graphs_in(source, None, None):
            if name in wanted and isinstance(graph, Graph):
                found[name] = op_shares(predictor, graph)
    return found
