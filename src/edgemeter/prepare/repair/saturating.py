"""The inputs past which an activation function's result no longer changes. Range beyond them is wasted."""

import numpy as np

from edgemeter.graph.model import Graph
from edgemeter.graph.ops import Op
from edgemeter.graph.wiring import readers_in, silu_product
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
    readers = readers_in(graph)
    silus = {
        (each, node.inputs[0])
        for node in graph.nodes
        if (product := silu_product(node, readers))
        for each in (node, product)
    }
    limits = {}
    for tensor in readers.keys() - graph.outputs:
        ops = (Op.SILU if (node, tensor) in silus else node.op for node in readers[tensor])
        lows, highs = zip(*(RESPONSIVE.get(op, ANY) for op in ops), strict=True)
        limits[key_of(tensor)] = min(lows), max(highs)
    return limits
