"""A model's kernels as they are handed over for pricing."""

from collections import Counter
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from edgemeter.graph.model import Graph, Node
from edgemeter.graph.ops import Op
from edgemeter.lowering.kernel_graph import KernelGraph
from edgemeter.predictor.cost_models import ROW, CostModels
from edgemeter.predictor.prediction import KernelCost
from edgemeter.records.errors import EdgemeterError, some

_key, _name = attrgetter("key"), attrgetter("name")


class KernelTable(NamedTuple):
    """The first five have an entry for each kernel."""

    rows: list[bytes]  # packed as ROW, so that equal kernels are equal bytes
    names: list[str]
    ops: list[str]
    fused: list[tuple[str, ...]]
    times: list[int]
    model: str
    format: str
    free: dict[str, int]
    notes: Sequence[str] = ()
    supplied: Sequence[KernelCost] = ()  # the costs that the user gave
    unsupported: Sequence[str] = ()
    unused: Sequence[str] = ()  # the user's costs that match no op
    memory_mb: tuple[float, float, float] | None = None  # the peak, and the ends of its interval


def kernel_table(
    cost_models: CostModels, graph: Graph, lowered: KernelGraph, given: Mapping[str, float]
) -> KernelTable:
    kernels, unpriced = lowered.kernels, list(lowered.unpriced)
    numbers = cost_models.numbers(list(map(_key, kernels)))
    if None in numbers:
        for kernel, number in zip(kernels, numbers, strict=True):
            if number is None and not kernel.node.source_op.startswith("("):
                unpriced += ((node, kernel.times) for node in (kernel.node, *kernel.merged))
        kernels = [kernel for kernel, number in zip(kernels, numbers, strict=True) if number is not None]
        numbers = [number for number in numbers if number is not None]
    supplied, unsupported, unused = _supply(unpriced, given)
    if not kernels or (unsupported and not supplied and all(kernel.node.op == Op.RUN for kernel in kernels)):
        cause = f"nothing could be priced: no cost model for {some(unsupported)}"
        raise EdgemeterError(graph.name, cause, "Measure the model, or give --op-cost OP=MS")
    return KernelTable(
        [ROW.pack(number, *kernel.size) for number, kernel in zip(numbers, kernels, strict=True)],
        [kernel.node.name for kernel in kernels],
        [kernel.node.source_op for kernel in kernels],
        [tuple(map(_name, kernel.merged)) if kernel.merged else () for kernel in kernels],
        [kernel.times for kernel in kernels],
        graph.name,
        graph.format,
        dict(Counter(node.source_op for node in lowered.free)),
        [*graph.notes, *lowered.notes],
        supplied,
        unsupported,
        unused,
    )


def _supply(
    unpriced: list[tuple[Node, int]], given: Mapping[str, float]
) -> tuple[list[KernelCost], list[str], list[str]]:
    """The costs that the user gave, the op types still without one, and the costs that matched nothing."""
    supplied, unsupported, used = [], {}, set()
    for node, times in unpriced:
        keys = [key for key in (node.name.lower(), node.source_op.lower()) if key in given]
        used.update(keys)
        if keys:
            supplied.append(KernelCost(node.name, node.source_op, given[keys[0]] * times))
        else:
            unsupported[node.source_op] = True
    return supplied, list(unsupported), sorted(given.keys() - used)
