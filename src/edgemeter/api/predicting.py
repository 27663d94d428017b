"""Predicting, with a named predictor or with this machine's."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Unpack

from edgemeter.formats.sweeps import Sizes, is_sweep, listed, points
from edgemeter.graph.model import Graph
from edgemeter.graph.ops import Op
from edgemeter.predicting.answers import Answer, only, swept
from edgemeter.predicting.options import PredictArguments, PredictOptions, options_from
from edgemeter.predicting.predictor import Predictor, engine_of, on_threads, predict_one
from edgemeter.predicting.streaming import each_model, stream
from edgemeter.predictor.catalogue import matches, stored_paths
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import StrPath
from edgemeter.records.results.shown import Results
from edgemeter.runtimes.catalog import USUAL_RUNTIME, native_runtime
from edgemeter.runtimes.loading import Model
from edgemeter.runtimes.runtime import Runtime

FIRST_USE_BUDGET = "1m"


def predict(
    model: Model,
    predictor: Predictor | StrPath | None = None,
    *,
    dims: Mapping[str, Sizes] | None = None,
    threads: Sizes | None = None,
    **arguments: Unpack[PredictArguments],
) -> Prediction | Any:
    """With no `predictor` this machine's is used, and is built first, in a minute, if there is none.

    A list in `dims` or for `threads` makes a sweep, and gives `Results` with a Prediction for each point.
    The other arguments are those of `Predictor.predict`.
    """
    options = options_from(**arguments)
    every = points(options.shapes, dims)
    counts = [None] if threads is None else listed("--threads", threads)
    named = None if predictor is None else as_predictor(predictor)
    results = Results[Prediction]()
    if named and len(every) == len(counts) == 1:
        options = options._replace(shapes=every[0])
        results.append(predict_one(on_threads(named, counts[0]), model, options))
        return results if is_sweep(dims, threads) else results[0]
    for graph in swept([model], every, options):
        if isinstance(graph, EdgemeterError):
            raise graph
        for count in counts:
            chosen = on_threads(named or local_predictor(graph, threads=count or 1), count)
            results.append(predict_one(chosen, graph, options._replace(shapes={})))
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


def answers(
    models: Any, named: Sequence[Predictor], options: PredictOptions, workers: int | None, ray: str | None
) -> Iterator[Answer]:
    engines = list(map(engine_of, named))
    if ray is None:
        return stream(engines, each_model(models), options, workers)
    from edgemeter.farms.clusters import predict_on_ray

    return predict_on_ray(ray, engines, [models] if isinstance(models, str | os.PathLike) else list(models), options)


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
    return (graph and native_runtime(graph.format)) or USUAL_RUNTIME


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
