"""The Machine that a build finds, the features that read it, and the prior from other CPUs."""

import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
from helpers import FIXTURES, conv
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple, replace

import edgemeter
from edgemeter.lowering.kernels import lower
from edgemeter.lowering.rows import KernelKey, Size
from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.estimating import estimate_known
from edgemeter.predictor.features import Features, is_feature
from edgemeter.predictor.file import _version_2_features
from edgemeter.predictor.machine import USUAL_MACHINE, Cache, Machine, Tile
from edgemeter.records.quantities import MB
from edgemeter.training.drift import DriftCorrector
from edgemeter.training.fit.journal_fit import fit_costs, fit_journal, probe_prior, surveyed
from edgemeter.training.fit.prior import costs_of
from edgemeter.training.fit.recorded import in_machine_units, recorded_costs
from edgemeter.training.fit.solver import fit
from edgemeter.training.fit.uncertainty import left_out_sigmas
from edgemeter.training.journal import Header, Sample
from edgemeter.training.probes.specs import draw_net, specs_for
from edgemeter.training.schedule import Schedule

HEADER = Header(setup=edgemeter.Setup(threads=1), rules=())
SPECS = {spec.name: spec for spec in specs_for("tflite")}
SURVEY = ("caches/float32", "conv_tiles/float32", "dense_tiles/float32")
POINTWISE = KernelKey("conv/float32/pointwise")


def rows_of(name, seed):
    return [kernel.row() for kernel in lower(draw_net(SPECS[name], "tflite", seed).graph(), frozenset()).kernels]


def lawful_ms(kernels, tile=(6, 16, 1), l2=MB, l3=16 * MB, gmacs=50, slow_tanh=1, empty_row_cost=1):
    """On a device that reads 200, 60 and 15 GB/s from its caches and its memory."""
    total = 0.001
    for key, fields, _ in kernels:
        size = Size(*fields)
        if key.variant == "vector":
            bytes_per_ms = 200e6 if size.weight_bytes < l2 else 60e6 if size.weight_bytes < l3 else 15e6
            total += size.weight_bytes / bytes_per_ms
        elif key.op.family in ("conv", "matmul"):
            sides = zip((size.rows, size.columns, size.depth), tile, strict=True)
            rows, columns, depth = (math.ceil(side / step) * step for side, step in sides)
            rows = size.rows + empty_row_cost * (rows - size.rows)
            total += rows * columns * depth * size.taps / gmacs / 1e6
        else:
            total += size.reads * (slow_tanh if key.op == "tanh" else 1) / gmacs / 1e5
    return total


def timed(counts, **device):
    draw = random.Random(0)
    samples = []
    for name, count in counts.items():
        for seed in range(count):
            kernels = rows_of(name, seed)
            bursts = [(lawful_ms(kernels, **device) * draw.uniform(0.98, 1.02), 0.1, 0.1)] * 2
            samples.append(
                Sample(arm=name, seed=seed, scale=1, use="train", bursts=bursts, kernels=kernels, cost_s=0, elapsed_s=0)
            )
    return samples


def survey(**device):
    return timed({name: SPECS[name].generator.first for name in SURVEY}, **device)


def machine_of(samples):
    return surveyed(samples, DriftCorrector(samples)).machine


@pytest.mark.parametrize(
    "device",
    [
        {"tile": (6, 16, 1), "l2": MB / 2, "l3": 32 * MB, "gmacs": 50},
        {"tile": (7, 32, 1), "l2": 2 * MB, "l3": 45 * MB, "gmacs": 110},
        {"tile": (4, 8, 8), "l2": MB / 4, "l3": 2 * MB, "gmacs": 6},
    ],
)
def test_the_survey_finds_the_caches_the_bandwidths_the_tile_and_the_peak(device):
    machine = machine_of(survey(**device))
    assert machine.microkernels[POINTWISE].tile == device["tile"]
    assert machine.microkernels[POINTWISE].peak_gmacs == pytest.approx(device["gmacs"], rel=0.06)
    assert 1 / 1.5 < machine.l2.size_bytes / device["l2"] < 1.5
    assert 1 / 1.5 < machine.l3.size_bytes / device["l3"] < 1.5
    assert (machine.l3.gb_per_s, machine.memory_gb_per_s) == pytest.approx((60, 15), rel=0.15)


@pytest.mark.parametrize("rows", [6, 7, 14])
def test_the_tile_is_found_where_its_empty_rows_cost_less_than_full_ones(rows):
    device = {"tile": (rows, 16, 1), "empty_row_cost": 0.3}
    machine = machine_of(survey(**device) + timed({"pointwise/float32": 80}, **device))
    assert machine.microkernels[POINTWISE].tile == device["tile"]


def test_what_no_probe_shows_is_unknown():
    assert machine_of(timed({"tanh/float32": 20})) == USUAL_MACHINE


def test_a_build_surveys_first_and_only_once():
    schedule = Schedule(list(SPECS.values()), [])
    first = sum(spec.generator.first for spec in SPECS.values())
    assert all(schedule.next()[0].generator.first for _ in range(first))
    assert not schedule.next()[0].generator.first
    resumed = Schedule([SPECS[name] for name in (*SURVEY, "tanh/float32")], survey())
    assert resumed.next()[0].name == "tanh/float32"


