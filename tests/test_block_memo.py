"""Remembering the blocks of described networks never changes an answer."""

import copy
import gc
import pickle
import random

import numpy as np
import pinned
import pytest
from helpers import FIXTURES, PHONE, random_candidate

import edgemeter
from edgemeter.formats.network.network import layers_of
from edgemeter.predicting.predictor import engine_of
from edgemeter.predictor import block_memo, estimating

BUILT = sorted(FIXTURES.glob("*.predictor"))


def tangled(seed):
    """Its layers read any earlier result, so that skips span blocks and some results are never read."""
    draw = random.Random(seed)
    net = edgemeter.Network(f"tangled {seed}")
    values = [net.input(16, 16, draw.choice((3, 8, 16)), batch=draw.choice((1, 1, 3)))]
    for _ in range(draw.randint(2, 12)):
        x = values[-1] if draw.random() < 0.9 else draw.choice(values)
        other = draw.choice([each for each in values if each.shape == x.shape])
        activation = draw.choice((None, "relu", "relu6", "hard_swish", "silu", "tanh"))
        layers = (
            lambda: net.conv(x, draw.choice((6, 8, 16, 30)), draw.choice((1, 3)), activation=activation),  # noqa: B023
            lambda: net.depthwise(x, activation=activation),  # noqa: B023
            lambda: net.add(other, net.conv(x, x.channels), activation=activation),  # noqa: B023
            lambda: net.multiply(x, other),  # noqa: B023
            lambda: net.concat([other, x]),  # noqa: B023
            lambda: net.activation(net.max_pool(x, 3, 1, padding="same"), activation),  # noqa: B023
        )
        values.append(draw.choices(layers, (4, 2, 3, 1, 1, 1))[0]())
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
    monkeypatch.setattr(block_memo, "MOST_BLOCKS", 8)
    monkeypatch.setattr(estimating, "_MOST_REMEMBERED", 8)
    predictor = edgemeter.Predictor.load(PHONE)
    assert [predictor.predict(net).latency_ms for net in nets * 2] == expected * 2
    assert engine_of(predictor)._blocks._lowered.cache_info().currsize == 8
    assert len(engine_of(predictor).cost_models.prices) < 50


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
    engine = engine_of(edgemeter.Predictor.load(name))
    rows = [row for seed in range(20) for row in engine._blocks.table(layers_of(random_candidate(seed))).rows]
    alone = [estimating._price(engine.cost_models, [row])[0].tolist() for row in rows]
    assert alone == estimating._price(engine.cost_models, rows).tolist()
