"""Finding the least of each kind of change that fits, and mixing kinds where that is not enough."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from edgemeter.advice import steps
from edgemeter.advice.peak import Peak
from edgemeter.advice.steps import Series, Step
from edgemeter.editing.editor import Edit, Editor
from edgemeter.editing.resizing import obstacle_to_editing
from edgemeter.editing.retraining import loses_weights
from edgemeter.editing.rewiring import costly_activations
from edgemeter.graph.counts import multiply_adds
from edgemeter.graph.model import Graph
from edgemeter.lowering.quantizers import is_quantized
from edgemeter.predicting.options import PredictOptions
from edgemeter.predicting.predictor import Predictor, on_threads, predict_one, stored_of
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.budget import is_doubtful
from edgemeter.records.doubts import of_kind

# Options are ranked by the share of the multiply-adds that they remove, plus these.
_PRECISIONS = {"fp16": 0.02, "dynamic": 0.05, "int8": 0.1, "int4": 0.3}
_WEIGHTS = {"Q8_0": 0.03, "Q5_K_M": 0.1, "Q4_K_M": 0.2, "Q4_0": 0.25}
_THREAD, _RELU = 0.005, 0.1
_HELPS = 0.97  # of the load, that a change must come under to be part of a mix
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


def _plan(step: Step) -> Plan:
    return Plan((step.words,), step.edit)


class Search:
    """A result's load is the largest share of a limit that it takes, so it is within the budget up to 1."""

    def __init__(self, graph: Graph, predictor: Predictor, options: PredictOptions) -> None:
        self.graph = graph
        self.predictor = predictor
        self.options = options
        self.base = Trial(Plan(()), graph, predict_one(predictor, graph, options))
        self.obstacle = "it is a language model" if graph.decoder or options.tokens else obstacle_to_editing(graph)
        self.editor = None if self.obstacle else Editor(graph)
        self._trials: dict[Plan, Trial | None] = {}
        self._aim: Callable[[Prediction], float] = self._load  # the figure to bring within the budget
        has_peak = options.budget.max_mb is not None and not (graph.decoder or options.tokens)
        self.peak = Peak(graph, stored_of(predictor)) if has_peak else None

    def run(self) -> list[Trial]:
        """The least changes that bring the whole interval within the budget.

        Failing that, those that bring the estimate within it. Failing that, the three nearest.
        """
        for end in ("high", "value"):
            self._aim = partial(self._load, end=end)
            if self._is_within(self.base):
                return []
            if found := self._lighter(self._within()):
                return sorted(found, key=lambda each: (self.needs_retraining(each), self._amount(each)))
        tried = self._lighter(list(filter(None, self._trials.values())))
        return sorted(tried, key=lambda each: self._load(each.found))[:3]

    def _load(self, found: Prediction, end: str = "value") -> float:
        """Of the estimates, or of the `high` ends of their intervals."""
        return max(getattr(quantity.of(found), end, 0.0) / limit for quantity, limit in self.options.budget.limits())

    def _left(self, trial: Trial) -> float:
        """The share of the model's own load that it has."""
        return self._load(trial.found) / self._load(self.base.found)

    def _is_within(self, trial: Trial) -> bool:
        """A doubt with no bound does not count here, since no change would settle it."""
        return self._aim(trial.found) <= 1 and not of_kind("certain", trial.found.doubts)

    def _lighter(self, trials: Sequence[Trial]) -> list[Trial]:
        distinct = {trial.plan: trial for trial in trials}
        return [each for each in distinct.values() if self._left(each) < 1]

    def _within(self) -> list[Trial]:
        switches = [list(filter(None, map(self._attempt, kind))) for kind in self._switches()]
        found = [each for kind in switches for each in kind if self._is_within(each)]
        whole, stages = self._series()
        reachable = [each for each in stages if each and each[-1].guess * self._aim(self.base.found) < 1]
        for series in whole + reachable:
            found += self._first_within(list(map(_plan, series)), [each.guess for each in series])
        if len(found) < 2:
            found += self._mixes(switches, whole)
        return found

    def _attempt(self, plan: Plan) -> Trial | None:
        if plan not in self._trials:
            self._trials[plan] = self._predicted(plan)
        return self._trials[plan]

    def _predicted(self, plan: Plan) -> Trial | None:
        """None if the model can't take it, or if the predictor knows too little of the result."""
        graph = self.editor.apply(plan.edit) if self.editor and plan.edit else self.graph
        if graph is None:
            return None
        options = self.options._replace(**{"weights" if graph.decoder else "precision": plan.precision})  # type: ignore[arg-type]
        found = predict_one(on_threads(self.predictor, plan.threads), graph, options)
        known = {doubt.identity for doubt in self.base.found.doubts}
        added = [doubt for doubt in found.doubts if doubt.identity not in known]
        if found.verdict != "fits" and (of_kind("unbounded", added) or is_doubtful(found.latency_ms, added)):
            return None
        return Trial(plan, graph, found)

    def _switches(self) -> Iterator[list[Plan]]:
        """Changes that have no degrees. Those of one kind exclude each other."""
        graph = self.graph
        editor = self.editor
        own = self.predictor.setup.threads or 1
        yield [Plan((f"{count} threads",), threads=count) for count in self.predictor.threads if count > own]
        if graph.decoder:
            yield [Plan((f"{name} weights",), precision=name) for name in _WEIGHTS]
        elif not is_quantized(graph):
            yield [Plan((f"quantize to {name}",), precision=name) for name in _PRECISIONS]
        if editor is None:
            return
        if graph.hides_shapes or any(tensor.overridable for node in graph.nodes for tensor in node.inputs):
            yield [Plan(("fix the input shapes, and store the weights as constants",), Edit())]
        if costly_activations(editor.plain.graph):
            yield [Plan(("ReLU for every costlier activation",), Edit(relu=True))]
        rounding = [Edit(multiple=each) for each in (8, 16) if editor.plain.units(Edit(multiple=each))]
        yield [Plan((f"channels rounded to multiples of {each.multiple}",), each) for each in rounding]

    def _series(self) -> tuple[list[Series], list[Series]]:
        """Those for the whole model, and those for one stage."""
        if not (editor := self.editor):
            return [], []
        whole = [steps.lengths(editor), steps.widths(editor), steps.blocks(editor, self.base.found)]
        stages = list(steps.stage_widths(editor, self.base.found)) if self.options.budget.max_ms else []
        max_mb, peak_mb = self.options.budget.max_mb, self.base.found.memory_high_mb
        if self.peak and max_mb and peak_mb and max_mb < peak_mb:
            stages.append(steps.peak_widths(editor, self.peak.layers_over(max_mb / peak_mb)))
        return whole, stages

    def _first_within(self, plans: Sequence[Plan], guesses: Sequence[float], start: float = 1.0) -> list[Trial]:
        """The first of the plans that is within the budget, if one is. A line through the nearest two places each try.

        `start` is the share of the load that is left where the guess is 1.
        """
        best: list[Trial] = []
        untried = list(range(len(plans)))
        over = (1.0, start * self._aim(self.base.found))
        under = (0.0, 0.0)
        while untried:
            wanted = under[0] + (over[0] - under[0]) * (1 - under[1]) / max(over[1] - under[1], 1e-9)
            untried.remove(index := next((index for index in untried if guesses[index] <= wanted), untried[-1]))
            if (trial := self._attempt(plans[index])) is None:
                continue
            point = guesses[index], self._aim(trial.found)
            if self._is_within(trial):
                best = [trial]
                under = point
                untried = [each for each in untried if each < index]
            else:
                over = point
                untried = [each for each in untried if each > index]
        return best

    def _mixes(self, switches: list[list[Trial]], whole: list[Series]) -> Iterator[Trial]:
        """One that needs no retraining, one that keeps the precision, and one of everything."""
        lightest = (min(kind, key=self._left) for kind in switches if kind)
        helpful = [each for each in lightest if self._left(each) < _HELPS]
        if self.editor and whole:
            whole = [[x for x in whole[0] if self.editor.plain.with_lengths(x.edit.lengths) is not None], *whole[1:]]
        choices = (
            ([trial for trial in helpful if not self.needs_retraining(trial)], whole[:1]),
            ([trial for trial in helpful if not trial.plan.precision], whole),
            (helpful, whole),
        )
        tried = []
        for chosen, kinds in choices:
            if (key := ([each.plan for each in chosen], len(kinds := list(filter(None, kinds))))) not in tried:
                tried.append(key)
                yield from self._mix(chosen, kinds) if len(chosen) + len(kinds) > 1 else ()

    def _mix(self, chosen: list[Trial], kinds: list[Series]) -> list[Trial]:
        start = Plan(())
        left = 1.0
        for each in chosen:
            start = start.plus(each.plan)
            left *= self._left(each)
        mixes = {start: 1.0} if chosen else {}
        for share in (each / _MIX_STEPS for each in range(1, _MIX_STEPS + 1)):
            plan = start
            guess = 1.0
            for step in (series[count - 1] for series in kinds if (count := round(share * len(series)))):
                plan = plan.plus(_plan(step))
                guess = guess * step.guess
            mixes |= {plan: guess} if plan.words else {}
        return self._first_within(list(mixes), list(mixes.values()), left)

    def needs_retraining(self, trial: Trial) -> bool:
        edit = trial.plan.edit or Edit()
        if edit._replace(lengths=()) != Edit():
            return True
        if not (edit.lengths and self.editor):
            return False
        plain = self.editor.plain
        return loses_weights(self.graph, plain.graph, trial.graph, is_image=bool(plain.sides))

    def _amount(self, trial: Trial) -> float:
        plan = trial.plan
        before, after = (multiply_adds(each) or 1 for each in (self.graph, trial.graph))
        switched = (_PRECISIONS | _WEIGHTS).get(plan.precision or "", 0) + _THREAD * (plan.threads or 0)
        return abs(1 - after / before) + switched + _RELU * bool(plan.edit and plan.edit.relu)
