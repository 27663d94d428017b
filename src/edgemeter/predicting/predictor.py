"""The Predictor."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Unpack

from edgemeter.graph.model import Graph
from edgemeter.predicting.answers import Answer, answer, only
from edgemeter.predicting.options import PredictArguments, PredictOptions, options_from
from edgemeter.predictor.catalogue import locate, split_clock
from edgemeter.predictor.engine import Engine
from edgemeter.predictor.estimating import estimate_known
from edgemeter.predictor.file import (
    SUFFIX,
    Calibration,
    PredictorFile,
    at_clock,
    check_predictor_output,
    read_predictor,
    scaled,
    thread_counts,
    write_predictor,
)
from edgemeter.predictor.lowering import lower_for
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.arguments import checked
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import StrPath
from edgemeter.records.frequency import khz_of
from edgemeter.records.results.evaluation import Evaluation
from edgemeter.records.results.measurement import Measurement, tokens_of
from edgemeter.records.runtimes import is_microcontroller
from edgemeter.records.setup import Setup
from edgemeter.runtimes.loading import Model


class Predictor:
    """Predicts latency on one Setup. Get one from `Predictor.load`, `build`, `fit` or `calibrate`."""

    def __init__(self, name: str, stored: PredictorFile) -> None:
        self.name = name
        self._stored = stored
        self._engine = Engine(name, stored)
        self._on_threads: dict[int, Predictor] = {}

    @staticmethod
    @checked
    def load(name_or_path: StrPath) -> "Predictor":
        """A predictor file, or a stored predictor by its name. After a simulated core's, `@1.8GHz` sets its clock."""
        path, clock = locate(name_or_path), split_clock(name_or_path)[1]
        name, stored = path.name.removesuffix(SUFFIX) + clock, read_predictor(path)
        if not clock:
            return Predictor(name, stored)
        if not ((stored.setup.simulator or is_microcontroller(stored.setup)) and stored.setup.frequency_khz):
            cause = "only a simulated core or a microcontroller's CPU takes a clock"
            raise EdgemeterError(name, cause, "Leave it out, or use `calibrate`")
        if not (khz := khz_of(clock[1:])):
            raise EdgemeterError(name, f"{clock[1:]!r} is not a clock", "Write 1.8GHz or 1800MHz")
        return Predictor(name, at_clock(stored, khz))

    @checked
    def save(self, path: StrPath) -> None:
        check_predictor_output(path)
        write_predictor(path, self._stored)

    @property
    def setup(self) -> Setup:
        return self._stored.setup

    @property
    def threads(self) -> tuple[int, ...]:
        """The thread counts that it predicts for. The first is that of `setup`, and the default."""
        return tuple(thread_counts(self._stored))

    @property
    def validation(self) -> Evaluation | None:
        """Its error on whole networks that it was not trained on."""
        return self._stored.validation

    @property
    def calibration(self) -> Calibration | None:
        """How it was adapted from another predictor, and that one's error before."""
        return self._stored.calibration

    @property
    def notes(self) -> tuple[str, ...]:
        """What to know about all of its predictions."""
        return self._stored.notes

    @property
    def scope(self) -> str | None:
        """What it was trained on, where that is narrow."""
        return self._stored.scope

    @property
    def credit(self) -> str | None:
        """The source and licence of its data."""
        return self._stored.credit

    @property
    def date(self) -> str | None:
        """When it was made. For one in the catalogue, when its latencies were published."""
        return self._stored.date

    @property
    def seconds(self) -> float | None:
        """How long its build took."""
        return self._stored.seconds

    @property
    def yardstick_ms(self) -> float | None:
        """The yardstick model's time at the build. A Measurement's, over this, is the device's drift."""
        return self._stored.yardstick_ms

    def __reduce__(self) -> tuple[type["Predictor"], tuple[str, PredictorFile]]:
        """For `multiprocessing`: the engine is rebuilt from the data."""
        return Predictor, (self.name, self._stored)

    def __repr__(self) -> str:
        return f"<Predictor {self.name!r}: {self.setup}>"

    @checked
    def predict(
        self,
        model: Model,
        *,
        dims: Mapping[str, int] | None = None,
        threads: int | None = None,
        **arguments: Unpack[PredictArguments],
    ) -> Prediction:
        """`op_costs` gives milliseconds for each op of a type or name, in place of a cost model.

        With `max_ms`, `min_fps`, `max_mb` or `max_mj`, the prediction's `verdict` says whether it meets that budget.
        `precision` prices a float model as if quantized, and `threads` is one of the predictor's. A language model
        reads `prompt_tokens` and writes `new_tokens`, with a cache of `context` tokens and, if given, `weights` of
        another type.
        """
        options = options_from(dims, **arguments)
        return predict_one(on_threads(self, threads), model, options)

    @checked
    def predict_many(
        self,
        models: Iterable[Model] | StrPath,
        *,
        dims: Mapping[str, int] | None = None,
        threads: int | None = None,
        workers: int | None = None,
        **arguments: Unpack[PredictArguments],
    ) -> Iterator[Prediction]:
        """One prediction for each model, in order. A JSON Lines file is many models.

        They are read ahead in batches. A long stream is spread over all cores, or over `workers` processes.
        """
        from edgemeter.predicting.streaming import each_model, stream

        options = options_from(dims, **arguments)
        yield from map(_or_raise, stream([on_threads(self, threads)._engine], each_model(models), options, workers))


def _or_raise(found: Answer) -> Prediction:
    if isinstance(outcome := only(found), EdgemeterError):
        raise outcome
    return outcome


def predict_one(predictor: Predictor, model: Model, options: PredictOptions) -> Prediction:
    return _or_raise(answer([predictor._engine], [model], options)[0])


def predict_as_measured(
    predictor: Predictor, graph: Graph, known: Measurement | None, precision: str | None = None
) -> Prediction:
    """A language model at the tokens of its measurement."""
    return predict_one(
        predictor, graph, PredictOptions(tokens=tokens_of(known) if known else None, precision=precision)
    )


def on_threads(predictor: Predictor, threads: int | None) -> Predictor:
    """The predictor with one of its thread counts as its setup's."""
    if threads is None or threads == predictor.setup.threads:
        return predictor
    if threads not in predictor._on_threads:
        scaling = next((scaling for scaling in predictor._stored.scalings if scaling.threads == threads), None)
        if scaling is None:
            known = " or ".join(map(str, predictor.threads)) or "an unknown number"
            cause = f"it predicts for {known} thread{'' if known == '1' else 's'}, not {threads}"
            counts = ",".join(map(str, sorted({*predictor.threads, threads})))
            raise EdgemeterError(predictor.name, cause, f"Make one with `edgemeter build --threads {counts}`")
        predictor._on_threads[threads] = Predictor(predictor.name, scaled(predictor._stored, scaling))
    return predictor._on_threads[threads]


def engine_of(predictor: Predictor) -> Engine:
    return predictor._engine


def stored_of(predictor: Predictor) -> PredictorFile:
    return predictor._stored


def op_shares(predictor: Predictor, graph: Graph) -> dict[str, float]:
    """Each op's share of the model's time, in our own names for ops, which hold for every format."""
    engine = predictor._engine
    kernels = lower_for(graph, engine.rules, engine.stored.model_format).kernels
    kernels = [kernel for kernel in kernels if engine.cost_models.match(kernel.key)]
    found = estimate_known(engine.cost_models, [kernel.row() for kernel in kernels])
    shares = defaultdict[str, float](float)
    for kernel, ms in zip(kernels, found.kernel_ms, strict=True):
        shares[kernel.key.op.value] += ms / found.total_ms
    return dict(shares)
