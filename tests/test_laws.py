"""Every shipped predictor is physically possible."""

import random
from itertools import pairwise

import pinned
import pytest
from decoders import config

from edgemeter.records.runtimes import processor_of


def perceptron(net, side, batch=1):
    x = net.input((batch, side))
    for _ in range(4):
        x = net.activation(net.dense(x, side), "relu")


SIDES = {pinned.residual: (64, 128, 224), pinned.mobile: (96, 160, 224), pinned.detector: (160, 320, 640)}
SIDES |= {pinned.transformer: (8, 50, 196), perceptron: (128, 512, 2048)}


@pytest.fixture(scope="module")
def by_kind():
    every = pinned.shipped()
    return {kind: [each for each in every if pinned.is_for_language(each) == kind] for kind in (False, True)}


@pytest.mark.parametrize("seed", range(10))
def test_a_batch_costs_more_than_one_sample_and_at_most_about_as_much_as_its_samples(by_kind, seed):
    draw, network = random.Random(seed), list(SIDES)[seed % len(SIDES)]
    side, batch, precision = draw.choice(SIDES[network]), draw.randint(2, 16), (None, "int8")[seed // len(SIDES)]
    models = [pinned.graph_of(network, side=side, batch=each) for each in (1, batch)]
    for predictor in by_kind[False]:
        one, many = (predictor.predict(each, precision=precision).latency_ms for each in models)
        most = 1.6 if predictor.setup.simulator else 1.1  # a simulated batch does outgrow its core's caches
        assert one <= many <= most * batch * one, predictor.name


@pytest.mark.parametrize("network", SIDES)
def test_a_larger_input_is_not_faster(by_kind, network):
    models = [pinned.graph_of(network, side=side) for side in SIDES[network]]
    for predictor in by_kind[False]:
        times = [predictor.predict(each).latency_ms for each in models]
        assert times == sorted(times), predictor.name


@pytest.mark.parametrize("precision", [None, "int8"])
def test_sigmoids_are_not_most_of_a_detector(by_kind, precision):
    model = pinned.graph_of(pinned.detector)
    for predictor in by_kind[False]:
        found = predictor.predict(model, precision=precision)
        # A whole SiLU holds a multiplication too.
        sigmoids = [each.latency_ms / (1 + len(each.fused)) for each in found.kernels if each.op == "Sigmoid"]
        assert sum(sigmoids) < found.latency_ms / 2, predictor


@pytest.mark.parametrize("seed", range(4))
def test_a_longer_prompt_is_not_faster(by_kind, seed):
    draw = random.Random(seed)
    hidden = draw.choice((1024, 2048, 4096))
    sizes = {"hidden_size": hidden, "intermediate_size": hidden * draw.choice((3, 4))}
    model = config(num_hidden_layers=draw.randint(2, 6), vocab_size=32000, **sizes)
    prompts = [1, 2, 3, *sorted(draw.sample(range(4, 2000), 3))]
    for predictor in by_kind[True]:
        weights = draw.choice(("Q4_K_M", "W8A8", "4BIT", "F16"))
        found = [predictor.predict(model, weights=weights, prompt_tokens=each, new_tokens=8) for each in prompts]
        for short, long in pairwise(found):
            assert short.first_token_ms <= long.first_token_ms, predictor.name
            assert short.decode_tokens_per_s >= long.decode_tokens_per_s, predictor.name


def test_nor_is_it_on_a_predictor_for_cnns(by_kind):
    model = config(hidden_size=2048, intermediate_size=8192, num_hidden_layers=1)
    for predictor in by_kind[False]:
        one, two = (predictor.predict(model, weights="Q4_K_M", prompt_tokens=n, new_tokens=0) for n in (1, 2))
        assert one.first_token_ms <= two.first_token_ms, predictor.name


def test_a_name_says_which_processor_ran(by_kind):
    names = {each.name: processor_of(each.setup) for each in by_kind[False]}
    assert all((processor == "gpu") == ("gpu" in name) for name, processor in names.items() if "ncnn" in name)
    assert names["ax620a-ncnn-1thread"] == "cpu" and "ax620a-ncnn-gpu" not in names
