"""Advice on what to change, so that a model fits a budget."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from edgemeter.advice.search import Search, Trial
from edgemeter.formats.catalog import EXPORTED, FORMATS
from edgemeter.graph.model import Graph
from edgemeter.jobs.predicting import as_predictor, local_predictor
from edgemeter.predicting.answers import load_for
from edgemeter.predicting.options import PredictOptions
from edgemeter.predicting.predictor import Predictor, on_threads, stored_of
from edgemeter.records.budget import Budget, Judgement, judge_measured, worst
from edgemeter.records.collecting import collector_paused
from edgemeter.records.errors import EdgemeterError, UsageError
from edgemeter.records.files import StrPath
from edgemeter.records.quantities import MEMORY, TIME
from edgemeter.records.results.advice import Advice, Option
from edgemeter.records.results.measurement import Measurement
from edgemeter.runtimes.loading import Model

if TYPE_CHECKING:
    from edgemeter.measuring.request import Request

Judged = TypeVar("Judged", Advice, Option)


def advise(
    model: Model,
    predictor: Predictor | StrPath | None,
    options: PredictOptions,
    threads: int | None,
    output: StrPath | None,
    verify: bool,
    given: Mapping[str, Any],
    on_progress: Callable[[float], None] | None,
) -> Advice:
    """`given` has fields of the Request that verifies."""
    options = options._replace(budget=options.budget.in_ms())
    if not options.budget.limits():
        raise UsageError("advise", "there is no budget", "Give --max-ms, --min-fps or --max-mb")
    for name in () if verify else given:
        raise UsageError(f"--{name}", "it is for measuring the options", "Add --verify, or leave it out")
    if output is not None and os.path.exists(output) and not os.path.isdir(output):
        raise UsageError(output, "it is no folder", "Name a folder for the options' files")
    chosen = None if predictor is None else as_predictor(predictor)
    graph = _runnable(model, options, chosen) if verify or output is not None else load_for(model, options)
    chosen = on_threads(chosen or local_predictor(graph, threads=threads or 1), threads)
    with collector_paused():
        search = Search(graph, chosen, options._replace(shapes={}))
        trials = search.run()
    found = _advice(search, trials)
    if not (trials and (verify or output is not None)):
        return found
    from edgemeter.measuring.request import Request, request_like

    request = request_like(chosen.setup, Request(**given), threads) if verify else None
    return _with_files(found, graph, trials, output, request, on_progress)


def _runnable(model: Model, options: PredictOptions, predictor: Predictor | None) -> Graph:
    from edgemeter.advice.files import check_writable
    from edgemeter.prepare.converting import runnable

    first = predictor and stored_of(predictor).model_format
    graph = runnable(model, options.shapes, options.signature, (first,) if first and first in EXPORTED else EXPORTED)
    check_writable(graph)
    return graph


def _advice(search: Search, trials: Sequence[Trial]) -> Advice:
    base = search.base.found
    warnings = list(base.warnings)
    budget = search.options.budget
    if search.obstacle and any(getattr(base, each.keys[2]) > limit for each, limit in budget.limits()):
        warnings.append(f"only threads and precision were tried, because {search.obstacle}")
    options = (
        Option(
            change="; ".join(trial.plan.words),
            latency_ms=trial.found.latency_ms,
            low_ms=trial.found.low_ms,
            high_ms=trial.found.high_ms,
            fits=trial.found.verdict == "fits",
            retrain=search.needs_retraining(trial),
            memory_mb=trial.found.memory_mb,
            threads=trial.found.setup.threads,
            precision=trial.plan.precision,
            verdict=trial.found.verdict,
            verdict_reason=trial.found.verdict_reason,
        )
        for trial in trials
    )
    return Advice(
        model=base.model,
        predictor=base.predictor,
        setup=base.setup,
        max_ms=budget.max_ms,
        max_mb=budget.max_mb,
        memory_mb=base.memory_mb,
        peak_tensors=search.peak.tensors() if search.peak else (),
        latency_ms=base.latency_ms,
        low_ms=base.low_ms,
        high_ms=base.high_ms,
        fits=base.verdict == "fits",
        options=tuple(options),
        verdict=base.verdict,
        verdict_reason=base.verdict_reason,
        doubts=base.doubts,
        warnings=tuple(warnings),
    )


def _with_files(
    found: Advice,
    graph: Graph,
    trials: Sequence[Trial],
    output: StrPath | None,
    request: "Request | None",
    on_progress: Callable[[float], None] | None,
) -> Advice:
    from edgemeter.advice.files import save, written
    from edgemeter.prepare.resources import OutOfResource, naming_shortages
    from edgemeter.prepare.sources import Source

    source = Source(graph.name, FORMATS[graph.format])
    options = list(found.options)
    warnings = list(found.warnings)
    graphs: dict[int, Graph] = {}
    for index, trial in enumerate(trials):
        try:
            with naming_shortages(graph.name):
                graphs[index] = written(source, graph, trial)
        except OutOfResource:
            raise
        except EdgemeterError as error:
            options[index] = _with_verdict(options[index], Judgement("unproven", f"it has no file: {error.cause}"))
            warnings.append(f"option {index + 1} was not written: {error.cause}. {error.fix}")
        if index in graphs and output is not None:
            options[index] = replace(options[index], file=save(graphs[index], Path(output), graph))
    if output is not None and any(trials[index].plan.precision == "int8" for index in graphs):
        warnings.append(
            "int8 was calibrated on random data, so it only shows the speed; "
            "run `edgemeter quantize MODEL --to int8 --data SAMPLES -o FILE`"
        )
    found = replace(found, options=tuple(options), warnings=tuple(warnings))
    return _verified(found, {-1: graph} | graphs, request, on_progress) if request else found


def _with_verdict(found: Judged, judgement: Judgement) -> Judged:
    return replace(found, fits=judgement.verdict == "fits", **judgement._asdict())


def _verified(
    found: Advice, graphs: dict[int, Graph], request: "Request", on_progress: Callable[[float], None] | None
) -> Advice:
    """The model as it is has the index -1. All take turns. On the predictor's setup, what is measured decides."""
    from edgemeter.measuring.request import measure_request

    threads = [(found.options[index].threads if index >= 0 else None) or request.threads for index in graphs]
    results = measure_request(list(graphs.values()), request, on_progress=on_progress, threads=threads)
    if isinstance(original := results[0], EdgemeterError):
        raise original
    options, warnings = list(found.options), list(found.warnings)
    if differences := found.setup.differences(original.setup):
        warnings.append(f"it was measured on another setup than the predictor's ({'; '.join(differences)})")

    def measured(each: Judged, result: Measurement, subject: str) -> Judged:
        if result.noisy:
            warnings.append(f"the measurement of {subject} was too noisy to trust")
        elif result.latency_ms and not differences:
            figures = {TIME: ("the measured latency", result.latency_ms), MEMORY: ("the peak", result.peak_memory_mb)}
            limits = Budget(found.max_ms, found.max_mb).limits()
            judgements = [judge_measured(what, limit, *figures[what], result.doubts) for what, limit in limits]
            each = _with_verdict(each, worst(judgements))
        return replace(each, measured_ms=result.latency_ms)

    found = measured(found, original, "the model")
    for index, result in list(zip(graphs, results, strict=True))[1:]:
        if isinstance(result, EdgemeterError):
            warnings.append(f"option {index + 1} was not measured: {result.cause}")
            options[index] = _with_verdict(options[index], Judgement("unproven", f"it did not run: {result.cause}"))
        else:
            options[index] = measured(options[index], result, f"option {index + 1}")
    return replace(found, options=tuple(options), warnings=tuple(warnings))
