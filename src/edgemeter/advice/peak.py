"""Which tensors make a model's peak of memory."""

from itertools import accumulate

from edgemeter.graph.model import Graph, Tensor
from edgemeter.lowering.footprint import allocations
from edgemeter.predictor.file import PredictorFile
from edgemeter.predictor.lowering import lower_for
from edgemeter.records.results.advice import PeakTensor


class Peak:
    """Of the inputs and results that a predictor's runtime holds at one time."""

    def __init__(self, graph: Graph, stored: PredictorFile) -> None:
        lowered = lower_for(graph, frozenset(stored.rules), stored.model_format)
        self._kernels = lowered.kernels
        self._spans = dict(allocations(lowered))
        changes = [0.0] * (len(self._kernels) + 2)
        for tensor, (first, last) in self._spans.items():
            changes[max(first, 0)] += tensor.nbytes
            changes[last + 1] -= tensor.nbytes
        self._live_bytes = list(accumulate(changes))  # while each kernel runs

    def tensors(self) -> tuple[PeakTensor, ...]:
        """Those that are alive at the peak, the largest first."""
        step = self._live_bytes.index(max(self._live_bytes))
        alive = [tensor for tensor, (first, last) in self._spans.items() if first <= step <= last]
        return tuple(map(self._described, sorted(alive, key=lambda tensor: -tensor.nbytes)))

    def layers_over(self, share: float) -> frozenset[str]:
        """The ops whose results are alive at any time when more than this share of the peak is."""
        most = share * max(self._live_bytes)
        steps = list(accumulate((size > most for size in self._live_bytes), initial=0))
        writers = (first for first, last in self._spans.values() if first >= 0 and steps[last + 1] > steps[first])
        kernels = map(self._kernels.__getitem__, writers)
        return frozenset(node.name for kernel in kernels for node in (kernel.node, *kernel.merged))

    def _described(self, tensor: Tensor) -> PeakTensor:
        first, _ = self._spans[tensor]
        writer = self._kernels[first].node if first >= 0 else None
        name = (writer.module or writer.name) if writer else tensor.name
        return PeakTensor(name, writer.source_op if writer else None, tensor.dims, tensor.dtype, round(tensor.nbytes))
