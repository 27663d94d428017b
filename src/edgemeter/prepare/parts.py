"""Which elements of an output come from which op, where a model joins unlike results, such as boxes and scores."""

import numpy as np

from edgemeter.graph.model import Graph, Node, Tensor
from edgemeter.graph.ops import Op
from edgemeter.graph.wiring import producers_in
from edgemeter.prepare.differences import Array, Part

_KEEPS_ORDER = frozenset(("reshape", "identity", "cast", "quantize", "dequantize"))
_MAX_PARTS, _MAX_DEPTH = 64, 200


def parts_of(graph: Graph) -> list[list[Part]]:
    """For each output."""
    producers = producers_in(graph)
    return [_parts(tensor, producers) for tensor in graph.outputs]


def _parts(output: Tensor, producers: dict[Tensor, Node]) -> list[Part]:
    sources: list[bool] = []  # whether each is a probability

    def labels(tensor: Tensor, depth: int) -> Array:
        """For each element, its place in `sources`."""
        node = producers.get(tensor)
        if node and depth < _MAX_DEPTH and all(tensor.shape is not None for tensor in node.inputs):
            if node.op in _KEEPS_ORDER and node.inputs[0].size == tensor.size:
                return labels(node.inputs[0], depth + 1).reshape(tensor.dims)
            if node.op == Op.TRANSPOSE and node.attrs and node.attrs.perm:
                return labels(node.inputs[0], depth + 1).transpose(node.attrs.perm)
            if node.op == Op.CONCAT and len(sources) + len(node.inputs) <= _MAX_PARTS:
                return np.concatenate([labels(tensor, depth + 1) for tensor in node.inputs], node.attrs.axis)
        sources.append(node is not None and node.op in (Op.SIGMOID, Op.SOFTMAX))
        return np.full(tensor.dims, len(sources) - 1, np.int16)

    try:
        found = labels(output, 0)
    except ValueError:  # a shape that only a run can tell
        return []
    # A detector joins its scores from several scales, of which some may see nothing. Those share one scale.
    scores = np.isin(found, np.flatnonzero(sources))
    if len(sources) == 1 or scores.all():
        return [Part(None, sources[0])]
    return [Part(scores, True), *(Part(found == index) for index, is_score in enumerate(sources) if not is_score)]
