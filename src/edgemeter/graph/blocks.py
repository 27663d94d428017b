"""Pieces of networks, spelled as each format's exporters spell them."""

from operator import add

from edgemeter.graph.attrs import BatchNorm, Recurrent, Slice
from edgemeter.graph.builder import GraphBuilder
from edgemeter.graph.model import Tensor


def scalar(net: GraphBuilder, value: float) -> Tensor:
    return net.constant((), value=max(round(value), 1) if net.quantized else value)


def batch_norm(net: GraphBuilder, x: Tensor) -> Tensor:
    if net.channels_last or net.quantized:
        return net.op("add", [net.op("mul", [x, net.per_channel(x)]), net.per_channel(x)])
    statistics = [net.constant((net.channels(x),)) for _ in range(4)]
    return net.op("batch_norm", [x, *statistics], x.dims, attrs=BatchNorm(channels_last=False))


def layer_norm(net: GraphBuilder, x: Tensor, *, spelled: bool = False) -> Tensor:
    gain, offset = net.constant(x.dims[-1:]), net.constant(x.dims[-1:])
    if not net.channels_last and not spelled:
        return net.op("layer_norm", [x, gain, offset], x.dims)
    mean = net.reduce(x, "mean", [-1])
    if net.channels_last:
        variance = net.reduce(net.op("squared_difference", [x, mean]), "mean", [-1])
        inverse = net.op("rsqrt", [net.op("add", [variance, scalar(net, 1e-3)])])
        if spelled:  # as PyTorch's converter does
            shift = net.op("sub", [scalar(net, 0), net.op("mul", [mean, inverse])])
            scaled = net.op("add", [net.op("mul", [x, inverse]), shift])
        else:
            scaled = net.op("mul", [net.op("sub", [x, mean]), inverse])
    else:
        centred = net.op("sub", [x, mean])
        variance = net.reduce(net.op("pow", [centred, scalar(net, 2)]), "mean", [-1])
        scaled = net.op("div", [centred, net.op("sqrt", [net.op("add", [variance, scalar(net, 1e-3)])])])
    return net.op("add", [net.op("mul", [scaled, gain]), offset])


def spelled_rms_norm(net: GraphBuilder, x: Tensor) -> Tensor:
    power = net.reduce(net.op("pow", [x, scalar(net, 2)]), "mean", [-1])
    scaled = net.op("div", [x, net.op("sqrt", [net.op("add", [power, scalar(net, 1e-3)])])])
    return net.op("mul", [scaled, net.constant(x.dims[-1:])])


def spelled_gelu(net: GraphBuilder, x: Tensor) -> Tensor:
    curve = net.op("add", [net.op("erf", [net.op("div", [x, scalar(net, 2**0.5)])]), scalar(net, 1)])
    return net.op("mul", [net.op("mul", [x, curve]), scalar(net, 0.5)])


def squeeze_excite(net: GraphBuilder, x: Tensor, ratio: int, *, by_mean: bool = False) -> Tensor:
    count = net.channels(x)
    squeezed = net.activation(net.conv(net.global_pool(x, by_mean=by_mean), max(count // ratio, 4)), "relu")
    return net.op("mul", [x, net.op("sigmoid", [net.conv(squeezed, count)])])


def attention(net: GraphBuilder, x: Tensor, heads: int) -> Tensor:
    batch, length, width = x.dims

    def project(perm: tuple[int, ...]) -> Tensor:
        return net.transpose(net.reshape(net.dense(x, width), (batch, length, heads, -1)), perm)

    scores = net.matmul(project((0, 2, 1, 3)), project((0, 2, 3, 1)))
    scores = net.op("add", [net.op("mul", [scores, scalar(net, 0.125)]), net.input((batch, 1, 1, length))])
    mixed = net.matmul(net.op("softmax", [scores]), project((0, 2, 1, 3)))
    return net.dense(net.reshape(net.transpose(mixed, (0, 2, 1, 3)), x.dims), width)


def recurrent(net: GraphBuilder, x: Tensor, hidden: int, op: str = "lstm", directions: int = 1) -> Tensor:
    """`x` is batch, steps, features in TFLite, and steps, batch, features in ONNX."""
    first, second, width = x.dims
    if net.channels_last:
        pairs = [net.weights(x, (hidden, depth), hidden, depth) for depth in [width] * 4 + [hidden] * 4]
        for matrix, _ in pairs:
            matrix.quantization = matrix.quantization and type(matrix.quantization)(matrix.quantization.scale)
        states = [net.tensor((first, hidden)) for _ in range(2)]
        for state in states:
            state.variable = True
        operands = [*(matrix for matrix, _ in pairs), *(bias for _, bias in pairs[:4]), *states]
        return net.op("lstm", [x, *operands], (first, second, hidden), attrs=Recurrent(hidden, second, first))
    units = hidden * (4 if op == "lstm" else 3)
    matrices = [net.weights(x, (directions, units, depth), units, depth)[0] for depth in (width, hidden)]
    operands = [x, *matrices, net.constant((directions, 2 * units))]
    attrs = Recurrent(hidden, first, second, directions, time_major=True)
    return net.op(op, operands, (first, directions, second, hidden), attrs=attrs)


def flattened_swap(net: GraphBuilder, x: Tensor) -> Tensor:
    """The last two axes swapped, as PyTorch's exporter spells it for the keys of attention."""
    *leading, rows, columns = x.dims
    return net.reshape(net.transpose(net.reshape(x, (-1, rows, columns)), (0, 2, 1)), (*leading, columns, rows))


def slices(net: GraphBuilder, x: Tensor, count: int, axis: int) -> list[Tensor]:
    """Equal parts, as exporters write `unbind` and `chunk`."""
    shape, rank = [size // count if i == axis else size for i, size in enumerate(x.dims)], len(x.dims)

    def part(index: int) -> Tensor:
        starts = tuple(index * shape[axis] if i == axis else 0 for i in range(rank))
        return net.op("slice", [x], shape, attrs=Slice((1,) * rank, starts, tuple(map(add, starts, shape))))

    return [part(index) for index in range(count)]
