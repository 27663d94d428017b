"""Multiply-adds and parameters."""

from math import prod

from edgemeter.graph.model import Graph, Node, Tensor
from edgemeter.graph.ops import OPS

GATES = {"lstm": 4, "gru": 3, "rnn": 1}


def channels(node: Node, tensor: Tensor) -> int:
    return tensor.dims[-1 if node.attrs["channels_last"] else 1]


def multiply_adds(graph: Graph) -> int | None:
    """In convolutions, matrix products and recurrent cells. None when a shape or a trip count is open."""
    try:
        return _total(graph)
    except (ValueError, LookupError, ArithmeticError, TypeError):
        return None


def _total(graph: Graph) -> int:
    return sum(map(_node, graph.nodes))


def _node(node: Node) -> int:
    family, attrs = OPS[node.op].family, node.attrs
    if family == "conv":
        walked, other = node.outputs[0], node.inputs[0]
        if node.op == "conv_transpose":
            walked, other = other, walked
        return int(walked.size * prod(attrs["kernel"]) * channels(node, other) // attrs["groups"])
    if family == "matmul":
        return int(node.outputs[0].size * attrs["depth"])
    if family == "recurrent":
        cells = attrs["steps"] * attrs["batch"] * attrs["directions"] * attrs["hidden"]
        return int(cells * GATES[node.op] * (node.inputs[0].dims[-1] + attrs["hidden"]))
    if family == "attention":
        return int(node.outputs[0].size * (3 * attrs["projected_from"] + 2 * attrs["keys"]))
    if node.op == "if":
        return max(map(_total, node.bodies), default=0)
    once = sum(map(_total, node.bodies))
    if once and node.op == "loop" and attrs["trips"] is None:
        raise ValueError("a loop of unknown length")
    return int(once * (attrs.get("trips", 1) or 0))


def parameters(graph: Graph) -> int:
    """Elements of the weights, each tensor once. Integer shapes, axes and indices don't count."""
    weights: set[Tensor] = set()
    for node in graph.walk():
        weights.update(t for t in node.inputs if t.constant and _is_weight(t))
        if node.op == "fill" and node.inputs and all(t.constant for t in node.inputs):
            weights.update(t for t in node.outputs if _is_weight(t))
    return sum(tensor.size for tensor in weights if tensor.shape is not None)


def _is_weight(tensor: Tensor) -> bool:
    return tensor.quantization is not None or tensor.dtype not in ("int32", "int64", "bool", "string")
