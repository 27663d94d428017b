"""How much each layer's rounding moves the outputs.

The noise that a layer would make follows from its weights and its ranges. One pass of the float model, with that
noise added to the layer's result, shows how much of it reaches the outputs. Nothing is quantized or loaded again.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from edgemeter.graph.counts import multiply_adds
from edgemeter.graph.model import Node, Tensor
from edgemeter.graph.ops import WEIGHTED_FAMILIES, Op
from edgemeter.prepare.checking import Array, Sample
from edgemeter.prepare.quantization.agreement import relative_error
from edgemeter.prepare.quantization.calibration import is_mask
from edgemeter.prepare.quantization.layers import MOVES, Layer
from edgemeter.prepare.quantization.workbench import Workbench
from edgemeter.prepare.repair.channels import from_end
from edgemeter.prepare.repair.float_model import Disturbed, key_of
from edgemeter.prepare.repair.linear import Linear
from edgemeter.prepare.repair.observing import ACTIVATION_STEPS, Seen
from edgemeter.prepare.repair.rounding import variance

_SAMPLES = 2, 8  # of each pass: the fewest, and the most
_WORK = 2e11  # multiply-adds of all the passes, within those limits
_LEVELS = {"int4": 7, "fp16": 4096}
_LARGEST_HALF = 65504


class Noise(NamedTuple):
    """What each rounding in a layer adds to the square of the outputs' relative error."""

    result: float = 0.0  # of what it writes
    weights: float = 0.0
    dynamic: float = 0.0  # of what it reads, within a range that is found on each run


