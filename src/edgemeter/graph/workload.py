"""A step of a workload. A CNN is one step, and a language model's reply is several."""

from typing import NamedTuple

from edgemeter.graph.model import Graph

WHOLE = "model"  # the name of a plain model's only step


class Step(NamedTuple):
    name: str  # steps that do one job at several sizes share it, as those of `prefill` do
    graph: Graph
    calls: int = 1
