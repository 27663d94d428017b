"""Layers as profiles name them: their types, and the same layer in two results."""

import re
from collections import Counter
from collections.abc import Sequence

from edgemeter.predictor.prediction import Prediction
from edgemeter.records.results.explanation import Pair
from edgemeter.records.results.measurement import Layer, Measurement

Result = Measurement | Prediction

_HEAVY = re.compile(r"conv|depthwise|gemm|matmul|fully.?connected|dense|lstm|attention|delegate", re.IGNORECASE)
_TYPES = (
    ("depthwise convolution", "depthwise|dwconv"),
    ("convolution", "conv(?!ert)"),
    ("matrix product", "gemm|matmul|fully.?connected|dense"),
)


def layers_of(result: Result) -> list[Layer]:
    if isinstance(result, Measurement):
        return list(result.layers)
    return [Layer(kernel.name, kernel.op, kernel.latency_ms) for kernel in result.kernels]


def label(layer: Layer) -> str:
    """`[scope/a;scope/b]:7` is `scope/b`, cut short."""
    name = re.sub(r"^\[(.*)\](:[0-9]+)?$", r"\1", layer.name.strip()).rpartition(";")[2]
    return name if len(name) <= 48 else "..." + name[-45:]


def op_type(layer: Layer) -> str:
    """The layer's own type, or where a report gives none, what its name suggests and a question mark."""
    if layer.op:
        return layer.op
    # A fused op's name lists all that went into it, and the one that does the work comes last.
    parts = [part.rpartition("/")[2] for part in layer.name.strip().lstrip("[").partition("]")[0].lower().split(";")]
    guesses = (kind for part in reversed(parts) for kind, pattern in _TYPES if re.search(pattern, part))
    return (next(guesses, None) or re.sub(r"[_:0-9]+$", "", parts[0]) or "unnamed") + "?"


def is_heavy(layer: Layer) -> bool:
    """Whether it is the kind of layer that a network is expected to spend its time in."""
    return bool(_HEAVY.search(op_type(layer).replace("Convert", "")))


def by_type(layers: Sequence[Layer]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for layer in layers:
        totals[op_type(layer)] = totals.get(op_type(layer), 0.0) + layer.latency_ms
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def paired_types(a: Sequence[Layer], b: Sequence[Layer]) -> list[Pair]:
    """Where the two sides name their types differently, as a delegate and a runtime do, in broad classes."""
    first, second = by_type(a), by_type(b)
    if _overlap(first, second) < 0.8:
        first, second = (by_type([Layer(each.name, _broad(each), each.latency_ms) for each in side]) for side in (a, b))
    return _largest_first([Pair(name, first.get(name), second.get(name)) for name in first | second])


def paired_layers(a: Sequence[Layer], b: Sequence[Layer]) -> list[Pair]:
    """Empty unless the names match for most of the time. No mapping is invented."""
    first, second = _keyed(a), _keyed(b)
    times = [{key: layer.latency_ms for key, layer in side.items()} for side in (first, second)]
    if _overlap(*times) < 0.5:
        return []
    return _largest_first(
        [
            Pair(layer.name, times[0].get(key), times[1].get(key), op_type(layer))
            for key, layer in (first | second).items()
        ]
    )


def _broad(layer: Layer) -> str:
    """XNNPACK runs a 1x1 convolution as a matrix product, so the two can't be told apart."""
    kind = op_type(layer)
    if re.search("delegate", kind, re.IGNORECASE):
        return "inside a delegate"
    return "conv and matmul" if is_heavy(layer) else "other ops"


def _keyed(layers: Sequence[Layer]) -> dict[str, Layer]:
    seen: Counter[str] = Counter()
    found = {}
    for layer in layers:
        name = re.sub(r"^\[(.*)\](:[0-9]+)?$", r"\1", layer.name.strip())
        seen[name] += 1
        found[f"{seen[name]} {name}"] = layer
    return found


def _overlap(first: dict[str, float], second: dict[str, float]) -> float:
    """The smaller of the two sides' shares of time under names that both have."""
    return min(
        sum(side[key] for key in first.keys() & second.keys()) / (sum(side.values()) or 1) for side in (first, second)
    )


def _largest_first(pairs: list[Pair]) -> list[Pair]:
    return sorted(pairs, key=lambda pair: -abs(pair.gap_ms))
