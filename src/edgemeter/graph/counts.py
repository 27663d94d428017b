"""Multiply-adds and parameters."""

from collections.abc import Mapping
from math import prod
from typing import Any

from edgemeter.graph.model import Graph, Node, Tensor
from edgemeter.graph.ops import OPS

GATES = {"lstm": 4, "gru": 3, "rnn": 1}


def channels(node: Node, tensor: Tensor) -> int:
    return tensor.dims[-1 if node.attrs["channels_last"] else 1]


def multiply_adds(graph: Graph) -> int | None:
    """In convolutions, matrix products, attention and recurrent cells. None when a shape or a trip count is open.

    Work on weights alone is left out, since a runtime does it once, as the model loads.
    """
    try:
        return _total(graph, set())
    except (ValueError, LookupError, ArithmeticError, TypeError):
        return None


def _total(graph: Graph, folded: set[Tensor]) -> int:
    total = 0
    convolved: dict[Tensor, int] = {}  # the multiply-adds of the convolution that each tensor comes straight from
    for node in graph.nodes:
        is_foldable = node.inputs and not node.bodies and node.op not in ("fill", "variable", "custom", "unknown")
        if is_foldable and all(tensor.constant or tensor in folded for tensor in node.inputs):
            folded.update(node.outputs)
            continue
        total += (own := _inside(node, folded) if node.bodies else _node(node))
        if OPS[node.op].family == "conv":
            convolved[node.outputs[0]] = own
        elif node.op == "reshape" and node.inputs[0] in convolved:
            convolved[node.outputs[0]] = convolved[node.inputs[0]]
        elif node.op == "batch_to_space" and (padded := convolved.get(node.inputs[0])):
            # TensorFlow spells dilation so, with results for the padding that it then crops.
            total -= padded - padded * node.outputs[0].size // node.inputs[0].size
    return total


def _node(node: Node) -> int:
    family, attrs = OPS[node.op].family, node.attrs
    if "macs" in attrs:  # the reader worked it out, for an op that the rules below do not cover
        return int(attrs["macs"])
    if family == "conv":
        walked, other = node.outputs[0], node.inputs[0]
        if node.op == "conv_transpose":
            walked, other = other, walked
        return int(walked.size * prod(attrs["kernel"]) * channels(node, other) // attrs["groups"])
    if family == "matmul":
        return int(node.outputs[0].size * attrs["depth"])
    if family == "recurrent":
        cells = attrs["steps"] * attrs["batch"] * attrs["directions"]
        return int(cells * cell_products(node.op, attrs, node.inputs[0].dims[-1]))
    if family == "attention":
        projection = node.inputs[1].size * prod(node.inputs[0].dims[:-1]) if attrs["projected_from"] else 0
        return int(attrs["keys"] * (attrs["query_size"] + node.outputs[0].size) + projection)
    return 0


def cell_products(op: str, attrs: Mapping[str, Any], features: int) -> int:
    """The multiply-adds of one step of a recurrent cell. With a projection, it is that which is fed back."""
    hidden, projection = attrs["hidden"], attrs.get("projection", 0)
    return int(attrs.get("gates", GATES[op]) * hidden * (features + (projection or hidden)) + hidden * projection)


def _inside(node: Node, folded: set[Tensor]) -> int:
    totals = [_total(body, folded) for body in node.bodies]
    if node.op == "if":
        return max(totals)
    if any(totals) and node.op == "loop" and node.attrs["trips"] is None:
        raise ValueError("a loop of unknown length")
    return int(sum(totals) * max(node.attrs.get("trips", 1) or 0, 0))


def parameters(graph: Graph) -> int:
    """Elements of the weights, each tensor once. Integer shapes, axes and indices don't count."""
    weights: set[Tensor] = set()
    unpacked: dict[Tensor, int] = {}  # the counts of weights that are stored several to a byte
    for node in graph.walk():
        weights.update(t for t in node.inputs if t.constant and _is_weight(t))
        if node.op == "fill" and node.inputs and all(t.constant for t in node.inputs):
            weights.update(t for t in node.outputs if _is_weight(t))
        if "packed" in node.attrs:
            slot, count = node.attrs["packed"]
            unpacked[node.inputs[slot]] = count
    return sum(unpacked.get(tensor, tensor.size) for tensor in weights if tensor.shape is not None)


def _is_weight(tensor: Tensor) -> bool:
    return tensor.quantization is not None or tensor.dtype not in ("int32", "int64", "bool", "string")
