"""Remembering how each block of a described network was lowered, since a search meets the same blocks again.

A block ends where one tensor is alive and a convolution reads it, since no rule fuses across that. Its key is its
layers, the layout that enters it, and whether it is the last. A new block takes the kernels of the first one with its
structure, which is its layers without their sizes, and is only sized. That holds while no rule for Network's ops reads
more of a size than whether it is 1, and no layout more of a count of channels than `channel_period` leaves. A rule that
reads more must add that to `Layer.structure`.

A network with several inputs or outputs, with `precision` or `op_costs`, or on a predictor for ExecuTorch, for a
microcontroller or with `host:` rules, is lowered whole. So is any file: making a key would cost a third of the
lowering, and its blocks seldom recur.
"""

from collections.abc import Callable, Hashable, Sequence

import msgspec

from edgemeter.formats.network.layers import FORMAT, Block, Layer, Layers
from edgemeter.graph.model import Graph
from edgemeter.lowering.footprint import OF_THE_CALL, Holdings, Lifetimes, amounts_of
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode
from edgemeter.lowering.kernels import CALL, CALL_KEY, call_size
from edgemeter.lowering.layout import channel_period
from edgemeter.lowering.passes import Cut
from edgemeter.lowering.sizing import size_kernels
from edgemeter.predictor.file import PredictorFile
from edgemeter.predictor.kernel_table import KernelTable, LoweredKernels
from edgemeter.predictor.obstacles import is_within_ram
from edgemeter.predictor.prediction import KernelCost
from edgemeter.predictor.prices import ID_BYTES, Prices
from edgemeter.predictor.quantities.memory import MemoryModel

Lower = Callable[[Graph, Cut | None], KernelGraph]


class _Fused:
    """A block's kernels, which serve every block that differs from it only in its sizes."""

    def __init__(self, graph: Graph, lowered: KernelGraph, block: Block) -> None:
        self.lowered = lowered
        self.lifetimes = Lifetimes(lowered)
        self.layout = lowered.producer[graph.outputs[0]].layout  # of its result
        self.free = tuple(node.source_op for node in lowered.free)
        self.labels = [(kernel.node.name, kernel.node.source_op) for kernel in lowered.kernels]
        self._input = graph.inputs[0]
        self._nodes = graph.nodes
        places = {node: place for place, node in enumerate(graph.nodes, len(block) - len(graph.nodes))}
        # Each kernel that has attributes, with the place of the layer that they come from.
        self._described = [(x, places[x.node]) for x in lowered.kernels if x.attrs and x.node in places]
        # A pass names a tensor that it makes after the one that it copies, or that it is a step towards.
        results = {tensor.name: tensor for tensor in (self._input, *(node.outputs[0] for node in graph.nodes))}
        own = {tensor for node in graph.nodes for tensor in node.inputs + node.outputs}
        made = {tensor for kernel in lowered.kernels for tensor in kernel.inputs + kernel.outputs} - own
        self._twins = [(tensor, results[tensor.name.partition("/")[0]]) for tensor in made if tensor.shape]
        keeps_attrs = all(kernel.attrs == kernel.node.attrs for kernel in lowered.kernels)
        self.can_resize = keeps_attrs and all(tensor.shape == twin.shape for tensor, twin in self._twins)

    def resize(self, block: Block) -> None:
        self._input.shape = block[0].entering or block[0].shape
        for node, layer in zip(reversed(self._nodes), reversed(block), strict=False):
            node.outputs[0].shape = layer.shape
            if layer.weights:
                node.inputs[1].shape = layer.weights
        for tensor, twin in self._twins:
            tensor.shape = twin.shape
        for kernel, place in self._described:
            kernel.attrs = block[place].attrs
        size_kernels(self.lowered)


class _Lowered(msgspec.Struct, frozen=True, gc=False):
    """All that a prediction needs of a block."""

    ids: bytes
    layout: str | None  # of its result
    free: tuple[str, ...]  # the types of its ops that take no time
    holdings: Holdings
    labels: list[tuple[str, str]]  # of its kernels, whose names count from the block's first layer


