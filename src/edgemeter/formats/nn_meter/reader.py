"""nn-Meter's IR to a Graph.

The IR has no types, weights or list of inputs, and comes in two flavours: TensorFlow's ops and ONNX's.
`docs/models.md` lists its quirks. Shapes are taken from the node that makes a tensor, since `input_shape` can be wrong.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import msgspec
import numpy as np

from edgemeter.formats.catalog import ReadOptions
from edgemeter.formats.input_shapes import InputShapes, resolve_inputs
from edgemeter.formats.onnx import attrs as onnx_attrs
from edgemeter.formats.onnx import ops as onnx_ops
from edgemeter.formats.tensorflow import ops as tf_ops
from edgemeter.formats.tflite.flatbuffer import Bytes
from edgemeter.graph.model import MAX_NODES, Graph, Node, Shape, Tensor, checked_shape
from edgemeter.graph.ops import OPS
from edgemeter.graph.order import running_order
from edgemeter.records.errors import EdgemeterError, brief
from edgemeter.records.files import MAX_TEXT_BYTES, decode_json, decode_text

IR = Mapping[str, Any]
FORMAT = "nn-meter-ir"

# Besides arithmetic, the ops whose constant operands are data, and so are nodes.
TAKES_CONSTANTS = frozenset(
    ("matmul", "concat", "pack", "gather", "gather_nd", "gather_elements", "scatter", "update_slice")
)

_UNTYPED = "(untyped)"
_AXES = ("reduction_indices", "axis", "split_dim")


def is_ir(document: object) -> bool:
    first = next(iter(document.values()), None) if isinstance(document, Mapping) else None
    return isinstance(first, Mapping) and isinstance(first.get("attr"), Mapping)


def parse_ir(name: str, data: Bytes) -> Mapping[str, Any]:
    if len(data) > MAX_TEXT_BYTES:
        raise EdgemeterError(name, f"larger than the limit of {MAX_TEXT_BYTES >> 20} MB for IR", "Check the path")
    try:
        document: dict[str, Any] = decode_json(decode_text(bytes(data)).rstrip("\x1a\0"))
    except msgspec.DecodeError as error:
        cause = f"not one whole JSON document ({brief(error, 80)})"
        raise EdgemeterError(name, cause, "Give nn-Meter's IR; only `predict` and tables take JSON Lines") from error
    if is_ir(document):
        return document
    if is_ir(document.get("graph")):
        return dict(document["graph"])
    raise EdgemeterError(name, "this JSON is not nn-Meter's IR", "Write that with `edgemeter get_ir MODEL`")


def read_ir_file(name: str, data: Bytes, options: ReadOptions) -> Graph:
    return read_ir(name, parse_ir(name, data), options.input_shapes)


def read_ir(name: str, ir: IR, input_shapes: InputShapes) -> Graph:
    if len(ir) > MAX_NODES:
        raise EdgemeterError(name, f"more than {MAX_NODES:,} ops", "Split the model")
    if "" in ir:
        cause = "the model's nodes had no names, so nn-Meter wrote them over one another"
        raise EdgemeterError(name, cause, "Use the ONNX file itself, or `edgemeter get_ir MODEL`")
    types = {entry["attr"].get("type") for entry in ir.values()}
    tensorflow = "Placeholder" in types or any("name" in entry["attr"] for entry in ir.values())
    reader = (_TensorFlow if tensorflow or types & {"Conv2D", "DepthwiseConv2dNative"} else _Onnx)(name, ir)
    reader.fix_inputs(input_shapes)
    for key in running_order(ir, lambda key: [each for each in ir[key].get("inbounds", ()) if each in ir]):
        reader.add(key, ir[key]["attr"], ir[key].get("inbounds", ()))
    if not reader.nodes:
        raise ValueError("it has no ops")
    used = {tensor for node in reader.nodes for tensor in node.inputs}
    outputs = [tensor for node in reader.nodes for tensor in node.outputs if tensor not in used]
    return Graph(name, FORMAT, reader.nodes, list(reader.inputs.values()), outputs, notes=reader.notes)


def _constant(name: str, shape: Sequence[int], dtype: str = "float32") -> Tensor:
    return Tensor(name, checked_shape(shape), dtype, constant=True)


class _Reader:
    def __init__(self, name: str, ir: IR) -> None:
        self.name, self.ir, self.batch = name, ir, 1
        self.nodes: list[Node] = []
        self.inputs: dict[str, Tensor] = {}
        self.notes: list[str] = []
        self.made: dict[str, tuple[Tensor, ...]] = {}
        self._taken: Counter[Tensor] = Counter()

    def declared_inputs(self) -> dict[str, Sequence[int]]:
        raise NotImplementedError

    def add(self, key: str, given: IR, inbounds: Sequence[str]) -> None:
        raise NotImplementedError

    def fix_inputs(self, given: InputShapes) -> None:
        stated = self.declared_inputs()
        for key, dims in stated.items():
            if min(dims[1:], default=1) < 1:
                cause = f"the IR leaves the size of {key} open, and holds too little to work out shapes"
                raise EdgemeterError(self.name, cause, "Use the original model, with --input-shape")
        declared = {key: [size if size > 0 else "batch" for size in dims] for key, dims in stated.items()}
        shapes = resolve_inputs(self.name, declared, given, self.notes, resizable=False)
        self.inputs = {key: Tensor(key, shape, "float32") for key, shape in shapes.items()}
        self.batch = next((shape[0] for shape in shapes.values() if shape), 1)

    def shape(self, dims: Sequence[int], elements: int | None = None) -> Shape | None:
        """An open size is whatever keeps the count of `elements`, or else the batch."""
        if min(dims, default=1) < 1:
            known = [size for size in dims if size > 0]
            if len(known) < len(dims) - 1 or (dims[0] > 0 and not elements):
                return None
            dims = [size if size > 0 else elements // prod(known) if elements else self.batch for size in dims]
        return checked_shape(map(int, dims))

    def results(self, key: str, shapes: Sequence[Sequence[int]], reshaped: Tensor | None) -> tuple[Tensor, ...]:
        elements = reshaped.size if reshaped and reshaped.shape is not None else None
        found = [self.shape(dims, elements) for dims in shapes] or [None]
        self.made[key] = tuple(Tensor(f"{key}:{i}" if i else key, shape, "float32") for i, shape in enumerate(found))
        return self.made[key]

    def port(self, producer: str, wanted: Sequence[Shape | None]) -> Tensor:
        """Edges name no output, so those of a fitting shape are handed out in turn."""
        made = self.made[producer]
        if len(made) == 1:
            return made[0]
        chosen = min([tensor for tensor in made if tensor.shape in wanted] or made, key=self._taken.__getitem__)
        self._taken[chosen] += 1
        return chosen


class _TensorFlow(_Reader):
    def declared_inputs(self) -> dict[str, Sequence[int]]:
        found = {key: entry["attr"] for key, entry in self.ir.items() if entry["attr"].get("type") == "Placeholder"}
        return {key: (given.get("output_shape") or [given["attr"]["shape"]])[0] for key, given in found.items()}

    def add(self, key: str, given: IR, inbounds: Sequence[str]) -> None:
        kind, raw = str(given["type"]), given.get("attr") or {}
        if kind == "Placeholder":
            self.made[key] = (self.inputs[key],)
            return
        if kind == "Const":
            tensor = _constant(key, (given.get("output_shape") or [raw.get("tensor_shape", ())])[0])
            if tensor.size == 1 and np.size(raw.get("constant", ())) == 1:
                tensor.value = np.array(raw["constant"], np.float32).reshape(tensor.dims)
            self.made[key] = (tensor,)
            return
        stated = given.get("input_shape") or []
        wanted = [self.shape(dims) for dims in stated] if any(len(self.made.get(i, ())) > 1 for i in inbounds) else []
        inputs = [self.port(each, wanted) for each in inbounds if each in self.made]
        op = tf_ops.to_op(kind)
        if op == "identity" and all(tensor.constant for tensor in inputs):  # a weight being read
            self.made[key] = tuple(inputs[:1]) or (_constant(key, (given.get("output_shape") or [()])[0]),)
            return
        if not inputs and stated:  # a fragment with no Placeholder
            inputs = [self.inputs.setdefault(key, Tensor(f"{key}/input", self.shape(stated[0]), "float32"))]
        if OPS[op].family != "binary" and op not in TAKES_CONSTANTS:
            inputs = [tensor for tensor in inputs if not tensor.constant] or inputs
        elif op == "concat":
            inputs = [tensor for tensor in inputs if tensor.shape != ()]  # its axis
        outputs = self.results(key, given.get("output_shape") or [], inputs[0] if op == "reshape" else None)
        node = Node(key, op, kind, tuple(inputs), outputs)
        self.nodes.append(node)
        if op != "unknown" and all(tensor.shape is not None for tensor in (*inputs, *outputs)):
            node.inputs += _left_out(node, raw, stated)
            tf_ops.describe(node, with_axes(op, raw))
            if op == "transpose":
                node.attrs["perm"] = tuple(node.attrs["perm"] or _guess_perm(inputs[0].dims, outputs[0].dims))


def with_axes(op: str, raw: IR) -> IR:
    """With the op's axes under one key, whichever it has them under."""
    axes = next((raw[name] for name in _AXES if name in raw), -1 if op == "concat" else None)
    return raw if axes is None else {**raw, "axes": tuple(np.ravel(axes).tolist())}


