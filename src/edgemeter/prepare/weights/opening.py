"""Getting at the weights of each format. With `as_layers`, they are wanted under the names that its Graph has."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from edgemeter.formats.catalog import FORMATS
from edgemeter.formats.reading import read_bytes, reading
from edgemeter.graph.model import Graph
from edgemeter.prepare.checking import CONVERTED, Reference
from edgemeter.prepare.converting import Choices, convert
from edgemeter.prepare.onnx.files import load_onnx
from edgemeter.prepare.sources import Source
from edgemeter.prepare.weights import stored
from edgemeter.runtimes.loading import load_graph


class Opened(NamedTuple):
    weights: list[stored.Weight]
    graph: Callable[[], Graph]
    reference: Reference | None = None


def _reader(source: Source, choices: Choices) -> Callable[[], Graph]:
    return lambda: replace(load_graph(source.path, choices.feeding.shapes, choices.signature), name=source.name)


def open_tflite(source: Source, choices: Choices, as_layers: bool) -> Opened:
    graph = _reader(source, choices)
    with reading(source.name, source.format):
        return Opened(stored.of_tflite(source.path, graph, source.warnings), graph)


def open_onnx(source: Source, choices: Choices, as_layers: bool) -> Opened:
    with reading(source.name, source.format):
        return Opened(stored.of_onnx(load_onnx(source.name, source.path)), _reader(source, choices))


def open_tensorflow(source: Source, choices: Choices, as_layers: bool) -> Opened:
    from edgemeter.prepare.tf.converting import frozen_tensorflow

    frozen, reference = frozen_tensorflow(source, choices)
    weights = stored.of_graph_def(frozen.graph_def)
    return Opened(
        weights, lambda: read_bytes(source.name, frozen.meta.SerializeToString(), choices.feeding.shapes), reference
    )


def open_torch(source: Source, choices: Choices, as_layers: bool) -> Opened:
    from edgemeter.prepare.torch.converting import program_of

    if as_layers:
        made = convert(source, FORMATS[source.format.converts_best_to or ""], choices, CONVERTED).graph
        return Opened(stored.of_onnx(load_onnx(source.name, made.files()[0])), lambda: made)
    program = program_of(source, choices.feeding.shapes, choices.signature)
    return Opened(stored.of_torch(program), _reader(source, choices))
