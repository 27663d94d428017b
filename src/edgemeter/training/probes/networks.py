"""Whole random networks. They show what single layers can't: cold weights, shared layouts, fusions at work."""

from collections.abc import Callable

from edgemeter.graph import blocks
from edgemeter.graph.builder import GraphBuilder
from edgemeter.graph.model import Tensor
from edgemeter.training.probes.sampling import EVERY, STATIC, ProbeGenerator, Sampler, roundest

Block = Callable[[Tensor, int, int], Tensor]  # input, channels, stride


def backbone(net: GraphBuilder, draw: Sampler, block: Block, act: str, step: int = 8) -> list[Tensor]:
    """A stem and a few stages, whose channels are multiples of `step`. Returns each stage's result."""
    count, side = draw.channels(8, 72, odd=0), draw.randint(130, 300) if draw.large else draw.spread(28, 300)
    is_round = draw.chance(0.25)
    side = roundest(side) if is_round else side
    x = net.input(net.image(3, (side, round(side * draw.choice((1, 1, 0.75, 1.3))))))
    x = net.activation(net.conv(x, count, draw.choice((3, 3, 5, 7)), draw.choice((2, 2, 4))), act)
    stages = []
    for _ in range(draw.randint(3, 5)):
        wanted = count * draw.uniform(1.3, 2.3)
        count = max(round((roundest(wanted) if is_round else wanted) / step), 1) * step
        for repeat in range(draw.randint(1, 5 if draw.large else 3)):
            x = block(x, count, 2 if repeat == 0 and min(net.sizes(x)) > 4 else 1)
        stages.append(x)
    return stages


def classify(net: GraphBuilder, draw: Sampler, x: Tensor) -> None:
    x = net.reshape(net.global_pool(x, by_mean=draw.chance(0.5)), (1, -1))
    net.op("softmax", [net.dense(x, draw.spread(8, 1200))])


def _shortcut(net: GraphBuilder, x: Tensor, y: Tensor) -> Tensor:
    return net.op("add", [x, y]) if x.shape == y.shape else y


def _inverted(net: GraphBuilder, draw: Sampler, act: str) -> Block:
    excite, by_mean, ratio = draw.chance(0.35), draw.chance(0.5), draw.choice((1, 2, 3, 4, 5, 6))

    def block(x: Tensor, count: int, stride: int) -> Tensor:
        y = net.activation(net.conv(x, net.channels(x) * ratio), act) if ratio > 1 else x
        y = net.activation(net.depthwise(y, draw.choice((3, 3, 5)), stride), act)
        y = net.conv(blocks.squeeze_excite(net, y, 4, by_mean=by_mean) if excite else y, count)
        return _shortcut(net, x, y) if ratio > 1 else net.activation(y, act)

    return block


def mobile(net: GraphBuilder, draw: Sampler) -> None:
    act = draw.choice(("relu", "relu6", "relu6", "hard_swish", "silu"))
    x = backbone(net, draw, _inverted(net, draw, act), act, draw.choice((1, 4, 8, 8, 8, 8)))[-1]
    classify(net, draw, net.activation(net.conv(x, draw.channels(200, 1500, 0)), act))


def residual(net: GraphBuilder, draw: Sampler) -> None:
    narrow, groups = draw.choice((1, 2, 4)), draw.choice((1, 1, 2, 4, 8))

    def block(x: Tensor, count: int, stride: int) -> Tensor:
        if narrow == 1:
            y = net.conv(net.activation(net.conv(x, count, 3, stride), "relu"), count, 3)
        else:
            y = net.activation(net.conv(x, count), "relu")
            y = net.conv(net.activation(net.conv(y, count, 3, stride, groups=groups), "relu"), count * narrow)
        skip = x if x.shape == y.shape else net.conv(x, net.channels(y), 1, stride)
        return net.activation(net.op("add", [y, skip]), "relu")

    classify(net, draw, backbone(net, draw, block, "relu", draw.choice((8, 8 * groups, 16 * groups)))[-1])


