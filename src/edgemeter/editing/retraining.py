"""Whether a model's weights still suit it at another input size."""

from edgemeter.graph.model import Graph, Tensor
from edgemeter.graph.ops import HEAVY_FAMILIES


def loses_weights(original: Graph, editable: Graph, resized: Graph, *, is_image: bool) -> bool:
    """`editable` and `resized` have the same ops.

    A shorter sequence only uses less of a table of positions. For an image, such a table would be resampled.
    A table that no layer with weights comes after, such as a detector's anchors, is not learned.
    """
    stored = {tensor.name for node in original.nodes for tensor in node.inputs if tensor.constant}
    before_weights = _before_weights(editable)
    live, cut = set(editable.inputs), set[Tensor]()
    for node, now in zip(editable.nodes, resized.nodes, strict=True):
        reads_cut = any(
            old in cut or (old.constant and old.name in stored and old.shape != new.shape)
            for old, new in zip(node.inputs, now.inputs, strict=True)
        )
        if reads_cut and node.op.family in ("conv", "matmul"):
            return True
        if live.isdisjoint(node.inputs):  # such as the op that dequantizes a weight
            cut.update(node.outputs if reads_cut else ())
            continue
        live.update(node.outputs)
        if reads_cut and is_image and not before_weights.isdisjoint(node.outputs):
            return True
    return False


def _before_weights(graph: Graph) -> set[Tensor]:
    found: set[Tensor] = set()
    for node in reversed(graph.nodes):
        if node.op.family in HEAVY_FAMILIES or not found.isdisjoint(node.outputs):
            found.update(node.inputs)
    return found
