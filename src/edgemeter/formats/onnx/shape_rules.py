"""The shapes of common ONNX ops' results, as ONNX Runtime gives them.

They spare most models the import of the onnx package, which also rounds windows, scales and slices otherwise than
the runtime. A rule answers only where all is in order. Otherwise it raises a MISFITS, and the package is asked.
"""

from collections.abc import Callable, Mapping, Sequence
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np

from edgemeter.formats.onnx.messages import dtype_of
from edgemeter.graph.model import Shape, Slots, Tensor

_TO_THE_END = (2**31 - 1, 2**63 - 1)


class ShapeConflict(Exception):
    """The node cannot take inputs of these shapes."""


class Call(NamedTuple):
    """One node's operands and attributes."""

    op_type: str
    slots: Slots
    raw: Mapping[str, Any]
    opset: int
    results: int

    def tensor(self, slot: int) -> Tensor:
        if (found := self.slots[slot]) is None:
            raise LookupError(slot)
        return found

    def dims(self, slot: int = 0) -> Shape:
        return self.tensor(slot).dims

    def has(self, slot: int) -> bool:
        return slot < len(self.slots) and self.slots[slot] is not None

    def numbers(self, name: str, slot: int) -> Any:
        """A list that older opsets give as an attribute and newer ones as an operand. None if it is left out."""
        if not self.has(slot):
            return self.raw.get(name)
        _need((value := self.tensor(slot).value) is not None)
        return tuple(value.ravel().tolist())


def _need(condition: object) -> None:
    if not condition:
        raise ValueError("left to the onnx package")


def _axes(given: Sequence[int], rank: int) -> list[int]:
    axes = [range(rank)[axis] for axis in given]
    _need(len(set(axes)) == len(axes))
    return axes


def _with(shape: Shape, sizes: Mapping[int, int]) -> Shape:
    return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))


def _broadcast(*shapes: Shape) -> Shape:
    return shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)


def _steps(call: Call, count: int) -> tuple[Shape, Shape, Shape]:
    """A window's strides, dilations and explicit padding."""
    _need(isinstance(call.raw.get("auto_pad", ""), str))
    strides, dilations = (call.raw.get(key) or (1,) * count for key in ("strides", "dilations"))
    pads = (call.raw.get("auto_pad", "NOTSET") == "NOTSET" and call.raw.get("pads")) or (0,) * 2 * count
    _need(len(strides) == len(dilations) == len(pads) / 2 == count and min(*strides, *dilations) > 0 <= min(pads))
    return strides, dilations, pads


def _is_same(call: Call) -> bool:
    return bool(call.raw.get("auto_pad", "").startswith("SAME"))