class BlockMemo:
    """The first block of each structure is lowered as any model is. Others take its kernels, and are sized."""

    def __init__(self, stored: PredictorFile, memory: MemoryModel, prices: Prices, lower: Lower) -> None:
        self._stored = stored
        self._memory = memory
        self._prices = prices
        self._lower = lower
        self._period = channel_period(frozenset(stored.rules))
        self._fused: dict[Hashable, _Fused | None] = {}
        self._lowered: dict[tuple[Block, str | None, bool], _Lowered | None] = {}
        self._calls: dict[int, bytes] = {}  # the id of the call to the runtime, by the count of kernels

    def __len__(self) -> int:
        return len(self._lowered) + 16 * len(self._fused)

    def table(self, network: Layers) -> KernelTable | None:
        """None for a network that must be lowered whole: one with several ends, or one that may not fit in RAM."""
        recall = self._lowered.get
        parts = []
        free: list[str] = []
        layout = None
        for to_come, block in enumerate(network.blocks, 1 - len(network.blocks)):
            part = recall((block, layout, to_come < 0)) or self._learn(block, layout, to_come < 0)
            if part is None:
                return None
            parts.append(part)
            layout = part.layout
            free += part.free
        amounts = amounts_of([*[part.holdings for part in parts], OF_THE_CALL])
        if not is_within_ram(amounts, self._stored):
            return None
        ids = b"".join([part.ids for part in parts])
        if not (call := self._call(len(ids) // ID_BYTES)):
            return None
        listing = _Listing(network, parts, self._lower)
        counts = {op: free.count(op) for op in dict.fromkeys(free)}
        return KernelTable(ids + call, None, listing, network.name, FORMAT, counts, self._memory.estimate(amounts))

    def _call(self, kernels: int) -> bytes:
        if kernels not in self._calls:
            call = KernelNode(CALL, CALL.op, "run", (), (), None, 0, key=CALL_KEY, size=call_size(kernels, 1, 1))
            self._calls[kernels] = self._prices.ids([call]) or b""
        return self._calls[kernels]

    def _learn(self, block: Block, layout: str | None, continues: bool) -> _Lowered | None:
        structure: Hashable = layout, continues, *[layer.structure for layer in block]
        if self._period:
            structure = structure, *map(self._alignment, block)
        if (fused := self._fused.get(structure)) and fused.can_resize:
            fused.resize(block)
        elif fused or structure not in self._fused:
            fused = self._fused[structure] = self._fuse(block, Cut(block[0].entering is not None, layout, continues))
        if not fused or (ids := self._prices.ids(fused.lowered.kernels)) is None:
            return None
        found = self._lowered[block, layout, continues] = _Lowered(
            ids, fused.layout, fused.free, fused.lifetimes.holdings(), fused.labels
        )
        return found

    def _alignment(self, layer: Layer) -> tuple[int, ...]:
        """All that the choice of a layout reads of the layer's channels."""
        counts = [layer.shape[-1]]
        if layer.weights and len(layer.shape) == 4:
            groups = layer.attrs.groups  # type: ignore[union-attr]
            counts += groups, layer.weights[-2], layer.shape[-1] // groups
        return tuple([min(count, self._period + count % self._period) for count in counts])

    def _fuse(self, block: Block, cut: Cut) -> _Fused | None:
        graph = Layers("block", (block,)).graph()
        has_conv = any(node.op.family == "conv" for node in graph.nodes)  # which shows a rule the layout
        if len(graph.inputs) > 1 or len(graph.outputs) != 1 or not has_conv:
            return None
        lowered = self._lower(graph, cut)
        last = lowered.producer.get(graph.outputs[0])
        if lowered.unpriced or lowered.notes or last is None or last.dead:
            return None
        return _Fused(graph, lowered, block)


class _Listing(msgspec.Struct, frozen=True, gc=False):
    network: Layers
    parts: list[_Lowered]
    lower: Lower

    def label(self, index: int) -> tuple[str, str]:
        start = 0
        for block, part in zip(self.network.blocks, self.parts, strict=True):
            if index < len(part.labels):
                name, op = part.labels[index]
                kind, _, place = name.rpartition("_")
                return f"{kind}_{start + int(place)}", op
            index -= len(part.labels)
            start += len(block)
        return CALL.name, CALL.source_op

    def costs(self, kernel_ms: Sequence[float], unit: str | None) -> list[KernelCost]:
        return LoweredKernels(self.lower(self.network.graph(), None).kernels).costs(kernel_ms, unit)
