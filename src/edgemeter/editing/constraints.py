"""What each kind of op demands of the axes of its tensors."""

from collections.abc import Callable
from math import prod

from edgemeter.editing.axes import Axes, Kind
from edgemeter.graph.attrs import Image, Row, Slice
from edgemeter.graph.model import MISFITS, Graph, Node
from edgemeter.graph.ops import Op, ops_named

_BY_CHANNEL = ops_named("batch_norm instance_norm group_norm")
_SCALED = ops_named("quantize dequantize")


def axes_of(graph: Graph) -> Axes:
    """Each use of a constant must be a tensor of its own, as `editable` leaves it."""
    axes = Axes()
    for tensor in (*graph.inputs, *graph.outputs):
        axes.of(tensor)
    for node in graph.nodes:
        try:
            if node.macs is not None:
                raise ValueError("its work does not follow from its shapes")
            (_BY_OP.get(node.op) or _BY_FAMILY[node.op.family])(axes, node)
        except MISFITS:
            axes.fixed.update(each for tensor in (*node.inputs, *node.outputs) for each in axes.of(tensor))
    axes.settle()
    return axes


def _ends(axes: Axes, node: Node) -> tuple[list[int], list[int]]:
    return axes.of(node.inputs[0]), axes.of(node.outputs[0])


def _elementwise(axes: Axes, node: Node) -> None:
    source, result = _ends(axes, node)
    axes.same(source, result)
    for tensor in node.inputs[1:]:
        along = result
        if node.op in _SCALED and (stored := node.inputs[0].quantization or node.outputs[0].quantization):
            along = [result[stored.axis]] if tensor.size > 1 else []
        elif len(tensor.dims) == 1 and (node.op in _BY_CHANNEL or node.source_op == "prelu"):
            along = [result[-1 if isinstance(node.attrs, Image) and node.attrs.channels_last else 1]]
        axes.same(axes.of(tensor), along)
    for tensor in node.outputs[1:]:
        axes.same(axes.of(tensor), result)


