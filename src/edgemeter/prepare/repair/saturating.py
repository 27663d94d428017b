"""The inputs past which an activation function's result no longer changes. Range beyond them is wasted."""

from collections import defaultdict

import numpy as np

from edgemeter.graph.model import Graph, Node, Tensor
from edgemeter.graph.ops import Op
from edgemeter.prepare.repair.float_model import Key, key_of

Range = tuple[float, float]

ANY: Range = -np.inf, np.inf
RESPONSIVE: dict[Op, Range] = {
    Op.SIGMOID: (-7.0, 7.0),
    Op.TANH: (-3.5, 3.5),
    Op.HARD_SWISH: (-3.0, np.inf),
    Op.GELU: (-3.5, np.inf),
    Op.SILU: (-6.0, np.inf),
    Op.MISH: (-6.0, np.inf),
}


def limits_in(graph: Graph) -> dict[Key, Range]:
    """Of each tensor, for all the ops that read it. An output has none."""
    readers: dict[Tensor, list[Node]] = defaultdict(list)
    producers = {tensor: node for node in graph.nodes for tensor in node.outputs}
    for node in graph.nodes:
        for tensor in node.inputs:
            readers[tensor].append(node)

    def is_gated(node: Node, tensor: Tensor) -> bool:
        gates = (producers.get(each) for each in node.inputs if node.op == Op.MUL and tensor in node.inputs)
        return any(gate and gate.op == Op.SIGMOID and gate.inputs[0] is tensor for gate in gates)

    def responsive(node: Node, tensor: Tensor) -> Range:
        products = readers.get(node.outputs[0], []) if node.op == Op.SIGMOID else [node]
        is_silu = bool(products) and all(is_gated(each, tensor) for each in products)
        return RESPONSIVE.get(Op.SILU if is_silu else node.op, ANY)

    found = {
        each: [responsive(node, each) for node in own] for each, own in readers.items() if each not in graph.outputs
    }
    return {key_of(each): (min(x for x, _ in own), max(x for _, x in own)) for each, own in found.items()}
