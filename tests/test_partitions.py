"""Models that an accelerator and the CPU share. XNNPACK plays the accelerator, since it really leaves ops behind."""

import random
from itertools import groupby

import pytest
from helpers import LITERT, built, random_candidate
from msgspec.structs import replace

import edgemeter
from edgemeter.extend import ModelFile
from edgemeter.lowering.buffers import buffers
from edgemeter.lowering.partitions import host_rule
from edgemeter.lowering.rules.table import unknown_rules
from edgemeter.predicting.predictor import stored_of
from edgemeter.predictor.lowering import lower_for
from edgemeter.records import runtimes
from edgemeter.runtimes.catalog import RUNTIMES
from edgemeter.runtimes.target import choose_target
from edgemeter.timing.drivers import open_driver
from edgemeter.training.placement import host_rules


def split_twice(net):
    x = net.input((1, 8, 8, 8))
    for _ in range(2):
        x = net.op("log_softmax", [net.conv(x, 8, 3)])
    net.conv(x, 8)


def test_the_partitions_are_those_that_the_runtime_makes(monkeypatch):
    graph = edgemeter.load(built("tflite", split_twice))
    with open_driver(choose_target(RUNTIMES["litert"])) as driver:
        assert host_rules(driver, frozenset()) == []
        monkeypatch.setitem(runtimes._PROCESSORS, "xnnpack", "npu")
        rules = host_rules(driver, frozenset())
        real = driver.delegation(driver.load(ModelFile(graph)))
    assert "host:log_softmax/float32" in rules and not [rule for rule in rules if "conv/float32" in rule]
    assert unknown_rules([*rules, "host:magic/int8"]) == ["host:magic/int8"]
    kernels = lower_for(graph, frozenset(rules), "tflite").kernels[:-1]
    assert [unit for unit, _ in groupby(kernel.unit for kernel in kernels)].count(None) == real.partitions == 3
    moves = [(kernel.key.variant, kernel.size.writes) for kernel in kernels if kernel.op == "transfer"]
    assert moves == [("to_host", 512), ("from_host", 512)] * 2


@pytest.mark.parametrize("target", ["tflite", "onnx"])
@pytest.mark.parametrize("seed", range(15))
def test_every_kernel_reads_on_its_own_unit_and_nothing_moves_twice(seed, target):
    graph = edgemeter.load(random_candidate(seed))
    usual = frozenset(("block:8", "blocked_conv+residual") if target == "onnx" else ())
    whole = lower_for(graph, usual, target).kernels[:-1]
    names = sorted({host_rule(kernel.key) for kernel in whole})
    lowered = lower_for(graph, usual | set(random.Random(seed).sample(names, 2)), target)
    kernels = lowered.kernels[:-1]
    units = {}
    for kernel in kernels:
        read = [lowered.stored(tensor, kernel.input_layout) for tensor in kernel.inputs]
        read += [lowered.stored(tensor, kernel.layout) for tensor in kernel.residuals]
        is_foreign = any(units.get(tensor, kernel.unit) != kernel.unit for tensor in read)
        assert is_foreign == (kernel.op == "transfer")
        units.update(dict.fromkeys(kernel.outputs, kernel.unit))
    moved = [kernel.inputs[0] for kernel in kernels if kernel.op == "transfer"]
    assert len(moved) == len(set(moved)) > 0
    assert [kernel.row() for kernel in kernels if kernel.op != "transfer"] == [kernel.row() for kernel in whole]
    assert [each.tensor for each in buffers(lowered) if each.first < 0] == graph.inputs


def test_a_prediction_names_each_kernels_unit_and_prices_the_transfers():
    stored = stored_of(edgemeter.Predictor.load(LITERT))
    stored = replace(stored, setup=replace(stored.setup, delegate="gpu"))
    edgemeter.Predictor("split", replace(stored, rules=(*stored.rules, "host:softmax/float32"))).save("split.predictor")
    net = edgemeter.Network()
    net.conv(net.softmax(net.conv(net.input(64, 64), 32)), 8)
    whole, split = (edgemeter.predict(net, each) for each in (edgemeter.Predictor("whole", stored), "split.predictor"))
    assert [kernel.unit for kernel in whole.kernels] == ["gpu"] * 4
    listed = [(kernel.op, kernel.unit) for kernel in split.kernels[1:4]]
    assert listed == [("(transfer)", "cpu"), ("Softmax", "cpu"), ("(transfer)", "gpu")]
    assert split.latency_ms > whole.latency_ms and "transfer" in [doubt.subject for doubt in split.doubts]
