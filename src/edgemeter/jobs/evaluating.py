"""Scoring a predictor against measurements."""

from collections.abc import Callable, Sequence
from statistics import median

import msgspec

from edgemeter.graph.model import Graph
from edgemeter.jobs.predicting import as_predictor
from edgemeter.measuring.references import Source, Tables
from edgemeter.measuring.request import Request, measure_request, request_like
from edgemeter.predicting.predictor import Predictor, on_threads, predict_as_measured, stored_of
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.errors import EdgemeterError, UsageError
from edgemeter.records.files import StrPath
from edgemeter.records.results.evaluation import Evaluation, Failure, Scored, score
from edgemeter.records.results.measurement import Measurement, warnings_about

_NOTABLE_DRIFT = 0.1
_SLOW_MEMORY = 1.25


def evaluate(
    predictor: Predictor | StrPath,
    sources: Sequence[Source],
    tables: Tables,
    request: Request,
    threads: int | None,
    on_progress: Callable[[float], None] | None,
) -> Evaluation:
    chosen = as_predictor(predictor)
    chosen = on_threads(chosen, threads) if threads in chosen.threads else chosen
    failures: list[Failure] = []
    errors: list[EdgemeterError] = []

    def fail(error: EdgemeterError) -> None:
        errors.append(error)
        failures.append(Failure(error.subject, str(error)))

    tables.likely_column = chosen.name
    pairs: list[tuple[Prediction, Measurement]] = []
    pending: list[tuple[Graph, Prediction]] = []
    for reference in tables.references(sources):
        try:
            if isinstance(reference, EdgemeterError):
                raise reference
            whole = predict_as_measured(chosen, reference.graph, reference.known, reference.precision)
            prediction = msgspec.structs.replace(whole, kernels=())
        except EdgemeterError as error:
            fail(error)
            continue
        if reference.known:
            pairs.append((prediction, reference.known))
        else:
            pending.append((reference.graph, prediction))

    request = request_like(chosen.setup, request, threads)
    fresh = measure_request([graph for graph, _ in pending], request, None, chosen.yardstick_ms, on_progress)
    for (_, prediction), result in zip(pending, fresh, strict=True):
        if isinstance(result, EdgemeterError):
            fail(result)
        else:
            pairs.append((prediction, result))
    if not pairs:
        raise (errors[0] if errors else UsageError("evaluate", "no model has a latency", "Name models or a table"))
    return _scored(chosen, pairs, failures)


def _memory_slowdown(predictor: Predictor, measurements: list[Measurement]) -> float:
    """Since the build, by the memory gauge. It is 1 where that is unknown."""
    at_build_ms = stored_of(predictor).memory_yardstick_ms
    readings = [each.memory_yardstick_ms for each in measurements if each.memory_yardstick_ms]
    return median(readings) / at_build_ms if at_build_ms and readings else 1.0


def _scored(predictor: Predictor, pairs: list[tuple[Prediction, Measurement]], failures: list[Failure]) -> Evaluation:
    rows = []
    differences = {}
    for predicted, measured in pairs:
        changed = predictor.setup.differences(measured.setup)
        differences.update(dict.fromkeys(changed))
        # On another setup the yardstick differs for reasons that are not drift; removing those would hide a miss.
        drift = (
            measured.yardstick_ms / predictor.yardstick_ms if measured.yardstick_ms and predictor.yardstick_ms else None
        )
        figures = (measured.latency_ms or 0.0, predicted.latency_ms, predicted.low_ms, predicted.high_ms)
        rows.append(Scored(predicted.model, *figures, predicted.unsupported, None if changed else drift))
    found = score(rows)
    warnings = [f"the predictor was built on another setup ({'; '.join(differences)})"] if differences else []
    if found.drift and abs(found.drift - 1) > _NOTABLE_DRIFT:
        warnings.append("the device's speed has changed much since the build, so the correction for that is rough")
    if not differences and (slowdown := _memory_slowdown(predictor, [each for _, each in pairs])) > _SLOW_MEMORY:
        warnings.append(f"the memory is {slowdown - 1:.0%} slower than at the build, which is not corrected for")
    warnings += warnings_about(
        msgspec.structs.replace(measured, model=predicted.model) for predicted, measured in pairs
    )
    warnings += [
        f"{predicted.model}: the prediction is a lower bound" for predicted, _ in pairs if predicted.lower_bound
    ]
    return msgspec.structs.replace(
        found, predictor=predictor.name, setup=predictor.setup, failures=tuple(failures), warnings=tuple(warnings)
    )
