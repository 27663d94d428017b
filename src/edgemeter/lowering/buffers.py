"""The memory that kernels write and read, and for how long each piece of it is needed."""

from typing import NamedTuple

from edgemeter.graph.model import Tensor
from edgemeter.lowering.kernel_graph import KernelGraph


class Buffer(NamedTuple):
    """`first` and `last` are indices into the graph's kernels."""

    tensor: Tensor
    first: int  # the kernel that writes it. -1: none does, as for an input of the model
    last: int  # the last kernel that reads it. The model's outputs outlive all kernels


def buffers(graph: KernelGraph) -> list[Buffer]:
    """Of the tensors that change from run to run. What an op hands to one that is merged with it has none."""
    first: dict[Tensor, int] = {}
    last = dict.fromkeys(graph.inputs, -1)
    has_aliases = bool(graph.views or graph.copies)
    for index, kernel in enumerate(graph.kernels):
        for tensor in kernel.inputs:
            last[graph.stored(tensor, kernel.input_layout) if has_aliases else tensor] = index
        for tensor in kernel.residuals:
            last[graph.stored(tensor, kernel.layout)] = index
        for tensor in kernel.outputs:
            first[tensor] = last[tensor] = index
    last.update((graph.stored(tensor, None), len(graph.kernels)) for tensor in graph.outputs)
    static = graph.static
    changing = [tensor for tensor in last if not tensor.constant and tensor not in static]
    return [Buffer(tensor, first.get(tensor, -1), last[tensor]) for tensor in changing]
