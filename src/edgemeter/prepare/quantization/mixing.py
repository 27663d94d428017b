"""The order in which layers are raised to finer steps: first those that remove the most error for their cost."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from edgemeter.graph.counts import multiply_adds
from edgemeter.graph.model import Graph
from edgemeter.prepare.checking import Array
from edgemeter.prepare.quantization.layers import Layer
from edgemeter.prepare.quantization.sensitivity import Noise
from edgemeter.prepare.quantization.steps import STATIC, STEPS, Choice

_CONVERSION = 16  # float multiply-adds that take as long as turning one value from integer to float, or back
_OF_SIZE = 0.25  # what a share of the size costs, against the same share of the time
_SLIGHT = 0.002  # of the squared error. A layer that has less is raised only along with another
_BETWEEN_STOPS = 0.7  # the squared error falls by this factor

_BASE, _DYNAMIC, _FLOAT = 0, STEPS.index("dynamic"), STEPS.index("float")  # in an array of steps


class Costs(NamedTuple):
    times_ms: Mapping[str, float]  # of each op in float, by its name
    ratios: Mapping[str, float]  # the whole model's time at each step, as a share of its time in float


class Forecast(NamedTuple):
    """Shares of the float model's figures."""

    time: float
    size: float


class Stop(NamedTuple):
    choice: Choice
    time: float  # as forecast


class Mixer:
    def __init__(self, graph: Graph, layers: Sequence[Layer], noises: Sequence[Noise], base: Choice, costs: Costs):
        self.layers = layers
        self.base = base
        self.result, self.weights, self.dynamic = np.array(noises).reshape(-1, 3).T
        self.rounds_results = base.kind in (*STATIC, "fp16")
        owners = {each: i for i, layer in enumerate(layers) for node in layer.nodes for each in node.outputs}
        reads = ((each, i) for i, layer in enumerate(layers) for node in layer.nodes for each in node.inputs)
        edges = [(owners[each], i, each.size if each.shape else 0) for each, i in reads if owners.get(each, i) != i]
        self.writer, self.reader, values = np.array(edges, int).reshape(-1, 3).T
        self.conversions = values * _CONVERSION / (multiply_adds(graph) or values.sum() * _CONVERSION or 1)
        times = np.array([sum(costs.times_ms.get(node.name, 0) for node in each.nodes) for each in layers])
        self.times = (times + (times.mean() or 1) / 10) / (1.1 * times.sum() or len(times) / 10)
        self.sizes = np.array([each.weights for each in layers]) / (sum(each.weights for each in layers) or 1)
        self.ratios = np.array([costs.ratios.get(step, 1.0) for step in (base.kind, *STEPS[1:])])
        self.start = np.array([STEPS.index(base.steps[each]) if each in base.steps else _BASE for each in layers])

    def error(self, steps: Array) -> float:
        """The square of the outputs' relative error."""
        is_rounded = (steps == _BASE) & self.rounds_results
        is_rounded[self.writer[is_rounded[self.reader]]] = True
        is_dynamic = steps == (_BASE if self.base.kind == "dynamic" else _DYNAMIC)
        return float(self.result @ is_rounded + self.weights @ (steps != _FLOAT) + self.dynamic @ is_dynamic)

    def forecast(self, steps: Array) -> Forecast:
        is_static = (steps < _DYNAMIC) & self.rounds_results
        converting = self.conversions @ (is_static[self.writer] != is_static[self.reader])
        time = self.ratios[_BASE] + self.times @ np.maximum(
            self.ratios[steps] - self.ratios[self.start], 0.05 * (steps != self.start)
        )
        return Forecast(float(time + converting), float(self.sizes @ np.where(steps == _FLOAT, 1, 0.25)))

    def _cost(self, steps: Array) -> float:
        time, size = self.forecast(steps)
        return time + _OF_SIZE * size

    def _moves(self, ladder: Sequence[str], usable: Callable[[Layer, str], str]) -> Iterator[Array]:
        """The least step of each layer after a move. A result is only unrounded if its readers are raised too."""
        own = self.result * self.rounds_results + self.weights + self.dynamic
        for step in ladder:
            raised = np.array([STEPS.index(usable(layer, step)) for layer in self.layers])
            for index in np.flatnonzero(own > _SLIGHT * own.sum()):
                chosen = np.arange(len(raised)) == index
                yield raised * chosen
                if self.rounds_results:
                    chosen[self.reader[self.writer == index]] = True
                    yield raised * chosen

    def stops(
        self, ladder: Sequence[str], usable: Callable[[Layer, str], str], affords: Callable[[Choice, Forecast], bool]
    ) -> list[Stop]:
        """Choices with less and less error, up to the last one that is afforded.

        `ladder` has the steps that may be taken, and `usable` gives the one that a layer takes in place of each.
        """
        moves = list(self._moves(ladder, usable))
        steps = self.start
        path: list[tuple[float, Array]] = []
        while moves:
            error, cost = self.error(steps), self._cost(steps)
            after = [np.maximum(steps, move) for move in moves]
            merits = [(error - self.error(each)) / max(self._cost(each) - cost, 1e-4) for each in after]
            best = int(np.argmax(merits))
            if merits[best] <= 0:
                break
            if affords(self._choice(after[best]), self.forecast(after[best])):
                steps = after[best]
                path.append((self.error(steps), steps))
            del moves[best]
        kept = path[:1]
        for each in path[1:]:
            kept += [each] * (each[0] < _BETWEEN_STOPS * kept[-1][0] or each is path[-1])
        return [Stop(self._choice(each), self.forecast(each).time) for _, each in kept]

    def _choice(self, steps: Array) -> Choice:
        return Choice(self.base.kind, {self.layers[i]: STEPS[steps[i]] for i in np.flatnonzero(steps).tolist()})