def test_a_stored_predictor_pads_to_its_machines_tile():
    device = {"tile": (7, 32, 1)}
    stored = fit_journal(HEADER, survey(**device) + timed({"pointwise/float32": 80}, **device), "tflite")
    edgemeter.Predictor("tiled", stored).save("tiled.predictor")
    predictor = edgemeter.Predictor.load("tiled.predictor")

    def ms(columns):
        kernel = POINTWISE, astuple(Size(700, columns, 256, width=700, reads=700 * 256, writes=700 * columns)), 1
        return estimate_known(CostModels(predictor._stored), [kernel]).total_ms

    assert predictor._stored.machine == stored.machine
    assert (ms(64) / ms(33), ms(33) / ms(32)) == pytest.approx((1, 2), rel=0.1)


def test_another_cpus_recording_prices_a_slow_op_that_a_short_build_hardly_met():
    """That CPU is four times as fast, and its tanh is just as slow beside its other ops."""
    long = survey(gmacs=200) + timed({"tanh/float32": 60, "relu/float32": 60}, gmacs=200, slow_tanh=30)
    recorded = in_machine_units(*fit_costs(long))
    short = survey() + timed({"relu/float32": 20})
    tiny = [(KernelKey("tanh/float32/"), astuple(Size(1, 4, reads=4, writes=4, item_bytes=4)), 1)]
    short.append(replace(short[-1], arm="tanh/float32", kernels=tiny, bursts=[(0.001, 0.1, 0.1)] * 2))
    large = [(tiny[0][0], astuple(Size(1, 1e5, reads=1e5, writes=1e5, item_bytes=4)), 1)]

    def error(prior):
        cost_models = CostModels(fit_journal(HEADER, short, "tflite", recorded=prior))
        return abs(math.log(estimate_known(cost_models, large).total_ms / lawful_ms(large, slow_tanh=30)))

    assert error(recorded) < 0.7 < 2 < error({})


@pytest.mark.parametrize("runtime", ["litert", "onnxruntime"])
def test_the_packages_prior_has_todays_terms(runtime):
    """If not, run benchmarks/learn_prior.py."""
    recorded = recorded_costs(runtime)
    assert len(recorded) > 100
    for key, costs in recorded.items():
        assert costs.keys() == {term.feature for term in costs_of(KernelKey(key), ("probes",))}, key


def test_the_fit_is_least_sure_of_what_it_saw_least():
    samples = timed({"relu/float32": 200, "tanh/float32": 3})
    data = surveyed(samples, DriftCorrector(samples))
    prior = probe_prior(data, {})
    sigmas = left_out_sigmas(data, prior, fit(data, prior))
    assert sigmas[200:].mean() > 2 * sigmas[:200].mean() > 0


def test_features_follow_the_machine():
    sizes = np.array([astuple(Size(50, 20, 9, reads=MB, writes=MB, item_bytes=1))], float)
    machine = Machine(l2=Cache(4 * MB), l3=Cache(MB))
    found = Features(sizes, [], machine, Tile(7, 16, 4))
    assert (found["tiled(m,n,k)"], found["tiled(1,n,1)"], found["tiled(1,8,1)"]) == (
        56 * 32 * 12,
        50 * 32 * 9,
        50 * 24 * 9,
    )
    assert [found[f"past(traffic,0,1,{unit})"] for unit in ("l2", "l3")] == [0.5, 1]
    assert found["rows*past(traffic,1,5,mb)"] == 12.5


_PIECES = [
    "macs",
    "rows",
    "past",
    "tiled",
    "rounded",
    "by_sample:",
    "*",
    "(",
    ")",
    ",",
    "0",
    "1",
    "9999",
    "n",
    "l2",
    ".",
]


@given(st.lists(st.sampled_from(_PIECES), max_size=14).map("".join) | st.text(max_size=20))
def test_any_text_is_a_feature_with_a_value_or_is_none(text):
    if is_feature(text):
        assert np.isfinite(Features(np.array([astuple(Size())], float), [np.ones(1)] * 2)[text]).all()


@pytest.mark.parametrize("name", ["tiled(0,8,1)", "past(rows,1,2,__class__)", "rounded(x,8)", "macs*" * 5000 + "rows"])
def test_a_predictor_with_a_malformed_feature_is_refused(name):
    document = json.loads((FIXTURES / "litert_v1.predictor").read_text())
    next(iter(document["kinds"].values()))["coefficients"][name] = 1
    Path("odd.predictor").write_text(json.dumps(document))
    with pytest.raises(edgemeter.EdgemeterError, match="features that this release lacks"):
        edgemeter.Predictor.load("odd.predictor")


def test_every_older_feature_has_a_spelling_of_its_own():
    spellings = list(_version_2_features().values())
    assert all(map(is_feature, spellings))
    assert len(set(spellings)) == len(spellings)


def test_an_older_predictor_is_saved_in_todays_spelling_with_the_same_answers():
    older = edgemeter.Predictor.load(FIXTURES / "onnxruntime_v2.predictor")
    older.save("again.predictor")
    assert json.loads(Path("again.predictor").read_text())["version"] == 3
    model = conv("onnx")
    assert edgemeter.predict(model, "again.predictor").latency_ms == older.predict(model).latency_ms
