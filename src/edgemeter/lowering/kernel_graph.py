"""A Graph as a flat list of steps that the rewrites can merge and drop. The Graph itself is never changed."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from edgemeter.graph.counts import multiply_adds
from edgemeter.graph.model import Graph, Node, Shape, Tensor
from edgemeter.graph.ops import OPS

Rules = frozenset[str]  # what a runtime was found to do; `docs/predictors.md` lists the names

_NEVER_FOLDED = frozenset(("custom", "unknown", "variable", "if", "loop", "call"))
_MAY_CHANGE_NOTHING = frozenset(("identity", "cast", "mul"))
_shape = attrgetter("shape")
_SHARED_ELEMENTS = 8  # constants this small count as the same when their values are


class KernelNode:
    """One kernel that the runtime will run, unless `dead`."""

    __slots__ = (
        "attrs",
        "before",
        "dead",
        "epilogue",
        "family",
        "inputs",
        "layout",
        "merged",
        "node",
        "op",
        "order",
        "outputs",
        "times",
    )

    def __init__(self, node: Node, times: int = 1) -> None:
        self.node, self.op, self.family = node, node.op, OPS[node.op].family
        self.inputs, self.outputs, self.attrs = node.inputs, node.outputs, node.attrs
        self.times = times  # how often it runs
        self.merged: tuple[Node, ...] = ()  # the other ops whose work it does
        self.epilogue: tuple[str, ...] = (node.attrs["activation"],) if node.attrs.get("activation") else ()
        self.layout: str | None = None  # of its output, where the runtime changes that
        self.order: Shape | None = None  # how a converter transposes its tensors
        self.before: KernelNode | None = None  # the first half of an op that a converter spells as two
        self.dead = False

    def become(self, op: str, **attrs: Any) -> None:
        self.op, self.family, self.attrs = op, OPS[op].family, {**self.attrs, **attrs}


class KernelGraph:
    def __init__(self, graph: Graph, rules: Rules, skip: frozenset[str] = frozenset()) -> None:
        """Ops whose type or name is in `skip`, in lower case, are set aside whole, as are those with no cost."""
        self.rules, self.skip = rules, skip
        self.steps: list[KernelNode] = []
        self.free: list[Node] = []
        self.unpriced: list[tuple[Node, int]] = []  # with how often each runs
        self.notes: list[str] = []
        self.static: set[Tensor] = set()  # computed once, when the model loads
        self.integers: dict[Tensor, Tensor] = {}  # what each static tensor was dequantized from
        self.signed: set[Tensor] = set()  # int8 tensors whose readers the runtime leaves in float
        self._same: dict[Tensor, Tensor] = {}
        self._seen: dict[Any, Node] = {}
        self._flatten(graph.nodes, 1)
        self.inputs = graph.inputs
        self.outputs = set(self._resolve(graph.outputs))
        self.outputs.update(t for node, _ in self.unpriced for t in self._resolve(node.inputs))
        self.producer = {tensor: step for step in self.steps for tensor in step.outputs}
        self.consumers: dict[Tensor, list[KernelNode]] = {}
        for step in self.steps:
            for tensor in step.inputs:
                self.consumers.setdefault(tensor, []).append(step)

    def is_static(self, tensor: Tensor) -> bool:
        return (tensor.constant and (not tensor.overridable or "fold:defaults" in self.rules)) or tensor in self.static

    def sole_consumer(self, tensor: Tensor) -> KernelNode | None:
        consumers = self.consumers.get(tensor, ())
        return consumers[0] if len(consumers) == 1 and tensor not in self.outputs else None

    def set_inputs(self, step: KernelNode, inputs: Iterable[Tensor]) -> None:
        for tensor in step.inputs:
            self.consumers[tensor].remove(step)
        step.inputs = tuple(inputs)
        for tensor in step.inputs:
            self.consumers.setdefault(tensor, []).append(step)

    def merge(self, step: KernelNode, into: KernelNode, *, take_outputs: bool) -> None:
        step.dead = True
        self.set_inputs(step, ())
        into.merged += (step.node, *step.merged)
        if take_outputs:
            into.outputs = step.outputs
            self.producer.update(dict.fromkeys(step.outputs, into))

    def drop(self, step: KernelNode) -> None:
        """The step costs nothing, but its tensors stay as they are."""
        step.dead = True
        self.free += (step.node, *step.merged)

    def _resolve(self, tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self._same.get(tensor, tensor) for tensor in tensors)

    def _flatten(self, nodes: list[Node], times: int) -> None:
        for node in nodes:
            inputs = self._resolve(node.inputs) if self._same else node.inputs
            if self.skip and not self.skip.isdisjoint((node.source_op.lower(), node.name.lower())):
                self.unpriced.append((node, times))
            elif node.bodies:
                self._enter(node, inputs, times)
            elif (kept := self._passes_on(node, inputs)) is not None:
                self._same[node.outputs[0]] = kept
                self.free.append(node)
            elif node.op in ("custom", "unknown") or None in map(_shape, node.inputs + node.outputs):
                self.unpriced.append((node, times))
            elif self._vanishes(node, inputs):
                self.free.append(node)
            else:
                step = KernelNode(node, times)
                step.inputs = inputs
                self.steps.append(step)

    def _enter(self, node: Node, inputs: tuple[Tensor, ...], times: int) -> None:
        if node.op == "loop" and node.attrs["trips"] is None:
            self.unpriced.append((node, times))
            return
        body = max(node.bodies, key=lambda each: (multiply_adds(each) or 0, len(each.nodes)))
        if len(node.bodies) > 1:
            self.notes.append(f"the branch that {node.name} takes depends on the data; the costlier one was priced")
        if node.op == "call":
            self._same.update(zip(body.inputs, inputs, strict=False))
        self.free.append(node)
        self._flatten(body.nodes, times * max(node.attrs.get("trips", 1), 0))
        if node.op != "loop":
            pairs = zip(node.outputs, self._resolve(body.outputs), strict=False)
            self._same.update((outer, inner) for outer, inner in pairs if outer.shape == inner.shape)

    def _passes_on(self, node: Node, inputs: tuple[Tensor, ...]) -> Tensor | None:
        """The input that the runtime uses in place of the op's result, if the op changes nothing."""
        if node.op not in _MAY_CHANGE_NOTHING or not inputs or not node.outputs or node.attrs.get("activation"):
            return None
        result = node.outputs[0]
        if node.op == "identity" or (node.op == "cast" and inputs[0].dtype == result.dtype):
            return inputs[0] if "drop:identity" in self.rules and inputs[0].shape == result.shape else None
        if node.op == "mul" and len(inputs) == 2 and "drop:neutral" in self.rules and result.dtype == "float32":
            for data, factor in (inputs, inputs[::-1]):
                if factor.constant and factor.shape == () and factor.value == 1 and not factor.overridable:
                    return data
        return None

    def _vanishes(self, node: Node, inputs: tuple[Tensor, ...]) -> bool:
        """Whether the runtime drops the op when it loads the model."""
        rules, op = self.rules, node.op
        if op in _NEVER_FOLDED or not inputs:
            return False
        if "drop:duplicates" in rules and "settings" in node.attrs and op not in ("quantize", "dequantize"):
            key = (node.source_op, node.attrs["settings"], len(node.outputs), *map(_identity, inputs))
            if (first := self._seen.setdefault(key, node)) is not node:
                self._same.update(zip(node.outputs, first.outputs, strict=True))
                return True
        if op == "shape" or (self.is_static(inputs[0]) and all(map(self.is_static, inputs))):
            unpacks = op == "densify" or (op == "dequantize" and node.source_op != "DequantizeLinear")
            if ("fold:weights" if unpacks else "fold:dequantize" if op == "dequantize" else "fold:constants") in rules:
                self.static.update(node.outputs)
                self.integers.update(zip(node.outputs if op == "dequantize" else (), inputs, strict=False))
                return True
        return False


def _identity(tensor: Tensor) -> Any:
    if tensor.constant and not tensor.overridable and tensor.value is not None and tensor.size <= _SHARED_ELEMENTS:
        return tensor.dtype, tensor.shape, tensor.value.tobytes()
    return tensor
