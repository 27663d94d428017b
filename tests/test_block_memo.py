"""Remembering the blocks of described networks never changes an answer."""

import copy
import gc
import math
import pickle
import random

import numpy as np
import pinned
import pytest
from helpers import FIXTURES, PHONE, random_candidate

import edgemeter
from edgemeter.formats.network import network
from edgemeter.formats.network.network import layers_of
from edgemeter.lowering import sizing
from edgemeter.predicting.predictor import engine_of
from edgemeter.predictor import engine
from edgemeter.predictor.lowering import lower_for
from edgemeter.training.probes.specs import draw_net, specs_for

BUILT = sorted(FIXTURES.glob("*.predictor"))


def tangled(seed):
    """Its layers read any earlier result, so that skips span blocks and some results are never read."""
    draw = random.Random(seed)
    net = edgemeter.Network(f"tangled {seed}")
    height, width = draw.choice(((16, 16), (16, 16), (9, 5), (1, 7), (1, 1)))
    values = [net.input(height, width, draw.choice((1, 3, 8, 16)), batch=draw.choice((1, 1, 3)))]
    for _ in range(draw.randint(2, 12)):
        x = values[-1] if draw.random() < 0.9 else draw.choice(values)
        other = draw.choice([each for each in values if each.shape == x.shape])
        activation = draw.choice((None, "relu", "relu6", "hard_swish", "silu", "tanh", "hard_sigmoid"))
        layers = (
            lambda: net.conv(x, draw.choice((1, 6, 8, 16, 30, 32)), draw.choice((1, 3)), activation=activation),  # noqa: B023
            lambda: net.depthwise(x, activation=activation),  # noqa: B023
            lambda: net.add(other, net.conv(x, x.channels), activation=activation),  # noqa: B023
            lambda: net.multiply(x, other),  # noqa: B023
            lambda: net.concat([other, x]),  # noqa: B023
            lambda: net.conv(x, draw.choice((1, 2)) * x.channels, groups=math.gcd(x.channels, draw.choice((2, 4, 8)))),  # noqa: B023
            lambda: net.multiply(x, net.activation(net.global_pool(other), activation)),  # noqa: B023
            lambda: net.activation(net.max_pool(x, 3, 1, padding="same"), activation),  # noqa: B023
        )
        values.append(draw.choices(layers, (4, 2, 3, 1, 1, 1, 1, 1))[0]())
    if draw.random() < 0.3:
        net.softmax(net.dense(values[-1], draw.choice((1, 10)), activation=activation))
    return net


def assert_unchanged(predictor, nets):
    remembered = list(predictor.predict_many(nets, workers=1))
    lowered_whole = [predictor.predict(edgemeter.load(net)) for net in nets]
    for ours, whole in zip(remembered, lowered_whole, strict=True):
        assert ours.to_dict() == whole.to_dict(), (predictor.name, ours.model)


@pytest.mark.parametrize("path", BUILT, ids=lambda path: path.stem)
def test_on_built_predictors_with_their_layouts_and_memory(path):
    predictor = edgemeter.Predictor.load(path)
    nets = [make(seed) for make in (random_candidate, tangled) for seed in range(150)]
    assert_unchanged(predictor, nets)
    taken = [engine_of(predictor)._blocks.table(layers_of(net)) is not None for net in nets]
    assert 200 < sum(taken) < len(nets)


def test_on_every_shipped_predictor():
    for seed, predictor in enumerate(each for each in pinned.shipped() if not pinned.is_for_language(each)):
        assert_unchanged(predictor, [random_candidate(seed), tangled(seed), random_candidate(seed)])


def test_the_memo_is_bounded_and_what_it_forgot_is_worked_out_again(monkeypatch):
    nets = [random_candidate(seed) for seed in range(40)]
    expected = [each.latency_ms for each in edgemeter.predict_many(nets, PHONE, workers=1)]
    monkeypatch.setattr(engine, "MOST_REMEMBERED", 8)
    monkeypatch.setattr(sizing, "MOST_REMEMBERED", 8)
    monkeypatch.setattr(network, "MOST_REMEMBERED", 8)
    monkeypatch.setattr(network, "_remembered", {})
    nets = [random_candidate(seed) for seed in range(40)]
    predictor = edgemeter.Predictor.load(PHONE)
    assert [predictor.predict(net).latency_ms for net in nets * 2] == expected * 2
    assert len(engine_of(predictor)._blocks._lowered) < 30 and len(engine_of(predictor)._prices) < 80
    assert len(sizing._sized) < 50 and len(network._remembered) < 10


def test_a_network_past_the_ram_is_still_over():
    net = edgemeter.Network()
    net.conv(net.conv(net.input(20_000, 20_000), 64), 64)
    assert edgemeter.predict(net, "pixel4-tflite-1large", max_ms=1e12).verdict == "over"


