"""Patterns of ops, and the one matcher that finds them. A pattern is written from its last op back to its inputs."""

from collections.abc import Callable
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
_Bound = tuple[
    tuple[Pat | Var | None, Any], ...
]  # a Pat and its node, a Var and its tensor, or None and a node met again


class Match(NamedTuple):
    graph: KernelGraph
    root: KernelNode
    nodes: list[KernelNode]  # each after those that feed it, so the root is last
    named: dict[str, KernelNode]
    tensors: dict[str, Tensor]


def matches(graph: KernelGraph, pattern: Pat, root: KernelNode) -> list[Match]:
    """Every way in which `pattern` ends at `root`, such that nothing outside it reads its inner results."""
    found = []
    for bound in _match_node(graph, pattern, root, ()):
        nodes, named, tensors, again = [], {}, {}, []
        for operand, value in bound:
            if operand is None:
                again.append(value)
            elif isinstance(operand, Var):
                tensors[operand.name] = value
            else:
                nodes.append(value)
                if operand.name:
                    named[operand.name] = value
        for node in nodes[:-1]:
            result, *others = node.outputs  # such as the statistics of PyTorch's batch norm, which nothing reads
            if others and any(graph.consumers.get(each) for each in others):
                break
            if result in graph.outputs or len(graph.consumers[result]) > 1 + again.count(node):
                break
        else:
            found.append(Match(graph, root, nodes, named, tensors))
    return found


def _match_node(graph: KernelGraph, pattern: Pat, node: KernelNode, bound: _Bound) -> list[_Bound]:
    if node.op not in pattern.ops or node.dead or (pattern.where and not pattern.where(graph, node)):
        return []
    inputs, operands, found = node.inputs, pattern.operands, []
    if len(inputs) < len(operands):
        return []
    for order in (inputs, inputs[::-1]) if operands and node.op in _COMMUTE and len(inputs) == 2 else (inputs,):
        if pattern.is_open or all(_is_const(graph, each, None) for each in order[len(operands) :]):
            ways = [bound]
            for index, operand in enumerate(operands):
                so_far, ways = ways, []
                for way in so_far:
                    ways += _match_tensor(graph, operand, order[index], way)
            for way in ways:
                found.append((*way, (pattern, node)))  # a comprehension's call costs more
    return found


def _match_tensor(graph: KernelGraph, operand: Operand, tensor: Tensor, bound: _Bound) -> list[_Bound]:
    if isinstance(operand, Pat):
        producer = graph.producer.get(tensor)
        if producer is None or producer.op not in operand.ops:
            return []
        for earlier, node in bound:
            if earlier is operand:
                return [(*bound, (None, node))] if node is producer else []
        return _match_node(graph, operand, producer, bound)
    if isinstance(operand, Either):
        return [way for choice in operand.choices for way in _match_tensor(graph, choice, tensor, bound)]
    if isinstance(operand, Var):
        earlier_tensor = next((value for key, value in bound if key == operand), tensor)
        return [(*bound, (operand, tensor))] if earlier_tensor is tensor else []
    return [bound] if _is_const(graph, tensor, operand.value) else []


def _is_const(graph: KernelGraph, tensor: Tensor, value: float | None) -> bool:
    if value is None:
        return tensor.constant or tensor in graph.static
    if not graph.is_static(tensor) or tensor.size != 1:
        return False
    return tensor.value is None or abs(float(tensor.value.flat[0]) / value - 1) < 1e-3
