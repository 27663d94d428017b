"""The widths of a network's layers, in groups that can only change together."""

from collections import Counter, defaultdict
from math import gcd
from typing import NamedTuple

from edgemeter.editing.axes import Axes, Sets
from edgemeter.graph.model import Graph, Node


class Group(NamedTuple):
    """Every size in it is a multiple of `unit`, so all are scaled by changing that."""

    dimensions: list[int]
    layers: list[Node]  # that make its channels
    unit: int
    channels: int  # the greatest common divisor of those layers' widths

    def nearest(self, share: float, multiple: int) -> int:
        """The new unit that keeps about this share of the width, and leaves the layers' widths a multiple."""
        step = multiple // gcd(multiple, self.channels // self.unit)
        return max(round(self.unit * share / step + 1e-6), 1) * step

    def narrowed(self, share: float) -> int:
        """Widths that were multiples of 8 or 4 stay so, while that leaves a choice."""
        return self.nearest(share, next(each for each in (8, 4, 2, 1) if each == 1 or self._allows(each)))

    def _allows(self, multiple: int) -> bool:
        return self.channels % multiple == 0 and self.channels >= 2 * multiple


def width_groups(graph: Graph, axes: Axes) -> list[Group]:
    """The model's inputs and outputs keep their sizes, and so does all that is tied to them."""
    sets, sizes = Sets(len(axes.sizes)), axes.sizes
    pinned = {each for tensor in (*graph.inputs, *graph.outputs) for each in axes.of(tensor)} | axes.fixed
    products = [constraint for constraint in axes.constraints if constraint.kind == "product"]
    for constraint in axes.constraints:
        if constraint.kind in ("window", "offset"):
            pinned.update(constraint.before + constraint.after)
        elif constraint.kind != "product" and (constraint.kind != "part" or sizes[constraint.after[0]] > 1):
            sets.join(constraint.before + constraint.after)
    pinned, learned = set(map(sets.find, pinned)), {sets.find(each) for _, each in axes.learned}
    for constraint in products:  # a width that is split goes to its last factor, such as the size of a head
        sides = [
            [root for root in map(sets.find, side) if root not in pinned]
            for side in (constraint.before, constraint.after)
        ]
        if all(sides) and not learned.isdisjoint(sides[0] + sides[1]):
            sets.join(chosen := [max(side[::-1], key=learned.__contains__) for side in sides])
            learned.add(sets.find(chosen[0]))
    free = set(map(sets.find, learned)) - pinned
    for constraint in products:
        left, right = (Counter(map(sets.find, side)) for side in (constraint.before, constraint.after))
        free -= {root for root in left | right if left[root] != right[root]}
    members, layers = defaultdict[int, list[int]](list), defaultdict[int, list[tuple[Node, int]]](list)
    for number in range(len(sizes)):
        if (root := sets.find(number)) in free:
            members[root].append(number)
    for node, number in axes.learned:
        layers[sets.find(number)].append((node, sizes[number]))
    return [
        Group(own, [node for node, _ in layers[root]], unit, gcd(*(size for _, size in layers[root])))
        for root, own in members.items()
        if (unit := gcd(*(sizes[each] for each in own))) > 1
    ]
