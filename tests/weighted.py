"""Small models with real weights, in both formats, and samples that are smooth as photographs are."""

import numpy as np
import onnx
from helpers import built, edit_tflite
from scipy.ndimage import gaussian_filter

import edgemeter

QUICK = {"duration": 0.02}


def with_weights(model_format, build, seed=0, change=lambda number, values: values, path=None):
    """`change` gets each convolution's or dense layer's weights, with outputs first and inputs second, and its bias."""
    path = built(model_format, build, path=path)
    draw = np.random.default_rng(seed)
    values = {}
    for number, node in enumerate(x for x in edgemeter.load(path).nodes if x.op.family in ("conv", "matmul")):
        axes = (0, 1) if model_format == "onnx" else (-1, 0) if node.op == "depthwise_conv" else (0, -1)
        shape = np.moveaxis(np.empty(node.inputs[1].dims), axes, (0, 1)).shape
        kernel = draw.normal(size=shape) * (2 / np.prod(shape[1:])) ** 0.5
        kernel, bias = change(number, (kernel, draw.normal(size=shape[0]) / 10))
        values[node.outputs[0].name] = [np.moveaxis(kernel, (0, 1), axes).astype("f"), bias.astype("f")]
    return (_fill_onnx if model_format == "onnx" else _fill_tflite)(path, values)


def _fill_onnx(path, values):
    model = onnx.load(path)
    for node in model.graph.node:
        for index, array in enumerate(values.get(node.output[0], ()), 1):
            node.input[index] = f"{node.output[0]}/{index}"
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, node.input[index]))
    read = {name for node in model.graph.node for name in node.input}
    for unread in [each for each in model.graph.initializer if each.name not in read]:
        model.graph.initializer.remove(unread)
    onnx.save(model, path)
    return path


def _fill_tflite(path, values):
    def fill(model):
        (graph,) = model.subgraphs
        for op in graph.operators:
            for slot, array in zip(
                op.inputs[1:], values.get(graph.tensors[op.outputs[0]].name.decode(), ()), strict=False
            ):
                model.buffers.append(type(model.buffers[0])(np.frombuffer(array.tobytes(), np.uint8)))
                graph.tensors[slot].buffer = len(model.buffers) - 1
        used = {tensor.buffer for tensor in graph.tensors}
        for index, buffer in enumerate(model.buffers):
            buffer.data = buffer.data if index in used else None

    return edit_tflite(path, fill)


def pictures(model, count, seed=0):
    (tensor,) = edgemeter.load(model).inputs
    blur = (0, 0, 0, 1.5, 1.5) if model.endswith("onnx") else (0, 0, 1.5, 1.5, 0)
    return 5 * gaussian_filter(np.random.default_rng(seed).normal(size=(count, *tensor.dims)), blur).astype("f")


def small_cnn(net, width=16, side=12):
    def relu(x):
        return net.activation(x, "relu")

    x = relu(net.conv(net.input(net.image(3, (side, side))), width, 3))
    inner = relu(net.depthwise(relu(net.conv(x, width, 3))))
    x = net.op("add", [x, net.conv(inner, width, 1)])
    x = net.global_pool(relu(net.conv(x, 2 * width, 3)))
    net.dense(net.reshape(x, (1, 2 * width)), 10)
