"""A model's ops as ExecuTorch's exporter spells them, each tagged with whether its XNNPACK delegate takes it."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import prod

import numpy as np
from msgspec.structs import replace

from edgemeter.formats.executorch import UNDELEGATED, VIEW, XNNPACK
from edgemeter.graph.attrs import Attrs, Axis, MatMul, Reduce, Slice, Transpose, Window
from edgemeter.graph.model import Graph, Node, Quantization, Shape, Tensor
from edgemeter.graph.ops import Op, ops_named

_CLAMPS = ops_named("relu relu6")
_TAKE_A_CLAMP = ops_named("conv depthwise_conv conv_transpose dense add sub")
_IN_EIGHT_BITS = (
    _TAKE_A_CLAMP | _CLAMPS | ops_named("mul clip concat max_pool global_average_pool reshape transpose slice")
)
_IN_EIGHT_BITS |= ops_named("quantize dequantize")
_IN_FLOAT = _IN_EIGHT_BITS | ops_named(
    "matmul div maximum minimum prelu average_pool resize pad softmax sigmoid tanh gelu hard_swish leaky_relu "
    "abs neg square sqrt rsqrt exp log sin cos floor ceil"
)
# PyTorch's names of the views that stay copies.
_NEVER_TAKEN = frozenset((UNDELEGATED, "squeeze", "unsqueeze", "select", "alias", "as_strided"))
_MOST_PARTS = 5  # of one concatenation


class Decomposition:
    """`free` has the ops that cost nothing, and `same` what stands for each of their results."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self.free: list[Node] = []
        self.same: dict[Tensor, Tensor] = {}
        self._uses = Counter([*graph.outputs, *(tensor for node in graph.walk() for tensor in node.inputs)])
        self._producer: dict[Tensor, Node] = {}
        for node in graph.nodes:
            self._node = replace(node, inputs=tuple(self.same.get(each, each) for each in node.inputs))
            is_sized = all(each.shape is not None and each.size for each in node.inputs + node.outputs)
            if node.bodies or not (is_sized and node.inputs and node.outputs):
                self.nodes.append(node if node.bodies else self._node)
            else:
                _RULES.get(node.op, Decomposition._keep)(self, self._node)

    def _keep(self, node: Node) -> None:
        """An op that the delegate has no 8-bit form of runs in float, between two conversions."""
        result = node.outputs[0]
        if _is_quantized(result) and node.op != Op.QUANTIZE and not (node.op in _IN_EIGHT_BITS and self._takes(node)):
            floats = [
                replace(each, name=f"{each.name}/float", dtype="float32", quantization=None) for each in node.outputs
            ]
            self._keep(replace(node, inputs=tuple(map(self._in_float, node.inputs)), outputs=tuple(floats)))
            for source, target in zip(floats, node.outputs, strict=True):
                self._step(Op.QUANTIZE, source, result=target)
            return
        if node.op.family == "reduce" and _is_quantized(node.inputs[0]) and not _is_quantized(result):
            node.inputs = (self._in_float(node.inputs[0]),)
        node.backend = XNNPACK if self._takes(node) else None
        self.nodes.append(node)
        self._producer.update(dict.fromkeys(node.outputs, node))

    def _in_float(self, tensor: Tensor) -> Tensor:
        if not _is_quantized(tensor):
            return tensor
        widened = replace(tensor, name=f"{tensor.name}/widened", dtype="float32", quantization=None, value=None)
        return widened if tensor.constant else self._step(Op.DEQUANTIZE, tensor, result=widened)

    def _takes(self, node: Node) -> bool:
        op, attrs, data = node.op, node.attrs, node.inputs[0]
        operands = node.inputs if op.family == "binary" else (data,)
        has_numbers = all("float" in each.dtype or each.quantization for each in operands)
        if op not in _IN_FLOAT or node.source_op.lower() in _NEVER_TAKEN or not has_numbers:
            return False
        match op:
            case Op.CONV | Op.DEPTHWISE_CONV | Op.CONV_TRANSPOSE:
                return len(data.dims) == 4 and self._is_stored(node.inputs[1])
            case Op.AVERAGE_POOL:
                return len(data.dims) == 4 and not (attrs.rounds_up or (attrs.counts_pads and any(attrs.pads)))
            case Op.MAX_POOL:
                return len(data.dims) == 4 and all(a <= b for a, b in zip(attrs.strides, attrs.kernel, strict=True))
            case Op.GLOBAL_AVERAGE_POOL:
                return len(data.dims) == len(node.outputs[0].dims) == 4
            case Op.RESIZE:
                return len(data.dims) == 4 and attrs.mode == "linear"
            case Op.SOFTMAX:
                return getattr(attrs, "axis", -1) in (-1, len(data.dims) - 1)
            case Op.SLICE:
                return set(getattr(attrs, "steps", None) or (1,)) == {1}
            case Op.PAD:
                return bool(attrs.mode != "mirror")
        return True

    def _is_stored(self, weights: Tensor) -> bool:
        maker = self._producer.get(weights)
        return weights.constant or bool(maker and maker.op == Op.DEQUANTIZE and maker.inputs[0].constant)

    def _step(
        self,
        op: Op,
        *inputs: Tensor,
        shape: Sequence[int] | None = None,
        dtype: str | None = None,
        attrs: Attrs | None = None,
        result: Tensor | None = None,
        spelled: str | None = None,
    ) -> Tensor:
        """Part of the work of the op at hand. By default its result is like its first input."""
        node, like = self._node, inputs[0]
        name = f"{node.outputs[0].name}/{len(self.nodes)}"
        sizes = like.shape if shape is None else tuple(shape)
        result = result or Tensor(name, sizes, dtype or like.dtype, quantization=None if dtype else like.quantization)
        self._keep(
            replace(
                node,
                op=op,
                source_op=spelled or node.source_op,
                inputs=inputs,
                outputs=(result,),
                attrs=attrs,
                activation=None,
            )
        )
        return result

    def _number(self, like: Tensor, value: float) -> Tensor:
        name = f"{like.name}/number"
        return Tensor(name, (), "float32", constant=True, value=np.array(value, np.float32))

    def _drop(self, node: Node) -> None:
        source, result = node.inputs[0], node.outputs[0]
        self.same[result] = source
        self._uses[source] += self._uses[result] - 1
        self.free.append(node)

    def _anchor(self, node: Node, ops: frozenset[Op]) -> Node | None:
        """The delegated op before it, if nothing else reads that one's result."""
        maker = self._producer.get(data := node.inputs[0])
        is_free = maker and maker.op in ops and maker.backend and not maker.activation and self._uses[data] == 1
        return maker if is_free and node.source_op != UNDELEGATED else None

    def _identity(self, node: Node) -> None:
        if node.source_op == "alias" or node.inputs[0].shape != node.outputs[0].shape:
            self._keep(replace(node, op=Op.RESHAPE))
        else:
            self._drop(node)

    def _cast(self, node: Node) -> None:
        (self._drop if node.inputs[0].dtype == node.outputs[0].dtype else self._keep)(node)

    def _reshape(self, node: Node) -> None:
        is_trailing = node.source_op.lower() == "unsqueeze" and node.outputs[0].dims[:-1] == node.inputs[0].dims
        node = replace(node, inputs=node.inputs[:1], source_op="view" if is_trailing else node.source_op)
        is_view = not self._takes(node) and node.source_op.lower() not in _NEVER_TAKEN
        self._keep(replace(node, source_op=VIEW) if is_view else node)

    def _clamp(self, node: Node) -> None:
        if anchor := self._anchor(node, _TAKE_A_CLAMP):
            anchor.activation = node.op
            self._drop(node)
        else:
            self._keep(node)

    def _batch_norm(self, node: Node) -> None:
        """One that no weights absorb becomes a depthwise convolution of one tap."""
        data, result = node.inputs[0], node.outputs[0]
        if self._anchor(node, _TAKE_A_CLAMP - {Op.ADD, Op.SUB}):
            return self._drop(node)
        if len(data.dims) not in (2, 3, 4) or node.attrs.channels_last or node.source_op == UNDELEGATED:
            return self._keep(node)
        if len(data.dims) == 2:
            image = replace(result, name=f"{result.name}/image", shape=(*data.dims, 1, 1))
            self._batch_norm(replace(node, inputs=(self._view(data, image.dims),), outputs=(image,)))
            self._step(Op.RESHAPE, image, result=result, spelled="view")
            return None
        count, ones = data.dims[1], (1,) * (len(data.dims) - 2)
        weights = Tensor(f"{result.name}/scale", (count, 1, *ones), data.dtype, constant=True)
        window = Window(False, ones, ones, ones, (0, 0) * len(ones), count)
        bias = replace(weights, name=f"{result.name}/shift", shape=(count,))
        return self._window(replace(node, op=Op.DEPTHWISE_CONV, inputs=(data, weights, bias), attrs=window))

    def _window(self, node: Node) -> None:
        """The delegate has only images, so a sequence becomes one that is one pixel wide."""
        window, (data, *weights), result = node.attrs, node.inputs, node.outputs[0]
        if len(data.dims) != 3 or window.channels_last or not all(map(self._is_stored, weights[:1])):
            return self._keep(node)
        kernel, strides, dilations = ((*each, 1) for each in (window.kernel, window.strides, window.dilations))
        window = Window(False, kernel, strides, dilations, (window.pads[0], 0, window.pads[1], 0), window.groups)
        weights[:1] = [replace(each, shape=(*each.dims, 1)) if each.constant else each for each in weights[:1]]
        image = replace(result, name=f"{result.name}/image", shape=(*result.dims, 1))
        self._keep(replace(node, inputs=(self._view(data, (*data.dims, 1)), *weights), outputs=(image,), attrs=window))
        self._step(Op.RESHAPE, image, result=result, spelled="view")
        return None

    def _view(self, tensor: Tensor, shape: Shape) -> Tensor:
        return self._step(Op.RESHAPE, tensor, shape=shape, spelled="view")

    def _swapped(self, tensor: Tensor) -> Tensor:
        *leading, rows, columns = tensor.dims
        perm = (*range(len(leading)), len(leading) + 1, len(leading))
        return self._step(Op.TRANSPOSE, tensor, shape=(*leading, columns, rows), attrs=Transpose(perm))

    def _product(self, node: Node) -> None:
        data, other, *rest = node.inputs
        result = node.outputs[0]
        if node.source_op == UNDELEGATED or min(len(data.dims), len(other.dims)) < 2 or node.attrs.experts:
            self._keep(node if node.op == Op.DENSE else replace(node, source_op=UNDELEGATED))
        elif len(other.dims) == 2 and self._is_stored(other):
            weights = other if node.attrs.transposed or not other.constant else replace(other, shape=other.dims[::-1])
            attrs = replace(node.attrs, transposed=True)
            self._keep(replace(node, op=Op.DENSE, inputs=(data, weights, *rest), attrs=attrs))
        elif node.source_op in ("bmm", "einsum") or node.op == Op.DENSE:
            self._keep(node)
        else:
            self._matmul(data, self._swapped(other) if node.attrs.transposed else other, result)

    def _matmul(self, left: Tensor, right: Tensor, result: Tensor | None = None) -> Tensor:
        """Both are broadcast to the same batch, which is a copy even where it changes nothing, and then flattened."""
        batch = np.broadcast_shapes(left.dims[:-2], right.dims[:-2])
        rows, depth, columns = *left.dims[-2:], right.dims[-1]
        stacks = []
        for tensor in map(self._in_float, (left, right)):
            whole = self._step(Op.BROADCAST, tensor, shape=(*batch, *tensor.dims[-2:]), spelled="expand")
            stacks.append(self._view(whole, (prod(batch), *tensor.dims[-2:])))
        product = self._step(Op.MATMUL, *stacks, shape=(prod(batch), rows, columns), attrs=MatMul(depth))
        if result and _is_quantized(result):
            return self._step(Op.QUANTIZE, self._view(product, result.dims), result=result)
        return self._step(Op.RESHAPE, product, shape=(*batch, rows, columns), result=result, spelled="view")

    def _attention(self, node: Node) -> None:
        """Its softmax is a safe one, which finds the rows that are all masked, and gives zeros for them."""
        if len(node.inputs) < 3 or any(len(each.dims) != 4 for each in (*node.inputs[:3], node.outputs[0])):
            return self._keep(node)
        (queries, keys, values, *masks), step = node.inputs, self._step
        heads = queries.dims[1]
        keys, values = (
            each if each.dims[1] == heads else step(Op.BROADCAST, each, shape=(each.dims[0], heads, *each.dims[2:]))
            for each in (keys, values)
        )
        scaled = (step(Op.MUL, x, self._number(x, 0.35), spelled=UNDELEGATED) for x in (queries, self._swapped(keys)))
        scores = self._matmul(*scaled)
        if node.attrs.causal:
            masks = [Tensor(f"{node.name}/causal", scores.dims[2:], "bool", constant=True)]
        for mask in masks[:1]:
            if mask.dtype == "bool":
                mask = step(Op.SELECT, mask, self._number(mask, 0), self._number(scores, -1e9), dtype=scores.dtype)
            scores = step(Op.ADD, scores, mask)
        weights = step(Op.SOFTMAX, scores, attrs=Axis(-1))
        is_live = step(Op.LOGICAL_NOT, step(Op.EQUAL, scores, self._number(scores, -np.inf), dtype="bool"))
        has_live = step(Op.REDUCE_ANY, is_live, shape=(*scores.dims[:-1], 1), attrs=Reduce((3,)))
        choices = step(Op.LOGICAL_NOT, has_live), step(Op.FILL, weights), weights
        mixed = self._matmul(step(Op.SELECT, *choices, shape=scores.dims, dtype=scores.dtype), values)
        batch, _, length, depth = mixed.dims
        by_token = step(Op.TRANSPOSE, mixed, shape=(length, batch, heads, depth), attrs=Transpose((2, 0, 1, 3)))
        step(Op.TRANSPOSE, by_token, result=node.outputs[0], attrs=Transpose((1, 2, 0, 3)))
        return None

    def _silu(self, node: Node) -> None:
        data = node.inputs[0]
        self._step(Op.MUL, data, self._step(Op.SIGMOID, data), result=node.outputs[0])

    def _hard_sigmoid(self, node: Node) -> None:
        data = self._in_float(node.inputs[0])
        clamped = self._step(Op.CLIP, self._step(Op.RELU, self._step(Op.ADD, data, self._number(data, 3))))
        self._step(Op.DIV, clamped, self._number(clamped, 6), result=node.outputs[0])

    def _rms_norm(self, node: Node) -> None:
        (data, *gains), step = node.inputs, self._step
        power = step(Op.MEAN, step(Op.SQUARE, data), shape=(*data.dims[:-1], 1), attrs=Reduce((len(data.dims) - 1,)))
        factor = step(Op.RSQRT, step(Op.ADD, power, self._number(power, 1e-6)))
        operands = (step(Op.MUL, data, factor), gains[0]) if gains else (data, factor)
        step(Op.MUL, *operands, result=node.outputs[0])

    def _vector_norm(self, node: Node) -> None:
        if node.source_op in ("var", "std"):
            return self._keep(node)
        data, result = node.inputs[0], node.outputs[0]
        squares = self._step(Op.POW, data, self._number(data, 2))
        total = self._step(Op.SUM, squares, shape=result.dims, attrs=node.attrs)
        self._step(Op.POW, total, self._number(total, 0.5), result=result)
        return None

    def _pow(self, node: Node) -> None:
        exponent = node.inputs[-1].value
        is_square = exponent is not None and exponent.size == 1 and exponent == 2 and node.source_op != UNDELEGATED
        self._keep(replace(node, op=Op.SQUARE, inputs=node.inputs[:1]) if is_square else node)

    def _mean(self, node: Node) -> None:
        rank = len(node.inputs[0].dims)
        axes = sorted(axis % max(rank, 1) for axis in node.attrs.axes or ())
        is_pool = rank == len(node.outputs[0].dims) == 4 and axes in ([2, 3], [1, 2] * (node.source_op == "MEAN"))
        is_pool = is_pool and bool(axes) and node.source_op != UNDELEGATED
        self._keep(replace(node, op=Op.GLOBAL_AVERAGE_POOL if is_pool else Op.MEAN, inputs=node.inputs[:1]))

    def _slice(self, node: Node) -> None:
        """One that keeps everything is copied whole."""
        if node.inputs[0].shape == node.outputs[0].shape:
            node = replace(node, op=Op.RESHAPE, source_op="alias", inputs=node.inputs[:1], attrs=None)
        self._keep(node)

    def _unpack(self, node: Node) -> None:
        data = node.inputs[0]
        axis, ones = node.attrs.axis % len(data.dims), (1,) * len(data.dims)
        for index, result in enumerate(node.outputs):
            starts = tuple(index * (each == axis) for each in range(len(data.dims)))
            shape = (*data.dims[:axis], 1, *data.dims[axis + 1 :])
            part = self._step(Op.SLICE, data, shape=shape, attrs=Slice(ones, starts))
            self._step(Op.RESHAPE, part, result=result, spelled="squeeze")

    def _pack(self, node: Node) -> None:
        result = node.outputs[0]
        axis = node.attrs.axis % len(result.dims)
        shape = (*result.dims[:axis], 1, *result.dims[axis + 1 :])
        parts = [self._step(Op.RESHAPE, each, shape=shape, spelled="unsqueeze") for each in node.inputs]
        self._concat(replace(node, op=Op.CONCAT, inputs=tuple(parts)))

    def _concat(self, node: Node) -> None:
        parts, result = list(node.inputs), node.outputs[0]
        axis = node.attrs.axis % len(result.dims)
        while len(parts) > _MOST_PARTS and self._takes(node):
            length = sum(each.dims[axis] for each in parts[:_MOST_PARTS])
            shape = (*result.dims[:axis], length, *result.dims[axis + 1 :])
            parts[:_MOST_PARTS] = [self._step(Op.CONCAT, *parts[:_MOST_PARTS], shape=shape, attrs=node.attrs)]
        (self._keep if len(parts) > 1 else self._drop)(replace(node, inputs=tuple(parts)))


