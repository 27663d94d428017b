"""A job of several models."""

import numpy as np
import pytest
from decoders import one_billion
from helpers import LITERT, conv, node, onnx_file, weights, with_custom_op
from speech import whisper_config

import edgemeter
from edgemeter import Step

PI = "pi4-ncnn-4threads"


@pytest.fixture
def pair():
    return conv("onnx", size=(96, 96), path="detector.onnx"), conv("onnx", size=(32, 32), path="classifier.onnx")


def text_model(path="text.onnx"):
    product = node("MatMul", ["x", "w"], ["y"])
    return onnx_file([product], {"x": [1, "sequence", 256]}, constants={"w": weights(256, 256)}, path=path)


def test_the_total_counts_each_call(pair):
    first, second = (edgemeter.predict(each, PI) for each in pair)
    found = edgemeter.predict(pair, PI, pipeline=True, calls=[1, 3])
    assert [(step.name, step.calls) for step in found.steps] == [(pair[0], 1), (pair[1], 3)]
    assert [step.latency_ms for step in found.steps] == pytest.approx([first.latency_ms, 3 * second.latency_ms])
    assert found.latency_ms == pytest.approx(first.latency_ms + 3 * second.latency_ms)
    assert found.memory_mb == pytest.approx(first.memory_mb + second.memory_mb)
    above = first.high_ms - first.latency_ms, 3 * (second.high_ms - second.latency_ms)
    assert np.hypot(*above) < found.high_ms - found.latency_ms < sum(above)


def test_a_pipeline_of_one_is_that_model(pair):
    alone, found = edgemeter.predict(pair[0], PI), edgemeter.predict(pair[:1], PI, pipeline=True)
    keys = "latency_ms", "low_ms", "high_ms", "memory_mb"
    assert [getattr(found, key) for key in keys] == pytest.approx([getattr(alone, key) for key in keys])


def test_a_detector_and_its_crops_miss_a_budget_that_each_fits(cli, pair):
    alone = [edgemeter.predict(each, PI) for each in pair]
    command = "predict", *pair, "--predictor", PI, "--max-ms", 1.01 * alone[0].high_ms
    assert cli(*command).status == 0
    result = cli(*command, "--pipeline", "--calls", "1,60")
    assert result.status == 3
    assert "over" in "".join(result.out.splitlines()[:2])
    (record,) = cli(*command, "--pipeline", "--calls", "1,60", "--json").records
    assert record["verdict"] == "over"
    assert [(step["name"], step["calls"]) for step in record["steps"]] == [(pair[0], 1), (pair[1], 60)]


def test_a_step_has_its_own_sizes(cli):
    model = text_model()
    sizes = "--dim", "sequence=8", "--dim", "2:sequence=200"
    (record,) = cli("predict", model, model, "--pipeline", *sizes, "--predictor", PI, "--json").records
    expected = [edgemeter.predict(model, PI, dims={"sequence": size}).latency_ms for size in (8, 200)]
    assert [step["latency_ms"] for step in record["steps"]] == pytest.approx(expected)
    assert [step["name"] for step in record["steps"]] == ["text.onnx (1)", "text.onnx (2)"]
    steps = [Step(model, dims={"sequence": 8}), Step(model, input_shapes={"x": (1, 200, 256)})]
    assert edgemeter.predict(steps, PI, pipeline=True).latency_ms == pytest.approx(sum(expected))


def test_a_shared_size_is_for_the_steps_that_have_it(cli, pair):
    result = cli("predict", pair[0], text_model(), "--pipeline", "--dim", "sequence=8", "--predictor", PI, "--json")
    assert result.status == 0 and len(result.records[0]["steps"]) == 2


@pytest.mark.parametrize("writer", [whisper_config, one_billion])
def test_a_shared_size_leaves_a_reply_whole(writer):
    model = writer()
    found = edgemeter.predict([model, text_model()], PI, pipeline=True, dims={"sequence": 8})
    assert found.steps[0].latency_ms == pytest.approx(edgemeter.predict(model, PI).latency_ms)


def test_a_step_has_its_own_unit(cli, pair):
    units = "--unit", "1:gpu", "--unit", "2:cpu"
    records = cli("predict", *pair, "--pipeline", "--on", "galaxy-s23", *units, "--json").records
    first, second = records[0]["steps"]
    assert "gpu" in first["unit"] and "gpu" not in second["unit"]
    for model, step in zip(pair, (first, second), strict=True):
        assert step["latency_ms"] == pytest.approx(edgemeter.predict(model, step["unit"]).latency_ms)


