"""`fit` and `calibrate`, on made-up devices whose true costs are known."""

import json
import math
import os
import random
from pathlib import Path

import pytest
from helpers import FIXTURES, LITERT, PHONE, built, conv, random_net, with_custom_op

import edgemeter
from edgemeter.formats.nn_meter.exporting import to_ir
from edgemeter.predictor.catalogue import SHIPPED


@pytest.fixture(scope="module")
def networks():
    return {f"net_{seed}": to_ir(random_net(seed))[0] for seed in range(150)}


def lines(path, networks, latency, key="latency_ms"):
    rows = ({"id": name, "graph": ir, key: latency(ir)} for name, ir in networks.items())
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def part(networks, start, stop):
    return dict(list(networks.items())[start:stop])


def board(ir):
    """Half a millisecond to start, 20 µs an op with weights, and depthwise multiply-adds at five times the price."""
    ms = 0.5
    for node in (each["attr"] for each in ir.values()):
        if shape := node["attr"].get("weight_shape"):
            macs = math.prod(shape) * math.prod(node["output_shape"][0][:3])
            ms += 0.02 + macs * (5e-7 if node["type"] == "DepthwiseConv2dNative" else 1e-7)
    return ms


@pytest.fixture(scope="module")
def phone():
    return edgemeter.Predictor.load(PHONE)


def test_fit_learns_a_device(cli, networks):
    table = lines("train.jsonl", part(networks, 0, 100), board)
    result = cli("fit", table, "-o", "b.predictor", "--setup", "device=My board", "--setup", "cpus=4,5", "--json")
    (record,) = result.records
    assert (result.status, record["predictor"], record["validation"]["count"]) == (0, "b.predictor", 100)
    assert (record["setup"]["device"], record["setup"]["cpus"], record["setup"]["abi"]) == ("My board", [4, 5], None)
    found = edgemeter.evaluate("b.predictor", lines("test.jsonl", part(networks, 100, 150), board))
    assert found.within_5 >= 0.95 and found.covered >= 0.85

    fitted = edgemeter.Predictor.load("b.predictor")
    familiar = fitted.predict(networks["net_120"])
    strange = fitted.predict(built("onnx", lambda net: net.op("softmax", [net.dense(net.input((64, 512)), 512)])))
    assert strange.high_ms / strange.latency_ms > 1.2 * familiar.high_ms / familiar.latency_ms
    assert not strange.unsupported and any("unlike the networks" in each for each in strange.warnings)


