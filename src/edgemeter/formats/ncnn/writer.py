"""A generated model as a `.param` file, spelled as ncnn's converters spell it. It has no weights, and runs on zeros.

An op that ncnn has no layer for, or a batch of several, becomes a layer of an unknown type, which the runtime refuses.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from edgemeter.formats.ncnn import ops
from edgemeter.formats.ncnn.merging import merged
from edgemeter.formats.ncnn.param import Layer, param_text
from edgemeter.graph.model import Graph, Node, Shape, Tensor
from edgemeter.graph.ops import Op

Spelling = tuple[str, dict[int, Any]]  # a layer's type and parameters

_UNARY = {op: name for name, op in ops.UNARY_LAYERS.items()}
_NORMS = {op: name for name, op in ops.NORMS.items()}
_CARRY_ACTIVATIONS = ("Convolution", "Deconvolution", "InnerProduct")
_ARGUMENTS = {Op.CLIP: [0.0, 6.0], Op.LEAKY_RELU: [0.1], Op.HARD_SWISH: [1 / 6, 0.5]}
_NONE: Spelling = "(none)", {}


def write_ncnn(graph: Graph) -> bytes:
    layers = [Layer("Input", tensor.name, [], [tensor.name], _sizes(tensor.dims)) for tensor in graph.inputs]
    readers = Counter(tensor.name for node in graph.nodes for tensor in node.inputs)
    for node in graph.nodes:
        fits = all(t.constant or (t.dims[:1] == (1,) and 1 < len(t.dims) < 6) for t in (*node.inputs, *node.outputs))
        op, last, names = Op.CLIP if node.op == Op.RELU6 else node.op, layers[-1], [t.name for t in node.outputs]
        is_fused = op in ops.ACTIVATIONS and last.type.startswith(_CARRY_ACTIVATIONS) and 9 not in last.params
        if is_fused and last.outputs == [node.inputs[0].name] and readers[node.inputs[0].name] == 1:
            fused = {9: ops.ACTIVATIONS.index(op)} | ({10: _ARGUMENTS[op]} if op in _ARGUMENTS else {})
            layers[-1] = last._replace(outputs=names, params=last.params | fused)
            continue
        kind, params = _spelling(node, op) if fits else _NONE
        inputs = [tensor.name for tensor in node.inputs if not tensor.constant]
        if kind in ("BinaryOp", "MatMul") and 1 not in params:
            inputs = [tensor.name for tensor in node.inputs]
            layers += (_stored(tensor, len(node.outputs[0].dims)) for tensor in node.inputs if tensor.constant)
        if op == Op.GLOBAL_AVERAGE_POOL and fits:
            layers.append(Layer("Pooling", f"{node.name}_pool", inputs, inputs := [f"{node.name}_pool"], {0: 1, 4: 1}))
        layers.append(Layer(kind, node.name, inputs, names, params))
    return param_text(_with_splits(list(merged(layers)))).encode()


def _sizes(shape: Shape) -> dict[int, int]:
    keys = (0, 1, 11, 2) if len(shape) > 4 else (0, 1, 2)
    return dict(zip(keys, shape[:0:-1] or (1,), strict=False))


def _stored(tensor: Tensor, rank: int) -> Layer:
    return Layer("MemoryData", tensor.name, [], [tensor.name], _sizes(((1,) * rank + tensor.dims)[-rank:]))


def _with_splits(layers: Sequence[Layer]) -> list[Layer]:
    """A blob has one reader. Each further one needs its own result of a Split."""
    readers, taken, found = Counter(name for layer in layers for name in layer.inputs), Counter[str](), []

    def own(name: str) -> str:
        taken[name] += 1
        return f"{name}_{taken[name]}" if readers[name] > 1 else name

    for layer in layers:
        found.append(layer._replace(inputs=list(map(own, layer.inputs))))
        for name in (tensor for tensor in layer.outputs if readers[tensor] > 1):
            found.append(Layer("Split", f"{name}_split", [name], [f"{name}_{i + 1}" for i in range(readers[name])], {}))
    return found


def _spelling(node: Node, op: Op) -> Spelling:
    if any(tensor.dtype != "float32" for tensor in (node.inputs[0], *node.outputs)):
        return _NONE
    if op.family in ("conv", "pool"):
        return _window(node)
    if op.family == "matmul":
        return _product(node)
    if op.family == "binary":
        return _binary(node)
    if op in (Op.CLIP, Op.LEAKY_RELU):
        return "Clip" if op == Op.CLIP else "ReLU", dict(enumerate(_ARGUMENTS[op]))
    if op in _UNARY or op in ops.UNARY_OPS:
        return (_UNARY[op], {}) if op in _UNARY else ("UnaryOp", {0: ops.UNARY_OPS.index(op)})
    return _along_axes(node)


def _window(node: Node) -> Spelling:
    window, rank = node.attrs, len(node.attrs.kernel)

    def by_axis(keys: Sequence[int], sizes: Shape) -> dict[int, int]:
        return dict(zip(keys, sizes[::-1], strict=False))

    starts, ends, suffix = window.pads[:rank], window.pads[rank:], "1D" if rank == 1 else ""
    if node.op.family == "pool":
        sizes = by_axis((1, 11), window.kernel) | by_axis((2, 12), window.strides)
        pads = by_axis((3, 13), starts) | by_axis((14, 15), ends)
        return f"Pooling{suffix}", {0: node.op == Op.AVERAGE_POOL, 5: 1} | sizes | pads
    params = {0: node.outputs[0].dims[1], 5: 1, 6: node.inputs[1].size}
    params |= by_axis((1, 11), window.kernel) | by_axis((2, 12), window.dilations) | by_axis((3, 13), window.strides)
    params |= by_axis((4, 14), starts) | by_axis((15, 16), ends)
    params |= {7: window.groups} if window.groups > 1 else {}
    params |= {8: 1 if window.groups > 1 else 2} if node.inputs[1].dtype == "int8" and rank == 2 else {}
    kind = "Deconvolution" if node.op == Op.CONV_TRANSPOSE else "Convolution"
    return kind + ("DepthWise" if window.groups > 1 else "") + suffix, params


def _product(node: Node) -> Spelling:
    (x, weights, *_), count = node.inputs, node.outputs[0].dims[-1]
    if node.op == Op.MATMUL:
        return ("MatMul", {}) if min(len(x.dims), len(weights.dims)) > 2 else _NONE
    if len(x.dims) == 2:
        return "InnerProduct", {0: count, 1: 1, 2: weights.size} | ({8: 2} if weights.dtype == "int8" else {})
    if len(x.dims) == 3 and weights.dtype == "float32":
        return "Gemm", {3: 1, 5: 1, 6: 1, 7: x.dims[1], 8: count, 9: x.dims[2], 10: 4}
    return _NONE


def _binary(node: Node) -> Spelling:
    if node.op in (Op.BATCH_NORM, Op.PRELU):
        return "BatchNorm" if node.op == Op.BATCH_NORM else "PReLU", {0: node.inputs[0].dims[1]}
    if node.op not in ops.BINARY_OPS or len({len(tensor.dims) for tensor in node.inputs if not tensor.constant}) != 1:
        return _NONE
    is_scalar = any(tensor.constant and tensor.size == 1 for tensor in node.inputs)
    return "BinaryOp", {0: ops.BINARY_OPS.index(node.op)} | ({1: 1, 2: 2.0} if is_scalar else {})


def _along_axes(node: Node) -> Spelling:
    op, settings, source, result = node.op, node.attrs, node.inputs[0].dims, node.outputs[0].dims
    axis = getattr(settings, "axis", len(source) - 1) - 1
    if axis < 0:
        return _NONE
    match op:
        case Op.RESHAPE | Op.GLOBAL_AVERAGE_POOL:
            return "Reshape", _sizes(result)
        case Op.SOFTMAX:
            return "Softmax", {0: axis, 1: 1}
        case Op.CONCAT:
            return "Concat", {0: axis}
        case Op.SPLIT:
            return "Slice", {0: [tensor.dims[axis + 1] for tensor in node.outputs], 1: axis}
        case Op.LAYER_NORM | Op.INSTANCE_NORM:
            return _NORMS[op], {0: source[-1 if op == Op.LAYER_NORM else 1]}
        case Op.LRN:
            return "LRN", {1: settings.size}
        case Op.RESIZE:
            return "Interp", {0: ops.RESIZE_MODES.index(settings.mode), 3: result[2], 4: result[3]}
        case Op.DEPTH_TO_SPACE | Op.SPACE_TO_DEPTH:
            return "PixelShuffle" if op == Op.DEPTH_TO_SPACE else "Reorg", {0: 2}
        case Op.TRANSPOSE if settings.perm[0] == 0:
            return "Permute", {0: ops.PERMUTATIONS[len(source) - 1].index(settings.perm[1:])}
        case Op.SLICE if max(settings.steps) == 1:
            ends = [start + size for start, size in zip(settings.starts[1:], result[1:], strict=True)]
            return "Crop", {9: settings.starts[1:], 10: ends, 11: list(range(len(ends)))}
        case Op.PAD if len(source) == 4 and settings.mode == "zeros":
            return "Padding", dict(zip((7, 0, 2, 8, 1, 3), settings.amounts[1:4] + settings.amounts[5:], strict=True))
        case _ if op in ops.REDUCTIONS and 0 not in settings.axes:
            return "Reduction", {0: ops.REDUCTIONS.index(op), 1: 0, 3: [each - 1 for each in settings.axes], 4: 1, 5: 1}
    return _NONE
