"""Finding weights so small that a CPU takes a slow path for them."""

import numpy as np

from edgemeter.formats.catalog import EXPORTED
from edgemeter.graph.model import Graph, Tensor
from edgemeter.records.files import open_input


def denormal_weights(graph: Graph) -> list[str]:
    """The float32 weights in which at least 1% of a sample is denormal. CPUs can be many times slower on those."""
    if graph.path is None or graph.format not in EXPORTED:
        return []
    tensors = {tensor: None for node in graph.walk() for tensor in node.inputs if tensor.constant}
    with open_input(graph.path) as file:

        def sample(tensor: Tensor) -> bytes:
            if tensor.offset is None:
                return b"" if tensor.value is None else bytes(tensor.value.tobytes())
            file.seek(tensor.offset)
            return file.read(4 * min(tensor.size, 1024))

        found = []
        for tensor in tensors:
            if tensor.dtype == "float32" and not tensor.sparse and tensor.size > 1:
                data = sample(tensor)
                bits = np.frombuffer(data, "<u4", len(data) // 4) & 0x7FFFFFFF
                if bits.size and np.mean((bits > 0) & (bits < 0x00800000)) >= 0.01:
                    found.append(tensor.name)
    return found
