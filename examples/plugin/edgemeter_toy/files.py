"""The format: a line of magic, then JSON. Images are channels last, and weights have shapes but no values."""

import json
from typing import Any

from edgemeter.extend import DamagedModel, Graph, Node, Op, ReadOptions, Tensor, attrs, resolve_inputs

MAGIC = b"TOY1\n"
OPS = ("conv", "depthwise_conv", "dense", "max_pool", "mean", "add", "mul", "relu", "relu6", "reshape", "softmax")
WINDOW = ["kernel", "strides", "dilations", "pads", "groups"]


def write(graph: Graph) -> bytes:
    """A build writes probes of every op. Those that the runtime refuses are left out of the predictor."""
    tensors = {tensor.name: tensor for node in graph.nodes for tensor in (*node.inputs, *node.outputs)}
    document = {
        "shapes": {name: tensor.shape for name, tensor in tensors.items()},
        "weights": [name for name, tensor in tensors.items() if tensor.constant],
        "inputs": [tensor.name for tensor in graph.inputs],
        "outputs": [tensor.name for tensor in graph.outputs],
        "nodes": [
            [node.op, [t.name for t in node.inputs], [t.name for t in node.outputs], _stored(node)]
            for node in graph.nodes
        ],
    }
    return MAGIC + json.dumps(document).encode()


def _stored(node: Node) -> dict[str, Any]:
    fields = WINDOW if isinstance(node.attrs, attrs.Window) else ["axes"] if node.op == Op.MEAN else []
    return {"activation": node.activation} | {field: getattr(node.attrs, field) for field in fields}


def read(name: str, data: bytes, options: ReadOptions) -> Graph:
    try:
        document = json.loads(data[len(MAGIC) :])
        tensors = {
            key: Tensor(key, tuple(map(int, shape)), "float32", constant=key in document["weights"])
            for key, shape in document["shapes"].items()
        }
        nodes = [_node(tensors, *entry) for entry in document["nodes"]]
        inputs, outputs = ([tensors[key] for key in document[side]] for side in ("inputs", "outputs"))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DamagedModel("its JSON is not a whole list of tensors and nodes") from error
    notes: list[str] = []
    # Every size is fixed, so this only refuses an --input-shape that differs.
    resolve_inputs(name, {tensor.name: tensor.dims for tensor in inputs}, options.input_shapes, notes, resizable=False)
    return Graph(name, "toy", nodes, inputs, outputs, notes=notes)


def _node(tensors: dict[str, Tensor], op: str, reads: list[str], writes: list[str], stored: dict[str, Any]) -> Node:
    inputs, outputs = (tuple(tensors[key] for key in side) for side in (reads, writes))
    node = Node(writes[0], Op(op) if op in OPS else Op.UNKNOWN, op, inputs, outputs)
    node.activation = Op(stored["activation"]) if stored.get("activation") else None
    if node.op.family in ("conv", "pool"):
        kernel, strides, dilations, pads = (tuple(stored[field]) for field in WINDOW[:4])
        node.attrs = attrs.Window(True, kernel, strides, dilations, pads, stored["groups"])
    elif node.op == Op.DENSE:
        node.attrs = attrs.MatMul(depth=inputs[0].dims[-1])
    elif node.op == Op.MEAN:
        node.attrs = attrs.Reduce(tuple(stored["axes"]))
    return node
