"""Finding the layers that cause a quantized model's error, and the fewest that must stay in float."""

import heapq
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from edgemeter.graph.model import Graph, Node, Tensor
from edgemeter.graph.ops import Op, ops_named

_FOLLOWS = ops_named("batch_norm relu relu6 clip reshape transpose identity pad")
_MOST_SPLITS = 16
_SMALL = 0.003  # of the squared error, below which a group is not looked into
_PRUNED_UP_TO = 5


class Layer(NamedTuple):
    """An op, with the bias, the norm, the clamp and the reshapes that follow it alone."""

    nodes: list[Node]

    @property
    def name(self) -> str:
        return self.nodes[0].name


class Suspect(NamedTuple):
    layers: Sequence[Layer]
    error: float  # of the outputs, when these layers alone are quantized

    @property
    def nodes(self) -> list[Node]:
        return [node for layer in self.layers for node in layer.nodes]


def layers_of(graphs: Sequence[Graph], skipped: Collection[Node]) -> list[Layer]:
    found, owners = list[Layer](), dict[Tensor, Layer]()
    for node in (node for graph in graphs for node in graph.walk()):
        if node in skipped or not any(each.dtype == "float32" for each in node.outputs):
            continue
        live = [each for each in node.inputs if not each.constant]
        follows = len(live) == 1 and (node.op in _FOLLOWS or node.op == Op.ADD) and live[0] in owners
        if not follows:
            found.append(Layer([]))
        (layer := owners[live[0]] if follows else found[-1]).nodes.append(node)
        owners.update(dict.fromkeys(node.outputs, layer))
    return found


def suspects(layers: Sequence[Layer], error_of: Callable[[Sequence[Layer]], float]) -> list[Suspect]:
    """Layers start in groups by their op. The group with the most error is halved, again and again."""
    by_op: dict[str, list[Layer]] = {}
    for layer in layers:
        first = layer.nodes[0]
        by_op.setdefault(first.op.family if first.op.family != "binary" else first.op, []).append(layer)
    pending = [(-error_of(group), i, group) for i, group in enumerate(by_op.values())]
    heapq.heapify(pending)
    total, found, splits = sum(error**2 for error, *_ in pending), [], 0
    while pending:
        error, _, group = heapq.heappop(pending)
        if len(group) == 1 or splits == _MOST_SPLITS or error**2 <= _SMALL * total:
            found.append(Suspect(group, -error))
            continue
        splits += 1
        for side, half in enumerate((group[: len(group) // 2], group[len(group) // 2 :])):
            heapq.heappush(pending, (-error_of(half), -2 * splits - side, half))
    return sorted(found, key=lambda each: -each.error)


def fewest(
    found: Sequence[Suspect], times_ms: Mapping[str, float], passes: Callable[[Sequence[Suspect]], bool]
) -> list[Suspect] | None:
    """Those with the most error for their predicted time come first. None if only all of them in float would pass."""
    usual_ms = sum(times_ms.values()) / sum(len(each.layers) for each in found) or 1.0

    def worth(each: Suspect) -> float:
        return each.error**2 / (sum(times_ms.get(node.name, 0) for node in each.nodes) + usual_ms * len(each.layers))

    ranked, failing = sorted(found, key=worth, reverse=True), 0
    for count in _doubling(len(ranked) - 1):
        if passes(ranked[:count]):
            break
        failing = count
    else:
        return None
    while count - failing > 1:
        middle = (count + failing) // 2
        count, failing = (middle, failing) if passes(ranked[:middle]) else (count, middle)
    chosen = ranked[:count]
    for each in chosen[-2::-1] if count <= _PRUNED_UP_TO else ():
        chosen = fewer if passes(fewer := [other for other in chosen if other is not each]) else chosen
    return chosen


def _doubling(last: int) -> Iterator[int]:
    yield from (1 << power for power in range(max(last - 1, 0).bit_length()))
    yield from [last] * (last > 0)
