"""Shapes are held to the runtimes', and multiply-adds to PyTorch's FlopCounterMode, on ops with drawn attributes."""

import os
import random
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import LITERT, edit_tflite, info, node, onnx_file, weights
from tf_models import keras
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import edgemeter
from edgemeter.formats.reading import read_model
from edgemeter.graph.counts import multiply_adds

# For a longer search: EDGEMETER_DRAWS=20 pytest tests/test_counts.py
SCALE = int(os.environ.get("EDGEMETER_DRAWS", 1))


def counted(function, *shapes):
    """The multiply-adds and the result. The fused CPU kernels, which the counter does not see into, are off."""
    inputs = [torch.ones(shape) for shape in shapes]
    counter = FlopCounterMode(display=False)
    with torch.backends.mkldnn.flags(enabled=False), sdpa_kernel(SDPBackend.MATH), counter:
        result = function(*inputs)
    return counter.get_total_flops() // 2, result


def sizes(draw, count, low=1, high=4):
    return [draw.randint(low, high) for _ in range(count)]


def window(draw):
    """Its rank, image, kernel, strides and dilations."""
    rank = draw.choice((1, 2, 2, 3))
    return rank, sizes(draw, rank, 7, 12), sizes(draw, rank, 1, 3), sizes(draw, rank, 1, 3), sizes(draw, rank, 1, 2)


def einsum(draw):
    """An equation, and its operands' shapes."""
    size = dict(zip("abcdeF", sizes(draw, 6, 2, 5), strict=True))
    terms = ["".join(draw.sample(list(size), draw.randint(1, 3))) for _ in range(draw.choice((1, 2, 2, 2, 3)))]
    dots, used = draw.choice(("", "", "...")), sorted(set("".join(terms)))
    result = draw.choice(("", f"->{dots}" + "".join(draw.sample(used, draw.randint(0, len(used))))))
    lead = [2, 3] if dots else []
    return ",".join(dots + term for term in terms) + result, [lead + [size[each] for each in term] for term in terms]


def left_to_right(equation, *operands):
    with torch.backends.opt_einsum.flags(enabled=False):
        return torch.einsum(equation, *operands)


# Each of these draws an ONNX node. It returns the node's type, its attributes, its inputs (a shape to feed, an array
# to store, or None), and the multiply-adds that PyTorch counts for the shape of its result.


