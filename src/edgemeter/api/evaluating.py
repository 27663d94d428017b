"""Scoring a predictor against measurements."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import msgspec

from edgemeter.api.predicting import as_predictor
from edgemeter.devices.device import DEFAULT_TIMEOUT_S
from edgemeter.formats.input_shapes import InputShapes, SharedShapes, with_dims
from edgemeter.graph.model import Graph
from edgemeter.measuring.references import Source, Tables, as_list
from edgemeter.measuring.request import Request, measure_request, request_like
from edgemeter.predicting.predictor import Predictor, on_threads, predict_as_measured
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.errors import EdgemeterError, UsageError
from edgemeter.records.files import StrPath
from edgemeter.records.results.evaluation import Evaluation, Failure, Scored, score
from edgemeter.records.results.measurement import Measurement, warnings_about
from edgemeter.runtimes.inputs import Inputs, named_inputs

_NOTABLE_DRIFT = 0.1


def evaluate(
    predictor: Predictor | StrPath,
    models: Source | Iterable[Source],
    *,
    column: str | None = None,
    models_file: StrPath | None = None,
    device: str = "local",
    runtime: str | None = None,
    delegate: str | None = None,
    threads: int | None = None,
    cpus: str | Iterable[int] | None = None,
    binary: StrPath | None = None,
    frequency: str | int | None = None,
    input_shapes: InputShapes | None = None,
    dims: Mapping[str, int] | None = None,
    signature: str | None = None,
    inputs: Inputs | None = None,
    duration: str | float = 2.0,
    timeout: str | float = DEFAULT_TIMEOUT_S,
    on_progress: Callable[[float], None] | None = None,
) -> Evaluation:
    """Compare predictions with measurements.

    A model is measured now, by default as the predictor was built. A table, a Measurement or a file of
    measurements brings its own figures. What can't be scored is listed in `failures`.
    """
    input_shapes = with_dims(input_shapes, dims)
    chosen = as_predictor(predictor)
    chosen = on_threads(chosen, threads) if threads in chosen.threads else chosen
    failures: list[Failure] = []
    errors: list[EdgemeterError] = []

    def fail(error: EdgemeterError) -> None:
        errors.append(error)
        failures.append(Failure(error.subject, str(error)))

    sources = as_list(models)
    shapes = SharedShapes(input_shapes or {})
    tables = Tables(
        models_file=models_file, column=column, likely_column=chosen.name, shapes=shapes, signature=signature
    )
    pairs: list[tuple[Prediction, Measurement]] = []
    pending: list[tuple[Graph, Prediction]] = []
    for reference in tables.references(sources):
        try:
            if isinstance(reference, EdgemeterError):
                raise reference
            prediction = msgspec.structs.replace(predict_as_measured(chosen, *reference), kernels=())
        except EdgemeterError as error:
            fail(error)
            continue
        if reference.known:
            pairs.append((prediction, reference.known))
        else:
            pending.append((reference.graph, prediction))

    request = Request(device=device, runtime=runtime, delegate=delegate, cpus=cpus, binary=binary, frequency=frequency)
    request = replace(request, inputs=named_inputs(inputs), duration=duration, timeout=timeout)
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


def _scored(predictor: Predictor, pairs: list[tuple[Prediction, Measurement]], failures: list[Failure]) -> Evaluation:
    rows, differences = [], {}
    for p, m in pairs:
        changed = predictor.setup.differences(m.setup)
        differences.update(dict.fromkeys(changed))
        # On another setup the yardstick differs for reasons that are not drift; removing those would hide a miss.
        drift = m.yardstick_ms / predictor.yardstick_ms if m.yardstick_ms and predictor.yardstick_ms else None
        figures = (m.latency_ms or 0.0, p.latency_ms, p.low_ms, p.high_ms)
        rows.append(Scored(p.model, *figures, p.unsupported, None if changed else drift))
    found = score(rows)
    warnings = [f"the predictor was built on another setup ({'; '.join(differences)})"] if differences else []
    if found.drift and abs(found.drift - 1) > _NOTABLE_DRIFT:
        warnings.append("the device's speed has changed much since the build, so the correction for that is rough")
    warnings += warnings_about(msgspec.structs.replace(m, model=p.model) for p, m in pairs)
    warnings += [f"{p.model}: the prediction is a lower bound" for p, _ in pairs if p.lower_bound]
    return msgspec.structs.replace(
        found, predictor=predictor.name, setup=predictor.setup, failures=tuple(failures), warnings=tuple(warnings)
    )
