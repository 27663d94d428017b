import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import FIXTURES, LITERT, ONNXRUNTIME, built, conv, edit_tflite, make_custom, with_custom_op

import edgemeter
from edgemeter.jobs import predicting


def test_the_answer(cli, examples):
    (record,) = cli("predict", examples["tflite"], "--predictor", LITERT, "--json").records
    assert record["low_ms"] < record["latency_ms"] < record["high_ms"]
    assert sum(kernel["latency_ms"] for kernel in record["kernels"]) == pytest.approx(record["latency_ms"])
    assert (record["predictor"], record["setup"]["runtime"], record["unsupported"]) == (
        "litert_v1",
        "litert",
        [],
    )
    assert [record["kernels"][0][key] for key in ("name", "op")] == ["conv_0", "CONV_2D"]


def test_stored_predictors_keep_their_answers(examples, predictors):
    expected = json.loads((FIXTURES / "answers.json").read_text())
    for model_format, predictor in predictors.items():
        found = predictor.predict(examples[model_format])
        assert [found.low_ms, found.latency_ms, found.high_ms] == pytest.approx(expected[model_format], rel=1e-6)


@pytest.mark.parametrize("name", ["onnxruntime_v2", "litert_v3"])
def test_later_stored_predictors_keep_their_answers(examples, name):
    predictor = edgemeter.Predictor.load(FIXTURES / f"{name}.predictor")
    found = predictor.predict(examples[predictor._stored.model_format])
    expected = json.loads((FIXTURES / "answers.json").read_text())[name]
    assert [found.low_ms, found.latency_ms, found.high_ms, found.memory_mb] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("model_format", ["tflite", "onnx"])
def test_batch_width_groups_and_dtype_all_count(predictors, model_format):
    def ms(**shape):
        return predictors[model_format].predict(conv(model_format, **shape)).latency_ms

    base = ms()
    assert 5 < ms(batch=8) / base < 13
    assert 2.5 < ms(size=(32, 128)) / base < 6
    assert ms(groups=2) < 0.9 * base
    assert len({base, ms(precision="int8"), ms(precision="uint8"), ms(precision="dynamic")}) == 4


def test_an_unpriced_op_makes_a_lower_bound(cli):
    arguments = ("predict", with_custom_op(), "--predictor", LITERT)
    assert "plus the unknown time of MyDecoder" in cli(*arguments).out
    (partial,) = cli(*arguments, "--json").records
    (whole,) = cli(*arguments, "--json", "--op-cost", "mydecoder=2.5").records
    assert (partial["unsupported"], partial["lower_bound"], whole["unsupported"]) == (["MyDecoder"], True, [])
    assert whole["latency_ms"] == pytest.approx(partial["latency_ms"] + 2.5)
    assert cli(*arguments, "--max-ms", "100").status == 3
    assert cli(*arguments, "--max-ms", "100", "--op-cost", "MyDecoder=2.5").status == 0
    assert cli(*arguments, "--max-ms", "2", "--op-cost", "MyDecoder=2.5").status == 3
    assert "no op matches" in cli(*arguments, "--op-cost", "Typo=1").err


def test_a_given_cost_replaces_a_cost_model(predictors):
    found = predictors["tflite"].predict(conv("tflite"), op_costs={"CONV_2D": 7})
    assert found.latency_ms == pytest.approx(7, abs=0.1)


def test_nothing_priced_is_an_error(cli):
    path = edit_tflite(conv("tflite"), lambda model: make_custom(model, 0, "edgetpu-custom-op"))
    assert "no estimate for edgetpu-custom-op" in cli("predict", path, "--predictor", LITERT).error
    assert "no estimate for edgetpu-custom-op" in cli("predict", path).error  # and nothing is built for it


def test_outside_the_trained_range(predictors):
    usual, huge = (predictors["tflite"].predict(conv("tflite", size=(n, n))) for n in (16, 4000))
    assert not usual.warnings
    assert "sizes that the predictor never timed" in huge.warnings[0]
    assert huge.high_ms / huge.latency_ms > usual.high_ms / usual.latency_ms


