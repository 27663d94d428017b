"""Each type of ncnn layer as ops, with its results' shapes. Parameters go by the ids in ncnn's list of operators."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np

from edgemeter.formats.ncnn import ops
from edgemeter.formats.ncnn.expressions import evaluate
from edgemeter.formats.ncnn.param import UNSET, Layer
from edgemeter.graph import attrs
from edgemeter.graph.counts import GATES
from edgemeter.graph.model import Node, Shape, Tensor, checked_shape
from edgemeter.graph.ops import Op
from edgemeter.graph.windows import same_pads


class LayerReader:
    """Adds the nodes of one layer."""

    def __init__(self, layer: Layer, inputs: list[Tensor], nodes: list[Node]) -> None:
        self.layer, self.inputs, self.nodes, self.whole = layer, inputs, nodes, layer.whole

    @property
    def shape(self) -> Shape:
        return self.inputs[0].dims

    def axis(self, axis: int) -> int:
        """ncnn counts them without the batch."""
        return range(1, len(self.shape))[axis]

    def computed(self, key: int) -> list[int]:
        """The sizes that a parameter gives as an expression, from the width outward."""
        return evaluate(str(self.layer.params[key]), [tensor.dims for tensor in self.inputs])

    def constant(self, *shape: int, dtype: str = "float32") -> Tensor:
        return Tensor(f"{self.layer.name}/weights", checked_shape(shape), dtype, constant=True)

    def node(self, op: Op, inputs: Sequence[Tensor], *shapes: Sequence[int], settings: Any = None) -> list[Tensor]:
        """The one that writes the layer's own results."""
        results = [Tensor(name, checked_shape(shape), "float32") for name, shape in zip(self.layer.outputs, shapes)]  # noqa: B905
        self.nodes.append(Node(self.layer.name, op, self.layer.type, tuple(inputs), tuple(results), settings))
        return results

    def step(self, op: Op, inputs: Sequence[Tensor], shape: Sequence[int], settings: Any = None) -> Tensor:
        """A node for a part of the layer's work."""
        result = Tensor(f"{self.layer.name}/{len(self.nodes)}", checked_shape(shape), "float32")
        self.nodes.append(Node(self.layer.name, op, f"({op})", tuple(inputs), (result,), settings))
        return result

    def weighted(self, op: Op, x: Tensor, weights: Shape, bias: int, shape: Shape, settings: Any) -> list[Tensor]:
        activation = ops.chosen(ops.ACTIVATIONS, self.whole(9))
        operands = [x, self.constant(*weights, dtype="int8" if self.whole(8) else "float32")]
        results = self.node(op, operands + [self.constant(self.whole(0))] * bool(bias), shape, settings=settings)
        self.nodes[-1].activation = activation
        return results


def stated_shape(layer: Layer) -> Shape | None:
    """Of an input or a constant."""
    sizes = [size for key in (2, 11, 1, 0) if (size := layer.whole(key)) > 0]
    return (1, *sizes) if sizes else None


def _by_axis(reader: LayerReader, key: int, default: int) -> Shape:
    """Depth, height and width, whose ids lie ten apart. The first two are the width's unless they are stated."""
    width = reader.whole(key, default)
    return tuple(reader.whole(key + 10 * axis, width) for axis in range(len(reader.shape) - 2))[::-1]


def _pads(reader: LayerReader, left: int, top: int, right: int, bottom: int, behind: int) -> Shape:
    first = reader.whole(left)
    starts = reader.whole(left + 20, first), reader.whole(top, first), first
    ends = reader.whole(behind, starts[0]), reader.whole(bottom, starts[1]), reader.whole(right, first)
    return starts[5 - len(reader.shape) :] + ends[5 - len(reader.shape) :]


