"""Quantizing a TFLite or ONNX model, and checking every signature of the result against the original."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import msgspec

from edgemeter.formats.extras import quietly
from edgemeter.formats.input_shapes import SharedShapes
from edgemeter.graph.model import Graph, Node
from edgemeter.graph.ops import Op
from edgemeter.prepare.checking import MAX_CHECKED, FailedCheck, Reference, Sample
from edgemeter.prepare.converting import read_result
from edgemeter.prepare.onnx_quantizer import OnnxQuantizer
from edgemeter.prepare.resources import shortage
from edgemeter.prepare.running import check_file, reference_of, slots_of
from edgemeter.prepare.samples import Feeding, calibration_samples, gather
from edgemeter.prepare.skipping import as_options, culprits, skipped_nodes
from edgemeter.prepare.sources import Source
from edgemeter.prepare.tflite_quantizer import TfliteQuantizer
from edgemeter.records.errors import EdgemeterError, brief, some
from edgemeter.records.preparation import Check
from edgemeter.runtimes.loading import load_graph

KINDS = ("int8", "fp16", "dynamic")

_QUANTIZERS: dict[str, type[TfliteQuantizer | OnnxQuantizer]] = {"tflite": TfliteQuantizer, "onnx": OnnxQuantizer}
_WORTH_NAMING = 1024  # weights that stay in float


class Quantized(NamedTuple):
    data: bytes
    graph: Graph  # of the signature that was asked for
    check: Check
    original_loads: bool = True


def is_quantized(graph: Graph) -> bool:
    return any(
        tensor.constant and tensor.dtype in ("int8", "uint8", "int4") and tensor.size > 16
        for node in graph.walk()
        for tensor in node.inputs
    )


def refuse_unless_float(graph: Graph, kind: str) -> None:
    weights = [tensor for node in graph.walk() for tensor in node.inputs if tensor.constant and tensor.size > 16]
    halves, floats = (sum(t.size for t in weights if t.dtype == dtype) for dtype in ("float16", "float32"))
    if is_quantized(graph) or (halves > floats and (kind == "fp16" or graph.format != "tflite")):
        raise EdgemeterError(graph.name, "it is quantized already", "Start from the float32 model")
    if any(tensor.sparse for tensor in weights):
        raise EdgemeterError(
            graph.name, "its weights are sparse, which no quantizer takes", "Start from the dense model"
        )


def quantize(
    source: Source, before: Graph, kind: str, feeding: Feeding, skip: Sequence[str], tolerance: float
) -> Quantized:
    """If the check fails, the error names ops that make it pass when they are left in float."""
    refuse_unless_float(before, kind)
    job = _Job(source, before, kind, feeding)
    skipped = skipped_nodes(source.name, job.nodes, skip)
    try:
        found = job.attempt(skipped, tolerance, source.warnings)
    except FailedCheck as error:
        raise shortage(source.name, error) or job.blamed(error, skip, tolerance) from error
    source.notes += job.remarks(found, skipped)
    return found._replace(original_loads=job.references[0].loads)


class _Job:
    def __init__(self, source: Source, before: Graph, kind: str, feeding: Feeding) -> None:
        self.source, self.kind = source, kind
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
        source, slots = self.source, slots_of(self.graphs[0])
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
    def references(self) -> list[Reference]:
        found = list(map(reference_of, self.graphs, self.samples))
        for graph, reference in zip(self.graphs[1:], found[1:], strict=True):
            reference.outputs = [f"{name} of the signature {graph.signature}" for name in reference.outputs]
            reference.obstacle = reference.obstacle and f"in the signature {graph.signature}, {reference.obstacle}"
        if self.kind == "int8" and (obstacle := next(filter(None, (each.obstacle for each in found)), None)):
            fix = "Give inputs that it runs on with --data, or use --to dynamic, which needs no run"
            raise EdgemeterError(self.source.name, f"it cannot be calibrated: {obstacle}", fix)
        return found

    @cached_property
    def quantizer(self) -> TfliteQuantizer | OnnxQuantizer:
        return _QUANTIZERS[self.graphs[0].format](self.graphs, self.kind, self.samples)

    def attempt(self, skipped: list[Node], tolerance: float, warnings: list[str]) -> Quantized:
        """Raises FailedCheck, also when the quantizer itself fails."""
        source, references, results = self.source, self.references, []
        try:
            with quietly():
                data = self.quantizer.quantize(skipped)
        except EdgemeterError:
            raise
        except Exception as error:  # both raise what they meet
            cause = f"the quantizer failed ({brief(str(error) or type(error).__name__, 200)})"
            raise shortage(source.name, error) or FailedCheck(source.name, cause, "Try another --to") from error
        for graph, reference in zip(self.graphs, references, strict=True):
            shapes = {tensor.name: tensor.dims for tensor in graph.inputs}
            try:
                after = read_result(source, graph.format, data, shapes, graph.signature)
            except EdgemeterError as error:  # the original was read at these shapes
                raise FailedCheck(source.name, f"in the result, {error.cause}", "Try another --to") from error
            results.append((after, check_file(reference, after, tolerance, warnings)))
        checks = [check for _, check in results]
        worst = max(checks, key=lambda check: check.scaled_difference or 0)
        return Quantized(data, results[0][0], msgspec.structs.replace(worst, samples=sum(c.samples for c in checks)))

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

        patterns = None
        if tolerance and not any(each.obstacle for each in self.references):
            spared = set(skipped_nodes(name, self.nodes, skip))
            patterns = culprits([node for node in self.nodes if node not in spared and node.outputs], passes)
        is_noise = self.kind == "int8" and self.feeding.is_generated
        other = " or ".join(
            f"--to {kind}" for kind in ("dynamic", "fp16")[("int8", "dynamic", "fp16").index(self.kind) :]
        )
        fix = f"try {other}" if other else "keep it in float32"
        if patterns:
            fix = f"add `{as_options(patterns)}` to leave the ops that cause this in float"
        return EdgemeterError(
            name, error.cause, f"Nothing was written; {fix}{', or calibrate with --data' if is_noise else ''}"
        )

    def remarks(self, found: Quantized, skipped: list[Node]) -> list[str]:
        before, notes = self.graphs[0], []
        if skipped:
            notes.append(f"{len(skipped)} op{'s' if len(skipped) > 1 else ''} left in float")
        left = self.quantizer.float_weights(found.data)
        if left.total() >= _WORTH_NAMING:
            where = some([f"{op} ({count:,})" for op, count in left.most_common()])
            why = "were skipped or are" if skipped else "are"
            self.source.warnings.append(
                f"{left.total():,} weights were left in float32, because their ops {why} of a kind that the quantizer "
                f"does not take: {where}"
            )
        elif len(found.data) >= 0.95 * sum(map(os.path.getsize, before.files())):
            self.source.warnings.append("the result is no smaller: the quantizer found few weights that it could take")
        if (
            self.kind == "int8"
            and before.format == "tflite"
            and any(node.op in (Op.IF, Op.LOOP) for node in self.nodes)
        ):
            notes.append(
                "inside branches and loops only the weights are int8, since the calibrator does not enter them"
            )
        ends = zip(before.inputs + before.outputs, found.graph.inputs + found.graph.outputs, strict=True)
        if any(old.dtype != new.dtype for old, new in ends):
            notes.append("inputs or outputs are integers now: real = scale * (stored - zero point)")
        return notes
