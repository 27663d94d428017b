"""The graphs of the networks in the microcontrollers' tables: files, ST's lists of layers, and MCUNet's configs."""

import json
import lzma
from functools import cache

from edgemeter.formats.reading import read_bytes
from edgemeter.formats.tflite.ops import TO_OP
from edgemeter.formats.writing import new_builder
from edgemeter.graph.attrs import Axis, MatMul, Pad, Reduce, Resize, Transpose, Window
from edgemeter.graph.model import Graph, Node, Tensor, unread_results
from edgemeter.graph.ops import Op
from edgemeter.graph.windows import slide


def graph(data, network):
    """`network` is `micro-NAME`, and `data` the folder of all tables."""
    name = network.removeprefix("micro-")
    if name in _listed(data):
        return _from_layers(network, _listed(data)[name])
    if (config := data / "tinyengine" / "configs" / f"{name}.json").exists():
        return _from_config(json.loads(config.read_text()))
    (path,) = (each for folder in ("mlperf-tiny", "tinymaix") for each in (data / folder).glob(f"*/{name}.tflite.xz"))
    return read_bytes(network, lzma.decompress(path.read_bytes()))


@cache
def _listed(data):
    with lzma.open(data / "stm32-zoo" / "layers.jsonl.xz", "rt") as file:
        return {each["graph"]: each["layers"] for each in map(json.loads, file)}


def _from_layers(name, layers):
    tensors = {}

    def operands(listed):
        made = (Tensor(str(x["id"]), tuple(x["shape"]), x["type"], x.get("constant", False)) for x in listed)
        return tuple(tensors.setdefault(each.name, each) for each in made)

    nodes = []
    for layer in layers:
        inputs, outputs = operands(layer["inputs"]), operands(layer["outputs"])
        node = Node(outputs[0].name, TO_OP[layer["op"]], layer["op"], inputs, outputs)
        node.attrs = _attrs(node, layer)
        node.activation = None if layer.get("activation", "none") == "none" else Op(layer["activation"])
        nodes.append(node)
    return Graph(name, "tflite", nodes, [nodes[0].inputs[0]], unread_results(nodes))


def _attrs(node, layer):
    """The lists have no axes, so those follow from the shapes, or are the usual ones."""
    source, result = node.inputs[0].dims, node.outputs[0].dims
    if node.op.family in ("conv", "pool"):
        kernel, strides = tuple(layer.get("kernel") or node.inputs[1].dims[1:3]), tuple(layer["stride"])
        pads, _ = slide(source[1:3], kernel, strides, (1, 1), same=layer["padding"] == "same")
        return Window(True, kernel, strides, (1, 1), pads, source[-1] if node.op == Op.DEPTHWISE_CONV else 1)
    if node.op == Op.CONCAT:
        return Axis(next(axis for axis, size in enumerate(source) if size != result[axis]))
    if node.op == Op.DENSE:
        return MatMul(source[-1], transposed=True)
    usual = {Op.PAD: Pad("zeros"), Op.MEAN: Reduce((1, 2)), Op.RESIZE: Resize(True, "linear"), Op.PACK: Axis(0)}
    return (usual | {Op.TRANSPOSE: Transpose((0, 2, 1, 3))}).get(node.op)


def _from_config(config):
    net = new_builder("tflite", "int8")

    def conv(x, layer):
        return net.activation(net.conv(x, layer["out_channels"], layer["kernel_size"], layer["stride"]), "relu6")

    x = conv(net.input(net.image(3, (config["resolution"],) * 2)), config["first_conv"])
    for block in config["blocks"]:
        if "kernel_size" not in (layer := block["mobile_inverted_conv"]):  # the search removed it
            continue
        width = layer.get("mid_channels") or round(layer["in_channels"] * layer["expand_ratio"])
        y = net.activation(net.conv(x, width), "relu6") if layer["expand_ratio"] != 1 else x
        y = net.activation(net.depthwise(y, layer["kernel_size"], layer["stride"]), "relu6")
        y = net.conv(y, layer["out_channels"])
        x = net.op("add", [x, y]) if block["shortcut"] else y
    x = conv(x, config["feature_mix_layer"]) if config["feature_mix_layer"] else x
    net.dense(net.reshape(net.global_pool(x), (1, -1)), config["classifier"]["out_features"])
    return net.graph()
