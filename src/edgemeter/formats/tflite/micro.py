"""What TFLite Micro needs to run a model: its ops, and an arena for the tensors and for its own records.

The sizes are those of its reference kernels on a 64-bit host.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from edgemeter.formats.format import MicroNeeds
from edgemeter.graph.dtypes import ITEM_BYTES
from edgemeter.graph.model import Graph, Node, Tensor
from edgemeter.graph.ops import WEIGHTED_FAMILIES, Op

MAX_BUFFERS = 20_000  # placing them takes time in their square
_ALIGNMENT = 16
_INTERPRETER_BYTES, _SUBGRAPH_BYTES, _TENSOR_BYTES, _NODE_BYTES = 488, 24, 24, 64
_PORT_BYTES, _PORT_QUANTIZATION_BYTES = 64, 32  # more, for an input or an output
_VARIABLE_BYTES = 280  # its record, and the ops that give it its first value
_CHANNEL_BYTES = 4  # in each of two tables: multipliers and shifts
_OPS_BY_OWN_BYTES = {
    0: """ADD_N ARG_MAX ARG_MIN BATCH_TO_SPACE_ND BROADCAST_ARGS BROADCAST_TO CEIL COS CUMSUM DYNAMIC_UPDATE_SLICE
        EXP EXPAND_DIMS FILL FLOOR FLOOR_DIV FLOOR_MOD LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOG_SOFTMAX MAXIMUM
        MINIMUM NEG REVERSE_V2 ROUND SHAPE SIN SLICE SQRT SQUARE TRANSPOSE ZEROS_LIKE""",
    16: """ASSIGN_VARIABLE CALL_ONCE CAST GATHER_ND IF L2_NORMALIZATION READ_VARIABLE RELU6 RESIZE_BILINEAR
        RESIZE_NEAREST_NEIGHBOR SELECT_V2 SPACE_TO_BATCH_ND SPLIT SPLIT_V UNPACK VAR_HANDLE WHILE""",
    32: """CIRCULAR_BUFFER DEPTH_TO_SPACE DIV EMBEDDING_LOOKUP EQUAL GATHER GREATER GREATER_EQUAL HARD_SWISH LESS
        LESS_EQUAL LOGISTIC NOT_EQUAL PACK PRELU RESHAPE SPACE_TO_DEPTH SQUEEZE TANH""",
    48: "ABS DEQUANTIZE LEAKY_RELU MIRROR_PAD MUL QUANTIZE RELU RSQRT",
    72: """AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D MEAN PAD PADV2 REDUCE_ALL REDUCE_MAX REDUCE_MIN SUB SUM SVDF""",
    88: "ADD BATCH_MATMUL SOFTMAX",
    112: "CONCATENATION CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED SQUARED_DIFFERENCE STRIDED_SLICE",
    144: "TRANSPOSE_CONV",
    232: "TFLite_Detection_PostProcess",
    272: "ELU",
    752: "UNIDIRECTIONAL_SEQUENCE_LSTM",
}
_OWN_BYTES = {op: size for size, ops in _OPS_BY_OWN_BYTES.items() for op in ops.split()}  # of each op that it has
_TAKE_UINT8 = frozenset(("CAST", "DEQUANTIZE", "QUANTIZE", "RESHAPE", "TFLite_Detection_PostProcess"))
# The interpreter lays out a model with one of these, and refuses only to run it.
_FAIL_AT_RUN = re.compile(
    r"CAST of (uint8 to .*|.* to uint8)|QUANTIZE of float32 to uint8"
    r"|ARG_M(AX|IN) of .* to int64|TFLite.* of uint8 to .*"
)


class _Buffer(NamedTuple):
    size: int
    first: int  # the steps at which it is written, and last read
    last: int


def micro_needs(graph: Graph) -> MicroNeeds:
    unloadable = [lack for node in graph.walk() if (lack := _lacking(node))]
    lacks = tuple(dict.fromkeys((*unloadable, *filter(_FAIL_AT_RUN.fullmatch, map(_with_types, graph.walk())))))
    graphs = [graph, *(body for node in graph.walk() for body in node.bodies)]
    is_sized = not graph.sized_by and all(tensor.shape is not None for each in graphs for tensor in _tensors(each))
    if unloadable or not is_sized or len(buffers := _Lifetimes(graph).buffers()) > MAX_BUFFERS:
        return MicroNeeds(None, lacks)
    ports = (_PORT_BYTES + _PORT_QUANTIZATION_BYTES * bool(t.quantization) for t in (*graph.inputs, *graph.outputs))
    return MicroNeeds(_planned_bytes(buffers) + _INTERPRETER_BYTES + sum(ports) + sum(map(_kept_bytes, graphs)), lacks)


def _lacking(node: Node) -> str | None:
    if node.source_op not in _OWN_BYTES:
        return node.source_op
    data, *others = [tensor.dtype for tensor in node.inputs] or [""]
    if data == "float16" or (data == "uint8" and node.source_op not in _TAKE_UINT8):
        return f"{node.source_op} of {data}"
    if node.op.family in WEIGHTED_FAMILIES and data == "float32" and others[:1] != ["float32"]:
        return f"{node.source_op} with only its weights quantized"
    return None


def _with_types(node: Node) -> str:
    return f"{node.source_op} of " + " to ".join(tensor.dtype for tensor in (*node.inputs[:1], *node.outputs[:1]))


def _tensors(graph: Graph) -> set[Tensor]:
    return {*graph.inputs, *graph.outputs, *(t for node in graph.nodes for t in (*node.inputs, *node.outputs))}


def _aligned(size: float) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def _kept_bytes(graph: Graph) -> int:
    """What stays in the arena from one run to the next."""
    tensors = _tensors(graph)
    count = max((tensor.slot or 0 for tensor in tensors), default=-1) + 1
    state = sum(_aligned(tensor.nbytes) for tensor in tensors if tensor.variable)
    assigned = {node.inputs[0]: node.inputs[1] for node in graph.nodes if node.source_op == "ASSIGN_VARIABLE"}
    state += sum(_VARIABLE_BYTES + _aligned(value.nbytes) for value in assigned.values())
    ops = sum(_NODE_BYTES + _OWN_BYTES[node.source_op] + _tables_bytes(node) for node in graph.nodes)
    return _SUBGRAPH_BYTES + count * _TENSOR_BYTES + state + ops


def _tables_bytes(node: Node) -> int:
    weights = node.inputs[1].quantization if len(node.inputs) > 1 else None
    if node.op.family == "conv" or (node.op == Op.DENSE and weights and weights.scales > 1):
        return 2 * _aligned(node.outputs[0].dims[-1] * _CHANNEL_BYTES)
    if node.source_op == "BATCH_MATMUL" and not node.attrs.transposed:  # it keeps a transposed copy
        return _aligned(node.inputs[1].nbytes)
    return 0


def _scratch_sizes(node: Node) -> list[float]:
    """Of the buffers that a kernel needs while it runs."""
    is_integer = bool(node.inputs) and node.inputs[0].dtype != "float32"
    if node.op.family == "reduce" and node.op not in (Op.ARG_MAX, Op.ARG_MIN):
        sums = [4 * node.outputs[0].size] if is_integer and node.op in (Op.MEAN, Op.SUM) else []
        return [4 * len(node.inputs[0].dims), 4 * node.inputs[-1].size, *sums]
    if node.op == Op.CONV_TRANSPOSE and is_integer:
        return [4 * ITEM_BYTES[node.inputs[0].dtype] * node.outputs[0].size]
    if node.op == Op.LSTM:
        return [node.attrs.batch * node.attrs.hidden * (2 if is_integer else 4)] * 4
    if node.source_op == "SVDF":
        return [4 * node.inputs[0].dims[0] * node.inputs[1].dims[0], 4 * node.outputs[0].size * is_integer]
    if node.op == Op.DETECTION_POSTPROCESS:
        _, boxes, classes = node.inputs[1].dims
        kept = node.outputs[1].size
        return [
            boxes,
            *(4 * boxes * each for each in (4, classes, 1, 1, 1, kept, kept, kept, kept, max(classes - 1, kept))),
        ]
    return []


class _Lifetimes:
    """The ops of a loop or a branch are steps inside the op that calls them."""

    def __init__(self, graph: Graph) -> None:
        self._step = 0
        self._spans: dict[Tensor, list[int]] = {}
        self._scratch: list[_Buffer] = []
        self._run(graph)

    def _touch(self, tensors: tuple[Tensor, ...] | list[Tensor]) -> None:
        for tensor in (each for each in tensors if not (each.constant or each.variable)):
            self._spans.setdefault(tensor, [self._step, self._step])[1] = self._step

    def _run(self, graph: Graph) -> None:
        self._touch(graph.inputs)
        for node in graph.nodes:
            self._step += 1
            first = self._step
            self._touch(node.outputs)
            for body in node.bodies:
                self._run(body)
            self._touch((*node.inputs, *node.outputs))
            self._scratch += (_Buffer(_aligned(size), first, self._step) for size in _scratch_sizes(node))
        self._touch(graph.outputs)

    def buffers(self) -> list[_Buffer]:
        tensors = sorted(self._spans, key=lambda tensor: tensor.slot or 0)
        return [*(_Buffer(_aligned(tensor.nbytes), *self._spans[tensor]) for tensor in tensors), *self._scratch]


def _planned_bytes(buffers: list[_Buffer]) -> int:
    """The largest goes first, and of equals the last. Each takes the lowest gap that is free for all of its life."""
    ordered = sorted(buffers, key=lambda each: each.size)[::-1]
    sizes, firsts, lasts = np.array(ordered, np.int64).reshape(-1, 3).T
    offsets = np.zeros(len(ordered), np.int64)
    for place, (size, first, last) in enumerate(ordered):
        alive = np.flatnonzero((firsts[:place] <= last) & (lasts[:place] >= first))
        offsets[place] = next(_gaps(offsets[alive], sizes[alive], size))
    return int((offsets + sizes).max(initial=0))


def _gaps(offsets: np.ndarray, sizes: np.ndarray, wanted: int) -> Iterator[int]:
    free = 0
    for offset, size in sorted(zip(offsets.tolist(), sizes.tolist(), strict=True)):
        if offset - free >= wanted:
            yield free
        free = max(free, offset + size)
    yield free
