"""Which axes of a Graph's tensors must be equal, and how the sizes of the others follow from one another.

Axes that must be equal are one *dimension*. An op that is not understood here fixes every axis that it touches.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from edgemeter.graph.dtypes import ITEM_BYTES
from edgemeter.graph.model import Node, Tensor

Size = Callable[[int], int]  # of a dimension, after an edit
Kind = Literal["window", "offset", "ratio", "part", "sum", "product", "scale"]


class Constraint(NamedTuple):
    """`after` follows from `before`. In a "sum" or a "product", the two sides have the same one."""

    kind: Kind
    node: Node
    before: tuple[int, ...]
    after: tuple[int, ...]
    axis: int = 0  # which of a window's


class Sets:
    """Disjoint sets of numbers."""

    def __init__(self, count: int = 0) -> None:
        self.parents = list(range(count))

    def find(self, number: int) -> int:
        parents = self.parents
        while (parent := parents[number]) != number:
            parents[number] = parents[parent]
            number = parent
        return number

    def join(self, numbers: Iterable[int]) -> None:
        roots = sorted(map(self.find, numbers))
        for root in roots[1:]:
            self.parents[root] = roots[0]


class Axes(Sets):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []
        self.constraints: list[Constraint] = []
        self.fixed: set[int] = set()
        self.learned: list[tuple[Node, int]] = []  # the widths that layers with weights give their results
        self.attrs: dict[Node, Callable[[Size], dict[str, Any]]] = {}  # those of an op's that follow its sizes
        self.factors: dict[int, list[int]] = {}  # of a dimension that a reshape made of several
        self.numbers: dict[Tensor, list[int]] = {}

    def new(self, size: int) -> int:
        self.parents.append(len(self.sizes))
        self.sizes.append(size)
        return len(self.sizes) - 1

    def of(self, tensor: Tensor) -> list[int]:
        if tensor not in self.numbers:
            self.numbers[tensor] = list(map(self.new, tensor.dims))
            if tensor.sparse or tensor.variable or ITEM_BYTES[tensor.dtype] % 1:
                self.fixed.update(self.numbers[tensor])
        return self.numbers[tensor]

    def same(self, first: Sequence[int], second: Sequence[int]) -> None:
        """Pairs them from the end, as broadcasting does. Raises ValueError if two differ."""
        for a, b in zip(first[::-1], second[::-1], strict=False):
            if self.sizes[a] > 1 and self.sizes[b] > 1:
                if self.sizes[a] != self.sizes[b]:
                    raise ValueError("two axes that should be equal differ")
                factors = self.factors.get(self.find(a)) or self.factors.get(self.find(b))
                self.join((a, b))
                if factors:
                    self.factors[self.find(a)] = factors

    def constrain(self, kind: Kind, node: Node, before: Iterable[int], after: Iterable[int], axis: int = 0) -> None:
        self.constraints.append(Constraint(kind, node, tuple(before), tuple(after), axis))

    def reshape(self, node: Node, before: Sequence[int], after: Sequence[int]) -> None:
        """Ties each run of axes to the run of the same product. What an earlier reshape merged is split as it was."""
        sizes = self.sizes
        source, result = ([each for each in side if sizes[each] > 1] for side in (before, after))
        for left, right in self._runs(source, result):
            factors = [part for each in left for part in self.factors.get(self.find(each), [each])]
            for own, other in self._runs(factors, right) if len(right) > 1 else [(left, right)]:
                if len(own) == len(other) == 1:
                    self.same(own, other)
                    continue
                self.constrain("product", node, own, other)
                if len(other) == 1:
                    parts = [part for each in own for part in self.factors.get(self.find(each), [each])]
                    self.factors[self.find(other[0])] = parts

    def _runs(self, left: list[int], right: list[int]) -> list[tuple[list[int], list[int]]]:
        runs, i, j = [], 0, 0
        while i < len(left) or j < len(right):
            start, own, other = (i, j), self.sizes[left[i]], self.sizes[right[j]]
            i, j = i + 1, j + 1
            while own != other:
                if own < other:
                    own, i = own * self.sizes[left[i]], i + 1
                else:
                    other, j = other * self.sizes[right[j]], j + 1
            runs.append((left[start[0] : i], right[start[1] : j]))
        return runs

    def settle(self) -> None:
        """From here on, every number stands for its whole dimension."""
        root = [self.find(number) for number in range(len(self.sizes))].__getitem__
        self.numbers = {tensor: list(map(root, numbers)) for tensor, numbers in self.numbers.items()}
        self.constraints = [
            t._replace(before=tuple(map(root, t.before)), after=tuple(map(root, t.after))) for t in self.constraints
        ]
        self.fixed, self.learned = set(map(root, self.fixed)), [(node, root(each)) for node, each in self.learned]
