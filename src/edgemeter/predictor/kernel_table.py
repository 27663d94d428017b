"""A model's kernels as they are handed over for pricing."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod
from operator import attrgetter
from typing import NamedTuple

from edgemeter.formats.input_shapes import dims_given
from edgemeter.graph.model import Graph, Node
from edgemeter.graph.ops import Op
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode
from edgemeter.lowering.rows import WEIGHTED_FAMILIES
from edgemeter.predictor.cost_models import ROW, CostModels
from edgemeter.predictor.prediction import KernelCost
from edgemeter.records.doubts import Doubt
from edgemeter.records.errors import EdgemeterError, some

_key, _name = attrgetter("key"), attrgetter("name")


class KernelTable(NamedTuple):
    """The first three have an entry for each kernel."""

    rows: list[bytes]  # packed as ROW, so that equal kernels are equal bytes
    kernels: list[KernelNode]
    times: list[int]
    model: str
    format: str
    free: dict[str, int]
    notes: Sequence[str] = ()
    supplied: Sequence[KernelCost] = ()  # the costs that the user gave
    unsupported: Sequence[str] = ()
    unused: Sequence[str] = ()  # the user's costs that match no op
    memory_mb: tuple[float, float, float] | None = None  # the peak, and the ends of its interval
    dims: Mapping[str, int] = {}
    doubts: Sequence[Doubt] = ()  # that need no estimate of its time

    def costs(self, kernel_ms: Sequence[float]) -> list[KernelCost]:
        found, module = [], ""
        for kernel, ms in zip(self.kernels, kernel_ms, strict=True):
            node, merged, size = kernel.node, kernel.merged, kernel.size
            macs = round(prod(size[:5])) * kernel.times if kernel.family in WEIGHTED_FAMILIES else 0
            shape = results[0].shape if (results := kernel.outputs or node.outputs) else None
            fused = tuple(map(_name, merged)) if merged else ()
            window = kernel.attrs.kernel if kernel.family in ("conv", "pool") else None
            is_added = (
                node.source_op[:1] == "(" and kernel.family != "run"
            )  # by the runtime, for the last kernel's result
            module = node.module or (module if is_added else "")
            found.append(KernelCost(node.name, node.source_op, ms, fused, module, shape, macs, kernel.key, window))
        return found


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
        cause = f"nothing could be predicted: there is no estimate for {some(unsupported)}"
        raise EdgemeterError(graph.name, cause, "Measure the model, or give --op-cost OP=MS")
    return KernelTable(
        [ROW.pack(number, *kernel.size) for number, kernel in zip(numbers, kernels, strict=True)],
        kernels,
        [kernel.times for kernel in kernels],
        graph.name,
        graph.format,
        dict(Counter(node.source_op for node in lowered.free)),
        [*graph.notes, *lowered.notes],
        supplied,
        unsupported,
        unused,
        dims=dims_given(graph.given) if graph.given else {},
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
            supplied.append(KernelCost(node.name, node.source_op, given[keys[0]] * times, module=node.module))
        else:
            unsupported[node.source_op] = True
    return supplied, list(unsupported), sorted(given.keys() - used)
