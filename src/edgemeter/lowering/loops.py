"""The variant and the loops of a kernel, by its op's family. `Size` says what each count means."""

from collections.abc import Callable
from functools import lru_cache
from itertools import takewhile
from math import log2, prod

from msgspec.structs import replace

from edgemeter.graph.attrs import Pad, Row, Slice, Window
from edgemeter.graph.counts import GATES, cell_products
from edgemeter.graph.model import Shape, Tensor
from edgemeter.graph.ops import Op
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode
from edgemeter.lowering.rows import Size

Sized = tuple[str, Size]  # a variant, and the loops
_FEW_KEPT = 100  # by a top-k, whose time is then that of one pass
# Looking an op up in its enum takes longer than most of a sizer.
_CAST, _CONV_TRANSPOSE, _DEPTHWISE_CONV, _QUANTIZE = Op.CAST, Op.CONV_TRANSPOSE, Op.DEPTHWISE_CONV, Op.QUANTIZE


@lru_cache(1 << 12)
def _sliding(window: Window, batch: int, sizes: Shape, limits: Shape) -> Size:
    """Of a window that takes `sizes` steps over an image of `limits`. The channels are left to fill in."""
    kernel = window.kernel
    strides = window.strides
    dilations = window.dilations
    pads = window.pads
    if min(*strides, *dilations) < 0:  # `verify` then names the damage
        raise ValueError("a window has a negative step")
    found = Size(batch * prod(sizes), taps=prod(kernel), window_span=kernel[-1], width=sizes[-1])
    found.window_stride = prod(strides)
    found.window_dilation = max(dilations)
    for axis, (size, limit) in enumerate(zip(sizes, limits, strict=True)) if any(pads) else ():
        taps = kernel[axis]
        stride = strides[axis]
        dilation = dilations[axis]
        lost = touched = 0.0
        for pad in (pads[axis], (size - 1) * stride + (taps - 1) * dilation + 1 - limit - pads[axis]):
            if pad > 0:  # windows overhang by pad, pad - stride, ...
                count = min(-(-pad // stride), size)
                lost += count * max((pad - (count - 1) * stride / 2) / dilation, 1)
                touched += count
        found.valid *= max(1 - lost / (size * taps), 1 / taps)
        found.padded = min(touched / size, 1)
    return found


def _windows(window: Window, walked: Shape, source: Shape) -> Size:
    if window.channels_last:
        return replace(_sliding(window, walked[0], walked[1:-1], source[1:-1]))
    return replace(_sliding(window, walked[0], walked[2:], source[2:]))


def _conv(graph: KernelGraph, kernel: KernelNode) -> Sized:
    window = kernel.attrs
    source = kernel.inputs[0].shape or ()
    result = kernel.outputs[0].shape or ()
    is_transposed = kernel.op is _CONV_TRANSPOSE
    size = _windows(window, source, result) if is_transposed else _windows(window, result, source)
    axis = -1 if window.channels_last else 1
    size.groups = groups = window.groups
    size.depth = source[axis] // groups
    size.columns = result[axis] // groups
    if len(result) == 5:
        size.frames = result[1 if window.channels_last else 2]
    if is_transposed:
        return "tiled" if window.kernel == window.strides else "", size
    taps = size.taps
    is_blocked = kernel.layout == "blocked"
    if size.depth == size.columns == 1 and (groups > 1 or kernel.op is _DEPTHWISE_CONV):
        variant = "taps4" if taps <= 4 else "taps9" if taps <= 9 else "taps25" if taps <= 25 else "wide"
        size.columns = groups
        size.groups = 1
    elif groups > 1:
        variant = "grouped"
    elif is_blocked and not kernel.input_layout:
        return "blocked_direct", size
    elif taps == 1 and (size.window_stride == 1 or is_blocked):
        return "blocked_pointwise" if is_blocked else "pointwise", size
    else:
        variant = "narrow" if size.depth < 8 else "window"
    if len(source) == 3:
        variant += "_1d"
    return f"blocked_{variant}" if is_blocked else variant, size


def _pool(graph: KernelGraph, kernel: KernelNode) -> Sized:
    result = kernel.outputs[0].dims
    size = _windows(kernel.attrs, result, kernel.inputs[0].dims)
    size.columns = result[-1 if kernel.attrs.channels_last else 1]
    return kernel.layout or "", size


def _matmul(graph: KernelGraph, kernel: KernelNode) -> Sized:
    result, other = kernel.outputs[0], kernel.inputs[1]
    columns = result.dims[-1] if result.dims and len(other.dims) > 1 else 1
    groups = prod(other.dims[:-2]) if kernel.op == Op.MATMUL else kernel.attrs.experts or 1
    rows = max(result.size // max(columns * groups, 1), 1)
    variant = "vector" if rows == 1 else "dot" if len(other.dims) == 1 else "routed" if kernel.attrs.experts else ""
    return variant, Size(rows, columns, kernel.attrs.depth, groups, transposed=int(kernel.attrs.transposed))


def _recurrent(graph: KernelGraph, kernel: KernelNode) -> Sized:
    attrs = kernel.attrs
    columns = (attrs.gates or GATES[kernel.op]) * attrs.hidden
    steps = attrs.steps * attrs.directions
    depth = cell_products(kernel.op, attrs, kernel.inputs[0].dims[-1]) / columns
    return "", Size(attrs.batch, columns, depth, steps, hidden=attrs.hidden)


def _scan(graph: KernelGraph, kernel: KernelNode) -> Sized:
    result = kernel.outputs[0]
    return "", Size(result.size // result.dims[-1], result.dims[-1], kernel.attrs.depth)


def _binary(graph: KernelGraph, kernel: KernelNode) -> Sized:
    result = kernel.outputs[0]
    size = result.size
    if kernel.attrs:  # a batch norm
        columns = prod(result.dims[2:])
        return "flat" if len(result.dims) == 2 else "", Size(size // columns, columns)
    suffix = "_rescaled" if result.quantization and _extreme_scales(kernel) else ""
    smallest = min([tensor.shape or () for tensor in kernel.inputs], key=prod)
    if not prod(smallest):  # `verify` then names the damage
        raise ValueError("an operand is empty")
    if prod(smallest) in (1, size):
        return ("same" if prod(smallest) == size else "scalar") + suffix, Size(1, size)
    runs_along, columns = _innermost_run(result.dims, smallest)
    return ("row" if runs_along else "column") + suffix, Size(size // columns, columns)


@lru_cache(1 << 12)
def _innermost_run(shape: Shape, part: Shape) -> tuple[bool, int]:
    """Whether `part`, broadcast to `shape`, changes along the innermost axis, and for how many elements that holds."""
    axes = [(own > 1, full) for full, own in zip(shape[::-1], part[::-1] + (1,) * 32, strict=False) if full > 1]
    changes = not axes or axes[0][0]
    return changes, prod(full for _, full in takewhile(lambda axis: axis[0] == changes, axes))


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
    return variant, Size(1, result.size)


def _rows(graph: KernelGraph, kernel: KernelNode) -> Sized:
    source = kernel.outputs[0] if kernel.op.endswith("norm") else kernel.inputs[0]
    shape = source.dims or (1,)
    if isinstance(kernel.attrs, Row):
        columns = kernel.attrs.length or shape[-1]
        stride = 1
    else:
        axis = (kernel.attrs.axis if kernel.attrs else -1) % len(shape)
        columns = shape[axis]
        stride = prod(shape[axis + 1 :])
    taps = log2(columns + 1) if kernel.op == Op.FFT else 1
    if kernel.op == Op.TOP_K and (kept := kernel.outputs[0].size * columns // source.size) > _FEW_KEPT:
        taps = log2(kept) * (kept / columns) ** 0.5
        return "sorting", Size(source.size // columns, columns, taps=taps, axis_step=stride)
    has_skip = "residual" in kernel.epilogue or kernel.node.source_op.startswith("Skip")
    variant = "skip" if has_skip else "strided" if stride > 1 else ""
    return variant, Size(source.size // columns, columns, taps=taps, axis_step=stride)


def _reduce(graph: KernelGraph, kernel: KernelNode) -> Sized:
    shape = kernel.inputs[0].dims
    axes = [axis % len(shape) for axis in kernel.attrs.axes or range(len(shape))] if shape else []
    is_inner, columns = _innermost_run(shape, tuple([2 if axis in axes else 1 for axis in range(len(shape))]))
    variant = kernel.layout or ("inner" if is_inner else "outer")
    return variant, Size(prod(shape) // columns, columns, reduced=prod(shape) // kernel.outputs[0].size)


def _resize(graph: KernelGraph, kernel: KernelNode) -> Sized:
    result = kernel.outputs[0]
    columns = result.dims[-1 if kernel.attrs.channels_last else 1]
    whole = all(b % a == 0 for a, b in zip(kernel.inputs[0].dims, result.dims, strict=False))
    variant = kernel.attrs.mode + ("_blocked" if kernel.layout == "blocked" else "")
    zoom = result.size / kernel.inputs[0].size
    return variant, Size(
        result.size // columns, columns, zoom=zoom, uneven=1 - whole, repeats=int(kernel.attrs.repeats)
    )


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
        return "none", Size(1, source.size)
    innermost = next(size for last, size in blocks if last == len(real) - 1)
    variant = "runs" if blocks[-1][0] == len(real) - 1 else "swap" if len(blocks) <= 3 else "scatter"
    columns = blocks[-1][1]
    size = Size(source.size // columns, columns, inner_length=innermost, moved_blocks=len(blocks))
    size.scattered = int(not any(_is_sorted(perm[:i] + perm[i + 1 :]) for i in range(len(perm))))
    return variant, size


def _is_sorted(axes: list[int]) -> bool:
    return axes == sorted(axes)


def _reshape(graph: KernelGraph, kernel: KernelNode) -> Sized:
    """Whether the data is copied depends on who else can see it."""
    source, result = kernel.inputs[0], kernel.outputs[0]
    if result in graph.outputs:
        return "output", Size(1, result.size)
    variant = "input" if source not in graph.producer else "" if graph.uses[source] == 1 else "shared"
    return variant, Size(1, result.size)


def _copy(graph: KernelGraph, kernel: KernelNode) -> Sized:
    result = kernel.outputs[0]
    attrs = kernel.attrs
    shape = result.dims
    source = kernel.inputs[0].dims if kernel.inputs else ()
    size = sum(tensor.size for tensor in kernel.outputs)
    variant = ""
    rescaled = 0.0
    if kernel.op == Op.SCATTER and len(kernel.inputs) == 3 and source == shape:
        return "", _scattered_runs(*kernel.inputs[1:])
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
    return variant, Size(size // columns, columns, inner_length=shape[-1] if shape else 1, rescaled=rescaled)


def _scattered_runs(indices: Tensor, updates: Tensor) -> Size:
    """One for each index, which is a number for each element, or else a list of coordinates."""
    count = indices.size if indices.dims == updates.dims else prod(indices.dims[:-1])
    return Size(count, updates.size // max(count, 1))


def _rescaled_elements(parts: tuple[Tensor, ...], result: Tensor) -> int:
    """A part with the result's scale and zero point is only copied."""
    if not (target := result.quantization):
        return 0
    wanted = target.scale, target.zero_point
    return sum(part.size for part in parts if not (own := part.quantization) or (own.scale, own.zero_point) != wanted)


def _rearrange(graph: KernelGraph, kernel: KernelNode) -> Sized:
    size = kernel.outputs[0].size
    columns = min(kernel.outputs[0].dims[-1], kernel.inputs[0].dims[-1])
    return "", Size(size // columns, columns)


def _lrn(graph: KernelGraph, kernel: KernelNode) -> Sized:
    result = kernel.outputs[0]
    columns = result.dims[-1 if kernel.attrs.channels_last else 1]
    return "", Size(result.size // columns, columns, taps=kernel.attrs.size)


def _reorder(graph: KernelGraph, kernel: KernelNode) -> Sized:
    source = kernel.inputs[0]
    columns = source.dims[kernel.attrs.axis]
    return kernel.attrs.variant, Size(source.size // columns, columns, scattered=int(kernel.attrs.transposes))


def _detection(graph: KernelGraph, kernel: KernelNode) -> Sized:
    return "", Size(*kernel.inputs[1].dims[-2:])


SIZERS: dict[str, Callable[[KernelGraph, KernelNode], Sized]] = {
    "conv": _conv,
    "pool": _pool,
    "matmul": _matmul,
    "recurrent": _recurrent,
    "scan": _scan,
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
