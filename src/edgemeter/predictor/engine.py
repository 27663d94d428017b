"""From a batch of Graphs to their predictions."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from edgemeter.formats.catalog import FORMATS
from edgemeter.graph.model import DamagedModel, Graph
from edgemeter.graph.verify import verify
from edgemeter.lowering.footprint import footprint
from edgemeter.lowering.kernel_graph import KernelGraph, Rules
from edgemeter.lowering.kernels import lower
from edgemeter.lowering.quantizers import QUANTIZERS, is_quantized
from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.domain import OodScore, descriptor_of
from edgemeter.predictor.estimating import Estimate, estimate_many
from edgemeter.predictor.file import ANY_FORMAT, PredictorFile
from edgemeter.predictor.kernel_table import KernelTable, kernel_table
from edgemeter.predictor.obstacles import about_model, about_ram, unsupported
from edgemeter.predictor.prediction import Prediction
from edgemeter.predictor.untimed import Untimed
from edgemeter.records.doubts import Doubt, worth_a_warning
from edgemeter.records.errors import EdgemeterError, InternalError, brief, some

Outcome = Prediction | EdgemeterError
Lower = Callable[[Graph, Rules, str, frozenset[str], str | None], KernelGraph]

_CONVERSION_SIGMA = 0.2
_OOD_WARNING = 0.06  # the added sigma that is worth a warning


class OtherKind(EdgemeterError):
    """The predictor is for another kind of model."""


class Engine:
    def __init__(self, name: str, stored: PredictorFile) -> None:
        self.name, self.stored = name, stored
        self.rules, self.cost_models = frozenset(stored.rules), CostModels(stored)
        self._untimed = Untimed(stored, self.cost_models)
        self._ood_score = stored.familiar and OodScore(stored.familiar)

    def predict(
        self,
        graphs: Sequence[Graph | EdgemeterError],
        costs: Mapping[str, float],
        precision: str | None = None,
        lowering: Lower | None = None,
    ) -> list[Outcome]:
        """A model that can't be predicted gives its error in its place. `costs` are the user's, by op.

        Engines with the same rules may share a `lowering` that remembers its results.
        """
        tables: list[KernelTable | EdgemeterError] = []
        pricing = costs, precision, lowering or lower_for
        for graph in graphs:
            try:
                tables.append(graph if isinstance(graph, EdgemeterError) else self._table(graph, *pricing))
            except EdgemeterError as error:
                tables.append(error)
        rows = [(table.rows, table.times) for table in tables if isinstance(table, KernelTable)]
        estimates = iter(estimate_many(self.cost_models, rows) if rows else ())
        return [
            self._prediction(table, next(estimates), precision) if isinstance(table, KernelTable) else table
            for table in tables
        ]

    def _table(self, graph: Graph, costs: Mapping[str, float], precision: str | None, lowering: Lower) -> KernelTable:
        if self.stored.model_format == "gguf" and graph.format != "gguf":
            cause = f"{self.name} is for language models in GGUF files or hf: folders"
            raise OtherKind(graph.name, cause, "Choose another from `edgemeter predictors`")
        if precision and is_quantized(graph):
            raise EdgemeterError(
                graph.name, "it is quantized already", "Leave out --precision, or give the float model"
            )
        lowered = lowering(graph, self.rules, self.stored.model_format, frozenset(costs), precision)
        with _assigning_blame(graph):
            table = kernel_table(self.cost_models, graph, lowered, costs)
            memory_mb = self.stored.memory.estimate(footprint(lowered)) if self.stored.memory else None
            doubts = *about_ram(graph, lowered, self.stored, memory_mb), *about_model(graph, self.stored)
        return table._replace(memory_mb=memory_mb, doubts=doubts)

    def _spread(self, table: KernelTable, found: Estimate) -> tuple[float, list[Doubt]]:
        """The sigma of the logarithm of a whole model's time, and the doubts that have widened it."""
        stored, sigmas, doubts = self.stored, [self.stored.spread], []
        if stored.model_format != ANY_FORMAT and not _runs_unconverted(table.format, stored.model_format):
            sigmas.append(_CONVERSION_SIGMA)
            message = (
                f"the predictor is for {stored.model_format} models, so this is an estimate for the converted model"
            )
            doubts.append(Doubt("converted", message, "bounded"))
        if self._ood_score:
            keys = {self.cost_models.keys[number]: count for number, count in Counter(found.keys).items()}
            sigmas.append(self._ood_score.sigma(descriptor_of(keys, found.mean_writes, found.mean_work)))
            if sigmas[-1] >= _OOD_WARNING:
                message = "the model is unlike the networks that the predictor was fitted to"
                doubts.append(Doubt("unlike_training", message, "bounded"))
        return math.hypot(*sigmas), doubts

    def _prediction(self, table: KernelTable, found: Estimate, precision: str | None) -> Outcome:
        if not 0 < found.total_ms < math.inf:
            return EdgemeterError(
                table.model, "its sizes give no finite time", "Check that it runs, and export it again"
            )
        sigma, widening = self._spread(table, found)
        doubts = [*table.doubts, *self._untimed.doubts(found, table), *widening]
        if table.unsupported:
            doubts.append(unsupported(list(table.unsupported)))
        low_ms, high_ms = found.interval(sigma)
        if doubts:
            low_ms = min(low_ms, found.total_ms - sum(doubt.fall_ms for doubt in doubts))
            high_ms += sum(doubt.rise_ms for doubt in doubts)
        stored, extra_ms = self.stored, sum(cost.latency_ms for cost in table.supplied)
        warnings = [*stored.notes, *table.notes, *(each.message for each in worth_a_warning(doubts, found.total_ms))]
        if table.unused:
            warnings.append(f"no op matches the cost given for {some(list(table.unused))}")
        memory_mb, memory_low_mb, memory_high_mb = table.memory_mb or (None, None, None)
        return Prediction(
            model=table.model,
            predictor=self.name,
            setup=stored.setup,
            latency_ms=found.total_ms + extra_ms,
            low_ms=low_ms + extra_ms,
            high_ms=high_ms + extra_ms,
            lower_bound=bool(table.unsupported),
            kernels=(*table.costs(found.kernel_ms), *table.supplied),
            free=table.free,
            unsupported=tuple(table.unsupported),
            warnings=tuple(warnings),
            doubts=tuple(doubts),
            dims=dict(table.dims),
            untimed_share=min(found.fallback_ms / ((found.total_ms + extra_ms) or 1), 1.0),
            precision=precision,
            memory_mb=memory_mb,
            memory_low_mb=memory_low_mb,
            memory_high_mb=memory_high_mb,
        )