def _conv(call: Call) -> Shape:
    (batch, _, *sizes), (filters, _, *kernel) = call.dims(), call.dims(3 if call.op_type == "QLinearConv" else 1)
    strides, dilations, pads = _steps(call, len(sizes))
    found = []
    for axis, (size, width) in enumerate(zip(sizes, call.raw.get("kernel_shape") or kernel, strict=True)):
        room = size + pads[axis] + pads[len(sizes) + axis] - dilations[axis] * (width - 1) - 1
        found.append((size - 1 if _is_same(call) else room) // strides[axis] + 1)
    _need(min(found) > 0)
    return batch, filters, *found


def _conv_transpose(call: Call) -> Shape:
    """With SAME padding, `output_padding` never makes the result larger than the input times the stride."""
    (batch, _, *sizes), (_, filters, *kernel) = call.dims(), call.dims(1)
    strides, dilations, pads = _steps(call, len(sizes))
    _need("output_shape" not in call.raw)
    found, extra = [], call.raw.get("output_padding") or (0,) * len(sizes)
    for axis, (size, width, more) in enumerate(zip(sizes, kernel, extra, strict=True)):
        full = (size - 1) * strides[axis] + (width - 1) * dilations[axis] + 1 + more
        found.append(min(size * strides[axis], full) if _is_same(call) else full - pads[axis] - pads[len(sizes) + axis])
    return batch, filters * call.raw.get("group", 1), *found


def _pool(call: Call) -> Shape:
    """No window starts in the padding at the end, and SAME padding is worked out as if there were no dilation."""
    (batch, channels, *sizes), rounds_up, found = call.dims(), call.raw.get("ceil_mode"), []
    strides, dilations, pads = _steps(call, len(sizes))
    for axis, (size, width, stride) in enumerate(zip(sizes, call.raw["kernel_shape"], strides, strict=True)):
        before, total = pads[axis], pads[axis] + pads[len(sizes) + axis]
        if _is_same(call):
            total = (-(-size // stride) - 1) * stride + width - size
            before = int((total + (call.raw["auto_pad"] == "SAME_LOWER")) / 2)
        room = size + total - dilations[axis] * (width - 1) - 1
        steps = -(-room // stride) if rounds_up else int(room / stride)
        found.append(steps if rounds_up and steps * stride >= size + before else steps + 1)
    if min(found) < 0:
        raise ShapeConflict("its window is larger than its input")
    return batch, channels, *found


def _matmul(call: Call) -> Shape:
    left, right = call.dims(), call.dims(3 if call.op_type == "QLinearMatMul" else 1)
    _need(len(right) > 1 and left[-1] == right[-2])
    return *_broadcast(left[:-2], right[:-2]), *left[-2:-1], right[-1]


def _gemm(call: Call) -> Shape:
    rows, depth = call.dims()[:: -1 if call.raw.get("transA") else 1]
    weights_depth, columns = call.dims(1)[:: -1 if call.raw.get("transB") else 1]
    _need(depth == weights_depth)
    return rows, columns


def _reduce(call: Call) -> Shape:
    shape = call.dims()
    given = (call.raw.get("axis", 0),) if call.op_type.startswith("Arg") else call.numbers("axes", 1)
    axes = _axes(given or (() if call.raw.get("noop_with_empty_axes") else range(len(shape))), len(shape))
    if call.raw.get("keepdims", 1):
        return _with(shape, dict.fromkeys(axes, 1))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _reshape(call: Call) -> Shape:
    source, copies_zeros = call.dims(), not call.raw.get("allowzero")
    sizes = [source[axis] if size == 0 and copies_zeros else size for axis, size in enumerate(call.numbers("shape", 1))]
    if -1 in sizes:
        sizes[sizes.index(-1)] = prod(source) // -prod(sizes)
    _need(prod(sizes) == prod(source))
    return tuple(sizes)


def _flatten(call: Call) -> Shape:
    shape, axis = call.dims(), call.raw.get("axis", 1)
    _need(abs(axis) <= len(shape))
    return prod(shape[:axis]), prod(shape[axis:])


def _squeeze(call: Call) -> Shape:
    shape, given = call.dims(), call.numbers("axes", 1)
    axes = [axis for axis, size in enumerate(shape) if size == 1] if given is None else _axes(given, len(shape))
    _need(all(shape[axis] == 1 for axis in axes))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _unsqueeze(call: Call) -> Shape:
    sizes, given = list(call.dims()), call.numbers("axes", 1)
    for axis in sorted(_axes(given, len(sizes) + len(given))):
        sizes.insert(axis, 1)
    return tuple(sizes)


def _transpose(call: Call) -> Shape:
    shape = call.dims()
    order = call.raw.get("perm") or range(len(shape))[::-1]
    _need(sorted(order) == list(range(len(shape))))
    return tuple(shape[axis] for axis in order)


def _concat(call: Call) -> Shape:
    shapes = [call.dims(slot) for slot in range(len(call.slots))]
    (axis,) = _axes([call.raw["axis"]], len(shapes[0]))
    _need(len({_with(shape, {axis: 0}) for shape in shapes}) == 1)
    return _with(shapes[0], {axis: sum(shape[axis] for shape in shapes)})


def split_shapes(call: Call) -> list[Shape]:
    shape = call.dims()
    (axis,) = _axes([call.raw.get("axis", 0)], len(shape))
    sizes = call.numbers("split", 1) or (shape[axis] // call.results,) * call.results
    _need(sum(sizes) == shape[axis])
    return [_with(shape, {axis: size}) for size in sizes]


def slices(call: Call) -> list[slice]:
    """One for each axis. Going backwards, the largest integer as the end means the start."""
    shape, starts, ends = call.dims(), call.numbers("starts", 1), call.numbers("ends", 2)
    axes = _axes(call.numbers("axes", 3) or range(len(starts)), len(shape))
    found = [slice(None)] * len(shape)
    for axis, start, end, step in zip(axes, starts, ends, call.numbers("steps", 4) or (1,) * len(axes), strict=True):
        found[axis] = slice(max(start, -shape[axis]), None if step < 0 and end in _TO_THE_END else end, step)
    return found


def _gather(call: Call) -> Shape:
    shape = call.dims()
    (axis,) = _axes([call.raw.get("axis", 0)], len(shape))
    return *shape[:axis], *call.dims(1), *shape[axis + 1 :]


def _pad(call: Call) -> Shape:
    shape, pads = call.dims(), call.numbers("pads", 1)
    axes = _axes(call.numbers("axes", 3) or range(len(shape)), len(shape))
    sides = zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True)
    return _with(shape, {axis: shape[axis] + before + after for axis, before, after in sides})


def _resize(call: Call) -> Shape:
    """Sizes are multiplied in float32, where 10 times 0.7 is 7 and not just under it."""
    shape = call.dims()
    axes = _axes(call.raw.get("axes") or range(len(shape)), len(shape))
    if scales := call.numbers("scales", 2 if len(call.slots) > 2 else 1):
        pairs = zip(axes, scales, strict=True)
        return _with(shape, {axis: int(np.float32(shape[axis]) * np.float32(scale)) for axis, scale in pairs})
    _need(call.raw.get("keep_aspect_ratio_policy", "stretch") == "stretch")
    return _with(shape, dict(zip(axes, call.numbers("sizes", 3), strict=True)))


def _range(call: Call) -> Shape:
    (start,), (limit,), (step,) = (call.numbers("", slot) for slot in range(3))
    return (max(ceil((limit - start) / step), 0),)


def _elementwise(call: Call) -> Shape:
    _need(call.opset >= 7)  # before that, broadcasting went by attributes
    return _broadcast(*map(call.dims, range(len(call.slots))))


_LIKE_INPUT = """
Abs BatchNormalization Cast Ceil Clip Cos CumSum DequantizeLinear Dropout DynamicQuantizeLinear Elu Erf Exp Floor Gelu
HardSigmoid HardSwish Identity InstanceNormalization IsNaN LRN LayerNormalization LeakyRelu Log LogSoftmax Mish Neg Not
PRelu QuantizeLinear Reciprocal Relu Round ScatterND Selu Sigmoid Sin Softmax Softplus Sqrt Tanh Trilu
"""
_COMPARISONS = "Equal Greater GreaterOrEqual Less LessOrEqual"
_ROWS: dict[str, Callable[[Call], Shape]] = {
    _LIKE_INPUT: Call.dims,
    f"Add And Div Max Min Mod Mul Or Pow Sub Sum Where {_COMPARISONS}": _elementwise,
    "Conv ConvInteger QLinearConv": _conv,
    "ConvTranspose": _conv_transpose,
    "AveragePool LpPool MaxPool": _pool,
    "GlobalAveragePool GlobalMaxPool": lambda call: (*call.dims()[:2], *(1 for _ in call.dims()[2:])),
    "MatMul MatMulInteger QLinearMatMul": _matmul,
    "Gemm": _gemm,
    "ArgMax ArgMin ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum": _reduce,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Concat": _concat,
    "Slice": lambda call: tuple(len(range(size)[part]) for size, part in zip(call.dims(), slices(call), strict=True)),
    "Gather": _gather,
    "Pad": _pad,
    "Resize Upsample": _resize,
    "Expand": lambda call: _broadcast(call.dims(), call.numbers("shape", 1)),
    "Tile": lambda call: tuple(size * times for size, times in zip(call.dims(), call.numbers("", 1), strict=True)),
    "Shape": lambda call: (len(call.dims()[call.raw.get("start") : call.raw.get("end")]),),
    "ConstantOfShape": lambda call: tuple(call.numbers("", 0)),
    "Range": _range,
}
_SHAPES = {name: rule for names, rule in _ROWS.items() for name in names.split()}

_TYPE_ROWS: dict[str, Callable[[Call], str]] = {
    f"IsNaN {_COMPARISONS}": lambda call: "bool",
    "ArgMax ArgMin Shape": lambda call: "int64",
    "ConvInteger MatMulInteger": lambda call: "int32",
    "DynamicQuantizeLinear": lambda call: "uint8",
    "QLinearConv QLinearMatMul": lambda call: call.tensor(7).dtype,
    "Where": lambda call: call.tensor(1).dtype,
    "DequantizeLinear": lambda call: dtype_of(code) if (code := call.raw.get("output_dtype")) else call.tensor(1).dtype,
    "QuantizeLinear": lambda call: call.tensor(2).dtype if call.has(2) else dtype_of(call.raw.get("output_dtype") or 2),
    "Cast": lambda call: dtype_of(call.raw["to"]),
    "ConstantOfShape": lambda call: dtype_of(getattr(call.raw.get("value"), "data_type", 1)),
}
_TYPES = {name: rule for names, rule in _TYPE_ROWS.items() for name in names.split()}


def results_of(call: Call) -> list[tuple[Shape, str]]:
    """The shape and type of each result."""
    dtype = _TYPES[call.op_type](call) if call.op_type in _TYPES else call.tensor(0).dtype
    if call.op_type == "Split":
        return [(shape, dtype) for shape in split_shapes(call)]
    shape = _SHAPES[call.op_type](call)
    others: dict[str, list[tuple[Shape, str]]] = {
        "MaxPool": [(shape, "int64")],
        "Dropout": [(shape, "bool" if call.opset >= 10 else dtype)],
        "DynamicQuantizeLinear": [((), "float32"), ((), "uint8")],
    }
    return [(shape, dtype), *others.get(call.op_type, ())][: call.results]
