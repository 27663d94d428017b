"""Predicting, with a named predictor or with this machine's."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

from edgemeter.formats.input_shapes import InputShapes
from edgemeter.graph.model import Graph
from edgemeter.graph.ops import Op
from edgemeter.predicting.answers import Answer, swept
from edgemeter.predicting.options import PredictOptions
from edgemeter.predicting.predictor import Predictor, engine_of, on_threads, predict_one
from edgemeter.predicting.streaming import each_model, stream
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import StrPath
from edgemeter.runtimes.loading import Model

if TYPE_CHECKING:
    from edgemeter.runtimes.runtime import Runtime

FIRST_USE_BUDGET = "1m"


def predict_sweep(
    model: Model,
    named: Predictor | None,
    options: PredictOptions,
    every: Sequence[InputShapes],
    counts: Sequence[int | None],
) -> Iterator[Prediction]:
    """At each of the shapes, on each count of threads."""
    # One point needs no Graph of its own, and a described network then keeps its blocks.
    is_plain = named and len(every) == len(counts) == 1
    for each in [model] if is_plain else swept([model], every, options):
        if isinstance(each, EdgemeterError):
            raise each
        for count in counts:
            chosen = on_threads(named or local_predictor(cast(Graph, each), threads=count or 1), count)
            yield predict_one(chosen, each, options._replace(shapes=every[0] if is_plain else {}))


def answers(
    models: Any, named: Sequence[Predictor], options: PredictOptions, workers: int | None, ray: str | None
) -> Iterator[Answer]:
    engines = list(map(engine_of, named))
    if ray is None:
        return stream(engines, each_model(models), options, workers)
    from edgemeter.farms.clusters import predict_on_ray

    return predict_on_ray(ray, engines, [models] if isinstance(models, str | os.PathLike) else list(models), options)


def as_predictor(predictor: Predictor | StrPath) -> Predictor:
    return predictor if isinstance(predictor, Predictor) else Predictor.load(predictor)


def _to_stderr(message: str) -> None:
    print(f"edgemeter: {message}", file=sys.stderr)


def local_runtime(graph: Graph | None) -> "Runtime":
    """The one that reads the model's format. A model that none reads is priced as converted for LiteRT."""
    from edgemeter.runtimes.catalog import USUAL_RUNTIME, native_runtime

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
    if builder:
        return builder(runtime=runtime.name, budget=FIRST_USE_BUDGET, threads=threads)
    from edgemeter.jobs.building import build
    from edgemeter.measuring.request import Request

    return build(None, Request(runtime=runtime.name), FIRST_USE_BUDGET, threads)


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
