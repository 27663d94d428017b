"""Whole random networks like the files that apps ship: older converters' work, and very small models."""

from edgemeter.graph import blocks
from edgemeter.graph.builder import GraphBuilder
from edgemeter.graph.model import Tensor
from edgemeter.training.probes.networks import backbone
from edgemeter.training.probes.sampling import EVERY, STATIC, ProbeGenerator, Sampler


def _pooled_head(net: GraphBuilder, draw: Sampler, x: Tensor) -> None:
    """A pool as large as the image, and a convolution in place of a dense layer."""
    x = net.conv(net.pool(x, "average_pool", net.sizes(x), 1), draw.spread(2, 1100))
    net.op("softmax", [net.reshape(x, (1, -1))])


def older(net: GraphBuilder, draw: Sampler) -> None:
    """With its padding left as an op of its own, and in float its batch norms and its activations too."""
    act = draw.choice(("relu", "relu6", "prelu", "leaky_relu"))
    keeps_norms = not net.quantized and draw.chance(0.5)
    pads_channels = not net.quantized and draw.chance(0.5)

    def finished(x: Tensor) -> Tensor:
        if net.quantized:
            return net.activation(x, "relu6")
        x = blocks.batch_norm(net, x) if keeps_norms else x
        return net.op(act, [x, net.per_channel(x)] if act == "prelu" else [x])

    def block(x: Tensor, count: int, stride: int) -> Tensor:
        y = net.conv(finished(net.depthwise(net.pad_edges(x, 1), 3, stride, same=False)), count)
        if pads_channels and count >= net.channels(x):  # in place of a convolution on the shortcut
            skip = net.pool(x, "max_pool", 2, 2, same=True) if stride > 1 else x
            pads = [(0, 0)] * 4
            pads[net.channel_axis] = 0, count - net.channels(x)
            y = net.op("add", [y, net.pad(skip, pads) if count > net.channels(x) else skip])
        return finished(y)

    _pooled_head(net, draw, backbone(net, draw, block, "relu", draw.choice((4, 8)))[-1])


def small(net: GraphBuilder, draw: Sampler) -> None:
    """Over a thumbnail or a spectrogram, where the cost of each call is much of the time."""
    is_audio = draw.chance(0.4)
    sizes = (draw.randint(20, 100), draw.randint(10, 64)) if is_audio else (draw.randint(28, 128),) * 2
    count = draw.channels(8, 48, odd=0)
    x = net.activation(net.conv(net.input(net.image(1 if is_audio else 3, sizes)), count, 3, 2), "relu")
    is_separable = draw.chance(0.7)
    for _ in range(draw.randint(3, 13)):
        stride = 2 if min(net.sizes(x)) > 4 and draw.chance(0.3) else 1
        count = min(count * stride, 512)
        if is_separable:
            x = net.conv(net.activation(net.depthwise(x, 3, stride), "relu"), count)
        else:
            x = net.conv(x, count, 3, stride)
        x = net.activation(x, "relu")
    _pooled_head(net, draw, x)


GENERATORS = (
    ProbeGenerator("older_network", older, 3, STATIC, macs=3e8, weight_mb=16, whole=True),
    ProbeGenerator("small_network", small, 1.5, EVERY, macs=6e7, weight_mb=4, whole=True),
)
