"""From a batch of workloads to their predictions."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from threading import Lock
from typing import Any, NamedTuple, cast

from msgspec.structs import replace

from edgemeter.formats.catalog import is_for_language
from edgemeter.formats.network.layers import Layers
from edgemeter.graph.model import Graph
from edgemeter.lowering.dialects import ANY_FORMAT, dialect_of
from edgemeter.lowering.footprint import footprint
from edgemeter.lowering.kernel_graph import KernelGraph, Rules
from edgemeter.lowering.partitions import splits_models
from edgemeter.lowering.passes import Cut
from edgemeter.lowering.quantizers import is_quantized
from edgemeter.lowering.static_memory import static_amounts
from edgemeter.predictor.block_memo import BlockMemo
from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.domain import OodScore
from edgemeter.predictor.estimating import Times, estimate_many
from edgemeter.predictor.file import PredictorFile
from edgemeter.predictor.kernel_table import KernelTable, kernel_table
from edgemeter.predictor.lowering import blamed, lower_for, runs_unconverted
from edgemeter.predictor.obstacles import about_model, about_ram, about_room, unsupported
from edgemeter.predictor.prediction import Basis, KernelCost, KernelsOnDemand, Prediction
from edgemeter.predictor.prices import Prices
from edgemeter.predictor.quantities.energy import EnergyModel, is_integer
from edgemeter.predictor.quantities.memory import runtime_memory, usual_memory
from edgemeter.predictor.replies import bandwidth, check_command, other_attention, past_context, reply_fields
from edgemeter.predictor.untimed import Untimed
from edgemeter.predictor.workloads import Priced, Workload, combined
from edgemeter.records.doubts import Doubt, worth_a_warning
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.quantities import ENERGY, Estimate
from edgemeter.records.results.steps import audio_fields
from edgemeter.records.runtimes import is_microcontroller, processor_of

Outcome = Prediction | EdgemeterError

MOST_REMEMBERED = 1 << 15  # kernels, and blocks, for each predictor. Past that it starts afresh
_CONVERSION_SIGMA = 0.2
_OOD_WARNING = 0.06  # the added sigma that is worth a warning, past what left-out families showed
_UNLIKE = Doubt("unlike_training", "the model is unlike the networks that the predictor was fitted to", "bounded")


class OtherKind(EdgemeterError):
    """The predictor is for another kind of model."""


class Pricing(NamedTuple):
    costs: Mapping[str, float]  # the user's, by op
    precision: str | None = None
    # Engines with the same rules may share one that remembers its results.
    lower: Callable[[Graph, Rules, str, frozenset[str], str | None], KernelGraph] = lower_for


class Engine:
    def __init__(self, name: str, stored: PredictorFile) -> None:
        self.name = name
        self.stored = stored
        self.rules = frozenset(stored.rules)
        self.cost_models = CostModels(stored)
        self._is_for_language = is_for_language(stored.model_format)
        self._memory = stored.memory or usual_memory(stored.setup, is_for_language=self._is_for_language)
        self._runtime_mb = runtime_memory(stored.memory, stored.setup)
        self._untimed = Untimed(stored, self.cost_models)
        self._ood_score = OodScore(stored.familiar) if stored.familiar else None
        self._basis = _basis_of(stored)
        self._unit = processor_of(stored.setup)
        self._is_microcontroller = is_microcontroller(stored.setup)
        converter = dialect_of(stored.model_format).converter
        needs_whole_model = self._is_microcontroller or splits_models(self.rules) or (converter and converter.rewrite)
        self._takes_blocks = not (self._is_for_language or needs_whole_model)
        self._lock = Lock()
        self._forget()

    def _forget(self) -> None:
        """Ids mean nothing without their prices, so both go together."""
        self._prices = Prices(self.cost_models)
        lower = partial(_lower_block, self.rules, self.stored.model_format)
        self._blocks = BlockMemo(self.stored, self._memory, self._prices, lower)

    def predict(self, workloads: Sequence[Workload | EdgemeterError], pricing: Pricing) -> list[Outcome]:
        """One that can't be predicted gives its error in its place."""
        tables: list[list[KernelTable] | EdgemeterError] = []
        models = []
        with self._lock:
            if max(len(self._prices), len(self._blocks)) > MOST_REMEMBERED:
                self._forget()
            for workload in workloads:
                try:
                    if isinstance(workload, EdgemeterError):
                        raise workload
                    tables.append(own := self._tables(workload, pricing))
                    models += [(table.ids, table.times) for table in own]
                except EdgemeterError as error:
                    tables.append(error)
            times = iter(estimate_many(self._prices, models, self._ood_score) if models else ())
            return [
                own if isinstance(own, EdgemeterError) else self._outcome(cast(Workload, workload), own, times, pricing)
                for workload, own in zip(workloads, tables, strict=True)
            ]

    def _tables(self, workload: Workload, pricing: Pricing) -> list[KernelTable]:
        """One for each step, and then for each point of a reply's curve."""
        steps = workload.steps
        if not isinstance(steps, Layers):
            curve = workload.reply.curve if workload.reply else ()
            return [self._table(step.graph, pricing) for step in (*steps, *curve)]
        is_plain = self._takes_blocks and not (pricing.costs or pricing.precision)
        return [(is_plain and self._blocks.table(steps)) or self._table(steps.graph(), pricing)]

    def _table(self, graph: Graph, pricing: Pricing) -> KernelTable:
        stored = self.stored
        if self._is_for_language and graph.format != stored.model_format:
            cause = f"{self.name} is for language models in GGUF files or hf: folders"
            raise OtherKind(graph.name, cause, "Choose another from `edgemeter predictors`")
        if pricing.precision and is_quantized(graph):
            fix = "Leave out --precision, or give the float model"
            raise EdgemeterError(graph.name, "it is quantized already", fix)
        lowered = pricing.lower(graph, self.rules, stored.model_format, frozenset(pricing.costs), pricing.precision)
        try:
            table = kernel_table(self._prices, graph, lowered, pricing.costs)
            table.doubts = *self._add_memory(table, graph, lowered), *about_model(graph, stored)
        except EdgemeterError:
            raise
        except Exception as error:
            raise blamed(graph, error) from error
        return table

    def _add_memory(self, table: KernelTable, graph: Graph, lowered: KernelGraph) -> list[Doubt]:
        """Returns the doubts of whether the device has that much."""
        stored = self.stored
        amounts = footprint(lowered)
        if not self._is_microcontroller:
            table.memory = self._memory.estimate(amounts)
            return list(about_ram(graph, amounts, stored))
        amounts |= static_amounts(lowered)
        table.memory = self._memory.estimate(amounts)
        table.flash = stored.flash.estimate(amounts) if stored.flash else None
        return [*about_room("ram", table.memory, stored.setup), *about_room("flash", table.flash, stored.setup)]

    def _outcome(
        self, workload: Workload, tables: list[KernelTable], every: Iterator[Times], pricing: Pricing
    ) -> Outcome:
        predictions = []
        for table, times in list(zip(tables, every, strict=False)):
            if not 0 < times.total_ms < math.inf:
                fix = "Check that it runs, and export it again"
                return EdgemeterError(table.model, "its sizes give no finite time", fix)
            predictions.append(self._prediction(table, times, pricing.precision, workload.is_held))
        found = self._whole(workload, predictions)
        return replace(found, **audio_fields(found.latency_ms, workload.audio_s)) if workload.audio_s else found

    def _whole(self, workload: Workload, predictions: list[Prediction]) -> Prediction:
        steps, reply = workload.steps, workload.reply
        if isinstance(steps, Layers) or (len(steps) == steps[0].calls == 1 and not reply):
            return predictions[0]
        priced = list(map(Priced, steps, predictions))
        if not reply:
            return combined(priced)
        curve = list(map(Priced, reply.curve, predictions[len(steps) :]))
        # A table of CNNs does not show how fast its device reads weights.
        bytes_per_ms = 0.0 if self.cost_models.is_from_table else bandwidth(self.cost_models)
        fields = reply_fields(reply.tokens, priced, curve, bytes_per_ms)
        setup = reply.tokens.cache.stated_in(self.stored.setup)
        doubts = [*past_context(reply), *other_attention(reply, self.stored.setup)]
        command = check_command(reply, setup) if steps[0].graph.decoder else None
        return replace(combined(priced, doubts), fps=None, setup=setup, check_command=command, **fields)

    def _spread(self, table: KernelTable, times: Times) -> tuple[float, list[Doubt]]:
        """The sigma of the logarithm of a whole model's time, and the doubts that have widened it."""
        model_format = self.stored.model_format
        sigma = math.hypot(self.stored.spread, times.ood_sigma)
        doubts = []
        if model_format != ANY_FORMAT and not runs_unconverted(table.format, model_format):
            sigma = math.hypot(sigma, _CONVERSION_SIGMA)
            message = f"the predictor is for {model_format} models, so this is an estimate for the converted model"
            doubts.append(Doubt("converted", message, "bounded"))
        if self._ood_score and times.ood_sigma >= self._ood_score.domain.largest_step + _OOD_WARNING:
            doubts.append(_UNLIKE)
        return sigma, doubts

    def _prediction(self, table: KernelTable, times: Times, precision: str | None, is_held: bool) -> Prediction:
        total_ms = times.total_ms
        sigma, widening = self._spread(table, times)
        doubts = [*table.doubts, *self._untimed.doubts(times, table), *widening]
        if table.unsupported:
            doubts.append(unsupported(list(table.unsupported)))
        low_ms, high_ms = times.interval(sigma)
        warnings = [*self.stored.notes, *table.notes]
        if doubts:
            low_ms = min(low_ms, total_ms - sum([doubt.fall_ms for doubt in doubts]))
            high_ms += sum([doubt.rise_ms for doubt in doubts])
            warnings += [doubt.message for doubt in worth_a_warning(doubts, total_ms)]
        extra_ms = sum([cost.latency_ms for cost in table.supplied])
        kernels = KernelsOnDemand(_kernels, table, times, self._unit)
        memory_mb, memory_low_mb, memory_high_mb = table.memory or (None, None, None)
        found = Prediction(
            model=table.model,
            predictor=self.name,
            setup=self.stored.setup,
            latency_ms=total_ms + extra_ms,
            low_ms=low_ms + extra_ms,
            high_ms=high_ms + extra_ms,
            lower_bound=bool(table.unsupported),
            kernels=cast("tuple[KernelCost, ...]", kernels) if is_held else tuple(kernels),
            free=table.free,
            unsupported=tuple(table.unsupported),
            warnings=tuple(warnings),
            doubts=tuple(doubts),
            dims=dict(table.dims or ()),
            untimed_share=min(times.fallback_ms / (total_ms + extra_ms), 1.0),
            precision=precision,
            basis=self._basis,
            fps=1000 / (total_ms + extra_ms),
            memory_mb=memory_mb,
            memory_low_mb=memory_low_mb,
            memory_high_mb=memory_high_mb,
            runtime_memory_mb=self._runtime_mb,
            flash_mb=table.flash.value if table.flash else None,
        )
        return self._with_energy(found, times) if self.stored.energy else found

    def _with_energy(self, found: Prediction, times: Times) -> Prediction:
        model = cast(EnergyModel, self.stored.energy)
        kernels = zip(times.numbers.tolist(), times.kernel_ms, strict=True)
        integer_ms = sum(ms for number, ms in kernels if is_integer(self.cost_models.keys[number]))
        energy = model.estimate(Estimate(found.latency_ms, found.low_ms, found.high_ms), integer_ms / found.latency_ms)
        fields: dict[str, Any] = ENERGY.fields(energy)
        return replace(found, energy_includes=model.includes, **fields)


def _basis_of(stored: PredictorFile) -> Basis:
    if stored.setup.simulator:
        return "simulated"
    return "published" if stored.credit and not stored.calibration else "measured"


def _kernels(table: KernelTable, times: Times, unit: str | None) -> list[KernelCost]:
    return [*table.listing.costs(times.kernel_ms, unit), *table.supplied]


def _lower_block(rules: Rules, model_format: str, graph: Graph, cut: Cut | None) -> KernelGraph:
    return lower_for(graph, rules, model_format, cut=cut)
