"""Probes of the ops without weights: activations, broadcasts, reductions and data movement."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from edgemeter.graph import blocks
from edgemeter.graph.attrs import Axis, Lrn, Slice
from edgemeter.graph.builder import GraphBuilder
from edgemeter.graph.model import Quantization, Tensor
from edgemeter.training.probes.sampling import FLOAT, STATIC, ProbeGenerator, Sampler

_BYTES = ("float32", "int8")


def _source(net: GraphBuilder, draw: Sampler, shape: tuple[int, ...] | None = None) -> Tensor:
    """Often the result of another op, as inside a model, where it may be overwritten in place."""
    x = net.input(shape or draw.shape())
    return net.op("add", [x, net.input(x.dims)]) if draw.chance(0.3) else x


def _image(net: GraphBuilder, draw: Sampler, high: int = 160) -> Tensor:
    """Often the result of a convolution, so that it is in the runtime's own layout."""
    x = draw.image(net, draw.channels(2, 1024), draw.plane(2, high))
    return net.depthwise(x, 1) if not net.channels_last and draw.chance(0.6) else x


def unary(op: str, net: GraphBuilder, draw: Sampler) -> None:
    x = _source(net, draw)
    if op == "rsqrt" and net.quantized:
        x.quantization = Quantization(1 / 16, -128)  # never negative
    net.op(op, [x])


def binary(op: str, net: GraphBuilder, draw: Sampler) -> None:
    dtype = "int32" if net.precision == "float32" and op in ("add", "sub", "mul") and draw.chance(0.1) else None
    x = net.input(draw.shape(4, 20_000), dtype) if dtype else _source(net, draw)
    shape = x.dims
    some_axes = tuple(size if draw.chance(0.5) else 1 for size in shape)
    other = draw.choice((shape, shape, (), shape[-1:], (*shape[:-1], 1), some_axes))
    if op == "pow":
        y = blocks.scalar(net, draw.choice((2, 2, 3)))
    else:
        y = net.input(other, dtype) if other and draw.chance(0.6) else net.constant(other, dtype, 3 if dtype else None)
    result = net.op(op, [x, y], dtype="bool" if op in ("greater", "equal") else None)
    if op == "add" and not dtype:
        net.activation(result, draw.choice((None, None, "relu")))


def rescaled(op: str, net: GraphBuilder, draw: Sampler) -> None:
    """An operand with a tiny scale, as calibration gives a constant near zero. Fast integer kernels refuse it."""
    x = net.input(
        draw.shape(100, 200_000) if draw.chance(0.5) else net.image(draw.choice((1, 3, 3)), draw.plane(20, 260))
    )
    y = net.constant(draw.choice((x.dims, (), x.dims[-1:], x.dims[-1:], (*x.dims[:-1], 1))))
    y.quantization = Quantization(1e-6, 128 if y.dtype == "uint8" else 0)
    net.op(op, [x, y])


def integer_division(net: GraphBuilder, draw: Sampler) -> None:
    x = net.input(draw.shape(2, 20_000), "int32")
    net.op("floor_div", [x, net.constant((), "int32", 7)])


def select(net: GraphBuilder, draw: Sampler) -> None:
    x = net.input(draw.shape(16, 300_000))
    mask = net.input(draw.choice((x.dims, x.dims[-1:])), "bool")
    net.op("select", [mask, x, net.input(x.dims) if draw.chance(0.5) else blocks.scalar(net, 0)], dtype=x.dtype)


def convert(net: GraphBuilder, draw: Sampler) -> None:
    integer, shape = net.dtype, draw.shape()
    pairs = [("quantize", "float32", integer), ("dequantize", integer, "float32")]
    pairs += [("quantize", integer, draw.choice(("int8", "uint8")))] if net.channels_last else []
    op, source, target = draw.choice(pairs)
    if not net.channels_last:  # the writer quantizes every input and dequantizes every output
        x = net.input(shape)
        if draw.chance(0.5):
            ones = (1,) * len(shape)
            net.op("slice", [x], ones, attrs=Slice(ones, (0,) * len(shape), ones))
        else:
            net.op("reshape", [x], (x.size,))
        return
    net.multi(op, [net.input(shape, source)], [net.tensor(shape, target, 1 / 20)])


