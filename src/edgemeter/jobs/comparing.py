"""Comparing a new model with its base, by prediction or by measurement."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from edgemeter.diagnosis.changes import Match, changes_in, paired
from edgemeter.diagnosis.differing_doubts import differing, worst_ratio
from edgemeter.diagnosis.layers import op_type
from edgemeter.diagnosis.noise import noise
from edgemeter.diagnosis.ratios import direction_of, predicted_reach
from edgemeter.graph.model import Graph
from edgemeter.jobs.predicting import as_predictor, local_predictor
from edgemeter.predicting.answers import load_for
from edgemeter.predicting.options import PredictOptions
from edgemeter.predicting.predictor import Predictor, on_threads, predict_one
from edgemeter.predictor.prediction import KernelCost, Prediction
from edgemeter.records.budget import MISSED, judge_change
from edgemeter.records.doubts import of_kind
from edgemeter.records.durations import seconds
from edgemeter.records.errors import EdgemeterError, UsageError
from edgemeter.records.files import StrPath
from edgemeter.records.pipeline import Step
from edgemeter.records.results.comparison import Comparison
from edgemeter.records.results.measurement import Measurement
from edgemeter.runtimes.loading import Model

if TYPE_CHECKING:
    from edgemeter.measuring.request import Request

_ROUNDS, _MOST_ROUNDS = 2, 5  # of measuring, each in new processes
_PROFILE_NOISE = 0.02  # of the whole, by which two profiles of one layer can differ


def compare(
    models: Sequence[Model],
    predictor: Predictor | StrPath | None,
    options: PredictOptions,
    threads: int | None,
    max_slower: float | str | None,
    given: Mapping[str, Any],
    on_progress: Callable[[float], None] | None,
) -> Comparison:
    """`given` has fields of a Request. With a device among them, the two models are measured."""
    limit = _share(max_slower)
    if request := _request(given, predictor, options, threads):
        return _measured(models, request, limit, on_progress)
    graphs = [load_for(model, options) for model in models]
    chosen = local_predictor(graphs[0], threads=threads or 1) if predictor is None else as_predictor(predictor)
    old, now = (predict_one(on_threads(chosen, threads), graph, options) for graph in graphs)
    return _predicted(graphs, old, now, limit)


def compare_pipelines(
    sides: Sequence[Sequence[Step]],
    predictor: Predictor | StrPath | None,
    on: str | None,
    options: PredictOptions,
    threads: int | None,
    max_slower: float | str | None,
    given: Mapping[str, Any],
    on_progress: Callable[[float], None] | None,
) -> Comparison:
    """On a device, each side has its best units."""
    from edgemeter.jobs.pipelines import predict_best
    from edgemeter.predicting.pipelines import stages_of

    limit = _share(max_slower)
    if request := _request(given, predictor or on, options, threads):
        from edgemeter.measuring.pipelines import MeasuredPipeline

        pipelines = [MeasuredPipeline(steps, _for_a_round(request)) for steps in sides]
        rounds = _rounds(lambda order, _: [pipelines[side].measure() for side in order], limit, on_progress)
        old, now = (min(each, key=_latency) for each in rounds)
        matches = paired(
            *([KernelCost(f"step {i}", "step", x.latency_ms) for i, x in enumerate(y.steps, 1)] for y in (old, now))
        )
        graphs = [_as_one(each.graphs) for each in pipelines]
        return _comparison(
            graphs, old, now, noise(old, now, same_setup=False), matches, _PROFILE_NOISE * _latency(old), limit
        )
    stages = [stages_of(steps, options) for steps in sides]
    before, after = (predict_best(own, predictor, on, options, threads) for own in stages)
    return _predicted([_as_one([stage.graph for stage in own]) for own in stages], before, after, limit)


def _as_one(graphs: Sequence[Graph]) -> Graph:
    """With all of a pipeline's ops."""
    return replace(graphs[0], nodes=[node for graph in graphs for node in graph.nodes])


def _request(
    given: Mapping[str, Any], predictor: object, options: PredictOptions, threads: int | None
) -> "Request | None":
    if "device" not in given:
        for name in given:
            raise UsageError(f"--{name}", "it is for measuring, and no device is given", "Name a device, such as local")
        return None
    from edgemeter.measuring.request import Request

    if predictor is not None or options.costs:
        raise UsageError("--device", "it measures, so it takes no predictor or op costs", "Give one or the other")
    return Request(threads=threads or 1, input_shapes=options.shapes, signature=options.signature, **given)


def _predicted(graphs: Sequence[Graph], old: Prediction, now: Prediction, limit: float | None) -> Comparison:
    matches = paired(old.kernels, now.kernels)
    return _comparison(graphs, old, now, predicted_reach(old, now, matches), matches, 0.0, limit)


def _share(given: float | str | None) -> float | None:
    if isinstance(given, str):
        found = re.fullmatch(r"\+?([0-9]+(?:[.,][0-9]*)?|\.[0-9]+) *(%?)", given.strip())
        share = float(found[1].replace(",", ".")) / (100 if found[2] else 1) if found else math.nan
    else:
        share = given or 0.0
    if not 0 <= share < (1e6 if str(given).strip().endswith("%") else 1):
        raise UsageError("--max-slower", f"{given} is not a fraction", "Write it as 10%, or as 0.1")
    return None if given is None else float(share)


