"""One model, repaired and calibrated once, from which any choice of steps can be written."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

from edgemeter.formats.extras import quietly
from edgemeter.graph.model import Graph, Node
from edgemeter.prepare.checking import FailedCheck
from edgemeter.prepare.quantization.calibration import Range, ranges_of
from edgemeter.prepare.quantization.quantizer import Plan, Quantizer, Work, quantizer_of
from edgemeter.prepare.quantization.steps import STATIC, STEPS, Choice
from edgemeter.prepare.repair.float_model import Key, factor_key, key_of
from edgemeter.prepare.repair.repairing import Repaired
from edgemeter.prepare.resources import shortage
from edgemeter.records.errors import EdgemeterError, brief

T = TypeVar("T")

_ROOM = 2  # 16 bits can spare one for values that the samples never reached


class Workbench:
    def __init__(self, work: Work, least_gain: float | None, calibration: str) -> None:
        """A repair is made if it divides a layer's noise by `least_gain`. With None, none is."""
        self.work = work
        self.least_gain = least_gain
        self.calibration = calibration
        self._ranges: dict[str, dict[Key, Range]] = {}
        self._written: dict[tuple[str, ...], Graph] = {}

    @cached_property
    def quantizer(self) -> Quantizer:
        return quantizer_of(self.work.graphs[0])(self.work)

    @cached_property
    def repaired(self) -> Repaired:
        work = self.work
        # ONNX Runtime's dynamic convolutions have one scale for all their weights, and repairs expect one a channel.
        spared = self.quantizer.slow_when_dynamic if work.kind == "dynamic" else ()
        settings: dict[str, Any] = {"is_static": work.kind in STATIC, "spared": spared}
        return self.guarded(lambda: Repaired(self.quantizer.model, work.samples[0], self.least_gain, **settings))

    def ranges(self) -> dict[Key, Range]:
        method = self.calibration
        if method not in self._ranges:
            self._ranges[method] = ranges_of(self.repaired, method)
        return self._ranges[method]

    def write(self, choice: Choice) -> Graph:
        """Raises FailedCheck if the quantizer fails."""
        name = (*choice.options(), self.calibration * (choice.kind in STATIC))
        if name not in self._written:
            self._written[name] = self.work.read(self.guarded(lambda: self.quantizer.quantize(self._plan(choice))))
        return self._written[name]

    def _plan(self, choice: Choice) -> Plan:
        steps = {node: step for layer, step in choice.steps.items() for node in layer.nodes}
        steps |= dict.fromkeys(self.work.skipped, "float")
        plan = Plan(choice.kind, {key_of(each): step for node, step in steps.items() for each in node.outputs})
        if choice.kind not in STEPS:
            return plan
        own = self._own_steps(plan)
        more = {key_of(each): step for node, step in own.items() if step != plan.kind for each in node.outputs}
        plan = plan._replace(steps={**plan.steps, **more})
        if choice.kind not in STATIC and not self.least_gain:
            return plan
        rounded = {node for node, step in own.items() if step != "float"}
        dynamic = {node for node, step in own.items() if step == "dynamic"}
        edits = self.repaired.edits(rounded, dynamic, self.quantizer.levels)
        new = {factor_key(readers): own[readers[0]] for readers in edits.factors if own[readers[0]] != plan.kind}
        plan = plan._replace(edits=edits, steps={**plan.steps, **new})
        if choice.kind not in STATIC:
            return plan
        ranges = dict(self.ranges())
        wide = {key_of(each) for node, step in own.items() if step == "int16" for each in node.outputs}
        for key in ranges.keys() if choice.kind == "int16" else wide & ranges.keys():
            low, high = self.repaired.seen[key].widest
            ranges[key] = _ROOM * low, _ROOM * high
        return plan._replace(ranges=ranges, empty=[key for key, seen in self.repaired.seen.items() if seen.was_empty])

    def _own_steps(self, plan: Plan) -> dict[Node, str]:
        """For each op of the float model. One that simplifying made belongs with the op that reads it."""
        known = {key_of(each) for node in self.work.graphs[0].walk() for each in node.outputs}
        steps = dict(plan.steps)
        found = {}
        for node in self.quantizer.model.graph.nodes[::-1]:
            found[node] = step = next(filter(None, map(steps.get, map(key_of, node.outputs))), plan.kind)
            if step != plan.kind:
                steps |= {key: step for key in map(key_of, node.inputs) if key not in known}
        return found

    def guarded(self, work: Callable[[], T]) -> T:
        name = self.work.graphs[0].name
        try:
            with quietly():
                return work()
        except EdgemeterError:
            raise
        except Exception as error:  # both libraries raise what they meet
            cause = f"the quantizer failed ({brief(str(error) or type(error).__name__, 200)})"
            raise shortage(name, error) or FailedCheck(name, cause, "Try another --to") from error
