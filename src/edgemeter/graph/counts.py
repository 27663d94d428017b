"""Multiply-adds and parameters."""

from math import prod

from edgemeter.graph.attrs import Attention, MatMul, Recurrent, Scan, Window
from edgemeter.graph.model import Graph, Node, Tensor
from edgemeter.graph.ops import HEAVY_FAMILIES, Op

GATES = {Op.LSTM: 4, Op.GRU: 3, Op.RNN: 1}
_NEVER_FOLDED = Op.FILL, Op.VARIABLE, Op.RANDOM, Op.CUSTOM, Op.UNKNOWN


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
        is_foldable = node.inputs and not node.bodies and node.op not in _NEVER_FOLDED
        if is_foldable and all(tensor.constant or tensor in folded for tensor in node.inputs):
            folded.update(node.outputs)
            continue
        total += (own := _inside(node, folded) if node.bodies else _node(node))
        if node.op.family == "conv":
            convolved[node.outputs[0]] = own
        elif node.op == Op.RESHAPE and node.inputs[0] in convolved:
            convolved[node.outputs[0]] = convolved[node.inputs[0]]
        elif node.op == Op.BATCH_TO_SPACE and (padded := convolved.get(node.inputs[0])):
            # TensorFlow spells dilation so, with results for the padding that it then crops.
            total -= padded - padded * node.outputs[0].size // node.inputs[0].size
    return total


def _node(node: Node) -> int:
    attrs = node.attrs
    if node.macs is not None:
        return node.macs
    if attrs is None and node.op.family in HEAVY_FAMILIES:
        raise ValueError("an op with open shapes")
    if isinstance(attrs, Window) and node.op.family == "conv":
        walked, other = node.outputs[0], node.inputs[0]
        if node.op == Op.CONV_TRANSPOSE:
            walked, other = other, walked
        return walked.size * prod(attrs.kernel) * other.dims[-1 if attrs.channels_last else 1] // attrs.groups
    if isinstance(attrs, MatMul | Scan):
        return node.outputs[0].size * attrs.depth
    if isinstance(attrs, Recurrent):
        return attrs.steps * attrs.batch * attrs.directions * cell_products(node.op, attrs, node.inputs[0].dims[-1])
    if isinstance(attrs, Attention):
        projection = node.inputs[1].size * prod(node.inputs[0].dims[:-1]) if attrs.projected_from else 0
        return attrs.keys * (attrs.query_size + node.outputs[0].size) + projection
    return 0


def cell_products(op: Op, attrs: Recurrent, features: int) -> int:
    """The multiply-adds of one step of a recurrent cell. With a projection, it is that which is fed back."""
    hidden, projection = attrs.hidden, attrs.projection
    return (attrs.gates or GATES[op]) * hidden * (features + (projection or hidden)) + hidden * projection


def _inside(node: Node, folded: set[Tensor]) -> int:
    totals = [_total(body, folded) for body in node.bodies]
    if node.op == Op.IF:
        return max(totals)
    trips = node.attrs.trips if node.op == Op.LOOP else 1
    if any(totals) and trips is None:
        raise ValueError("a loop of unknown length")
    return sum(totals) * max(trips or 0, 0)


def parameters(graph: Graph) -> int:
    """Elements of the weights, each tensor once. Integer shapes, axes and indices don't count."""
    # Some weights are stored several to a byte.
    unpacked = {node.inputs[node.packed[0]]: node.packed[1] for node in graph.walk() if node.packed}
    return sum(unpacked.get(tensor, tensor.size) for tensor in _weights(graph))


def weights_bytes(graph: Graph) -> int:
    """In the types that they are stored in."""
    return round(sum(tensor.nbytes for tensor in _weights(graph)))


def _weights(graph: Graph) -> list[Tensor]:
    weights: set[Tensor] = set()
    for node in graph.walk():
        weights.update(t for t in node.inputs if t.constant and _is_weight(t))
        if node.op == Op.FILL and node.inputs and all(t.constant for t in node.inputs):
            weights.update(t for t in node.outputs if _is_weight(t))
    return [tensor for tensor in weights if tensor.shape is not None]


def _is_weight(tensor: Tensor) -> bool:
    is_number = tensor.quantization is not None or tensor.dtype not in ("int32", "int64", "bool", "string")
    return is_number and not tensor.variable
