"""One meaning of `fits`, in `predict`, `compare` and the pages, whatever makes a figure doubtful."""

import csv
import itertools
import json
from pathlib import Path

import numpy as np
import pinned
import pytest
from decoders import config, one_billion
from helpers import ONNXRUNTIME_2, PHONE, built, conv, info, node, onnx_file, random_candidate, weights
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import edgemeter
from edgemeter.diagnosis.differing_doubts import worst_ratio
from edgemeter.records.budget import judge_predicted
from edgemeter.records.doubts import Doubt
from edgemeter.records.quantities import TIME, Estimate

PI, NPU, AIR = "pi5-ncnn-4threads", "galaxy-s25-qnn-npu", "m1-llamacpp-gpu"
SEVENTY_BILLION = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
IMAGE = [1, 32, 56, 56]
TIMES = st.floats(0.01, 100)


def codes(found):
    return {doubt.code for doubt in found.doubts}


def after_conv(path, *nodes, shape=IMAGE, **constants):
    first = node("Conv", ["x", "w"], ["t0"], pads=[1] * 4)
    constants |= {"w": weights(32, 32, 3, 3)}
    return onnx_file([first, *nodes], {"x": shape}, [info("y", None)], constants, path, opset=18)


def custom(path, count, shape=IMAGE, **settings):
    names = [*(f"t{i}" for i in range(count)), "y"]
    nodes = (node("Slow", [a], [b], domain="acme", **settings) for a, b in itertools.pairwise(names))
    return after_conv(path, *nodes, shape=shape)


def resize(mode):
    return after_conv(f"{mode}.onnx", node("Resize", ["t0", "", "s"], ["y"], mode=mode), s=np.float32([1, 1, 4, 4]))


def bounded(subject, ms, most_ms):
    return Doubt("untimed_op", "rough", "bounded", subject, ms, ms / 2, most_ms)


@given(TIMES, TIMES, st.floats(1, 3), st.floats(1, 50), st.sampled_from(["bounded", "unbounded", "certain"]))
def test_fits_means_that_the_whole_interval_is_within_the_budget(max_ms, ms, spread, factor, kind):
    doubt = bounded("a", ms, ms * factor) if kind == "bounded" else Doubt("over_ram", "grave", kind)
    high_ms = ms * spread + doubt.rise_ms
    verdict = judge_predicted(TIME, max_ms, Estimate(ms, ms, high_ms), ms, [doubt]).verdict
    assert (verdict == "fits") == (kind == "bounded" and high_ms <= max_ms)
    assert verdict == "over" or kind != "certain"
    assert verdict != "close" or ms <= max_ms < high_ms


@pytest.mark.parametrize("limit", ["--min-tokens-per-s 0.01", "--max-ms 1e9", "--max-mb 1e6"])
def test_more_than_the_devices_ram_is_over_whichever_limit_is_asked_for(cli, limit):
    options = "--weights", "Q4_K_M", "--predictor", AIR, *limit.split(), "--json"
    result = cli("predict", config(**SEVENTY_BILLION, num_key_value_heads=8), *options)
    assert (result.status, result.records[0]["verdict"]) == (3, "over") and "16,384 MB of RAM" in result.err
    assert cli("predict", one_billion(), *options).records[0]["verdict"] == "fits"


def test_a_predictor_from_a_build_knows_its_ram():
    def verdict(side):
        model = onnx_file([node("Relu", ["x"], ["y"])], {"x": [1, 64, side, side]})
        return edgemeter.predict(model, ONNXRUNTIME_2, max_ms=1e12).verdict

    assert (verdict(100), verdict(100_000)) == ("fits", "over")


def test_a_type_of_weights_that_was_never_timed_is_unproven_after_any_prompt():
    for prompt_tokens in (512, 8192):
        options = {"weights": "F16", "prompt_tokens": prompt_tokens, "min_tokens_per_s": 2}
        found = edgemeter.predict(one_billion(), "rk3588-rkllm-npu", **options)
        assert found.verdict == "unproven" and "in generating" in found.verdict_reason
    told = [each for each in found.warnings if "f16 layers" in each]
    assert sorted(each.partition(",")[0] for each in told) == ["in generating", "in reading the prompt"]


def test_a_file_that_the_runtime_cannot_take_is_unproven(cli):
    result = cli("predict", conv("tflite"), "--predictor", PI, "--max-ms", 1000)
    assert result.status == 3 and "neither reads TFLite" in result.err
    assert result.out.splitlines()[0].endswith("with ncnn")
    assert [edgemeter.predict(conv(each), PI, max_ms=1000).verdict for each in ("onnx", "ncnn")] == ["fits"] * 2


def test_a_doubt_with_a_bound_gives_way_to_a_distant_budget():
    model = pinned.graph_of(pinned.mobile, "tflite", side=128)
    found = edgemeter.predict(model, "pixel4-tflite-gpu", precision="int8", max_ms=33)
    assert found.verdict == "fits" and "untimed_precision" in codes(found)
    assert "int8 layers" in found.warnings[0]
    near = edgemeter.predict(model, "pixel4-tflite-gpu", precision="int8", max_ms=1.5 * found.latency_ms)
    assert near.verdict == "unproven"


def test_an_op_that_may_leave_the_npu_widens_the_interval_by_the_cost_of_a_split():
    model = built("tflite", lambda net: net.op("sin", [net.conv(net.input((1, 56, 56, 64)), 64, 3)]))
    near, far = (edgemeter.predict(model, NPU, max_ms=max_ms) for max_ms in (5, 1000))
    assert near.latency_ms < 0.5 and "npu_fallback" in codes(near)
    assert (near.verdict, far.verdict) == ("unproven", "fits")


