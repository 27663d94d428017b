"""Finding the layers that cause a quantized model's error, and the fewest that must stay in float."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from edgemeter.graph.model import Graph, Node, Tensor
from edgemeter.graph.ops import Op, ops_named

_FOLLOWS = ops_named("batch_norm relu relu6 clip reshape transpose identity pad")
_MOST_SPLITS = 16
_SMALL = 0.003  # of the squared error, below which a group is not looked into
_MOST_PRUNED = 8  # of the chosen groups, the costliest are tried in 8 bits again


class Layer(NamedTuple):
    """An op, with the bias, the norm, the clamp and the reshapes that follow it alone."""

    nodes: list[Node]

    @property
    def name(self) -> str:
        return self.nodes[0].name


Cost = Callable[[Sequence[Layer]], float]


class Suspect(NamedTuple):
    layers: Sequence[Layer]
    error: float  # of the outputs, when these layers alone are quantized

    @property
    def nodes(self) -> list[Node]:
        return [node for layer in self.layers for node in layer.nodes]


def layers_of(graphs: Sequence[Graph], skipped: Collection[Node]) -> list[Layer]:
    found: list[Layer] = []
    owners: dict[Tensor, Layer] = {}
    for node in (node for graph in graphs for node in graph.walk()):
        if node in skipped or not any(tensor.dtype == "float32" for tensor in node.outputs):
            continue
        live = [tensor for tensor in node.inputs if not tensor.constant]
        follows = len(live) == 1 and (node.op in _FOLLOWS or node.op == Op.ADD) and live[0] in owners
        if not follows:
            found.append(Layer([]))
        (layer := owners[live[0]] if follows else found[-1]).nodes.append(node)
        owners.update(dict.fromkeys(node.outputs, layer))
    return found


def cost_of(layers: Sequence[Layer], times_ms: Mapping[str, float]) -> Cost:
    """What it costs to leave layers in float: their predicted time, and as much again for an average layer."""
    usual_ms = sum(times_ms.values()) / (len(layers) or 1) or 1.0
    return lambda group: sum(usual_ms + sum(times_ms.get(node.name, 0) for node in each.nodes) for each in group)


def suspects(layers: Sequence[Layer], error_of: Callable[[Sequence[Layer]], float], cost: Cost) -> list[Suspect]:
    """Layers start in groups by their op. The group with the most error and cost is halved, again and again."""
    by_op: dict[str, list[Layer]] = {}
    for layer in layers:
        first = layer.nodes[0]
        by_op.setdefault(first.op.family if first.op.family != "binary" else first.op, []).append(layer)
    found = [Suspect(group, error_of(group)) for group in by_op.values()]
    least = _SMALL * sum(each.error**2 for each in found)
    for _ in range(_MOST_SPLITS):
        if not (divisible := [each for each in found if len(each.layers) > 1 and each.error**2 > least]):
            break
        group = (worst := max(divisible, key=lambda each: each.error * cost(each.layers))).layers
        halves = group[: len(group) // 2], group[len(group) // 2 :]
        found = [each for each in found if each is not worst] + [Suspect(half, error_of(half)) for half in halves]
    return sorted(found, key=lambda each: -each.error)


def fewest(found: Sequence[Suspect], cost: Cost, passes: Callable[[Sequence[Suspect]], bool]) -> list[Suspect] | None:
    """Those with the most error for their predicted time come first. None if only all of them in float would pass."""
    ranked = sorted(found, key=lambda each: -(each.error**2) / cost(each.layers))
    failing = 0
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
    for each in sorted(chosen[:-1], key=lambda each: -cost(each.layers))[:_MOST_PRUNED]:
        chosen = fewer if passes(fewer := [other for other in chosen if other is not each]) else chosen
    return chosen


def _doubling(last: int) -> Iterator[int]:
    yield from (1 << power for power in range(max(last - 1, 0).bit_length()))
    yield from [last] * (last > 0)
