"""A PyTorch export to a `.pte` file, by ExecuTorch's exporter, with all that XNNPACK takes delegated to it."""

from typing import Any

from edgemeter.formats.extras import need, quietly
from edgemeter.records.errors import EdgemeterError, brief


def to_pte(name: str, program: Any) -> bytes:
    exir = need("executorch.exir", name)
    xnnpack = need("executorch.backends.xnnpack.partition.xnnpack_partitioner", name)
    try:
        with quietly():
            edge = exir.to_edge_transform_and_lower(program, partitioner=[xnnpack.XnnpackPartitioner()])
            return bytes(edge.to_executorch().buffer)
    except Exception as error:  # the exporter has types of its own
        cause = f"ExecuTorch's exporter failed ({brief(error.__cause__ or error, 200)})"
        raise EdgemeterError(name, cause, "Replace the op that it names") from error