@pytest.mark.parametrize("device", ["visionfive2-ncnn-4threads", "ryzen-v1605b-ncnn-2threads"])
def test_a_calibration_on_float_models_knows_nothing_of_int8(device):
    paths = [edgemeter.convert(net := random_candidate(seed), f"{net.name}.onnx").output for seed in range(5)]
    rows = (f"{path},{edgemeter.predict(path, device).latency_ms:.5f}\n" for path in paths)
    Path("times.csv").write_text("model,latency_ms\n" + "".join(rows))
    edgemeter.calibrate(None, "times.csv", "new.predictor")
    true_ms = edgemeter.predict(paths[1], device, precision="int8").latency_ms
    found = edgemeter.predict(paths[1], "new.predictor", precision="int8", max_ms=true_ms / 2)
    assert found.verdict in ("unproven", "over") and "untimed_precision" in codes(found)
    assert found.low_ms < true_ms < found.high_ms


@pytest.mark.parametrize(
    ("new", "passes"),
    [
        ({"count": 40}, False),
        ({"count": 2, "shape": [1, 32, 56, 57]}, False),
        ({"count": 2, "steps": 9}, False),
        ({"count": 2}, True),
        ({"count": 1}, True),
    ],
)
def test_more_or_larger_or_other_custom_ops_do_not_pass(cli, new, passes):
    models = custom("base.onnx", 2), custom("new.onnx", **new)
    result = cli("compare", *models, "--predictor", PI, "--max-slower", "10%", "--json")
    (found,) = result.records
    assert (found["passed"], result.status) == (passes, 0 if passes else 3)
    assert passes or (found["verdict"], found["doubts"][0]["code"]) == ("unsure", "unsupported_op")


def test_a_change_that_a_doubt_could_hide_does_not_pass():
    nearest, cubic = resize("nearest"), resize("cubic")
    found = edgemeter.compare(nearest, cubic, PI, max_slower="10%")
    assert found.ratio < 1.1 and not found.passed and "cubic" in found.passed_reason
    assert edgemeter.compare(cubic, cubic, PI, max_slower="10%").passed
    floats, integers = conv("tflite", path="a.tflite"), conv("tflite", precision="int8", path="b.tflite")
    assert not edgemeter.compare(floats, integers, "pixel4-tflite-gpu", max_slower="10%").passed
    assert edgemeter.compare(floats, integers, "pixel4-tflite-1large", max_slower="10%").passed


def test_another_form_of_an_op_is_a_change():
    found = edgemeter.compare(resize("nearest"), resize("linear"), PI)
    assert [each.op for each in found.changes] == ["Resize"] and found.ratio_low < found.ratio < found.ratio_high


@given(st.lists(st.tuples(TIMES, TIMES, st.floats(1, 20)), min_size=1, max_size=4))
def test_the_worst_ratio_is_the_worst_of_every_corner(shared):
    blank = edgemeter.Measurement(model="m", setup=edgemeter.Setup(), latency_ms=1, statistic=None)

    def side(index):
        doubts = tuple(bounded(str(i), each[index], each[index] * each[2]) for i, each in enumerate(shared))
        return replace(blank, latency_ms=1 + sum(each.ms for each in doubts), doubts=doubts)

    def total(index, factors):
        return 1 + sum(each[index] * factor for each, factor in zip(shared, factors, strict=True))

    corners = itertools.product(*((0.5, most) for *_, most in shared))
    assert worst_ratio(side(0), side(1)) == pytest.approx(max(total(1, each) / total(0, each) for each in corners))


def test_a_lopsided_interval_is_a_range(cli):
    row = cli("predict", conv("onnx"), "--predictor", PI, "--predictor", NPU).out.splitlines()[1]
    assert "±" not in row and row.count(" to ") == 2
    options = "--weights", "Q4_K_M", "--predictor", AIR, "--predictor", "m2max-llamacpp-gpu"
    assert cli("predict", one_billion(), *options).out.count("tokens/s") == 2


def test_a_page_and_a_sheet_keep_the_verdicts_and_the_predictors(cli):
    model = conv("onnx", size=(128, 128))
    max_ms = round(edgemeter.predict(model, PHONE).latency_ms / 2, 2)
    result = cli("predict", model, "--predictor", PHONE, "--predictor", NPU, "--max-ms", max_ms, "--json")
    Path("both.json").write_text(result.out)
    assert [each["verdict"] for each in result.records] == ["over", "fits"]
    edgemeter.report("both.json", "page.html", format="html")
    page = Path("page.html").read_text()
    assert page.index("1 of 2 fit") < page.index('class="verdict over"') < page.index('class="verdict fits"')
    assert f"within {max_ms:g} ms" in page and "with QNN on the NPU" in page
    edgemeter.report("both.json", "sheet.csv", format="csv")
    with open("sheet.csv") as file:
        assert {row["predictor"] for row in csv.DictReader(file)} == {PHONE, NPU}


def test_a_saved_result_from_before_doubts_still_makes_a_page(cli):
    (found,) = cli("advise", conv("onnx"), "--predictor", PI, "--max-ms", 0.1, "--json").records
    for record in (found, *found["options"]):
        for key in ("verdict", "verdict_reason", "doubts"):
            record.pop(key, None)
    Path("old.json").write_text(json.dumps(found))
    edgemeter.report("old.json", "page.html", format="html")
    assert found["options"][0]["change"].split()[0] in Path("page.html").read_text()
