"""A TensorFlow GraphDef to a Graph. Function calls are expanded, and variables count as constants."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from edgemeter.formats.input_shapes import Declared, InputShapes, declared_dims, renamed, resolve_inputs
from edgemeter.formats.tensorflow import ops as tf_ops
from edgemeter.formats.tensorflow.ends import VARIABLES, Ends, data_inputs, dependencies, is_feed, producer
from edgemeter.formats.tensorflow.frames import Frames
from edgemeter.formats.tensorflow.loops import count_trips, list_op
from edgemeter.formats.tensorflow.shapes import Inference, Result, ShapeConflict, fixed, stated_dims
from edgemeter.graph.attrs import Loop
from edgemeter.graph.model import MAX_NESTING, MAX_NODES, Graph, Node, Tensor, reading_op
from edgemeter.graph.ops import Op
from edgemeter.graph.order import running_order
from edgemeter.records.errors import EdgemeterError, brief

_CALLS = frozenset(("PartitionedCall", "StatefulPartitionedCall"))
_PASS_THROUGH = frozenset(("ReadVariableOp", "IdentityN", "PlaceholderWithDefault"))


def read_graph_def(
    tf: Any, name: str, graph_def: Any, ends: Ends, shapes: InputShapes, constants: Mapping[str, Tensor] | None = None
) -> Graph:
    """`constants` stand in for placeholders, by node name."""
    reader = _Reader(tf, name, graph_def)
    nodes = {node.name: node for node in graph_def.node}
    fed = {_with_port(edge): key for key, edge in ends.inputs.items()}
    roots = [producer(edge) for edge in ends.outputs.values()]
    cut = {producer(edge) for edge in fed} | set(constants or ())
    cut.update(each for each, node in nodes.items() if is_feed(node.op))
    needs = dependencies(nodes)
    order = running_order(roots, lambda each: () if each in cut else needs(each))
    edges = {_with_port(edge) for each in order for edge in data_inputs(nodes[each])}
    edges.update(map(_with_port, ends.outputs.values()))
    for edge in sorted(edges - fed.keys()):
        if is_feed(nodes[producer(edge)].op) and producer(edge) not in (constants or ()):
            fed[edge] = edge.removesuffix(":0")
    fed = {edge: key for edge, key in fed.items() if producer(edge) in set(order)}
    aliases = {alias: key for edge, key in fed.items() for alias in (edge, edge.removesuffix(":0"))}
    given = renamed(shapes, {alias: key for alias, key in aliases.items() if alias not in fed.values()})
    declared = {}
    for edge, key in fed.items():
        with reading_op("input", key):
            declared[key] = reader.declared(nodes[producer(edge)], int(edge.rpartition(":")[2]))
    sizes = resolve_inputs(
        name, {key: dims for key, (dims, _) in declared.items()}, given, reader.notes, resizable=False
    )
    scope = {edge: Tensor(key, sizes[key], declared[key][1]) for edge, key in fed.items()}
    inputs = list(scope.values())
    scope |= {f"{key}:0": tensor for key, tensor in (constants or {}).items()}
    try:
        todo = [each for each in order if each not in cut]
        found, outputs = reader.walk(nodes, todo, scope, list(ends.outputs.values()), "", 0)
    except ShapeConflict as error:
        fix = "Check --input-shape" if shapes else "Give --input-shape, or export the model again"
        raise EdgemeterError(name, f"shapes do not fit at {brief(error)}", fix) from error
    for key, tensor in zip(ends.outputs, outputs, strict=True):
        tensor.name = tensor.name if tensor in inputs else key
    return Graph(name, "tensorflow", found, inputs, outputs, notes=list(dict.fromkeys(reader.notes)))


def _with_port(edge: str) -> str:
    return edge if ":" in edge else f"{edge}:0"


class _Reader:
    def __init__(self, tf: Any, name: str, graph_def: Any) -> None:
        self.name, self.count = name, 0
        self.inference = Inference(tf, graph_def.versions.producer)
        self.legacy = graph_def.versions.producer < 22  # then an empty shape meant an unknown one
        self.functions = {function.signature.name: function for function in graph_def.library.function}
        self.notes: list[str] = []

    def declared(self, node: Any, port: int) -> tuple[Declared, str]:
        attr, dims, code = node.attr, None, 0
        if "_output_shapes" in attr and port < len(attr["_output_shapes"].list.shape):
            dims = stated_dims(attr["_output_shapes"].list.shape[port])
        if "shape" in attr and (attr["shape"].shape.dim or not (self.legacy or dims)):
            dims = stated_dims(attr["shape"].shape)
        for key in ("output_shapes", "shapes"):
            dims = stated_dims(attr[key].list.shape[port]) if key in attr and dims is None else dims
        for key in ("output_types", "component_types", "dtype", "T"):
            code = code or (key in attr and (attr[key].type or attr[key].list.type[port]))
        dtype = self.inference.dtype(code or 1)
        if dims is None and dtype == "string" and not self.legacy:
            return ["batch"], dtype
        if dims is None and dtype in ("bool", "string"):
            return [], dtype
        return declared_dims(dims), dtype

    def walk(
        self,
        nodes: Mapping[str, Any],
        order: list[str],
        scope: dict[str, Tensor],
        wanted: list[str],
        prefix: str,
        depth: int,
    ) -> tuple[list[Node], list[Tensor]]:
        """The ops of one graph or function body, and the tensors that `wanted` names."""
        frames = Frames(self.notes)

        def lookup(edge: str) -> Tensor:
            name, *rest = edge.split(":")
            port = int(rest[-1]) if rest else 0
            port = self.inference.port(nodes[name], rest[0], port) if len(rest) == 2 else port
            if f"{name}:{port}" not in scope:  # one more result of an op that TensorFlow does not have
                scope[f"{name}:{port}"] = tensor = Tensor(f"{prefix}{name}:{port}", None, "unknown")
                frames.add_result(prefix + name, scope.get(f"{name}:0"), tensor)
            return scope[f"{name}:{port}"]

        for name in order:
            proto = nodes[name]
            self.count += 1
            if self.count > MAX_NODES:
                raise EdgemeterError(
                    self.name, f"its functions expand to more than {MAX_NODES:,} ops", "Split the model"
                )
            with reading_op(proto.op, name):
                edges = data_inputs(proto)
                if proto.op in ("Merge", "RefMerge"):
                    edges = [edge for edge in edges if not nodes[producer(edge)].op.endswith("NextIteration")]
                inputs = [lookup(edge) for edge in edges]
                outputs = frames.step(prefix + name, proto, inputs, self._op(proto, prefix + name, inputs, depth))
            scope.update((f"{name}:{port}", tensor) for port, tensor in enumerate(outputs))
        with reading_op("outputs", ", ".join(wanted)):
            results = [lookup(edge) for edge in wanted]
            return frames.finish(results), results

    def _op(
        self, proto: Any, name: str, inputs: list[Tensor], depth: int
    ) -> Callable[[], tuple[list[Node], list[Tensor]]]:
        """Deferred, since the op may lie in a branch that is never taken."""

        def read() -> tuple[list[Node], list[Tensor]]:
            kind, attr = proto.op, proto.attr
            if kind == "Const":
                return [], [self.inference.constant(name, attr["value"].tensor)]
            if kind in VARIABLES:
                shape = fixed(stated_dims(attr["shape"].shape))
                return [], [Tensor(name, shape, self.inference.dtype(attr["dtype"].type), constant=True)]
            if kind in _PASS_THROUGH or (tf_ops.to_op(kind) == "identity" and inputs[0].constant):
                return [], inputs
            if kind in _CALLS or kind in self.functions:
                return self._call(attr["f"].func.name if kind in _CALLS else kind, inputs, name, depth)
            if kind in ("If", "StatelessIf", "Case", "StatelessCase"):
                return self._branches(proto, name, inputs, depth)
            if kind in ("While", "StatelessWhile"):
                return self._loop(proto, name, inputs, depth)
            return self._plain(proto, name, inputs)

        return read

    def _plain(self, proto: Any, name: str, inputs: list[Tensor]) -> tuple[list[Node], list[Tensor]]:
        kind, op = proto.op, tf_ops.to_op(proto.op)
        if listed := list_op(name, kind, inputs):
            return listed
        asked = proto
        if kind == "ResourceGather":  # the variable is a plain constant here
            asked = type(proto)(op="Gather", attr={"Tparams": proto.attr["dtype"], "Tindices": proto.attr["Tindices"]})
        try:
            results = self.inference.infer(asked, inputs)
        except ShapeConflict as error:
            raise ShapeConflict(f"{kind} {name!r}: {error}") from error
        if results is None:
            results = [Result(None, "unknown")]
        outputs = [Tensor(f"{name}:{i}" if i else name, s, t, value=v) for i, (s, t, v) in enumerate(results)]
        if "_output_shapes" in proto.attr:
            for tensor, hint in zip(outputs, proto.attr["_output_shapes"].list.shape, strict=False):
                if tensor.shape is None and hint.dim:  # a list passes for a scalar
                    tensor.shape = fixed(stated_dims(hint))
        if not inputs and outputs and outputs[0].dtype in ("resource", "string"):  # a table's handle
            return [], [replace(tensor, constant=True) for tensor in outputs]
        node = Node(
            name, op, kind, tuple(tf_ops.arrange(kind, inputs)), tuple(outputs[: 1 if op == Op.BATCH_NORM else None])
        )
        if op != Op.UNKNOWN and all(tensor.shape is not None for tensor in (*inputs, *node.outputs)):
            tf_ops.describe(node, {key: _plain_value(proto.attr[key]) for key in proto.attr})
        return [node], outputs

    def _call(
        self, function: str, arguments: Sequence[Tensor], name: str, depth: int
    ) -> tuple[list[Node], list[Tensor]]:
        if depth >= MAX_NESTING:
            raise EdgemeterError(self.name, f"functions are nested more than {MAX_NESTING} deep", "Export it again")
        body = self.functions[function]
        nodes = {node.name: node for node in body.node_def}
        given = {arg.name: tensor for arg, tensor in zip(body.signature.input_arg, arguments, strict=True)}
        wanted = [body.ret[arg.name] for arg in body.signature.output_arg]
        needs = dependencies(nodes)
        order = running_order(map(producer, wanted), lambda each: () if each in given else needs(each))
        scope = {f"{key}:0": tensor for key, tensor in given.items()}
        prefix = "" if function.startswith("__inference") else f"{name}/"
        return self.walk(nodes, [each for each in order if each not in given], scope, wanted, prefix, depth + 1)

    def _branches(self, proto: Any, name: str, inputs: list[Tensor], depth: int) -> tuple[list[Node], list[Tensor]]:
        attr = proto.attr
        choices = (
            attr["branches"].list.func if "branches" in attr else [attr["else_branch"].func, attr["then_branch"].func]
        )
        if inputs[0].value is not None and inputs[0].size == 1:
            index = int(inputs[0].value.flat[0])
            return self._call(choices[index if 0 <= index < len(choices) else -1].name, inputs[1:], name, depth)
        called = [self._call(choice.name, inputs[1:], name, depth) for choice in choices]
        bodies = tuple(Graph(self.name, "tensorflow", nodes, [], results) for nodes, results in called)
        outputs = [
            Tensor(f"{name}:{i}", each[0].shape if len({tensor.shape for tensor in each}) == 1 else None, each[0].dtype)
            for i, each in enumerate(zip(*(body.outputs for body in bodies), strict=True))
        ]
        return [Node(name, Op.IF, proto.op, tuple(inputs), tuple(outputs), bodies=bodies)], outputs

    def _loop(self, proto: Any, name: str, inputs: list[Tensor], depth: int) -> tuple[list[Node], list[Tensor]]:
        def run(function: str, state: Sequence[Tensor]) -> tuple[list[Node], list[Tensor]]:
            return self._call(proto.attr[function].func.name, state, name, depth)

        trips, state = count_trips(inputs, lambda each: run("cond", each)[1][0], lambda each: run("body", each)[1])
        nodes, results = run("body", state)
        outputs = [
            before if after is before else Tensor(f"{name}:{i}", after.shape if steady else None, after.dtype)
            for i, (before, after) in enumerate(zip(state, results, strict=True))
            for steady in [before.shape in (None, after.shape)]
        ]
        made = tuple(tensor for tensor in outputs if tensor not in state)
        body = Graph(self.name, "tensorflow", nodes, list(state), results)
        return [Node(name, Op.LOOP, proto.op, tuple(inputs), made, Loop(trips), bodies=(body,))], outputs


def _plain_value(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "list":
        return tuple(value.list.i)
    return (
        value.s.decode("utf-8", "replace") if kind == "s" else getattr(value, kind) if kind in ("i", "f", "b") else None
    )
