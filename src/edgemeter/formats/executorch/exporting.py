"""The Graph that ExecuTorch's exporter and its XNNPACK partitioner would make of a model, with no export.

A delegate keeps its images with their channels last, and the program has them first. So each portable op between two
convolutions also costs two transpositions.
"""

import dataclasses
from collections import Counter, defaultdict

from msgspec.structs import replace

from edgemeter.formats.executorch import XNNPACK
from edgemeter.formats.executorch.decomposing import Decomposition
from edgemeter.graph.attrs import Attrs, Image, Pad, Slice, Transpose
from edgemeter.graph.images import layout_permutation, permuted, permuted_attrs
from edgemeter.graph.model import Graph, Node, Tensor
from edgemeter.graph.ops import Op, ops_named

_TO_LAST, _TO_FIRST = layout_permutation(4, True), layout_permutation(4, False)
_NEED_CHANNELS_FIRST = ops_named("reshape dense matmul softmax")


def as_exported(graph: Graph) -> Graph:
    """Each delegate's ops are neighbours. An op that costs nothing is an identity, at the end."""
    spelled = Decomposition(graph)
    outputs = [spelled.same.get(each, each) for each in graph.outputs]
    stages = _stages(spelled.nodes)
    reads = Counter([*outputs, *(tensor for node in spelled.nodes for tensor in node.inputs)])
    nodes = [node for stage in stages for node in (_Delegate(stage, reads).nodes if stage[0].backend else stage)]
    free = (replace(node, op=Op.IDENTITY, inputs=node.outputs[:1], attrs=None) for node in spelled.free)
    return dataclasses.replace(graph, nodes=[*nodes, *free], outputs=outputs)


def _stages(nodes: list[Node]) -> list[list[Node]]:
    """Delegates and runs of portable ops, in turn. Each op joins the first that has all of its inputs."""
    ready: dict[Tensor, int] = {}
    stages = defaultdict(list)
    latest = 0
    for node in nodes:
        stage = latest if node.bodies else max((ready.get(tensor, 0) for tensor in node.inputs), default=0)
        stage += stage % 2 != bool(node.backend)
        latest = max(latest, stage)
        ready.update(dict.fromkeys(node.outputs, stage))
        stages[stage].append(node)
    return [stages[stage] for stage in sorted(stages)]


class _Delegate:
    """Its ops with their images' channels last, and the transpositions to and from that."""

    def __init__(self, nodes: list[Node], reads: Counter[Tensor]) -> None:
        self.nodes: list[Node] = []
        self._last: dict[Tensor, Tensor] = {}  # each image that it has with its channels last
        self._made_last: set[Tensor] = set()
        self._lacking: set[Tensor] = set()  # of those, the ones that it has in no other layout
        own_reads = Counter(tensor for node in nodes for tensor in node.inputs)
        images = {node.inputs[0] for node in nodes if _needs_channels_last(node)}
        for node in nodes:
            feeds_image = node.op == Op.DEQUANTIZE and node.outputs[0] in images
            if feeds_image or _needs_channels_last(node) or self._follows_an_image(node):
                self._add_last(node)
            else:
                for tensor in node.inputs:
                    self._restore(tensor, node)
                self.nodes.append(node)
            if reads[result := node.outputs[0]] > own_reads[result]:
                self._restore(result, node)

    def _follows_an_image(self, node: Node) -> bool:
        operands = [tensor for tensor in node.inputs if not tensor.constant]
        are_images = all(len(tensor.dims) == 4 for tensor in (*operands, node.outputs[0]))
        return are_images and node.op not in _NEED_CHANNELS_FIRST and not self._made_last.isdisjoint(operands)

    def _add_last(self, node: Node) -> None:
        count = len(node.inputs) if node.op.family == "binary" or node.op == Op.CONCAT else 1
        data = [self._in_last(tensor, node) for tensor in node.inputs[:count]]
        others = list(node.inputs[count:])
        if node.op.family == "conv" and others[0].constant:
            others[0] = _filter_of(node)
        result = node.outputs[0]
        self._last[result] = twin = _twin(result)
        self._made_last.add(result)
        self._lacking.add(result)
        self.nodes.append(replace(node, inputs=(*data, *others), outputs=(twin,), attrs=_attrs_in_last(node.attrs)))

    def _in_last(self, tensor: Tensor, reader: Node) -> Tensor:
        if tensor not in self._last:
            self._last[tensor] = _twin(tensor) if tensor.dims else tensor
            if not tensor.constant:
                self._transpose(tensor, self._last[tensor], _TO_LAST, reader)
        return self._last[tensor]

    def _restore(self, tensor: Tensor, beside: Node) -> None:
        if tensor in self._lacking:
            self._lacking.remove(tensor)
            self._transpose(self._last[tensor], tensor, _TO_FIRST, beside)

    def _transpose(self, source: Tensor, result: Tensor, perm: tuple[int, ...], beside: Node) -> None:
        node = Node(beside.name, Op.TRANSPOSE, "(transpose)", (source,), (result,), Transpose(perm))
        self.nodes.append(replace(node, scope=beside.module, backend=XNNPACK))


def _needs_channels_last(node: Node) -> bool:
    if isinstance(node.attrs, Image):
        return not node.attrs.channels_last
    is_pool = node.op == Op.GLOBAL_AVERAGE_POOL and 1 not in node.attrs.axes
    return is_pool or (node.op == Op.PRELU and len(node.inputs[0].dims) == 4 and len(node.inputs[1].dims) != 1)


def _twin(tensor: Tensor) -> Tensor:
    return replace(tensor, name=f"{tensor.name}/last", shape=permuted(tensor.dims, _TO_LAST), value=None)


def _filter_of(node: Node) -> Tensor:
    """As XNNPACK takes it."""
    weights, window = node.inputs[1], node.attrs
    depth, count = node.inputs[0].dims[1] // window.groups, node.outputs[0].dims[1]
    shape = (1, *window.kernel, count) if node.op == Op.DEPTHWISE_CONV else (count, *window.kernel, depth)
    return replace(weights, shape=shape, value=None)


def _attrs_in_last(attrs: Attrs | None) -> Attrs | None:
    if isinstance(attrs, Image):
        return replace(attrs, channels_last=True)
    if isinstance(attrs, Transpose):
        perm = attrs.perm or (3, 2, 1, 0)
        return Transpose(tuple(_TO_LAST.index(perm[axis] % 4) for axis in _TO_LAST))
    if isinstance(attrs, Pad) and attrs.amounts:
        return replace(attrs, amounts=permuted(attrs.amounts[:4], _TO_LAST) + permuted(attrs.amounts[4:], _TO_LAST))
    if isinstance(attrs, Slice) and attrs.starts:
        return Slice(attrs.steps, permuted(attrs.starts, _TO_LAST))
    return attrs and permuted_attrs(attrs, _TO_LAST)