def onnx_padding(draw, kernel):
    mode = draw.choice(("NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    return {"pads": [draw.randint(0, k - 1) for k in kernel * 2]} if mode == "NOTSET" else {"auto_pad": mode}


def onnx_conv(draw):
    rank, image, kernel, strides, dilations = window(draw)
    groups, depth, columns, batch = sizes(draw, 4, 1, 3)
    attrs = {"strides": strides, "dilations": dilations, "group": groups, **onnx_padding(draw, kernel)}
    source, filters = [batch, groups * depth, *image], [groups * columns, depth, *kernel]

    def macs(result):  # on an image that is padded already
        padded = [
            (n - 1) * s + (k - 1) * d + 1 for n, s, k, d in zip(result[2:], strides, kernel, dilations, strict=True)
        ]
        conv = partial(getattr(functional, f"conv{rank}d"), stride=strides, dilation=dilations, groups=groups)
        return counted(conv, [*source[:2], *padded], filters)[0]

    return "Conv", attrs, [source, weights(*filters)], macs


def onnx_conv_transpose(draw):
    rank, image, kernel, strides, dilations = window(draw)
    groups, depth, columns, batch = sizes(draw, 4, 1, 3)
    attrs = {"strides": strides, "dilations": dilations, "group": groups, **onnx_padding(draw, kernel)}
    if draw.random() < 0.4:
        attrs["output_padding"] = [draw.randrange(stride) for stride in strides]
    elif draw.random() < 0.3:
        attrs["output_shape"] = [(n - 1) * s + 1 for n, s in zip(image, strides, strict=True)]
    source, filters = [batch, groups * depth, *image], [groups * depth, columns, *kernel]
    conv = partial(getattr(functional, f"conv_transpose{rank}d"), stride=strides, dilation=dilations, groups=groups)
    return "ConvTranspose", attrs, [source, weights(*filters)], lambda _: counted(conv, source, filters)[0]


def onnx_pool(draw):
    _, image, kernel, strides, dilations = window(draw)
    attrs = {"kernel_shape": kernel, "strides": strides, "ceil_mode": draw.randrange(2), **onnx_padding(draw, kernel)}
    attrs |= {"dilations": dilations} if draw.random() < 0.5 else {}
    return draw.choice(("MaxPool", "AveragePool", "LpPool")), attrs, [[2, 3, *image]], lambda _: 0


def onnx_resize(draw):
    source = [1, 2, *sizes(draw, 2, 3, 30)]
    attrs = {"mode": draw.choice(("nearest", "linear", "cubic"))}
    if draw.random() < 0.6:
        scales = np.array([1, 1, *(draw.choice((0.7, 0.9, 1 / 3, 1.1, 1.5, 2, 2.3)) for _ in "hw")], np.float32)
        return "Resize", attrs, [source, None, scales], lambda _: 0
    attrs |= {"axes": [2, 3], "keep_aspect_ratio_policy": draw.choice(("stretch", "not_larger", "not_smaller"))}
    return "Resize", attrs, [source, None, None, np.array(sizes(draw, 2, 3, 30))], lambda _: 0


def onnx_slice_or_pad(draw):
    source, axes = sizes(draw, 3, 4, 9), np.array(draw.sample((0, -2, 2), 2))
    if draw.random() < 0.5:
        return "Pad", {}, [source, np.array(sizes(draw, 4, -1, 3)), None, axes], lambda _: 0
    bounds = [np.array([draw.choice((-(2**63), -20, -3, -1, 0, 1, 3, 20, 2**63 - 1)) for _ in axes]) for _ in "ab"]
    return "Slice", {}, [source, *bounds, axes, np.array([draw.choice((1, 2, -1, -3)) for _ in axes])], lambda _: 0


def onnx_product(draw):
    rows, depth, columns = sizes(draw, 3, 2, 9)
    if draw.random() < 0.4:
        attrs = {"transA": draw.randrange(2), "transB": draw.randrange(2)}
        a, b = [rows, depth][:: 1 - 2 * attrs["transA"]], [depth, columns][:: 1 - 2 * attrs["transB"]]
        return "Gemm", attrs, [a, weights(*b)], lambda _: counted(torch.mm, (rows, depth), (depth, columns))[0]
    a = draw.choice(([], [2], [3, 1], [3, 2])) + [rows, depth]
    b = draw.choice(([], [1], [2], [3, 2])) + [depth, columns]
    return "MatMul", {}, [a, b], lambda _: counted(torch.matmul, a, b)[0]


def onnx_einsum(draw):
    equation, shapes = einsum(draw)
    return "Einsum", {"equation": equation}, shapes, lambda _: counted(partial(left_to_right, equation), *shapes)[0]


def onnx_recurrent(draw):
    op, gates = draw.choice((("LSTM", 4), ("GRU", 3), ("RNN", 1)))
    steps, batch, features, hidden = sizes(draw, 4, 1, 6)
    direction = draw.choice(("forward", "reverse", "bidirectional"))
    count, source = 1 + (direction == "bidirectional"), [steps, batch, features]
    stored = [weights(count, gates * hidden, features), weights(count, gates * hidden, hidden)]
    twin = getattr(nn, op)(features, hidden, bidirectional=count == 2)
    return op, {"hidden_size": hidden, "direction": direction}, [source, *stored], lambda _: counted(twin, source)[0]


def onnx_attention(draw):
    batch, kv_heads, group, queries, keys, depth, value_depth = sizes(draw, 7, 1, 4)
    heads = kv_heads * group
    shapes = [[batch, heads, queries, depth], [batch, kv_heads, keys, depth], [batch, kv_heads, keys, value_depth]]
    macs = counted(partial(functional.scaled_dot_product_attention, enable_gqa=True), *shapes)[0]
    if draw.random() < 0.5:
        return "Attention", {}, shapes, lambda _: macs
    flat = [[b, tokens, h * d] for b, h, tokens, d in shapes]
    return "Attention", {"q_num_heads": heads, "kv_num_heads": kv_heads}, flat, lambda _: macs


ONNX_OPS = (
    *(onnx_conv, onnx_conv_transpose, onnx_pool, onnx_resize, onnx_slice_or_pad),
    *(onnx_product, onnx_einsum, onnx_recurrent, onnx_attention),
)


@pytest.mark.parametrize("make", ONNX_OPS)
def test_onnx_ops(make):
    settings, wrong, ran = onnxruntime.SessionOptions(), [], 0
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    for seed in range(150 * SCALE):
        op, attrs, inputs, macs = make(draw := random.Random(seed))
        names = ["" if each is None else f"x{index}" for index, each in enumerate(inputs)]
        fed = {name: each for name, each in zip(names, inputs, strict=True) if isinstance(each, list)}
        stored = {name: each for name, each in zip(names, inputs, strict=True) if isinstance(each, np.ndarray)}
        opset = 23 if op == "Attention" else draw.choice((13, 19, 22))
        path = onnx_file([node(op, names, ["y"], **attrs)], fed, constants=stored, opset=opset)
        try:
            session = onnxruntime.InferenceSession(path, settings, enable_fallback=0)
            (result,) = session.run(None, {name: np.ones(shape, np.float32) for name, shape in fed.items()})
        except Exception:  # the runtime does not take these attributes, or this opset lacks one
            continue
        graph, ran = read_model(path) if result.size else edgemeter.load(path), ran + 1  # `load` may ask the runtime
        if (got := (graph.outputs[0].shape, multiply_adds(graph))) != (right := (result.shape, macs(result.shape))):
            operands = {name: each.tolist() for name, each in stored.items() if each.ndim == 1}
            wrong.append(f"opset {opset}: {op} {attrs} {fed} {operands} gives {got}, not {right}")
    assert ran > 60 * SCALE
    assert not wrong, "\n".join(wrong)


# Each of these draws a PyTorch module or function, and the shapes of its inputs.


def torch_conv(draw):
    rank, image, kernel, strides, dilations = window(draw)
    groups, depth, columns = sizes(draw, 3, 1, 3)
    more = {"stride": strides, "dilation": dilations, "groups": groups, "padding": sizes(draw, rank, 0, 2)}
    if transposed := draw.random() < 0.4:
        more["output_padding"] = [draw.randrange(stride) for stride in strides]
    else:
        more["padding_mode"] = draw.choice(("zeros", "zeros", "reflect", "circular"))
        more |= {"padding": draw.choice(("same", "valid")), "stride": 1} if draw.random() < 0.3 else {}
    layer = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")(groups * depth, groups * columns, kernel, **more)
    return layer, [[*draw.choice(([], [1], [2])), groups * depth, *image]]


def torch_pool(draw):
    rank, image, kernel, strides, dilations = window(draw)
    more = {"stride": strides, "padding": [draw.randint(0, k // 2) for k in kernel], "ceil_mode": draw.random() < 0.5}
    layer = draw.choice(
        (
            getattr(nn, f"MaxPool{rank}d")(kernel, dilation=dilations, **more),
            getattr(nn, f"AvgPool{rank}d")(kernel, **more),
            getattr(nn, f"Adaptive{draw.choice(('Avg', 'Max'))}Pool{rank}d")(sizes(draw, rank)),
        )
    )
    return layer, [[*draw.choice(([], [2])), 3, *image]]


def torch_recurrent(draw):
    op, (steps, batch, features, hidden) = draw.choice(("LSTM", "LSTM", "GRU", "RNN")), sizes(draw, 4, 2, 6)
    if draw.random() < 0.3:
        return getattr(nn, f"{op}Cell")(features, hidden), [draw.choice(([features], [batch, features]))]
    more = {key: draw.random() < 0.5 for key in ("bias", "batch_first", "bidirectional")}
    more |= {"proj_size": draw.randrange(hidden)} if op == "LSTM" else {}
    layer = getattr(nn, op)(features, hidden, draw.randint(1, 3), **more)
    return layer, [draw.choice(([steps, features], [steps, batch, features]))]


def torch_product(draw):
    a, b, c, d = sizes(draw, 4, 2, 6)
    equation, shapes = einsum(draw)
    return draw.choice(
        (
            (nn.Linear(b, c), [draw.choice(([b], [a, b], [d, a, b]))]),
            (torch.matmul, [[d, 1, a, b], [2, b, c]]),
            (torch.addmm, [[c], [a, b], [b, c]]),
            (torch.baddbmm, [[c], [d, a, b], [d, b, c]]),
            (partial(torch.tensordot, dims=([0, 2], [1, 0])), [[a, b, c], [c, a, d]]),
            (torch.inner, [[a, b], [c, b]]),
            (torch.linalg.matmul, [[a, b], [b, c]]),
            (partial(left_to_right, equation), shapes),
        )
    )


def torch_attention(draw):
    batch, heads, queries, keys, depth, other = sizes(draw, 6, 2, 4)
    width = heads * depth
    if draw.random() < 0.5:
        shapes = [[batch, 2 * heads, queries, depth], [batch, heads, keys, depth], [batch, heads, keys, other]]
        return partial(functional.scaled_dot_product_attention, enable_gqa=True), shapes
    if draw.random() < 0.5:
        return nn.TransformerEncoderLayer(width, heads, 8, 0, batch_first=draw.random() < 0.5), [[batch, keys, width]]
    layer = nn.MultiheadAttention(width, heads, kdim=other, vdim=other + 1, add_zero_attn=draw.random() < 0.5)
    return layer, [[queries, batch, width], [keys, batch, other], [keys, batch, other + 1]]


def first(result):
    return result[0] if isinstance(result, tuple) else result


class Several(nn.Module):
    """Unconnected layers side by side, since an export takes longer than any of them."""

    def __init__(self, drawn):
        super().__init__()
        self.drawn, self.held = drawn, nn.ModuleList(layer for layer, _ in drawn if isinstance(layer, nn.Module))

    def forward(self, *inputs):
        given = iter(inputs)
        return [first(layer(*(next(given) for _ in shapes))) for layer, shapes in self.drawn]


def macs_of_each_output(graph):
    """Each output's shape, and the multiply-adds of the ops that lead to it."""
    for output in graph.outputs:
        needed, nodes = {output}, []
        for each in reversed(graph.nodes):
            if not needed.isdisjoint(each.outputs):
                needed.update(each.inputs)
                nodes.insert(0, each)
        yield output.shape, multiply_adds(edgemeter.Graph("part", graph.format, nodes, [], [output]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [torch_conv, torch_pool, torch_recurrent, torch_product, torch_attention])
def test_pytorch_ops(make):
    for batch in range(SCALE):
        drawn = [make(random.Random(100 * batch + seed)) for seed in range(12 if make is torch_attention else 30)]
        right = [(tuple(first(result).shape), macs) for macs, result in (counted(f, *shapes) for f, shapes in drawn)]
        program = torch.export.export(Several(drawn), tuple(torch.ones(shape) for _, each in drawn for shape in each))
        torch.export.save(program, "model.pt2")
        found = macs_of_each_output(edgemeter.load("model.pt2"))
        assert [(each, a, b) for each, a, b in zip(drawn, found, right, strict=True) if a != b] == []
        assert edgemeter.predict("model.pt2", LITERT).latency_ms > 0


def keras_layer(draw):
    """A layer, the shape of its input, and the multiply-adds that PyTorch counts for the shape of its result."""
    rank, image, kernel, strides, dilations = window(draw)
    groups, depth, columns, batch = sizes(draw, 4, 1, 3)
    more = {"padding": draw.choice(("same", "valid"))}
    strides, dilations = draw.choice(((strides, [1] * rank), ([1] * rank, dilations)))
    kind = draw.choice(("conv", "conv", "depthwise", "transposed", "pool", "dense", "LSTM", "GRU", "SimpleRNN"))
    groups = groups if rank == 2 and kind != "transposed" else 1
    channels, layers = groups * depth, keras.layers

    def conv_macs(count, filters, result):
        conv = partial(getattr(functional, f"conv{rank}d"), groups=count)
        padded = [n + k - 1 for n, k in zip(result[1:-1], kernel, strict=True)]
        return counted(conv, [batch, channels, *padded], [filters, channels // count, *kernel])[0]

    if kind == "conv" or (kind == "depthwise" and rank == 3):
        layer = getattr(layers, f"Conv{rank}D")(
            groups * columns, kernel, strides, dilation_rate=dilations, groups=groups, **more
        )
        return layer, [batch, *image, channels], partial(conv_macs, groups, groups * columns)
    if kind == "depthwise":
        layer = getattr(layers, f"DepthwiseConv{rank}D")(
            kernel, strides[0], depth_multiplier=columns, dilation_rate=dilations, **more
        )
        return layer, [batch, *image, channels], partial(conv_macs, channels, channels * columns)
    if kind == "transposed":
        twin = getattr(nn, f"ConvTranspose{rank}d")(channels, columns, kernel, strides)
        layer = getattr(layers, f"Conv{rank}DTranspose")(columns, kernel, strides, **more)
        return layer, [batch, *image, channels], lambda _: counted(twin, [batch, channels, *image])[0]
    if kind == "pool":
        layer = getattr(layers, f"{draw.choice(('Max', 'Average'))}Pooling{rank}D")(kernel, strides, **more)
        return layer, [batch, *image, channels], lambda _: 0
    shape = [batch, image[0], channels + 1]
    if kind == "dense":
        return layers.Dense(columns + 1), shape, lambda _: counted(nn.Linear(shape[-1], columns + 1), shape)[0]
    both, layer = draw.random() < 0.3, getattr(layers, kind)(columns + 1, return_sequences=draw.random() < 0.5)
    twin = getattr(nn, kind.removeprefix("Simple"))(shape[-1], columns + 1, batch_first=True, bidirectional=both)
    return layers.Bidirectional(layer) if both else layer, shape, lambda _: counted(twin, shape)[0]


@pytest.mark.parametrize("batch", range(SCALE))
def test_keras_layers_and_their_tflite_and_onnx_files(batch):
    drawn = [keras_layer(random.Random(100 * batch + seed)) for seed in range(24)]

    def check(cases, ending=None):
        inputs = [keras.Input(batch_shape=shape) for _, shape, _ in cases]
        model = keras.Model(inputs, [layer(x) for (layer, *_), x in zip(cases, inputs, strict=True)])
        shapes = [tuple(each.shape) for each in model([np.ones(shape, np.float32) for _, shape, _ in cases])]
        right = [(shape, macs(shape)) for (*_, macs), shape in zip(cases, shapes, strict=True)]
        found = macs_of_each_output(edgemeter.load(edgemeter.convert(model, f"m.{ending}").output if ending else model))
        described = [(layer.name, getattr(layer, "dilation_rate", None), shape) for layer, shape, _ in cases]
        assert [(each, a, b) for each, a, b in zip(described, found, right, strict=True) if a != b] == [], ending

    check(drawn)
    # A converted loop has no known length, and TFLite has no pool or dilation in three dimensions.
    plain = [each for each in drawn if not isinstance(each[0], keras.layers.RNN | keras.layers.Bidirectional)]
    check([each for each in plain if len(each[1]) < 5 or getattr(each[0], "dilation_rate", 0) == (1, 1, 1)], "tflite")
    check(plain, "onnx")


@pytest.mark.parametrize("seed", range(8 * SCALE))
def test_the_network_builder(seed):
    draw, net, layers = random.Random(seed), edgemeter.Network(), []
    x = net.input(*(image := sizes(draw, 2, 40, 60)), channels=4)
    for _ in range(4):
        kernel, (stride, dilation) = draw.randint(1, 4), draw.choice(((1, 1), (2, 1), (1, 2)))
        before, padding, groups = x, draw.choice(("same", "valid")), draw.choice((1, 2))
        if draw.random() < 0.3:
            x = draw.choice((net.max_pool, net.average_pool))(x, kernel, stride, padding=padding)
            continue
        x = net.conv(x, 2 * draw.randint(2, 6), kernel, stride, dilation=dilation, padding=padding, groups=groups)
        padded = [1, before.channels, *(size + kernel - 1 for size in x.shape[1:3])]
        layers.append(counted(nn.Conv2d(before.channels, x.channels, kernel, groups=groups), padded)[0])
    session = onnxruntime.InferenceSession(edgemeter.convert(net, "net.onnx").output)
    (result,) = session.run(None, {session.get_inputs()[0].name: np.ones((1, 4, *image), np.float32)})
    assert result.shape == (1, x.channels, *x.shape[1:3])
    edgemeter.convert(net, "net.tflite")
    assert [edgemeter.inspect(each).macs for each in (net, "net.onnx", "net.tflite")] == [sum(layers)] * 3


def counts(nodes, inputs, constants, **more):
    found = edgemeter.inspect(onnx_file(nodes, inputs, constants=constants, **more))
    assert not any("not counted" in warning for warning in found.warnings)
    return found.macs, found.parameters


def test_onnx_ops_that_pytorchs_counter_lacks():
    merged = [node("MatMul", ["a", "b"], ["w"]), node("MatMul", ["x", "w"], ["y"])]
    assert counts(merged, {"x": [1, 32]}, {"a": weights(32, 4), "b": weights(4, 32)}) == (32 * 32, 256)
    packed = node("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", K=64, N=16, bits=4, block_size=32)
    stored = {"w": np.zeros((16, 2, 16), np.uint8), "s": weights(32)}
    assert counts([packed], {"x": [3, 64]}, stored) == (3 * 64 * 16, 64 * 16 + 32)
    deform = node("DeformConv", ["x", "w", "offsets"], ["y"], pads=[1] * 4)
    fed = {"x": [1, 4, 8, 8], "offsets": [1, 18, 8, 8]}
    assert counts([deform], fed, {"w": weights(6, 4, 3, 3)}, opset=22) == (64 * 6 * 36, 216)
    fused = node("Attention", ["x", "w", "b"], ["y"], domain="com.microsoft", num_heads=2, qkv_hidden_sizes=[8, 8, 4])
    assert counts([fused], {"x": [1, 5, 6]}, {"w": weights(6, 20), "b": weights(20)})[0] == 5 * 120 + 25 * 12


@pytest.mark.parametrize("name", ["T", "n", None])
def test_a_free_sequence_length_is_not_taken_for_a_batch(cli, name):
    nodes = [node("Relu", ["x"], ["r"]), node("LSTM", ["r", "w", "u"], ["y"], hidden_size=4)]
    path = onnx_file(nodes, [info("x", [name, 1, 3])], constants={"w": weights(1, 16, 3), "u": weights(1, 16, 4)})
    assert "--input-shape x=N,1,3" in cli("inspect", path).error
    assert [edgemeter.inspect(path, input_shapes=(n, 1, 3)).macs for n in (1, 9)] == [112, 9 * 112]


@pytest.mark.parametrize(("gates", "projection"), [(4, 0), (3, 0), (4, 2), (3, 2)])
def test_tflites_lstm_with_a_projection_or_coupled_gates(gates, projection):
    from ai_edge_litert import schema_py_generated as schema
    from helpers import conv

    fed_back = projection or 6
    shapes = {0: [1, 5, 3], 18: [1, fed_back], 19: [1, 6]} | ({16: [projection, 6]} if projection else {})
    for gate in range(4 - gates, 4):
        shapes |= {1 + gate: [6, 3], 5 + gate: [6, fed_back], 12 + gate: [6]}

    def rebuild(model):
        graph, code = model.subgraphs[0], schema.BuiltinOperator.UNIDIRECTIONAL_SEQUENCE_LSTM
        graph.tensors = [schema.TensorT(shape=shape, name=str(slot)) for slot, shape in shapes.items()]
        graph.tensors.append(schema.TensorT(shape=[1, 5, fed_back], name="y"))
        slots = [list(shapes).index(slot) if slot in shapes else -1 for slot in range(24)]
        graph.inputs, graph.outputs, model.signatureDefs = [0], [len(shapes)], None
        graph.operators = [schema.OperatorT(inputs=slots, outputs=graph.outputs)]
        model.operatorCodes = [schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code)]

    whole = counted(nn.LSTM(3, 6, proj_size=projection), [5, 3])[0]
    assert edgemeter.inspect(edit_tflite(conv("tflite"), rebuild)).macs == whole - (4 - gates) * 5 * 6 * (3 + fed_back)
