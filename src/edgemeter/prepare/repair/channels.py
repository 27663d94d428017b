"""Finding the tensors whose channels can be rescaled together, with no change to the model's outputs.

The ops that write them take the scale into their own constants, and the layers that read them undo it.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from edgemeter.graph.model import Graph, Node, Tensor
from edgemeter.graph.ops import Op, ops_named
from edgemeter.graph.wiring import producers_in, readers_in, silu_product
from edgemeter.prepare.repair.float_model import key_of
from edgemeter.prepare.repair.linear import Constants, Linear

_PROPORTIONAL = ops_named("relu leaky_relu prelu identity")
_SPATIAL = ops_named("max_pool average_pool resize")
_REDUCING = ops_named("mean sum reduce_max global_average_pool global_max_pool")
_LOWEST = -1e30  # a pad for a max pool is below this

Axes = dict[Tensor, int]  # the axis of the channels in each tensor, counted from the end


@dataclass(slots=True)
class Channels:
    axes: Axes = field(default_factory=dict)
    writers: list[Linear] = field(default_factory=list)
    readers: list[Linear] = field(default_factory=list)
    constants: dict[tuple[Node, Tensor], int] = field(default_factory=dict)  # to be scaled too, along these axes
    gates: list[Node] = field(default_factory=list)  # sigmoids of SiLUs. A new op must undo the scale for each
    is_closed: bool = True  # nothing else writes or reads them


class _Finder:
    def __init__(self, graph: Graph, linears: Mapping[Node, Linear], constants: Constants) -> None:
        self.linears = linears
        self.constants = constants
        self.producers = producers_in(graph)
        self.readers = readers_in(graph)
        bodies = [body for node in graph.walk() for body in node.bodies]
        inner = [each for body in bodies for node in body.nodes for each in node.inputs]
        self.exposed = set(map(key_of, [*graph.outputs, *inner, *(each for body in bodies for each in body.outputs)]))

    def around(self, start: Tensor, axis: int) -> Channels:
        found = Channels()
        waiting = [(start, axis)]
        while waiting:
            tensor, axis = waiting.pop()
            if tensor in found.axes:
                found.is_closed &= found.axes[tensor] == axis
                continue
            found.axes[tensor] = axis
            found.is_closed &= tensor in self.producers and key_of(tensor) not in self.exposed
            passing = [node for node in self.readers[tensor] if not self._is_reader(node, tensor, axis, found)]
            if (producer := self.producers.get(tensor)) and not self._is_writer(producer, axis, found):
                passing.append(producer)
            for node in passing:
                linked = self._through(node, tensor, axis, found)
                found.is_closed &= bool(linked)
                waiting += linked.items()
        return found

    def _is_reader(self, node: Node, tensor: Tensor, axis: int, found: Channels) -> bool:
        if silu_product(node, self.readers):
            found.gates.append(node)
            return True
        linear = self.linears.get(node)
        if linear is None or from_end(tensor, linear.channel_axis) != axis:
            return False
        found.readers.append(linear)
        return True

    def _is_gate(self, tensor: Tensor) -> bool:
        node = self.producers.get(tensor)
        while node and node.op == Op.RESHAPE:
            node = self.producers.get(node.inputs[0])
        return node is not None and node.op in (Op.SIGMOID, Op.HARD_SIGMOID)

    def _is_writer(self, node: Node, axis: int, found: Channels) -> bool:
        result = node.outputs[0]
        if node.activation not in (None, Op.RELU) or len(node.outputs) > 1:
            return False
        if linear := self.linears.get(node):
            found.writers.append(linear)
            return from_end(result, linear.channel_axis) == axis
        stored = [each for each in node.inputs if each.constant]
        if node.op == Op.BATCH_NORM and node.attrs and len(stored) == 4:
            is_along = from_end(result, -1 if node.attrs.channels_last else 1) == axis
            return is_along and self._takes(node, stored[:2], -1, result.dims[axis], found)
        is_scaling = node.op in (Op.LAYER_NORM, Op.RMS_NORM, Op.MUL) and 0 < len(stored) == len(node.inputs) - 1
        return is_scaling and self._takes(node, stored, axis, result.dims[axis], found)

    def _takes(self, node: Node, stored: list[Tensor], axis: int, count: int, found: Channels) -> bool:
        """Whether each of these constants has a value for every channel."""
        for each in stored:
            if self.constants.of(each) is None or len(each.dims) < -axis or each.dims[axis] != count:
                return False
        found.constants.update({(node, each): axis for each in stored})
        return True

    def _through(self, node: Node, tensor: Tensor, axis: int, found: Channels) -> Axes:
        """The op's inputs and its result, if a scale on `tensor`'s channels carries over to them all."""
        live = [each for each in node.inputs if not each.constant]
        if len(node.outputs) != 1 or node.activation not in (None, Op.RELU):
            return {}
        result = node.outputs[0]
        if not live or not all(each.shape for each in (*live, result)):
            return {}
        count = tensor.dims[axis]
        if node.op in (Op.ADD, Op.SUB):
            stored = [each for each in node.inputs if each.constant]
            linked = dict.fromkeys((*live, result), axis) if self._takes(node, stored, axis, count, found) else {}
        elif node.op == Op.MUL and len(live) == 2 and len(gated := [x for x in live if not self._is_gate(x)]) == 1:
            linked = dict.fromkeys((*gated, result), axis) if tensor in (*gated, result) else {}
        elif live == [node.inputs[0]]:
            pairs = ({live[0]: old, result: new} for old, new in _kept_axes(node))
            linked = next((each for each in pairs if each[tensor] == axis), {})
        else:
            return {}
        return linked if all(len(each.dims) >= -own and each.dims[own] == count for each, own in linked.items()) else {}


def from_end(tensor: Tensor, axis: int) -> int:
    return axis if axis < 0 else axis - len(tensor.dims)


def _kept_axes(node: Node) -> Iterator[tuple[int, int]]:
    """The axes along which an op of one input treats each place alone, and in proportion: there, and in its result."""
    before, after = node.inputs[0].dims, node.outputs[0].dims
    axes = range(-len(before), 0)
    attrs = node.attrs
    if node.op in _PROPORTIONAL or (node.op == Op.PAD and _pads_in_proportion(node)):
        yield from zip(axes, axes, strict=True)
    elif node.op in _SPATIAL and attrs:
        yield (-1, -1) if attrs.channels_last else (1 - len(before), 1 - len(before))
    elif node.op == Op.TRANSPOSE and attrs and attrs.perm:
        yield from zip((axes[each] for each in attrs.perm), axes, strict=True)
    elif node.op in _REDUCING and attrs and attrs.axes:
        kept = [each for each in axes if each not in {axes[reduced] for reduced in attrs.axes}]
        yield from zip(kept, kept if len(after) == len(before) else range(-len(kept), 0), strict=True)
    elif node.op == Op.RESHAPE:
        ends = {(size, math.prod(after[i + 1 :])): i - len(after) for i, size in enumerate(after)}
        places = (((size, math.prod(before[i + 1 :])), axes[i]) for i, size in enumerate(before))
        yield from ((axis, ends[place]) for place, axis in places if place in ends)


def _pads_in_proportion(node: Node) -> bool:
    if node.attrs is None or node.attrs.mode != "constant":
        return node.attrs is not None
    return pads_with_lowest(node)


def pads_with_lowest(node: Node) -> bool:
    """As converters do before a max pool, which never picks that value."""
    fill = node.inputs[2].value if node.op == Op.PAD and len(node.inputs) > 2 else None
    return fill is not None and fill.size == 1 and bool(fill < _LOWEST)


def channel_sets(graph: Graph, linears: Mapping[Node, Linear], constants: Constants) -> list[Channels]:
    """One for the input of each linear layer, in running order. Those that are not closed can't be rescaled."""
    finder = _Finder(graph, linears, constants)
    found: list[Channels] = []
    taken: set[Tensor] = set()
    for node, linear in linears.items():
        if (tensor := node.inputs[0]) not in taken:
            found.append(finder.around(tensor, from_end(tensor, linear.channel_axis)))
            found[-1].is_closed &= taken.isdisjoint(found[-1].axes)
            taken.update(found[-1].axes)
    return found
