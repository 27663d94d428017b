"""The matcher, and the rule table."""

import json
import random
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import LITERT, ONNXRUNTIME_2, built, conv, info, node, onnx_file, weights

import edgemeter
from edgemeter.formats.onnx.ops import to_op
from edgemeter.graph import blocks
from edgemeter.graph.attrs import MatMul
from edgemeter.lowering.dialects import ONNX, TFLITE
from edgemeter.lowering.kernel_graph import KernelGraph
from edgemeter.lowering.kernels import lower
from edgemeter.lowering.matching import Const, Either, Pat, Var, find
from edgemeter.lowering.rules.rule import Absorbed, Listed
from edgemeter.lowering.rules.table import RULES, unknown_rules
from edgemeter.predicting.predictor import stored_of
from edgemeter.training.discovery import probe_model
from edgemeter.training.probes.specs import draw_net, runnable, specs_for

X = Var("x")
CURVE = Pat("tanh", X, name="curve")
DIAMOND = Pat("mul", Pat("exp", CURVE), Pat("sub", CURVE, Either(Const(2), X)))


def diamond(net, change=None):
    x = net.input((4, 4))
    curve = net.op("tanh", [x])
    operand = {"other input": net.input((4, 4)), "input": x}.get(change) or net.constant((), value=2 + (change == "3"))
    left = net.op("exp", [net.op("tanh", [x]) if change == "twin" else curve])
    right = net.op("sub", [operand, curve] if change == "swapped sub" else [curve, operand])
    if change == "leak":
        net.op("neg", [curve])
    net.op("mul", [right, left] if change == "swapped mul" else [left, right])


@pytest.mark.parametrize("change", [None, "swapped mul", "input", "swapped sub", "other input", "3", "twin", "leak"])
def test_a_pattern_is_a_dag(change):
    graph = KernelGraph(edgemeter.load(built("onnx", lambda net: diamond(net, change))), frozenset())
    match = find(graph, DIAMOND, graph.kernels[-1])
    found = match and [kernel.op for kernel in match.kernels()]
    assert found == (["tanh", "exp", "sub", "mul"] if change in (None, "swapped mul", "input") else None)


# qdq:dense is taken to hold where qdq:matmul does, so its probe is a MatMul.
@pytest.mark.parametrize("name", [n for n, rule in RULES.items() if rule.patterns and rule.probe and n != "qdq:dense"])
def test_a_rule_fires_on_its_own_probe(name):
    probe = RULES[name].probe
    assert isinstance(probe, Absorbed | Listed)
    piece = probe.together if isinstance(probe, Absorbed) else probe.piece
    model_format = "tflite" if name.startswith("integer_pad") else "onnx"
    graph, _ = runnable(probe_model(model_format, probe.input, piece, probe.precision), name)
    rest = {"chain:silu"} if name.endswith("+silu") else set()
    rest |= {"block:8", "blocked:max_pool"} if name.startswith("blocked_conv") else set()
    rest |= {"qdq:conv", "qdq:shared_input", "qdq:constant_operand"} - {name} if name.startswith("qdq") else set()
    without, under = (lower(graph, frozenset(rules)).kernels for rules in (rest, {name, *rest}))
    if name == "transpose+split":  # it merges nothing, and gives the second part a transposition too
        assert len(under) == len(without) + 1
    else:
        assert sum(len(kernel.merged) for kernel in under) > sum(len(kernel.merged) for kernel in without)


def test_a_sigmoid_times_a_constant_is_no_silu():
    def build(net):
        net.op("mul", [net.op("sigmoid", [net.input((4, 4))]), net.constant((), value=2)])

    kernels = lower(edgemeter.load(built("onnx", build)), frozenset({"chain:silu"})).kernels
    assert [kernel.key.op for kernel in kernels] == ["sigmoid", "mul", "run"]


def test_converters_follow_only_rules_of_the_table():
    assert unknown_rules([*TFLITE.converter.rules, *ONNX.converter.rules, "block:16", "conv+magic"]) == ["conv+magic"]


