"""A model's kernels as they are handed over for pricing."""

from collections import Counter
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Protocol

import msgspec

from edgemeter.formats.input_shapes import dims_given
from edgemeter.graph.model import Graph, Node
from edgemeter.graph.ops import WEIGHTED_FAMILIES, Op
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode
from edgemeter.predictor.prediction import KernelCost
from edgemeter.predictor.prices import Prices
from edgemeter.records.doubts import Doubt
from edgemeter.records.errors import EdgemeterError, some
from edgemeter.records.quantities import Estimate

_name = attrgetter("name")
_times = attrgetter("times")


class Listing(Protocol):
    """What a model's kernels are called, which only its result needs."""

    def label(self, index: int) -> tuple[str, str]:
        """A kernel's name and op, as the model has them."""

    def costs(self, kernel_ms: Sequence[float], unit: str | None) -> list[KernelCost]:
        """`unit` is the one that the Setup names."""


class KernelTable(msgspec.Struct, gc=False):
    ids: bytes  # as Prices gives them
    times: list[int] | None  # how often each runs. None: once
    listing: Listing
    model: str
    format: str
    free: dict[str, int]
    memory: Estimate | None = None
    doubts: Sequence[Doubt] = ()  # that need no estimate of its time
    notes: Sequence[str] = ()
    supplied: Sequence[KernelCost] = ()  # the costs that the user gave
    unsupported: Sequence[str] = ()
    dims: Mapping[str, int] | None = None
    flash: Estimate | None = None


class LoweredKernels(msgspec.Struct, gc=False):
    kernels: list[KernelNode]

    def label(self, index: int) -> tuple[str, str]:
        node = self.kernels[index].node
        return node.name, node.source_op

    def costs(self, kernel_ms: Sequence[float], unit: str | None) -> list[KernelCost]:
        costs = []
        module = ""
        for kernel, ms in zip(self.kernels, kernel_ms, strict=True):
            node = kernel.node
            macs = round(kernel.size.macs) * kernel.times if kernel.family in WEIGHTED_FAMILIES else 0
            shape = results[0].shape if (results := kernel.outputs or node.outputs) else None
            fused = tuple(map(_name, kernel.merged)) if kernel.merged else ()
            window = kernel.attrs.kernel if kernel.family in ("conv", "pool") else None
            # One that the runtime adds belongs with the kernel whose result it reads.
            is_added = node.source_op[:1] == "(" and kernel.family != "run"
            module = node.module or (module if is_added else "")
            kind = str(kernel.key)
            costs.append(
                KernelCost(node.name, node.source_op, ms, fused, module, shape, macs, kind, window, kernel.unit or unit)
            )
        return costs


def kernel_table(prices: Prices, graph: Graph, lowered: KernelGraph, given: Mapping[str, float]) -> KernelTable:
    kernels = lowered.kernels
    unpriced = list(lowered.unpriced)
    if (ids := prices.ids(kernels)) is None:
        numbers = prices.cost_models.numbers
        for kernel in kernels:
            if numbers[kernel.key] is None and not kernel.node.source_op.startswith("("):
                unpriced += ((node, kernel.times) for node in (kernel.node, *kernel.merged))
        kernels = [kernel for kernel in kernels if numbers[kernel.key] is not None]
        ids = prices.ids(kernels) or b""
    supplied, unsupported, unused = _supply(unpriced, given)
    if not kernels or (unsupported and not supplied and all(kernel.node.op == Op.RUN for kernel in kernels)):
        cause = f"nothing could be predicted: there is no estimate for {some(unsupported)}"
        raise EdgemeterError(graph.name, cause, "Measure the model, or give --op-cost OP=MS")
    times = list(map(_times, kernels))
    notes = [*graph.notes, *lowered.notes]
    if unused:
        notes.append(f"no op matches the cost given for {some(unused)}")
    return KernelTable(
        ids=ids,
        times=None if times.count(1) == len(times) else times,
        listing=LoweredKernels(kernels),
        model=graph.name,
        format=graph.format,
        free=dict(Counter(node.source_op for node in lowered.free)) if lowered.free else {},
        notes=notes,
        supplied=supplied,
        unsupported=unsupported,
        dims=dims_given(graph.given) if graph.given else {},
    )


def _supply(
    unpriced: list[tuple[Node, int]], given: Mapping[str, float]
) -> tuple[list[KernelCost], list[str], list[str]]:
    """The costs that the user gave, the op types still without one, and the costs that matched nothing."""
    supplied = []
    unsupported = {}
    used = set()
    for node, times in unpriced:
        keys = [key for key in (node.name.lower(), node.source_op.lower()) if key in given]
        used.update(keys)
        if keys:
            supplied.append(KernelCost(node.name, node.source_op, given[keys[0]] * times, module=node.module))
        else:
            unsupported[node.source_op] = True
    return supplied, list(unsupported), sorted(given.keys() - used)
