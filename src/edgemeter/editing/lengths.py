"""The sizes of all dimensions, when the sides of an image or the length of a sequence change."""

from collections.abc import Mapping, Sequence
from math import isqrt, prod

import numpy as np

from edgemeter.editing.axes import Axes, Constraint
from edgemeter.formats.catalog import FORMATS
from edgemeter.graph.model import MAX_ELEMENTS, Graph, Node, Tensor
from edgemeter.graph.ops import Op
from edgemeter.graph.windows import same_pads

_SHORTEST = 16  # a shorter axis is taken for features or a state


def sides_of(graph: Graph, axes: Axes) -> list[int]:
    """The height and width of the largest input that is an image."""
    images = [tensor for tensor in graph.inputs if len(tensor.dims) == 4 and min(tensor.dims[1], tensor.dims[3]) <= 4]
    image = max(images, key=lambda each: each.size, default=None)
    sides = [] if image is None else axes.of(image)[1:3] if image.dims[3] <= 4 else axes.of(image)[2:]
    return [side for side in sides if axes.sizes[side] >= _SHORTEST]


def lengths_of(graph: Graph, axes: Axes) -> list[int]:
    """The tokens, samples or frames of the largest input, and those of the others that have as many."""

    summed = {axes.of(node.inputs[0])[-1] for node, _ in axes.learned if node.op.family == "matmul"}
    read = {node.inputs[0] for node, _ in axes.learned if node.op.family == "matmul"}

    def length(tensor: Tensor) -> int:
        numbers = axes.of(tensor)[len(tensor.dims) > 1 :]
        return max(numbers, key=lambda each: (each not in summed and each not in axes.fixed) * axes.sizes[each])

    sequences = [each for each in graph.inputs if each.dims and not (each in read and each.size == each.dims[-1])]
    found = [length(each) for each in sorted(sequences, key=lambda each: -each.size)]  # and no vectors of features
    return list({each: None for each in found if axes.sizes[each] == axes.sizes[found[0]] >= _SHORTEST})


def propagated(graph: Graph, axes: Axes, given: Mapping[int, int]) -> dict[int, int] | None:
    """The dimensions that change, with their new sizes. None if some op can't take them."""
    sizes, old, live = dict(given), axes.sizes, set(graph.inputs)
    for node in graph.nodes:
        live.update(() if live.isdisjoint(node.inputs) else node.outputs)
    forward = [constraint for constraint in axes.constraints if constraint.node.outputs[0] in live]
    # What is computed from constants alone takes the sizes that its readers need.
    backward = [
        t._replace(before=t.after, after=t.before) for t in axes.constraints[::-1] if t.node.outputs[0] not in live
    ]
    for position, constraint in enumerate(forward + backward):
        before = [sizes.setdefault(each, old[each]) for each in constraint.before]
        known = [sizes.get(each) for each in constraint.after]
        is_forward, was = (
            position < len(forward),
            ([old[each] for each in side] for side in (constraint.before, constraint.after)),
        )
        after = _follow(graph, constraint, before, known, *was, is_forward=is_forward)
        if not after or min(after) < 1:
            return None
        if any(sizes.setdefault(each, size) != size for each, size in zip(constraint.after, after, strict=True)):
            return None
    changed = {each: size for each, size in sizes.items() if size != old[each]}
    return changed if axes.fixed.isdisjoint(changed) and all(old[each] > 1 for each in changed) else None


def _follow(
    graph: Graph,
    constraint: Constraint,
    before: list[int],
    known: list[int | None],
    old_before: list[int],
    old_after: list[int],
    *,
    is_forward: bool,
) -> list[int] | None:
    size, source, result = before[0], old_before[0], old_after[0]
    if constraint.kind == "part":
        if not is_forward:
            return [known[0] or max(result, size)]
        wanted = known[0] or _part(size, source, result)
        return [wanted] if wanted <= size else None
    if (
        constraint.kind == "ratio"
        and constraint.node.op == Op.RESIZE
        and known[0]
        and result % source
        and source % result
    ):
        return [known[0]]  # it has no whole factor, so it resizes to another tensor's size
    if before == old_before:
        return old_after
    if constraint.kind == "window":
        return _window(graph, constraint, size, source, result) if is_forward else None
    if constraint.kind == "offset":
        return None if size <= min(_mirrored(constraint.node), result - source) else [result + size - source]
    if constraint.kind == "ratio":
        return None if result * size % source else [result * size // source]
    if constraint.kind == "sum":
        return _shares(sum(before), known, old_after)
    return _factors(prod(before), known, old_after) if constraint.kind == "product" else None


def _mirrored(node: Node) -> int:
    """The most elements that an op reflects at an edge. An axis must be longer than that."""
    if node.op != Op.PAD or node.attrs.mode != "mirror":
        return 0
    amounts = node.attrs.amounts or node.inputs[1].value
    return MAX_ELEMENTS if amounts is None else int(np.max(amounts))


def _part(size: int, source: int, result: int) -> int:
    """A slice leaves a few elements out, or takes a few, or takes a share."""
    if 2 * result > source + 1:
        return result + size - source
    return result if result <= 2 else -(-size // round(source / result))


def _window(graph: Graph, constraint: Constraint, size: int, source: int, result: int) -> list[int] | None:
    """The Graph does not say how a size is rounded, so every way that gave the old result must agree."""
    window, axis = constraint.node.attrs, constraint.axis
    taps, stride, dilation = window.kernel[axis], window.strides[axis], window.dilations[axis]
    pads = window.pads[axis :: len(window.kernel)]
    if constraint.node.op == Op.CONV_TRANSPOSE:
        return [result + (size - source) * stride]
    if (size - source) % stride == 0:
        return [result + (size - source) // stride]
    pads_by_itself = FORMATS[graph.format].pads_by_itself
    ways = set()
    if pads == same_pads([source], [taps], [stride], [dilation]):
        ways.add(-(-size // stride))
    if not (ways and any(pads) and pads_by_itself):
        room = sum(pads) - (taps - 1) * dilation - 1
        for extra in (0, stride - 1) if constraint.node.op.family == "pool" and not pads_by_itself else (0,):
            if (source + room + extra) // stride + 1 == result:
                ways.add((size + room + extra) // stride + 1)
    return list(ways) if len(ways) == 1 else None


def _shares(total: int, known: Sequence[int | None], old: list[int]) -> list[int] | None:
    if len(set(old)) == 1:
        return None if total % len(old) else [total // len(old)] * len(old)
    sizes = [new or was for new, was in zip(known, old, strict=True)]
    sizes[old.index(max(old))] += total - sum(sizes)
    return sizes


def _factors(total: int, known: Sequence[int | None], old: list[int]) -> list[int] | None:
    """Two equal factors are the sides of an image. Otherwise the first one that can takes the change."""
    sizes = [new or was for new, was in zip(known, old, strict=True)]
    free = [i for i, new in enumerate(known) if new is None]
    pairs = [(i, j) for i in free for j in free if i < j and old[i] == old[j]]
    for chosen in [(), *pairs, *((i,) for i in free)]:
        share = total // prod(size for i, size in enumerate(sizes) if i not in chosen)
        found = [(isqrt(share) if len(chosen) > 1 else share) if i in chosen else size for i, size in enumerate(sizes)]
        if prod(found) == total:
            return found
    return None
