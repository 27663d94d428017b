"""Making predictors, and scoring them."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Unpack

from edgemeter.api.arguments import (
    ModelArguments,
    OnError,
    OnProgress,
    RunArguments,
    SetupArguments,
    reading_of,
    setup_of,
)
from edgemeter.devices.device import DEFAULT_TIMEOUT_S
from edgemeter.formats.input_shapes import SharedShapes
from edgemeter.measuring.references import Source, Tables, as_list
from edgemeter.measuring.request import Request
from edgemeter.predicting.predictor import Predictor
from edgemeter.records.files import StrPath
from edgemeter.records.results.evaluation import Evaluation
from edgemeter.records.results.measurement import Measurement
from edgemeter.records.setup import Setup
from edgemeter.runtimes.inputs import Inputs, named_inputs
from edgemeter.runtimes.loading import Model, load_graph
from edgemeter.timing.job import DEFAULT_DURATION_S

if TYPE_CHECKING:
    from edgemeter.training.building import Progress


class TableArguments(ModelArguments, total=False):
    column: str | None
    models_file: StrPath | None


class ScoringArguments(TableArguments, SetupArguments, total=False):
    threads: int | None
    inputs: Inputs | None
    on_progress: OnProgress | None


def tables_of(given: TableArguments) -> Tables:
    shapes, signature = reading_of(given)
    shared = SharedShapes(shapes or {})
    return Tables(models_file=given.get("models_file"), column=given.get("column"), shapes=shared, signature=signature)


def request_of(given: ScoringArguments, **more: object) -> Request:
    return Request(**setup_of(given, inputs=named_inputs(given.get("inputs")), **more))


def build(
    output: StrPath | None = None,
    *,
    device: str | Sequence[str] = "local",
    ray: str | None = None,
    threads: int | Iterable[int] = 1,
    budget: str | float = "10m",
    timeout: str | float = DEFAULT_TIMEOUT_S,
    keep_journal: bool = False,
    models: Iterable[Model] = (),
    on_progress: Callable[["Progress"], None] | None = None,
    **arguments: Unpack[RunArguments],
) -> Predictor:
    """Measure generated probes for `budget`, and fit a predictor. An interrupted build resumes.

    With no `output`, the predictor is stored under the device's name. Several like devices pool their probes.
    One predictor serves several counts of `threads`. With `models`, most probes are like their kernels, but they
    are never run.
    """
    from edgemeter.jobs import building

    request = Request(**setup_of(arguments, timeout=timeout))
    graphs = (load_graph(each, *reading_of(arguments)) for each in as_list(models))
    return building.build(output, request, budget, threads, device, ray, keep_journal, graphs, on_progress)


def fit(
    table: StrPath | Iterable[StrPath | Measurement],
    output: StrPath | None = None,
    *,
    setup: Setup | None = None,
    on_error: OnError | None = None,
    on_progress: Callable[[int], None] | None = None,
    **arguments: Unpack[TableArguments],
) -> Predictor:
    """Fit a predictor to whole models' latencies. `setup` says where they were taken.

    A row that can't be used raises its error, unless `on_error` takes it. `on_progress` is told the rows read.
    """
    from edgemeter.jobs import fitting

    return fitting.fit(as_list(table), tables_of(arguments), output, setup, on_error, on_progress)


def calibrate(
    predictor: Predictor | StrPath | None,
    models: Source | Iterable[Source],
    output: StrPath | None = None,
    *,
    setup: Setup | None = None,
    device: str = "local",
    duration: str | float = DEFAULT_DURATION_S,
    timeout: str | float = DEFAULT_TIMEOUT_S,
    on_error: OnError | None = None,
    **arguments: Unpack[ScoringArguments],
) -> Predictor:
    """Adapt a predictor to 1 to 200 latencies: a table's, measurements', or those of models that are measured now.

    With None for `predictor`, it starts from the catalogue's predictors that are most like those latencies.
    """
    from edgemeter.jobs import fitting

    request = request_of(arguments, device=device, duration=duration, timeout=timeout)
    measuring = request, arguments.get("threads"), arguments.get("on_progress")
    return fitting.calibrate(predictor, as_list(models), tables_of(arguments), output, setup, on_error, *measuring)


def evaluate(
    predictor: Predictor | StrPath,
    models: Source | Iterable[Source],
    *,
    device: str = "local",
    duration: str | float = 2.0,
    timeout: str | float = DEFAULT_TIMEOUT_S,
    **arguments: Unpack[ScoringArguments],
) -> Evaluation:
    """Compare predictions with measurements.

    A model is measured now, by default as the predictor was built. A table, a Measurement or a file of
    measurements brings its own figures. What can't be scored is listed in `failures`.
    """
    from edgemeter.jobs import evaluating

    request = request_of(arguments, device=device, duration=duration, timeout=timeout)
    measuring = request, arguments.get("threads"), arguments.get("on_progress")
    return evaluating.evaluate(predictor, as_list(models), tables_of(arguments), *measuring)
