"""Predicting, with a named predictor or with this machine's."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from edgemeter.formats.input_shapes import InputShapes, with_dims
from edgemeter.formats.sweeps import Sizes, at_each, is_sweep, listed, points
from edgemeter.graph.model import Graph
from edgemeter.graph.ops import Op
from edgemeter.predicting.answers import Answer, PredictOptions, load_for, only
from edgemeter.predicting.predictor import Predictor, engine_of, on_threads, predict_one
from edgemeter.predicting.streaming import each_model, stream
from edgemeter.predictor.catalogue import matches, stored_paths
from edgemeter.predictor.prediction import Prediction, judged
from edgemeter.records.budget import check_budget
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import StrPath
from edgemeter.records.results.shown import Results
from edgemeter.records.tokens import Tokens
from edgemeter.runtimes.catalog import RUNTIMES, Runtime, native_runtime
from edgemeter.runtimes.loading import Model

FIRST_USE_BUDGET = "1m"


def predict(
    model: Model,
    predictor: Predictor | StrPath | None = None,
    *,
    input_shapes: InputShapes | None = None,
    dims: Mapping[str, Sizes] | None = None,
    signature: str | None = None,
    op_costs: Mapping[str, float] | None = None,
    max_ms: float | None = None,
    max_mb: float | None = None,
    precision: str | None = None,
    threads: Sizes | None = None,
    prompt_tokens: int | None = None,
    new_tokens: int | None = None,
    context: int | None = None,
    weights: str | None = None,
    min_tokens_per_s: float | None = None,
) -> Prediction | Any:
    """With no `predictor` this machine's is used, and is built first, in a minute, if there is none.

    A list in `dims` or for `threads` makes a sweep, and gives `Results` with a Prediction for each point.
    """
    check_budget(max_ms, max_mb=max_mb)
    tokens = Tokens.of(prompt_tokens, new_tokens, context, min_tokens_per_s)
    options = PredictOptions.of(None, signature, op_costs, precision, tokens, weights)
    counts = [None] if threads is None else listed("--threads", threads)
    named, found = None if predictor is None else as_predictor(predictor), Results[Prediction]()
    for graph in swept([model], points(input_shapes, dims), options):
        if isinstance(graph, EdgemeterError):
            raise graph
        for count in counts:
            chosen = on_threads(named or local_predictor(graph, threads=count or 1), count)
            found.append(judged(predict_one(chosen, graph, options), max_ms, max_mb, min_tokens_per_s))
    return found if is_sweep(dims, threads) else found[0]


def swept(models: Iterable[Any], every: Sequence[InputShapes], options: PredictOptions) -> Iterator[Any]:
    """Each model's Graph at each of the shapes, or an error in its place."""
    for model in models:
        yield from at_each(model, every, lambda each, shapes: load_for(each, options._replace(shapes=shapes)))


def predict_many(
    models: Iterable[Model] | StrPath,
    predictor: Predictor | StrPath,
    *,
    input_shapes: InputShapes | None = None,
    dims: Mapping[str, int] | None = None,
    signature: str | None = None,
    op_costs: Mapping[str, float] | None = None,
    max_ms: float | None = None,
    max_mb: float | None = None,
    precision: str | None = None,
    threads: int | None = None,
    prompt_tokens: int | None = None,
    new_tokens: int | None = None,
    context: int | None = None,
    weights: str | None = None,
    min_tokens_per_s: float | None = None,
    workers: int | None = None,
    ray: str | None = None,
) -> Iterator[Prediction | EdgemeterError]:
    """As `Predictor.predict_many`, but a bad model gives its error in its place, and `ray` may name a cluster."""
    input_shapes = with_dims(input_shapes, dims)
    check_budget(max_ms, max_mb=max_mb)
    tokens = Tokens.of(prompt_tokens, new_tokens, context, min_tokens_per_s)
    predict_options = PredictOptions.of(input_shapes, signature, op_costs, precision, tokens, weights)
    chosen = on_threads(as_predictor(predictor), threads)
    found = answers(models, [chosen], predict_options, workers, ray)
    return (judged(only(each), max_ms, max_mb, min_tokens_per_s) for each in found)


def answers(
    models: Any, named: Sequence[Predictor], predict_options: PredictOptions, workers: int | None, ray: str | None
) -> Iterator[Answer]:
    engines = list(map(engine_of, named))
    if ray is None:
        return stream(engines, each_model(models), predict_options, workers)
    from edgemeter.farms.clusters import predict_on_ray

    return predict_on_ray(
        ray, engines, [models] if isinstance(models, str | os.PathLike) else list(models), predict_options
    )


def predictors(*words: str) -> list[Predictor]:
    """The stored predictors and those in the package, or those of them that match every word.

    One that can't be read raises its error.
    """
    return [each for each in map(Predictor.load, stored_paths()) if matches(words, each.name, each.setup)]


def as_predictor(predictor: Predictor | StrPath) -> Predictor:
    return predictor if isinstance(predictor, Predictor) else Predictor.load(predictor)


def _to_stderr(message: str) -> None:
    print(f"edgemeter: {message}", file=sys.stderr)


def local_runtime(graph: Graph | None) -> Runtime:
    """The one that reads the model's format. A model that none reads is priced as converted for LiteRT."""
    return (graph and native_runtime(graph.format)) or RUNTIMES["litert"]


def local_predictor(
    graph: Graph | None,
    notify: Callable[[str], None] = _to_stderr,
    builder: Callable[..., Predictor] | None = None,
    threads: int = 1,
) -> Predictor:
    """This machine's predictor for the model's `local_runtime`."""
    from edgemeter.runtimes.target import choose_target
    from edgemeter.training.store import default_path

    runtime = local_runtime(graph)
    for path in dict.fromkeys(default_path(choose_target(runtime, threads=each)) for each in (1, threads)):
        if not path.exists() or threads not in ((predictor := Predictor.load(path)).threads or (1,)):
            continue
        if changes := _changes(predictor, runtime.package or runtime.name):
            notify(f"{changes}; rebuild it with `edgemeter build --runtime {runtime.name}`")
        return on_threads(predictor, threads) if threads > 1 else predictor
    if graph and graph.nodes and all(node.op in (Op.CUSTOM, Op.UNKNOWN) for node in graph.nodes):
        cause = f"nothing could be predicted: there is no estimate for {graph.nodes[0].source_op}"
        raise EdgemeterError(graph.name, cause, "Measure the model, or give --predictor and --op-cost OP=MS")
    wanted, flag = (f" for {threads} threads", f" --threads 1,{threads}") if threads > 1 else ("", "")
    notify(
        f"this machine has no {runtime.name} predictor{wanted} yet, so one is being built, in a minute. "
        f"`edgemeter build --runtime {runtime.name}{flag}` makes a better one in ten."
    )
    from edgemeter.api.building import build

    return (builder or build)(runtime=runtime.name, budget=FIRST_USE_BUDGET, threads=threads)


def _changes(predictor: Predictor, package: str) -> str | None:
    import importlib.metadata

    import msgspec

    from edgemeter.devices.device import Device

    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        version = None
    differences = predictor.setup.differences(msgspec.structs.replace(Device().setup(None), runtime_version=version))
    return (
        f"this machine has changed since {predictor.name} was built ({'; '.join(differences)})" if differences else None
    )
