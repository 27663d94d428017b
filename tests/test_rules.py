"""The matcher, and the rule table."""

import json
from pathlib import Path

import pytest
from helpers import LITERT, built, conv

import edgemeter
from edgemeter.lowering.kernel_graph import KernelGraph
from edgemeter.lowering.kernels import lower
from edgemeter.lowering.matching import Const, Either, Pat, Var, find
from edgemeter.lowering.rules.converters import CONVERTERS
from edgemeter.lowering.rules.rule import Absorbed, Listed
from edgemeter.lowering.rules.table import RULES, unknown_rules
from edgemeter.training.discovery import probe_model
from edgemeter.training.probes.specs import runnable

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
    assert sum(len(kernel.merged) for kernel in under) > sum(len(kernel.merged) for kernel in without)


def test_a_sigmoid_times_a_constant_is_no_silu():
    def build(net):
        net.op("mul", [net.op("sigmoid", [net.input((4, 4))]), net.constant((), value=2)])

    kernels = lower(edgemeter.load(built("onnx", build)), frozenset({"chain:silu"})).kernels
    assert [kernel.key.partition("/")[0] for kernel in kernels] == ["sigmoid", "mul", "run"]


def test_converters_follow_only_rules_of_the_table():
    assert unknown_rules([*CONVERTERS["tflite"], *CONVERTERS["onnx"], "block:16", "conv+magic"]) == ["conv+magic"]


def test_an_unknown_rule_in_a_predictor_is_an_error(cli):
    stored = json.loads(Path(LITERT).read_text())
    Path("new.predictor").write_text(json.dumps(stored | {"rules": [*stored["rules"], "conv+magic"]}))
    error = cli("predict", conv("tflite"), "--predictor", "new.predictor").error
    assert "rules that this release lacks (conv+magic). Upgrade edgemeter" in error
