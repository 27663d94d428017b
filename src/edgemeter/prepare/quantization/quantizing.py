"""Quantizing a TFLite or ONNX model, and checking every signature of the result against the original."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from edgemeter.formats.extras import quietly
from edgemeter.formats.input_shapes import SharedShapes
from edgemeter.graph.model import Graph, Node
from edgemeter.prepare.checking import MAX_CHECKED, FailedCheck, Reference, Sample
from edgemeter.prepare.converting import read_result
from edgemeter.prepare.quantization import remarks, requirements
from edgemeter.prepare.quantization.agreement import agreement, relative_error, task_of
from edgemeter.prepare.quantization.calibration import METHODS
from edgemeter.prepare.quantization.quantizer import Quantizer, Recipe, quantizer_of
from edgemeter.prepare.quantization.sensitivity import Layer, Suspect, cost_of, fewest, layers_of, suspects
from edgemeter.prepare.resources import shortage
from edgemeter.prepare.running import check_file, reference_of, slots_of
from edgemeter.prepare.samples import Feeding, calibration_samples, gather
from edgemeter.prepare.skipping import as_options, culprits, skipped_nodes
from edgemeter.prepare.sources import Source
from edgemeter.records.errors import EdgemeterError, brief
from edgemeter.records.results.preparation import Check, LayerError
from edgemeter.runtimes.loading import load_graph

KINDS = ("int8", "fp16", "dynamic", "int4")

_COARSEST_FIRST = ("int4", "int8", "dynamic", "fp16")
_LEAST_TO_SPLIT = 8  # samples, for some to be held out
_MOST_VALUES = 1 << 25  # of the outputs that are compared


class QuantizeOptions(NamedTuple):
    """What is left at None is chosen for the model."""

    kind: str
    tolerance: float
    skip: Sequence[str] = ()
    weight_bits: int | None = None
    calibration: str | None = None
    min_agreement: float | None = None
    task: str | None = None


class Quantized(NamedTuple):
    data: bytes
    graph: Graph  # of the signature that was asked for
    check: Check
    original_loads: bool = True
    calibration: str | None = None
    layer_errors: tuple[LayerError, ...] = ()


def is_quantized(graph: Graph) -> bool:
    return any(
        tensor.constant and tensor.dtype in ("int8", "uint8", "int4") and tensor.size > 16
        for node in graph.walk()
        for tensor in node.inputs
    )


def refuse_unless_float(graph: Graph, kind: str) -> None:
    weights = [tensor for node in graph.walk() for tensor in node.inputs if tensor.constant and tensor.size > 16]
    halves, floats = (sum(t.size for t in weights if t.dtype == dtype) for dtype in ("float16", "float32"))
    if is_quantized(graph) or (halves > floats and (kind == "fp16" or not quantizer_of(graph).takes_float16)):
        raise EdgemeterError(graph.name, "it is quantized already", "Start from the float32 model")
    if any(tensor.sparse for tensor in weights):
        raise EdgemeterError(
            graph.name, "its weights are sparse, which no quantizer takes", "Start from the dense model"
        )


def quantize(
    source: Source,
    before: Graph,
    feeding: Feeding,
    options: QuantizeOptions,
    times_ms: Callable[[], Mapping[str, float]] = dict,
) -> Quantized:
    """If the check fails, the error names ops that make it pass when they are left in float.

    `times_ms` gives the predicted time of each op, by its name.
    """
    refuse_unless_float(before, options.kind)
    job = _Job(source, before, feeding, options)
    skipped = skipped_nodes(source.name, job.nodes, options.skip)
    warnings: list[str] = []
    if options.min_agreement:
        used, held_out = job.split
        requirements.check_enough_samples(before, job.task, options.min_agreement, used, held_out[: job.most])
    try:
        job.choose_calibration(skipped)
        found = job.attempt(skipped, math.inf if options.min_agreement else options.tolerance, warnings)
    except FailedCheck as error:
        raise shortage(source.name, error) or job.blamed(error, options.skip, options.tolerance) from error
    job.check_quantized(found, skipped)
    if options.min_agreement and not job.is_enough(found):
        found, skipped, warnings = job.search(found, skipped, times_ms())
    source.warnings += warnings
    job.remark_on(found, skipped)
    return found._replace(
        check=msgspec.structs.replace(found.check, tolerance=options.tolerance),
        original_loads=job.references[0].loads,
        calibration=job.calibration if job.kind == "int8" else None,
    )


class _Job:
    def __init__(self, source: Source, before: Graph, feeding: Feeding, options: QuantizeOptions) -> None:
        self.source = source
        self.options = options
        self.kind = options.kind
        self.calibration = options.calibration or "minmax"
        self.task = options.task or task_of(before)
        self.graphs = [
            before,
            *(self._signature(before, name, feeding) for name in before.signatures if name != before.signature),
        ]
        self.nodes = [node for graph in self.graphs for node in graph.walk()]
        self.feeding = replace(feeding, shapes={})  # they are the Graphs' by now

    def _signature(self, main: Graph, name: str, feeding: Feeding) -> Graph:
        try:
            return replace(load_graph(main.files()[0], SharedShapes(feeding.shapes), name), name=main.name)
        except EdgemeterError as error:
            raise EdgemeterError(main.name, f"in its signature {name}: {error.cause}", error.fix) from error

    @cached_property
    def samples(self) -> list[list[Sample]]:
        source = self.source
        slots = slots_of(self.graphs[0])
        if self.kind == "int8":
            return [calibration_samples(source, slots, self.feeding), *map(self._other_samples, self.graphs[1:])]
        own = gather(source.name, slots, self.feeding, source.notes, MAX_CHECKED)
        return [own, *map(self._other_samples, self.graphs[1:])]

    def _other_samples(self, graph: Graph) -> list[Sample]:
        """The user's, if they fit this signature too."""
        with suppress(EdgemeterError):
            return gather(graph.name, slots_of(graph), self.feeding, [], MAX_CHECKED)
        if self.kind == "int8":
            self.source.warnings.append(
                f"the samples do not fit the signature {graph.signature}, which was calibrated on random data"
            )
        return gather(graph.name, slots_of(graph), Feeding(), [], MAX_CHECKED)

    @cached_property
    def split(self) -> tuple[list[Sample], list[Sample]]:
        """The main signature's samples that calibrate and steer, and those that only check. Too few serve for both."""
        samples = self.samples[0]
        step = 2 if self.options.min_agreement else 3
        if self.feeding.data is None or len(samples) < _LEAST_TO_SPLIT or not (self.kind == "int8" or step == 2):
            return samples, samples
        return [each for i, each in enumerate(samples) if i % step != 1], samples[1::step]

    @cached_property
    def most(self) -> int:
        """Of the user's samples, as many are compared as fit in memory."""
        size = sum(tensor.size for tensor in self.graphs[0].outputs if tensor.shape is not None)
        return max(_MOST_VALUES // (size or 1), MAX_CHECKED) if self.feeding.data is not None else MAX_CHECKED

    @cached_property
    def steering(self) -> Reference:
        return reference_of(self.graphs[0], self.split[0], self.most if self.options.min_agreement else 2 * MAX_CHECKED)

    @cached_property
    def references(self) -> list[Reference]:
        found = [
            reference_of(self.graphs[0], self.split[1], self.most),
            *map(reference_of, self.graphs[1:], self.samples[1:]),
        ]
        for graph, reference in zip(self.graphs[1:], found[1:], strict=True):
            reference.outputs = [f"{name} of the signature {graph.signature}" for name in reference.outputs]
            reference.obstacle = reference.obstacle and f"in the signature {graph.signature}, {reference.obstacle}"
        if self.kind == "int8" and (obstacle := next(filter(None, (each.obstacle for each in found)), None)):
            fix = "Give inputs that it runs on with --data, or use --to dynamic, which needs no run"
            raise EdgemeterError(self.source.name, f"it cannot be calibrated: {obstacle}", fix)
        return found

    @cached_property
    def quantizer(self) -> Quantizer:
        recipe = Recipe(self.kind, self.options.weight_bits)
        return quantizer_of(self.graphs[0])(self.graphs, recipe, [self.split[0], *self.samples[1:]], self.source.notes)

    def choose_calibration(self, skipped: list[Node]) -> None:
        """Clipping rare values helps some models and ruins others, so real samples decide."""
        if self.kind != "int8" or self.options.calibration or self.split[0] is self.split[1] or not self.references:
            return
        errors = {}
        # "average" clips in every layer, which would leave a search no way to a high agreement.
        for method in METHODS[: 2 if self.options.min_agreement else 3]:
            self.calibration = method
            errors[method] = relative_error(self.steering.results, self._outputs(skipped, (), self.steering))
        self.calibration = min(errors, key=errors.__getitem__)

    def _outputs(self, skipped: list[Node], layers: Sequence[Node], reference: Reference) -> list[Sample]:
        with self.source.trial():
            return self._checked(self._data(skipped, layers), self.graphs[0], reference, math.inf, [])[2]

    def check_quantized(self, found: Quantized, skipped: list[Node]) -> None:
        left = self.quantizer.float_weights(found.data).total()
        requirements.check_quantized(self.graphs[0], found.graph, self.kind, left, skipped)

    def is_enough(self, found: Quantized) -> bool:
        check = found.check
        wanted = self.options.min_agreement or 0
        if check.agreement is None:
            raise EdgemeterError(self.source.name, f"no agreement can be measured: {check.obstacle}", "Check --data")
        return check.agreement >= wanted and (check.scaled_difference or 0) <= self.options.tolerance

    def search(
        self, first: Quantized, skipped: list[Node], times_ms: Mapping[str, float]
    ) -> tuple[Quantized, list[Node], list[str]]:
        """The result, all the ops that it has in float, and its warnings."""
        layers = layers_of(self.graphs, set(skipped))
        steering = self.steering
        wanted = self.options.min_agreement or 0
        few = replace(
            steering, samples=steering.samples[: MAX_CHECKED // 2], results=steering.results[: MAX_CHECKED // 2]
        )

        def error_of(chosen: Sequence[Layer]) -> float:
            own = set(map(id, chosen))
            others = [node for layer in layers if id(layer) not in own for node in layer.nodes]
            with suppress(FailedCheck):
                return relative_error(few.results, self._outputs(skipped, others, few))
            return 1.0

        def passes(chosen: Sequence[Suspect]) -> bool:
            with suppress(FailedCheck), self.source.trial():
                found = self.attempt(skipped, math.inf, [], [node for each in chosen for node in each.nodes])
                if self.is_enough(found):
                    outputs = self._checked(found.data, self.graphs[0], steering, math.inf, [])[2]
                    return agreement(self.task, steering.results, outputs) >= wanted
            return False

        ranked = suspects(layers, error_of, cost := cost_of(layers, times_ms))
        chosen = fewest(ranked, cost, passes)
        kept = [node for each in chosen or () for node in each.nodes]
        warnings: list[str] = []
        if chosen is None or not requirements.is_mostly_quantized([x for layer in layers for x in layer.nodes], kept):
            how = "in float" if chosen is None else "with most of it in float"
            cause = f"it agrees with its float form on {first.check.agreement:.1%}, and reaches {wanted:.1%} only {how}"
            fix = f"Nothing was written; lower --min-agreement{self._finer(', or try ')}"
            raise EdgemeterError(self.source.name, cause, fix)
        errors = tuple(_layer_error(each, any(each is other for other in chosen)) for each in ranked)
        return (
            self.attempt(skipped, self.options.tolerance, warnings, kept)._replace(layer_errors=errors),
            skipped + kept,
            warnings,
        )

    def _data(self, skipped: list[Node], layers: Sequence[Node]) -> bytes:
        source = self.source
        try:
            with quietly():
                return self.quantizer.quantize(skipped, layers, self.calibration)
        except EdgemeterError:
            raise
        except Exception as error:  # both raise what they meet
            cause = f"the quantizer failed ({brief(str(error) or type(error).__name__, 200)})"
            raise shortage(source.name, error) or FailedCheck(source.name, cause, "Try another --to") from error

    def _checked(
        self, data: bytes, graph: Graph, reference: Reference, tolerance: float, warnings: list[str]
    ) -> tuple[Graph, Check, list[Sample]]:
        shapes = {tensor.name: tensor.dims for tensor in graph.inputs}
        outputs: list[Sample] = []
        try:
            after = read_result(self.source, graph.format, data, shapes, graph.signature)
        except EdgemeterError as error:  # the original was read at these shapes
            raise FailedCheck(self.source.name, f"in the result, {error.cause}", "Try another --to") from error
        return after, check_file(reference, after, tolerance, warnings, outputs), outputs

    def attempt(
        self, skipped: list[Node], tolerance: float, warnings: list[str], layers: Sequence[Node] = ()
    ) -> Quantized:
        """Raises FailedCheck, also when the quantizer itself fails."""
        references = self.references
        data = self._data(skipped, layers)
        results = [
            self._checked(data, *pair, tolerance, warnings) for pair in zip(self.graphs, references, strict=True)
        ]
        checks = [check for _, check, _ in results]
        after, _, outputs = results[0]
        figures: dict[str, Any] = {"samples": sum(check.samples for check in checks)}
        if outputs:
            is_held_out = self.kind != "int8" or self.split[0] is not self.split[1]
            figures |= {
                "task": self.task,
                "agreement": agreement(self.task, references[0].results, outputs),
                "held_out": is_held_out,
            }
        worst = max(checks, key=lambda check: check.scaled_difference or 0)
        return Quantized(data, after, msgspec.structs.replace(worst, **figures))

    def blamed(self, error: FailedCheck, skip: Sequence[str], tolerance: float) -> EdgemeterError:
        """Quantizes again with other ops in float, until it is known which ones matter."""
        name = self.source.name

        def passes(patterns: list[str]) -> bool:
            try:  # with room to spare, so that the advice gives a good model and not one that scrapes through
                with self.source.trial():
                    self.attempt(skipped_nodes(name, self.nodes, [*skip, *patterns]), tolerance / 2, [])
            except FailedCheck:
                return False
            return True

        def is_worth_it(patterns: list[str]) -> bool:
            with suppress(EdgemeterError), self.source.trial():
                found = self.attempt(skipped_nodes(name, self.nodes, [*skip, *patterns]), tolerance, [])
                self.check_quantized(found, skipped_nodes(name, self.nodes, skip))
                return True
            return False

        patterns = None
        if tolerance and not any(each.obstacle for each in self.references):
            spared = set(skipped_nodes(name, self.nodes, skip))
            patterns = culprits([node for node in self.nodes if node not in spared and node.outputs], passes)
        if patterns and not is_worth_it(patterns):
            patterns = None
        is_noise = self.kind == "int8" and self.feeding.is_generated
        can_search = self.feeding.data is not None and not self.options.min_agreement
        fixes = [
            f"add `{as_options(patterns)}` to leave the ops that cause this in float" if patterns else "",
            "calibrate with --data" if is_noise else "",
            "let --min-agreement 0.98 choose the layers to leave in float" if can_search else "",
            self._finer("try "),
        ]
        fix = ", or ".join(filter(None, fixes)) or "keep it in float32"
        return EdgemeterError(name, error.cause, f"Nothing was written; {fix}")

    def _finer(self, lead: str) -> str:
        """The options that lose less, after `lead`. Empty if there are none."""
        kinds = _COARSEST_FIRST[_COARSEST_FIRST.index(self.kind) + 1 :][-2:]
        return lead + " or ".join(f"--to {kind}" for kind in kinds) if kinds else ""

    def remark_on(self, found: Quantized, skipped: list[Node]) -> None:
        before = self.graphs[0]
        source = self.source
        agreed = found.check.agreement
        is_real = self.feeding.data is not None and not self.options.min_agreement
        source.warnings += remarks.on_agreement(agreed if is_real else None)
        left = Counter[str]() if found.layer_errors else self.quantizer.float_weights(found.data)
        source.warnings += remarks.on_size(before, len(found.data), left, bool(skipped))
        source.notes += remarks.on_result(before, found.graph, self.kind, self.nodes, len(skipped))


def _layer_error(suspect: Suspect, in_float: bool) -> LayerError:
    first, last = (each.nodes[0].module or each.name for each in (suspect.layers[0], suspect.layers[-1]))
    name = first if len(suspect.layers) == 1 else f"{first} to {last}"
    op = suspect.layers[0].nodes[0].source_op
    return LayerError(name=name, op=op, layers=len(suspect.layers), error=suspect.error, in_float=in_float)
