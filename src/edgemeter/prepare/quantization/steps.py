"""The steps between int8 and float, and a choice of one for each layer."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from edgemeter.graph.model import Node
from edgemeter.prepare.quantization.layers import Layer
from edgemeter.prepare.skipping import as_places, skipped_nodes
from edgemeter.records.errors import UsageError

STATIC = ("int8", "int16")  # their activations are rounded within calibrated ranges
STEPS = (*STATIC, "dynamic", "weights", "float")  # each loses less than those before it
IN_FLOAT = STEPS[-2:]  # these do their arithmetic in float
KINDS = (*STEPS[:-1], "fp16", "int4")  # of a whole model


def finer_than(kind: str) -> Sequence[str]:
    return STEPS[STEPS.index(kind) + 1 :] if kind in STEPS else STEPS[-1:]


class Choice(NamedTuple):
    kind: str
    steps: Mapping[Layer, str] = {}  # of the layers that take a finer one

    def step_of(self, layer: Layer) -> str:
        return self.steps.get(layer, self.kind)

    def options(self) -> list[str]:
        """Of the command that writes it."""
        places = defaultdict(list)
        for layer, step in self.steps.items():
            places[step].append(layer.place)
        steps = (("--step", f"{as_places(places[step])}={step}") for step in STEPS if step in places)
        return ["--to", self.kind, *(word for pair in steps for word in pair)]

    def __str__(self) -> str:
        counts = Counter(self.steps.values())
        parts = [f"{counts[step]} {step}" for step in STEPS if step in counts]
        return f"{self.kind}, with layers at {', '.join(parts)}" if parts else self.kind


def check_steps(kind: str, given: Mapping[str, str]) -> None:
    for step in given.values():
        if step not in finer_than(kind):
            fix = f"Write OP=STEP, with one of: {', '.join(finer_than(kind))}"
            raise UsageError("--step", f"{step!r} is not a step between {kind} and float", fix)


def named_steps(
    model: str, nodes: Sequence[Node], layers: Sequence[Layer], given: Mapping[str, str]
) -> dict[Layer, str]:
    """`given` has a step for each pattern of ops. A later one wins."""
    found: dict[Layer, str] = {}
    for pattern, step in given.items():
        named = set(skipped_nodes(model, nodes, [pattern], "--step"))
        found |= {layer: step for layer in layers if not named.isdisjoint(layer.nodes)}
    return found
