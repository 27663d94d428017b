"""The amounts that only a microcontroller's memory follows from. Its tensors have fixed places in one buffer."""

from itertools import accumulate

from edgemeter.graph.ops import WEIGHTED_FAMILIES
from edgemeter.lowering.footprint import allocations
from edgemeter.lowering.kernel_graph import KernelGraph
from edgemeter.records.quantities import MB

# Files store these by name, as they do those of `footprint`. The first is a count, and the rest are MB.
STATIC_AMOUNTS = (
    "channels",  # of the layers with weights, each of which has a scale
    "overlapped_tensors",  # the most that are needed at one time, where a result overwrites the input that it has read
    "outputs",
)


def static_amounts(graph: KernelGraph) -> dict[str, float]:
    steps = len(graph.kernels) + 2  # the first is for the inputs, and the last for the outputs
    changes = [0.0] * (steps + 1)
    written = [0.0] * steps
    freed = [0.0] * steps
    for tensor, (first, last) in allocations(graph):
        changes[first + 1] += tensor.nbytes
        changes[last + 2] -= tensor.nbytes
        written[first + 1] += tensor.nbytes
        if last > first:
            freed[last + 1] = max(freed[last + 1], tensor.nbytes)
    overlapped = (live - min(new, old) for live, new, old in zip(accumulate(changes), written, freed, strict=False))
    weighted = (kernel.size for kernel in graph.kernels if kernel.family in WEIGHTED_FAMILIES)
    return {
        "channels": sum(size.columns * size.groups for size in weighted),
        "overlapped_tensors": max(overlapped) / MB,
        "outputs": sum(tensor.nbytes for tensor in graph.outputs if tensor.shape is not None) / MB,
    }
