"""nn-Meter's IR to a Graph.

The IR has no types, weights or list of inputs, and comes in two flavours: TensorFlow's ops and ONNX's.
Its quirks are read so:

- Shapes come from the node that makes a tensor, since `input_shape` can be wrong.
- Inbounds that name no node are weights, or in the ONNX flavour a merged Slice.
- `pads` of zero on a `SAME` window are `SAME` padding.
- NHWC shapes with NCHW axes, and `b'...'` strings, are the ONNX model's own.
- A node with no type is a constant if it has no inputs, and otherwise unsupported.
- A node called "" is an error, since nn-Meter wrote unnamed nodes over one another.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import msgspec
import numpy as np

from edgemeter.formats.format import ReadOptions
from edgemeter.formats.input_shapes import InputShapes, resolve_inputs
from edgemeter.formats.onnx import attrs as onnx_attrs
from edgemeter.formats.onnx import ops as onnx_ops
from edgemeter.formats.tensorflow import ops as tf_ops
from edgemeter.formats.tflite.flatbuffer import Bytes
from edgemeter.graph.attrs import Transpose
from edgemeter.graph.model import (
    MISFITS,
    DamagedModel,
    Graph,
    Node,
    PastLimit,
    Shape,
    Tensor,
    check_count,
    checked_shape,
    misfit,
    unread_results,
    whole_numbers,
)
from edgemeter.graph.ops import Op, ops_named
from edgemeter.graph.order import running_order
from edgemeter.records.documents import decode_json
from edgemeter.records.errors import EdgemeterError, brief
from edgemeter.records.files import MAX_TEXT_BYTES, decode_unicode

IR = Mapping[str, Any]
FORMAT = "nn-meter-ir"

# Besides arithmetic, the ops whose constant operands are data, and so are nodes.
TAKES_CONSTANTS = ops_named("matmul concat pack gather gather_nd gather_elements scatter update_slice")

_ONLY_IN_TENSORFLOW = ("Placeholder", "Conv2D", "DepthwiseConv2dNative")
_BATCH_NORM, _IDENTITY, _RESHAPE = Op.BATCH_NORM, Op.IDENTITY, Op.RESHAPE  # faster than from the enum
_UNTYPED = "(untyped)"
_AXES = ("reduction_indices", "axis", "split_dim")


def is_ir(document: object) -> bool:
    first = next(iter(document.values()), None) if isinstance(document, Mapping) else None
    return isinstance(first, Mapping) and isinstance(first.get("attr"), Mapping)


def parse_ir(name: str, data: Bytes) -> Mapping[str, Any]:
    if len(data) > MAX_TEXT_BYTES:
        raise EdgemeterError(name, f"larger than the limit of {MAX_TEXT_BYTES >> 20} MB for IR", "Check the path")
    try:
        document: dict[str, Any] = decode_json(decode_unicode(bytes(data)))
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
    check_count(len(ir))
    if "" in ir:
        cause = "the model's nodes had no names, so nn-Meter wrote them over one another"
        raise EdgemeterError(name, cause, "Use the ONNX file itself, or `edgemeter get_ir MODEL`")
    key = ""
    try:
        attrs = (entry["attr"] for entry in ir.values())
        is_tensorflow = any("name" in given or given.get("type") in _ONLY_IN_TENSORFLOW for given in attrs)
        reader = (_TensorFlow if is_tensorflow else _Onnx)(name, ir)
        reader.fix_inputs(input_shapes)
        for key in _running_order(ir):
            entry = ir[key]
            reader.add(key, entry["attr"], entry.get("inbounds", ()))
    except (DamagedModel, PastLimit):
        raise
    except (*MISFITS, AttributeError) as error:  # only now are the types checked, which saves sound models the time
        _check_types(ir)
        if isinstance(error, AttributeError):
            raise
        kind = ir[key]["attr"].get("type", "node") if key else ""
        raise misfit(kind, key) if key else DamagedModel("an input has no shape") from error
    if not reader.nodes:
        raise DamagedModel("it has no ops")
    inputs = list(reader.inputs.values())
    return Graph(name, FORMAT, reader.nodes, inputs, unread_results(reader.nodes), notes=reader.notes)


class _Described(msgspec.Struct):
    type: str = ""
    attr: dict[str, Any] | None = None
    input_shape: list[list[int]] | None = None
    output_shape: list[list[int]] | None = None


class _Entry(msgspec.Struct):
    attr: _Described
    inbounds: list[str] = []


def _check_types(ir: IR) -> None:
    for key, entry in ir.items():
        try:
            msgspec.convert(entry, _Entry)
        except msgspec.ValidationError as error:
            raise DamagedModel(f"in the node {key}: {error}") from error


def _running_order(ir: IR) -> Iterable[str]:
    later = set(ir)
    for key, entry in ir.items():
        if not later.isdisjoint(entry.get("inbounds", ())):
            return running_order(ir, lambda key: [each for each in ir[key].get("inbounds", ()) if each in ir])
        later.remove(key)
    return ir


@lru_cache(1 << 14)
def _whole_shape(*dims: int) -> Shape:
    return checked_shape(whole_numbers(dims))


def _constant(name: str, shape: Sequence[int]) -> Tensor:
    return Tensor(name, _whole_shape(*shape), "float32", True)


class _Reader:
    def __init__(self, name: str, ir: IR) -> None:
        self.name, self.ir, self.batch = name, ir, 1
        self.nodes: list[Node] = []
        self.inputs: dict[str, Tensor] = {}
        self.notes: list[str] = []
        self.made: dict[str, tuple[Tensor, ...]] = {}
        self._taken: Counter[Tensor] = Counter()
        self._shapes: dict[Shape, Shape | None] = {}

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
        return _whole_shape(*dims)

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
        kind, made = given["type"], self.made
        if kind == "Placeholder" or kind == "Const":
            made[key] = (self.inputs[key] if kind == "Placeholder" else _literal(key, given),)
            return
        op, is_known, constants = tf_ops.to_op(kind), True, 0
        inputs: Any = ()
        for producer in inbounds:
            if found := made.get(producer):
                tensor = found[0]
                if len(found) > 1:
                    tensor = self.port(producer, [self.shape(dims) for dims in given.get("input_shape") or ()])
                inputs += (tensor,)
                constants += tensor.constant
                is_known = is_known and tensor.shape is not None
        if constants or not inputs:
            if op is _IDENTITY and constants == len(inputs):  # a weight being read
                made[key] = inputs[:1] or (_constant(key, (given.get("output_shape") or [()])[0]),)
                return
            inputs = self._operands(key, op, inputs, given.get("input_shape"))
            is_known = is_known and None not in [tensor.shape for tensor in inputs]
        stated: Any = given.get("output_shape") or ()
        if len(stated) == 1 and op is not _RESHAPE:
            if (shape := self._shapes.get(dims := tuple(stated[0]))) is None:
                shape = self._shapes[dims] = self.shape(dims)
            made[key] = (Tensor(key, shape, "float32"),)
            is_known = is_known and shape is not None
        else:
            outputs = self.results(key, stated, inputs[0] if op is _RESHAPE else None)
            is_known = is_known and None not in [tensor.shape for tensor in outputs]
        self.nodes.append(node := Node(key, op, kind, inputs, made[key]))
        if is_known and op.family not in ("unary", "opaque", "reshape"):
            _describe(node, given.get("attr") or {}, given)

    def _operands(self, key: str, op: Op, inputs: tuple[Tensor, ...], stated: Any) -> tuple[Tensor, ...]:
        """Without the constants that only stand for attributes or for weights."""
        if not inputs and stated:  # a fragment with no Placeholder
            return (self.inputs.setdefault(key, Tensor(f"{key}/input", self.shape(stated[0]), "float32")),)
        if op.family == "binary":
            return inputs
        if op not in TAKES_CONSTANTS:
            return tuple(tensor for tensor in inputs if not tensor.constant) or inputs
        return tuple(tensor for tensor in inputs if tensor.shape != () or op != Op.CONCAT)  # its axis


def _literal(key: str, given: IR) -> Tensor:
    raw = given.get("attr") or {}
    tensor = _constant(key, (given.get("output_shape") or [raw.get("tensor_shape", ())])[0])
    if tensor.size == 1 and (value := np.array(raw.get("constant", ()))).size == 1:
        tensor.value = value.astype(np.float32).reshape(tensor.dims)
    return tensor


def _describe(node: Node, raw: IR, given: IR) -> None:
    op, family = node.op, node.op.family
    if family in ("conv", "binary", "matmul"):
        if len(node.inputs) == 1:
            node.inputs += (_constant(f"{node.name}/weights", _implied_weights(node, raw, given)),)
    elif family != "pool":
        axes = next((raw[name] for name in _AXES if name in raw), -1 if op == Op.CONCAT else None)
        raw = raw if axes is None else {**raw, "axes": axes if isinstance(axes, list | tuple) else (axes,)}
    tf_ops.describe(node, raw)
    if family == "transpose" and not node.attrs.perm:
        node.attrs = Transpose(tuple(_guess_perm(node.inputs[0].dims, node.outputs[0].dims)))


def _implied_weights(node: Node, raw: IR, given: IR) -> Sequence[int]:
    family = node.op.family
    if family == "conv" and (stated := raw.get("weight_shape")):
        return stated  # type: ignore[no-any-return]
    source, result = node.inputs[0].shape or (), node.outputs[0].shape or ()
    channel = 1 if raw.get("data_format") == "NCHW" else -1
    if node.op is _BATCH_NORM:
        return 4, source[channel]
    if family == "conv":
        per_input = source[channel] if node.op == Op.DEPTHWISE_CONV else 1
        return *raw["kernel_shape"], source[channel], result[channel] // per_input
    if family == "matmul":
        return source[-1], result[-1]
    listed = [dims for dims in given.get("input_shape") or () if tuple(dims[1:]) != source[1:]]
    return listed[0] if listed else result[channel:][:1]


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
        op = Op.SPLIT if kind == "Slice" and len(given["output_shape"]) > 1 else onnx_ops.to_op("", kind)
        inputs = self._operands(key, [self.shape(_nchw(dims)) for dims in given["input_shape"]], list(inbounds))
        outputs = self.results(key, list(map(_nchw, given["output_shape"])), inputs[0] if op == Op.RESHAPE else None)
        family = op.family
        if family not in ("conv", "matmul", "binary", "recurrent") and op != Op.CONCAT:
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
            self.nodes.append(Node(key, Op.UNKNOWN, _UNTYPED, tuple(inputs), self.results(key, [], None)))


def _nchw(dims: Sequence[int]) -> Shape:
    return (dims[0], dims[3], dims[1], dims[2]) if len(dims) == 4 else tuple(dims)


def _plain(value: Any) -> Any:
    if isinstance(value, str) and value.startswith("b'"):
        return value[2:-1]
    return tuple(value) if isinstance(value, list) else value
