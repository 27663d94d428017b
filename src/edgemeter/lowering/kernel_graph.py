"""A Graph as a flat list of kernels, which the rules merge and drop. The Graph itself is never changed."""

from collections.abc import Iterable
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Any, cast

import msgspec
from msgspec.structs import astuple

from edgemeter.graph.counts import multiply_adds
from edgemeter.graph.model import Graph, Node, Shape, Tensor, inputs_of, outputs_of
from edgemeter.graph.ops import Family, Op, ops_named
from edgemeter.lowering.rows import KernelKey, Row, Size

Rules = frozenset[str]  # what a runtime was found to do; `lowering.rules` lists the names

_NEVER_FOLDED = ops_named("custom unknown variable initialize if loop call")
_MAY_CHANGE_NOTHING = ops_named("identity cast mul")
_SHAPE, _QUANTIZING = Op.SHAPE, ops_named("quantize dequantize")
_MAY_BE_NO_KERNEL = _NEVER_FOLDED | _MAY_CHANGE_NOTHING | {_SHAPE}  # even with an input that is not static
_SHARED_ELEMENTS = 8  # constants this small count as the same when their values are
_PINNED = 1 << 30  # so many uses mark a tensor that is read from outside the kernels
_op, _shape, _place = attrgetter("op"), attrgetter("shape"), attrgetter("place")


class KernelNode(msgspec.Struct, eq=False, gc=False):
    """One kernel that the runtime will run, unless `dead`. It stands for `node` and the `merged` ops."""

    node: Node
    op: Op
    family: Family
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    attrs: Any
    place: float  # kernels run in the order of these
    times: int = 1
    epilogue: tuple[str, ...] = ()  # the activations that it applies to its result, and "residual"
    merged: tuple[Node, ...] = ()
    residuals: tuple[Tensor, ...] = ()  # what its epilogue adds to the result
    dead: bool = False
    layout: str | None = None  # of its results, where the runtime changes that
    input_layout: str | None = None
    order: Shape | None = None  # how a converter transposes its tensors
    from_qdq: bool = False  # the runtime made it of a float op between dequantize and quantize nodes
    is_portable: bool = False  # it runs in a runtime's plain code, and not in its fast library
    unit: str | None = None  # that runs it, if that is not the one that the Setup names
    key: KernelKey = KernelKey.of(Op.UNKNOWN, "")  # these two are set once it is fused
    size: Size = cast(Size, None)

    def row(self, calls: int = 1) -> Row:
        return self.key, astuple(self.size), self.times * calls


