"""Whole random networks of the blocks that mobile backbones mix today: cheap convolutions first, then attention."""

from edgemeter.graph import blocks
from edgemeter.graph.builder import GraphBuilder
from edgemeter.graph.model import Tensor
from edgemeter.training.probes.networks import Block, backbone, classify
from edgemeter.training.probes.sampling import FLOAT, STATIC, ProbeGenerator, Sampler
from edgemeter.training.probes.transformers import packed_attention

_MOST_TOKENS = 300


def _downsampled(net: GraphBuilder, x: Tensor, count: int, stride: int) -> Tensor:
    return x if (stride, count) == (1, net.channels(x)) else net.conv(net.depthwise(x, 3, stride), count)


def _feed_forward(net: GraphBuilder, x: Tensor, ratio: int, act: str) -> Tensor:
    count = net.channels(x)
    return net.conv(net.activation(net.conv(x, count * ratio), act), count)


def _light_block(net: GraphBuilder, draw: Sampler, act: str) -> Block:
    style, excite = draw.choice(("ghost", "mixed", "branches", "partial")), draw.chance(0.4)
    axis, ratio = net.channel_axis, draw.choice((2, 3, 4, 6))

    def block(x: Tensor, count: int, stride: int) -> Tensor:
        x = _downsampled(net, x, count, stride)
        if style == "ghost":  # half of the channels come from a depthwise convolution of the others
            half = net.activation(net.conv(x, count * ratio // 2), act)
            y = net.concat([half, net.activation(net.depthwise(half), act)], axis)
        elif style == "mixed":  # each part of the channels has its own kernel size
            parts = net.split(net.activation(net.conv(x, count * ratio), act), 2, axis)
            y = net.concat([net.depthwise(part, size) for part, size in zip(parts, (3, 5), strict=True)], axis)
            y = net.activation(blocks.batch_norm(net, y), act)
        elif style == "branches":  # as trained, before they are merged into one convolution
            y = net.op("add", [net.depthwise(x), net.depthwise(x, 1)])
            y = net.activation(net.conv(net.op("add", [y, blocks.batch_norm(net, x)]), count * ratio), act)
        else:
            kept, y = net.split(x, 2, axis)
            y = net.activation(net.conv(net.concat([net.conv(y, count // 2, 3), kept], axis), count * ratio), act)
        y = blocks.squeeze_excite(net, y, 4, by_mean=True) if excite else y
        return net.op("add", [x, net.conv(y, count)])

    return block


def light(net: GraphBuilder, draw: Sampler) -> None:
    act = draw.choice(("relu", "relu", "hard_swish", "silu"))
    classify(net, draw, backbone(net, draw, _light_block(net, draw, act), act, draw.choice((4, 8, 8, 16)))[-1])


def hybrid(net: GraphBuilder, draw: Sampler) -> None:
    mixer, ratio, heads = draw.choice(("pool", 3, 3, 7)), draw.choice((2, 3, 4)), draw.choice((2, 4, 8))
    act, is_scaled = draw.choice(("gelu", "gelu", "silu")), draw.chance(0.5)

    def attend(x: Tensor) -> Tensor:
        count = net.channels(x)
        tokens = net.reshape(x, (1, -1, count) if net.channels_last else (1, count, -1))
        tokens = tokens if net.channels_last else net.transpose(tokens, (0, 2, 1))
        y = packed_attention(net, blocks.layer_norm(net, tokens, spelled=net.channels_last), heads)
        return net.reshape(y if net.channels_last else net.transpose(y, (0, 2, 1)), x.dims)

    def block(x: Tensor, count: int, stride: int) -> Tensor:
        x = _downsampled(net, x, count, stride)
        if x.size // count <= _MOST_TOKENS:
            y = attend(x)
        elif isinstance(mixer, int):
            y = net.depthwise(x, mixer)
        else:
            y = net.op("sub", [net.pool(x, "average_pool", 3, 1, same=True), x])
        x = net.op("add", [x, y])
        y = _feed_forward(net, blocks.batch_norm(net, x), ratio, act)
        return net.op("add", [x, net.op("mul", [y, net.per_channel(y)]) if is_scaled else y])

    classify(net, draw, backbone(net, draw, block, act, 16)[-1])


def _by_head(net: GraphBuilder, x: Tensor, heads: int) -> Tensor:
    """An image, as batch, heads, channels and pixels."""
    depth = net.channels(x) // heads
    if net.channels_last:
        return net.transpose(net.reshape(x, (1, -1, heads, depth)), (0, 2, 3, 1))
    return net.reshape(x, (1, heads, depth, -1))


def _attend_to_pixels(net: GraphBuilder, x: Tensor, heads: int, style: str) -> Tensor:
    """Attention whose projections are convolutions. "linear" and "channels" never compare two pixels."""

    def swapped(each: Tensor) -> Tensor:
        return net.transpose(each, (0, 1, 3, 2))

    queries, keys, values = net.split(_by_head(net, net.conv(x, 3 * net.channels(x)), heads), 3, 2)
    if style == "linear":
        queries, keys = net.op("relu", [queries]), net.op("relu", [keys])
        mixed = net.matmul(net.matmul(values, swapped(keys)), queries)
        mixed = net.op("mul", [mixed, net.op("sigmoid", [net.reduce(queries, "sum", [2])])])
    elif style == "channels":
        mixed = net.matmul(net.op("softmax", [net.matmul(queries, swapped(keys))]), values)
    else:
        scores = net.op("mul", [net.matmul(swapped(queries), keys), blocks.scalar(net, 0.2)])
        scores = net.op("softmax", [net.op("add", [scores, net.constant(scores.dims)])])
        mixed = net.matmul(values, swapped(scores))
    return net.reshape(net.transpose(mixed, (0, 3, 1, 2)) if net.channels_last else mixed, x.dims)


def pixel_attention(net: GraphBuilder, draw: Sampler) -> None:
    """It stays in the layout of images, and has many small kernels, most of all where its heads run one by one."""
    style, heads = draw.choice(("linear", "channels", "pixels", "pixels")), draw.choice((2, 4, 4, 8))
    act, ratio, in_turn = draw.choice(("relu", "hard_swish", "gelu")), draw.choice((2, 2, 4)), draw.chance(0.4)
    most = _MOST_TOKENS if style == "pixels" else 4 * _MOST_TOKENS

    def attend(x: Tensor) -> Tensor:
        if not in_turn:
            return _attend_to_pixels(net, x, heads, style)
        done: list[Tensor] = []
        for part in net.split(x, heads, net.channel_axis):
            source = net.op("add", [part, done[-1]]) if done else part
            done.append(_attend_to_pixels(net, net.depthwise(source), 1, style))
        return net.concat(done, net.channel_axis)

    def block(x: Tensor, count: int, stride: int) -> Tensor:
        x = _downsampled(net, x, count, stride)
        y = net.conv(net.activation(attend(x), act), count) if x.size // count <= most else net.depthwise(x)
        x = net.op("add", [x, y])
        return net.op("add", [x, _feed_forward(net, x, ratio, act)])

    classify(net, draw, backbone(net, draw, block, act, 16)[-1])


GENERATORS = (
    ProbeGenerator("light_network", light, 8, STATIC, macs=3.5e8, weight_mb=20, whole=True),
    ProbeGenerator("hybrid_network", hybrid, 8, ("float32", "dynamic"), macs=5e8, weight_mb=24, whole=True),
    ProbeGenerator("pixel_attention_network", pixel_attention, 6, FLOAT, macs=5e8, weight_mb=24, whole=True),
)
