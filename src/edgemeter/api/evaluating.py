"""Scoring a predictor against measurements."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import msgspec

from edgemeter.api.measuring import Request, measure_many
from edgemeter.api.predicting import as_predictor
from edgemeter.formats.input_shapes import InputShapes, SharedShapes
from edgemeter.formats.reading import is_model_file
from edgemeter.formats.table import read_table
from edgemeter.graph.model import Graph
from edgemeter.predictor.prediction import Prediction
from edgemeter.predictor.predictor import Predictor
from edgemeter.records.errors import EdgemeterError, UsageError
from edgemeter.records.evaluation import Comparison, Evaluation, Failure, score
from edgemeter.records.files import StrPath, read_text, sha256
from edgemeter.records.measurement import Measurement
from edgemeter.records.setup import Setup
from edgemeter.runtimes.inputs import InputFiles
from edgemeter.runtimes.loading import Model, load_graph
from edgemeter.runtimes.session import DEFAULT_TIMEOUT_S

_NOTABLE_DRIFT = 0.1

Reference = tuple[Model, Measurement | None]  # None: still to be measured


def evaluate(
    predictor: Predictor | StrPath,
    models: Model | Measurement | Iterable[Model | Measurement],
    *,
    device: str = "local",
    runtime: str | None = None,
    delegate: str | None = None,
    threads: int | None = None,
    cpus: str | Iterable[int] | None = None,
    input_shapes: InputShapes | None = None,
    signature: str | None = None,
    inputs: InputFiles | None = None,
    duration: str | float = 2.0,
    timeout: str | float = DEFAULT_TIMEOUT_S,
    on_progress: Callable[[float], None] | None = None,
) -> Evaluation:
    """Compare predictions with measurements.

    A model is measured now, by default as the predictor was built. A table, a Measurement or a file of
    measurements brings its own figures. What can't be scored is listed in `failures`.
    """
    chosen = as_predictor(predictor)
    failures: list[Failure] = []
    errors: list[EdgemeterError] = []

    def fail(error: EdgemeterError) -> None:
        errors.append(error)
        failures.append(Failure(error.subject, str(error)))

    references: list[Reference] = []
    for source in [models] if isinstance(models, str | os.PathLike | Graph | Measurement) else models:
        try:
            references += _references(source)
        except EdgemeterError as error:
            fail(error)
    if input_shapes and len(references) > 1:
        input_shapes = SharedShapes(input_shapes)
    entries: list[tuple[Graph, Prediction, Measurement | None]] = []
    for model, known in references:
        try:
            graph = _graph(model, known, input_shapes, signature)
            entries.append((graph, chosen.predict(graph), known))
        except EdgemeterError as error:
            fail(error)

    built = chosen.setup
    request = Request(
        device=device,
        runtime=runtime or built.runtime,
        inputs=inputs or {},
        duration=duration,
        timeout=timeout,
    )
    inherited = built.delegate if request.runtime == built.runtime else None
    request = replace(
        request,
        delegate=delegate or inherited,
        threads=threads or built.threads or 1,
        cpus=cpus or built.cpus,
    )
    pending = [graph for graph, _, known in entries if known is None]
    fresh = iter(measure_many(pending, request, None, chosen.yardstick_ms, on_progress))
    pairs = []
    for _, prediction, known in entries:
        result = known or next(fresh)
        if isinstance(result, EdgemeterError):
            fail(result)
        else:
            pairs.append((prediction, result))
    if not pairs:
        raise (errors[0] if errors else UsageError("evaluate", "no models were given", "Name models or a table"))
    return _scored(chosen, pairs, failures)


def _references(source: Model | Measurement) -> list[Reference]:
    if isinstance(source, Measurement):
        return [(source.model, source)]
    if isinstance(source, Graph) or is_model_file(source):
        return [(source, None)]
    if read_text(source).lstrip().startswith("{"):
        found = Measurement.load(source)
        return [
            (each.model if os.path.exists(each.model) else Path(source).parent / each.model, each) for each in found
        ]
    return [
        (
            row.model,
            Measurement(model=str(row.model), setup=Setup(), latency_ms=row.latency_ms, statistic=None),
        )
        for row in read_table(source)
    ]


def _graph(model: Model, known: Measurement | None, shapes: InputShapes | None, signature: str | None) -> Graph:
    if known and not (known.latency_ms and known.latency_ms > 0):
        raise EdgemeterError(known.model, "its measurement has no latency", "Measure it again")
    if known and known.sha256 and not isinstance(model, Graph) and sha256(model) != known.sha256:
        raise EdgemeterError(model, "the file has changed since it was measured", "Measure it again")
    if known and known.input_shapes:
        return load_graph(model, known.input_shapes, known.signature)
    return load_graph(model, shapes, signature)


def _scored(predictor: Predictor, pairs: list[tuple[Prediction, Measurement]], failures: list[Failure]) -> Evaluation:
    rows, differences = [], {}
    for p, m in pairs:
        changed = predictor.setup.differences(m.setup)
        differences.update(dict.fromkeys(changed))
        # On another setup the yardstick differs for reasons that are not drift; removing those would hide a miss.
        drift = m.yardstick_ms / predictor.yardstick_ms if m.yardstick_ms and predictor.yardstick_ms else None
        figures = (m.latency_ms or 0.0, p.latency_ms, p.low_ms, p.high_ms)
        rows.append(Comparison(p.model, *figures, p.unsupported, None if changed else drift))
    found = score(rows)
    warnings = [f"the predictor was built on another setup ({'; '.join(differences)})"] if differences else []
    if found.drift and abs(found.drift - 1) > _NOTABLE_DRIFT:
        warnings.append("a drift this large slows some models more than others, so it is removed only roughly")
    warnings += [f"{p.model}: its measurement was too noisy to trust" for p, m in pairs if m.noisy]
    warnings += [f"{p.model}: the prediction is a lower bound" for p, _ in pairs if p.lower_bound]
    return msgspec.structs.replace(found, failures=tuple(failures), warnings=tuple(warnings))
