"""Any model that has weights to a TFLite or ONNX file in a private folder, checked against the original."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from edgemeter.formats.catalog import FORMATS
from edgemeter.formats.format import Format
from edgemeter.formats.hub import is_named
from edgemeter.formats.input_shapes import InputShapes, SharedShapes, dims_of, with_dims
from edgemeter.formats.network.runnable import runnable_bytes
from edgemeter.graph.model import Graph
from edgemeter.prepare.checking import CONVERTED
from edgemeter.prepare.resources import naming_shortages
from edgemeter.prepare.samples import Feeding
from edgemeter.prepare.sources import Source, open_source, with_weights
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import StrPath
from edgemeter.records.results.preparation import Check
from edgemeter.runtimes.catalog import native_runtime
from edgemeter.runtimes.loading import Model, input_shapes_at, load_graph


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


def convert(source: Source, target: Format, choices: Choices, tolerance: float, *, static: bool = False) -> Converted:
    """With `static`, or for a format that stores its shapes, every free dimension is fixed."""
    if target.made_from not in (None, source.format.name) and not source.format.is_description:
        cause = f"only {FORMATS[target.made_from or ''].title} models convert to .{target.name}"
        raise EdgemeterError(source.name, cause, "Give the model that this one was made from")
    if not source.format.convert:
        fix = "TensorFlow, Keras and PyTorch convert to .tflite or .onnx, and all to .json"
        raise EdgemeterError(source.name, f"there is no converter from {source.format.title} to .{target.name}", fix)
    converter = resolve_name(source.format.convert)
    converted: Converted = converter(source, target, choices, tolerance, static or target.stores_shapes)
    return converted


def write_network(source: Source, target: Format, choices: Choices, tolerance: float, static: bool) -> Converted:
    graph = read_result(source, target.name, runnable_bytes(source.held, target.name), {})
    return Converted(graph, Check(tolerance=tolerance, obstacle="its weights are made up"))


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
        if (model.path and native_runtime(model.format)) or FORMATS[model.format].is_description:
            return model
        shapes, signature = SharedShapes({tensor.name: tensor.dims for tensor in model.inputs}), model.signature
    source = open_source(model)
    if not source.format.convert and (not source.path or source.path in source.files):
        return load_graph(model, shapes, signature)
    if source.format.convert:
        with naming_shortages(source.name):
            feeding = Feeding(shapes=input_shapes_at(model, shapes, signature))
            graph = _first_that_converts(source, Choices(feeding, signature), formats)
    else:
        graph = load_graph(source.path, shapes, signature)
    graph.name, graph.origin, graph.given = source.name, source, shapes
    graph.notes += dict.fromkeys([*source.notes, *source.warnings])
    return graph


def with_file(graph: Graph) -> Graph:
    """One that a builder made is written, with made-up weights."""
    if graph.path:
        return graph
    source = Source(graph.name, target := FORMATS[graph.format])
    found = read_result(source, target.name, resolve_name(target.write or "")(graph), {})
    found.origin = source
    found.notes.append(f"it was written as .{target.name} files, with made-up weights")
    return found


def _first_that_converts(source: Source, choices: Choices, formats: Sequence[str]) -> Graph:
    failures = []
    best = source.format.converts_best_to
    for target in map(FORMATS.__getitem__, [best] if best and best in formats else formats):
        try:
            graph, check = convert(source, target, choices, CONVERTED, static=True)
        except EdgemeterError as error:
            failures.append(error)
        else:
            source.notes.append(note(source, target, check))
            return graph
    raise failures[0]


def note(source: Source, target: Format, check: Check) -> str:
    if source.format.is_description:
        return f"it was written as a .{target.name} file, with made-up weights"
    how = "unchecked" if check.obstacle else f"with a largest difference of {check.max_difference:.3g}"
    return f"it was converted from {source.format.title} to {target.title} first, {how}"
