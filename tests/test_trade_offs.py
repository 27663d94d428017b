"""The steps between int8 and float, the device that a search aims at, and what it shows."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from weighted import QUICK, pictures, small_cnn, with_weights

import edgemeter
from edgemeter.prepare.running import reference_of
from edgemeter.prepare.skipping import as_places, skipped_nodes

FORMATS = pytest.mark.parametrize("model_format", ["onnx", "tflite"])


def saved(model_format, count=32, **sizes):
    model = with_weights(model_format, lambda net: small_cnn(net, **sizes))
    np.save("samples.npy", pictures(model, count))
    return model, f"out.{model_format}"


def types_in(path):
    """Of the results of ops, and of the weights."""
    nodes = edgemeter.load(path).nodes
    stored = {each.dtype for node in nodes for each in node.inputs if each.constant and each.offset and each.size > 200}
    return {each.dtype.lstrip("u") for node in nodes for each in node.outputs if not each.constant}, stored


@FORMATS
def test_each_step_loses_less_than_int8(model_format):
    model, output = saved(model_format)
    moved = {}
    for kind in ("int8", "int16", "weights"):
        found = edgemeter.quantize(model, output, to=kind, data="samples.npy", task="embedding", **QUICK)
        results, stored = types_in(output)
        assert "int8" in stored and ("int16" in results) == (kind == "int16")
        moved[kind] = 1 - found.check.agreement
    assert results == {"float32"}
    assert max(moved["int16"], moved["weights"]) < moved["int8"] / 2


@FORMATS
@pytest.mark.parametrize("step", ["int16", "dynamic", "weights", "float"])
def test_a_layer_takes_its_own_step(cli, model_format, step):
    model, output = saved(model_format, width=32)
    options = "--to", "int8", "--data", "samples.npy", "--duration", 0.02, "--task", "embedding", "--json", "-o", output
    (plain,) = cli("quantize", model, *options).records
    (found,) = cli(
        "quantize", model, *options, "--step", f"{'Gemm' if model_format == 'onnx' else 'dense'}={step}"
    ).records
    results, stored = types_in(output)
    assert (
        "int8" in results and ("int16" in results) == (step == "int16") and ("float32" in stored) == (step == "float")
    )
    assert found["check"]["agreement"] > plain["check"]["agreement"] - 1e-6
    assert found["trade_offs"][1]["change"] == f"int8, with layers at 1 {step}"


def test_ops_are_named_by_their_places():
    nodes = edgemeter.load(saved("tflite")[0]).nodes
    for seed in range(20):
        places = sorted({1 + each for each in np.random.default_rng(seed).integers(len(nodes), size=5).tolist()})
        assert skipped_nodes("m", nodes, [as_places(places)]) == [nodes[each - 1] for each in places]
    assert as_places([9, 3, 4, 5]) == "@3-5,9"


@FORMATS
def test_each_points_command_writes_that_point(cli, model_format):
    model, output = saved(model_format)
    options = "--data", "samples.npy", "--task", "embedding", "--duration", 0.02, "-o", output
    options += "--predictor", "pixel4-tflite-1large"  # where int8 is the fastest form, so that mixes are worth a try
    (found,) = cli("quantize", model, "--to", "int8", "--min-agreement", 0.99999, "--json", *options).records
    original, *points = found["trade_offs"]
    assert (original["change"], original["bytes"]) == ("float", Path(model).stat().st_size)
    assert any("with layers at" in each["change"] for each in points)
    for point in points[:3]:
        (again,) = cli(*shlex.split(point["command"])[1:], "--duration", 0.02, "--json").records
        assert (again["bytes_after"], again["check"]["agreement"]) == (point["bytes"], point["agreement"])


def test_a_refusal_shows_the_trade_off_and_draws_it(cli):
    model, output = saved("tflite")
    options = "--to", "int8", "--data", "samples.npy", "--task", "embedding", "--duration", 0.02, "-o", output
    result = cli("quantize", model, *options, "--min-agreement", 1, "--plot", "plot.html")
    assert result.status == 1 and "no quantized form is sure" in result.err and not Path(output).exists()
    assert "90% interval" in result.out and "--to weights" in result.out
    page = Path("plot.html").read_text()
    assert page.count("<svg") == 2 and "No form" in page and "--to weights" in page


@pytest.mark.parametrize(
    ("target", "kinds"),
    [({"predictor": "pixel4-tflite-1large"}, {"dynamic"}), ({"on": "stm32n6"}, {"int16"})],
)
def test_the_target_gives_the_times_and_chooses_the_steps(target, kinds, monkeypatch):
    monkeypatch.setattr("edgemeter.jobs.quantizing.measure_request", None)
    model, output = saved("tflite", count=8, width=48, side=48)
    found = edgemeter.quantize(model, output, data="samples.npy", task="embedding", min_agreement=0.9, **target)
    before, after = (edgemeter.predict(each, found.predictor).latency_ms for each in (model, output))
    assert (found.latency_before_ms, found.latency_after_ms) == pytest.approx((before, after))
    assert {each.change for each in found.trade_offs} == {"float", "int8", *kinds}


def test_a_form_that_agrees_but_is_no_faster_is_refused(monkeypatch):
    def as_slow(self, graphs, rough):
        return [10.0] + [9.0] * (len(graphs) - 1)

    monkeypatch.setattr("edgemeter.jobs.quantizing._Measured._latencies", as_slow)
    model, output = saved("onnx")
    with pytest.raises(edgemeter.NoGain, match=r"int8 agrees, but is 1\.11 times as fast") as refusal:
        edgemeter.quantize(model, output, data="samples.npy", task="embedding", min_agreement=0.9)
    assert not Path(output).exists() and "--to int8" in refusal.value.trade_offs[1].command


def test_progress_only_goes_forward_and_nothing_is_observed_twice(monkeypatch):
    from edgemeter.prepare.tflite.float_model import TfliteFloatModel

    calls, shares, runs = [], [], TfliteFloatModel.runs
    monkeypatch.setattr(TfliteFloatModel, "runs", lambda *given: (calls.append(1), runs(*given))[1])
    model, output = saved("tflite")
    with pytest.raises(edgemeter.NoGain):
        edgemeter.quantize(
            model, output, data="samples.npy", task="embedding", min_agreement=1, on_progress=shares.append, **QUICK
        )
    assert len(calls) == 1 and len(shares) > 8 and shares == sorted(shares) and shares[-1] <= 1


@pytest.fixture
def labelled():
    """A folder of samples, and labels of which every third held-out one is wrong."""
    model = with_weights("onnx", small_cnn)
    samples = pictures(model, 12)
    Path("data").mkdir()
    for index, sample in enumerate(samples):
        np.save(f"data/s {index:02}.npy", sample)
    results = reference_of(edgemeter.load(model), [[each] for each in samples]).results
    return model, [(int(each[0].argmax()) + 5 * (index % 6 == 1)) % 10 for index, each in enumerate(results)]


@pytest.mark.parametrize(
    "written",
    [
        lambda labels: "".join(f"{each}\n" for each in labels),
        lambda labels: "".join(f"{each:.18e}\n" for each in labels),
        lambda labels: "label,file,note\n" + "".join(f"{each},s {i:02}.npy,ok\n" for i, each in enumerate(labels)),
        lambda labels: "\ufeffLabels of 2024\r\n\r\nlabel\r\n" + "".join(f"{each}\r\n" for each in labels),
        lambda labels: "".join(f"s {i:02}.npy {each}\n" for i, each in list(enumerate(labels))[::-1]),
        lambda labels: "file;class\n" + "".join(f'"C:\\data\\s {i:02}.npy";{each};\n' for i, each in enumerate(labels)),
        lambda labels: "".join(f"s {i:02},{each}.0\n" for i, each in enumerate([*labels, 3])),
    ],
)
def test_labels_give_the_accuracy_before_and_after(cli, labelled, written):
    model, labels = labelled
    Path("data/labels.txt").write_text(written(labels), "utf-8")
    options = "--to", "weights", "--data", "data", "--labels", "data/labels.txt", "--duration", 0.02, "-o", "out.onnx"
    assert "66.7% (34.7 to 88.3) -> 66.7% (34.7 to 88.3), on 6 labelled" in cli("quantize", model, *options).out


def test_labels_may_be_an_array_among_the_samples(labelled):
    model, labels = labelled
    np.save("data/labels.npy", labels)
    for given in ("data/labels.npy", labels):
        found = edgemeter.quantize(model, "out.onnx", to="weights", data="data", labels=given, **QUICK)
        assert found.accuracy_before.value == found.trade_offs[0].accuracy.value == pytest.approx(4 / 6)
        Path("data/labels.npy").unlink(missing_ok=True)


def test_labels_that_are_one_off_draw_a_warning(labelled):
    model, labels = labelled
    found = edgemeter.quantize(
        model, "out.onnx", to="weights", data="data", labels=np.abs(np.array(labels) - 1), **QUICK
    )
    assert any("one above the label" in each for each in found.warnings)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1\n2\n", "2 labels for 12 samples"),
        ("1\ncat\n", "line 2, 'cat', is not like the others"),
        ("cat\ndog\n", "no class numbers"),
        ("10\n" * 12, "has no class 10"),
        ("s 00.npy 1\n", "no label for s 01.npy"),
        ("s 00.npy 1\ns 00.npy 2\n", "different labels for s 00.npy"),
    ],
)
def test_bad_labels(cli, labelled, text, words):
    Path("labels.txt").write_text(text)
    error = cli(
        "quantize", labelled[0], "--to", "int8", "--data", "data", "--labels", "labels.txt", "-o", "out.onnx"
    ).error
    assert words in error and "labels.txt" in error


@pytest.mark.parametrize(
    "options",
    [
        "--to int8 --step conv=int8",
        "--to dynamic --step conv=int16",
        "--to int8 --step conv",
        "--to int8 --labels labels.txt",
        "--to int8 --plot plot.png",
        "--to int8 --on pi5 --predictor pixel4-tflite-1large",
        "--to int8 --on pi5 --device adb://phone",
    ],
)
def test_wrong_options(cli, options):
    model, output = saved("onnx")
    assert cli("quantize", model, *options.split(), "-o", output).status == 2