def narrow_groups(net: GraphBuilder, draw: Sampler) -> None:
    """Residual blocks whose groups keep one small width, so that they grow many as the network widens."""
    width = draw.choice((4, 8, 8, 16, 24, 32))
    excite = draw.chance(0.5)

    def block(x: Tensor, count: int, stride: int) -> Tensor:
        y = net.activation(net.conv(x, count), "relu")
        y = net.activation(net.conv(y, count, 3, stride, groups=count // width), "relu")
        y = net.conv(blocks.squeeze_excite(net, y, 4, by_mean=True) if excite else y, count)
        skip = x if x.shape == y.shape else net.conv(x, count, 1, stride)
        return net.activation(net.op("add", [y, skip]), "relu")

    classify(net, draw, backbone(net, draw, block, "relu", width)[-1])


def plain(net: GraphBuilder, draw: Sampler) -> None:
    def block(x: Tensor, count: int, stride: int) -> Tensor:
        x = net.pool(x, "max_pool", draw.choice((2, 3)), 2) if stride > 1 else x
        return net.activation(net.conv(x, count, draw.choice((3, 3, 3, 5))), "relu")

    x = net.reshape(backbone(net, draw, block, "relu")[-1], (1, -1))
    for _ in range(draw.randint(1, 2)):
        x = net.activation(net.dense(x, draw.channels(64, 3000)), "relu")


def branching(net: GraphBuilder, draw: Sampler) -> None:
    style = draw.choice(("parallel", "growing", "shuffled"))
    axis = net.channel_axis

    def block(x: Tensor, count: int, stride: int) -> Tensor:
        part = max(count // 16, 1) * 8
        if stride > 1:
            x = net.pool(net.conv(x, count), draw.choice(("max_pool", "average_pool")), 2, 2)
        if style == "parallel":
            paths = [net.conv(x, part), net.conv(net.activation(net.conv(x, part), "relu"), part, 3)]
            paths.append(net.conv(net.pool(x, "max_pool", 3, 1, same=True), part))
            return net.concat([net.activation(path, "relu") for path in paths], axis)
        if style == "growing":
            y = net.conv(net.activation(blocks.batch_norm(net, x), "relu"), 2 * part)
            return net.concat([x, net.conv(net.activation(y, "relu"), max(part // 16, 1) * 8, 3)], axis)
        kept, y = net.split(x, 2, axis)
        y = net.conv(net.depthwise(net.activation(net.conv(y, net.channels(y)), "relu")), net.channels(y))
        y, sizes = net.concat([kept, net.activation(y, "relu")], axis), net.sizes(x)
        pairs = net.reshape(y, (1, *sizes, 2, -1) if net.channels_last else (1, 2, -1, *sizes))
        return net.reshape(net.transpose(pairs, (0, 1, 2, 4, 3) if net.channels_last else (0, 2, 1, 3, 4)), y.dims)

    classify(net, draw, backbone(net, draw, block, "relu")[-1])


def pyramid(net: GraphBuilder, draw: Sampler) -> None:
    """Detection and segmentation: a backbone, a path back up, and small heads."""
    *skips, x = backbone(net, draw, _inverted(net, draw, "relu"), "relu")
    width, mode, heads = draw.channels(16, 128, 0), draw.choice(("linear", "nearest")), []
    x = net.conv(x, width)
    for skip in skips[::-1]:
        x = net.op("add", [net.resize(x, net.sizes(skip), mode), net.conv(skip, width)])
        x = net.activation(net.conv(net.depthwise(x), width) if draw.chance(0.6) else net.conv(x, width, 3), "relu")
        head = net.conv(x, 2 * draw.spread(1, 40), draw.choice((1, 1, 3)))
        heads.append(net.reshape(head if net.channels_last else net.transpose(head, (0, 2, 3, 1)), (1, -1, 2)))
    net.op("sigmoid", [net.concat(heads, 1)])


def transformer(net: GraphBuilder, draw: Sampler) -> None:
    heads = draw.choice((2, 3, 4, 6, 8, 10))
    width = heads * draw.channels(12, 72, odd=0)
    x = net.input((draw.choice((1, 1, 1, draw.spread(2, 8))), draw.spread(8, 400), width))
    spelled, wider, act = (
        draw.chance(0.5),
        draw.choice((2, 3, 4)),
        draw.choice(("gelu", "gelu", "relu", "silu")),
    )
    for _ in range(draw.randint(1, 6)):
        x = blocks.layer_norm(net, net.op("add", [x, blocks.attention(net, x, heads)]), spelled=spelled)
        y = net.dense(net.activation(net.dense(x, width * wider), act), width)
        x = blocks.layer_norm(net, net.op("add", [x, y]), spelled=spelled)


def large_kernel(net: GraphBuilder, draw: Sampler) -> None:
    """Wide depthwise kernels, with a normalization and dense layers over the channels."""
    kernel = draw.choice((5, 7, 7, 9))

    def block(x: Tensor, count: int, stride: int) -> Tensor:
        x = net.conv(x, count, 2, 2, same=False) if stride > 1 else x
        y = net.depthwise(x, kernel)
        y = blocks.layer_norm(net, y if net.channels_last else net.transpose(y, (0, 2, 3, 1)))
        y = net.dense(net.op("gelu", [net.dense(y, 3 * y.dims[-1])]), y.dims[-1])
        return net.op("add", [x, y if net.channels_last else net.transpose(y, (0, 3, 1, 2))])

    classify(net, draw, backbone(net, draw, block, "relu")[-1])


def _network(
    build: Callable[[GraphBuilder, Sampler], None], share: float, precisions: tuple[str, ...], macs: float
) -> ProbeGenerator:
    return ProbeGenerator(f"{build.__name__}_network", build, share, precisions, macs=macs, weight_mb=36, whole=True)


GENERATORS = (
    _network(mobile, 10, EVERY, 3.5e8),
    _network(residual, 6, EVERY, 8e8),
    _network(narrow_groups, 3, STATIC, 5e8),
    _network(plain, 3, EVERY, 8e8),
    _network(branching, 5, STATIC, 4e8),
    _network(pyramid, 4, STATIC, 3e8),
    _network(transformer, 3, ("float32", "dynamic"), 7e8),
    _network(large_kernel, 3, ("float32",), 5e8),
)
