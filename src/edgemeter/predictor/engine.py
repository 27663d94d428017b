"""From a batch of models to their predictions."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from edgemeter.formats.input_shapes import InputShapes
from edgemeter.formats.json_lines import Line
from edgemeter.formats.reading import named_ir, read_ir_named
from edgemeter.graph.model import Graph
from edgemeter.predictor.bill import Bill, bill_of
from edgemeter.predictor.doubts import kernel_doubts, unlike_float_cnn, unseen_ops
from edgemeter.predictor.estimating import Estimate, estimate_many
from edgemeter.predictor.familiarity import Strangeness, outline_of
from edgemeter.predictor.kernels import Lowered, lower
from edgemeter.predictor.one_pass import OnePass, suits
from edgemeter.predictor.plan import Rules
from edgemeter.predictor.prediction import KernelCost, Prediction
from edgemeter.predictor.pricing import Pricer
from edgemeter.predictor.stored import ANY_FORMAT, Stored
from edgemeter.records.collecting import collector_paused
from edgemeter.records.errors import EdgemeterError, UsageError, some
from edgemeter.runtimes.loading import load_graph

Outcome = Prediction | EdgemeterError

_CONVERSION_SPREAD = 0.2
_STRANGE = 0.06  # the added spread that is worth a warning


class Asking(NamedTuple):
    """The options of a prediction. The keys of `costs` are in lower case."""

    shapes: InputShapes
    signature: str | None
    costs: dict[str, float]

    @staticmethod
    def of(shapes: InputShapes | None, signature: str | None, op_costs: Mapping[str, float] | None) -> "Asking":
        try:
            costs = {name.lower(): float(ms) for name, ms in (op_costs or {}).items()}
        except (AttributeError, TypeError, ValueError) as error:
            raise UsageError("op_costs", "it is not names with numbers", 'Write it as {"MyOp": 0.4}') from error
        if not all(0 <= ms < math.inf for ms in costs.values()):
            raise UsageError("--op-cost", "a cost is negative or not finite", "Give milliseconds")
        return Asking(shapes or {}, signature, costs)


class Opened:
    """A model that has been read as far as every predictor needs. IR becomes a Graph only if one asks."""

    def __init__(self, model: Any, asking: Asking) -> None:
        self.ir: Mapping[str, Any] | None = None
        self._graph: Graph | None = None
        self._asking = asking
        if isinstance(model, Line):
            self.name, self.ir = model.named_ir()
        elif (named := named_ir(model)) is not None:
            self.name, self.ir = named
        else:
            self._graph = load_graph(model, asking.shapes, asking.signature)
            self.name = self._graph.name

    def graph(self) -> Graph:
        self._graph = self._graph or read_ir_named(self.name, self.ir or {}, *self._asking[:2])
        return self._graph


class Engine:
    def __init__(self, name: str, stored: Stored) -> None:
        self.name, self.stored = name, stored
        self.rules, self.pricer = frozenset(stored.rules), Pricer(stored)
        self._trained = {kind.partition("/")[0] for kind, model in stored.kinds.items() if model.samples}
        self._strangeness = stored.familiar and Strangeness(stored.familiar)
        self._out_of_scope = lru_cache(1024)(self._judge_scope)
        as_tflite = stored.model_format in (ANY_FORMAT, "tflite") and suits(self.rules)
        self._one_pass = OnePass(self.pricer) if as_tflite else None

    @collector_paused()
    def predict(self, models: Sequence[Any], asking: Asking) -> list[Outcome]:
        """A model that can't be predicted gives its error in its place."""
        bills: list[Bill | EdgemeterError] = []
        for model in models:
            try:
                bills.append(model if isinstance(model, EdgemeterError) else self._bill(model, asking))
            except EdgemeterError as error:
                bills.append(error)
        priced = [(bill.rows, bill.times) for bill in bills if isinstance(bill, Bill)]
        estimates = iter(estimate_many(self.pricer, priced) if priced else ())
        return [self._prediction(bill, next(estimates)) if isinstance(bill, Bill) else bill for bill in bills]

    def _bill(self, model: Any, asking: Asking) -> Bill:
        opened = model if isinstance(model, Opened) else Opened(model, asking)
        plain = opened.ir is not None and not any(asking)
        if plain and self._one_pass and (bill := self._one_pass.bill(opened.name, opened.ir or {})):
            return bill
        graph = opened.graph()
        return bill_of(
            self.pricer,
            graph,
            lower_for(graph, self.rules, self.stored.model_format, frozenset(asking.costs)),
            asking.costs,
        )

    def _judge_scope(self, numbers: frozenset[int]) -> tuple[str | None, set[int]]:
        """How a model of these kinds is unlike a float CNN, and the kinds whose op was never trained on."""
        kinds = {self.pricer.kinds[number]: number for number in numbers}
        return unlike_float_cnn(kinds), {kinds[kind] for kind in kinds if kind.partition("/")[0] not in self._trained}

    def _prediction(self, bill: Bill, found: Estimate) -> Outcome:
        if not 0 <= found.total_ms < math.inf:
            return EdgemeterError(
                bill.model, "its sizes give no finite time", "Check that it runs, and export it again"
            )
        stored, counts = self.stored, Counter(found.kinds)
        kinds = {self.pricer.kinds[number]: count for number, count in counts.items()}
        foreign = stored.model_format not in (bill.format, ANY_FORMAT)
        strange = (
            self._strangeness.spread(outline_of(kinds, found.mean_writes, found.mean_work))
            if self._strangeness
            else 0.0
        )
        low_ms, high_ms = found.interval(math.hypot(stored.spread, _CONVERSION_SPREAD * foreign, strange))
        warnings = [*stored.notes, *bill.notes, *kernel_doubts(found, bill, self.pricer)]
        if stored.scope:
            unlike, unseen = self._out_of_scope(frozenset(counts))
            if not unlike and (unseen or bill.unsupported):
                unlike = unseen_ops(found, bill, unseen)
            if unlike:
                warnings.append(f"this model {unlike}, but the predictor saw only {stored.scope}; calibrate or measure")
        if strange >= _STRANGE:
            warnings.append("the model is unlike the networks that the predictor was fitted to; the interval is wider")
        if foreign:
            warnings.append(
                f"the predictor is for {stored.model_format} models, so this is an estimate for the converted model"
            )
        if bill.unsupported:
            warnings.append(
                f"a lower bound: no cost for {some(list(bill.unsupported))}; give --op-cost OP=MS to count it"
            )
        if bill.unused:
            warnings.append(f"no op matches the cost given for {some(list(bill.unused))}")
        extra_ms = sum(cost.latency_ms for cost in bill.supplied)
        return Prediction(
            model=bill.model,
            predictor=self.name,
            setup=stored.setup,
            latency_ms=found.total_ms + extra_ms,
            low_ms=low_ms + extra_ms,
            high_ms=high_ms + extra_ms,
            lower_bound=bool(bill.unsupported),
            kernels=(*map(KernelCost, bill.names, bill.ops, found.kernel_ms, bill.fused), *bill.supplied),
            free=bill.free,
            unsupported=tuple(bill.unsupported),
            warnings=tuple(warnings),
            untimed_share=min(found.stand_in_ms / ((found.total_ms + extra_ms) or 1), 1.0),
        )


def lower_for(graph: Graph, rules: Rules, model_format: str, skip: frozenset[str] = frozenset()) -> Lowered:
    """The kernels of `graph`, on a runtime that has these rules and reads this format."""
    target = "tflite" if model_format == ANY_FORMAT else None if graph.format == model_format else model_format
    try:
        return lower(graph, rules, skip, target)
    except (ValueError, LookupError, ArithmeticError, TypeError, StopIteration) as error:
        cause = "its ops and shapes do not fit together"
        raise EdgemeterError(graph.name, cause, "Check that it runs, and export it again") from error
