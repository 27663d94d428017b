"""A described network as a file that runs."""

from edgemeter.formats.network.network import Network, layers_of
from edgemeter.formats.writing import new_builder, write_model
from edgemeter.graph.ops import Op


def runnable_bytes(network: Network, model_format: str) -> bytes:
    """The network as a TFLite or ONNX file, with seeded weights."""
    graph = layers_of(network).graph()
    net = new_builder(model_format)
    readers = [tensor for node in graph.nodes for tensor in node.inputs]
    made = {x: net.input(net.image(x.dims[-1], x.dims[1:3], x.dims[0])) for x in graph.inputs}
    for node in graph.nodes:
        op = node.op
        window = node.attrs
        shape = node.outputs[0].dims
        x, *others = (made[tensor] for tensor in node.inputs if not tensor.constant)
        if op.family == "conv":
            more = {"dilation": window.dilations, "groups": window.groups, "same": window.same}
            y = net.conv(x, shape[-1], window.kernel, window.strides, op=op, **more)
        elif op.family == "pool":
            y = net.pool(x, op, window.kernel, window.strides, same=window.same)
        elif op in (Op.RELU, Op.RELU6) and readers.count(node.inputs[0]) == 1:
            y = net.activation(x, op)
        elif op == Op.HARD_SIGMOID and net.channels_last:
            y = net.activation(net.op("add", [x, net.constant((), value=3)]), "relu6")
            y = net.op("mul", [y, net.constant((), value=1 / 6)])
        elif op == Op.RESHAPE:
            y = net.reshape(x, shape)
        elif op == Op.DENSE:
            y = net.dense(x, shape[-1])
        elif op == Op.MEAN:
            y = net.global_pool(x)
        elif op == Op.CONCAT:
            y = net.concat([x, *others], net.channel_axis if len(shape) == 4 else 1)
        else:
            y = net.op(op, [x, *others])
        made[node.outputs[0]] = net.activation(y, node.activation)
    return write_model(net)
