"""The parts of a model that are quantized as one."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from edgemeter.graph.counts import multiply_adds
from edgemeter.graph.model import Graph, Node, Tensor
from edgemeter.graph.ops import WEIGHTED_FAMILIES, Op, ops_named

MOVES = ops_named("reshape transpose identity pad")
_FOLLOWS = MOVES | ops_named("batch_norm relu relu6 clip add")


@dataclass(eq=False)
class Layer:
    """An op, with the bias, the norm, the clamp and the reshapes that follow it alone."""

    nodes: list[Node]
    place: int  # of its first op among the model's, from 1

    @property
    def first(self) -> Node:
        return self.nodes[0]

    @cached_property
    def work(self) -> int:
        """Its multiply-adds."""
        return multiply_adds(Graph("", "", [self.first], [], [])) or 0

    @cached_property
    def weights(self) -> int:
        """The elements of its matrix or its table. 0 if it has neither."""
        is_weighted = self.first.op.family in WEIGHTED_FAMILIES or self.first.op == Op.GATHER
        stored = (each for each in self.first.inputs if each.constant and each.dtype.startswith("float"))
        return max((each.size for each in stored if len(each.shape or ()) > 1), default=0) * is_weighted


def layers_of(graphs: Sequence[Graph], skipped: Collection[Node]) -> list[Layer]:
    found: list[Layer] = []
    owners: dict[Tensor, Layer] = {}
    for place, node in enumerate((node for graph in graphs for node in graph.walk()), 1):
        if node in skipped or not any(tensor.dtype == "float32" for tensor in node.outputs):
            continue
        live = [tensor for tensor in node.inputs if not tensor.constant]
        if len(live) == 1 and node.op in _FOLLOWS and live[0] in owners:
            layer = owners[live[0]]
        else:
            found.append(layer := Layer([], place))
        layer.nodes.append(node)
        owners.update(dict.fromkeys(node.outputs, layer))
    return found