def test_an_op_that_was_never_timed_is_named(predictors):
    found = predictors["tflite"].predict(built("tflite", lambda net: net.op("cos", [net.input((300, 300))])))
    assert "cos layers, which the predictor never timed" in found.warnings[0]


def test_side_by_side(cli, examples):
    arguments = ("predict", *examples.values(), "--predictor", LITERT, "--predictor", ONNXRUNTIME)
    result = cli(*arguments)
    assert result.out.splitlines()[0].split() == ["model", "litert_v1", "onnxruntime_v1"]
    assert "estimate for the converted model" in result.err
    assert [record["predictor"] for record in cli(*arguments, "--json").records] == [
        "litert_v1",
        "onnxruntime_v1",
    ] * 2


def test_predict_many_keeps_the_order(examples, predictors):
    models = [examples["tflite"], edgemeter.load(conv("tflite"))]
    assert list(predictors["tflite"].predict_many(models)) == [predictors["tflite"].predict(each) for each in models]


def test_stored_predictors_go_by_name(cli, examples):
    shipped = cli("predictors", "--json").records
    Path("home/predictors").mkdir(parents=True)
    shutil.copy(LITERT, "home/predictors/board.predictor")
    record, *rest = cli("predictors", "--json").records
    assert rest == shipped
    assert (record["name"], record["setup"]["runtime"]) == ("board", "litert")
    assert record["validation"]["count"] > 0
    assert edgemeter.predictors()[0].name == "board"
    assert edgemeter.predict(examples["tflite"], "board").predictor == "board"
    assert "Did you mean board?" in cli("predict", examples["tflite"], "--predictor", "bord").error


def test_first_use_builds_once_and_says_so(cli, examples, monkeypatch):
    monkeypatch.setattr(predicting, "FIRST_USE_BUDGET", "10s")
    first = cli("predict", examples["onnx"], "--json")
    assert "one is being built" in first.err
    assert first.records[0]["predictor"] == "local-onnxruntime"
    second = cli("predict", examples["onnx"], "--json")
    assert (second.err.count("built"), second.records) == (0, first.records)


def test_predicting_imports_no_runtime_and_no_fitter(examples):
    script = "import sys, edgemeter; edgemeter.predict(*sys.argv[1:]); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, examples["tflite"], LITERT], capture_output=True, text=True)
    loaded = {name.split(".")[0] for name in done.stdout.split()}
    assert "numpy" in loaded
    assert not loaded & {"ai_edge_litert", "onnxruntime", "onnx", "scipy", "lightgbm", "subprocess"}


def test_names_stay_text(cli):
    def rename(model):
        model.subgraphs[0].tensors[-1].name = "[bold]\x1b[2Jx\ny"

    out = cli("predict", edit_tflite(conv("tflite"), rename), "--predictor", LITERT).out
    assert r"[bold]\x1b[2Jx y" in out


def test_one_network_costs_about_the_same_from_either_format(examples, predictors):
    for predictor in predictors.values():
        first, second = (predictor.predict(path).latency_ms for path in examples.values())
        assert first == pytest.approx(second, rel=0.05)


def test_several_models_end_in_a_ranking_against_the_budget(cli):
    for name, size in (("large", 400), ("small", 8)):
        net = edgemeter.Network()
        net.conv(net.input(size, size, 64), 64, 3)
        edgemeter.convert(net, f"{name}.tflite")
    result = cli("predict", "large.tflite", "small.tflite", "--predictor", LITERT, "--max-ms", 10)
    title, first, second = result.out.splitlines()[-3:]
    assert (result.status, title) == (3, "Fastest first")
    assert (first.split()[0], first.split()[-1]) == ("small.tflite", "fits")
    assert second.endswith("over 10 ms")


@pytest.mark.parametrize("model_format", ["tflite", "onnx"])
def test_branches_are_predicted_by_a_built_predictor(predictors, model_format):
    def build(net):
        x = net.input(net.image(16, (28, 28)))
        net.concat([net.conv(x, 24), net.conv(x, 40, 3)], net.channel_axis)

    found = predictors[model_format].predict(built(model_format, build))
    assert not found.unsupported
    assert [kernel.latency_ms > 0 for kernel in found.kernels if kernel.op.lower().startswith("concat")] == [True]