def test_kernels_on_demand_are_those_of_the_network_as_it_was_predicted():
    net = edgemeter.Network()
    x = net.conv(net.input(32, 32), 16, 3)
    found = edgemeter.predict(net, PHONE)
    net.conv(x, 64)
    gc.collect()
    assert [each.name for each in found.kernels] == ["Conv2D_1", "(call)"]
    assert sum(each.latency_ms for each in found.kernels) == pytest.approx(found.latency_ms)
    assert pickle.loads(pickle.dumps(found)) == found == copy.deepcopy(found)


def residual(net, x, expansion, kernel=3):
    y = net.conv(net.depthwise(net.conv(x, expansion * x.channels, activation="silu"), kernel), x.channels)
    return net.add(x, y)


@pytest.mark.parametrize("arguments", [(4,), (4, (3, 5)), (4, [3, 5]), (np.int64(2),)])
def test_a_block_that_is_handed_over_adds_what_its_function_does(arguments):
    def described(add):
        net = edgemeter.Network()
        first = net.conv(net.input(32, 32), 16, 3)
        second = add(net, add(net, first))
        net.concat([second, add(net, first)])
        return net.ir

    handed_over = described(lambda net, x: net.block(residual, x, *arguments))
    assert handed_over == described(lambda net, x: residual(net, x, *arguments))


def test_a_blocks_function_is_called_once_for_each_shape_and_arguments():
    def counted(net, x, channels):
        calls.append(channels)
        return net.conv(x, channels)

    calls = []
    for _ in range(3):
        net = edgemeter.Network()
        net.block(counted, net.block(counted, net.block(counted, net.input(8, 8, 8), 8), 8), 16)
    assert calls == [8, 16]


def test_a_block_that_reads_another_result_or_errs_acts_as_the_plain_call():
    net = edgemeter.Network("mine")
    first = net.conv(net.input(8, 8), 8)
    joined = net.block(lambda own, x: own.concat([x, first]), net.conv(first, 4))
    assert joined.channels == 12 and net.block(lambda _, x: x, joined) is joined
    with pytest.raises(edgemeter.EdgemeterError, match="mine: 0 won't do for channels"):
        net.block(residual, joined, 0)


@pytest.mark.parametrize("name", [PHONE, "pi5-ncnn-4threads"])
def test_a_kernels_price_does_not_depend_on_those_that_it_was_first_met_with(name):
    nets = [random_candidate(seed) for seed in range(20)]
    together = edgemeter.Predictor.load(name).predict_many(nets, workers=1)
    assert [edgemeter.predict(net, name) for net in nets] == list(together)


@pytest.mark.parametrize("name", [*BUILT, PHONE], ids=lambda name: getattr(name, "stem", name))
def test_blocks_of_one_structure_and_any_sizes_are_lowered_once_or_by_their_channels(name):
    def mixed(seed):
        draw = random.Random(seed)
        net = edgemeter.Network()
        x = net.input(draw.randint(1, 4), draw.randint(1, 4), draw.choice((1, 2, 4, 8, 12, 16, 24, 40, 48)))
        for gate in ("hard_sigmoid", "silu"):
            y = net.depthwise(net.conv(x, draw.choice((1, 2, 3)) * x.channels, activation="relu6"), draw.choice((1, 3)))
            y = net.multiply(y, net.conv(net.global_pool(y), y.channels, activation=gate))
            x = net.add(x, net.conv(y, x.channels, groups=math.gcd(x.channels, draw.choice((1, 2, 16)))))
        return net

    predictor = edgemeter.Predictor.load(name)
    nets = list(map(mixed, range(400)))
    assert_unchanged(predictor, nets)
    memo = engine_of(predictor)._blocks
    assert len(memo._fused) < 0.8 * len(memo._lowered)
    assert sum(each.can_resize for each in memo._fused.values()) > len(memo._fused) / 3


def test_remembered_sizes_change_no_kernel(monkeypatch):
    def rows():
        return [
            [kernel.row() for kernel in lower_for(graph, frozenset(rules), target).kernels]
            for graph in graphs
            for rules, target in (((), "tflite"), (("block:8", "blocked_conv+relu", "blocked:max_pool"), "onnx"))
        ]

    specs = [(spec, each) for each in ("tflite", "onnx") for spec in specs_for(each)]
    graphs = [draw_net(spec, each, 0, 0.05).graph() for spec, each in specs if spec.precision == "float32"]
    graphs += [edgemeter.load(tangled(seed)) for seed in range(200)]
    remembered = rows()
    monkeypatch.setattr(sizing, "_SIZED_BY_SHAPES", ())
    assert remembered == rows()
