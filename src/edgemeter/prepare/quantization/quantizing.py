"""Quantizing a TFLite or ONNX model, and checking every signature of the result against the original."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec

from edgemeter.graph.model import Graph
from edgemeter.prepare.checking import FailedCheck
from edgemeter.prepare.quantization import remarks, requirements
from edgemeter.prepare.quantization.agreement import task_of
from edgemeter.prepare.quantization.judging import Judge
from edgemeter.prepare.quantization.labels import Labels
from edgemeter.prepare.quantization.layers import layers_of
from edgemeter.prepare.quantization.quantizer import Work
from edgemeter.prepare.quantization.search import Aim, Point, Search
from edgemeter.prepare.quantization.steps import STATIC, Choice, named_steps
from edgemeter.prepare.quantization.workbench import Workbench
from edgemeter.prepare.resources import shortage
from edgemeter.prepare.samples import Feeding
from edgemeter.prepare.skipping import as_options, culprits, skipped_nodes
from edgemeter.prepare.sources import Source
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.results.preparation import LayerError, Share

_FINER = {"int4": ("dynamic", "fp16"), "fp16": (), "weights": ("fp16",), "dynamic": ("weights", "fp16")}
_TRIED = ("error", "average", "percentile")  # ways to calibrate, where the user names none
_LEAST_TO_CLIP = 8  # samples that calibrate. Fewer leave the ranges too narrow already
_LEAST_GAIN = 1.05  # by which a repair must divide a layer's noise
_LEAST_GAIN_ON_NOISE = 16.0  # random inputs show only the grossest imbalance
_UNTIMED = Aim(lambda graphs, rough: [None] * len(graphs), lambda graph: {})


class QuantizeOptions(NamedTuple):
    """What is left at None is chosen for the model."""

    kind: str
    tolerance: float
    skip: Sequence[str] = ()
    weight_bits: int | None = None
    calibration: str | None = None
    min_agreement: float | None = None
    task: str | None = None
    steps: Mapping[str, str] = {}  # by a pattern of ops
    repair: bool = True
    labels: Labels | None = None


class Quantized(NamedTuple):
    chosen: Point | None  # None: no point agrees and pays
    points: Sequence[Point]
    float_ms: float | None
    float_accuracy: Share | None
    calibration: str  # of the points that are int8
    layer_errors: tuple[LayerError, ...] = ()
    refusal: str = ""  # why none was chosen


def quantize(
    source: Source,
    before: Graph,
    feeding: Feeding,
    options: QuantizeOptions,
    aim: Aim = _UNTIMED,
    on_progress: Callable[[float], None] = lambda share: None,
) -> Quantized:
    """If the check fails, the error names ops that make it pass when they are left in float."""
    requirements.check_float(before, options.kind)
    task = options.task or ("classifier" if options.labels is not None else task_of(before))
    judge = Judge(
        source, before, feeding, task, calibrates=options.kind in STATIC, searches=bool(options.min_agreement)
    )
    # The other ways clip in every layer, which would leave a search no way to a high agreement.
    calibration = options.calibration or (_TRIED[0] if options.min_agreement and options.kind == "int8" else None)
    job = _Job(judge, options, options.skip, calibration)
    if options.min_agreement:
        used, held_out = judge.split
        requirements.check_enough_samples(before, task, options.min_agreement, used, held_out[: judge.most])
    judge.read_labels(options.labels)
    judge.run_original()
    if options.min_agreement and judge.obstacle:
        raise EdgemeterError(source.name, f"no agreement can be measured: {judge.obstacle}", "Check --data")
    on_progress(0.1)
    try:
        first = job.attempt(math.inf if options.min_agreement else options.tolerance)
    except FailedCheck as error:
        raise shortage(source.name, error) or job.blamed(error) from error
    job.check_quantized(first)
    search = Search(job.bench, judge, job.layers, aim, options.min_agreement or 0, options.tolerance)
    search.points = [first]
    if options.min_agreement:
        on_progress(0.3)
        search.run(lambda share: on_progress(0.4 + 0.5 * share))
    on_progress(0.9)
    if not options.min_agreement and judge.references[0].loads:
        search.time([first], rough=False)
    chosen = search.settle() if options.min_agreement else search.points[0]
    originals = judge.references[0].results
    found = Quantized(chosen, search.points, search.float_ms, judge.accuracy(originals), job.bench.calibration)
    source.warnings += remarks.on_labels(judge.labelled(originals))
    if chosen is None:
        return found._replace(refusal=_refusal(search))
    errors = search.layer_errors(chosen.choice)
    job.remark_on(chosen)
    check = msgspec.structs.replace(chosen.judged.check, tolerance=options.tolerance)
    return found._replace(
        chosen=chosen._replace(judged=chosen.judged._replace(check=check)),
        layer_errors=errors,
    )


def _refusal(search: Search) -> str:
    wanted = f"{100 * search.wanted:g}%"
    if agreeing := list(filter(search.agrees, search.points)):
        nearest = min(agreeing, key=lambda each: each.latency_ms or 0)
        how = " and ".join(search.shortfalls_of(nearest))
        return f"no form that agrees on {wanted} pays: {nearest.choice} agrees, but {how}"
    most = max(each.judged.least_agreement or 0 for each in search.points)
    reached = f"the best reaches {math.floor(1000 * most) / 1000:.1%}, once near ties and the calibration samples count"
    return f"no quantized form is sure to agree on {wanted}: {reached}"


class _Job:
    """The model at the kind that was asked for, with one set of ops skipped."""

    def __init__(self, judge: Judge, options: QuantizeOptions, skip: Sequence[str], calibration: str | None) -> None:
        self.judge = judge
        self.source = judge.source
        self.options = options
        self.calibration = calibration
        self.nodes = [node for graph in judge.graphs for node in graph.walk()]
        self.skipped = skipped_nodes(self.source.name, self.nodes, skip)
        self.layers = layers_of(judge.graphs, set(self.skipped))
        self.choice = Choice(options.kind, named_steps(self.source.name, self.nodes, self.layers, options.steps))

    @cached_property
    def bench(self) -> Workbench:
        judge, options = self.judge, self.options
        samples = [judge.split[0], *judge.samples[1:]]
        work = Work(
            judge.graphs, samples, self.skipped, options.kind, options.weight_bits, judge.read, self.source.notes
        )
        least_gain = _LEAST_GAIN if judge.feeding.data is not None else _LEAST_GAIN_ON_NOISE * judge.calibrates
        is_repaired = options.repair and options.kind not in ("fp16", "int4") and not judge.obstacle
        return Workbench(work, least_gain if is_repaired and least_gain else None, self.calibration or "minmax")

    def _choose_calibration(self) -> None:
        """Clipping rare values helps some models and ruins others, so real samples decide."""
        candidates = []
        for method in _TRIED:
            self.bench.calibration = method
            candidates.append(self.bench.write(Choice("int8")))
        errors = self.judge.errors(candidates)
        self.bench.calibration = _TRIED[errors.index(min(errors))]

    def attempt(self, tolerance: float) -> Point:
        """Raises FailedCheck, also when the quantizer itself fails."""
        can_clip = self.judge.is_split and len(self.judge.split[0]) >= _LEAST_TO_CLIP
        if self.options.kind == "int8" and not self.calibration and can_clip:
            self._choose_calibration()
        graph = self.bench.write(self.choice)
        return Point(self.choice, graph, self.judge.judge(graph, tolerance, steers=bool(self.options.min_agreement)))

    def _float_weights(self, point: Point) -> Counter[str]:
        return self.bench.quantizer.float_weights(Path(point.graph.files()[0]).read_bytes())

    def check_quantized(self, point: Point, skipped_by_user: "_Job | None" = None) -> None:
        asked = skipped_by_user or self
        in_float = [node for layer, step in asked.choice.steps.items() if step == "float" for node in layer.nodes]
        left = self._float_weights(point).total()
        before = self.judge.graphs[0]
        requirements.check_quantized(before, point.graph, self.options.kind, left, [*asked.skipped, *in_float])

    def blamed(self, error: FailedCheck) -> EdgemeterError:
        """Quantizes again with other ops in float, until it is known which ones matter."""
        judge, options = self.judge, self.options
        calibration = self.bench.calibration

        def passes(patterns: list[str], tolerance: float) -> bool:
            with suppress(EdgemeterError), self.source.trial():
                other = _Job(judge, options, [*options.skip, *patterns], calibration)
                point = other.attempt(tolerance)
                if tolerance == options.tolerance:
                    other.check_quantized(point, self)
                return True
            return False

        patterns = None
        if options.tolerance and not judge.obstacle:
            spared = set(self.skipped)
            candidates = [node for node in self.nodes if node not in spared and node.outputs]
            # With room to spare, so that the advice gives a good model and not one that scrapes through.
            patterns = culprits(candidates, lambda each: passes(each, options.tolerance / 2))
        if patterns and not passes(patterns, options.tolerance):
            patterns = None
        can_search = judge.feeding.data is not None and not options.min_agreement
        finer = " or ".join(f"--to {kind}" for kind in _FINER.get(options.kind, _FINER["int4"]))
        fixes = [
            f"add `{as_options(patterns)}` to leave the ops that cause this in float" if patterns else "",
            "calibrate with --data" if judge.calibrates and judge.feeding.is_generated else "",
            "let --min-agreement 0.98 choose each layer's step" if can_search else "",
            f"try {finer}" if finer else "",
        ]
        fix = ", or ".join(filter(None, fixes)) or "keep it in float32"
        return EdgemeterError(self.source.name, error.cause, f"Nothing was written; {fix}")

    def remark_on(self, point: Point) -> None:
        before = self.judge.graphs[0]
        source = self.source
        is_real = self.judge.feeding.data is not None and not self.options.min_agreement
        source.warnings += point.judged.warnings
        source.warnings += remarks.on_agreement(point.judged.check.agreement if is_real else None)
        left = Counter[str]() if "float" in point.choice.steps.values() else self._float_weights(point)
        source.warnings += remarks.on_size(before, requirements.size_of(point.graph), left, bool(self.skipped))
        source.notes += remarks.on_repairs(self.bench.repaired.equalized if self.bench.least_gain else 0)
        source.notes += remarks.on_result(before, point.graph, point.choice.kind, self.nodes, len(self.skipped))