def cast(net: GraphBuilder, draw: Sampler) -> None:
    pairs = (
        ("uint8", "float32"),
        ("int32", "float32"),
        ("int64", "int32"),
        ("float32", "int32"),
        ("bool", "float32"),
    )
    source, target = draw.choice(pairs)
    x = net.input(draw.shape(4, 500_000), source)
    x.quantization = None
    net.op("cast", [x], dtype=target)


def rows(op: str, net: GraphBuilder, draw: Sampler) -> None:
    x = _source(net, draw, draw.shape(8, 1_500_000 if net.precision == "float32" else 200_000))
    if op == "layer_norm":
        blocks.layer_norm(net, x)
    elif op == "top_k":
        shape = (*x.dims[:-1], draw.spread(1, min(x.dims[-1], 100)))
        net.multi(op, [x], [net.tensor(shape), net.tensor(shape, "int32" if net.channels_last else "int64")])
    else:
        net.op(op, [x], attrs=Axis(1 if not net.channels_last and draw.chance(0.15) else len(x.dims) - 1))


def sorting(net: GraphBuilder, draw: Sampler) -> None:
    """A top-k that keeps many, as before a detector's suppression."""
    x = net.input((1, draw.spread(300, 100_000)))
    shape = (1, draw.spread(101, x.size))
    net.multi("top_k", [x], [net.tensor(shape), net.tensor(shape, "int32" if net.channels_last else "int64")])


def normalize(op: str, net: GraphBuilder, draw: Sampler) -> None:
    x = _image(net, draw) if op == "batch_norm" else draw.image(net, draw.channels(8, 400), draw.plane(4, 120))
    if op == "batch_norm":
        net.activation(blocks.batch_norm(net, x), draw.choice((None, "relu")))
    elif op == "lrn":
        net.op(op, [x], attrs=Lrn(net.channels_last, draw.choice((3, 5, 5, 7))))
    else:
        net.op(op, [x, *(net.constant((net.channels(x),)) for _ in range(2))], x.dims)


