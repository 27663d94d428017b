"""Which op writes each tensor of a Graph, and which ops read it."""

from collections import defaultdict

from edgemeter.graph.model import Graph, Node, Tensor
from edgemeter.graph.ops import Op

Readers = defaultdict[Tensor, list[Node]]


def producers_in(graph: Graph) -> dict[Tensor, Node]:
    return {tensor: node for node in graph.nodes for tensor in node.outputs}


def readers_in(graph: Graph) -> Readers:
    """An op that takes a tensor twice is listed once."""
    readers: Readers = defaultdict(list)
    for node in graph.nodes:
        for tensor in dict.fromkeys(node.inputs):
            readers[tensor].append(node)
    return readers


def silu_product(node: Node, readers: Readers) -> Node | None:
    """If `node` is the sigmoid of a spelled-out SiLU: the multiplication by its input, which alone reads it."""
    if node.op != Op.SIGMOID:
        return None
    match readers.get(node.outputs[0]):
        case [product] if product.op == Op.MUL and node.inputs[0] in product.inputs:
            return product
    return None