def _left_out(node: Node, raw: IR, stated: Sequence[Sequence[int]]) -> tuple[Tensor, ...]:
    """The weights that the IR only implies."""
    family, name = OPS[node.op].family, f"{node.name}/weights"
    if len(node.inputs) != 1 or family not in ("conv", "matmul", "binary"):
        return ()
    source, result = node.inputs[0].dims, node.outputs[0].dims
    channel = 1 if raw.get("data_format") == "NCHW" else -1
    if family == "conv":
        implied = (source[channel], result[channel] // (source[channel] if node.op == "depthwise_conv" else 1))
        return (_constant(name, raw.get("weight_shape") or (*raw["kernel_shape"], *implied)),)
    if family == "matmul":
        return (_constant(name, (source[-1], result[-1])),)
    if node.op == "batch_norm":
        return (_constant(name, (4, source[channel])),)
    listed = [dims for dims in stated if tuple(dims[1:]) != source[1:]]
    return (_constant(name, listed[0] if listed else result[channel:][:1]),)


def _guess_perm(source: Shape, result: Shape) -> list[int]:
    free = list(range(len(source)))
    return [free.pop(next(i for i, axis in enumerate(free) if source[axis] == size)) for size in result]


class _Onnx(_Reader):
    """Four-dimensional shapes were turned to NHWC but axes were not, so the shapes are turned back."""

    def declared_inputs(self) -> dict[str, Sequence[int]]:
        """Inputs are no nodes here. The ops with no inbounds show their shapes."""
        first = [entry["attr"] for entry in self.ir.values() if not entry.get("inbounds")]
        shapes = dict.fromkeys(_nchw(given["input_shape"][0]) for given in first if given.get("input_shape"))
        return {f"input_{i}" if i else "input": shape for i, shape in enumerate(shapes)}

    def add(self, key: str, given: IR, inbounds: Sequence[str]) -> None:
        if "type" not in given:
            self._untyped(key, inbounds)
            return
        kind, raw = str(given["type"]), {name: _plain(value) for name, value in (given.get("attr") or {}).items()}
        op = "split" if kind == "Slice" and len(given["output_shape"]) > 1 else onnx_ops.to_op("", kind)
        inputs = self._operands(key, [self.shape(_nchw(dims)) for dims in given["input_shape"]], list(inbounds))
        outputs = self.results(key, list(map(_nchw, given["output_shape"])), inputs[0] if op == "reshape" else None)
        family = OPS[op].family
        if family not in ("conv", "matmul", "binary", "recurrent") and op != "concat":
            inputs = inputs[:1]
        node = Node(key, op, kind, tuple(inputs), outputs)
        self.nodes.append(node)
        if any(tensor.shape is None for tensor in (*inputs, *outputs)):
            return
        source, result = inputs[0].dims, outputs[0].dims
        if len(inputs) == 1 and family in ("conv", "matmul", "binary", "recurrent"):
            implied: Shape = (source[-1], result[-1]) if family == "matmul" else ()
            if family == "conv":
                implied = (result[1], source[1] // raw.get("group", 1), *raw["kernel_shape"])
            elif family == "recurrent":
                implied = (result[1],)
            node.inputs += (_constant(f"{key}/weights", implied),)
        if kind == "Slice" or family == "reduce":  # later opsets give the axes as operands, which the IR drops
            changed = tuple(i for i, (a, b) in enumerate(zip(source, result + (1,) * 8, strict=False)) if a != b)
            raw = {"axes": changed, "axis": (*changed, 0)[0]} | raw
        onnx_attrs.describe(node, node.inputs, raw, 13)

    def _operands(self, key: str, shapes: list[Shape | None], inbounds: list[str]) -> list[Tensor]:
        """`input_shape` may also list the model's inputs and its weights, which have no inbound."""
        found: list[Tensor] = []
        for position, shape in enumerate(shapes):
            made = self.made.get(inbounds[0]) if inbounds else ()
            spare = len(shapes) - position > len(inbounds)
            fed = next((tensor for tensor in self.inputs.values() if tensor.shape == shape), None)
            if made is None:  # a Slice that was merged into its sibling
                found.append(Tensor(inbounds.pop(0), shape, "float32"))
            elif made and (not spare or any(tensor.shape == shape for tensor in made)):
                tensor = self.port(inbounds.pop(0), [shape])
                if tensor.shape is None and not tensor.constant and len(made) == 1:
                    tensor.shape = shape
                found.append(_constant(tensor.name, shape or ()) if tensor.constant else tensor)
            else:
                found.append(fed or _constant(f"{key}/{position}", shape or ()))
        return found

    def _untyped(self, key: str, inbounds: Sequence[str]) -> None:
        """nn-Meter blanks a node whose first input or output has under two dimensions. With no input, it is data."""
        inputs = [tensor for each in inbounds for tensor in self.made.get(each, ())[:1]]
        if all(tensor.constant for tensor in inputs) and self.ir[key].get("outbounds"):
            self.made[key] = (_constant(key, ()),)
        else:
            self.nodes.append(Node(key, "unknown", _UNTYPED, tuple(inputs), self.results(key, [], None)))


def _nchw(dims: Sequence[int]) -> Shape:
    return (dims[0], dims[3], dims[1], dims[2]) if len(dims) == 4 else tuple(dims)


def _plain(value: Any) -> Any:
    if isinstance(value, str) and value.startswith("b'"):
        return value[2:-1]
    return tuple(value) if isinstance(value, list) else value
