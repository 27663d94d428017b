"""From ops to kernels, checked against the kernels that the runtimes really run."""

from collections import Counter

import msgspec
import pytest
from helpers import StandIn, built, node, onnx_file
from hypothesis import given, settings
from hypothesis import strategies as st

import edgemeter
from edgemeter.extend import ModelFile, Runs
from edgemeter.graph import blocks
from edgemeter.graph.model import Quantization
from edgemeter.lowering.kernels import lower
from edgemeter.lowering.rules.rule import ALONE, Listed
from edgemeter.lowering.rules.table import RULES
from edgemeter.predicting.predictor import engine_of
from edgemeter.runtimes.catalog import RUNTIMES
from edgemeter.runtimes.target import choose_target
from edgemeter.timing.drivers import open_driver
from edgemeter.training.discovery import Discovery
from edgemeter.training.probes.specs import draw_net, runnable, specs_for


@pytest.fixture(scope="module", params=["litert", "onnxruntime"])
def bench(request):
    with open_driver(choose_target(RUNTIMES[request.param])) as opened:
        opened.rules = frozenset(Discovery(opened).rules())
        yield opened


def test_discovery_finds_what_is_and_is_not_fused(bench):
    assert {"conv+relu", "pad+conv"} <= bench.rules
    assert not {"conv+gelu", "add+residual", "add+tanh"} & bench.rules
    assert ("conv+batch_norm" in bench.rules) == (bench.target.runtime.name == "onnxruntime")


def test_without_xnnpack_nothing_fuses():
    with open_driver(choose_target(RUNTIMES["litert"], delegate="none")) as plain:
        assert not [rule for rule in Discovery(plain).rules() if "+" in rule]


def test_discovery_falls_back_to_timing():
    def time(graph):
        """Charges each op by its size, except a relu after a convolution."""
        convolved = {node.outputs[0] for node in graph.nodes if node.op == "depthwise_conv"}
        return sum(n.outputs[0].size for n in graph.nodes if not (n.op == "relu" and n.inputs[0] in convolved))

    assert Discovery(StandIn("litert", time)).rules() == ["conv+relu"]


@pytest.mark.parametrize("profile", ["a kernel for each op", "one kernel for all"])
def test_a_runtime_with_other_names_that_fuses_nothing_is_credited_with_nothing(profile):
    def kernels(graph):
        return [f"plain_{node.op}" for node in graph.nodes] if "each" in profile else ["partition"]

    plain = StandIn("onnxruntime", lambda graph: sum(node.outputs[0].size for node in graph.nodes), kernels)
    assert Discovery(plain).rules() == []


def test_every_kernel_whose_absence_is_evidence_can_be_shown_alone():
    listed = [rule.probe for rule in RULES.values() if isinstance(rule.probe, Listed)]
    assert {probe.kernel for probe in listed if 0 in probe.counts} == set(ALONE)


def test_every_recipe_runs_and_is_fully_lowered(bench):
    model_format = bench.target.runtime.format
    for arm in specs_for(model_format):
        graph, data = runnable(draw_net(arm, model_format, 0, 0.05), arm.name)
        assert graph.settled, arm.name
        assert not lower(graph, bench.rules).unpriced, arm.name
        assert bench.time_each([(ModelFile(graph, data), Runs())])[0].latency_ms > 0


@pytest.mark.parametrize("bench", ["onnxruntime"], indirect=True)
@pytest.mark.parametrize("generator", ["mobile", "residual", "plain", "branching", "pyramid"])
def test_kernels_and_reorders_are_the_ones_that_run(bench, generator):
    (arm,) = [arm for arm in specs_for("onnx") if arm.name == f"{generator}_network/float32"]
    for seed in range(4):
        graph, data = runnable(draw_net(arm, "onnx", seed, 0.1), arm.name)
        real, ours = (
            [layer.op for layer in bench.profile(bench.load(ModelFile(graph, data)), Runs()).layers],
            [kernel.key for kernel in lower(graph, bench.rules).kernels[:-1]],
        )
        assert sum(kind.endswith("to_blocked") for kind in ours) == real.count("ReorderInput")
        assert sum(kind.endswith("from_blocked") for kind in ours) == real.count("ReorderOutput")
        assert len(ours) + sum(kind.startswith("hard_swish") for kind in ours) == len(real)  # it runs as two ops


@settings(max_examples=60)
@given(data=st.data(), model_format=st.sampled_from(["tflite", "onnx"]), seed=st.integers(0, 999))
def test_every_op_is_accounted_for_once_under_any_rules(predictors, data, model_format, seed):
    arm = data.draw(st.sampled_from([arm for arm in specs_for(model_format) if arm.generator.whole]))
    every_rule = engine_of(predictors[model_format]).rules
    rules = every_rule - data.draw(st.sets(st.sampled_from(sorted(every_rule)), max_size=8))
    graph, _ = runnable(draw_net(arm, model_format, seed, 0.05), arm.name)
    before = [(each.op, each.inputs, each.outputs, each.attrs) for each in graph.nodes]
    found = lower(graph, rules)
    placed = [node for k in found.kernels for node in (k.node, *k.merged) if node.op not in ("run", "reorder")]
    assert Counter(placed + found.free) == Counter(graph.nodes)
    assert before == [(node.op, node.inputs, node.outputs, node.attrs) for node in graph.nodes]