def test_an_unknown_rule_in_a_predictor_is_an_error(cli):
    stored = json.loads(Path(LITERT).read_text())
    Path("new.predictor").write_text(json.dumps(stored | {"rules": [*stored["rules"], "conv+magic"]}))
    error = cli("predict", conv("tflite"), "--predictor", "new.predictor").error
    assert "rules that this release lacks (conv+magic). Upgrade edgemeter" in error


def lowered(piece, rules, shape=(1, 16, 64), precision="float32"):
    graph, _ = runnable(probe_model("onnx", shape, piece, precision), "probe")
    return lower(graph, frozenset(rules)).kernels[:-1]


def test_a_sum_that_is_read_again_stays_out_of_the_layer_norm():
    def block(net, x, again=False):
        total = net.op("add", [x, net.input(x.dims)])
        normed = blocks.layer_norm(net, total)
        return net.op("mul", [normed, total]) if again else normed

    (fused,) = lowered(block, {"residual+layer_norm"})
    assert (fused.key, fused.size.reads) == ("layer_norm/float32/skip", 2 * 16 * 64)
    keys = [kernel.key for kernel in lowered(partial(block, again=True), {"residual+layer_norm"})]
    assert keys == ["add/float32/same", "layer_norm/float32/", "mul/float32/same"]


def test_fusions_that_need_shapes_are_not_made_in_a_file_that_hides_them():
    def kernels(tokens, inner=None):
        nodes = [node("Add", ["a", "b"], ["sum"]), node("LayerNormalization", ["sum", "gain"], ["y"])]
        path = onnx_file(nodes, dict.fromkeys("ab", (1, tokens, 8)), constants={"gain": weights(8)})
        model = onnx.load(path)
        model.graph.value_info.extend([inner] if inner else [])
        onnx.save(model, path)
        graph = edgemeter.load(path, input_shapes=dict.fromkeys("ab", (1, 4, 8)))
        return [each.op for each in lower(graph, frozenset({"residual+layer_norm"})).kernels[:-1]]

    assert (kernels(4), kernels("tokens")) == (["layer_norm"], ["add", "layer_norm"])
    assert kernels("tokens", inner=info("sum", [1, "tokens", 8])) == ["layer_norm"]
    assert kernels("tokens", inner=info("sum", None)) == ["add", "layer_norm"]  # a quantizer leaves only the types


def test_slices_become_a_split_only_if_they_take_the_whole_tensor():
    def piece(net, x):
        return net.concat(blocks.slices(net, x, 4, 2), 1)

    split, _ = lowered(piece, {"slices:split"})
    assert (split.op, len(split.outputs), len(split.merged)) == ("split", 4, 3)

    def three_quarters(net, x):
        parts = blocks.slices(net, x, 4, 2)
        net.nodes.pop()
        return net.concat(parts[:3], 1)

    assert [each.op for each in lowered(three_quarters, {"slices:split"})] == ["slice"] * 3 + ["concat"]


def test_a_split_that_goes_before_its_transposition_keeps_the_result():
    for seed in range(20):
        draw = random.Random(seed)
        perm, axis = draw.sample(range(4), 4), draw.randrange(4)

        def piece(net, x, perm=perm, axis=axis):
            net.split(y := net.transpose(x, perm), y.dims[axis], axis)

        graph, _ = runnable(probe_model("onnx", (2, 3, 4, 5), piece), "unbind")
        split, *moves, _ = lower(graph, frozenset({"transpose+split"})).kernels
        x = np.arange(120).reshape(2, 3, 4, 5)
        parts = dict(zip(split.outputs, np.split(x, len(split.outputs), split.attrs.axis), strict=True))
        assert [each.shape for each in parts] == [each.shape for each in parts.values()]
        found = {each.outputs[0]: parts[each.inputs[0]].transpose(each.attrs.perm) for each in moves}
        np.testing.assert_array_equal(np.concatenate([found[each] for each in graph.outputs], axis), x.transpose(perm))