def _measured(
    models: Sequence[Model], request: "Request", limit: float | None, on_progress: Callable[[float], None] | None
) -> Comparison:
    from edgemeter.measuring.request import measure_request

    graphs, request = list(map(request.graph, models)), _for_a_round(request)

    def measure(order: Sequence[int], is_first: bool) -> Sequence[Measurement | EdgemeterError]:
        own = replace(request, profile=is_first and not graphs[0].decoder)
        return measure_request([graphs[side] for side in order], own)

    rounds = _rounds(measure, limit, on_progress)
    old, now = (min(each, key=_latency) for each in rounds)
    matches = paired(*(_profiled(graph, each[0]) for graph, each in zip(graphs, rounds, strict=True)))
    reach = noise(old, now, same_setup=False)
    return _comparison(graphs, old, now, reach, matches, _PROFILE_NOISE * _latency(old), limit)


def _for_a_round(request: "Request") -> "Request":
    return replace(request, duration=seconds(request.duration, "--duration") / _ROUNDS)


def _rounds(
    measure: Callable[[Sequence[int], bool], Sequence[Measurement | EdgemeterError]],
    limit: float | None,
    on_progress: Callable[[float], None] | None,
) -> list[list[Measurement]]:
    """Each side counts at its fastest round. A miss of the limit is believed only when more rounds confirm it."""
    rounds = [list[Measurement](), list[Measurement]()]
    for number in range(_MOST_ROUNDS):
        order = (1, 0) if number % 2 else (0, 1)
        for side, found in zip(order, measure(order, not number), strict=True):
            if isinstance(found, EdgemeterError):
                raise found
            rounds[side].append(found)
        old, now = (min(each, key=_latency) for each in rounds)
        if on_progress:
            on_progress(min((number + 1) / _ROUNDS, 1))
        latest = [_latency(each[-1]) for each in rounds]
        is_repeated = abs(math.log(latest[1] / latest[0] * _latency(old) / _latency(now))) < 0.05
        is_missed = limit is not None and _latency(now) / _latency(old) > 1 + limit
        if number + 1 >= _ROUNDS + 2 * is_missed and is_repeated:
            break
    return rounds


def _latency(found: Prediction | Measurement) -> float:
    return found.latency_ms or math.inf


def _profiled(graph: Graph, found: Measurement) -> list[KernelCost]:
    """A runtime names a layer for the op or the tensor that it came from, if for anything."""
    nodes = {name: node for node in graph.nodes for name in (*(tensor.name for tensor in node.outputs), node.name)}
    scale = _latency(found) / (sum(layer.latency_ms for layer in found.layers) or 1)
    kernels = []
    for layer in found.layers:
        node = nodes.get(layer.name.removesuffix("_nchwc"))
        name, module, shape = (node.name, node.module, node.outputs[0].shape) if node else (layer.name, "", None)
        kernels.append(KernelCost(name, op_type(layer), scale * layer.latency_ms, (), module, shape))
    return kernels


def _comparison(
    graphs: Sequence[Graph],
    old: Prediction | Measurement,
    now: Prediction | Measurement,
    reach: float,
    matches: Sequence[Match],
    floor_ms: float,
    limit: float | None,
) -> Comparison:
    ratio = _latency(now) / _latency(old)
    changes = changes_in(matches, floor_ms)
    doubts = differing(graphs, old, now, has_changes=bool(changes))
    worst = worst_ratio(old, now)
    low = 1 / worst_ratio(now, old) / math.exp(reach)
    high = worst * math.exp(reach)
    verdict = direction_of(ratio, low, high)
    judgement = None if limit is None else judge_change(limit, ratio, worst, doubts)
    shared = [text for text in old.warnings if text in now.warnings]
    sides = ("base", old), ("new", now)
    warnings = [*shared, *(f"{side}: {text}" for side, each in sides for text in each.warnings if text not in shared)]
    if unbounded := of_kind("unbounded", doubts):
        verdict = "slower" if verdict == "slower" else "unsure"
        warnings += [] if judgement else [unbounded[0].message]
    if judgement and judgement.verdict != "unproven" and low < 1 + (limit or 0) < high:
        warnings.append(f"the limit of {limit:+.0%} lies inside the interval, so the result could go either way")
    return Comparison(
        base=old.model,
        new=now.model,
        base_ms=_latency(old),
        new_ms=_latency(now),
        ratio=ratio,
        ratio_low=min(low, ratio),
        ratio_high=high,
        verdict=verdict,
        changes=tuple(changes),
        unchanged=len(matches) - sum(change.kernels for change in changes),
        setup=now.setup,
        predictor=getattr(now, "predictor", None),
        max_slower=limit,
        passed=judgement and judgement.verdict not in MISSED,
        passed_reason=judgement and judgement.verdict_reason,
        doubts=tuple(doubts),
        warnings=tuple(warnings),
    )
