"""Remembering how each block of a described network was lowered, since a search meets the same blocks again."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from edgemeter.formats.network.layers import FORMAT, Block, Layers
from edgemeter.graph.model import Graph
from edgemeter.lowering.footprint import OF_THE_CALL, Holdings, amounts_of, holdings
from edgemeter.lowering.kernel_graph import KernelGraph
from edgemeter.lowering.kernels import CALL, CALL_KEY, WHOLE_MODEL, Cut, call_size
from edgemeter.predictor.cost_models import ROW, CostModels
from edgemeter.predictor.file import PredictorFile
from edgemeter.predictor.kernel_table import KernelTable, LoweredKernels
from edgemeter.predictor.obstacles import is_far_within_ram, rough_bytes
from edgemeter.predictor.prediction import KernelCost

MOST_BLOCKS = 1 << 15  # for each predictor. The one that was used longest ago is forgotten first

Lower = Callable[[Graph, Cut], KernelGraph]


class _Lowered(NamedTuple):
    """All that a prediction needs of a block."""

    rows: tuple[bytes, ...]
    layout: str | None  # of its result
    rough_bytes: float
    free: tuple[str, ...]  # the types of its ops that take no time
    labels: tuple[tuple[str, str], ...]  # of its kernels, whose names count from the block's first layer
    holdings: Holdings | None  # for a predictor that knows memory


class BlockMemo:
    """A block that was never met is lowered as any model is, so the memo changes no answer."""

    def __init__(self, stored: PredictorFile, cost_models: CostModels, lower: Lower) -> None:
        self._stored = stored
        self._cost_models = cost_models
        self._lower = lower
        self._lowered = lru_cache(MOST_BLOCKS)(self._lower_block)
        self._call_row = lru_cache(1 << 10)(self._row_of_call)

    def table(self, network: Layers) -> KernelTable | None:
        """None for a network that must be lowered whole: one with several ends, or one that may not fit in RAM."""
        blocks = network.blocks()
        recall = self._lowered
        parts = []
        rows: list[bytes] = []
        free: list[str] = []
        held_bytes = 0.0
        layout = None
        for index, block in enumerate(blocks, 1 - len(blocks)):  # the last one's is 0
            if (part := recall(block, layout, index < 0)) is None:
                return None
            parts.append(part)
            own_rows, layout, own_bytes, own_free, _, _ = part
            rows += own_rows
            free += own_free
            held_bytes += own_bytes
        memory = None
        if self._stored.memory:
            memory = self._stored.memory.estimate(amounts_of([*(x.holdings for x in parts if x.holdings), OF_THE_CALL]))
            held_bytes = memory.high * (1 << 20)
        if not is_far_within_ram(held_bytes, self._stored) or (call := self._call_row(len(rows))) is None:
            return None
        rows.append(call)
        listing = _Listing(network, blocks, parts, self._lower)
        return KernelTable(rows, None, listing, network.name, FORMAT, dict(Counter(free)) if free else {}, memory)

    def _row_of_call(self, kernels: int) -> bytes | None:
        number = self._cost_models.number(CALL_KEY)
        return None if number is None else ROW.pack(number, *call_size(kernels, 1, 1))

    def _lower_block(self, block: Block, layout: str | None, continues: bool) -> _Lowered | None:
        graph = Layers("block", block).graph()
        follows = block[0].entering is not None
        has_conv = follows or any(node.op.family == "conv" for node in graph.nodes)  # which shows a rule the layout
        if len(graph.inputs) > 1 or len(graph.outputs) != 1 or not has_conv:
            return None
        lowered = self._lower(graph, Cut(follows, layout, continues))
        rows = []
        labels = []
        for kernel in lowered.kernels:
            if (number := self._cost_models.number(kernel.key)) is None:
                return None
            rows.append(ROW.pack(number, *kernel.size))
            labels.append((kernel.node.name, kernel.node.source_op))
        last = lowered.producer.get(graph.outputs[0])
        if lowered.unpriced or lowered.notes or last is None or last.dead:
            return None
        free = tuple([node.source_op for node in lowered.free])
        held = holdings(lowered) if self._stored.memory else None
        return _Lowered(tuple(rows), last.layout, rough_bytes(lowered), free, tuple(labels), held)


class _Listing(NamedTuple):
    network: Layers
    blocks: list[Block]
    parts: list[_Lowered]
    lower: Lower

    def label(self, index: int) -> tuple[str, str]:
        start = 0
        for block, part in zip(self.blocks, self.parts, strict=True):
            if index < len(part.labels):
                name, op = part.labels[index]
                kind, _, place = name.rpartition("_")
                return f"{kind}_{start + int(place)}", op
            index -= len(part.labels)
            start += len(block)
        return CALL.name, CALL.source_op

    def costs(self, kernel_ms: Sequence[float]) -> list[KernelCost]:
        return LoweredKernels(self.lower(self.network.graph(), WHOLE_MODEL).kernels).costs(kernel_ms)
