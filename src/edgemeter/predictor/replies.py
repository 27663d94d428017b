"""From the predictions for a language model's steps to that of its reply."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from edgemeter.graph.dtypes import ITEM_BYTES
from edgemeter.graph.model import Graph
from edgemeter.graph.ops import Op
from edgemeter.lowering.rows import SIZE_FIELDS, parse_key
from edgemeter.lowering.sizes import Loops
from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.estimating import estimate_known
from edgemeter.predictor.prediction import KernelCost, Prediction
from edgemeter.records.tokens import Tokens

_SIDE, _MATRICES = 8192, 8  # far more weights than any cache holds
_NEAR_BANDWIDTH = 0.6
_ITEM_BYTES = ITEM_BYTES | {"dynamic": 1, "qdq": 1, "int4_float": 0.5}


class Priced(NamedTuple):
    phase: str
    graph: Graph
    times: int
    found: Prediction


def bandwidth(cost_models: CostModels) -> float:
    """Bytes for each ms: the fastest that the device reads weights of any type, when it multiplies one row by them."""
    rates = [0.0]
    for key in (each for each in cost_models.keys if each.startswith("dense/") and each.endswith("/vector")):
        size = _SIDE**2 * _ITEM_BYTES[parse_key(key).precision]
        fields = Loops(1, _SIDE, _SIDE)._asdict() | {"reads": _SIDE, "writes": _SIDE, "item_bytes": 4}
        row = tuple((fields | {"weight_bytes": size}).get(name, 0) for name in SIZE_FIELDS)
        rates.append(size * _MATRICES / estimate_known(cost_models, [(key, row, 1)] * _MATRICES).total_ms)
    return max(rates)


def _weight_bytes(graph: Graph) -> float:
    """That one run reads."""
    return sum(
        node.inputs[1].nbytes * (node.attrs.experts / node.inputs[1].dims[0] if node.attrs.experts else 1)
        for node in graph.walk()
        if node.op in (Op.DENSE, Op.MATMUL) and node.attrs and node.inputs[1].constant
    )


def _limit(steps: Sequence[Priced], bytes_per_ms: float) -> Literal["bandwidth", "compute"] | None:
    if not (steps and bytes_per_ms):
        return None
    reached = sum(_weight_bytes(each.graph) * each.times for each in steps) / _total(steps, "latency_ms")
    return "bandwidth" if reached >= _NEAR_BANDWIDTH * bytes_per_ms else "compute"


def _total(steps: Sequence[Priced], name: str) -> float:
    return float(sum(getattr(each.found, name) * each.times for each in steps))


def reply(steps: Sequence[Priced], curve: Sequence[Priced], tokens: Tokens, bytes_per_ms: float) -> Prediction:
    """`curve` has a step of decoding at each of several contexts, which stand in place of its `times`."""
    phases = [[each for each in steps if each.phase == phase] for phase in ("prefill", "decode")]
    likely, fastest, slowest = (
        tokens.speeds(*(_total(each, name) for each in phases)) for name in ("latency_ms", "low_ms", "high_ms")
    )
    figures: dict[str, Any] = dict(likely)
    for name in likely:
        low, high = (fastest, slowest) if name.endswith("_ms") else (slowest, fastest)
        figures |= {f"{name}_low": low[name], f"{name}_high": high[name]}
    kernels: dict[tuple[str, str], KernelCost] = {}
    for step in steps:
        for cost in step.found.kernels:
            earlier = kernels.get(key := (cost.name, cost.op)) or KernelCost("", "", 0)
            macs = (earlier.macs or 0) + (cost.macs or 0) * step.times
            kernels[key] = replace(cost, latency_ms=earlier.latency_ms + cost.latency_ms * step.times, macs=macs)
    latency_ms, unsupported = _total(steps, "latency_ms"), {op: None for each in steps for op in each.found.unsupported}
    untimed_ms = sum((each.found.untimed_share or 0) * each.found.latency_ms * each.times for each in steps)
    costliest = [max(each, key=lambda step: step.found.latency_ms * step.times) for each in phases if each]
    return replace(
        max((each.found for each in steps), key=lambda found: found.memory_mb or 0),
        latency_ms=latency_ms,
        low_ms=_total(steps, "low_ms"),
        high_ms=_total(steps, "high_ms"),
        lower_bound=bool(unsupported),
        unsupported=tuple(unsupported),
        kernels=tuple(kernels.values()),
        warnings=tuple({warning: None for each in costliest for warning in each.found.warnings}),
        untimed_share=min(untimed_ms / latency_ms, 1.0),
        prompt_tokens=tokens.prompt,
        new_tokens=tokens.new,
        context=tokens.room,
        prefill_limit=_limit(phases[0], bytes_per_ms),
        decode_limit=_limit(phases[1], bytes_per_ms),
        decode_by_context=tuple((each.times, 1000 / each.found.latency_ms) for each in curve),
        **figures,
    )
