"""Recognising a network that still has the parallel branches that RepVGG and MobileOne train with."""

from edgemeter.graph.model import Graph, Tensor
from edgemeter.graph.ops import Op, ops_named

_LINEAR = ops_named("batch_norm identity")


def parallel_convolutions(graph: Graph) -> int:
    """The sums of two convolutions of one tensor, with no activation between."""
    sources: dict[Tensor, Tensor] = {}  # of each tensor that is a convolution, or a sum of some, of one other
    count = 0
    for node in graph.nodes:
        known = [sources[tensor] for tensor in node.inputs if tensor in sources]
        if node.op in (Op.CONV, Op.DEPTHWISE_CONV):
            sources[node.outputs[0]] = node.inputs[0]
        elif len(set(known)) == 1 and (node.op in _LINEAR or (node.op == Op.ADD and len(known) == 2)):
            sources[node.outputs[0]] = known[0]
            count += len(known) == 2 and node.inputs[0] is not node.inputs[1]
    return count
