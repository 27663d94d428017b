"""From the predictions for a language model's steps to that of its reply."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from edgemeter.graph.dtypes import ITEM_BYTES
from edgemeter.graph.model import Graph
from edgemeter.graph.ops import Op
from edgemeter.lowering.rows import PACKED_PRECISIONS, SIZE_FIELDS, parse_key
from edgemeter.lowering.sizes import Loops
from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.estimating import estimate_known
from edgemeter.predictor.prediction import KernelCost, Prediction
from edgemeter.records.doubts import Doubt, Phase, worth_a_warning
from edgemeter.records.tokens import Tokens

_SIDE, _MATRICES = 8192, 8  # far more weights than any cache holds
_PHASES = {"prefill": "in reading the prompt", "decode": "in generating"}
_DOUBTED_TIMES = ("ms", "least_ms", "most_ms")
_NEAR_BANDWIDTH = 0.6
_ITEM_BYTES = ITEM_BYTES | PACKED_PRECISIONS | {"dynamic": 1, "qdq": 1}


class Priced(NamedTuple):
    phase: Phase
    graph: Graph
    times: int
    found: Prediction


def bandwidth(cost_models: CostModels) -> float:
    """Bytes for each ms: the fastest that the device reads weights of any type, when it multiplies one row by them."""
    rates = [0.0]
    for key in (each for each in cost_models.keys if each.startswith("dense/") and each.endswith("/vector")):
        size = _SIDE**2 * _ITEM_BYTES[parse_key(key).precision]
        fields = Loops(1, _SIDE, _SIDE)._asdict() | {"reads": _SIDE, "writes": _SIDE, "item_bytes": 4}
        fields |= {"batch": 1, "frames": 1}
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


def _is_of_phase(doubt: Doubt) -> bool:
    return doubt.kind == "bounded" or doubt.ms is not None


def _doubts_of_phase(steps: Sequence[Priced]) -> list[Doubt]:
    """Each summed over the steps. The costliest step gives the words."""
    summed: dict[tuple[str, str], Doubt] = {}
    for step in sorted(steps, key=lambda each: -each.found.latency_ms * each.times):
        for doubt in filter(_is_of_phase, step.found.doubts):
            start = None if doubt.ms is None else 0.0
            message = f"{_PHASES[step.phase]}, {doubt.message}"
            blank = replace(doubt, message=message, phase=step.phase, ms=start, least_ms=start, most_ms=start)
            earlier = summed.setdefault((doubt.code, doubt.subject), blank)
            if doubt.ms is not None and earlier.ms is not None:
                times = {name: getattr(earlier, name) + getattr(doubt, name) * step.times for name in _DOUBTED_TIMES}
                summed[doubt.code, doubt.subject] = replace(earlier, **times)
    return list(summed.values())


def _doubts_of_whole(largest: Prediction, steps: Sequence[Priced], tokens: Tokens, limit: int | None) -> list[Doubt]:
    """Once each. The step with the most memory speaks for the RAM."""
    found: dict[str, Doubt] = {}
    for prediction in (largest, *(step.found for step in steps)):
        for doubt in prediction.doubts:
            if not _is_of_phase(doubt):
                found.setdefault(doubt.code, doubt)
    if "over_ram" in found:
        found.pop("near_ram", None)
    if limit and tokens.room > limit:
        message = f"a context of {tokens.room:,} tokens is past the {limit:,} that the model was made for; use fewer"
        found["past_context"] = Doubt("past_context", message, "unbounded")
    return list(found.values())


def _notes(found: Prediction) -> list[str]:
    """Its warnings that are no doubt's."""
    messages = {doubt.message for doubt in found.doubts}
    return [warning for warning in found.warnings if warning not in messages]


def reply(
    steps: Sequence[Priced], curve: Sequence[Priced], tokens: Tokens, limit: int | None, bytes_per_ms: float
) -> Prediction:
    """`curve` has a step of decoding at each of several contexts, which stand in place of its `times`.

    `limit` is the model's longest context. With no `bytes_per_ms`, what limits each phase is unknown.
    """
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
    largest = max((each.found for each in steps), key=lambda found: found.memory_mb or 0)
    doubts = _doubts_of_whole(largest, steps, tokens, limit)
    notable = worth_a_warning(doubts, latency_ms)
    for phase in phases:
        doubts += (own := _doubts_of_phase(phase))
        notable += worth_a_warning(own, _total(phase, "latency_ms"))
    notes = {note: None for step in steps for note in _notes(step.found)}
    return replace(
        largest,
        latency_ms=latency_ms,
        low_ms=_total(steps, "low_ms"),
        high_ms=_total(steps, "high_ms"),
        lower_bound=bool(unsupported),
        unsupported=tuple(unsupported),
        kernels=tuple(kernels.values()),
        warnings=(*notes, *(doubt.message for doubt in notable)),
        doubts=tuple(doubts),
        untimed_share=min(untimed_ms / latency_ms, 1.0),
        prompt_tokens=tokens.prompt,
        new_tokens=tokens.new,
        context=tokens.room,
        prefill_limit=_limit(phases[0], bytes_per_ms),
        decode_limit=_limit(phases[1], bytes_per_ms),
        decode_by_context=tuple((each.times, 1000 / each.found.latency_ms) for each in curve),
        **figures,
    )