def kinds(build, *rules, precision="float32", model_format="onnx"):
    graph = edgemeter.load(built(model_format, build, precision))
    return [kernel.key.op for kernel in lower(graph, frozenset(rules)).kernels[:-1]]


def test_a_result_that_others_need_is_not_fused_away():
    def build(net, shared=False):
        x = net.conv(net.input((1, 8, 8, 8)), 8)
        net.op("relu", [x])
        if shared:
            net.op("tanh", [x])

    assert kinds(build, "conv+relu") == ["conv"]
    assert kinds(build) == ["conv", "relu"]
    assert kinds(lambda net: build(net, True), "conv+relu") == ["conv", "relu", "tanh"]


def test_spelled_out_ops_are_recognised():
    def build(net):
        blocks.spelled_gelu(net, blocks.layer_norm(net, net.input((1, 4, 16)), spelled=True))

    assert kinds(build, "chain:layer_norm", "chain:gelu") == ["layer_norm", "gelu"]
    assert len(kinds(build)) == 14


def test_qdq_becomes_one_integer_kernel():
    def build(net):
        net.conv(net.input((1, 8, 8, 8)), 8)

    assert kinds(build, "qdq:conv", precision="qdq") == ["quantize", "conv", "dequantize"]


def test_the_size_of_a_convolution():
    def build(net):
        net.conv(net.input((2, 10, 20, 12)), 30, (3, 5), groups=3)

    kernel = lower(edgemeter.load(built("tflite", build)), frozenset()).kernels[0]
    size = msgspec.structs.asdict(kernel.size)
    assert kernel.key == "conv/float32/grouped"
    assert [size[name] for name in ("rows", "columns", "depth", "groups", "taps", "width")] == [
        400,
        10,
        4,
        3,
        15,
        20,
    ]
    assert size["valid"] == pytest.approx(28 / 30 * 94 / 100)
    assert (size["padded"], size["weight_bytes"]) == (4 / 20, 4 * (30 * 4 * 15 + 30))


@pytest.mark.parametrize("kv_heads", [4, 32])
def test_attention_reads_its_cache_once_for_each_kv_head(kv_heads):
    fresh, past = [1, kv_heads, 1, 64], [1, kv_heads, 2047, 64]
    inputs = {"q": [1, 32, 1, 64], "k": fresh, "v": fresh, "past_k": past, "past_v": past}
    attention = node("Attention", ["q", "k", "v", "", "past_k", "past_v"], ["y", "all_k", "all_v"])
    graph = edgemeter.load(onnx_file([attention], inputs, ("y", "all_k", "all_v"), opset=23))
    reads = [kernel.size.reads for kernel in lower(graph, frozenset()).kernels[:4]]
    cache, scores = kv_heads * 2048 * 64, 32 * 2048
    assert reads == [2 * cache, 32 * 64 + cache, scores, scores + cache]  # it is first copied into the results


@pytest.mark.parametrize("model_format", ["onnx", "tflite"])
@pytest.mark.parametrize(("scale", "variant", "share"), [(1 / 16, "", 0), (1 / 32, "rescaled", 0.25)])
def test_a_concatenation_rescales_only_the_parts_that_have_another_scale(model_format, scale, variant, share):
    def build(net):
        parts = [net.input((1, 24, 8)), net.input((1, 8, 8))]
        parts[1].quantization = Quantization(scale, 128)
        net.concat(parts, 1)

    kernels = lower(edgemeter.load(built(model_format, build, "uint8")), frozenset(("qdq:conv", "qdq:concat"))).kernels
    (joined,) = (kernel for kernel in kernels if kernel.op == "concat")
    assert (joined.key, joined.size.rescaled) == (f"concat/uint8/{variant}", share)


def test_a_reorder_that_stands_for_a_transposition_is_told_apart():
    def build(net):
        x = net.transpose(net.op("sin", [net.input((1, 8, 8, 16))]), (0, 3, 1, 2))
        net.conv(x, 16)

    kernels = lower(edgemeter.load(built("onnx", build)), frozenset(("block:8",))).kernels
    found = [(each.key, each.size.scattered) for each in kernels if each.op == "reorder"]
    assert found == [("reorder/float32/to_blocked", 1), ("reorder/float32/from_blocked", 0)]


@pytest.mark.parametrize(
    ("indices", "updates", "runs"),
    [((6, 5, 2), (6, 5, 8), (30, 8)), ((6, 5, 8, 3), (6, 5, 8), (240, 1)), ((6, 5, 8), (6, 5, 8), (240, 1))],
)
def test_a_scatter_has_a_run_for_each_index(indices, updates, runs):
    def build(net):
        operands = [net.input((6, 10, 8)), net.input(indices, "int64"), net.input(updates)]
        net.op("scatter", operands, (6, 10, 8))

    kernels = lower(edgemeter.load(built("onnx", build)), frozenset()).kernels
    assert [(each.size.rows, each.size.columns, each.size.writes) for each in kernels if each.op == "scatter"] == [
        (*runs, 480)
    ]