def test_slow_paths_of_common_ops_are_kernels_of_their_own():
    """A product with a vector, and a top-k that keeps half, take many times what their size suggests."""

    def dot(net, x):
        return net.op("matmul", [x, net.constant((64,))], (1, 16), attrs=MatMul(64))

    def top(net, x, kept):
        net.multi("top_k", [x], [net.tensor((1, kept)), net.tensor((1, kept), "int64")])

    assert lowered(dot, ())[0].key == "dense/float32/dot"
    keys = [lowered(partial(top, kept=kept), (), (1, 2000))[0].key for kept in (5, 1000)]
    assert keys == ["top_k/float32/", "top_k/float32/sorting"]


def test_four_bit_products_in_floats_and_in_integers_are_different_kernels():
    for precision in ("int4", "int4_float"):
        (kernel,) = lowered(lambda net, x: net.dense(x, 32), (), precision=precision)
        assert (kernel.key, kernel.row()[1][:3]) == (f"dense/{precision}/", (16, 32, 64))


def test_a_float16_convolution_is_lowered_as_float32_only_where_the_runtime_runs_it_so():
    probe, rest = RULES["float16:as_float32"].probe, {"block:8", "drop:identity"}
    assert [each.key for each in lowered(probe.piece, rest, 32)] == ["cast/float32/to_float", "conv/float16/pointwise"]
    keys = [each.key for each in lowered(probe.piece, {"float16:as_float32", *rest}, 32)]
    assert keys == ["reorder/float32/to_blocked", "conv/float32/blocked_pointwise", "reorder/float32/from_blocked"]


@pytest.mark.parametrize("name", ["encoder_network/float32", "decoder_network/float32", "decoder_network/int4"])
def test_a_generated_transformer_has_the_kernels_that_onnx_runtime_runs(name):
    """But for reshapes, which the runtime puts around each linear layer and which move no data."""

    def counted(ops):
        return Counter("matmul" if op == "dense" else op for op in ops if op not in ("reshape", "run"))

    rules = stored_of(edgemeter.Predictor.load(ONNXRUNTIME_2)).rules
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath, settings.log_severity_level = "optimized.onnx", 4
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED  # no layouts
    spec = next(each for each in specs_for("onnx") if each.name == name)
    for seed in range(6):
        graph, data = runnable(draw_net(spec, "onnx", seed, 0.1), name)
        onnxruntime.InferenceSession(data, settings)
        theirs = (to_op(node.domain, node.op_type) for node in onnx.load("optimized.onnx").graph.node)
        ours = lower(graph, frozenset(rule for rule in rules if not rule.startswith("block"))).kernels
        assert counted(kernel.op for kernel in ours) == counted(theirs), seed


def test_rewrites_of_transpositions_and_reshapes_keep_the_result():
    rules, merged = {"reshape+transpose+reshape", "transpose+transpose"}, 0
    for seed in range(150):
        draw = random.Random(seed)

        def moves(net, x, draw=draw):
            for _ in range(draw.randint(2, 4)):
                x = net.reshape(x, (*draw.choice(((-1,), (1, -1))), *x.dims[-2:])) if draw.random() < 0.2 else x
                rank = len(x.dims)
                x = (
                    blocks.flattened_swap(net, x)
                    if draw.random() < 0.5
                    else net.transpose(x, draw.sample(range(rank), rank))
                )

        graph, _ = runnable(probe_model("onnx", (2, 3, 4, 5), moves), "moves")
        results = []
        for kernels in (lower(graph, frozenset(each)).kernels[:-1] for each in ((), rules)):
            values = {graph.inputs[0]: np.arange(120).reshape(2, 3, 4, 5)}
            for each in kernels:
                x, y = values[each.inputs[0]], each.outputs[0]
                values[y] = x.transpose(each.attrs.perm) if each.op == "transpose" else x.reshape(y.shape)
            results.append(values[graph.outputs[0]])
        np.testing.assert_array_equal(*results, strict=True)
        merged += sum(len(each.merged) for each in kernels)
    assert merged > 300
