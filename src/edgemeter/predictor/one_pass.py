"""From IR of a plain CNN straight to its KernelTable, in one pass and with no Graph.

This is a shortcut past `formats.ir_reader` and `kernels.lower`, for the ops that architecture searches use and for
runtimes that fuse as TFLite does. It gives what they give, which a test holds it to, and declines anything else.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from struct import Struct, pack
from struct import error as StructError
from typing import Any

import msgspec

from edgemeter.formats.nn_meter.reader import FORMAT, IR, with_axes
from edgemeter.formats.tensorflow import ops as tf_ops
from edgemeter.graph.model import MAX_NODES, Node, Shape, Tensor, checked_shape
from edgemeter.graph.order import running_order
from edgemeter.lowering.kernel_graph import KernelNode, Rules
from edgemeter.lowering.kernels import call_size
from edgemeter.lowering.rules.converters import CONVERTERS
from edgemeter.lowering.sizes import SIZERS, Loops
from edgemeter.predictor.cost_models import ROW, CostModels
from edgemeter.predictor.kernel_table import KernelTable

_OPS = {
    kind: tf_ops.to_op(kind)
    for kind in [
        "Conv2D",
        "DepthwiseConv2dNative",
        "MatMul",
        "MaxPool",
        "AvgPool",
        "FusedBatchNorm",
        "FusedBatchNormV2",
        "FusedBatchNormV3",
        "Relu",
        "Relu6",
        "Sigmoid",
        "Tanh",
        "Add",
        "AddV2",
        "BiasAdd",
        "Mul",
        "ConcatV2",
        "Reshape",
        "Squeeze",
        "Identity",
        "Mean",
        "Softmax",
        "Transpose",
        "Split",
    ]
} | {"Const": "constant", "Placeholder": "input"}
_WEIGHTED = ("conv", "dense")
_MERGING = frozenset(("relu", "relu6", "batch_norm"))
_WINDOWED = frozenset(("conv", "depthwise_conv", "max_pool", "average_pool"))
_CONCAT_ATTRIBUTES = frozenset(("axis", "N"))
_CLAMPING = frozenset((*_WEIGHTED, "add", "mul", "max_pool", "average_pool"))
_OTHER_RULES = ("pad+", "integer_pad+", "transpose+", "qdq:")  # they bear only on ops that are declined here

# A row, without its last four fields and with them: reuses_input, clamp, curve and residual.
_HEAD = Struct(f"{ROW.size // 8 - 4}d").pack
_WINDOW_HEAD = Struct("16s2d64s5d").pack  # the same, with what a window shares packed already
_TAILS = [[Struct("4d").pack(reuses, clamp, 0, 0) for clamp in (0, 1)] for reuses in (0, 1)]
_OUTPUT = 1 << 30  # so many users mark a tensor that leaves the model
_REMEMBERED = 20_000  # shapes and heads, after which they are forgotten
_SPELLINGS = 7  # sets of attributes that are kept for windows of one size
_SWISH_ADDED, _SWISH_CLAMPED, _SWISH_GATED, _SWISH_SCALED = range(1, 5)


class _Declined(Exception):
    pass


class _OutOfOrder(Exception):
    pass


class _Flow(msgspec.Struct, eq=False):  # with gc=False, freeing a long chain overflows the stack
    """A tensor, and the kernel that writes it. An op that is merged into that kernel shares its _Flow."""

    op: str  # "input" and "constant" are no kernels, and a "view" is one that costs nothing
    shape: Shape
    size: int
    users: int
    name: str = ""
    source_op: str = ""
    data: "_Flow | None" = None  # its first input
    stated: Any = None  # the shape as the IR has it; for a constant, its value
    head: bytes = b""
    clamp: bool = False
    fused: tuple[str, ...] = ()
    swish: int = 0  # how much of x * relu6(x + 3) / 6 this is
    start: "tuple[_Flow | None, _Flow] | None" = None  # that sum, unless it is this one, and x


def suits(rules: Rules) -> bool:
    return all(rule in CONVERTERS["tflite"] or rule.startswith(_OTHER_RULES) for rule in rules)


class OnePass:
    def __init__(self, cost_models: CostModels) -> None:
        self._pricer = cost_models
        self._shapes: dict[Any, tuple[Shape, int]] = {}
        self._windows: dict[Any, Sequence[tuple[dict[str, Any], bytes, bytes]]] = {}
        self._heads: dict[Any, bytes] = {}

    def table(self, name: str, ir: IR) -> KernelTable | None:
        """None for a model that needs the full reader, or that reader's account of what is wrong with it."""
        for memory in (self._shapes, self._windows, self._heads):
            if len(memory) > _REMEMBERED:
                memory.clear()
        try:
            try:
                return self._bill(name, ir, ir.items())
            except _OutOfOrder:
                order = running_order(ir, lambda key: [each for each in ir[key]["inbounds"] if each in ir])
                return self._bill(name, ir, [(key, ir[key]) for key in order])
        except (_Declined, LookupError, TypeError, ValueError, AttributeError, ArithmeticError, StructError):
            return None

    def _bill(self, model: str, ir: IR, entries: Iterable[tuple[str, Any]]) -> KernelTable:
        if len(ir) > MAX_NODES or "" in ir:
            raise _Declined
        edges: list[str] = []
        for entry in ir.values():
            edges += entry["inbounds"]
        counts = Counter(edges).get
        made: dict[str, _Flow] = {}
        ports: dict[str, list[_Flow]] = {}
        kernels: list[_Flow] = []
        fed: list[_Flow] = []
        free: dict[str, int] = {}
        known_shape, made_by, window, outputs = self._shapes.get, made.get, self._window, 0

        for name, entry in entries:
            given, inbounds = entry["attr"], entry["inbounds"]
            kind, stated = given["type"], given["output_shape"]
            op, users = _OPS[kind], counts(name, 0)
            data = made_by(inbounds[0]) if len(inbounds) == 1 else None
            if data is None or data.op == "constant":
                if op in ("constant", "input") and not inbounds:
                    made[name] = flow = self._source(op, stated, given.get("attr") or {}, users)
                    fed += [flow] * (op == "input")
                    continue
                try:
                    inputs = [made[each] for each in inbounds]
                except KeyError:
                    inputs = _operands(ir, made, ports, inbounds, given)
                data = inputs[0]
                if data.op == "constant" or op not in ("add", "mul", "concat"):
                    data, *more = [each for each in inputs if each.op != "constant"]
                    if more and op not in ("add", "mul", "concat"):
                        raise _Declined
            else:
                inputs = [data]
            if not users:
                outputs += 1

            # Most nodes are merged into the kernel before them.
            if op in _MERGING and data.users == 1 and not data.clamp and stated == data.stated:
                if op != "batch_norm":
                    if data.op in _CLAMPING:
                        data.clamp, data.users, made[name] = True, users, data
                        data.fused += (name,)
                        if data.swish:
                            data.swish = _SWISH_CLAMPED if data.swish == _SWISH_ADDED and op == "relu6" else 0
                        continue
                elif data.op in _WEIGHTED and not data.fused and _channels_last(given):
                    data.users, data.fused, made[name] = users, (name,), data
                    continue

            shape, size = known_shape(tuple(stated[0])) or self._shape(stated[0], data.size * (op == "reshape"), fed)
            if len(stated) > 1 and op != "split":
                raise _Declined
            flow = made[name] = _Flow(op, shape, size, users, name, kind, data, stated)
            if op in _WINDOWED:
                flow.head = window(flow, data, given["attr"])
                kernels.append(flow)
                continue
            if op == "add" or op == "mul":
                if len(inputs) == 1:
                    inputs.append(_implied(data, shape, given))
                made[name] = self._binary(flow, inputs, kernels)
                continue
            if op == "batch_norm":  # a product and a sum, in TFLite
                absorbed = data.op in _WEIGHTED and data.users == 1 and not data.fused
                if absorbed or shape != data.shape or not _channels_last(given):
                    raise _Declined
                constant = _Flow("constant", shape[-1:], shape[-1], 0, stated=0.0)
                first = self._binary(
                    _Flow("mul", shape, size, 1, name, "(mul)", data, stated), [data, constant], kernels
                )
                flow.op = "add"
                made[name] = self._binary(flow, [first, constant], kernels)
                continue
            if op == "concat":
                flow.head = self._concat(flow, inputs, given["attr"])
            elif op in ("relu", "relu6", "sigmoid", "tanh"):
                if shape != data.shape or (
                    data.users == 1 and not data.clamp and data.op in _CLAMPING and "relu" in op
                ):
                    raise _Declined
                flow.head = self._stream(op, "", size, size)
            elif op in ("identity", "reshape"):
                if op == "identity" and shape == data.shape and data.op != "view":
                    data.users += (users or _OUTPUT) - 1
                    made[name] = data
                elif op == "identity":
                    raise _Declined
                elif [n for n in shape if n != 1] != [n for n in data.shape if n != 1]:
                    kernels.append(flow)
                    continue
                else:
                    flow.op = "view"
                free[kind] = free.get(kind, 0) + 1
                continue
            elif op in ("constant", "input"):
                raise _Declined
            else:
                flow.head = self._other(flow, data, given.get("attr") or {})
                if len(stated) > 1:
                    ports[name] = [_Flow("view", *self._shape(dims, 0, fed), 0) for dims in stated]
                    outputs -= not users
                    del made[name]
            kernels.append(flow)

        outputs += sum(not port.users for each in ports.values() for port in each)
        return self._finish(model, kernels, len(fed), outputs, free)

    def _finish(self, model: str, kernels: list[_Flow], inputs: int, outputs: int, free: dict[str, int]) -> KernelTable:
        """Who else reads a tensor is known only now."""
        rows, names, ops, fused = [], [], [], []
        for flow in kernels:
            if flow.op == "view":
                continue
            data: Any = flow.data
            reuses = data.users == 1 and data.op != "input" and data.op != "constant"
            if not flow.head:
                variant = (
                    "output"
                    if not 0 < flow.users < _OUTPUT
                    else "input"
                    if data.op == "input"
                    else "shared" * (not reuses)
                )
                flow.head = self._stream("reshape", variant, data.size, flow.size)
            rows.append(flow.head + _TAILS[reuses][flow.clamp])
            names.append(flow.name)
            ops.append(flow.source_op)
            fused.append(flow.fused)
        if not rows:
            raise _Declined
        rows.append(ROW.pack(self._number("run/any/"), *call_size(len(rows), inputs, outputs)))
        return KernelTable(rows, [*names, "(call)"], [*ops, "(overhead)"], [*fused, ()], None, model, FORMAT, free)

    def _number(self, kind: str) -> int:
        if (number := self._pricer.number(kind)) is None:
            raise _Declined
        return number

    def _shape(self, dims: Sequence[int], elements: int, fed: list[_Flow]) -> tuple[Shape, int]:
        if not dims or min(dims) > 0:
            shape = checked_shape(map(int, dims))
            found = self._shapes[shape] = shape, prod(shape)
            return found
        if min(dims[1:], default=1) < 1 or len(fed) != 1:
            raise _Declined
        return self._shape([elements // prod(dims[1:]) if elements else fed[0].shape[0], *dims[1:]], 0, [])

    def _source(self, op: str, stated: Any, raw: IR, users: int) -> _Flow:
        flow = _Flow(op, *(self._shapes.get(tuple(stated[0])) or self._shape(stated[0], 0, [])), users)
        if op == "constant" and flow.size == 1 and (value := raw.get("constant", [])) != []:
            (flow.stated,) = map(float, value if isinstance(value, list) else [value])
        return flow

    def _stream(
        self,
        op: str,
        variant: str,
        reads: int,
        writes: int,
        columns: int = 0,
        operands: int = 1,
        fixed: int = 0,
        span: int = 1,
    ) -> bytes:
        """Of a kernel that only moves or maps elements. `fixed` counts those of its constant."""
        key = op, variant, reads, writes, columns, operands, fixed, span
        if (head := self._heads.get(key)) is None:
            loops = writes // (columns or writes) or 1, columns or writes, 1, 1, 1, span, 1, 1, 1, 1, 0
            head = self._heads[key] = _HEAD(
                self._number(f"{op}/float32/{variant}"), *loops, reads, writes, 4, 4 * fixed, operands
            )
        return head

    def _binary(self, flow: _Flow, inputs: list[_Flow], kernels: list[_Flow]) -> _Flow:
        """Returns what stands for the result: `flow`, or the kernel that took its work."""
        a, b = inputs
        op, size = flow.op, flow.size
        data, other = (b, a) if a.op == "constant" or (b.swish and not a.swish) else (a, b)
        fixed = other.size if other.op == "constant" else 0
        if op == "mul" and fixed and other.stated == 1:
            raise _Declined
        if fixed and data.op in _WEIGHTED and data.users == 1 and not data.clamp and fixed == max(other.shape or (1,)):
            if flow.shape != data.shape:
                raise _Declined
            data.users, data.fused = flow.users, (*data.fused, flow.name)
            return data
        if op == "add" and fixed == 1 and _is_near(other, 3):
            flow.swish, flow.start = _SWISH_ADDED, (None, data)
        elif op == "mul" and data.swish > _SWISH_ADDED and data.users == 1 and data.start:
            first, source, sixth = data.start[0] or data, data.start[1], fixed == 1 and _is_near(other, 1 / 6)
            stage = _SWISH_GATED if other is source else _SWISH_SCALED if sixth else 0
            if not stage and (other.op == "mul" or other.swish):
                raise _Declined
            if data.swish == _SWISH_CLAMPED:
                flow.swish, flow.start = stage, (first, source)
            elif stage and stage != data.swish:
                data.op, source.users = "view", source.users - 1
                first.op, first.clamp, first.swish, first.users, first.data = "hard_swish", False, 0, flow.users, source
                first.head, first.fused = (
                    self._stream(first.op, "", source.size, size),
                    (*first.fused, data.name, flow.name),
                )
                first.shape, first.size = flow.shape, size
                return first
        small = a if a.size <= b.size else b
        if small.size != 1 and small.size != size and not small.size == small.shape[-1] == flow.shape[-1]:
            raise _Declined
        variant, columns = (
            ("same", 0) if small.size == size else ("scalar", 0) if small.size == 1 else ("row", small.size)
        )
        flow.head, flow.data = (
            self._stream(op, variant, a.size + b.size - fixed, size, columns, 2 - bool(fixed), fixed),
            a,
        )
        kernels.append(flow)
        return flow

    def _concat(self, flow: _Flow, inputs: list[_Flow], raw: IR) -> bytes:
        reads = operands = 0
        for each in inputs:
            if (each.op == "constant") != (not each.shape):  # only its axis may be a constant
                raise _Declined
            if each.shape:
                reads, operands = reads + each.size, operands + 1
        if not _CONCAT_ATTRIBUTES.issuperset(raw):
            raise _Declined
        axis, shape = raw.get("axis", -1), flow.shape
        columns = prod(shape[(axis[0] if isinstance(axis, list) else axis) % len(shape) :]) // operands or 1
        return self._stream("concat", "", reads, flow.size, columns, operands, 0, shape[-1])

    def _window(self, flow: _Flow, data: _Flow, raw: IR) -> bytes:
        """A window's geometry is worked out once, for all counts of channels."""
        (batch, height, width, depth), (images, rows, columns, channels) = data.shape, flow.shape
        op, kernel, weights = flow.op, raw.get("weight_shape"), 0
        if op == "conv" or op == "depthwise_conv":
            dims = kernel or [*raw["kernel_shape"], depth, channels if op == "conv" else 1]
            tall, wide, reads, writes = dims
            if depth < 2 or (reads if op == "conv" else channels) != depth:
                raise _Declined
            flow.op, weights = "conv", 4 * tall * wide * reads * writes
        else:
            tall, wide = raw["ksize"][-2:]
        key = op, batch, images, height, width, rows, columns, depth < 8, tall, wide
        for attributes, start, middle in self._windows.get(key, ()):  # noqa: B007
            if kernel:
                attributes["weight_shape"] = kernel
            if attributes == raw:
                break
        else:
            if raw.get("data_format", "NHWC") != "NHWC" or "explicit_paddings" in raw:
                raise _Declined
            number, loops = self._sized(op, flow, data, raw, [dims] if weights else [])
            start, middle = pack("2d", number, loops[0]), pack("8d", *loops[3:])
            attributes = {name: value[:] if type(value) is list else value for name, value in raw.items()}
            self._windows[key] = [(attributes, start, middle), *self._windows.get(key, ())[:_SPELLINGS]]
        return _WINDOW_HEAD(start, channels, depth if op == "conv" else 1, middle, data.size, flow.size, 4, weights, 1)

    def _other(self, flow: _Flow, data: _Flow, raw: IR) -> bytes:
        key = (flow.op, data.shape, flow.shape, repr(raw), len(flow.stated) > 1 and repr(flow.stated))
        if (head := self._heads.get(key)) is None:
            if flow.op == "transpose" and not raw.get("perm"):
                raise _Declined
            weights = [(data.shape[-1], flow.shape[-1])] * (flow.op == "dense")
            number, loops = self._sized(flow.op, flow, data, with_axes(flow.op, raw), weights)
            writes = flow.size + sum(map(prod, flow.stated[1:]))
            head = self._heads[key] = _HEAD(number, *loops, data.size, writes, 4, 4 * sum(map(prod, weights)), 1)
        return head

    def _sized(self, op: str, flow: _Flow, data: _Flow, raw: IR, weights: Sequence[Sequence[int]]) -> tuple[int, Loops]:
        """By the code that sizes every other model's kernels."""
        inputs = tuple(Tensor("", checked_shape(dims), "float32") for dims in (data.shape, *weights))
        results = tuple(Tensor("", checked_shape(dims), "float32") for dims in (flow.shape, *flow.stated[1:]))
        tf_ops.describe(node := Node("", op, flow.source_op, inputs, results), raw)
        sizer: Callable[[Any, KernelNode], tuple[str, Loops]] = SIZERS[(step := KernelNode(node)).family]
        variant, loops = sizer(None, step)
        if min(loops[:9]) <= 0 or (op == "dense" and raw.keys() & {"transpose_a", "transpose_b"} and any(raw.values())):
            raise _Declined
        return self._number(f"{node.op}/float32/{variant}"), loops


def _channels_last(given: IR) -> bool:
    raw = given.get("attr")
    return not raw or "data_format" not in raw or raw["data_format"] == "NHWC"


def _is_near(constant: _Flow, value: float) -> bool:
    return constant.stated is None or bool(abs(constant.stated / value - 1) < 9e-4)


def _implied(data: _Flow, shape: Shape, given: IR) -> _Flow:
    """The constant operand that the IR leaves out."""
    listed = [dims for dims in given.get("input_shape") or () if tuple(dims[1:]) != data.shape[1:]]
    if not _channels_last(given) or min(implied := checked_shape(listed[0]) if listed else shape[-1:], default=1) < 1:
        raise _Declined
    return _Flow("constant", implied, prod(implied), 0)


def _operands(
    ir: IR, made: Mapping[str, _Flow], ports: Mapping[str, list[_Flow]], inbounds: Sequence[str], given: IR
) -> list[_Flow]:
    """Edges name no port, so those of a fitting shape are handed out in turn."""
    found = []
    for name in inbounds:
        if name in made:
            found.append(made[name])
        elif name in ports:
            wanted = list(map(tuple, given.get("input_shape") or ()))
            if min(map(min, filter(None, wanted)), default=1) < 1:
                raise _Declined
            found.append(
                min([port for port in ports[name] if port.shape in wanted] or ports[name], key=lambda port: port.users)
            )
            found[-1].users += 1
        elif name in ir:
            raise _OutOfOrder
    return found
