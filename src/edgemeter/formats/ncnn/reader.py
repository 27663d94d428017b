"""An ncnn `.param` file to a Graph. ncnn's blobs have no batch axis, so each tensor gets one of size 1."""

import os
from contextlib import suppress

from edgemeter.formats.format import ReadOptions
from edgemeter.formats.input_shapes import Declared, resolve_inputs
from edgemeter.formats.ncnn.layers import READERS, LayerReader, stated_shape
from edgemeter.formats.ncnn.param import Layer, parse_param
from edgemeter.formats.tflite.flatbuffer import Bytes
from edgemeter.graph.model import DamagedModel, Graph, Node, PastLimit, Tensor, reading_op, unread_results
from edgemeter.graph.ops import Op
from edgemeter.graph.verify import verify
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import MAX_TEXT_BYTES, decode_text

_HINTS = 30  # the parameter in which converters note a layer's shapes: for each result, its rank and then w, h, c


def read_ncnn(name: str, data: Bytes, options: ReadOptions) -> Graph:
    if len(data) > MAX_TEXT_BYTES:
        raise PastLimit(f"it is larger than {MAX_TEXT_BYTES >> 20} MB")
    layers, notes = parse_param(decode_text(name, bytes(data))), list[str]()
    declared = {layer.outputs[0]: _declared(layer) for layer in layers if layer.type == "Input" and layer.outputs}
    shapes = resolve_inputs(name, declared, options.input_shapes, notes, resizable=True)
    for key, shape in shapes.items():
        if declared[key] and shape[0] != 1:
            fix = f"Use --input-shape {key}={','.join(map(str, (1, *shape[1:])))}"
            raise EdgemeterError(name, f"ncnn runs one sample at a time, and not a batch of {shape[0]}", fix)
    inputs = [Tensor(key, shape if shape[:1] == (1,) else (1, *shape), "float32") for key, shape in shapes.items()]
    blobs, nodes = {tensor.name: tensor for tensor in inputs}, list[Node]()
    for layer in (layer for layer in layers if layer.type != "Input"):
        if missing := [tensor for tensor in layer.inputs if tensor not in blobs]:
            raise DamagedModel(f"{layer.name} reads {missing[0]}, which no layer before it writes")
        reader = LayerReader(layer, [blobs[tensor] for tensor in layer.inputs], nodes)
        with reading_op(layer.type, layer.name):
            blobs.update(zip(layer.outputs, _results(reader, options), strict=True))
    if not (inputs and nodes):
        raise DamagedModel("it has no Input layer, or nothing else")
    graph = Graph(name, "ncnn", nodes, inputs, unread_results(nodes), notes=notes)
    graph.settled = options.known is not None or all(t.shape is not None for node in nodes for t in node.inputs)
    if os.path.isfile(weights := os.path.splitext(name)[0] + ".bin"):
        graph.external_files = (os.path.basename(weights),)
    verify(graph)
    return graph


def _declared(layer: Layer) -> Declared:
    with reading_op(layer.type, layer.name):
        hint = layer.wholes(_HINTS)
        return stated_shape(layer) or ((1, *hint[hint[0] : 0 : -1]) if len(hint) == 4 and min(hint) > 0 else None)


def _results(reader: LayerReader, options: ReadOptions) -> list[Tensor]:
    layer = reader.layer
    if layer.type in READERS and all(tensor.shape is not None for tensor in reader.inputs):
        with suppress(NotImplementedError):  # a form of the layer whose shape only a run can tell
            return READERS[layer.type](reader)
    known = options.known or {}
    results = [Tensor(tensor, known[tensor][0] if tensor in known else None, "float32") for tensor in layer.outputs]
    is_view = layer.type == "Reshape" and results and results[0].shape is not None
    op = Op.RESHAPE if is_view else Op.UNKNOWN
    reader.nodes.append(Node(layer.name, op, layer.type, tuple(reader.inputs), tuple(results)))
    return results
