"""The format: a line of magic, then JSON. Images are channels last, and weights have shapes but no values."""

import json

from edgemeter.extend import DamagedModel, Graph, Node, ReadOptions, Tensor, resolve_inputs

MAGIC = b"TOY1\n"
OPS = ("conv", "depthwise_conv", "dense", "max_pool", "mean", "add", "mul", "relu", "relu6", "reshape", "softmax")


def write(graph: Graph) -> bytes:
    """A build writes probes of every op. Those that the runtime refuses are left out of the predictor."""
    tensors = {tensor.name: tensor for node in graph.nodes for tensor in (*node.inputs, *node.outputs)}
    document = {
        "shapes": {name: tensor.shape for name, tensor in tensors.items()},
        "weights": [name for name, tensor in tensors.items() if tensor.constant],
        "inputs": [tensor.name for tensor in graph.inputs],
        "outputs": [tensor.name for tensor in graph.outputs],
        "nodes": [
            [
                node.op,
                [t.name for t in node.inputs],
                [t.name for t in node.outputs],
                node.attrs if node.op in OPS else {},
            ]
            for node in graph.nodes
        ],
    }
    return MAGIC + json.dumps(document).encode()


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


def _node(tensors: dict[str, Tensor], op: str, reads: list[str], writes: list[str], stored: dict[str, object]) -> Node:
    inputs, outputs = (tuple(tensors[key] for key in side) for side in (reads, writes))
    attrs = {key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()}
    if "kernel" in attrs:
        attrs["channels_last"] = True
    if op == "dense":
        attrs["depth"] = inputs[0].dims[-1]
    return Node(writes[0], op if op in OPS else "unknown", op, inputs, outputs, attrs)
