"""Finding the least of each kind of change that fits, and mixing kinds where that is not enough."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from edgemeter.api.advice import ladders
from edgemeter.api.advice.ladders import Ladder, Step
from edgemeter.api.predictions.answers import PredictOptions
from edgemeter.api.predictions.predictor import Predictor, on_threads, predict_one
from edgemeter.editing.editor import Edit, Editor
from edgemeter.editing.resizing import obstacle_to_editing
from edgemeter.editing.rewiring import costly_activations
from edgemeter.graph.counts import multiply_adds
from edgemeter.graph.model import Graph
from edgemeter.lowering.quantizers import is_quantized
from edgemeter.predictor.prediction import Prediction, judged
from edgemeter.records.budget import MAX_UNTIMED_SHARE, MISSED

T = TypeVar("T")

# Options are ranked by the share of the multiply-adds that they remove, plus these.
_PRECISIONS = {"fp16": 0.02, "dynamic": 0.05, "int8": 0.1, "int4": 0.3}
_WEIGHTS = {"Q8_0": 0.03, "Q5_K_M": 0.1, "Q4_K_M": 0.2, "Q4_0": 0.25}
_THREAD, _RELU = 0.005, 0.1
_HELPS = 0.97  # of the time, that a change must come under to be part of a mix
_MIX_STEPS = 10


class Plan(NamedTuple):
    words: tuple[str, ...]
    edit: Edit | None = None  # None: the model's own file
    precision: str | None = None
    threads: int | None = None

    def plus(self, other: "Plan") -> "Plan":
        fields = zip(self.edit or Edit(), other.edit or Edit(), Edit(), strict=True)
        edit = (self.edit or other.edit) and Edit._make(own if new == plain else new for own, new, plain in fields)
        return Plan(self.words + other.words, edit, other.precision or self.precision, other.threads or self.threads)


class Trial(NamedTuple):
    plan: Plan
    graph: Graph
    found: Prediction

    @property
    def fits(self) -> bool:
        return self.found.verdict not in MISSED


def _plan(step: Step) -> Plan:
    return Plan((step.words,), step.edit)


class Search:
    def __init__(self, graph: Graph, predictor: Predictor, options: PredictOptions, max_ms: float) -> None:
        self.graph, self.predictor, self.options, self.max_ms = graph, predictor, options, max_ms
        self.base = Trial(Plan(()), graph, judged(predict_one(predictor, graph, options), max_ms))
        self.obstacle = "it is a language model" if graph.decoder or options.tokens else obstacle_to_editing(graph)
        self.editor = None if self.obstacle else Editor(graph)
        self.trials: list[Trial] = []

    def attempt(self, plan: Plan) -> Trial | None:
        """None if the model can't take it, or if the predictor knows too little of the result."""
        graph = self.editor.apply(plan.edit) if self.editor and plan.edit else self.graph
        if graph is None:
            return None
        options = self.options._replace(**{"weights" if graph.decoder else "precision": plan.precision})  # type: ignore[arg-type]
        found = judged(predict_one(on_threads(self.predictor, plan.threads), graph, options), self.max_ms)
        if (found.untimed_share or 0) >= MAX_UNTIMED_SHARE > (self.base.found.untimed_share or 0):
            return None
        self.trials.append(Trial(plan, graph, found))
        return self.trials[-1]

    def run(self) -> list[Trial]:
        """Those that fit, with the least change first. If none does, the three nearest."""
        switches = [list(filter(None, map(self.attempt, kind))) for kind in self._switches()]
        fitting = [each for kind in switches for each in kind if each.fits]
        whole, stages = self._ladders()
        reachable = [each for each in stages if each and each[-1].guess * self.base.found.latency_ms < self.max_ms]
        for ladder in whole + reachable:
            fitting += self._climb(list(map(_plan, ladder)), [each.guess for each in ladder])
        if len(fitting) < 2:
            fitting += self._mixes(switches, whole)
        if len({each.plan for each in fitting}) == 1 and (only := fitting[0].found).verdict == "close":
            fitting += self._with_room(whole, self.max_ms * only.latency_ms / only.high_ms)
        distinct = {
            each.plan: each for each in fitting or self.trials if each.found.latency_ms < self.base.found.latency_ms
        }
        if fitting:
            return sorted(distinct.values(), key=lambda each: (self.needs_retraining(each), self._amount(each)))
        return sorted(distinct.values(), key=lambda each: each.found.latency_ms)[:3]

    def _switches(self) -> Iterator[list[Plan]]:
        """Changes that have no degrees. Those of one kind exclude each other."""
        graph, editor, own = self.graph, self.editor, self.predictor.setup.threads or 1
        yield [Plan((f"{count} threads",), threads=count) for count in self.predictor.threads if count > own]
        if graph.decoder:
            yield [Plan((f"{name} weights",), precision=name) for name in _WEIGHTS]
        elif not is_quantized(graph):
            yield [Plan((f"quantize to {name}",), precision=name) for name in _PRECISIONS]
        if editor is None:
            return
        if graph.hides_shapes or any(each.overridable for node in graph.nodes for each in node.inputs):
            yield [Plan(("fix the input shapes, and store the weights as constants",), Edit())]
        if costly_activations(editor.plain.graph):
            yield [Plan(("ReLU for every costlier activation",), Edit(relu=True))]
        rounding = [Edit(multiple=each) for each in (8, 16) if editor.plain.units(Edit(multiple=each))]
        yield [Plan((f"channels rounded to multiples of {each.multiple}",), each) for each in rounding]

    def _ladders(self) -> tuple[list[Ladder], list[Ladder]]:
        """Those for the whole model, and those for one stage."""
        if not (editor := self.editor):
            return [], []
        whole = [ladders.lengths(editor), ladders.widths(editor), ladders.blocks(editor, self.base.found)]
        return whole, list(ladders.stage_widths(editor, self.base.found))

    def _with_room(self, whole: list[Ladder], max_ms: float) -> Iterator[Trial]:
        """Larger changes, whose whole interval is within the budget."""
        for ladder in whole:
            yield from self._climb(list(map(_plan, ladder)), [each.guess for each in ladder], max_ms=max_ms)

    def _climb(
        self, plans: Sequence[Plan], guesses: Sequence[float], start_ms: float | None = None, max_ms: float = 0
    ) -> list[Trial]:
        """The first of the plans that fits, if one does. Each try is placed by a line through the nearest two."""
        best, max_ms = list[Trial](), max_ms or self.max_ms
        untried, over, under = list(range(len(plans))), (1.0, start_ms or self.base.found.latency_ms), (0.0, 0.0)
        while untried:
            wanted = under[0] + (over[0] - under[0]) * (max_ms - under[1]) / max(over[1] - under[1], 1e-9)
            untried.remove(index := next((each for each in untried if guesses[each] <= wanted), untried[-1]))
            if (trial := self.attempt(plans[index])) is None:
                continue
            point = guesses[index], trial.found.latency_ms
            if trial.found.latency_ms <= max_ms:
                best, under, untried = [trial], point, [each for each in untried if each < index]
            else:
                over, untried = point, [each for each in untried if each > index]
        return [each for each in best if each.fits]

    def _mixes(self, switches: list[list[Trial]], whole: list[Ladder]) -> Iterator[Trial]:
        """One that needs no retraining, one that keeps the precision, and one of everything."""
        fastest = (min(kind, key=lambda each: each.found.latency_ms) for kind in switches if kind)
        helpful = [each for each in fastest if each.found.latency_ms < _HELPS * self.base.found.latency_ms]
        if self.editor and whole:
            whole = [[x for x in whole[0] if self.editor.plain.with_lengths(x.edit.lengths) is not None], *whole[1:]]
        choices = (
            ([each for each in helpful if not self.needs_retraining(each)], whole[:1]),
            ([each for each in helpful if not each.plan.precision], whole),
            (helpful, whole),
        )
        tried = []
        for chosen, kinds in choices:
            if (key := ([each.plan for each in chosen], len(kinds := list(filter(None, kinds))))) not in tried:
                tried.append(key)
                yield from self._mix(chosen, kinds) if len(chosen) + len(kinds) > 1 else ()

    def _mix(self, chosen: list[Trial], kinds: list[Ladder]) -> list[Trial]:
        start, start_ms = Plan(()), self.base.found.latency_ms
        for each in chosen:
            start, start_ms = start.plus(each.plan), start_ms * each.found.latency_ms / self.base.found.latency_ms
        mixes = {start: 1.0} if chosen else {}
        for share in (each / _MIX_STEPS for each in range(1, _MIX_STEPS + 1)):
            plan, guess = start, 1.0
            for step in (ladder[count - 1] for ladder in kinds if (count := round(share * len(ladder)))):
                plan, guess = plan.plus(_plan(step)), guess * step.guess
            mixes |= {plan: guess} if plan.words else {}
        return self._climb(list(mixes), list(mixes.values()), start_ms)

    def needs_retraining(self, trial: Trial) -> bool:
        """A shorter sequence only uses less of a table of positions. For an image, such a table would be resampled."""
        edit = trial.plan.edit or Edit()
        if edit._replace(lengths=()) != Edit():
            return True
        if not (edit.lengths and self.editor):
            return False
        is_image = bool(self.editor.plain.sides)
        return any(
            old.constant and old.shape != new.shape and (is_image or node.op.family in ("conv", "matmul"))
            for node, now in zip(self.editor.plain.graph.nodes, trial.graph.nodes, strict=True)
            for old, new in zip(node.inputs, now.inputs, strict=True)
        )

    def _amount(self, trial: Trial) -> float:
        plan, (before, after) = trial.plan, (multiply_adds(each) or 1 for each in (self.graph, trial.graph))
        switched = (_PRECISIONS | _WEIGHTS).get(plan.precision or "", 0) + _THREAD * (plan.threads or 0)
        return abs(1 - after / before) + switched + _RELU * bool(plan.edit and plan.edit.relu)
