"""A Graph as nn-Meter's IR, in the TensorFlow flavour and with channels last, whatever the source.

Ops are spelled as nn-Meter's kernel detector expects them. What only computes constants is left out.
"""

from collections.abc import Sequence
from typing import Any

from edgemeter.formats.nn_meter.reader import TAKES_CONSTANTS
from edgemeter.formats.tensorflow.ops import from_op
from edgemeter.graph.attrs import Axis
from edgemeter.graph.images import images, layout_permutation, permuted, permuted_attrs, permuted_perm
from edgemeter.graph.model import Graph, Node, Shape, Tensor
from edgemeter.graph.ops import Op
from edgemeter.graph.windows import same_pads
from edgemeter.records.errors import EdgemeterError, some

_SAME_AS = {Op.GLOBAL_AVERAGE_POOL: Op.MEAN, Op.GLOBAL_MAX_POOL: Op.REDUCE_MAX, Op.CLIP: Op.RELU6}
_NO_NAME = frozenset(("control", "opaque", "recurrent", "attention", "detection"))


def write_ir(graph: Graph) -> tuple[dict[str, Any], list[str]]:
    """The IR, and warnings about what it could not hold."""
    writer = _Writer(graph)
    for tensor in graph.inputs:
        writer.source(tensor)
    for node in graph.nodes:
        writer.write(node)
    warnings = []
    if any(tensor.quantization for node in graph.nodes for tensor in node.inputs if tensor.dtype != "float32"):
        warnings.append("the IR has no data types, so it describes this quantized model as a float one")
    if writer.opaque:
        warnings.append(f"the IR names {some(list(writer.opaque))} but cannot describe the work inside")
    return writer.ir, warnings


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.ir: dict[str, Any] = {}
        self.made: dict[Tensor, str] = {}
        self.opaque: dict[str, None] = {}
        self.flipped = images(graph.nodes, channels_last=False)
        self.static: set[Tensor] = set()
        self.readers: dict[Tensor, list[Node]] = {}
        self.written: set[Node] = set()
        for node in graph.nodes:
            if node.op == Op.SHAPE or (not node.bodies and all(map(self.is_static, node.inputs))):
                self.static.update(node.outputs)
                self.written.add(node)
            for tensor in node.inputs:
                self.readers.setdefault(tensor, []).append(node)

    def shape(self, tensor: Tensor) -> Shape:
        if tensor.shape is None:
            cause = f"the IR needs every shape, and that of {tensor.name} depends on the data or on an unknown op"
            raise EdgemeterError(self.graph.name, cause, "Predict from the model itself")
        return (
            permuted(tensor.shape, layout_permutation(len(tensor.shape), True))
            if tensor in self.flipped
            else tensor.shape
        )

    def is_static(self, tensor: Tensor) -> bool:
        return tensor.constant or tensor in self.static

    def add(
        self,
        name: str,
        kind: str,
        inputs: Sequence[tuple[str, Sequence[int]]],
        shapes: Sequence[Sequence[int]],
        attr: dict[str, Any] | None = None,
    ) -> str:
        key, count = name, 0
        while key in self.ir:
            count += 1
            key = f"{name}_{count}"
        described: dict[str, Any] = {"name": key, "type": kind, "attr": attr or {}}
        described |= {"input_shape": [list(s) for _, s in inputs], "output_shape": [list(s) for s in shapes]}
        self.ir[key] = {"inbounds": [producer for producer, _ in inputs], "outbounds": [], "attr": described}
        for producer, _ in inputs:
            self.ir[producer]["outbounds"].append(key)
        return key

    def constant(self, name: str, shape: Sequence[int] = (), value: float | None = None) -> tuple[str, Sequence[int]]:
        attr = {"tensor_shape": list(shape), "constant": [] if value is None else [value]}
        return self.add(f"{name}/y", "Const", [], [shape], attr), shape

    def write(self, node: Node) -> None:
        if node in self.written:
            return
        data = [(self.source(tensor), self.shape(tensor)) for tensor in node.inputs if not self.is_static(tensor)]
        shapes, results = [self.shape(tensor) for tensor in node.outputs], node.outputs
        op = _SAME_AS.get(node.op, node.op)
        family = op.family
        perm = permuted_perm(node, self.flipped, True) if op == Op.TRANSPOSE and node.attrs else None
        if op == Op.IDENTITY or (perm and perm == tuple(range(len(perm)))):
            key = data[0][0]
        elif family in _NO_NAME or (family in ("conv", "pool") and len(shapes[0]) not in (3, 4)):
            self.opaque[node.source_op] = None
            key = self.add(node.name, node.source_op, data, shapes)
        elif family in ("conv", "pool"):
            key = self._window(node, data[0], shapes[0])
        elif op in (Op.HARD_SWISH, Op.HARD_SIGMOID):
            key = self._spelled_out(node, data[0])
        elif family == "binary" and op != Op.BATCH_NORM:
            key, results = self._binary(node, data, shapes[0])
        else:
            if family == "matmul":
                has_matrix = self.is_static(node.inputs[1]) and len(node.inputs[1].dims) == 2
                op = Op.DENSE if node.op == Op.DENSE or has_matrix else Op.MATMUL
            operands: Sequence[tuple[str, Sequence[int]]] = data
            if op in TAKES_CONSTANTS:
                given = iter(data)
                operands = [self.constant(t.name, t.dims) if self.is_static(t) else next(given) for t in node.inputs]
            # nn-Meter takes a Slice for the split of an image.
            kind = "StridedSlice" if op == Op.SLICE and len(data[0][1]) != 4 else from_op(op)
            key = self.add(node.name, kind, operands, shapes, self._attributes(node, shapes[0], perm))
        self.made.update(dict.fromkeys(results, self._activated(node, key)))

    def _activated(self, node: Node, key: str) -> str:
        """An activation inside an op becomes an op of its own."""
        if not (activation := node.activation):
            return key
        kind, shape = from_op(_SAME_AS.get(activation, activation)), self.shape(node.outputs[0])
        return self.add(f"{node.name}/{kind}", kind, [(key, shape)], [shape])

    def source(self, tensor: Tensor) -> str:
        if tensor not in self.made:  # an input, or state that the runtime keeps
            shape = list(self.shape(tensor))
            self.made[tensor] = self.add(tensor.name, "Placeholder", [], [shape], {"shape": shape})
        return self.made[tensor]

    def _window(self, node: Node, data: tuple[str, Shape], result: Shape) -> str:
        """A window along one axis is written as one line of an image."""
        attrs, (key, source) = node.attrs, data
        kernel, strides, dilations = ([1, *each][-2:] for each in (attrs.kernel, attrs.strides, attrs.dilations))
        pads, wanted = attrs.pads, result
        if len(source) == 3:
            pads, result = (0, pads[0], 0, pads[1]), (result[0], 1, *result[1:])
            image = (source[0], 1, *source[1:])
            key, source = self.add(f"{node.name}/image", "Reshape", [data], [image], {"shape": list(image)}), image
        same = any(pads) and tuple(pads) == same_pads(source[1:3], kernel, strides, dilations)
        attr = {"strides": strides, "padding": "SAME" if same else "VALID", "data_format": "NHWC"}
        attr["pads"] = [0] * 4 if same else [pads[0], pads[2], pads[1], pads[3]]
        if node.op.family == "pool":
            attr["ksize"] = kernel
        else:
            depth = source[-1] // attrs.groups
            matrix = [source[-1], result[-1] // source[-1]] if node.op == Op.DEPTHWISE_CONV else [depth, result[-1]]
            attr |= {"kernel_shape": kernel, "dilations": dilations, "weight_shape": kernel + matrix}
        key = self.add(node.name, from_op(node.op), [(key, source)], [result], attr)
        if wanted != result:
            key = self.add(f"{node.name}/line", "Reshape", [(key, result)], [wanted], {"shape": list(wanted)})
        return key

    def _spelled_out(self, node: Node, data: tuple[str, Shape]) -> str:
        name, shape = node.name, data[1]
        key = self.add(f"{name}/add", "Add", [data, self.constant(f"{name}/add", (), 3.0)], [shape])
        key = self.add(f"{name}/Relu6", "Relu6", [(key, shape)], [shape])
        key = self.add(f"{name}/mul", "Mul", [(key, shape), self.constant(f"{name}/mul", (), 1 / 6)], [shape])
        return self.add(name, "Mul", [data, (key, shape)], [shape]) if node.op == Op.HARD_SWISH else key

    def _per_channel(self, node: Node) -> bool:
        fixed, shape = [tensor for tensor in node.inputs if self.is_static(tensor)], self.shape(node.outputs[0])
        return len(node.inputs) == 2 and len(fixed) == 1 and len(shape) > 1 and 1 < fixed[0].size == shape[-1]

    def _binary(self, node: Node, data: list[tuple[str, Shape]], shape: Shape) -> tuple[str, tuple[Tensor, ...]]:
        """A scale and an offset for each channel are a batch norm, which nn-Meter prices apart from a sum."""
        layout, readers = {"data_format": "NHWC"}, self.readers.get(node.outputs[0], [])
        if self._per_channel(node) and node.op == Op.ADD:
            return self.add(node.name, "BiasAdd", data, [shape], layout), node.outputs
        scales = self._per_channel(node) and node.op == Op.MUL and not node.activation
        if scales and len(readers) == 1 and readers[0].op == Op.ADD and self._per_channel(readers[0]):
            self.written.add(offset := readers[0])
            return self._activated(offset, self.add(node.name, "FusedBatchNorm", data, [shape], layout)), offset.outputs
        operands: list[tuple[str, Sequence[int]]] = list(data)
        for tensor in filter(self.is_static, node.inputs):
            dims = () if tensor.size == 1 else tensor.dims
            dims = (
                permuted(dims, layout_permutation(len(shape), True))
                if dims and node.outputs[0] in self.flipped
                else dims
            )
            value = float(tensor.value.flat[0]) if tensor.value is not None and not dims else None
            operands.append(self.constant(node.name, dims, value if value is not None and abs(value) < 1e38 else None))
        return self.add(node.name, from_op(node.op), operands, [shape]), node.outputs

    def _attributes(self, node: Node, result: Shape, perm: Shape | None) -> dict[str, Any]:
        attrs, source = node.attrs, node.inputs[0]
        if source in self.flipped:
            attrs = permuted_attrs(attrs, layout_permutation(len(source.dims), True))
        if perm:
            return {"perm": list(perm)}
        if node.op == Op.BATCH_NORM:
            return {"data_format": "NHWC"}
        if node.op == Op.RESHAPE:
            return {"shape": list(result)}
        if node.op.family == "reduce":
            return {"reduction_indices": list(attrs.axes or range(len(source.dims)))}
        if node.op == Op.LRN:
            return {"depth_radius": attrs.size // 2}
        if isinstance(attrs, Axis):
            return {"split_dim" if node.op == Op.SPLIT else "axis": [attrs.axis % max(len(result), 1)]}
        return {}
