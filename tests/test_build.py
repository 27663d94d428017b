import json
import math
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import numpy as np
import pytest
from helpers import FIXTURES, built, conv
from msgspec.structs import astuple, replace

import edgemeter
from edgemeter.formats.writing import new_builder
from edgemeter.lowering.footprint import AMOUNTS
from edgemeter.lowering.kernels import lower
from edgemeter.lowering.rows import KernelKey, Size
from edgemeter.predictor.cost_models import CostModels
from edgemeter.predictor.estimating import estimate_known
from edgemeter.runtimes.catalog import RUNTIMES
from edgemeter.runtimes.session import Session
from edgemeter.runtimes.target import choose_target
from edgemeter.timing import protocol
from edgemeter.training.anchoring import measure_anchors
from edgemeter.training.drift import DriftCorrector
from edgemeter.training.fit import journal_fit as fitting
from edgemeter.training.fit.memory_fit import fit_memory
from edgemeter.training.fit.thread_fit import fit_scaling
from edgemeter.training.focus import Focus
from edgemeter.training.journal import Header, Journal, Peak, Sample
from edgemeter.training.probes.specs import draw_net, runnable, specs_for
from edgemeter.training.schedule import Schedule
from edgemeter.training.stored_sizes import from_stored, to_stored


def wait_for_probes(process, journal, count):
    deadline = time.monotonic() + 180
    while not journal.exists() or journal.read_bytes().count(b"\n") <= count:
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_build_survives_ctrl_c_and_a_kill(cli, examples):
    arguments = ["build", "-o", "here.predictor", "--keep-journal", "--json"]
    journal, lines = Path("here.predictor.journal"), []
    for stop in (signal.SIGINT, signal.SIGKILL):
        command = [sys.executable, "-m", "edgemeter", *arguments, "--budget", "10m"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                wait_for_probes(process, journal, len(lines) + 20)
                assert "another build" in cli(*arguments).error
            finally:
                process.send_signal(stop)
            said = process.communicate()[1]
        assert "Traceback" not in said
        assert stop == signal.SIGKILL or (process.returncode == 130 and "resume" in said)
        lines = journal.read_bytes().split(b"\n")[:-1]
    assert not Path("here.predictor").exists()
    with journal.open("ab") as file:
        file.write(b'{"arm":"pointwise/fl')
    refused = cli(*arguments, "--threads", "2")
    assert "threads: 1 against 2" in refused._replace(err=re.sub("note: .*; waiting up to .*\n", "", refused.err)).error

    budget = json.loads(lines[-1])["elapsed_s"] + 12
    result = cli(*arguments, "--budget", budget)
    (record,) = result.records
    assert "resuming" in result.err
    after = journal.read_bytes().splitlines()
    assert after[: len(lines)] == lines
    probes = [(sample["arm"], sample["seed"], sample["use"]) for sample in map(json.loads, after[1:])]
    assert len(probes) == len(set(probes)) > len(lines)
    assert (record["predictor"], record["validation"]["count"] > 0) == ("here.predictor", True)

    def branches(net):
        x = net.input((1, 16, 16, 8))
        net.concat([net.conv(x, 8), net.conv(x, 16, 3)], -1)

    for model in (examples["tflite"], built("tflite", branches)):
        assert edgemeter.predict(model, "here.predictor").unsupported == ()


def test_a_build_never_replaces_another_file(cli):
    assert "is not a predictor" in cli("build", "-o", conv("tflite")).error
    Path("p.journal").write_text("my notes")
    assert "not an edgemeter journal" in cli("build", "-o", "p").error
    assert Path("p.journal").read_text() == "my notes"


def steady(*pairs):
    """Bursts with one reading of the yardstick on both sides."""
    return [(ms, reading, reading) for ms, reading in pairs]


def sample(kernels, pairs, arm="window/float32", use="train", seed=0):
    bursts = steady(*pairs)
    return Sample(arm=arm, seed=seed, scale=1, use=use, bursts=bursts, kernels=kernels, cost_s=0.01, elapsed_s=0)


def chain(draw, layers):
    """Convolutions, and their time on a device that is 40% slower for channels that aren't a multiple of 8."""
    net, side, ms = new_builder("tflite"), draw.randint(4, 40), 0.002
    x = net.input((1, side, side, 16))
    for _ in range(layers):
        count = draw.choice((8 * draw.randint(1, 8), draw.randint(9, 63)))
        ms += 2e-8 * side * side * 9 * x.dims[-1] * count * (1.4 if count % 8 else 1) + 0.001
        x = net.conv(x, count, 3)
    return runnable(net, "chain")[0], ms


@pytest.fixture(scope="module")
def lawful_samples():
    draw, samples = random.Random(1), []
    for seed in range(700):
        use = "train" if seed < 600 else ("interval", "validate")[seed % 2]
        graph, ms = chain(draw, draw.randint(1, 3))
        kernels = [kernel.row() for kernel in lower(graph, frozenset()).kernels]
        spike = 3 if seed % 40 == 7 and use == "train" else 1
        arm = "window/float32" if use == "train" else f"{'abc'[seed % 3]}_network/float32"
        samples.append(sample(kernels, [(ms * spike * draw.uniform(0.99, 1.01), 0.1)] * 2, arm, use, seed))
    return samples


HEADER = Header(setup=edgemeter.Setup(threads=1), rules=())


@pytest.fixture
def trees(monkeypatch):
    """Lawful samples have little noise, so far fewer of them are enough for trees."""
    monkeypatch.setattr(fitting, "_MANY_PROBES", 100)
    monkeypatch.setattr(fitting, "_PROBES_FOR_TREES", 100)


@pytest.mark.parametrize(("stored", "read"), [(0, 1), (0.5, 0.5)])
def test_an_older_journal_s_rescaled_concatenation_is_rescaled_whole(stored, read):
    size = astuple(Size(rescaled=stored))
    kernels = [(KernelKey(f"concat/uint8/{variant}"), size, 1) for variant in ("rescaled", "")]
    with Journal(Path("old.journal")) as journal:
        journal.begin(msgspec.structs.replace(HEADER, version=1))
        journal.add([sample(kernels, [(1, 0.1)])])
    with Journal(Path("old.journal")) as journal:
        assert [Size(*size).rescaled for _, size, _ in journal.samples[0].kernels] == [read, stored]


@pytest.mark.parametrize("model_format", ["tflite", "onnx"])
def test_a_journal_gives_back_every_field_of_every_probes_kernels(model_format):
    for spec in specs_for(model_format):
        graph, _ = runnable(draw_net(spec, model_format, 0, 0.05), spec.name)
        rows = [kernel.row() for kernel in lower(graph, frozenset(("block:8", "transpose+matmul"))).kernels]
        restored = [from_stored(key, size, 2) for key, size, _ in to_stored(rows)]
        assert restored == [astuple(replace(Size(*size), batch=1, frames=1)) for _, size, _ in rows], spec.name


def test_few_probes_grow_no_trees_and_keep_a_wide_interval(lawful_samples):
    stored = fitting.fit_journal(HEADER, lawful_samples, "tflite")
    assert (stored.tree_nodes, stored.spread) == (b"", 0.11)


def test_only_a_disturbed_probe_is_doubted_for_being_slow():
    kernels = [(KernelKey("relu/float32/"), astuple(Size()), 1)]
    calm = [sample(kernels, [(1.0, 0.1)] * 2, seed=seed) for seed in range(5)]
    samples = [*calm, sample(kernels, [(1.6, 0.16)], seed=5)]
    *quiet, disturbed = fitting.probe_dataset(samples, DriftCorrector(samples)).slow_reach
    assert (quiet, disturbed < 0.2) == ([1] * 5, True)


def test_a_short_build_s_largest_probes_do_not_inflate_a_far_larger_model():
    """The device reads weights at one rate. The three probes over 16 MB were slowed by a quarter."""

    def layers(mb):
        net = new_builder("tflite")
        net.dense(net.input((1, 1024)), round(mb * 256))
        return [kernel.row() for kernel in lower(runnable(net, "dense")[0], frozenset()).kernels]

    sizes = [*np.geomspace(0.05, 16, 40), 20, 22, 24]
    samples = [
        sample(layers(mb), [(0.04 * mb * (1.25 if mb > 16.5 else 1), 0.1)] * 2, "dense/float32", seed=seed)
        for seed, mb in enumerate(sizes)
    ]
    cost_models = CostModels(fitting.fit_journal(HEADER, samples, "tflite"))
    assert estimate_known(cost_models, layers(64)).total_ms == pytest.approx(0.04 * 64, rel=0.25)


def test_the_fit_recovers_a_known_law_from_sums_alone(lawful_samples, trees):
    stored = fitting.fit_journal(HEADER, lawful_samples, "tflite")
    edgemeter.Predictor("fitted", stored).save("fitted.predictor")
    predictor, draw = edgemeter.Predictor.load("fitted.predictor"), random.Random(2)
    errors = [predictor.predict(graph).latency_ms / ms - 1 for graph, ms in (chain(draw, 8) for _ in range(20))]
    assert np.median(np.abs(errors)) < 0.02
    assert (stored.validation.count, stored.validation.covered > 0.85) == (50, True)


def test_validation_networks_are_not_trained_on(lawful_samples, trees):
    doubled = [
        msgspec.structs.replace(s, bursts=steady((2 * s.bursts[0][0], 0.1)) * 2) if s.use == "validate" else s
        for s in lawful_samples
    ]
    honest, misled = (fitting.fit_journal(HEADER, samples, "tflite") for samples in (lawful_samples, doubled))
    assert (misled.kinds, misled.tree_nodes, misled.spread) == (
        honest.kinds,
        honest.tree_nodes,
        honest.spread,
    )
    assert misled.validation.within_10 == 0


def test_the_interval_is_as_wide_as_a_family_that_the_fit_has_not_seen_is_wrong(lawful_samples, trees):
    """Each family is judged by the others, so one that follows another law can't hide in the fit."""
    odd = [
        msgspec.structs.replace(
            s,
            bursts=steady((1.3 * s.bursts[0][0], 0.1)) * 2,
            kernels=[(KernelKey(key.replace("window", "narrow")), *rest) for key, *rest in s.kernels],
        )
        if s.family == "a_network"
        else s
        for s in lawful_samples
    ]
    lawful, surprised = (fitting.fit_journal(HEADER, samples, "tflite") for samples in (lawful_samples, odd))
    assert lawful.spread < 0.03 < 0.08 < surprised.spread
    assert surprised.validation.median_error < 0.05


def test_more_threads_are_fitted_as_serial_and_parallel_work(lawful_samples, cli):
    stored = fitting.fit_journal(HEADER, lawful_samples, "tflite")
    alone = edgemeter.Predictor("alone", stored)

    def law(kernel_ms):
        return sum(0.004 + min(ms, 0.02) + 0.55 * max(ms - 0.02, 0) for ms in kernel_ms)

    threaded = [
        msgspec.structs.replace(
            s, bursts=steady((law(estimate_known(CostModels(stored), s.kernels).kernel_ms), 0.1)) * 2
        )
        for s in lawful_samples[500:]
    ]
    both = msgspec.structs.replace(stored, scalings=(fit_scaling(stored, 2, threaded),))
    assert both.scalings[0].spread < 0.2
    assert fit_scaling(msgspec.structs.replace(stored, spread=0.2), 2, threaded).spread == 0.2
    edgemeter.Predictor("both", both).save("both.predictor")
    model = conv("tflite", size=(40, 40), channels=56)
    one, two = cli("predict", model, "--predictor", "both.predictor", "--threads", "1,2", "--json").records
    assert [each["setup"]["threads"] for each in (one, two)] == [1, 2]
    assert one["latency_ms"] == alone.predict(model).latency_ms
    assert two["latency_ms"] == pytest.approx(law(each["latency_ms"] for each in one["kernels"]), rel=0.02)
    (far,) = edgemeter.predict_many([model], "both.predictor", threads=2, workers=2)
    assert far.latency_ms == two["latency_ms"]
    error = cli("predict", model, "--predictor", "both.predictor", "--threads", "4").error
    assert "it predicts for 1 or 2 threads, not 4. Make one with `edgemeter build --threads 1,2,4`" in error


def test_one_build_serves_two_thread_counts_and_never_runs_the_models_that_it_is_for(cli, monkeypatch):
    model, loaded, load = conv("onnx"), [], Session.load
    monkeypatch.setattr(
        Session,
        "load",
        lambda self, key, graph, *a, **k: (loaded.append(graph.name), load(self, key, graph, *a, **k))[1],
    )
    (record,) = cli(
        "build", "--threads", "1,2", "--for", model, "--budget", "10s", "-o", "p.predictor", "--json"
    ).records
    assert (record["threads"], record["setup"]["runtime"]) == ([1, 2], "onnxruntime")
    assert loaded and model not in loaded and not list(Path().glob("*.journal"))
    assert edgemeter.predict(model, "p.predictor", threads=2).setup.threads == 2
    assert edgemeter.evaluate("p.predictor", model, threads=2, duration=0.05).setup.threads == 2


def test_a_focused_build_probes_the_kinds_and_sizes_that_its_models_use():
    def rows(graph):
        return [kernel.row() for kernel in lower(graph, frozenset()).kernels]

    focus = Focus([rows(edgemeter.load(conv("tflite", size=(14, 14), channels=256)))])
    specs = {s.name: s for s in specs_for("tflite") if s.name in ("window/float32", "window/int8", "dense/float32")}
    for name, spec in specs.items():
        focus.note([sample(rows(runnable(draw_net(spec, "tflite", i), name)[0]), [(1, 1)], name) for i in range(5)])
    factors = focus.factors({name: spec.share for name, spec in specs.items()})
    assert factors["window/float32"] > 10 * max(factors["window/int8"], factors["dense/float32"]) > 0
    distances = []
    for seed in range(20):
        nets = [draw_net(specs["window/float32"], "tflite", seed, 1, pick).graph() for pick in range(8)]
        shapes = (np.array(nets[pick].nodes[0].outputs[0].dims) for pick in (0, focus.nearest(nets)))
        distances.append([np.abs(np.log(shape / (1, 14, 14, 256))).sum() for shape in shapes])
    blind, chosen = np.mean(distances, axis=0)
    assert chosen < 0.6 * blind


def test_memory_is_learned_from_a_builds_networks():
    draw, peaks = random.Random(0), []
    for _ in range(20):
        amounts = {"model": 1, "weights": draw.uniform(1, 40), "live_tensors": draw.uniform(1, 40)}
        peaks.append(Peak(2 + 3.5 * amounts["weights"] + amounts["live_tensors"], amounts))
    found = fit_memory(peaks, "a plug-in's")
    peak_mb, low_mb, high_mb = found.estimate(
        dict.fromkeys(AMOUNTS, 0) | {"model": 1, "weights": 100, "live_tensors": 4}
    )
    assert low_mb < 356 < high_mb < 1.1 * peak_mb
    assert fit_memory([], "a plug-in's") is None
    assert fit_memory([], "litert").samples == 0


@pytest.mark.parametrize(
    ("runtime", "measured", "kept"),
    [("litert", 1.1, 1), ("litert", 0.9, 1), ("litert", 1.5, 1.5), ("llama.cpp", 1.1, 1.1)],
)
def test_a_runtimes_usual_memory_stands_unless_a_build_clearly_shows_another(runtime, measured, kept):
    usual = fit_memory([], runtime).coefficients
    networks = [{"model": 1, "weights": size, "live_tensors": 300 - size} for size in range(50, 250, 10)]
    peaks = [Peak(measured * sum(usual[name] * mb for name, mb in each.items()), each) for each in networks]
    found = fit_memory(peaks, runtime)
    assert found.coefficients["weights"] == pytest.approx(kept * usual["weights"], rel=0.02)
    _, low_mb, high_mb = found.estimate(dict.fromkeys(AMOUNTS, 0) | networks[0])
    assert low_mb < peaks[0].peak_mb < high_mb


def test_without_lightgbm_the_additive_part_stands(lawful_samples, trees, monkeypatch):
    def missing(*_, **__):
        raise OSError("libgomp.so.1: cannot open shared object file")

    monkeypatch.setattr("lightgbm.train", missing)
    stored = fitting.fit_journal(HEADER, lawful_samples, "tflite")
    assert "libgomp" in stored.validation.warnings[0]
    assert stored.validation.median_error < 0.15


def test_noise_is_removed_as_each_arm_feels_it():
    arms, factors = (("a/int8", 0.5), ("b/float32", 1.2)), np.linspace(1.3, 1.8, 100).tolist()
    paired = [sample([], [(1.0, 0.1), (each**power, 0.1 * each)], arm) for arm, power in arms for each in factors]
    corrector = DriftCorrector(paired)
    for arm, power in arms:
        ms, sample_weight, _ = corrector.steady(sample([], [(1.1 * 1.55**power, 0.155)], arm))
        assert ms == pytest.approx(1.1, rel=0.03)
        assert sample_weight < 0.5


def test_a_long_probe_is_corrected_by_what_long_probes_feel():
    def slowed(ms):
        return ms * math.exp(0.6 - 0.08 * math.log1p(ms / 0.1)), 0.15

    sizes = [*np.geomspace(0.01, 1, 300).tolist(), *np.geomspace(1, 10, 20).tolist()]
    corrector = DriftCorrector([sample([], [(ms, 0.1), slowed(ms)]) for ms in sizes])
    for ms in (0.02, 30):
        assert corrector.steady(sample([], [slowed(ms)])).ms == pytest.approx(ms, rel=0.06)


def test_anchors_scale_every_probe_to_what_measure_reports():
    probes = [sample([], [(10.0, 0.1)] * 2, seed=seed) for seed in range(30)]
    anchors = [sample([], [(9.0 * 1.2, 0.12)], use="anchor", seed=seed) for seed in range(20)]  # after a drift
    assert DriftCorrector(probes).steady(probes[-1]).ms == 10
    assert DriftCorrector(probes + anchors).steady(probes[-1]).ms == pytest.approx(9, rel=0.015)
    wild = [sample([], [(5.0, 0.1)], use="anchor", seed=seed) for seed in range(4)]
    assert DriftCorrector(probes + wild).steady(probes[-1]).ms == 10


def test_the_anchors_offset_follows_a_networks_length():
    sizes = np.geomspace(1, 30, 40).tolist()
    probes = [sample([], [(ms, 0.1)] * 2, "a_network/float32", seed=i) for i, ms in enumerate(sizes)]
    anchors = [sample([], [(0.85 * ms**1.04, 0.1)], "a_network/float32", "anchor", i) for i, ms in enumerate(sizes)]
    corrector, layer = DriftCorrector(probes + anchors), sample([], [(1.0, 0.1)] * 2)
    found = [corrector.steady(each).ms / each.bursts[0][0] for each in (probes[0], probes[-1], layer)]
    assert found == pytest.approx([0.85, 0.974, 0.974], abs=0.01)


def test_anchors_are_the_builds_own_networks_measured_in_full(monkeypatch):
    monkeypatch.setattr(protocol, "noise_cause", lambda *_: None)
    (arm,) = [arm for arm in specs_for("tflite") if arm.name == "mobile_network/float32"]
    graph, _ = runnable(draw_net(arm, "tflite", 0, 1), arm.name)
    kernels = [kernel.row() for kernel in lower(graph, frozenset()).kernels]
    same, redrawn = (sample(kernels, [(5.0, 0.1)] * 2, arm.name, seed=seed) for seed in (0, 1))
    (anchor,) = measure_anchors(choose_target(RUNTIMES["litert"]), [same, redrawn], frozenset(), 5, 0)
    assert (anchor.use, anchor.seed) == ("anchor", 0)
    assert anchor.bursts[0] != same.bursts[0]
    assert anchor.memory.peak_mb > anchor.memory.amounts["weights"] > 0


def test_time_goes_where_the_fit_is_worst(lawful_samples):
    draw = random.Random(3)
    erratic = [
        msgspec.structs.replace(s, arm="stem/float32", bursts=steady((s.bursts[0][0] * draw.uniform(0.5, 2), 0.1)))
        for s in lawful_samples[:100]
    ]
    specs = [arm for arm in specs_for("tflite") if arm.name in ("stem/float32", "window/float32")]

    def share(refocus):
        schedule = Schedule(specs, [])
        if refocus:
            schedule.refocus(lawful_samples + erratic, {})
        for _ in range(500):
            schedule.record(schedule.next()[0], 0.01, accepted=True)
        return schedule.seeds["stem/float32"]

    assert share(True) > 1.5 * share(False)


@pytest.mark.parametrize(
    ("fixture", "runtime", "model_format"),
    [("litert_v1.journal", "litert", "tflite"), ("onnxruntime_v2.journal", "onnxruntime", "onnx")],
)
def test_every_journal_format_still_opens(fixture, runtime, model_format):
    shutil.copy(FIXTURES / fixture, "old.journal")
    with Journal(Path("old.journal")) as journal:
        assert len(journal.samples) == Path("old.journal").read_text().count("\n") - 1
        stored = fitting.fit_journal(journal.header, journal.samples, model_format)
    assert (stored.setup.runtime, "conv+relu" in stored.rules) == (runtime, True)
    assert len(stored.kinds) > 5