class Sensitivity:
    def __init__(self, bench: Workbench, layers: Sequence[Layer], kind: str) -> None:
        self.bench = bench
        self.kind = kind
        self.repaired = bench.repaired
        self.graph = graph = self.repaired.model.graph
        self._producers = {key_of(tensor): node for node in graph.nodes for tensor in node.outputs}
        self._results = {layer: result for layer in layers if (result := self._result_of(layer))}
        self.noises: dict[Layer, Noise] = {}
        samples = bench.work.samples[0]
        count = int(np.clip(_WORK / ((multiply_adds(graph) or 1) * (len(self._results) or 1)), *_SAMPLES))
        self._samples = samples[:: max(len(samples) // count, 1)][:count]

    def _result_of(self, layer: Layer) -> Tensor | None:
        """The last one that is computed, and not only moved."""
        for node in (each for each in layer.nodes[::-1] if each.op not in MOVES):
            producer = self._producers.get(key := key_of(node.outputs[0]))
            seen = self.repaired.seen.get(key)
            if producer and seen and not seen.was_empty and not is_mask(*seen.widest):
                result = next(each for each in producer.outputs if key_of(each) == key)
                return result if result.shape is not None and not result.constant else None
        return None

    def _weighted(self, layer: Layer, result: Tensor) -> Node | None:
        """The op that multiplies by the layer's weights."""
        node = self._producers[key_of(result)] if layer.weights and layer.first.op != Op.GATHER else None
        while node and node.op.family not in WEIGHTED_FAMILIES:
            node = next((self._producers.get(key_of(each)) for each in node.inputs if not each.constant), None)
        return node

    @cached_property
    def _run(self) -> Disturbed:
        edits = self.repaired.edits((), (), self.bench.quantizer.levels)
        return self.repaired.model.disturbed(edits, list(self._results.values()))

    @cached_property
    def _clean(self) -> list[Sample]:
        return [self._run(sample, {}) for sample in self._samples]

    def measure(self, layers: Sequence[Layer], on_progress: Callable[[float], None]) -> None:
        """Adds to `noises`. A layer that cannot be disturbed, as inside a loop, has none."""
        for done, layer in enumerate(layers):
            if layer not in self.noises and layer in self._results:
                self.noises[layer] = self.bench.guarded(lambda: self._measured(layer))  # noqa: B023
                on_progress(done / len(layers))

    def _measured(self, layer: Layer) -> Noise:
        result = self._results[layer]
        seen = self.repaired.seen[key_of(result)]
        variances = [self._of_result(result, seen), np.zeros(1), np.zeros(1)]
        node = self._weighted(layer, result)
        if node and (linear := self.repaired.linears.get(node)) and self.repaired.input_of(linear):
            variances[1:] = (_along(each, result, linear) for each in self._of_linear(linear))
        elif node:
            variances[1:] = self._of_other(node, layer.work / result.size)
        live = np.count_nonzero(seen.rows, 0) / len(seen.rows)  # a ReLU's zeros stay exact
        live = live.reshape(-1, *[1] * (-1 - self.repaired.axes.get(key_of(result), -1)))
        variances = [each * live for each in variances]
        if not (total := sum(variances, np.zeros(1))).any():
            return Noise()
        draw = np.random.default_rng(layer.place)
        reach = np.sqrt(12 * total, dtype=np.float32)
        noises = ((draw.random(result.dims, np.float32) - np.float32(0.5)) * reach for _ in self._samples)
        moved = [
            self._run(x, {key_of(result): y.reshape(result.dims)}) for x, y in zip(self._samples, noises, strict=True)
        ]
        gain = min(relative_error(self._clean, moved), 10) ** 2 / total.mean()
        return Noise(*(float(gain * each.mean()) for each in variances))

    def _of_result(self, result: Tensor, seen: Seen) -> Array:
        low, high = seen.widest
        if self.kind == "fp16":
            overflows = max(-low, high) > _LARGEST_HALF
            return np.array([np.square(seen.rows, dtype=float).mean() * (1 if overflows else 2.0**-24)])
        low, high = self.bench.ranges()[key_of(result)]
        steps = ACTIVATION_STEPS * (257 if self.kind == "int16" else 1)
        return np.array([((max(high, 0) - min(low, 0)) / steps) ** 2 / 12 * (self.kind != "int4")])

    def _of_other(self, node: Node, terms: float) -> tuple[Array, Array]:
        """As `_of_linear`, but alike for all outputs, each of which sums this many `terms`."""
        weights = (self.repaired.model.weight(each) for each in node.inputs if each.constant and each.shape)
        values = max((each for each in weights if each is not None), key=np.size, default=np.zeros(1))
        inputs = (self.repaired.seen.get(key_of(each)) for each in node.inputs if not each.constant)
        if (seen := next(filter(None, inputs), None)) is None or is_mask(*seen.widest):
            return np.zeros(1), np.zeros(1)
        of_weights = (np.abs(values).max() / self._levels) ** 2 * seen.power.mean()
        of_input = (np.ptp(seen.widest) / ACTIVATION_STEPS) ** 2 * np.square(values).mean()
        return np.array([terms * of_weights / 12]), np.array([terms * of_input / 12])

    @property
    def _levels(self) -> int:
        return _LEVELS.get(self.kind, self.bench.quantizer.levels)

    def _of_linear(self, linear: Linear) -> tuple[Array, Array]:
        """The variance in each output from rounding the weights, and from rounding the input dynamically."""
        quantizer = self.bench.quantizer
        matrix, seen = self.repaired.as_read(linear)
        after = self.repaired.rounded(linear, matrix, seen, self._levels)
        of_weights = variance(linear, after - matrix, seen)
        matrix, seen = self.repaired.as_read(
            linear, self.repaired.sharing(self.repaired.linears)[linear.node.inputs[0]]
        )
        by_row = quantizer.scales_each_row and linear.node.op.family == "matmul"
        lows, highs = (seen.rows, seen.rows) if by_row else (seen.lows, seen.highs)
        steps = (highs.max(1, initial=0) - lows.min(1, initial=0)).astype(float) / ACTIVATION_STEPS
        return of_weights.ravel(), np.einsum("goit,goit->go", matrix, matrix).ravel() * np.square(steps).mean() / 12


def _along(values: Array, result: Tensor, linear: Linear) -> Array:
    """A value for each output channel, shaped to go with `result`."""
    axis = from_end(result, linear.channel_axis)
    fits = len(result.dims) >= -axis > 0 and result.dims[axis] == len(values)
    return values.reshape(-1, *[1] * (-1 - axis)) if fits else np.array([values.mean()])
