"""The size of a kernel, in terms that hold for every op.

A kernel is `groups` loops over `rows` x `columns` results, each of which sums `taps` x `depth` products.
For an op that only streams data, a row is one contiguous run and `columns` is its length.
"""

from collections.abc import Callable
from functools import lru_cache
from math import log2, prod
from typing import NamedTuple

from edgemeter.graph.attrs import Pad, Row, Slice, Window
from edgemeter.graph.counts import GATES, cell_products
from edgemeter.graph.model import Shape, Tensor
from edgemeter.graph.ops import Op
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
    edge: float = 0  # the share of a line whose windows overlap the padding, or of a copy that changes its scale


Sized = tuple[str, tuple[float, ...]]  # a variant names the code path that a runtime is likely to take; then Loops
_FEW_KEPT = 100  # by a top-k, whose time is then that of one pass
# Looking an op up in its enum takes longer than most of a sizer.
_CAST, _CONV_TRANSPOSE, _DEPTHWISE_CONV, _QUANTIZE = Op.CAST, Op.CONV_TRANSPOSE, Op.DEPTHWISE_CONV, Op.QUANTIZE


def _sliding(window: Window, walked: Shape, source: Shape) -> tuple[int, tuple[float, ...]]:
    """The rows of a window's Loops, and its fields from `taps` on. Channels have no part in them."""
    if window.channels_last:
        return _geometry(window, walked[0], walked[1:-1], source[1:-1])
    return _geometry(window, walked[0], walked[2:], source[2:])


