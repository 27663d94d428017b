"""Probes of the ops that ExecuTorch's delegate leaves to its portable kernels, and networks that are full of them."""

from functools import partial

from edgemeter.formats.executorch import UNDELEGATED
from edgemeter.graph import blocks
from edgemeter.graph.attrs import Attention, Axis, MatMul, Row, Slice
from edgemeter.graph.builder import GraphBuilder
from edgemeter.graph.model import Shape, Tensor
from edgemeter.training.probes.networks import backbone, classify
from edgemeter.training.probes.sampling import FLOAT, ProbeGenerator, Sampler


def _kept_out(net: GraphBuilder, result: Tensor, spelled: str = UNDELEGATED) -> Tensor:
    """Of the op that was added last."""
    net.nodes[-1].source_op = spelled
    return result


def _shape(draw: Sampler, most: int = 600_000) -> Shape:
    """Often that of attention's scores, or of its heads."""
    if draw.chance(0.5):
        return draw.shape(4, most)
    tokens = draw.spread(8, (most / 4) ** 0.5)
    return (
        draw.choice((1, 1, draw.spread(2, 16))),
        draw.spread(1, 12),
        tokens,
        draw.choice((tokens, draw.channels(16, 96))),
    )


def copy(op: str, net: GraphBuilder, draw: Sampler) -> None:
    x = net.input(shape := _shape(draw))
    axis = draw.randrange(len(shape))
    if op == "reshape":
        _kept_out(net, net.reshape(x, draw.choice((shape, (1, *shape)))))
    elif op == "broadcast":  # before a product, it changes nothing
        axis = draw.choice((axis, len(shape) - 1))
        source = x if draw.chance(0.5) else net.input([1 if each == axis else size for each, size in enumerate(shape)])
        net.op(op, [source], shape)
    elif op == "slice":
        sizes = [draw.choice((1, -(-size // 2))) if each == axis else size for each, size in enumerate(shape)]
        step = draw.choice((1, 2)) if sizes[axis] > 1 else 1
        steps = tuple(step if each == axis else 1 for each in range(len(shape)))
        _kept_out(net, net.op(op, [x], sizes, attrs=Slice(steps, (0,) * len(shape))))
    elif op == "transpose":
        _kept_out(net, net.transpose(x, draw.sample(range(len(shape)), len(shape))))
    elif op == "concat":
        _kept_out(net, net.concat([x, net.input(shape)], axis))
    else:
        net.op(op, [x])


def elementwise(net: GraphBuilder, draw: Sampler) -> None:
    op = draw.choice(
        ("add", "mul", "mul", "mul", "div", "pow", "pow", "pow", "relu", "relu6", "sigmoid", "gelu", "sqrt")
    )
    is_binary = op in ("add", "mul", "div", "pow")
    x = net.input(shape := _shape(draw), "int64" if op in ("add", "mul") and draw.chance(0.2) else None)
    other = () if op == "pow" else draw.choice(((), (), shape, shape[-1:], (*shape[:-1], 1)))
    exponent = draw.choice((2, 2, 3, 3, 0.5)) if op == "pow" else 2
    x = net.op("sub", [x, net.input(shape)]) if op == "pow" and exponent > 1 else x  # of either sign
    operands = [net.input(other, x.dtype) if other else net.constant((), x.dtype, exponent)] * is_binary
    _kept_out(net, net.op(op, [x, *operands]))


def mask(op: str, net: GraphBuilder, draw: Sampler) -> None:
    shape = _shape(draw)
    if op == "equal":
        net.op(op, [net.input(shape), blocks.scalar(net, -1)], dtype="bool")
    elif op == "select":
        condition = net.input(draw.choice((shape, (*shape[:-1], 1), (*shape[:-1], 1), shape[-2:])), "bool")
        others = draw.choice(([net.input(shape), net.input(shape)], [net.input(shape), blocks.scalar(net, 0)]))
        net.op(op, [condition, *others], dtype="float32")
    elif op == "reduce_any":
        net.reduce(net.input(shape, "bool"), op, [-1])
    else:
        net.op(op, [net.input(shape, "bool") for _ in range(1 + (op == "bitwise"))])


def index(net: GraphBuilder, draw: Sampler) -> None:
    """An embedding, a table of position biases, or a choice of elements."""
    count, width = draw.spread(4, 20_000), draw.choice((draw.spread(1, 16), draw.channels(32, 1024)))
    count = min(count, 400_000 // width)
    if draw.chance(0.4):
        heads, tokens = draw.spread(1, 16), draw.spread(8, 200)
        operands = [net.input((heads, draw.spread(100, 400))), net.input((tokens, tokens), "int64")]
        net.op("gather", operands, (heads, tokens, tokens), attrs=Axis(1))
        return
    if draw.chance(0.25):
        net.op(
            "gather_elements",
            [net.input((count, 100)), net.input((count, width), "int64")],
            (count, width),
            attrs=Axis(1),
        )
        return
    table = (net.constant if width >= 32 else net.input)((draw.spread(100, 4000), width))
    net.op("gather", [table, net.input((count,), "int64")], (count, width), attrs=Axis(0))


def layer(net: GraphBuilder, draw: Sampler) -> None:
    """As in a file that was exported with no delegate."""
    op = draw.choice(("conv", "conv", "depthwise_conv", "dense", "matmul", "max_pool", "batch_norm", "softmax"))
    x = net.input(net.image(draw.channels(3, 96), draw.plane(4, 40)))
    rows, depth = draw.choice((1, draw.spread(2, 200))), draw.channels(8, 400)
    if op == "conv" and draw.chance(0.4):  # as one over a sequence is, when its weights are computed
        groups = draw.choice((1, 4, 16))
        frames = net.input(net.image(groups * draw.spread(2, 48), (draw.spread(12, 200),)))
        net.conv(frames, groups * draw.spread(2, 48), 2 * draw.spread(1, 64) + 1, groups=groups)
    elif op == "conv":
        net.conv(x, draw.channels(4, 64), draw.choice((1, 3)), draw.choice((1, 1, 2)))
    elif op == "depthwise_conv":
        net.depthwise(x, draw.choice((3, 5)))
    elif op == "dense":
        net.dense(net.input((rows, depth)), draw.channels(8, 1000), transposed=False)
    elif op == "matmul":
        heads, columns = draw.spread(1, 8), draw.spread(8, 200)
        operands = [net.input((heads, rows, depth)), net.input((heads, depth, columns))]
        net.op(op, operands, (heads, rows, columns), attrs=MatMul(depth))
    elif op == "max_pool":
        net.pool(x, op, draw.choice((2, 3)), 2)
    elif op == "batch_norm":
        blocks.batch_norm(net, x)
    else:
        net.op(op, [x], attrs=Axis(draw.choice((1, 3))))
    _kept_out(net, x)


def reduce(net: GraphBuilder, draw: Sampler) -> None:
    """Over an image's pixels or its channels, or over each token's features."""
    is_image = draw.chance(0.6)
    x = net.input(net.image(draw.channels(16, 600), draw.plane(4, 56)) if is_image else _shape(draw, 2_000_000))
    axes = draw.choice(([2, 3], [1], [1, 2])) if is_image else draw.choice(([-1], [-1], [-2], [0, 1]))
    _kept_out(net, net.reduce(x, draw.choice(("mean", "mean", "sum")), axes))


def _group_norm(net: GraphBuilder, x: Tensor, groups: int) -> Tensor:
    parameters = (net.constant((net.channels(x),)) for _ in range(2))
    return net.op("group_norm", [x, *parameters], x.dims, attrs=Row(x.size // groups))


def group_norm(net: GraphBuilder, draw: Sampler) -> None:
    count = draw.channels(16, 600, odd=0)
    _group_norm(net, net.input(net.image(count, draw.plane(4, 64))), draw.choice((1, 1, 4, count)))


def _attend(net: GraphBuilder, x: Tensor, heads: int, *, is_packed: bool, is_masked: bool) -> Tensor:
    batch, length, width = x.dims
    if is_packed:
        packed = net.transpose(net.reshape(net.dense(x, 3 * width), (batch, length, 3, heads, -1)), (2, 0, 3, 1, 4))
        parts = net.multi("unpack", [packed], [net.tensor(packed.dims[1:]) for _ in range(3)], Axis(0))
    else:
        by_head = (net.reshape(net.dense(x, width), (batch, length, heads, -1)) for _ in range(3))
        parts = [net.transpose(each, (0, 2, 1, 3)) for each in by_head]
    masks = [net.constant((1, 1, length, length))] * is_masked
    mixed = net.op("attention", [*parts, *masks], parts[0].dims, attrs=Attention(heads, heads, length, length, x.size))
    return net.dense(net.reshape(net.transpose(mixed, (0, 2, 1, 3)), x.dims), width)


def attention(net: GraphBuilder, draw: Sampler) -> None:
    """A transformer with PyTorch's one op for attention."""
    heads, is_packed = draw.choice((2, 3, 4, 6, 8, 12)), draw.chance(0.6)
    width, ratio = heads * draw.channels(24, 80, odd=0), draw.choice((2, 3, 4, 4))
    x = net.input((1, draw.spread(12, 400), width))
    for _ in range(draw.randint(1, 10 if draw.large else 4)):
        mixed = _attend(net, blocks.layer_norm(net, x), heads, is_packed=is_packed, is_masked=not is_packed)
        x = net.op("add", [x, mixed])
        x = net.op("add", [x, net.dense(net.op("gelu", [net.dense(blocks.layer_norm(net, x), ratio * width)]), width)])


def normalized(net: GraphBuilder, draw: Sampler) -> None:
    """A CNN whose norms keep taking its images out of the delegate."""
    is_by_group, ratio, kernel = draw.chance(0.5), draw.choice((2, 4)), draw.choice((3, 7))

    def norm(x: Tensor) -> Tensor:
        if is_by_group:
            return _group_norm(net, x, 1)
        return net.transpose(blocks.layer_norm(net, net.transpose(x, (0, 2, 3, 1))), (0, 3, 1, 2))

    def block(x: Tensor, count: int, stride: int) -> Tensor:
        x = net.conv(norm(x), count, 2, 2, same=False) if stride > 1 else x
        y = net.op("gelu", [net.conv(norm(net.depthwise(x, kernel)), ratio * net.channels(x))])
        return net.op("add", [x, net.conv(y, net.channels(x))])

    classify(net, draw, backbone(net, draw, block, "relu")[-1])


GENERATORS = (
    *(
        ProbeGenerator(f"portable_{op}", partial(copy, op), 0.3, macs=5e6)
        for op in ("reshape", "slice", "fill", "transpose", "concat")
    ),
    ProbeGenerator("portable_broadcast", partial(copy, "broadcast"), 1.0, macs=5e6),
    *(
        ProbeGenerator(f"portable_{op}", partial(mask, op), 0.4, macs=4e6)
        for op in ("equal", "select", "reduce_any", "logical_not", "bitwise")
    ),
    ProbeGenerator("portable_elementwise", elementwise, 1.5, macs=4e6),
    ProbeGenerator("portable_index", index, 0.8, macs=4e6),
    ProbeGenerator("portable_layer", layer, 2, macs=3e6),
    ProbeGenerator("portable_reduce", reduce, 1.5, macs=4e6),
    ProbeGenerator("portable_group_norm", group_norm, 0.5, macs=5e6),
    ProbeGenerator(
        "portable_attention_network", attention, 14, (*FLOAT, "dynamic"), macs=8e8, weight_mb=40, whole=True
    ),
    ProbeGenerator("portable_norm_network", normalized, 5, macs=5e8, weight_mb=24, whole=True),
)