class KernelGraph:
    """Each op of the Graph is in exactly one place: a kernel, merged into one, `free` or `unpriced`."""

    def __init__(self, graph: Graph, rules: Rules, skip: frozenset[str] = frozenset()) -> None:
        """Ops whose type or name is in `skip`, in lower case, are set aside whole, as are those with no cost."""
        self.rules = rules
        self.skip = skip
        self.is_converted = False  # then a converter has done some of the fusing, before the runtime loads it
        self.kernels: list[KernelNode] = []
        self.free: list[Node] = []
        self.unpriced: list[tuple[Node, int]] = []  # with how often each runs
        self.notes: list[str] = []
        self.producer: dict[Tensor, KernelNode] = {}
        self.static: set[Tensor] = set()  # computed once, when the model loads
        self.integers: dict[Tensor, Tensor] = {}  # what each static tensor was dequantized from
        self.signed: set[Tensor] = set()  # int8 tensors whose readers the runtime leaves in float
        self.views: dict[Tensor, Tensor] = {}  # results of dropped kernels, with the tensor whose memory each is
        self.copies: dict[tuple[Tensor, str | None], Tensor] = {}  # tensors, reordered into other layouts
        self._same: dict[Tensor, Tensor] = {}
        self._seen: dict[Any, Node] = {}
        self._flatten(graph.nodes, 1)
        self.format = graph.format
        self.inputs = graph.inputs
        self.ops = frozenset(map(_op, self.kernels))
        self.outputs = set(self._resolve(graph.outputs) if self._same else graph.outputs)
        for node, _ in self.unpriced:
            self.outputs.update(self._resolve(node.inputs))
        uses: dict[Tensor, int] = {}
        for kernel in self.kernels:
            for tensor in kernel.inputs:
                uses[tensor] = uses.get(tensor, 0) + 1
        for tensor in self.outputs:
            uses[tensor] = _PINNED
        self.uses = uses

    @cached_property
    def consumers(self) -> dict[Tensor, list[KernelNode]]:
        """As they are when first asked for. Only `uses` follows the rewrites."""
        found: dict[Tensor, list[KernelNode]] = {}
        for kernel in self.kernels:
            for tensor in kernel.inputs:
                found.setdefault(tensor, []).append(kernel)
        return found

    def batch(self) -> int:
        for tensor in self.inputs:
            if len(tensor.shape or ()) > 1:
                return max(tensor.dims[0], 1)
        return 1

    def is_static(self, tensor: Tensor) -> bool:
        return (tensor.constant and (not tensor.overridable or "fold:defaults" in self.rules)) or tensor in self.static

    def stored(self, tensor: Tensor, layout: str | None) -> Tensor:
        """The tensor whose memory a kernel reads, when it reads this one in this layout."""
        while (tensor, layout) not in self.copies and tensor in self.views:
            tensor = self.views[tensor]
        return self.copies.get((tensor, layout), tensor)

    def add(self, node: Node, place: float, times: int = 1) -> KernelNode:
        """A kernel for an op that the model does not have. It is last in the list until the next `sort`."""
        kernel = KernelNode(node, node.op, node.op.family, node.inputs, node.outputs, node.attrs, place, times)
        self.kernels.append(kernel)
        self.producer.update(dict.fromkeys(node.outputs, kernel))
        return kernel

    def recast(self, kernel: KernelNode, op: Op, attrs: Any = None) -> None:
        """Makes it a kernel of another op."""
        kernel.op = op
        kernel.family = op.family
        kernel.attrs = attrs
        if op not in self.ops:
            self.ops |= {op}

    def sort(self) -> None:
        """Leaves the live kernels, in running order."""
        self.kernels = sorted([kernel for kernel in self.kernels if not kernel.dead], key=_place)

    def set_inputs(self, kernel: KernelNode, inputs: Iterable[Tensor]) -> None:
        uses = self.uses
        for tensor in kernel.inputs:
            uses[tensor] -= 1
        kernel.inputs = tuple(inputs)
        for tensor in kernel.inputs:
            uses[tensor] = uses.get(tensor, 0) + 1

    def merge(self, kernel: KernelNode, into: KernelNode, take_outputs: bool) -> None:
        kernel.dead = True
        for tensor in kernel.inputs:
            self.uses[tensor] -= 1
        into.merged += (kernel.node, *kernel.merged) if kernel.merged else (kernel.node,)
        if take_outputs:
            into.outputs, into.place = kernel.outputs, kernel.place
            for tensor in kernel.outputs:
                self.producer[tensor] = into

    def drop(self, kernel: KernelNode) -> None:
        """It costs nothing: its result is a view of its input."""
        kernel.dead = True
        self.free += (kernel.node, *kernel.merged)
        self.views.update(zip(kernel.outputs, kernel.inputs[:1], strict=False))

    def _resolve(self, tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
        return tuple(map(self._same.get, tensors, tensors))

    def _flatten(self, nodes: list[Node], times: int) -> None:
        kernels = self.kernels
        producer = self.producer
        static = self.static
        same = self._same
        tensors = chain.from_iterable(chain(map(inputs_of, nodes), map(outputs_of, nodes)))
        asks_all = self.skip or "drop:duplicates" in self.rules or None in map(_shape, tensors)
        for node in nodes:
            op = node.op
            inputs = node.inputs
            outputs = node.outputs
            if same and not same.keys().isdisjoint(inputs):
                inputs = self._resolve(inputs)
            is_plain = inputs and not (asks_all or op in _MAY_BE_NO_KERNEL or inputs[0].constant or inputs[0] in static)
            if is_plain or not self._set_aside(node, inputs, times):
                kernel = KernelNode(node, op, op.family, inputs, outputs, node.attrs, len(kernels), times)
                if node.activation:
                    kernel.epilogue = (node.activation,)
                kernels.append(kernel)
                for tensor in outputs:
                    producer[tensor] = kernel

    def _set_aside(self, node: Node, inputs: tuple[Tensor, ...], times: int) -> bool:
        """Deals with an op that is no kernel of its own, and says whether it is one of those."""
        if self.skip and not self.skip.isdisjoint((node.source_op.lower(), node.name.lower())):
            self.unpriced.append((node, times))
        elif node.op is Op.INITIALIZE:
            self.free.append(node)
        elif node.bodies:
            self._enter(node, inputs, times)
        elif (kept := self._passes_on(node, inputs)) is not None:
            self._same[node.outputs[0]] = kept
            self.free.append(node)
        elif node.op.family == "opaque" or None in map(_shape, node.inputs + node.outputs):
            self.unpriced.append((node, times))
        elif self._vanishes(node, inputs):
            self.free.append(node)
        else:
            return False
        return True

    def _enter(self, node: Node, inputs: tuple[Tensor, ...], times: int) -> None:
        trips = node.attrs.trips if node.op == Op.LOOP else 1
        if trips is None:
            self.unpriced.append((node, times))
            return
        body = max(node.bodies, key=lambda each: (multiply_adds(each) or 0, len(each.nodes)))
        if len(node.bodies) > 1:
            self.notes.append(f"the branch that {node.name} takes depends on the data; the slower one was counted")
        if node.op == Op.CALL:
            self._same.update(zip(body.inputs, inputs, strict=False))
        self.free.append(node)
        self._flatten(body.nodes, times * max(trips, 0))
        if node.op != Op.LOOP:
            pairs = zip(node.outputs, self._resolve(body.outputs), strict=False)
            self._same.update((outer, inner) for outer, inner in pairs if outer.shape == inner.shape)

    def _passes_on(self, node: Node, inputs: tuple[Tensor, ...]) -> Tensor | None:
        """The input that the runtime uses in place of the op's result, if the op changes nothing."""
        if node.op not in _MAY_CHANGE_NOTHING or not inputs or not node.outputs or node.activation:
            return None
        result = node.outputs[0]
        if node.op.family == "binary":
            for data, factor in (inputs, inputs[::-1]) if len(inputs) == 2 and "drop:neutral" in self.rules else ():
                if factor.constant and factor.shape == () and not factor.overridable and factor.value == 1:
                    return data if result.dtype == "float32" else None
        elif node.op == Op.IDENTITY or inputs[0].dtype == result.dtype:
            return inputs[0] if "drop:identity" in self.rules and inputs[0].shape == result.shape else None
        return None

    def _vanishes(self, node: Node, inputs: tuple[Tensor, ...]) -> bool:
        """Whether the runtime drops the op when it loads the model."""
        rules = self.rules
        op = node.op
        if op in _NEVER_FOLDED or not inputs:
            return False
        if node.settings is not None and "drop:duplicates" in rules and op not in _QUANTIZING:
            key = (node.source_op, node.settings, len(node.outputs), *map(_identity, inputs))
            if (first := self._seen.setdefault(key, node)) is not node:
                self._same.update(zip(node.outputs, first.outputs, strict=True))
                return True
        if op is _SHAPE or (self.is_static(inputs[0]) and all(map(self.is_static, inputs)) and op is not Op.RANDOM):
            unpacks = op == Op.DENSIFY or (op == Op.DEQUANTIZE and node.source_op != "DequantizeLinear")
            if ("fold:weights" if unpacks else "fold:dequantize" if op == Op.DEQUANTIZE else "fold:constants") in rules:
                self.static.update(node.outputs)
                self.integers.update(zip(node.outputs if op == Op.DEQUANTIZE else (), inputs, strict=False))
                return True
        return False


def _identity(tensor: Tensor) -> Any:
    if tensor.constant and not tensor.overridable and tensor.value is not None and tensor.size <= _SHARED_ELEMENTS:
        return tensor.dtype, tensor.shape, tensor.value.tobytes()
    return tensor