def lower_for(
    graph: Graph, rules: Rules, model_format: str, skip: frozenset[str] = frozenset(), precision: str | None = None
) -> KernelGraph:
    """The kernels of `graph`, on a runtime that has these rules and reads this format."""
    like = "tflite" if model_format == ANY_FORMAT else FORMATS[model_format].ops_like
    quantizer = QUANTIZERS.get((model_format, precision or "")) or QUANTIZERS.get((like or "", precision or ""))
    is_native = graph.decoder or _runs_unconverted(graph.format, model_format)
    converter = ANY_FORMAT if model_format == ANY_FORMAT else like
    with _assigning_blame(graph):
        return lower(graph, rules, skip, None if is_native else converter, quantizer)


def _runs_unconverted(own_format: str, runtime_format: str) -> bool:
    own = FORMATS.get(own_format)
    return runtime_format in (own_format, own and own.packs)


@contextmanager
def _assigning_blame(graph: Graph) -> Iterator[None]:
    """Only after a failure is the Graph verified, which saves sound models the time."""
    try:
        yield
    except EdgemeterError:
        raise
    except Exception as error:
        try:
            verify(graph)
        except DamagedModel as damage:
            cause = f"its ops and shapes do not fit together: {brief(damage)}"
            raise EdgemeterError(graph.name, cause, "Check that it runs, and export it again") from error
        raise InternalError.of(graph.name, error) from error