def test_on_a_device_each_step_may_take_its_best_unit(pair):
    found = edgemeter.predict(pair, on="galaxy-s23", pipeline=True)
    best = [edgemeter.predict(model, on="galaxy-s23")[0].latency_ms for model in pair]
    assert min(each.latency_ms for each in found) <= sum(best) * (1 + 1e-9)


def test_an_unknown_op_in_one_step_leaves_the_whole_unproven(pair):
    odd = with_custom_op()
    found = edgemeter.predict([pair[0], odd], "pi4-tflite-4threads", pipeline=True, max_ms=1e6)
    assert (found.verdict, found.lower_bound) == ("unproven", True)


def test_steps_that_fit_in_ram_alone_may_not_together():
    model, asked = one_billion(), {"on": "pi4", "weights": "Q8_0", "max_ms": 1e9}
    assert edgemeter.predict(model, **asked)[0].verdict == "fits"
    whole = edgemeter.predict([model] * 12, pipeline=True, **asked)[0]
    assert whole.verdict == "over" and "over_ram" in [doubt.code for doubt in whole.doubts]


def test_measure(cli, pair):
    result = cli(
        "measure", *pair, "--pipeline", "--calls", "1,4", "--duration", "0.02", "--max-ms", "1e-3", "-o", "m.json"
    )
    assert result.status == 3
    (found,) = edgemeter.Measurement.load("m.json")
    assert found.verdict == "over"
    assert [step.calls for step in found.steps] == [1, 4]
    assert found.latency_ms == pytest.approx(sum(step.latency_ms for step in found.steps))
    assert found.macs == edgemeter.inspect(pair[0]).macs + 4 * edgemeter.inspect(pair[1]).macs


def test_measured_steps_may_be_of_two_runtimes_and_have_their_own_inputs():
    steps = [Step(conv("tflite"), unit="none"), Step(text_model(), 2, inputs={"x": weights(1, 5, 256)})]
    found = edgemeter.measure(steps, pipeline=True, duration=0.02)
    assert found.steps[0].unit == "none"
    assert found.macs == edgemeter.inspect("model.tflite").macs + 2 * 5 * 256 * 256


def test_a_pipeline_is_never_written_over_a_step(cli, pair):
    assert "input" in cli("measure", *pair, "--pipeline", "-o", pair[1]).error
    assert edgemeter.inspect(pair[1]).ops == 1


def test_compare(cli, pair):
    wider = conv("onnx", channels=64, path="wider.onnx")
    base, new = (edgemeter.predict([pair[0], each], PI, pipeline=True, calls=[1, 5]) for each in (pair[1], wider))
    sides = ",".join(pair), f"{pair[0]},{wider}"
    result = cli("compare", *sides, "--pipeline", "--calls", "1,5", "--predictor", PI, "--max-slower", "10%", "--json")
    assert result.status == 3
    assert result.records[0]["ratio"] == pytest.approx(new.latency_ms / base.latency_ms)
    measured = edgemeter.compare(pair, [pair[0], wider], pipeline=True, device="local", duration=0.02)
    assert measured.ratio > 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--calls 1,2", "--pipeline"),
        ("--unit 1:npu", "--pipeline"),
        ("--pipeline --calls 1,2,3", "3 counts for 2 models"),
        ("--pipeline --calls 1,0", "--calls"),
        ("--pipeline --dim 3:side=8", "no step 3"),
        ("--pipeline --dim batch=1,2", "not swept"),
        ("--pipeline --unit 1:npu", "--on"),
        ("--pipeline --unit npu", "--unit"),
        ("--pipeline --min-tokens-per-s 5", "--max-ms"),
        ("--pipeline missing.onnx", "missing.onnx"),
    ],
)
def test_refusals(cli, pair, arguments, words):
    assert words in cli("predict", *pair, "--predictor", LITERT, *arguments.split()).error


@pytest.mark.parametrize(
    ("budget", "words"),
    [({"max_ms": -1}, "not a budget"), ({"min_fps": 0}, "not a budget"), ({"percentile": 50}, "no limit")],
)
def test_a_measured_pipelines_budget_is_checked(pair, budget, words):
    with pytest.raises(edgemeter.EdgemeterError, match=words):
        edgemeter.measure(list(pair), pipeline=True, duration=0.02, **budget)
