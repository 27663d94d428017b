"""A prediction's time by the user's modules."""

from collections.abc import Sequence
from typing import NamedTuple

from edgemeter.graph.modules import ancestry
from edgemeter.predictor.prediction import KernelCost


class Total(NamedTuple):
    module: str
    depth: int
    latency_ms: float
    macs: int
    kernels: list[KernelCost]


def parts_of(kernels: Sequence[KernelCost], parent: str = "", depth: int = 0) -> list[Total]:
    """The modules right inside `parent`, in running order. One that holds only another gives way to it."""
    level, held = len(ancestry(parent)), dict[str, list[KernelCost]]()
    for kernel in kernels:
        if len(path := ancestry(kernel.module)) > level:
            held.setdefault(path[level], []).append(kernel)
    found = []
    for module, own in held.items():
        shared = (x for x, *rest in zip(*(ancestry(k.module) for k in own), strict=False) if set(rest) <= {x})
        innermost = max(shared, key=len, default=module)
        found.append(Total(innermost, depth, sum(k.latency_ms for k in own), sum(k.macs or 0 for k in own), own))
    return found


def tree(kernels: Sequence[KernelCost], rows: int) -> list[Total]:
    """The costliest modules are opened, while there are rows for their parts. Empty if few kernels name a module."""
    total, shown = sum(kernel.latency_ms for kernel in kernels), parts_of(kernels)
    if sum(each.latency_ms for each in shown) < total / 2:
        return []
    closed = list(shown)
    while closed:
        closed.remove(largest := max(closed, key=lambda each: each.latency_ms))
        parts = parts_of(largest.kernels, largest.module, largest.depth + 1)
        if len(shown) + len(parts) <= rows or largest.latency_ms > total / 2:
            at = shown.index(largest) + 1
            shown[at:at] = parts
            closed += [part for part in parts if part.latency_ms > total / 10]
    cheapest = sorted((each.latency_ms for each in shown), reverse=True)[:rows][-1]
    return [each for each in shown if each.latency_ms >= cheapest]


def stages(kernels: Sequence[KernelCost]) -> list[Total]:
    """The outermost modules that hold at most three fifths of the time each, the costliest first."""
    total, found, pending = sum(kernel.latency_ms for kernel in kernels), [], parts_of(kernels)
    for part in pending:
        if part.latency_ms > 0.6 * total and (inner := parts_of(part.kernels, part.module)):
            pending += inner
        else:
            found.append(part)
    return sorted(found, key=lambda each: -each.latency_ms)