def _rows(axes: Axes, node: Node) -> None:
    _elementwise(axes, node)
    result = axes.of(node.outputs[0])
    shape = node.outputs[0].dims
    if isinstance(node.attrs, Row):
        groups = 1
        if node.op == Op.GROUP_NORM:
            groups = prod(shape[1:]) // node.attrs.length
            axes.constrain("scale", node, result[1:2], [axes.new(shape[1] // groups)])
        *_, row = (result[i:] for i in range(len(shape)) if prod(shape[i:]) == node.attrs.length * groups)
        axes.attrs[node] = lambda size: {"length": prod(map(size, row)) // groups}


def _slide(axes: Axes, node: Node) -> tuple[int, int]:
    """Ties an image's batch and sides. Returns the channels that go in, and those that come out."""
    window = node.attrs
    source, result = _ends(axes, node)
    sides, channel = (slice(1, -1), -1) if window.channels_last else (slice(2, None), 1)
    axes.same(source[:1], result[:1])
    if node.op.family == "pool" and window.kernel == node.inputs[0].dims[sides] and not any(window.pads):
        axes.attrs[node] = lambda size: {"kernel": tuple(map(size, source[sides]))}
    else:
        for axis, (before, after) in enumerate(zip(source[sides], result[sides], strict=True)):
            axes.constrain("window", node, [before], [after], axis)
    return source[channel], result[channel]


def _pool(axes: Axes, node: Node) -> None:
    before, after = _slide(axes, node)
    axes.same([before], [after])


def _conv(axes: Axes, node: Node) -> None:
    window = node.attrs
    before, after = _slide(axes, node)
    shape = node.inputs[1].dims
    weights = axes.of(node.inputs[1])
    groups = window.groups
    sizes = axes.sizes
    is_depthwise = groups == sizes[before] > 1
    if not window.channels_last:
        made, read = weights[1::-1] if node.op == Op.CONV_TRANSPOSE else weights[:2]
    elif shape[1:-1] == window.kernel and (shape[0] == sizes[after] or shape[0] == 1):
        made, read = (weights[-1], weights[0]) if shape[0] != sizes[after] else (weights[0], weights[-1])
    else:  # TensorFlow's
        made, read = weights[-2:] if is_depthwise or node.op == Op.CONV_TRANSPOSE else weights[:-3:-1]
    for tensor in node.inputs[2:]:
        axes.same(axes.of(tensor), [after])
    if groups == 1:
        axes.same([read, made], [before, after])
        axes.learned.append((node, after))
    elif groups >= min(sizes[before], sizes[after]) // groups:  # there are fewer groups, of the same width
        count = axes.new(groups)
        axes.constrain("scale", node, [before], [after, count, read if node.op == Op.CONV_TRANSPOSE else made])
        axes.attrs[node] = lambda size: {"groups": size(count)}
    else:
        axes.constrain("scale", node, [before], [after, made, read, axes.new(sizes[after] // groups)])


def _matmul(axes: Axes, node: Node) -> None:
    source, result = _ends(axes, node)
    other = axes.of(node.inputs[1])
    depth = node.attrs.depth
    if node.source_op.lower() == "einsum" or node.attrs.experts:
        raise ValueError("its axes are not known")
    if node.packed:
        axes.same(source[:-1], result[:-1])
        axes.fixed.update((source[-1], result[-1]))
        return
    is_transposed = node.attrs.transposed or node.source_op in ("FULLY_CONNECTED", "linear")
    summed, columns = other[:-3:-1] if is_transposed else other[-2:]
    if axes.sizes[summed] != depth or axes.sizes[columns] != axes.sizes[result[-1]]:
        raise ValueError("its operands are not as they should be")
    if node.op == Op.DENSE:
        axes.reshape(node, source, [*result[:-1], summed])
    else:
        axes.same(source, [*result[:-1], summed])
        axes.same(other[:-2], result[:-2])
    axes.same([columns], result[-1:])
    for tensor in node.inputs[2:]:
        axes.same(axes.of(tensor), result)
    axes.attrs[node] = lambda size: {"depth": size(summed)}
    if node.inputs[1].constant or len(other) == 2:
        axes.learned.append((node, result[-1]))


def _attention(axes: Axes, node: Node) -> None:
    query, key, value, *masks = map(axes.of, node.inputs)
    result = axes.of(node.outputs[0])
    if len(node.outputs) > 1 or node.attrs.projected_from or len(query) != len(key):
        raise ValueError("it has a cache, or weights")
    axes.same(query[:-1], result[:-1])
    axes.same(key[:-1], value[:-1])
    axes.same([query[-1], value[-1]], [key[-1], result[-1]])
    for mask in masks:
        axes.same(mask, [query[-2], key[-2]])
    axes.fixed.update((query[1], key[1]) if len(query) == 4 else (query[-1], value[-1]))  # the heads
    axes.attrs[node] = lambda size: {
        "queries": size(query[-2]),
        "keys": size(key[-2]),
        "query_size": prod(map(size, query)),
    }


def _recurrent(axes: Axes, node: Node) -> None:
    source, result = _ends(axes, node)
    steps, *others = (each for each in (*source, *result) if axes.sizes[each] == node.attrs.steps)
    if len(others) != 1:
        raise ValueError("its steps can't be told from its other axes")
    axes.same([steps], others)
    every = (each for tensor in (*node.inputs, *node.outputs) for each in axes.of(tensor))
    axes.fixed.update(each for each in every if each not in (steps, *others))
    axes.attrs[node] = lambda size: {"steps": size(steps)}


def _reduce(axes: Axes, node: Node) -> None:
    source, result = _ends(axes, node)
    reduced = {axis % len(source) for axis in node.attrs.axes or range(len(source))}
    kept = [each for axis, each in enumerate(source) if axis not in reduced]
    if prod(axes.sizes[each] for each in kept) != node.outputs[0].size:
        raise ValueError("it is no plain reduction")
    axes.reshape(node, kept, result)


def _transpose(axes: Axes, node: Node) -> None:
    source, result = _ends(axes, node)
    axes.same([source[axis] for axis in node.attrs.perm], result)


def _reshape(axes: Axes, node: Node) -> None:
    axes.reshape(node, *_ends(axes, node))


def _where_unequal(kind: Kind) -> Callable[[Axes, Node], None]:
    def rule(axes: Axes, node: Node) -> None:
        for before, after in zip(*_ends(axes, node), strict=True):
            if axes.sizes[before] == axes.sizes[after]:
                axes.same([before], [after])
            elif kind == "offset" or axes.sizes[before] > 1:
                axes.constrain(kind, node, [before], [after])

    return rule


def _slice(axes: Axes, node: Node) -> None:
    steps = node.attrs.steps if isinstance(node.attrs, Slice) else None
    if min(steps or (1,)) < 1 or not all(tensor.constant for tensor in node.inputs[1:]):
        raise ValueError("it runs backwards, or its bounds are computed")
    source, result = _ends(axes, node)
    if len(source) == len(result):
        _where_unequal("part")(axes, node)
        return
    shape = node.inputs[0].dims
    axis, *_ = (i for i in range(len(shape)) if shape[:i] + shape[i + 1 :] == node.outputs[0].dims)
    axes.same(source[:axis] + source[axis + 1 :], result)


def _concat(axes: Axes, node: Node) -> None:
    parts, whole = (node.inputs, node.outputs[0]) if node.op == Op.CONCAT else (node.outputs, node.inputs[0])
    joined = axes.of(whole)
    axis = node.attrs.axis % len(whole.dims)
    for numbers in map(axes.of, parts):
        has_axis = len(numbers) == len(joined)
        axes.same(numbers[:axis] + numbers[axis + has_axis :], joined[:axis] + joined[axis + 1 :])
    if len(parts[0].dims) < len(joined):
        axes.fixed.add(joined[axis])
    else:
        sides = [axes.of(part)[axis] for part in parts], [joined[axis]]
        axes.constrain("sum", node, *(sides if node.op == Op.CONCAT else sides[::-1]))


def _pack(axes: Axes, node: Node) -> None:
    parts, whole = (node.inputs, node.outputs[0]) if node.op == Op.PACK else (node.outputs, node.inputs[0])
    joined = axes.of(whole)
    axis = node.attrs.axis % len(whole.dims)
    for part in parts:
        axes.same(axes.of(part), joined[:axis] + joined[axis + 1 :])
    axes.fixed.add(joined[axis])


def _gather(axes: Axes, node: Node) -> None:
    table, result = _ends(axes, node)
    indices = axes.of(node.inputs[1])
    if node.op == Op.GATHER_ND:
        count = node.inputs[1].dims[-1]
        before = []
        indices = indices[:-1]
    else:
        count = 1
        before = table[: (node.attrs.axis if node.attrs else 0) % len(table)]
    expected = [*before, *indices, *table[len(before) + count :]]
    if len(expected) != len(result):
        raise ValueError("it gathers by batch")
    axes.same(expected, result)
    if not node.inputs[1].constant:
        axes.fixed.update(table[len(before) :][:count])


def _free(axes: Axes, node: Node) -> None:
    axes.of(node.outputs[0])


_BY_FAMILY: dict[str, Callable[[Axes, Node], None]] = {
    "conv": _conv,
    "pool": _pool,
    "matmul": _matmul,
    "attention": _attention,
    "recurrent": _recurrent,
    "binary": _elementwise,
    "unary": _elementwise,
    "lrn": _elementwise,
    "rows": _rows,
    "reduce": _reduce,
    "resize": _where_unequal("ratio"),
    "transpose": _transpose,
    "reshape": _reshape,
}
_BY_OP: dict[Op, Callable[[Axes, Node], None]] = {
    **dict.fromkeys(ops_named("tile depth_to_space space_to_depth"), _where_unequal("ratio")),
    **dict.fromkeys(ops_named("shape fill range"), _free),
    **dict.fromkeys(ops_named("concat split"), _concat),
    **dict.fromkeys(ops_named("pack unpack"), _pack),
    **dict.fromkeys(ops_named("gather gather_nd"), _gather),
    Op.BROADCAST: lambda axes, node: axes.same(*_ends(axes, node)),
    Op.PAD: _where_unequal("offset"),
    Op.SLICE: _slice,
}
