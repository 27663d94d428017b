"""Predicting, with a named predictor or with this machine's."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Unpack, cast

from edgemeter.formats.sweeps import Sizes, is_sweep, listed, points
from edgemeter.jobs.predicting import answers, as_predictor, predict_sweep
from edgemeter.predicting.answers import only
from edgemeter.predicting.options import PredictArguments, options_from
from edgemeter.predicting.predictor import Predictor, on_threads
from edgemeter.predictor.catalogue import matches, stored_paths
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import StrPath
from edgemeter.records.pipeline import Step, check_no_calls, check_unswept, steps_of
from edgemeter.records.results.shown import Results
from edgemeter.runtimes.loading import Model


def predict(
    model: Model | Sequence[Model | Step],
    predictor: Predictor | StrPath | None = None,
    *,
    pipeline: bool = False,
    calls: Sequence[int] | None = None,
    on: str | Sequence[str] | None = None,
    dims: Mapping[str, Sizes] | None = None,
    threads: Sizes | None = None,
    **arguments: Unpack[PredictArguments],
) -> Prediction | Any:
    """With no `predictor` this machine's is used, and is built first, in a minute, if there is none.

    A list in `dims` or for `threads` makes a sweep, and gives `Results` with a Prediction for each point.
    `on` names devices, and gives `Results` from each of their predictors that runs the model, the best first.
    With `pipeline`, `model` is a list of models or `Step`s, which are one job, and `calls` has how often each runs.
    The other arguments are those of `Predictor.predict`.
    """
    if pipeline:
        from edgemeter.jobs.pipelines import predict_steps

        check_unswept(is_sweep(dims, threads))
        options = options_from(cast("Mapping[str, int] | None", dims), **arguments)
        return predict_steps(steps_of(model, calls), predictor, on, options, cast("int | None", threads))
    check_no_calls(calls)
    options = options_from(**arguments)
    if on is not None:
        from edgemeter.jobs.by_device import check_alone, predictions_on

        check_alone(predictor=predictor, threads=threads)
        return Results(predictions_on(model, on, points(options.shapes, dims), options))
    counts = [None] if threads is None else listed("--threads", threads)
    named = None if predictor is None else as_predictor(predictor)
    results = Results(predict_sweep(model, named, options, points(options.shapes, dims), counts))
    return results if is_sweep(dims, threads) else results[0]


def predict_many(
    models: Iterable[Model] | StrPath,
    predictor: Predictor | StrPath,
    *,
    dims: Mapping[str, int] | None = None,
    threads: int | None = None,
    workers: int | None = None,
    ray: str | None = None,
    **arguments: Unpack[PredictArguments],
) -> Iterator[Prediction | EdgemeterError]:
    """As `Predictor.predict_many`, but a bad model gives its error in its place, and `ray` may name a cluster."""
    options = options_from(dims, **arguments)
    chosen = on_threads(as_predictor(predictor), threads)
    return (only(each) for each in answers(models, [chosen], options, workers, ray))


def predictors(*words: str) -> list[Predictor]:
    """The stored predictors and those in the package, or those of them that match every word.

    One that can't be read raises its error.
    """
    return [each for each in map(Predictor.load, stored_paths()) if matches(words, each.name, each.setup)]
