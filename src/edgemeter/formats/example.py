"""A model to try edgemeter on."""

from edgemeter.formats.writing import new_builder, write_model


def example_model(model_format: str) -> bytes:
    net = new_builder(model_format)
    image = net.input(net.image(3, (144, 144)))
    image.name = "image"
    x = net.activation(net.conv(image, 24, 3, 2), "relu6")
    for count, stride in ((24, 1), (40, 2), (40, 1), (72, 2), (72, 1), (120, 2), (120, 1)):
        y = net.activation(net.conv(x, 4 * net.channels(x)), "relu6")
        y = net.conv(net.activation(net.depthwise(y, 3, stride), "relu6"), count)
        x = net.op("add", [x, y]) if x.shape == y.shape else y
    x = net.reshape(net.global_pool(net.activation(net.conv(x, 600), "relu6")), (1, -1))
    net.op("softmax", [net.dense(x, 100)]).name = "scores"
    for index, node in enumerate(net.nodes[:-1]):
        node.outputs[0].name = f"{node.op}_{index}"
    return write_model(net)
