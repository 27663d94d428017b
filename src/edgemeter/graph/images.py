"""Which tensors are images with their channels first, or last. Formats record that only on some ops."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import filterfalse
from typing import Any, Protocol

from edgemeter.graph.attrs import Axis, Image, Reduce
from edgemeter.graph.model import Shape, Tensor
from edgemeter.graph.ops import Op, ops_named

# The ops that work in any layout, and keep it.
FOLLOWS_LAYOUT = ops_named("concat split slice pad identity softmax instance_norm group_norm").union(
    op for op in Op if op.family in ("unary", "binary", "reduce")
)


class AnyNode(Protocol):
    op: Op
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    attrs: Any


def images(ops: Sequence[AnyNode], channels_last: bool) -> set[Tensor]:
    """The tensors that an op of this layout reads or writes, and those that keep their layout from there."""
    found: set[Tensor] = set()
    followers = []
    for op in ops:
        if isinstance(op.attrs, Image):
            if op.attrs.channels_last is channels_last:
                found.update([tensor for tensor in (op.inputs[0], op.outputs[0]) if len(tensor.shape or ()) > 2])
        elif op.op in FOLLOWS_LAYOUT:
            followers.append(op.inputs + op.outputs)
    # Most followers lie between two images, and have nothing to add.
    neighbours: dict[Tensor, list[tuple[Tensor, ...]]] = {}
    for group in filterfalse(found.issuperset, followers) if found else ():
        for tensor in group:
            if not tensor.constant:
                neighbours.setdefault(tensor, []).append(group)
    pending = list(found.intersection(neighbours))
    for tensor in pending:
        rank = len(tensor.shape or ())
        for group in neighbours[tensor]:
            for other in group:
                if other not in found and not other.constant and len(other.shape or ()) == rank:
                    found.add(other)
                    pending.append(other)
    return found


@lru_cache(1 << 12)
def layout_permutation(rank: int, to_last: bool) -> Shape:
    """The transposition that moves the channels to the last axis, or back from it."""
    return (0, *range(2, rank), 1) if to_last else (0, rank - 1, *range(1, rank - 1))


@lru_cache(1 << 12)
def permuted(shape: Shape, order: Shape) -> Shape:
    """`shape`, broadcast to the rank of `order` and then transposed by it."""
    full = (1,) * (len(order) - len(shape)) + shape
    return tuple(full[axis] for axis in order)


@lru_cache(256)
def permuted_attrs(attrs: Any, order: Shape) -> Any:
    """With the axes that they name moved, for tensors that were transposed by `order`."""
    if isinstance(attrs, Axis):
        return Axis(order.index(attrs.axis % len(order)))
    if isinstance(attrs, Reduce) and attrs.axes:
        return Reduce(tuple(sorted(order.index(axis % len(order)) for axis in attrs.axes)))
    return attrs


def permuted_perm(node: AnyNode, flipped: set[Tensor], to_last: bool) -> Shape:
    """What is left of a transposition once the `flipped` tensors are in the other layout."""
    rank = len(node.inputs[0].dims)
    perm = [axis % rank for axis in node.attrs.perm or range(rank)[::-1]]
    order = layout_permutation(rank, to_last)
    if node.inputs[0] in flipped:
        perm = [order.index(axis) for axis in perm]
    return tuple(perm[axis] for axis in order) if node.outputs[0] in flipped else tuple(perm)
