"""The one fit, and its prior."""

import random

import numpy as np
import pytest
from msgspec.structs import astuple

from edgemeter.graph.ops import Op
from edgemeter.lowering.kernels import lower
from edgemeter.lowering.rows import KernelKey, Size
from edgemeter.predictor.features import is_feature
from edgemeter.training.fit import solver
from edgemeter.training.fit.dataset import Dataset, Kernels
from edgemeter.training.fit.prior import costs_of, load_prior
from edgemeter.training.probes.specs import draw_net, specs_for

RATES = {KernelKey("relu/float32/"): 1e-7, KernelKey("tanh/float32/"): 9e-7, KernelKey("sigmoid/int8/"): 3e-8}


def timed(count):
    """Models of a few kernels, whose time is 1 µs for each call and RATES for each element."""
    draw, models, times = random.Random(0), [], []
    for _ in range(count):
        chosen = [(draw.choice(list(RATES)), int(10 ** draw.uniform(2, 6))) for _ in range(draw.randint(1, 3))]
        sizes = [astuple(Size(columns=n, reads=n, writes=n, item_bytes=1)) for _, n in chosen]
        models.append(Kernels.of([(key, size, 1) for (key, _), size in zip(chosen, sizes, strict=True)]))
        times.append(sum(1e-3 + RATES[key] * n for key, n in chosen))
    return Dataset(models, times)


def test_every_op_has_terms_and_every_term_a_feature():
    for key in (KernelKey.of(op, "float32", variant) for op in Op for variant in ("", "pointwise", "vector")):
        for term_sets in ((), ("probes",), ("lean", "cudnn"), ("npu",), ("decoder",), ("roofline",)):
            features = {term.feature for term in costs_of(key, term_sets)}
            assert all(map(is_feature, features)), key
            assert "calls" in features or term_sets not in ((), ("probes",)), key


@pytest.mark.parametrize("name", ["probes", "networks"])
@pytest.mark.parametrize("one_block", [600, 0])
def test_a_law_is_found_in_one_block_or_in_many(monkeypatch, name, one_block):
    monkeypatch.setattr(solver, "_ONE_BLOCK", one_block)
    data = timed(400)
    found = solver.fit(data.only(np.arange(300)), load_prior(name, data.members))
    assert np.abs(found.ms / data.ms - 1)[300:].max() < 0.05


def test_models_with_no_weight_teach_nothing_and_an_unseen_key_follows_its_kin():
    data, prior = timed(100), load_prior("networks", [*RATES, KernelKey("abs/float32/")])
    honest = solver.fit(data.only(np.arange(50)), prior).coefficients
    data.ms[50:] *= 10
    assert solver.fit(data.only(np.arange(50)), prior).coefficients == honest
    assert 0.5e-3 < honest["abs/float32/"]["calls"] < 2e-3


def test_thousands_of_whole_networks_are_fitted():
    """Each timing then depends on every coefficient, and a step that is solved carelessly loses its digits."""
    generator = next(each for each in specs_for("tflite") if each.name == "mobile_network/float32")
    graphs = [draw_net(generator, "tflite", seed).graph() for seed in range(40)]
    models = [Kernels.of([each.row() for each in lower(graph, frozenset()).kernels]) for graph in graphs] * 100
    data = Dataset(models, np.ones(len(models)))
    prior, draw = load_prior("networks", data.members), np.random.default_rng(0)
    costs = np.array(list(prior.costs.values())) * np.exp(draw.normal(0, 2, len(prior.costs)))
    data.ms = data.design(tuple(prior.costs)) @ costs * 1e-7
    assert np.median(np.abs(solver.fit(data, prior).ms / data.ms - 1)) < 0.01
