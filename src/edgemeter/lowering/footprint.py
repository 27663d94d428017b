"""The amounts of data that a runtime's peak memory follows from."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from edgemeter.graph.dtypes import BLOCK_DTYPES
from edgemeter.graph.model import Tensor
from edgemeter.graph.ops import WEIGHTED_FAMILIES, Op
from edgemeter.lowering.buffers import buffers
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode
from edgemeter.lowering.rows import BLAS_ROWS
from edgemeter.records.quantities import MB

# Files store these by name, so a name's meaning never changes. The first four are counts, and the rest are MB.
AMOUNTS = (
    "model",
    "kernels",
    "ops",  # of the file
    "op_types",  # each brings its code into memory
    "weights",
    "reordered_weights",  # into a blocked layout
    "largest_reordered",  # of those, which is held in both layouts as it loads
    "rescaled_weights",  # of convolutions that a batch norm or a scale is folded into as they load
    "other_constants",
    "tables",  # of which a run reads only some rows
    "loading",  # by how much the largest constant, which is held twice as it loads, outweighs the tensors
    "live_tensors",  # the most that are needed at one time
    "window_pointers",  # the largest table of an integer convolution, with an address for each tap of each window
    # An allocator keeps a small block that is freed, and gives a large one back, so the first few MB count for more.
    "first_weights",
    "first_tensors",
    "state",  # that is kept between runs, such as a language model's cache
    "four_bit_weights",  # which llama.cpp copies into another order on many processors
    "widened_weights",  # the largest matrix that many rows are multiplied by, in float32, as BLAS needs it
)
_SUMS = (
    *("kernels", "ops", "weights", "reordered_weights", "rescaled_weights"),
    *("other_constants", "tables", "state", "four_bit_weights"),
)
_SCALINGS = Op.BATCH_NORM, Op.MUL
_REORDERED = ("q4_0", "q4_k", "iq4_nl", "mxfp4")
_FIRST_WEIGHTS_MB, _FIRST_TENSORS_MB = 10, 2.5


class Holdings(NamedTuple):
    """Of a model, or of one of its blocks."""

    sums: tuple[float, ...]  # by the names in _SUMS
    # The largest constant and reordered one, live tensors, window pointers and widened weights.
    peaks: tuple[float, float, float, float, float]
    ops: frozenset[Op]


OF_THE_CALL = Holdings((1, 1, *(0,) * (len(_SUMS) - 2)), (0, 0, 0, 0, 0), frozenset([Op.RUN]))


def footprint(graph: KernelGraph) -> dict[str, float]:
    return amounts_of([Lifetimes(graph).holdings()])


class Lifetimes:
    """What a graph holds, and when. That stays the same when its tensors get other sizes."""

    def __init__(self, graph: KernelGraph) -> None:
        self._kernels = graph.kernels
        self._constants: dict[Tensor, str] = {}  # with the amount that each counts for
        static = graph.static
        for kernel in graph.kernels:
            for tensor in kernel.inputs:
                if tensor.constant or tensor in static:
                    self._constants[tensor] = "state" if tensor.variable else _use(kernel)
        self._rescaled = [] if graph.is_converted else [k.inputs[1] for k in graph.kernels if _is_rescaled(graph, k)]
        self._allocations = allocations(graph)
        self._channels_last = [kernel for kernel in graph.kernels if kernel.layout == "last"]
        self._ops = frozenset([kernel.op for kernel in graph.kernels])
        self._counts = dict.fromkeys(_SUMS, 0.0)
        self._counts["kernels"] = len(graph.kernels)
        self._counts["ops"] = len(graph.free) + sum([1 + len(kernel.merged) for kernel in graph.kernels])

    def holdings(self) -> Holdings:
        """At the sizes that the tensors have now."""
        sums = self._counts.copy()
        sums["rescaled_weights"] = sum([tensor.nbytes for tensor in self._rescaled]) / MB
        largest = reordered = 0.0
        for tensor, name in self._constants.items():
            size = tensor.nbytes / MB
            sums[name] += size
            if size > largest:
                largest = size
            if size > reordered and name == "reordered_weights":
                reordered = size
        widened = 0.0
        for kernel in self._kernels if sums["state"] else ():
            if kernel.op is Op.DENSE and (weights := kernel.inputs[1]).dtype in BLOCK_DTYPES:
                sums["four_bit_weights"] += weights.nbytes / MB * (weights.dtype in _REORDERED)
                if kernel.size.rows >= BLAS_ROWS and not kernel.attrs.experts:
                    widened = max(widened, 4 * weights.size / MB)
        changes = [0.0] * (len(self._kernels) + 3)
        for tensor, (first, last) in self._allocations:
            size = tensor.nbytes / MB
            changes[first + 1] += size
            changes[last + 2] -= size
        pointers = max(map(_pointers, self._channels_last)) / MB if self._channels_last else 0
        peaks = largest, reordered, max(accumulate(changes)), pointers, widened
        return Holdings(tuple(sums.values()), peaks, self._ops)


def amounts_of(parts: Sequence[Holdings]) -> dict[str, float]:
    """Of parts that run one after the other."""
    sums, peaks, ops = zip(*parts, strict=True)
    amounts = dict(zip(_SUMS, map(sum, zip(*sums, strict=True)), strict=True))
    largest, reordered, live, pointers, widened = map(max, zip(*peaks, strict=True))
    return amounts | {
        "model": 1,
        "op_types": len(frozenset().union(*ops)),
        "loading": max(largest - 2 * live, 0),
        "largest_reordered": reordered,
        "live_tensors": live,
        "window_pointers": pointers,
        "first_weights": min(amounts["weights"] + amounts["tables"], _FIRST_WEIGHTS_MB),
        "first_tensors": min(live, _FIRST_TENSORS_MB),
        "widened_weights": widened,
    }


def _use(kernel: KernelNode) -> str:
    if kernel.family in WEIGHTED_FAMILIES:
        return "reordered_weights" if kernel.layout == "blocked" else "weights"
    return "tables" if kernel.op is Op.GATHER else "other_constants"


def _is_rescaled(graph: KernelGraph, kernel: KernelNode) -> bool:
    if not kernel.merged or kernel.family != "conv":
        return False
    return any(node.op in _SCALINGS and any(map(graph.is_static, node.inputs)) for node in kernel.merged)


def _pointers(kernel: KernelNode) -> float:
    """In bytes."""
    size = kernel.size
    return 8 * size.rows * size.taps if kernel.family == "conv" and size.taps > 1 else 0


def allocations(graph: KernelGraph) -> list[tuple[Tensor, tuple[int, int]]]:
    """Each one's tensor, with its first and last kernel. A reshape's result shares its input's."""
    owners: dict[Tensor, Tensor] = {}
    for kernel in graph.kernels:
        if kernel.op is Op.RESHAPE:
            owners[kernel.outputs[0]] = owners.get(kernel.inputs[0], kernel.inputs[0])
    spans: dict[Tensor, tuple[int, int]] = {}
    for tensor, first, last in buffers(graph):
        owner = owners.get(tensor, tensor)
        earlier = spans.get(owner)
        spans[owner] = (min(earlier[0], first), max(earlier[1], last)) if earlier else (first, last)
    return [each for each in spans.items() if each[0].shape is not None]


def peak_tensor_bytes(graph: KernelGraph) -> int | None:
    """Of inputs and results that are needed at one time. None if the size of one is unknown."""
    if graph.unpriced or any(tensor.shape is None for tensor, _, _ in buffers(graph)):
        return None
    return round(footprint(graph)["live_tensors"] * MB)
