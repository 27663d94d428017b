"""Patterns of ops, and the one matcher that finds them. A pattern is written from its last op back to its inputs.

The matcher tries both orders of a sum or a product, and refuses a match whose inner results are read from outside it.
"""

from collections.abc import Callable
from types import EllipsisType
from typing import Any, NamedTuple

import msgspec

from edgemeter.graph.model import Tensor
from edgemeter.graph.ops import ops_named
from edgemeter.lowering.kernel_graph import KernelGraph, KernelNode

_COMMUTE = ops_named("add mul")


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
        self.ops = ops_named(ops)
        self.key = name or self
        self.where = where
        self.operands = tuple(operand for operand in operands if not isinstance(operand, EllipsisType))
        self.is_open = len(self.operands) < len(operands)


Operand = Pat | Var | Const | Either
_ANY_CONSTANT = Const()


class Match(msgspec.Struct, gc=False):
    graph: KernelGraph
    root: KernelNode
    named: dict[Any, Any]  # each Pat's kernel and each Var's tensor, by its name if it has one

    def kernels(self) -> list[KernelNode]:
        """In running order, so the root is last."""
        return sorted((each for each in self.named.values() if type(each) is KernelNode), key=lambda each: each.place)


def find(
    graph: KernelGraph, pattern: Pat, root: KernelNode, when: Callable[[Match], object] | None = None
) -> Match | None:
    """The first way in which `pattern` ends at `root`, such that nothing outside it reads its inner results."""
    # A way is what is left to match, as a linked list of operands with their tensors; what has been matched; and
    # the inner results with several readers, once for each reader that is in the pattern.
    ways: list[tuple[Any, dict[Any, Any], tuple[Tensor, ...]]] = [((pattern, None, None), {}, ())]
    while ways:
        todo, named, shared = ways.pop()
        while todo:
            operand, tensor, todo = todo
            if type(operand) is Pat:
                kernel = root if tensor is None else graph.producer.get(tensor)
                if kernel is None or kernel.op not in operand.ops or kernel.dead:
                    break
                if tensor is not None:
                    if graph.uses[tensor] > 1:
                        shared += (tensor,)
                    if len(kernel.outputs) > 1 and any(map(graph.uses.get, kernel.outputs[1:])):
                        break
                    if operand.key in named:
                        if named[operand.key] is kernel:
                            continue
                        break
                if operand.where and not operand.where(graph, kernel):
                    break
                named[operand.key] = kernel
                inputs = kernel.inputs
                wanted = operand.operands
                if not operand.is_open:
                    wanted += (_ANY_CONSTANT,) * (len(inputs) - len(wanted))
                if not wanted:
                    continue
                if len(inputs) < len(wanted):
                    break
                if kernel.op in _COMMUTE and len(inputs) == 2:
                    rest = (wanted[1], inputs[0], todo) if len(wanted) > 1 else todo
                    ways.append(((wanted[0], inputs[1], rest), named.copy(), shared))
                index = len(wanted)
                while index:
                    index -= 1
                    todo = wanted[index], inputs[index], todo
            elif type(operand) is Either:
                for choice in operand.choices[:0:-1]:
                    ways.append(((choice, tensor, todo), named.copy(), shared))
                todo = operand.choices[0], tensor, todo
            elif type(operand) is Var:
                if named.setdefault(operand.name, tensor) is not tensor:
                    break
            elif not _is_const(graph, tensor, operand.value):
                break
        else:
            if not shared or all(graph.uses[each] == shared.count(each) for each in shared):
                match = Match(graph, root, named)
                if when is None or when(match):
                    return match
    return None


def _is_const(graph: KernelGraph, tensor: Tensor, value: float | None) -> bool:
    if value is None:
        return tensor.constant or tensor in graph.static
    if not graph.is_static(tensor) or tensor.size != 1:
        return False
    return tensor.value is None or abs(tensor.value.item() / value - 1) < 1e-3