def test_validation_is_not_fooled_by_repeats(networks):
    draw = random.Random(0)
    noise = {name: math.exp(draw.gauss(0, 0.5)) for name in part(networks, 0, 12)}
    rows = [{"id": name, "graph": networks[name], "ms": board(networks[name]) * k} for name, k in noise.items()] * 20
    Path("t.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert edgemeter.fit("t.jsonl").validation.within_10 < 0.5


def test_fit_refuses_too_little(cli, networks, examples):
    assert (
        "use `edgemeter calibrate --predictor" in cli("fit", lines("t", part(networks, 0, 5), board), "-o", "p").error
    )
    assert "no latency" in cli("fit", examples["onnx"], "-o", "p").error
    assert not os.path.exists("p")


def test_a_constant_factor_gets_one_factor(cli, networks, phone):
    draw = random.Random(1)
    table = lines("t.jsonl", part(networks, 0, 12), lambda ir: phone.predict(ir).latency_ms * draw.gauss(0.6, 0.006))
    (record,) = cli("calibrate", "--predictor", PHONE, table, "-o", "c.predictor", "--json").records
    done = record["calibration"]
    assert (done["freedom"], done["count"], done["source"]) == ("one factor", 12, PHONE)
    assert (done["before"]["within_10"], record["validation"]["within_10"]) == (0, 1)
    assert (record["setup"]["abi"], record["notes"]) == (None, [])
    before, after = (edgemeter.predict(networks["net_99"], name) for name in (phone, "c.predictor"))
    assert after.latency_ms == pytest.approx(0.6 * before.latency_ms, rel=0.01)


@pytest.mark.parametrize("source", [PHONE, LITERT])
def test_more_measurements_earn_more_freedom(networks, source):
    few, many = (edgemeter.calibrate(source, lines("t", part(networks, 0, count), board)) for count in (3, 40))
    assert (few.calibration.freedom == "one factor") and many.calibration.freedom in ("moderate", "wide", "free")
    table = lines("test", part(networks, 100, 150), board)
    rough, close = edgemeter.evaluate(few, table), edgemeter.evaluate(many, table)
    assert rough.within_10 < 0.8 < 0.9 <= close.within_10
    assert many.validation.within_10 == pytest.approx(close.within_10, abs=0.15)


def test_one_measurement(cli, networks):
    result = cli("calibrate", "--predictor", PHONE, lines("t", part(networks, 0, 1), lambda _: 5.0), "-o", "c")
    assert "measure more models" in result.err and "not validated" in result.out
    found = edgemeter.predict(networks["net_0"], "c")
    assert found.latency_ms == pytest.approx(5, rel=1e-3) and found.high_ms > 7


def test_too_many_measurements(cli, networks):
    table = lines("t", dict.fromkeys(range(201), networks["net_0"]), board)
    assert "edgemeter fit" in cli("calibrate", "--predictor", PHONE, table, "-o", "c").error


def test_calibrating_live_records_the_setup(examples):
    found = edgemeter.calibrate(PHONE, [examples["tflite"], conv("tflite")], duration=0.2)
    assert (found.setup.runtime, found.setup.cpus, found.calibration.count) == ("litert", None, 2)
    assert found.yardstick_ms > 0


def test_setups_are_never_pooled(examples):
    def taken(threads):
        setup = edgemeter.Setup(threads=threads)
        return edgemeter.Measurement(model=str(examples["onnx"]), setup=setup, latency_ms=1.0, statistic=None)

    with pytest.raises(edgemeter.EdgemeterError, match="threads: 1 against 2"):
        edgemeter.calibrate(PHONE, [taken(1), taken(2)])


def test_bad_rows_are_named_and_the_rest_used(cli):
    Path("t.csv").write_text(f"model,latency_ms\n{conv('tflite')},2\n{with_custom_op()},9\nabsent.onnx,1\n")
    result = cli("calibrate", "--predictor", PHONE, "t.csv", "-o", "c", "--json")
    custom, absent, record = result.records
    assert (result.status, record["calibration"]["count"], absent["model"]) == (1, 1, "absent.onnx")
    assert "MyDecoder" in custom["error"]
    with pytest.raises(edgemeter.EdgemeterError, match="MyDecoder"):
        edgemeter.calibrate(PHONE, "t.csv")


def test_no_input_is_overwritten(cli):
    Path("t.csv").write_text(f"model,latency_ms\n{conv('tflite')},2\n")
    Path("p.predictor").write_bytes(LITERT.read_bytes())
    for output in ("t.csv", "model.tflite", "p.predictor"):
        before = Path(output).read_bytes()
        assert cli("calibrate", "--predictor", "p.predictor", "t.csv", "-o", output).status == 2
        assert Path(output).read_bytes() == before


def test_ids_columns_and_gaps(cli, networks):
    models = lines("m.jsonl", part(networks, 0, 4), lambda ir: None, key="gpu")
    Path("t.csv").write_text("id;cpu;gpu\nnet_2;1,5;\nnet_0;2,5;4\nnet_9;1;\n")
    assert "--models" in cli("evaluate", "--predictor", PHONE, "t.csv", "--column", "gpu").error
    found = edgemeter.evaluate(PHONE, "t.csv", column="cpu", models_file=models)
    assert [(row.model, row.measured_ms) for row in found.models] == [("net_0", 2.5), ("net_2", 1.5)]
    assert [failure.model for failure in found.failures] == ["net_9"]
    Path("two").write_text(json.dumps({"id": 1, "graph": networks["net_0"], "cpu": 1, PHONE: 3}))
    assert "--column with one of: cpu" in cli("fit", "two", "-o", "p").error
    assert edgemeter.evaluate(PHONE, "two").models[0].measured_ms == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_predict_takes_json_lines_as_many_models(cli, networks, encoding):
    first, second = Path(lines("m", part(networks, 0, 2), board)).read_text().splitlines()
    Path("m").write_bytes(f'\r\n{first}\r\n{second[:50]}\r\n\r\n{{"id": "empty"}}\r\n{second}'.encode(encoding))
    result = cli("predict", "m", "--predictor", PHONE, "--json")
    assert [(each["model"], "error" in each) for each in result.records] == [
        ("net_0", False),
        ("m", True),
        ("empty", True),
        ("net_1", False),
    ]
    assert result.status == 1 and "line 3" in result.records[1]["error"]
    assert result.err.count("AArch64") == 1


def test_the_shipped_predictors(cli, examples):
    found = {each["name"]: each for each in cli("predictors", "--json").records if "-" not in each["name"]}
    assert set(found) == {
        *(PHONE, f"{PHONE}_arm64", "adreno640gpu_tflite21", "adreno630gpu_tflite21", "myriadvpu_openvino2019r2")
    }
    for name, record in found.items():
        assert (SHIPPED / f"{name}.predictor").stat().st_size < 2_000_000
        assert "MIT" in record["credit"] and record["validation"]["count"] and record["setup"]["runtime"]
    slow, fast = (edgemeter.predict(examples["onnx"], name) for name in (PHONE, f"{PHONE}_arm64"))
    assert "not built for AArch64" in slow.warnings[0] and not any("AArch64" in each for each in fast.warnings)
    assert 1.4 < slow.latency_ms / fast.latency_ms < 1.7


def test_a_model_outside_the_data_is_told_so(phone):
    def told(model):
        return [each.message for each in phone.predict(model).doubts if each.ms or each.kind != "bounded"]

    assert not told(conv("tflite"))
    assert "int8" in told(conv("tflite", precision="int8"))[0]
    assert "MyDecoder" in told(with_custom_op())[0]
    assert "tanh" in told(built("tflite", lambda net: net.op("tanh", [net.conv(net.input((1, 64, 64, 4)), 8)])))[0]


def test_a_stored_fitted_and_calibrated_predictor_keeps_its_answers(examples):
    found = edgemeter.predict(examples["tflite"], FIXTURES / "calibrated_v1.predictor")
    expected = json.loads((FIXTURES / "answers.json").read_text())["calibrated"]
    assert [found.low_ms, found.latency_ms, found.high_ms] == pytest.approx(expected)
