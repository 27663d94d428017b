"""Patterns of ops, and the one matcher that finds them. A pattern is written from its last op back to its inputs."""

from collections.abc import Callable, Iterator
from types import EllipsisType
from typing import Any, NamedTuple

from edgemeter.graph.model import Tensor
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode

_COMMUTE = frozenset(("add", "mul"))


class Var(NamedTuple):
    """Any tensor, and the same one wherever the name recurs."""

    name: str


class Const(NamedTuple):
    """A constant. With a `value` it is that scalar, or a scalar in a format that keeps no values."""

    value: float | None = None


class Either:
    def __init__(self, *choices: "Operand") -> None:
        self.choices = choices


class Pat:
    """An op of one of the types in `ops`, and what its first inputs are.

    Further inputs must be constants, unless the operands end in `...`. One Pat in two places is one op with two
    consumers, so a pattern can be any DAG.
    """

    def __init__(
        self,
        ops: str,
        *operands: "Operand | EllipsisType",
        name: str | None = None,
        where: Callable[[KernelGraph, KernelNode], object] | None = None,
    ) -> None:
        self.ops, self.name, self.where = tuple(ops.split()), name, where
        self.operands = tuple(each for each in operands if not isinstance(each, EllipsisType))
        self.is_open = len(self.operands) < len(operands)


Operand = Pat | Var | Const | Either
_Bound = dict[Any, Any]  # each Pat's node, each Var's tensor, and for each use of an op's result, that op


class Match(NamedTuple):
    graph: KernelGraph
    root: KernelNode
    nodes: list[KernelNode]  # each after those that feed it, so the root is last
    named: dict[str, KernelNode]
    tensors: dict[str, Tensor]


def matches(graph: KernelGraph, pattern: Pat, root: KernelNode) -> Iterator[Match]:
    """Every way in which `pattern` ends at `root`, such that nothing outside it reads its inner results."""
    for bound in _match_node(graph, pattern, root, {}):
        nodes, named, tensors, uses = [], {}, {}, []
        for key, value in bound.items():
            if isinstance(key, Pat):
                nodes.append(value)
                if key.name:
                    named[key.name] = value
            elif isinstance(key, Var):
                tensors[key.name] = value
            else:
                uses.append(value)
        if all(_is_private(graph, node, uses.count(node)) for node in nodes[:-1]):
            yield Match(graph, root, nodes, named, tensors)


def _is_private(graph: KernelGraph, node: KernelNode, uses: int) -> bool:
    (result, *others) = node.outputs
    return not others and result not in graph.outputs and len(graph.consumers[result]) == uses


def _match_node(graph: KernelGraph, pattern: Pat, node: KernelNode, bound: _Bound) -> Iterator[_Bound]:
    if node.dead or node.op not in pattern.ops or (pattern.where and not pattern.where(graph, node)):
        return
    inputs, count = node.inputs, len(pattern.operands)
    for order in (inputs, inputs[::-1]) if count and node.op in _COMMUTE and len(inputs) == 2 else (inputs,):
        if len(order) >= count and (pattern.is_open or all(_is_const(graph, each, None) for each in order[count:])):
            for found in _match_operands(graph, pattern, order, 0, bound) if count else (bound,):
                yield {**found, pattern: node}


def _match_operands(
    graph: KernelGraph, pattern: Pat, inputs: tuple[Tensor, ...], index: int, bound: _Bound
) -> Iterator[_Bound]:
    for found in _match_tensor(graph, pattern.operands[index], inputs[index], bound):
        if index + 1 < len(pattern.operands):
            yield from _match_operands(graph, pattern, inputs, index + 1, found)
        else:
            yield found


def _match_tensor(graph: KernelGraph, operand: Operand, tensor: Tensor, bound: _Bound) -> Iterator[_Bound]:
    if isinstance(operand, Pat):
        if producer := graph.producer.get(tensor):
            used = {**bound, len(bound): producer}
            if operand not in bound:
                yield from _match_node(graph, operand, producer, used)
            elif bound[operand] is producer:
                yield used
    elif isinstance(operand, Either):
        for choice in operand.choices:
            yield from _match_tensor(graph, choice, tensor, bound)
    elif isinstance(operand, Var):
        if bound.get(operand, tensor) is tensor:
            yield {**bound, operand: tensor}
    elif _is_const(graph, tensor, operand.value):
        yield bound


def _is_const(graph: KernelGraph, tensor: Tensor, value: float | None) -> bool:
    if value is None:
        return tensor.constant or tensor in graph.static
    if not graph.is_static(tensor) or tensor.size != 1:
        return False
    return tensor.value is None or abs(float(tensor.value.flat[0]) / value - 1) < 1e-3
