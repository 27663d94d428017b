"""The Graph's types, `verify`, and the buffers of its kernels."""

import pytest
from helpers import ONNXRUNTIME, built

import edgemeter
from edgemeter.extend import Graph, Node, Op, Tensor, attrs
from edgemeter.graph.model import DamagedModel
from edgemeter.graph.verify import verify
from edgemeter.lowering.buffers import buffers
from edgemeter.lowering.kernels import lower
from edgemeter.predictor.file import read_predictor
from edgemeter.training.probes.specs import draw_net, runnable, specs_for


def dense(depth, dtype, described=None):
    x, y = Tensor("x", (1, depth), "float32"), Tensor("y", (1, 64), "float32")
    layer = Node("fc", Op.DENSE, "FC", (x, Tensor("w", (64, depth), dtype, True)), (y,), described)
    return Graph("model", "onnx", [layer], [x], [y])


@pytest.mark.parametrize(("dtype", "row_bytes"), [("q4_k", 288), ("q8_0", 544), ("q6_k", 420), ("int4", 256)])
def test_block_weights_have_their_stored_size_and_their_own_key(dtype, row_bytes):
    verify(graph := dense(512, dtype, attrs.MatMul(512, True)))
    kernel = lower(graph, frozenset()).kernels[0]
    assert (kernel.key, kernel.size.weight_bytes) == (f"dense/{dtype}/vector", 64 * row_bytes)
    assert any(f"{dtype} layers" in warning for warning in edgemeter.predict(graph, ONNXRUNTIME).warnings)


@pytest.mark.parametrize(
    ("graph", "fault"),
    [
        (dense(100, "q4_k", attrs.MatMul(100)), "rows are not whole blocks"),
        (dense(8, "q9", attrs.MatMul(8)), "a tensor of type q9"),
        (dense(8, "float32", attrs.Axis(1)), "needs attributes of the type MatMul"),
        (dense(8, "float32", attrs.MatMul("8")), "invalid attribute"),
    ],
)
def test_verify_names_the_fault(graph, fault):
    with pytest.raises(DamagedModel, match=fault):
        verify(graph)


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("/layer1/layer1.0/conv1/Conv", "layer1.0.conv1"),
        ("model/block_1/conv/Conv2D;model/block_1/bn/FusedBatchNorm", "model.block_1.conv"),
        ("Conv_12", ""),
    ],
)
def test_a_node_knows_its_module(name, module):
    assert Node(name, Op.CONV, "Conv", (), ()).module == module


def test_a_skip_connection_lives_until_its_sum_and_a_merged_result_has_no_buffer():
    def build(net):
        skip = net.op("tanh", [net.input((1, 8, 8, 8))])
        net.op("add", [net.op("sigmoid", [net.op("relu", [net.conv(skip, 8)])]), skip])

    found = lower(edgemeter.load(built("onnx", build)), frozenset({"conv+relu"}))
    assert [kernel.op for kernel in found.kernels] == ["tanh", "conv", "sigmoid", "add", "run"]
    assert sorted(each[1:] for each in buffers(found)) == [(-1, 0), (0, 3), (1, 2), (2, 3), (3, 5)]


def test_every_buffer_is_written_before_it_is_read_with_reorders_too():
    rules, reorders = frozenset(read_predictor(ONNXRUNTIME).rules), 0
    for spec in (spec for spec in specs_for("onnx") if spec.generator.whole):
        for seed in range(3):
            graph = runnable(draw_net(spec, "onnx", seed, 0.05), spec.name)[0]
            found = lower(graph, rules)
            reorders += sum(kernel.op == Op.REORDER for kernel in found.kernels)
            assert all(each.first <= each.last for each in buffers(found)), spec.name
            assert {each.tensor for each in buffers(found) if each.first < 0} == set(graph.inputs), spec.name
    assert reorders > 10
