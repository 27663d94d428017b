"""The size of a kernel, in terms that hold for every op.

A kernel is `groups` loops over `rows` x `columns` results, each of which sums `taps` x `depth` products.
For an op that only streams data, a row is one contiguous run and `columns` is its length.
"""

from collections.abc import Callable
from math import log2, prod
from typing import NamedTuple

from edgemeter.graph.counts import GATES, cell_products
from edgemeter.graph.model import Shape, Tensor
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode


class Loops(NamedTuple):
    rows: float
    columns: float
    depth: float = 1
    groups: float = 1
    taps: float = 1
    span: float = 1  # taps along the innermost axis
    stride: float = 1
    dilation: float = 1
    width: float = 1  # rows in one line of an image
    valid: float = 1  # the share of taps that fall inside the image
    edge: float = 0  # the share of a line whose windows overlap the padding


Sized = tuple[str, Loops]  # a variant names the code path that a runtime is likely to take


def _window(step: KernelNode, walked: Shape, source: Shape, columns: int, depth: int, groups: int) -> Loops:
    attrs = step.attrs
    kernel, strides, dilations, pads = attrs["kernel"], attrs["strides"], attrs["dilations"], attrs["pads"]
    inner = slice(1, -1) if attrs["channels_last"] else slice(2, None)
    sizes, valid, edge = walked[inner], 1.0, 0.0
    if any(pads):
        for axis, (size, limit) in enumerate(zip(sizes, source[inner], strict=True)):
            taps, stride, dilation = kernel[axis], strides[axis], dilations[axis]
            lost = touched = 0.0
            for pad in (pads[axis], (size - 1) * stride + (taps - 1) * dilation + 1 - limit - pads[axis]):
                if pad > 0:  # windows overhang by pad, pad - stride, ...
                    count = min(-(-pad // stride), size)
                    lost += count * max((pad - (count - 1) * stride / 2) / dilation, 1)
                    touched += count
            valid *= max(1 - lost / (size * taps), 1 / taps)
            edge = min(touched / size, 1)
    rows = walked[0] * prod(sizes)
    return Loops(
        rows,
        columns,
        depth,
        groups,
        prod(kernel),
        kernel[-1],
        prod(strides),
        max(dilations),
        sizes[-1],
        valid,
        edge,
    )


def _conv(plan: KernelGraph, step: KernelNode) -> Sized:
    attrs, source, result = step.attrs, step.inputs[0].dims, step.outputs[0].dims
    axis, groups = -1 if attrs["channels_last"] else 1, attrs["groups"]
    depth, columns = source[axis] // groups, result[axis] // groups
    if step.op == "conv_transpose":
        tiles = attrs["kernel"] == attrs["strides"]
        return "tiled" if tiles else "", _window(step, source, result, columns, depth, groups)
    blocked = "blocked_" if step.layout == "blocked" else ""
    if depth == 1 and columns == 1 and (groups > 1 or step.op == "depthwise_conv"):
        loops = _window(step, result, source, groups, 1, 1)
        size = "taps4" if loops.taps <= 4 else "taps9" if loops.taps <= 9 else "taps25" if loops.taps <= 25 else "wide"
        return blocked + size + "_1d" * (len(source) == 3), loops
    loops = _window(step, result, source, columns, depth, groups)
    if groups > 1:
        return blocked + "grouped", loops
    if "direct" in attrs:
        return "blocked_direct", loops
    if loops.taps == 1 and (loops.stride == 1 or blocked):
        return blocked + "pointwise", loops
    return blocked + ("narrow" if depth < 8 else "window") + "_1d" * (len(source) == 3), loops


def _pool(plan: KernelGraph, step: KernelNode) -> Sized:
    source, result = step.inputs[0].dims, step.outputs[0].dims
    loops = _window(step, result, source, result[-1 if step.attrs["channels_last"] else 1], 1, 1)
    return step.layout or "", loops


def _matmul(plan: KernelGraph, step: KernelNode) -> Sized:
    result, other = step.outputs[0], step.inputs[1]
    columns = result.dims[-1] if result.dims and len(other.dims) > 1 else 1
    groups = prod(other.dims[:-2]) if step.op == "matmul" else 1
    rows = max(result.size // (columns * groups), 1)
    return "vector" if rows == 1 else "", Loops(
        rows, columns, step.attrs["depth"], groups, stride=1 + step.attrs.get("transposed", 0)
    )


def _recurrent(plan: KernelGraph, step: KernelNode) -> Sized:
    attrs = step.attrs
    columns, steps = attrs.get("gates", GATES[step.op]) * attrs["hidden"], attrs["steps"] * attrs["directions"]
    depth = cell_products(step.op, attrs, step.inputs[0].dims[-1]) / columns
    return "", Loops(attrs["batch"], columns, depth, steps, span=attrs["hidden"])


def _binary(plan: KernelGraph, step: KernelNode) -> Sized:
    result = step.outputs[0]
    size = result.size
    if step.op == "batch_norm":
        columns = prod(result.dims[2:])
        return "", Loops(size // columns, columns)
    suffix = "_rescaled" if result.quantization and _extreme_scales(step) else ""
    smallest = min(step.inputs, key=lambda tensor: tensor.size)
    if smallest.size in (1, size):
        return ("same" if smallest.size == size else "scalar") + suffix, Loops(1, size)
    # The innermost axes along which the small operand either runs with the result or stands still.
    pairs = [pair for pair in zip(result.dims[::-1], smallest.dims[::-1] + (1,) * 32, strict=False) if pair[0] > 1]
    runs, columns = pairs[0][1] > 1, 1
    for full, own in pairs:
        if (own > 1) != runs:
            break
        columns *= full
    return ("row" if runs else "column") + suffix, Loops(size // columns, columns)


def _extreme_scales(step: KernelNode) -> bool:
    """Fast integer kernels cover a limited ratio between the scales of the inputs and of the result."""
    scales = [t.quantization.scale if t.quantization else None for t in (*step.inputs[:2], step.outputs[0])]
    a, b, result = (*scales, None)[:3]
    if not (a and b and result) or step.node.source_op not in ("ADD", "SUB", "MUL"):
        return False
    if step.op == "mul":
        return not 2**-16 <= a * b / result < 256
    return not (2**-10 <= a / result < 256 and 2**-10 <= b / result < 256)


def _unary(plan: KernelGraph, step: KernelNode) -> Sized:
    source, result = step.inputs[0], step.outputs[0]
    variant = ""
    if step.op == "quantize" and "int" in source.dtype:
        variant = "again"
    elif step.op == "cast":
        variant = "to_float" if "float" in result.dtype else "to_int"
    return variant, Loops(1, result.size)


def _rows(plan: KernelGraph, step: KernelNode) -> Sized:
    source = step.outputs[0] if step.op.endswith("norm") else step.inputs[0]
    shape = source.dims or (1,)
    axis = step.attrs.get("axis", -1) % len(shape)
    columns = step.attrs.get("row") or shape[axis]
    stride = 1 if "row" in step.attrs else prod(shape[axis + 1 :])
    taps = log2(columns + 1) if step.op == "fft" else 1
    return "strided" if stride > 1 else "", Loops(source.size // columns, columns, taps=taps, stride=stride)


def _reduce(plan: KernelGraph, step: KernelNode) -> Sized:
    source, kept = step.inputs[0], step.outputs[0].size
    shape = source.dims
    axes = {axis % len(shape) for axis in step.attrs["axes"] or range(len(shape))} if shape else set()
    flags = [(axis in axes, size) for axis, size in enumerate(shape) if size > 1][::-1] or [(True, 1)]
    columns = 1
    for reduced, size in flags:
        if reduced != flags[0][0]:
            break
        columns *= size
    variant = step.layout or ("inner" if flags[0][0] else "outer")
    return variant, Loops(source.size // columns, columns, span=source.size // kept)


def _resize(plan: KernelGraph, step: KernelNode) -> Sized:
    result = step.outputs[0]
    columns = result.dims[-1 if step.attrs["channels_last"] else 1]
    whole = all(b % a == 0 for a, b in zip(step.inputs[0].dims, result.dims, strict=False))
    variant = step.attrs["mode"] + ("_blocked" if step.layout == "blocked" else "")
    stride = result.size / step.inputs[0].size
    return variant, Loops(
        result.size // columns, columns, stride=stride, edge=1 - whole, span=1 + step.attrs.get("repeats", 0)
    )


def _transpose(plan: KernelGraph, step: KernelNode) -> Sized:
    source = step.inputs[0]
    shape = source.dims
    perm = [axis % len(shape) for axis in step.attrs["perm"] or range(len(shape))[::-1]]
    real = [axis for axis in range(len(shape)) if shape[axis] > 1]
    blocks: list[list[int]] = []  # axes that stay neighbours move as one: [last axis, elements]
    for position in (real.index(axis) for axis in perm if shape[axis] > 1):
        if blocks and blocks[-1][0] == position - 1:
            blocks[-1] = [position, blocks[-1][1] * shape[real[position]]]
        else:
            blocks.append([position, shape[real[position]]])
    if len(blocks) < 2:
        return "none", Loops(1, source.size)
    innermost = next(size for last, size in blocks if last == len(real) - 1)
    variant = "runs" if blocks[-1][0] == len(real) - 1 else "swap" if len(blocks) <= 3 else "scatter"
    return variant, Loops(source.size // blocks[-1][1], blocks[-1][1], span=innermost, stride=len(blocks))


def _reshape(plan: KernelGraph, step: KernelNode) -> Sized:
    """Whether the data is copied depends on who else can see it."""
    source, result = step.inputs[0], step.outputs[0]
    if result in plan.outputs:
        return "output", Loops(1, result.size)
    return "input" if source not in plan.producer else "" if plan.sole_consumer(source) else "shared", Loops(
        1, result.size
    )


def _copy(plan: KernelGraph, step: KernelNode) -> Sized:
    result, attrs = step.outputs[0], step.attrs
    shape, source = result.dims, step.inputs[0].dims if step.inputs else ()
    size, variant = sum(tensor.size for tensor in step.outputs), ""
    if step.op == "gather":
        columns = prod(source[attrs.get("axis", 0) % len(source) + 1 :])
    elif step.op == "gather_nd":
        columns = prod(source[step.inputs[1].dims[-1] :])
    elif step.op in ("pack", "unpack"):
        whole = shape if step.op == "pack" else source
        columns = prod(whole[attrs["axis"] % len(whole) + 1 :])
    elif step.op == "concat":
        columns = max(prod(shape[attrs["axis"] % len(shape) :]) // len(step.inputs), 1)
        variant = "rescaled" if _rescales(step.inputs, result) else ""
    else:  # one run spans the trailing axes that are kept whole, and the innermost one that is not
        columns = 1
        for own, other in zip(shape[::-1], source[::-1] + (1,) * 32, strict=False):
            columns *= min(own, other) if step.op == "tile" else own  # a tile copies its source's runs
            if own != other:
                break
        if max(map(abs, attrs.get("steps") or (1,))) > 1:
            variant = "strided"
        elif attrs.get("mode") == "mirror":
            variant = "mirror"
    return variant, Loops(size // columns, columns, span=shape[-1] if shape else 1)


def _rescales(parts: tuple[Tensor, ...], result: Tensor) -> bool:
    return result.quantization is not None and any(part.quantization != result.quantization for part in parts)


def _rearrange(plan: KernelGraph, step: KernelNode) -> Sized:
    size, columns = step.outputs[0].size, min(step.outputs[0].dims[-1], step.inputs[0].dims[-1])
    return "", Loops(size // columns, columns)


def _lrn(plan: KernelGraph, step: KernelNode) -> Sized:
    result = step.outputs[0]
    columns = result.dims[-1 if step.attrs["channels_last"] else 1]
    return "", Loops(result.size // columns, columns, taps=step.attrs["size"])


def _reorder(plan: KernelGraph, step: KernelNode) -> Sized:
    source = step.inputs[0]
    columns = source.dims[step.attrs["axis"]]
    return step.attrs["variant"], Loops(source.size // columns, columns)


def _detection(plan: KernelGraph, step: KernelNode) -> Sized:
    return "", Loops(*step.inputs[1].dims[-2:])


SIZERS: dict[str, Callable[[KernelGraph, KernelNode], Sized]] = {
    "conv": _conv,
    "pool": _pool,
    "matmul": _matmul,
    "recurrent": _recurrent,
    "binary": _binary,
    "unary": _unary,
    "rows": _rows,
    "reduce": _reduce,
    "resize": _resize,
    "transpose": _transpose,
    "reshape": _reshape,
    "copy": _copy,
    "rearrange": _rearrange,
    "lrn": _lrn,
    "reorder": _reorder,
    "detection": _detection,
}