@lru_cache(1 << 12)
def _geometry(window: Window, batch: int, sizes: Shape, limits: Shape) -> tuple[int, tuple[float, ...]]:
    kernel, strides, dilations, pads = window.kernel, window.strides, window.dilations, window.pads
    valid, edge = 1.0, 0.0
    for axis, (size, limit) in enumerate(zip(sizes, limits, strict=True)) if any(pads) else ():
        taps, stride, dilation = kernel[axis], strides[axis], dilations[axis]
        lost = touched = 0.0
        for pad in (pads[axis], (size - 1) * stride + (taps - 1) * dilation + 1 - limit - pads[axis]):
            if pad > 0:  # windows overhang by pad, pad - stride, ...
                count = min(-(-pad // stride), size)
                lost += count * max((pad - (count - 1) * stride / 2) / dilation, 1)
                touched += count
        valid *= max(1 - lost / (size * taps), 1 / taps)
        edge = min(touched / size, 1)
    return batch * prod(sizes), (prod(kernel), kernel[-1], prod(strides), max(dilations), sizes[-1], valid, edge)


def _conv(graph: KernelGraph, kernel: KernelNode) -> Sized:
    window, source, result = kernel.attrs, kernel.inputs[0].shape or (), kernel.outputs[0].shape or ()
    axis, groups = -1 if window.channels_last else 1, window.groups
    depth, columns = source[axis] // groups, result[axis] // groups
    if kernel.op is _CONV_TRANSPOSE:
        rows, rest = _sliding(window, source, result)
        return "tiled" if window.kernel == window.strides else "", (rows, columns, depth, groups, *rest)
    rows, rest = _sliding(window, result, source)
    taps, is_blocked, has_1d_form = rest[0], kernel.layout == "blocked", False
    if depth == 1 and columns == 1 and (groups > 1 or kernel.op is _DEPTHWISE_CONV):
        variant = "taps4" if taps <= 4 else "taps9" if taps <= 9 else "taps25" if taps <= 25 else "wide"
        columns, groups, has_1d_form = groups, 1, True
    elif groups > 1:
        variant, has_1d_form = "grouped", True
    elif is_blocked and not kernel.input_layout:
        variant = "direct"
    elif taps == 1 and (rest[2] == 1 or is_blocked):
        variant = "pointwise"
    else:
        variant, has_1d_form = "narrow" if depth < 8 else "window", True
    if has_1d_form and len(source) == 3:
        variant += "_1d"
    return f"blocked_{variant}" if is_blocked else variant, (rows, columns, depth, groups) + rest


def _pool(graph: KernelGraph, kernel: KernelNode) -> Sized:
    result = kernel.outputs[0].dims
    rows, rest = _sliding(kernel.attrs, result, kernel.inputs[0].dims)
    return kernel.layout or "", (rows, result[-1 if kernel.attrs.channels_last else 1], 1, 1, *rest)


def _matmul(graph: KernelGraph, kernel: KernelNode) -> Sized:
    result, other = kernel.outputs[0], kernel.inputs[1]
    columns = result.dims[-1] if result.dims and len(other.dims) > 1 else 1
    groups = prod(other.dims[:-2]) if kernel.op == Op.MATMUL else kernel.attrs.experts or 1
    rows = max(result.size // max(columns * groups, 1), 1)
    variant = "vector" if rows == 1 else "dot" if len(other.dims) == 1 else "routed" if kernel.attrs.experts else ""
    return variant, Loops(rows, columns, kernel.attrs.depth, groups, stride=1 + kernel.attrs.transposed)


def _recurrent(graph: KernelGraph, kernel: KernelNode) -> Sized:
    attrs = kernel.attrs
    columns, steps = (attrs.gates or GATES[kernel.op]) * attrs.hidden, attrs.steps * attrs.directions
    depth = cell_products(kernel.op, attrs, kernel.inputs[0].dims[-1]) / columns
    return "", Loops(attrs.batch, columns, depth, steps, span=attrs.hidden)


def _binary(graph: KernelGraph, kernel: KernelNode) -> Sized:
    result = kernel.outputs[0]
    size = result.size
    if kernel.attrs:  # a batch norm
        columns = prod(result.dims[2:])
        return "flat" if len(result.dims) == 2 else "", Loops(size // columns, columns)
    suffix = "_rescaled" if result.quantization and _extreme_scales(kernel) else ""
    shapes = [tensor.shape or () for tensor in kernel.inputs]
    smallest = min(shapes, key=prod)
    if prod(smallest) in (1, size):
        return ("same" if prod(smallest) == size else "scalar") + suffix, Loops(1, size)
    # The innermost axes along which the small operand either runs with the result or stands still.
    pairs = [pair for pair in zip(result.dims[::-1], smallest[::-1] + (1,) * 32, strict=False) if pair[0] > 1]
    runs, columns = pairs[0][1] > 1, 1
    for full, own in pairs:
        if (own > 1) != runs:
            break
        columns *= full
    return ("row" if runs else "column") + suffix, Loops(size // columns, columns)


def _extreme_scales(kernel: KernelNode) -> bool:
    """Fast integer kernels cover a limited ratio between the scales of the inputs and of the result."""
    scales = [t.quantization.scale if t.quantization else None for t in (*kernel.inputs[:2], kernel.outputs[0])]
    a, b, result = (*scales, None)[:3]
    if not (a and b and result) or kernel.node.source_op not in ("ADD", "SUB", "MUL"):
        return False
    if kernel.op == Op.MUL:
        return not 2**-16 <= a * b / result < 256
    return not (2**-10 <= a / result < 256 and 2**-10 <= b / result < 256)


def _unary(graph: KernelGraph, kernel: KernelNode) -> Sized:
    source, result = kernel.inputs[0], kernel.outputs[0]
    variant = ""
    if kernel.op is _QUANTIZE and "int" in source.dtype:
        variant = "again"
    elif kernel.op is _CAST:
        variant = "to_float" if "float" in result.dtype else "to_int"
    return variant, Loops(1, result.size)


def _rows(graph: KernelGraph, kernel: KernelNode) -> Sized:
    source = kernel.outputs[0] if kernel.op.endswith("norm") else kernel.inputs[0]
    shape = source.dims or (1,)
    if isinstance(kernel.attrs, Row):
        columns, stride = kernel.attrs.length or shape[-1], 1
    else:
        axis = (kernel.attrs.axis if kernel.attrs else -1) % len(shape)
        columns, stride = shape[axis], prod(shape[axis + 1 :])
    taps = log2(columns + 1) if kernel.op == Op.FFT else 1
    if kernel.op == Op.TOP_K and (kept := kernel.outputs[0].size * columns // source.size) > _FEW_KEPT:
        return "sorting", Loops(
            source.size // columns, columns, taps=log2(kept) * (kept / columns) ** 0.5, stride=stride
        )
    has_skip = "residual" in kernel.epilogue or kernel.node.source_op.startswith("Skip")
    variant = "skip" if has_skip else "strided" if stride > 1 else ""
    return variant, Loops(source.size // columns, columns, taps=taps, stride=stride)


def _reduce(graph: KernelGraph, kernel: KernelNode) -> Sized:
    source, kept = kernel.inputs[0], kernel.outputs[0].size
    shape = source.dims
    axes = {axis % len(shape) for axis in kernel.attrs.axes or range(len(shape))} if shape else set()
    flags = [(axis in axes, size) for axis, size in enumerate(shape) if size > 1][::-1] or [(True, 1)]
    columns = 1
    for reduced, size in flags:
        if reduced != flags[0][0]:
            break
        columns *= size
    variant = kernel.layout or ("inner" if flags[0][0] else "outer")
    return variant, Loops(source.size // columns, columns, span=source.size // kept)


def _resize(graph: KernelGraph, kernel: KernelNode) -> Sized:
    result = kernel.outputs[0]
    columns = result.dims[-1 if kernel.attrs.channels_last else 1]
    whole = all(b % a == 0 for a, b in zip(kernel.inputs[0].dims, result.dims, strict=False))
    variant = kernel.attrs.mode + ("_blocked" if kernel.layout == "blocked" else "")
    stride = result.size / kernel.inputs[0].size
    return variant, Loops(result.size // columns, columns, stride=stride, edge=1 - whole, span=1 + kernel.attrs.repeats)


def _transpose(graph: KernelGraph, kernel: KernelNode) -> Sized:
    source = kernel.inputs[0]
    shape = source.dims
    perm = [axis % len(shape) for axis in kernel.attrs.perm or range(len(shape))[::-1]]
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
    # Its dilation is 2 if more than one axis moves, of size 1 or not, which some runtimes do element by element.
    moved = 1 if any(_is_sorted(perm[:i] + perm[i + 1 :]) for i in range(len(perm))) else 2
    columns = blocks[-1][1]
    return variant, Loops(source.size // columns, columns, span=innermost, stride=len(blocks), dilation=moved)


def _is_sorted(axes: list[int]) -> bool:
    return axes == sorted(axes)


def _reshape(graph: KernelGraph, kernel: KernelNode) -> Sized:
    """Whether the data is copied depends on who else can see it."""
    source, result = kernel.inputs[0], kernel.outputs[0]
    if result in graph.outputs:
        return "output", Loops(1, result.size)
    variant = "input" if source not in graph.producer else "" if graph.uses[source] == 1 else "shared"
    return variant, Loops(1, result.size)


def _copy(graph: KernelGraph, kernel: KernelNode) -> Sized:
    result, attrs = kernel.outputs[0], kernel.attrs
    shape, source = result.dims, kernel.inputs[0].dims if kernel.inputs else ()
    size, variant, rescaled = sum(tensor.size for tensor in kernel.outputs), "", 0.0
    if kernel.op == Op.GATHER:
        columns = prod(source[(attrs.axis if attrs else 0) % len(source) + 1 :])
    elif kernel.op == Op.GATHER_ND:
        columns = prod(source[kernel.inputs[1].dims[-1] :])
    elif kernel.op in (Op.PACK, Op.UNPACK):
        whole = shape if kernel.op == Op.PACK else source
        columns = prod(whole[attrs.axis % len(whole) + 1 :])
    elif kernel.op == Op.CONCAT:
        columns = max(prod(shape[attrs.axis % len(shape) :]) // len(kernel.inputs), 1)
        rescaled = _rescaled_elements(kernel.inputs, result) / size
        variant = "rescaled" if rescaled else ""
    else:  # one run spans the trailing axes that are kept whole, and the innermost one that is not
        columns = 1
        for own, other in zip(shape[::-1], source[::-1] + (1,) * 32, strict=False):
            columns *= min(own, other) if kernel.op == Op.TILE else own  # a tile copies its source's runs
            if own != other:
                break
        if isinstance(attrs, Slice) and max(map(abs, attrs.steps or (1,))) > 1:
            variant = "strided"
        elif isinstance(attrs, Pad) and attrs.mode == "mirror":
            variant = "mirror"
    return variant, Loops(size // columns, columns, span=shape[-1] if shape else 1, edge=rescaled)


def _rescaled_elements(parts: tuple[Tensor, ...], result: Tensor) -> int:
    """A part with the result's scale and zero point is only copied."""
    if not (target := result.quantization):
        return 0
    wanted = target.scale, target.zero_point
    return sum(part.size for part in parts if not (own := part.quantization) or (own.scale, own.zero_point) != wanted)


def _rearrange(graph: KernelGraph, kernel: KernelNode) -> Sized:
    size, columns = kernel.outputs[0].size, min(kernel.outputs[0].dims[-1], kernel.inputs[0].dims[-1])
    return "", Loops(size // columns, columns)


def _lrn(graph: KernelGraph, kernel: KernelNode) -> Sized:
    result = kernel.outputs[0]
    columns = result.dims[-1 if kernel.attrs.channels_last else 1]
    return "", Loops(result.size // columns, columns, taps=kernel.attrs.size)


def _reorder(graph: KernelGraph, kernel: KernelNode) -> Sized:
    """Its dilation is 2 if it also does the work of a transposition."""
    source = kernel.inputs[0]
    columns = source.dims[kernel.attrs.axis]
    return kernel.attrs.variant, Loops(source.size // columns, columns, dilation=1 + kernel.attrs.transposes)


def _detection(graph: KernelGraph, kernel: KernelNode) -> Sized:
    return "", Loops(*kernel.inputs[1].dims[-2:])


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