def _is_quantized(tensor: Tensor) -> bool:
    return isinstance(tensor.quantization, Quantization) and tensor.dtype in ("int8", "uint8")


_RULES: dict[Op, Callable[[Decomposition, Node], None]] = {
    **dict.fromkeys((op for op in Op if op.family in ("conv", "pool")), Decomposition._window),
    **dict.fromkeys(_CLAMPS, Decomposition._clamp),
    **dict.fromkeys((Op.DENSE, Op.MATMUL), Decomposition._product),
    **dict.fromkeys((Op.MEAN, Op.GLOBAL_AVERAGE_POOL), Decomposition._mean),
    Op.IDENTITY: Decomposition._identity,
    Op.CAST: Decomposition._cast,
    Op.RESHAPE: Decomposition._reshape,
    Op.BATCH_NORM: Decomposition._batch_norm,
    Op.ATTENTION: Decomposition._attention,
    Op.SILU: Decomposition._silu,
    Op.HARD_SIGMOID: Decomposition._hard_sigmoid,
    Op.RMS_NORM: Decomposition._rms_norm,
    Op.REDUCE_NORM: Decomposition._vector_norm,
    Op.POW: Decomposition._pow,
    Op.SLICE: Decomposition._slice,
    Op.UNPACK: Decomposition._unpack,
    Op.PACK: Decomposition._pack,
    Op.CONCAT: Decomposition._concat,
}
