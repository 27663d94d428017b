"""Any model that has weights to a TFLite or ONNX file in a private folder, checked against the original."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from edgemeter.formats.hub import is_named
from edgemeter.formats.input_shapes import InputShapes, SharedShapes, declared_dims, dims_of, resolve_inputs, with_dims
from edgemeter.formats.network.runnable import runnable_bytes
from edgemeter.formats.nn_meter.reader import FORMAT
from edgemeter.graph.model import Graph
from edgemeter.prepare.checking import CONVERTED, MAX_CHECKED, Reference
from edgemeter.prepare.onnx_files import serialized
from edgemeter.prepare.resources import naming_shortages
from edgemeter.prepare.running import check_file, slots_of
from edgemeter.prepare.samples import Feeding, gather
from edgemeter.prepare.sources import Source, open_source, with_weights
from edgemeter.prepare.tflite_files import load_tflite, new_signature, packed
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import StrPath
from edgemeter.records.results.preparation import Check
from edgemeter.runtimes.catalog import native_runtime
from edgemeter.runtimes.loading import Model, input_shapes_at, load_graph

if TYPE_CHECKING:
    from edgemeter.prepare.tf.document import Document

CONVERTIBLE = ("TensorFlow", "Keras", "PyTorch", "Network")


@dataclass(frozen=True, slots=True)
class Choices:
    """Which part of a model is wanted, and what to feed it."""

    feeding: Feeding = field(default_factory=Feeding)
    signature: str | None = None
    checkpoint: StrPath | None = None
    outputs: Sequence[str] = ()


class Converted(NamedTuple):
    graph: Graph  # of the new file
    check: Check


def convert(source: Source, target: str, choices: Choices, tolerance: float, *, static: bool = False) -> Converted:
    """`target` is "tflite" or "onnx". With `static`, or for TFLite, every free dimension is fixed."""
    if source.kind == "Network":
        graph = read_result(source, target, runnable_bytes(source.held, target), {})
        return Converted(graph, Check(tolerance=tolerance, obstacle="its weights are made up"))
    if source.kind == "PyTorch":
        return _from_torch(source, target, choices, tolerance)
    if source.kind in ("TensorFlow", "Keras"):
        return _from_tensorflow(source, target, choices, tolerance, static or target == "tflite")
    fix = "TensorFlow, Keras and PyTorch convert to .tflite or .onnx, and all to .json"
    raise EdgemeterError(source.name, f"there is no converter from {source.kind} to .{target}", fix)


def read_result(
    source: Source, target: str, data: bytes, shapes: dict[str, tuple[int, ...]], signature: str | None = None
) -> Graph:
    path = Path(source.scratch(f"{os.urandom(4).hex()}.{target}"))
    path.write_bytes(data)
    try:
        graph = load_graph(path, shapes, signature)
    except EdgemeterError as error:
        raise EdgemeterError(source.name, error.cause, error.fix) from error
    graph.name = source.name
    return graph


def runnable(model: Model, shapes: InputShapes, signature: str | None, formats: Sequence[str]) -> Graph:
    """The model with a file that a runtime takes: unpacked, or converted to the first of `formats` that it can be."""
    if isinstance(model, Graph) and is_named(model.name) and not model.path:
        shapes, model = with_dims(model.given, dims_of(shapes)) or {}, model.name
    if is_named(model):
        graph = runnable(with_weights(model, shapes, random_weights=True)[0], {}, signature, formats)
        graph.given = shapes
        return graph
    if isinstance(model, Graph):
        model = load_graph(model, shapes)
        if model.format == FORMAT or (model.path and native_runtime(model.format)):
            return model
        shapes, signature = SharedShapes({tensor.name: tensor.dims for tensor in model.inputs}), model.signature
    source = open_source(model)
    if source.kind == "IR" or (source.kind not in CONVERTIBLE and source.path in source.files):
        return load_graph(model, shapes, signature)
    if source.kind in CONVERTIBLE:
        with naming_shortages(source.name):
            feeding = Feeding(shapes=input_shapes_at(model, shapes, signature))
            graph = _first_that_converts(source, Choices(feeding, signature), formats)
    else:
        graph = load_graph(source.path, shapes, signature)
    graph.name, graph.origin, graph.given = source.name, source, shapes
    graph.notes += dict.fromkeys([*source.notes, *source.warnings])
    return graph


def _first_that_converts(source: Source, choices: Choices, formats: Sequence[str]) -> Graph:
    failures = []
    for target in [each for each in formats if source.kind != "PyTorch" or each == "onnx"] or formats:
        try:
            graph, check = convert(source, target, choices, CONVERTED, static=True)
        except EdgemeterError as error:
            failures.append(error)
        else:
            source.notes.append(note(source, target, check))
            return graph
    raise failures[0]


def note(source: Source, target: str, check: Check) -> str:
    if source.kind == "Network":
        return f"it was written as a .{target} file, with made-up weights"
    how = "unchecked" if check.obstacle else f"with a largest difference of {check.max_difference:.3g}"
    return f"it was converted from {source.kind} to {'TFLite' if target == 'tflite' else 'ONNX'} first, {how}"


def frozen_tensorflow(
    source: Source, choices: Choices, constants: Mapping[str, Any] | None = None
) -> tuple["Document", Reference]:
    from edgemeter.prepare.tf.document import open_document
    from edgemeter.prepare.tf.freezing import freeze

    document = open_document(source, choices.checkpoint, choices.signature, choices.feeding.shapes)
    document.choose_outputs(choices.outputs)
    return freeze(document, choices.feeding, constants)


def _from_tensorflow(source: Source, target: str, choices: Choices, tolerance: float, static: bool) -> Converted:
    from edgemeter.prepare import from_tensorflow
    from edgemeter.prepare.tf.feeds import describe

    frozen, reference = frozen_tensorflow(source, choices)
    ends = frozen.ends()
    ports = describe(frozen, ends.inputs)
    tried = dict(zip(ends.inputs, (each.shape for each in next(iter(reference.samples), ())), strict=False))
    given = _by_key(ends.inputs, choices.feeding.shapes)
    if static and (choices.feeding.data or choices.feeding.inputs):
        given = tried | given
    shapes: from_tensorflow.Shapes = {}
    for port in ports:  # one that states no rank has the rank that it ran with
        ran = None if port.name not in tried else (None,) * len(tried[port.name])
        shapes[port.name] = given.get(port.name, ran if port.shape is None else port.shape)
    if static:
        declared = {key: declared_dims(dims) for key, dims in shapes.items()}
        shapes = dict(resolve_inputs(source.name, declared, {}, source.notes, resizable=False))
    if target == "tflite":
        data = from_tensorflow.to_tflite(frozen, shapes)
        if frozen.signature:
            model = load_tflite(data)
            model.signatureDefs = [new_signature(model, frozen.signature, list(ends.inputs), list(ends.outputs))]
            data = packed(model)
    else:
        data = serialized(source.name, from_tensorflow.to_onnx(frozen, shapes))
    sizes = {key: tuple(size or 1 for size in dims or ()) for key, dims in shapes.items()} | ({} if static else tried)
    graph = read_result(source, target, data, {from_tensorflow.end_name(key): dims for key, dims in sizes.items()})
    return Converted(graph, check_file(reference, graph, tolerance, source.warnings))


def _by_key(inputs: dict[str, str], shapes: InputShapes) -> dict[str, tuple[int, ...]]:
    """Under the signature's keys, whether they were given by those, by node, or with no name."""
    names = {alias: key for key, edge in inputs.items() for alias in ("", edge, f"{edge}:0")} | {
        key: key for key in inputs
    }
    return {names[name]: tuple(shape) for name, shape in shapes.items() if name in names}


def _from_torch(source: Source, target: str, choices: Choices, tolerance: float) -> Converted:
    from edgemeter.prepare import from_torch

    program = from_torch.program_of(source, choices.feeding.shapes, choices.signature)
    shapes = {key: tuple(shape) for key, shape in choices.feeding.shapes.items()}
    if target == "onnx":
        graph = read_result(source, target, serialized(source.name, from_torch.to_onnx(source, program)), shapes)
    else:
        graph = read_result(source, target, from_torch.to_tflite(source, program, shapes), {})
    slots = from_torch.with_examples(source, program, slots_of(graph))
    samples = gather(source.name, slots, choices.feeding, source.notes, most=MAX_CHECKED)
    reference = from_torch.reference_of(source, program, [tensor.name for tensor in graph.outputs], samples)
    return Converted(graph, check_file(reference, graph, tolerance, source.warnings))
