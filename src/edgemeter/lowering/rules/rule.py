"""A row of the rule table, and the probes by which a build finds out whether a runtime follows it."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from edgemeter.graph.attrs import Slice
from edgemeter.graph.builder import GraphBuilder
from edgemeter.graph.model import Shape, Tensor
from edgemeter.lowering.matching import Match, Pat

Piece = Callable[[GraphBuilder, Tensor], Tensor]
Input = int | Shape  # a number is the channels of an image
Stage = Literal["qdq", "chain", "convert", "simplify", "prologue", "epilogue"]  # in the order that they run

SIDE = 24  # of a probe's image


class Absorbed(NamedTuple):
    """The rule holds if `together` runs no more kernels than `without`, or takes far less longer than `extra` does."""

    input: Input
    without: Piece
    together: Piece
    extra: Piece
    precision: str = "float32"


class Listed(NamedTuple):
    """The rule holds if the runtime's profile of `piece` has a number of this kernel that is in `counts`.

    A kernel's absence shows something only if the runtime gives that name to the op on its own, as in `ALONE`.
    """

    input: Input
    piece: Piece
    precision: str
    kernel: str  # a key of the Dialect's `kernel_names`
    counts: range


class Folded(NamedTuple):
    """The rule holds if the op takes no time on a constant of this type."""

    op: str
    dtype: str


class KeepsBlocks(NamedTuple):
    """The rule holds if `piece` adds no reordering between two convolutions."""

    piece: Piece


class Rule(NamedTuple):
    """One without patterns is a switch that the folding or the layout pass reads."""

    name: str  # as predictors store it
    probe: Absorbed | Listed | Folded | KeepsBlocks | None  # None: only converters follow it
    needs: str = ""  # for the probe to be tried: "profiler", or "blocks" of channels
    stage: Stage | None = None
    patterns: tuple[Pat, ...] = ()
    rewrite: Callable[[Match], object] | None = None
    when: Callable[[Match], object] | None = None


def then(*pieces: Piece) -> Piece:
    def chain(net: GraphBuilder, x: Tensor) -> Tensor:
        for piece in pieces:
            x = piece(net, x)
        return x

    return chain


def unary(op: str) -> Piece:
    return lambda net, x: net.activation(x, op) if op == "silu" else net.op(op, [x])


def depthwise(net: GraphBuilder, x: Tensor) -> Tensor:
    return net.depthwise(x, 3)


def unbiased(net: GraphBuilder, x: Tensor) -> Tensor:
    return net.matmul(x, net.constant((x.dims[-1], 64)))


def second_operand(net: GraphBuilder, x: Tensor) -> Tensor:
    """One that shares the layout of a convolution's result."""
    return net.pool(net.input(x.dims), "max_pool", 3, 1, same=True) if len(x.dims) == 4 else net.input(x.dims)


# For some kernels, an op that needs that kernel. Each takes a tensor of rank 3.
ALONE: dict[str, Piece] = {
    "add": lambda net, x: net.op("add", [x, net.input(x.dims)]),
    "mul": lambda net, x: net.op("mul", [x, net.input(x.dims)]),
    "cast": lambda net, x: net.op("cast", [net.op("neg", [x])], dtype="int32"),
    "reshape": lambda net, x: net.reshape(x, (x.size,)),
    "slice": lambda net, x: net.op("slice", [x], (1, 2, 3), attrs=Slice((1, 1, 1), (0, 0, 0), (1, 2, 3))),
    "transpose": lambda net, x: net.transpose(x, (0, 2, 1)),
}