def fft(net: GraphBuilder, draw: Sampler) -> None:
    frames, length = draw.spread(1, 400), 2 ** draw.randint(6, 11)
    spectrum = net.op("fft", [net.input((frames, 1, length))], (frames, 1, length // 2 + 1), "complex64")
    if draw.chance(0.5):
        net.op("complex_abs", [spectrum], dtype="float32")


def reduce(op: str, net: GraphBuilder, draw: Sampler) -> None:
    if op != "arg_max" and draw.chance(0.2):  # a few branches, stacked and then merged
        branches = net.input((1, draw.randint(2, 4), *net.image(draw.channels(8, 256), draw.plane(4, 64))[1:]))
        net.reduce(branches, op, [1])
        return
    x = _source(net, draw)
    rank = len(x.dims)
    axes = draw.choice(([-1], [-1], [rank - 2], list(range(1, rank - 1)) or [0], list(range(1, rank))))
    net.reduce(x, op, axes[:1] if op == "arg_max" else axes, "int64" if op == "arg_max" else None)


def global_pool(net: GraphBuilder, draw: Sampler) -> None:
    x = _image(net, draw, 120)
    pooled = net.global_pool(x, by_mean=draw.chance(0.4))
    if draw.chance(0.4):
        net.op("mul", [x, pooled])


def resize(net: GraphBuilder, draw: Sampler) -> None:
    x = _image(net, draw, 100)
    factor = draw.choice((2, 2, 2, 4, 8, draw.uniform(0.5, 9)))
    mode = draw.choice(("linear", "nearest"))
    net.resize(x, [max(round(size * factor), 1) for size in net.sizes(x)], mode, repeats=draw.chance(0.7))


def transpose(net: GraphBuilder, draw: Sampler) -> None:
    if draw.chance(0.15):  # a channel shuffle
        parts, side = [draw.choice((2, 3, 4, 8)), draw.spread(4, 150)], draw.plane(5, 60)
        shape = (1, *side, *parts) if net.channels_last else (1, *parts, *side)
        net.transpose(net.input(shape), (0, 1, 2, 4, 3) if net.channels_last else (0, 2, 1, 3, 4))
        return
    if draw.chance(0.15):  # tokens, to be split by head
        shape = (1, draw.spread(16, 800), draw.choice((1, 3)), draw.spread(2, 12), draw.channels(8, 96, 0))
        net.transpose(net.input(shape), draw.choice(((2, 0, 3, 1, 4), (2, 0, 3, 4, 1))))
        return
    many_axes = [draw.spread(2, 40) for _ in range(draw.choice((4, 4, 5)))]
    many_axes[0] = draw.choice((1, many_axes[0]))
    x = _source(net, draw, tuple(many_axes) if draw.chance(0.35) else None)
    perm = list(range(len(x.dims)))
    while perm == sorted(perm):
        draw.shuffle(perm)
    usual = {4: ((0, 2, 1, 3), (0, 2, 3, 1), (0, 3, 1, 2), (0, 1, 3, 2)), 3: ((0, 2, 1), (1, 0, 2))}
    net.transpose(x, draw.choice(usual[len(perm)]) if len(perm) in usual and draw.chance(0.7) else perm)


def reshape(net: GraphBuilder, draw: Sampler) -> None:
    x = source = net.input(draw.shape())
    for _ in range(draw.randint(0, 3)):
        x = net.op("add", [x, net.input(x.dims)])
        shared = x
        x = net.reshape(x, (x.size,) if len(x.dims) > 1 else source.dims)
        if draw.chance(0.25):
            net.op("mul", [shared, net.input(shared.dims)])
    x = net.reshape(x, (1, x.size)) if x is source else x
    if draw.chance(0.7):
        net.op("add", [x, net.input(x.dims)])


def move(op: str, net: GraphBuilder, draw: Sampler) -> None:
    dtype = "int32" if net.precision == "float32" and draw.chance(0.08) else None
    x = net.input(draw.shape(2, 2000), dtype) if dtype else net.input(draw.shape(16, 800_000))
    shape, rank = list(x.dims), len(x.dims)
    axis = draw.choice((rank - 1, 1, draw.randrange(rank)))

    def along(size: int) -> list[int]:
        return [size if i == axis else own for i, own in enumerate(shape)]

    if op == "concat":
        parts = [
            x,
            *(net.input(along(draw.spread(1, shape[axis])), dtype) for _ in range(draw.choice((1, 1, 2, 3, 5)))),
        ]
        if net.precision == "uint8" and draw.chance(0.5):
            for part in parts[draw.randint(0, 1) :]:  # often one part has the widest range, which the result takes
                part.quantization = Quantization(draw.uniform(0.02, 0.06), 120)
        net.concat(parts, axis)
    elif op == "split":
        count = draw.choice((2, 2, 3, 4))
        net.split(net.input(along(max(shape[axis] // count, 1) * count), dtype), count, axis)
    elif op == "slice":
        step, start = 2 if draw.chance(0.2) else 1, draw.randrange(shape[axis])
        starts = tuple(start if i == axis else 0 for i in range(rank))
        steps = tuple(step if i == axis else 1 for i in range(rank))
        net.op(op, [x], along(-(-(shape[axis] - start) // step)), attrs=Slice(steps, starts, x.dims))
    elif op == "pad":
        mode: Literal["zeros", "mirror"] = "mirror" if draw.chance(0.25) else "zeros"
        amount = draw.spread(1, shape[axis])
        edges = draw.chance(0.4) and rank == 4
        pads = [(0, amount - (mode == "mirror")) if i == axis else (0, 0) for i in range(rank)]
        net.pad_edges(x, 1) if edges else net.pad(x, pads, mode)
    elif op in ("tile", "broadcast"):
        net.op(op, [net.input(along(1), dtype)], shape)
    elif op == "pack":
        count = draw.randint(2, 4)
        net.op(
            op,
            [x, *(net.input(shape, dtype) for _ in range(count - 1))],
            [*shape[: axis + 1], count, *shape[axis + 1 :]],
            attrs=Axis(axis + 1),
        )
    elif op == "unpack":
        count = draw.randint(2, 4)
        net.multi(
            op,
            [net.input(along(count), dtype)],
            [net.tensor(shape[:axis] + shape[axis + 1 :], dtype) for _ in range(count)],
            Axis(axis),
        )
    else:
        net.op(op, [x], attrs=Axis(axis))


def gather(op: str, net: GraphBuilder, draw: Sampler) -> None:
    entries, width, count = (
        draw.spread(100, 8000),  # a benchmark program's own indices go up to 99
        draw.choice((1, draw.channels(2, 768))),
        draw.spread(1, 4000),
    )
    table = net.constant((entries, width)) if not net.quantized and draw.chance(0.5) else net.input((entries, width))
    index_type = "int32" if net.channels_last else "int64"
    indices = net.input((count,) if op == "gather" else (count, 1), index_type)
    net.op(op, [table, indices], (count, width), None, Axis(0) if op == "gather" else None)


def gather_elements(net: GraphBuilder, draw: Sampler) -> None:
    """As attention picks a score for each relative position."""
    *outer, width = draw.shape(100, 400_000)
    shape = (*outer, draw.spread(1, width))
    indices = net.constant(shape, "int64", np.arange(shape[-1]))
    net.op("gather_elements", [net.input((*outer, width)), indices], shape, attrs=Axis(len(outer)))


def scatter(net: GraphBuilder, draw: Sampler) -> None:
    """An assignment to a slice, which exporters write with the coordinates of each of its runs."""
    x = _source(net, draw, draw.shape(100, 500_000))
    rank = len(x.dims)
    indexed = draw.choice((rank, draw.randint(1, rank)))
    part = (*x.dims[: indexed - 1], draw.spread(1, x.dims[indexed - 1]))
    indices = net.constant((*part, indexed), "int64", np.moveaxis(np.indices(part), 0, -1))
    net.op("scatter", [x, indices, net.input(part + x.dims[indexed:])], x.dims)


def rearrange(op: str, net: GraphBuilder, draw: Sampler) -> None:
    count, (height, width) = draw.channels(1, 128), draw.plane(2, 100)
    fine = net.image(count, (2 * height, 2 * width))
    coarse = net.image(count, (height, width), 4) if "batch" in op else net.image(4 * count, (height, width))
    source, result = (fine, coarse) if op.startswith("space") else (coarse, fine)
    net.op(op, [net.input(source)], result)


def detection(net: GraphBuilder, draw: Sampler) -> None:
    boxes, classes, most = draw.spread(200, 20_000), draw.spread(1, 100), draw.choice((10, 25, 100))
    inputs = [
        net.input((1, boxes, 4)),
        net.input((1, boxes, classes + 1)),
        net.constant((boxes, 4), value=200 if net.quantized else 0.5),
    ]
    outputs = [net.tensor(shape, "float32") for shape in ((1, most, 4), (1, most), (1, most), (1,))]
    net.multi("detection_postprocess", inputs, outputs)


def tiny_chain(net: GraphBuilder, draw: Sampler) -> None:
    """So little work that the cost of the call itself shows."""
    for _ in range(draw.randint(1, 3)):
        x = net.input((1, draw.spread(2, 64)))
        for _ in range(draw.spread(1, 8)):
            x = net.op("add", [x, net.input(x.dims) if draw.chance(0.2) else net.constant(x.dims)])


def _each(
    build: Callable[[str, GraphBuilder, Sampler], object], ops: str, share: float, precisions: tuple[str, ...] = FLOAT
) -> list[ProbeGenerator]:
    suffix = "" if precisions[0] == "float32" else "_integer"
    return [ProbeGenerator(op + suffix, partial(build, op), share, precisions, macs=1e7) for op in ops.split()]


GENERATORS = (
    *_each(unary, "relu sigmoid", 0.3, STATIC),
    *_each(unary, "relu6 hard_swish tanh", 0.2),
    *_each(unary, "gelu", 0.5),
    *_each(unary, "leaky_relu exp log sqrt neg abs floor sin elu", 0.06),
    *_each(unary, "rsqrt square", 0.06),
    *_each(unary, "hard_swish", 0.4, ("int8", "uint8")),
    *_each(unary, "relu6", 0.1, ("int8", "uint8")),
    *_each(unary, "tanh leaky_relu gelu rsqrt", 0.08, ("int8",)),
    *_each(unary, "silu hard_sigmoid erf softplus reciprocal", 0.08),
    *_each(binary, "add mul", 1.2, STATIC),
    *_each(binary, "sub", 0.6, _BYTES),
    *_each(binary, "div maximum minimum prelu pow greater equal", 0.12),
    *_each(binary, "squared_difference", 0.25, _BYTES),
    *_each(rows, "softmax", 0.7, STATIC),
    *_each(rows, "log_softmax cumsum top_k l2_norm", 0.06),
    *_each(rows, "layer_norm", 0.4),
    *_each(normalize, "batch_norm", 0.8),
    *_each(normalize, "lrn", 0.6),
    *_each(normalize, "instance_norm", 0.15),
    *_each(reduce, "mean sum", 0.3, _BYTES),
    *_each(reduce, "reduce_norm", 0.15),
    *_each(reduce, "reduce_max arg_max", 0.15, _BYTES),
    *_each(move, "concat", 0.8, STATIC),
    *_each(move, "pad slice split", 0.4, ("float32", "int8", "uint8")),
    *_each(move, "tile broadcast", 0.15),
    *_each(move, "pack unpack", 0.1, _BYTES),
    *_each(move, "reverse", 0.04),
    *_each(gather, "gather gather_nd", 0.15, _BYTES),
    *_each(rearrange, "depth_to_space space_to_depth", 0.08),
    *_each(rearrange, "space_to_batch batch_to_space", 0.06, _BYTES),
    *(ProbeGenerator(f"{op}_rescaled", partial(rescaled, op), 0.2, ("int8",)) for op in ("add", "sub", "mul")),
    ProbeGenerator("gather_elements", gather_elements, 0.08, macs=1e7),
    ProbeGenerator("scatter", scatter, 0.15, macs=1e7),
    ProbeGenerator("sorting", sorting, 0.06),
    ProbeGenerator("select", select, 0.15),
    ProbeGenerator("floor_div", integer_division, 0.03),
    ProbeGenerator("convert", convert, 0.8, ("int8", "uint8")),
    ProbeGenerator("cast", cast, 0.2),
    ProbeGenerator("fft", fft, 0.2),
    ProbeGenerator("global_pool", global_pool, 0.6, STATIC, macs=2e7),
    ProbeGenerator("resize", resize, 1.0, STATIC, macs=1e7),
    ProbeGenerator("transpose", transpose, 1.9, (*_BYTES, "uint8"), macs=1e7),
    ProbeGenerator("reshape", reshape, 0.6, ("float32", "int8", "uint8"), macs=2e7),
    ProbeGenerator("detection", detection, 0.3, ("float32", "uint8")),
    ProbeGenerator("tiny_chain", tiny_chain, 0.2),
)
