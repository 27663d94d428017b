"""Every constant tensor of a model, as its format stores it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from edgemeter.formats.extras import need
from edgemeter.formats.tflite.ops import BUILTINS, DTYPES
from edgemeter.graph.model import Graph
from edgemeter.graph.ops import Op
from edgemeter.prepare.checking import Array
from edgemeter.prepare.running import Runner, slots_of
from edgemeter.prepare.samples import Feeding, gather

# The layout of an op's second input. O and I are channels out and in, M is a multiplier, and * the window's axes.
_LAYOUTS = {
    "Conv2D Conv3D": "*IO",
    "DepthwiseConv2dNative": "*IM",
    "Conv2DBackpropInput": "*OI",
    "CONV_2D TRANSPOSE_CONV": "O*I",
    "DEPTHWISE_CONV_2D": "1*O",
    "CONV_3D": "*IO",
    "Conv ConvInteger QLinearConv conv1d conv2d conv3d": "OI*",
    "ConvTranspose conv_transpose1d conv_transpose2d": "IO*",
    "FULLY_CONNECTED linear": "OI",
    "MatMul MatMulInteger QLinearMatMul Gemm": "IO",
}
_LAYOUT_OF = {op: layout for ops, layout in _LAYOUTS.items() for op in ops.split()}
_HANDS_ON = frozenset(
    ("DEQUANTIZE", "DENSIFY", "DequantizeLinear", "Identity", "Cast", "Enter", "FakeQuantWithMinMaxVars")
)


@dataclass(slots=True)
class Weight:
    """real = scale * (stored - zero_point), with one pair in all, or one for each index of `axis`."""

    name: str
    array: Array
    key: Any = None  # what the Graph knows it by, where that is not its name
    layout: str | None = None
    used_by: str | None = None
    scales: Array | None = None
    zero_points: Array | None = None
    axis: int | None = None

    def real(self) -> Array:
        if self.scales is None or self.zero_points is None:
            return self.array
        shape = [-1 if axis == (self.axis or 0) % self.array.ndim else 1 for axis in range(self.array.ndim)]
        return np.asarray(
            (self.array.astype(np.float64) - self.zero_points.reshape(shape)) * self.scales.reshape(shape), np.float32
        )


class _Uses:
    """Follows each weight to the ops that compute with it."""

    def __init__(self) -> None:
        self.weights: list[Weight] = []
        self.held: dict[Any, Weight] = {}

    def add(self, key: Any, weight: Weight) -> None:
        self.weights.append(weight)
        self.held[key] = weight

    def op(self, kind: str, inputs: list[Any], result: Any, *, transposed: bool = False) -> None:
        if kind in _HANDS_ON and inputs[0] in self.held:
            self.held[result] = self.held[inputs[0]]
            return
        for slot, weight in ((slot, self.held[key]) for slot, key in enumerate(inputs) if key in self.held):
            layout = _LAYOUT_OF.get(kind, "") if slot == (3 if kind.startswith("QLinear") else 1) else ""
            layout = "OI" if transposed and layout else layout.replace("*", "DHW"[5 - weight.array.ndim :])
            layout = (
                "C"
                if weight.array.ndim == 1 and not (weight.array.dtype.kind in "iu" and weight.scales is None)
                else layout
            )
            weight.used_by = weight.used_by or kind
            weight.layout = weight.layout or (layout if layout and len(layout) == weight.array.ndim else None)


def of_tflite(path: str, graph: Callable[[], Graph], warnings: list[str]) -> list[Weight]:
    schema = need("ai_edge_litert.schema_py_generated", path)
    data, uses = Path(path).read_bytes(), _Uses()
    model = schema.ModelT.InitFromPackedBuf(data, 0)
    dense = _densified(graph()) if any(tensor.sparsity for tensor in model.subgraphs[0].tensors) else {}
    for number, subgraph in enumerate(model.subgraphs):
        for slot, tensor in enumerate(subgraph.tensors or ()):
            buffer, name = model.buffers[tensor.buffer], (tensor.name or b"").decode(errors="replace")
            raw = data[buffer.offset : buffer.offset + buffer.size] if buffer.offset > 1 else _bytes(buffer.data)
            if not raw:
                continue
            shape = () if tensor.shape is None else tuple(tensor.shape)
            array = dense.get(slot) if tensor.sparsity else _tflite_array(raw, DTYPES[tensor.type], shape)
            if array is None:
                warnings.append(f"{name} was left out: NumPy has no form for it")
                continue
            weight, given = Weight(name or f"tensor_{slot}", array, (number, slot)), tensor.quantization
            if given is not None and given.scale is not None and len(given.scale) and array.dtype.kind in "iu":
                weight.scales = np.asarray(given.scale)
                weight.zero_points = (
                    np.zeros(len(given.scale), int) if given.zeroPoint is None else np.asarray(given.zeroPoint)
                )
                weight.axis = min(given.quantizedDimension, array.ndim - 1) if len(given.scale) > 1 else None
            uses.add((number, slot), weight)
        for op in subgraph.operators or ():
            code = model.operatorCodes[op.opcodeIndex]
            inputs = [(number, int(slot)) for slot in (() if op.inputs is None else op.inputs)]
            kind = BUILTINS[min(max(code.builtinCode, code.deprecatedBuiltinCode), len(BUILTINS) - 1)]
            uses.op(kind, inputs, (number, int(op.outputs[0])) if op.outputs is not None and len(op.outputs) else None)
    return uses.weights


def _bytes(data: Any) -> bytes:
    return b"" if data is None else bytes(data)


def _tflite_array(raw: bytes, dtype: str, shape: tuple[int, ...]) -> Array | None:
    count = int(np.prod(shape))
    if dtype == "string":
        bounds = np.frombuffer(raw, "<i4", count + 2)[1:]
        return np.array([raw[start:end] for start, end in pairwise(bounds)]).reshape(shape)
    if dtype == "int4":  # the low half of each byte comes first
        packed = np.frombuffer(raw, np.int8)
        return np.stack([packed << 4 >> 4, packed >> 4], 1).ravel()[:count].reshape(shape)
    if dtype == "bfloat16":
        return (np.frombuffer(raw, "<u2").astype(np.uint32) << 16).view(np.float32).reshape(shape)
    return np.frombuffer(raw, dtype, count).reshape(shape) if dtype in np.sctypeDict and dtype != "int2" else None


def _densified(graph: Graph) -> dict[int | None, Array]:
    """LiteRT unpacks its own sparse weights."""
    from edgemeter.runtimes.catalog import runtime_for
    from edgemeter.runtimes.target import Target

    if not (nodes := [node for node in graph.nodes if node.op == Op.DENSIFY]):
        return {}
    asked = replace(graph, outputs=[structs.replace(node.outputs[0], quantization=None) for node in nodes])
    with Runner(asked, Target(runtime_for(graph.name, graph.format), "none")) as run:
        arrays = run(gather(graph.name, slots_of(graph), Feeding(), [])[0])
    return {node.inputs[0].slot: array for node, array in zip(nodes, arrays, strict=True)}


def of_onnx(model: Any) -> list[Weight]:
    from onnx import helper, numpy_helper

    uses = _Uses()
    for graph in _onnx_graphs(model.graph):
        stored = [(tensor.name, tensor) for tensor in graph.initializer]
        stored += [
            (n.output[0], n.attribute[0].t)
            for n in graph.node
            if n.op_type == "Constant" and n.attribute[0].HasField("t")
        ]
        for name, tensor in stored:
            uses.add(name, Weight(name, _plain(numpy_helper.to_array(tensor))))
        for node in graph.node:
            attrs = {each.name: helper.get_attribute_value(each) for each in node.attribute if each.type == each.INT}
            start = (
                0
                if node.op_type == "DequantizeLinear"
                else 3
                if node.op_type in ("QLinearConv", "QLinearMatMul")
                else None
            )
            parts = [] if start is None else [uses.held.get(name) for name in (*node.input[start : start + 3], "")]
            if parts and parts[0] and parts[1]:
                weight, scales = parts[0], parts[1].array.ravel()
                weight.scales, weight.zero_points = (
                    scales,
                    parts[2].array.ravel() if parts[2] else np.zeros(scales.shape, int),
                )
                usual = 0 if node.op_type == "QLinearConv" else min(1, weight.array.ndim - 1)
                weight.axis = attrs.get("axis", usual) if len(scales) > 1 else None
            uses.op(node.op_type, list(node.input), node.output[0], transposed=bool(attrs.get("transB")))
    return uses.weights


def _onnx_graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from _onnx_graphs(attribute.g)


def _plain(array: Array) -> Array:
    """In a type that a .npy file holds without a pickle."""
    if array.dtype.kind == "O":
        return np.array([each.encode() if isinstance(each, str) else each for each in array.flat], bytes).reshape(
            array.shape
        )
    if array.dtype.names:  # TensorFlow's quantized types
        return array.view(array.dtype[0])
    standard = array.dtype.type.__module__ == "numpy"
    return array if standard else array.astype(np.int8 if "int" in array.dtype.name else np.float32)


def of_graph_def(graph_def: Any) -> list[Weight]:
    from edgemeter.formats.tensorflow.ends import data_inputs, dependencies, producer
    from edgemeter.graph.order import running_order
    from edgemeter.prepare.tf.edges import nodes_by_name, tensorflow

    uses, nodes = _Uses(), nodes_by_name(graph_def)
    for node in map(nodes.__getitem__, running_order(nodes, dependencies(nodes))):
        if node.op == "Const":
            uses.add(
                node.name, Weight(node.name, _plain(np.asarray(tensorflow().make_ndarray(node.attr["value"].tensor))))
            )
        else:
            transposed = "transpose_b" in node.attr and node.attr["transpose_b"].b
            uses.op(node.op, list(map(producer, data_inputs(node))), node.name, transposed=transposed)
    return uses.weights


def of_torch(program: Any) -> list[Weight]:
    uses, held = _Uses(), {**program.state_dict, **program.constants}
    for spec in program.graph_signature.input_specs:
        if spec.target in held:
            tensor = held[spec.target].detach().cpu()
            array = (tensor.float() if "bfloat" in str(tensor.dtype) else tensor).numpy()
            uses.add(spec.arg.name, Weight(spec.target, array))
    for node in program.graph.nodes:
        if node.op == "call_function":
            kind = str(node.target).removeprefix("aten.").partition(".")[0]
            uses.op(kind, [getattr(each, "name", None) for each in node.args], node.name)
    return uses.weights
