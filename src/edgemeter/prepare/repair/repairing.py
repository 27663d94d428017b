"""A float model with its channels equalized, and the edits that make it ready for one way of quantizing."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from edgemeter.graph.model import Node, Tensor
from edgemeter.graph.ops import Op
from edgemeter.graph.wiring import readers_in
from edgemeter.prepare.checking import Array, Sample
from edgemeter.prepare.repair.channels import Channels, channel_sets, from_end, pads_with_lowest
from edgemeter.prepare.repair.equalizing import best_scales
from edgemeter.prepare.repair.float_model import Edits, FloatModel, Key, factor_key, key_of
from edgemeter.prepare.repair.linear import Constants, Linear, linears_of
from edgemeter.prepare.repair.observing import ACTIVATION_STEPS, Seen, observe
from edgemeter.prepare.repair.rounding import can_compensate, compensated, drift, nearest
from edgemeter.prepare.repair.saturating import ANY, RESPONSIVE, limits_in

# The factors by which a new op must cut the power of a layer's noise.
_WORTH_A_MOVE = 2.0  # in front of a dynamic layer
_WORTH_A_GATE = 4.0  # in a SiLU, whose tensors are larger


class Repaired:
    """`seen` and `linears` describe the model as it is after equalizing."""

    def __init__(
        self,
        model: FloatModel,
        runs: Sequence[Sample],
        least_gain: float | None,
        *,
        is_static: bool,
        spared: Collection[str] = (),
    ) -> None:
        """With no `least_gain`, nothing is repaired, and nor are ops of the `spared` families.

        `is_static` says whether every op's result will be rounded.
        """
        self.model = model
        self.least_gain = least_gain
        constants = Constants(model)
        self.linears = {node: x for node, x in linears_of(model, constants).items() if node.op.family not in spared}
        sets = channel_sets(model.graph, self.linears, constants)
        self.axes = {key_of(tensor): axis for each in sets if each.is_closed for tensor, axis in each.axes.items()}
        for node, linear in self.linears.items():
            self.axes.setdefault(key_of(node.inputs[0]), from_end(node.inputs[0], linear.channel_axis))
        self.seen = self._observed(runs)
        self.limits = limits_in(model.graph)
        self.equalized = 0  # sets of channels
        self._weights: dict[tuple[Node, Tensor], Array] = {}
        self._moves: dict[tuple[Node, ...], Array | None] = {}
        self._factors: dict[tuple[Node, ...], Array] = {}
        self._rounded: dict[tuple[Node, tuple[Node, ...]], dict[tuple[Node, Tensor], Array]] = {}
        readers = readers_in(model.graph)
        clamped = {tensor for tensor, own in readers.items() if [node.op for node in own] == [Op.RELU]}
        moved = {node.outputs[0] for node in model.graph.nodes if node.op.family in ("reshape", "transpose", "copy")}
        self._never_rounded = clamped | moved
        for each in sets if least_gain else ():
            if (
                each.is_closed
                and (is_static or not each.gates)
                and all(key_of(tensor) in self.seen for tensor in each.axes)
            ):
                self._equalize(each, constants, least_gain or 1)
        changed = {node for node, _ in self._weights}
        for node, linear in self.linears.items():
            if node in changed:
                self._weights[node, node.inputs[1]] = linear.stored(linear.matrix)

    def _observed(self, runs: Sequence[Sample]) -> dict[Key, Seen]:
        seen = observe(self.model.runs(runs), len(runs), self.axes)
        for node in filter(pads_with_lowest, self.model.graph.nodes):
            before, after = key_of(node.inputs[0]), key_of(node.outputs[0])
            if before in seen and (after not in self.axes or self.axes[after] == self.axes.get(before)):
                seen[after] = seen[before]
        return seen

    def input_of(self, linear: Linear) -> Seen | None:
        """None if it was seen along another axis, for another layer."""
        tensor = linear.node.inputs[0]
        seen = self.seen.get(key_of(tensor))
        is_along = self.axes[key_of(tensor)] == from_end(tensor, linear.channel_axis)
        return seen if seen and is_along and not seen.was_empty and np.isfinite(seen.widest).all() else None

    def _scales(self, rounded: Sequence[Seen], readers: Sequence[Linear], least_gain: float) -> Array | None:
        pairs = [(each, seen) for each in readers if (seen := self.input_of(each))]
        if len(pairs) < len(readers) or any(each.was_empty for each in rounded):
            return None
        return best_scales(rounded, pairs, least_gain)

    def _equalize(self, channels: Channels, constants: Constants, least_gain: float) -> None:
        seen = {key: self.seen[key].within(*self.limits.get(key, ANY)) for key in map(key_of, channels.axes)}
        rounded = [seen[key_of(each)] for each in channels.axes if each not in self._never_rounded]
        least_gain = max(least_gain, _WORTH_A_GATE) if channels.gates else least_gain
        if (scales := self._scales(rounded, channels.readers, least_gain)) is None:
            return
        self.equalized += 1
        if channels.gates:  # the new ops' constants will be rounded to these steps
            scales = np.ceil(scales / scales.max() * ACTIVATION_STEPS) * (scales.max() / ACTIVATION_STEPS)
        for gate in channels.gates:
            self._factors[gate,] = scales.reshape(-1, *[1] * (-1 - channels.axes[gate.inputs[0]]))
            self.seen[factor_key([gate])] = seen[key_of(gate.inputs[0])].within(*RESPONSIVE[Op.SIGMOID])
        for key, own in seen.items():
            self.seen[key] = own.scaled(1 / scales)
            self.limits.pop(key, None)
        for linear in channels.readers:
            linear.matrix = linear.matrix * linear.by_input(scales)[..., None]
        for linear in channels.writers:
            linear.matrix = linear.matrix / scales.reshape(len(linear.matrix), -1, 1, 1)
            if linear.bias is not None:
                self._weights[linear.node, linear.node.inputs[2]] = linear.bias = linear.bias / scales
        for linear in (*channels.readers, *channels.writers):
            self._weights[linear.node, linear.node.inputs[1]] = linear.matrix  # until all sets are done
        for (node, tensor), axis in channels.constants.items():
            values = self._weights.get((node, tensor), constants.of(tensor))
            self._weights[node, tensor] = values / scales.reshape(-1, *[1] * (-1 - axis))

    def moved_outliers(self, readers: tuple[Node, ...]) -> Array | None:
        """The scales that a new op would divide their shared input by, if that is worth its time.

        A depthwise layer gets none. Its faint channels would be raised most, and a dynamic range has no end at
        which to cut one that wakes up.
        """
        if any(node.op == Op.DEPTHWISE_CONV for node in readers):
            return None
        if readers not in self._moves:
            layers = [self.linears[node] for node in readers]
            seen = self.input_of(layers[0])
            gain = self.least_gain and max(self.least_gain, _WORTH_A_MOVE)
            self._moves[readers] = self._scales([seen], layers, gain) if seen and gain else None
        return self._moves[readers]

    def edits(self, rounded: Collection[Node], dynamic: Collection[Node], levels: int) -> Edits:
        """`rounded` are the ops whose weights get `levels` steps each way. `dynamic` ones round their input too."""
        weights = dict(self._weights)
        factors = dict(self._factors)
        moves: dict[Node, tuple[Node, ...]] = {}
        for readers in self.sharing(dynamic).values():
            if (scales := self.moved_outliers(readers)) is not None:
                trailing = -1 - self.axes[key_of(readers[0].inputs[0])]
                factors[readers] = (1 / scales).reshape(-1, *[1] * trailing)
                moves |= dict.fromkeys(readers, readers)
        for node, linear in self.linears.items():
            if self.least_gain and node in rounded and self.input_of(linear):
                if (name := (node, moves.get(node, ()))) not in self._rounded:
                    self._rounded[name] = self._ready(linear, name[1], levels)
                weights |= self._rounded[name]
        return Edits(weights, factors)

    def _ready(self, linear: Linear, readers: tuple[Node, ...], levels: int) -> dict[tuple[Node, Tensor], Array]:
        """Its constants that change when it is to be rounded."""
        node = linear.node
        matrix, seen = self.as_read(linear, readers)
        after = self.rounded(linear, matrix, seen, levels)
        found = {(node, node.inputs[1]): linear.stored(after)} if readers or can_compensate(linear, seen) else {}
        if linear.bias is not None:
            found[node, node.inputs[2]] = linear.bias - drift(after - matrix, seen)
        return found

    def rounded(self, linear: Linear, matrix: Array, seen: Seen, levels: int) -> Array:
        if self.least_gain and can_compensate(linear, seen):
            return compensated(linear, matrix, seen, levels)
        return nearest(matrix, levels)

    def sharing(self, nodes: Collection[Node]) -> Mapping[Tensor, tuple[Node, ...]]:
        """The linear layers among `nodes`, by their input."""
        found: dict[Tensor, tuple[Node, ...]] = defaultdict(tuple)
        for node in self.linears:
            if node in nodes:
                found[node.inputs[0]] += (node,)
        return found

    def as_read(self, linear: Linear, readers: tuple[Node, ...] = ()) -> tuple[Array, Seen]:
        """Its weights and its input, after any outliers of the input that `readers` share have been moved."""
        seen = self.seen[key_of(linear.node.inputs[0])]
        if not readers or (scales := self.moved_outliers(readers)) is None:
            return linear.matrix, seen
        return linear.matrix * linear.by_input(scales)[..., None], seen.scaled(1 / scales)