def _convolution(reader: LayerReader) -> list[Tensor]:
    if len(reader.shape) == 2:
        return _dense(reader, reader.whole(5))
    if len(reader.inputs) > 1:  # its weights are computed
        raise NotImplementedError
    count, groups, (_, channels, *sizes) = reader.whole(0), reader.whole(7, 1), reader.shape
    kernel, dilations, strides = _by_axis(reader, 1, 0), _by_axis(reader, 2, 1), _by_axis(reader, 3, 1)
    pads, rank = _pads(reader, 4, 14, 15, 16, 17), len(sizes)
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel, dilations, strict=True)]
    if reader.layer.type.startswith("Deconvolution"):
        if rank > 2:
            raise NotImplementedError
        op, pads = Op.CONV_TRANSPOSE, tuple(max(pad, 0) for pad in pads)
        extra = (reader.whole(19, reader.whole(18)), reader.whole(18))[-rank:]
        stated = (reader.whole(21, reader.whole(20)), reader.whole(20))[-rank:]
        grown = [(sizes[i] - 1) * strides[i] + spans[i] + extra[i] - sum(pads[i::rank]) for i in range(rank)]
        result = list(stated) if min(stated) > 0 and not any(pads) else grown
    else:
        op = Op.DEPTHWISE_CONV if groups == channels > 1 else Op.CONV
        pads = same_pads(sizes, kernel, strides, dilations) if min(pads) < 0 else pads
        result = [(sizes[i] + sum(pads[i::rank]) - spans[i]) // strides[i] + 1 for i in range(rank)]
    weights, window = (
        (count, channels // groups, *kernel),
        attrs.Window(False, kernel, strides, dilations, pads, groups),
    )
    if prod(weights) != reader.whole(6):
        raise ValueError("its count of weights does not fit its input")
    return reader.weighted(op, reader.inputs[0], weights, reader.whole(5), (1, count, *result), window)


def _inner_product(reader: LayerReader) -> list[Tensor]:
    if reader.whole(2) % reader.whole(0) or prod(reader.shape) % (reader.whole(2) // reader.whole(0)):
        raise ValueError("its count of weights does not fit its input")
    return _dense(reader, reader.whole(1), reader.whole(2) // reader.whole(0))


def _dense(reader: LayerReader, bias: int, depth: int | None = None) -> list[Tensor]:
    """A matrix is a batch of rows. Any other input is flattened."""
    x, count, depth = reader.inputs[0], reader.whole(0), depth or prod(reader.shape)
    rows = x.dims[:-1] if len(x.dims) == 3 and x.dims[-1] == depth and x.dims[1] > 1 else (1,)
    return reader.weighted(Op.DENSE, x, (count, depth), bias, (*rows, count), attrs.MatMul(depth, True))


def _pooling(reader: LayerReader) -> list[Tensor]:
    x, is_average, (_, channels, *sizes) = reader.inputs[0], reader.whole(0), reader.shape
    rank = len(sizes)
    if reader.whole(4):
        op, axes = Op.GLOBAL_AVERAGE_POOL if is_average else Op.GLOBAL_MAX_POOL, tuple(range(2, 2 + rank))
        pooled = reader.step(op, [x], (1, channels, *(1,) * rank), attrs.Reduce(axes))
        return reader.node(Op.RESHAPE, [pooled], (1, channels))
    if reader.whole(7):  # adaptive: it states its result's size
        result = [own if own > 0 else size for own, size in zip(_by_axis(reader, 8, 0), sizes, strict=True)]
        kernel = strides = tuple(max(size // own, 1) for own, size in zip(result, sizes, strict=True))
        pads: Shape = (0,) * 2 * rank
    else:
        kernel, strides, mode = _by_axis(reader, 1, 0), _by_axis(reader, 2, 1), reader.whole(5)
        pads = same_pads(sizes, kernel, strides, (1,) * rank) if mode > 1 else _pads(reader, 3, 13, 14, 15, 16)
        room = [sizes[i] + sum(pads[i::rank]) - kernel[i] for i in range(rank)]
        result = [(each + (step - 1) * (mode == 0)) // step + 1 for each, step in zip(room, strides, strict=True)]
    window = attrs.Window(False, kernel, strides, (1,) * rank, pads)
    return reader.node(Op.AVERAGE_POOL if is_average else Op.MAX_POOL, [x], (1, channels, *result), settings=window)


def _binary(reader: LayerReader) -> list[Tensor]:
    op = ops.chosen(ops.BINARY_OPS, reader.whole(0))
    if reader.whole(1):
        return reader.node(op, [reader.inputs[0], reader.constant()], reader.shape)
    small, large = sorted(reader.inputs, key=lambda tensor: len(tensor.dims))
    if missing := len(large.dims) - len(small.dims):  # ncnn lines up the outer axes, but for a row that fits no other
        is_row = len(small.dims) == 2 and small.dims[1] != large.dims[1]
        shape = (1,) * missing + small.dims if is_row else small.dims + (1,) * missing
        small = reader.constant(*shape) if small.constant else reader.step(Op.RESHAPE, [small], shape)
    return reader.node(op, [large, small], np.broadcast_shapes(large.dims, small.dims))


def _eltwise(reader: LayerReader) -> list[Tensor]:
    op, (total, *others, last) = ops.chosen(ops.ELTWISE_OPS, reader.whole(0)), reader.inputs
    for other in others:
        total = reader.step(op, [total, other], reader.shape)
    return reader.node(op, [total, last], reader.shape)


def _by_channel(op: Op, reader: LayerReader) -> list[Tensor]:
    operand = reader.constant(reader.shape[1], *(1,) * (len(reader.shape) - 2))
    settings = attrs.BatchNorm(channels_last=False) if op == Op.BATCH_NORM else None
    return reader.node(op, [reader.inputs[0], operand], reader.shape, settings=settings)


def _unary(reader: LayerReader) -> list[Tensor]:
    kind, params = reader.layer.type, reader.layer.params
    op = ops.chosen(ops.UNARY_OPS, reader.whole(0)) if kind == "UnaryOp" else ops.UNARY_LAYERS[kind]
    return reader.node(Op.LEAKY_RELU if op == Op.RELU and params.get(0) else op, reader.inputs, reader.shape)


def _norm(reader: LayerReader) -> list[Tensor]:
    op = ops.NORMS[reader.layer.type]
    is_by_row = op in (Op.LAYER_NORM, Op.RMS_NORM)
    count = reader.whole(0, reader.shape[-1]) if is_by_row else reader.shape[1]
    length = count if is_by_row else prod(reader.shape[1:]) // (reader.whole(0, 1) if op == Op.GROUP_NORM else count)
    affine = [reader.constant(count) for _ in range(1 if op in (Op.RMS_NORM, Op.L2_NORM) else 2)]
    return reader.node(op, [reader.inputs[0], *affine], reader.shape, settings=attrs.Row(length))


def _same(reader: LayerReader) -> list[Tensor]:
    """Its results are its input, not copies."""
    return reader.node(Op.IDENTITY, reader.inputs, reader.shape) * len(reader.layer.outputs)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _concat(reader: LayerReader) -> list[Tensor]:
    axis = reader.axis(reader.whole(0))
    shape = _resized(reader.shape, axis, sum(tensor.dims[axis] for tensor in reader.inputs))
    return reader.node(Op.CONCAT, reader.inputs, shape, settings=attrs.Axis(axis))


def _slice(reader: LayerReader) -> list[Tensor]:
    axis, count, sizes = reader.axis(reader.whole(1)), len(reader.layer.outputs), list[int]()
    total, stated, cuts = reader.shape[axis], reader.layer.wholes(0), reader.layer.wholes(2)
    for index in range(count):
        left = total - sum(sizes)
        if cuts:
            sizes.append(cuts[index] % total - sum(sizes) if index < len(cuts) else left)
        else:
            sizes.append(left // (count - index) if stated[index] == UNSET else stated[index])
    shapes = (_resized(reader.shape, axis, size) for size in sizes)
    return reader.node(Op.SPLIT, reader.inputs, *shapes, settings=attrs.Axis(axis))


def _crop(reader: LayerReader) -> list[Tensor]:
    starts, ends, axes = map(reader.layer.wholes, (9, 10, 11))
    shape = reader.shape
    if 19 in reader.layer.params:
        starts, ends, axes = map(reader.computed, (19, 20, 21))
    elif len(reader.inputs) > 1 or (len(shape) > 4 and not starts):
        raise NotImplementedError
    for axis in () if starts else range(len(shape) - 1):  # the older form: offsets and sizes, from the width outward
        room, size = shape[-1 - axis] - reader.whole(axis) - reader.whole(6 + axis), reader.whole(3 + axis)
        shape = _resized(shape, len(shape) - 1 - axis, min(size, room) if size > 0 else room)
    for start, end, axis in zip(starts, ends, map(reader.axis, axes or range(len(starts))), strict=True):
        kept = range(shape[axis])[0 if start == UNSET else start : None if end in (UNSET, 0) else end]
        shape = _resized(shape, axis, len(kept))
    return reader.node(Op.SLICE, reader.inputs[:1], shape, settings=attrs.Slice(None))


def _reshape(reader: LayerReader) -> list[Tensor]:
    """Any further inputs only lend their sizes to an expression."""
    _, *old = reader.shape
    kept = {0: old[-1], 1: ([1] + old)[-2], 11: old[1] if len(old) == 4 else 1, 2: old[0] if len(old) > 2 else 1}
    stated = {key: reader.whole(key, UNSET) for key in (2, 11, 1, 0)}
    if 6 in reader.layer.params:
        computed = reader.computed(6)[::-1]
        stated = dict(zip((2, 11, 1, 0) if len(computed) == 4 else (2, 1, 0)[-len(computed) :], computed, strict=True))
    sizes = [size or kept[key] for key, size in stated.items() if size != UNSET]
    shape = (1, *(prod(old) // -prod(sizes) if size == -1 else size for size in sizes))
    if prod(shape) != prod(old):
        raise ValueError("it changes the count of elements")
    return reader.node(Op.RESHAPE, reader.inputs[:1], shape)


def _ones(reader: LayerReader) -> list[Tensor]:
    """Adds axes of size 1, or takes them away."""
    if not (axes := reader.layer.wholes(3)):
        raise NotImplementedError
    sizes = list(reader.shape[1:])
    if reader.layer.type == "Squeeze":
        gone = {axis % len(sizes) for axis in axes}
        sizes = [size for axis, size in enumerate(sizes) if size != 1 or axis not in gone] or [1]
    else:
        for axis in sorted(axis % (len(sizes) + len(axes)) for axis in axes):
            sizes.insert(axis, 1)
    return reader.node(Op.RESHAPE, reader.inputs, (1, *sizes))


def _permute(reader: LayerReader) -> list[Tensor]:
    perm = (0, *ops.PERMUTATIONS[len(reader.shape) - 1][reader.whole(0)])
    shape = [reader.shape[axis] for axis in perm]
    return reader.node(Op.TRANSPOSE, reader.inputs, shape, settings=attrs.Transpose(perm))


def _shuffle(reader: LayerReader) -> list[Tensor]:
    """As other formats spell it."""
    _, channels, *sizes = reader.shape
    groups = channels // reader.whole(0, 1) if reader.whole(1) else reader.whole(0, 1)
    parts = reader.step(Op.RESHAPE, reader.inputs, (1, groups, channels // groups, *sizes))
    swap = attrs.Transpose((0, 2, 1, *range(3, len(parts.dims))))
    return reader.node(
        Op.RESHAPE, [reader.step(Op.TRANSPOSE, [parts], (1, channels // groups, groups, *sizes), swap)], reader.shape
    )


def _rearrange(reader: LayerReader) -> list[Tensor]:
    factor, (_, channels, height, width) = reader.whole(0, 1), reader.shape
    if reader.layer.type == "Reorg":
        shape = 1, channels * factor**2, height // factor, width // factor
        return reader.node(Op.SPACE_TO_DEPTH, reader.inputs, shape)
    return reader.node(Op.DEPTH_TO_SPACE, reader.inputs, (1, channels // factor**2, height * factor, width * factor))


def _interp(reader: LayerReader) -> list[Tensor]:
    if len(reader.shape) != 4:
        raise NotImplementedError
    stated, scales = (reader.whole(3), reader.whole(4)), (reader.layer.params.get(key, 1) for key in (1, 2))
    scaled = [int(np.float32(scale) * size) for size, scale in zip(reader.shape[2:], scales, strict=True)]
    sizes = reader.inputs[1].dims[2:] if len(reader.inputs) > 1 else stated if all(stated) else scaled
    if 9 in reader.layer.params:
        sizes = [*reader.computed(9), reader.shape[2]][1::-1]
    resize = attrs.Resize(False, ops.chosen(ops.RESIZE_MODES, reader.whole(0)) or "nearest")
    return reader.node(Op.RESIZE, reader.inputs[:1], (*reader.shape[:2], *sizes), settings=resize)


def _padding(reader: LayerReader) -> list[Tensor]:
    rank = len(reader.shape)
    starts, ends = ((0, 0, *map(reader.whole, keys))[-rank:] for keys in ((7, 0, 2), (8, 1, 3)))
    shape = [size + start + end for size, start, end in zip(reader.shape, starts, ends, strict=True)]
    pad = attrs.Pad("mirror" if reader.whole(4) else "zeros", starts + ends)
    return reader.node(Op.PAD, reader.inputs, shape, settings=pad)


def _reduction(reader: LayerReader) -> list[Tensor]:
    listed = range(len(reader.shape) - 1) if reader.whole(1, 1) else reader.layer.wholes(3)
    axes, keeps = tuple(sorted(map(reader.axis, listed))), reader.whole(4)
    sizes = [1 if axis in axes else size for axis, size in enumerate(reader.shape) if keeps or axis not in axes]
    shape = sizes if len(sizes) > 1 else (1, 1)
    return reader.node(ops.chosen(ops.REDUCTIONS, reader.whole(0)), reader.inputs, shape, settings=attrs.Reduce(axes))


def _gemm(reader: LayerReader) -> list[Tensor]:
    if reader.whole(4) or reader.whole(11) or len(reader.shape) != 3:
        raise NotImplementedError
    rows, depth = reader.shape[:0:-1] if reader.whole(2) else reader.shape[1:]
    columns = reader.whole(8) if reader.whole(5) else reader.inputs[1].dims[-2 if reader.whole(3) else -1]
    stored = [reader.constant(columns, depth, dtype="int8" if reader.whole(18) else "float32")] * reader.whole(5)
    stored += [reader.constant(columns)] if reader.whole(6) and reader.whole(10) != -1 else []
    shape, settings = (1, columns, rows) if reader.whole(14) else (1, rows, columns), attrs.MatMul(depth, True)
    operands = [reader.inputs[0], *stored, *reader.inputs[1:]] if reader.whole(5) else reader.inputs + stored
    return reader.node(Op.DENSE if reader.whole(5) else Op.MATMUL, operands, shape, settings=settings)


def _matmul(reader: LayerReader) -> list[Tensor]:
    a, b = (tensor.dims for tensor in reader.inputs)
    if min(len(a), len(b)) < 3:
        raise NotImplementedError
    shape = (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-2 if reader.whole(0) else -1])
    return reader.node(Op.MATMUL, reader.inputs, shape, settings=attrs.MatMul(a[-1], bool(reader.whole(0))))


def _attention(reader: LayerReader) -> list[Tensor]:
    def operands(x: Tensor, count: int) -> list[Tensor]:
        dtype = "int8" if reader.whole(18) else "float32"
        return [x, reader.constant(count, x.dims[-1], dtype=dtype), reader.constant(count)]

    if reader.whole(7):  # it has a cache
        raise NotImplementedError
    width, heads, given = reader.whole(0), reader.whole(1, 1), reader.inputs[: len(reader.inputs) - reader.whole(5)]
    q, k, v = (
        reader.step(Op.DENSE, operands(x, width), (*x.dims[:-1], width), attrs.MatMul(x.dims[-1], True))
        for x in (given + given[-1:] * 2)[:3]
    )
    mixed = reader.step(Op.ATTENTION, [q, k, v], q.dims, attrs.Attention(heads, heads, q.dims[1], k.dims[1], q.size))
    return reader.node(Op.DENSE, operands(mixed, reader.shape[-1]), reader.shape, settings=attrs.MatMul(width, True))


def _recurrent(op: Op, reader: LayerReader) -> list[Tensor]:
    (_, steps, features), hidden, ways = reader.shape, reader.whole(0), 2 if reader.whole(2) == 2 else 1
    weights = [reader.constant(ways, GATES[op] * hidden, depth) for depth in (features, hidden)]
    shapes = (1, steps, ways * hidden), (1, ways, hidden), (1, ways, hidden)
    return reader.node(op, [reader.inputs[0], *weights], *shapes, settings=attrs.Recurrent(hidden, steps, 1, ways))


def _embed(reader: LayerReader) -> list[Tensor]:
    table, shape = reader.constant(reader.whole(1), reader.whole(0)), (1, prod(reader.shape), reader.whole(0))
    return reader.node(Op.GATHER, [table, reader.inputs[0]], shape, settings=attrs.Axis(0))


def _prior_boxes(reader: LayerReader) -> list[Tensor]:
    smallest, largest, ratios = (len(reader.layer.wholes(key)) for key in (0, 1, 2))
    each = smallest * (1 + ratios * (2 if reader.whole(7, 1) else 1)) + largest
    return reader.node(Op.FILL, reader.inputs[:1], (1, 2, 4 * each * prod(reader.shape[2:])))


def _detection(reader: LayerReader) -> list[Tensor]:
    """How many boxes it finds depends on the data, and costs little beside the search."""
    return reader.node(Op.DETECTION_POSTPROCESS, reader.inputs * (2 if len(reader.inputs) < 2 else 1), (1, 1, 6))


def _each(types: str, read: Callable[[LayerReader], list[Tensor]]) -> dict[str, Callable[[LayerReader], list[Tensor]]]:
    return dict.fromkeys(types.split(), read)


_CONVOLUTIONS = map("".join, product(("Convolution", "Deconvolution"), ("", "DepthWise"), ("", "1D", "3D")))

READERS: dict[str, Callable[[LayerReader], list[Tensor]]] = {
    **dict.fromkeys(_CONVOLUTIONS, _convolution),
    **dict.fromkeys((*ops.UNARY_LAYERS, "UnaryOp"), _unary),
    **dict.fromkeys(ops.NORMS, _norm),
    **_each("Pooling Pooling1D Pooling3D", _pooling),
    **_each("Split Noop Dropout", _same),
    **_each("Squeeze ExpandDims", _ones),
    **_each("PixelShuffle Reorg", _rearrange),
    **_each("DetectionOutput YoloDetectionOutput Yolov3DetectionOutput", _detection),
    **{name: partial(_recurrent, Op(name.lower())) for name in ("LSTM", "GRU", "RNN")},
    "BatchNorm": partial(_by_channel, Op.BATCH_NORM),
    "Scale": partial(_by_channel, Op.MUL),
    "Bias": partial(_by_channel, Op.ADD),
    "PReLU": partial(_by_channel, Op.PRELU),
    "InnerProduct": _inner_product,
    "BinaryOp": _binary,
    "Eltwise": _eltwise,
    "Concat": _concat,
    "Slice": _slice,
    "Crop": _crop,
    "Reshape": _reshape,
    "Permute": _permute,
    "ShuffleChannel": _shuffle,
    "Interp": _interp,
    "Padding": _padding,
    "Reduction": _reduction,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "MultiHeadAttention": _attention,
    "Embed": _embed,
    "PriorBox": _prior_boxes,
    "MemoryData": lambda r: [r.constant(*stated_shape(r.layer) or (1, 1))],
    "Flatten": lambda r: r.node(Op.RESHAPE, r.inputs, (1, prod(r.shape))),
    "Softmax": lambda r: r.node(Op.SOFTMAX, r.inputs, r.shape, settings=attrs.Axis(r.axis(r.whole(0)))),
    "LRN": lambda r: r.node(Op.LRN, r.inputs, r.shape, settings=attrs.Lrn(False, r.whole(1, 5))),
}
