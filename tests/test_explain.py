import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import PHONE, SHARED, conv, needs_shared, node, onnx_file, random_net, weights, with_custom_op
from msgspec.structs import replace
from replays import ARMNN, PROFILE, RUN, benchmark_model, sysfs

import edgemeter
from edgemeter import Measurement, Setup
from edgemeter.formats.nn_meter.exporting import to_ir
from edgemeter.records.results.measurement import Layer
from edgemeter.reports import terminal

CASES = SHARED.parent / "cases"
HERE = Setup(
    device="local", device_abi="aarch64", cpu="A", abi="aarch64", runtime="litert", delegate="xnnpack", threads=1
)


def taken(ms, setup=None, **fields):
    fields = {"model": "m.tflite", "statistic": "median", "sha256": "0", "mean_ms": ms} | fields
    return Measurement(setup=replace(HERE, **(setup or {})), latency_ms=ms, **fields)


def causes(*sides, **options):
    return [each.cause for each in edgemeter.explain(*sides, **options).findings]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"threads": 4}, "threads"),
        ({"delegate": "none"}, "delegate"),
        ({"cpus": (0,)}, "affinity"),
        ({"frequency_khz": 600000}, "frequency"),
        ({"abi": "arm32"}, "abi"),
        ({"runtime": "openvino"}, "runtime"),
        ({"cpu": "B"}, "constant_factor"),
    ],
)
def test_one_difference_gets_the_gap(change, cause):
    found = edgemeter.explain(taken(10), taken(15, change))
    (finding,) = found.findings
    assert (found.ratio, finding.cause, finding.ms, finding.certainty) == (1.5, cause, 5, "shown")
    assert "`edgemeter " in finding.advice
    assert causes(taken(10), taken(10.2, change)) == ["noise"]


def test_several_differences_are_only_suspected():
    found = edgemeter.explain(taken(10), taken(20, {"threads": 2, "delegate": "none"}))
    assert {(each.cause, each.certainty, each.ms) for each in found.findings} == {
        ("threads", "suspected", None),
        ("delegate", "suspected", None),
    }
    assert found.unknown["a"] == ("runtime_version", "governor")


def test_drift_is_noise_but_a_gap_without_it_is_not():
    assert causes(taken(10, yardstick_ms=0.1), taken(12.5, yardstick_ms=0.125)) == ["noise"]
    assert causes(taken(10, yardstick_ms=0.1), taken(12.5, yardstick_ms=0.1)) == ["contention"]


def test_contention_shows_even_when_the_steady_state_holds():
    assert causes(taken(1, waiting_share=0.01), taken(1, mean_ms=2, waiting_share=0.5)) == ["contention", "noise"]


def test_a_tools_mean_is_compared_with_a_mean():
    ours = taken(10, samples_ms=(10, 10, 16), burst_lengths=(1, 1, 1))
    found = edgemeter.explain(ours, taken(12, statistic="the tool's mean"))
    assert (found.ratio, found.a.statistic) == (1, "mean after warm-up")


def test_throttling():
    (finding,) = edgemeter.explain(taken(10, samples_ms=(10,) * 10 + (11.5,) * 10)).findings
    assert (finding.cause, finding.certainty, finding.ms) == ("throttling", "suspected", 1.5)
    assert causes(taken(10), taken(14, throttled=True)) == ["throttling"]
    assert causes(taken(10, samples_ms=(10, 10.1) * 10)) == []


def test_the_layer_that_carries_a_gap():
    def layers(resize_ms):
        return (*(Layer(f"conv{i}", "CONV_2D", 3) for i in range(3)), Layer("up", "RESIZE_BILINEAR", resize_ms))

    found = edgemeter.explain(taken(10, layers=layers(1)), taken(15, {"runtime": "openvino"}, layers=layers(6)))
    assert [each.cause for each in found.findings] == ["runtime", "hotspot"]
    assert "up carries 100%" in found.findings[1].evidence
    assert (found.layers[0].name, found.op_types[0].name, found.op_types[0].gap_ms) == ("up", "RESIZE_BILINEAR", 5)


def test_the_same_structure_with_denormal_weights():
    sides = []
    for name, scale, ms in (("a.onnx", 1, 3), ("b.onnx", 1e-40, 15)):
        constants = {"w": weights(64, 64) * np.float32(scale)}
        model = onnx_file([node("MatMul", ["x", "w"], ["y"])], {"x": [4, 64]}, constants=constants, path=name)
        real = edgemeter.measure(model, duration=0.02)
        sides.append(taken(ms, model=name, sha256=real.sha256, macs=real.macs, parameters=real.parameters))
    (finding,) = edgemeter.explain(*sides).findings
    assert (finding.cause, finding.certainty) == ("model", "shown") and "B's are denormal in w" in finding.evidence


def test_logs(cli):
    Path("armnn.log").write_text(ARMNN)
    Path("tflite.log").write_text(RUN + PROFILE)
    (record,) = cli("explain", "armnn.log", "--json").records
    assert (record["ratio"], record["findings"][0]["cause"], record["findings"][0]["ms"]) == (None, "warmup", 19.75)
    assert "1. fallback (shown)  4.00 ms, 17%  ####\n" in cli("explain", "tflite.log").out
    Path("junk").write_text("nothing")
    assert cli("explain", "armnn.log", "junk").error.startswith("error: junk: ")


def test_a_prediction_against_a_log(cli):
    model = with_custom_op()
    Path("log").write_text(RUN)
    found = edgemeter.explain(model, "log", predictor=PHONE)
    assert found.a.kind == "prediction" and {"unsupported", "abi", "threads", "delegate"} <= {
        f.cause for f in found.findings
    }
    Path("saved.json").write_text(
        json.dumps(cli("predict", model, "--predictor", PHONE, "--json").records[0], indent=2)
    )
    # Naming the model beside the log vouches for it; a saved prediction of another file name does not.
    saved = {f.cause for f in edgemeter.explain("saved.json", "log").findings}
    assert saved == {f.cause for f in found.findings} | {"model"}
    assert cli("explain", "--predictor", PHONE, model).status == 2


def table(path, times):
    Path(path).write_text("model;latency_ms\n" + "".join(f"{name};{ms:.4f}\n" for name, ms in times.items()))
    return path


def test_tables():
    times = {f"net_{i}": 3.0 + i for i in range(10)}
    same, twice = table("a", times), table("b", {f"x/{name}.tflite": 2 * ms for name, ms in times.items()})
    assert causes(same, same) == ["noise"]
    assert causes(same, twice) == ["constant_factor", "abi", "frequency", "affinity"]
    found = edgemeter.explain(same, table("c", times | {"net_4": 70, "other": 1}))
    assert "net_4 (10.00)" in found.findings[0].evidence and "other" in found.warnings[0]
    with pytest.raises(edgemeter.EdgemeterError, match="no model in common"):
        edgemeter.explain(same, table("d", {"p": 1, "q": 2}))


def test_a_gap_that_follows_an_op_type():
    graphs = [random_net(seed) for seed in range(30)]
    Path("m.jsonl").write_text("".join(json.dumps({"id": g.name, "graph": to_ir(g)[0]}) + "\n" for g in graphs))
    kernels = {g.name: edgemeter.predict(g, PHONE).kernels for g in graphs}

    def times(factor):
        return {
            n: sum(k.latency_ms * (factor if "DEPTHWISE" in k.op else 1) for k in each) for n, each in kernels.items()
        }

    found = edgemeter.explain(table("a", times(1)), table("b", times(6)), models_file="m.jsonl")
    assert [each.cause for each in found.findings] == ["model", "hotspot"]
    assert "rises with the share of depthwise_conv" in found.findings[1].evidence


@pytest.mark.skipif(sys.platform != "linux", reason="the replay is a shell script")
def test_an_experiment_shares_out_the_gap():
    """On this made-up device, XNNPACK is worth a factor of 4, the clock 2, and threads nothing."""
    root = sysfs(clusters=(("0 1 2 3", 2419200),))
    script = f"""us=1000; case "$*" in *use_xnnpack=false*) us=4000;; esac
grep -q userspace {root}/devices/system/cpu/cpufreq/policy0/scaling_governor && us=$((us * 2))
echo "Inference timings in us: Init: 9, Inference (avg): $us" """
    tool, device = benchmark_model(log="", then=script), f"local?sysfs={root}"
    a = edgemeter.measure(conv("tflite"), device=device, binary=tool, delegate="xnnpack")
    b = edgemeter.measure("model.tflite", device=device, binary=tool, delegate="none", threads=2, frequency="min")
    found = edgemeter.explain(a, b, device=device, binaries=[tool])
    assert [(each.cause, each.certainty) for each in found.findings] == [
        (cause, "shown") for cause in ("delegate", "frequency", "threads")
    ]
    assert [each.share for each in found.findings] == pytest.approx([2 / 3, 1 / 3, 0])

    elsewhere = replace(b, setup=replace(a.setup, cpus=(900,)))
    untried = edgemeter.explain(a, elsewhere, device=device, binaries=[tool])
    assert "core 900 is not available" in untried.warnings[0]


def test_an_experiment_with_a_real_runtime(cli):
    model = conv("tflite")
    for name, delegate in (("a.json", "xnnpack"), ("b.json", "none")):
        edgemeter.measure(model, delegate=delegate, duration=0.05, output=name)
    (record,) = cli("explain", "a.json", "b.json", "--device", "local", "--duration", "50ms", "--json").records
    assert any("changing only the delegate, from xnnpack to none" in each["evidence"] for each in record["findings"])
    os.rename(model, "moved.tflite")
    assert "--model" in cli("explain", "a.json", "b.json", "--device", "local").error


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_only_on_a_terminal_that_wants_it(no_color):
    Path("log").write_text(RUN + PROFILE)
    ours, theirs = os.openpty()
    environment = os.environ | {"NO_COLOR": no_color, "TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    subprocess.run([sys.executable, "-m", "edgemeter", "explain", "log"], stdout=theirs, env=environment, check=True)
    text = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert ("\x1b[" in text, "■■■■" in text, "####" in text) == (not no_color, not no_color, bool(no_color))


def test_a_name_cannot_pass_for_a_bar():
    assert terminal.styled(["x", "  layer ###"])[1] == "  layer ###"


@needs_shared
def test_the_cases():
    pixel4 = CASES / "pixel4"
    tables = edgemeter.explain(pixel4 / "arm64_build.csv", pixel4 / "nn_meter_predicted.csv")
    assert tables.ratio == pytest.approx(1.59, abs=0.01) and "calibrate" in tables.findings[0].advice
    assert [each.cause for each in tables.findings[:2]] == ["constant_factor", "abi"]
    pinned = edgemeter.explain(pixel4 / "resnet18_cpu.log", pixel4 / "resnet18_cpu_taskset70.log")
    assert (round(pinned.ratio, 3), pinned.findings[0].cause) == (1.149, "affinity")
    (gpu,) = edgemeter.explain(pixel4 / "resnet50_gpu.log").findings
    assert gpu.cause == "fallback" and "MEAN" in gpu.evidence
    unstable, hot = edgemeter.explain(CASES / "vlab" / "report.json").findings[:2]
    assert (unstable.cause, hot.cause) == ("unstable", "hotspot")
    assert all(text in hot.evidence for text in ("13%", "sub (3.16 ms), sub_1 (2.82 ms)"))
    assert causes(CASES / "armnn" / "mobilenet_v2_quant.log") == ["warmup"]


@pytest.mark.parametrize("wrap", ["```json\n{}\n```\n", "// from the lab\n{}"])
def test_pasted_json_reads_like_the_file(cli, wrap):
    saved = json.dumps(cli("predict", with_custom_op(), "--predictor", PHONE, "--json").records[0], indent=2)
    Path("log").write_text(RUN)
    edgemeter.report("log", "vlab", format="vlab")
    edgemeter.import_logs("log", "measured.json")
    long = json.loads(Path("measured.json").read_text()) | {"warnings": ["-" * 5000]}
    for text in (saved, Path("vlab/report.json").read_text(), json.dumps(dict(reversed(long.items())), indent=2)):
        Path("clean").write_text(text)
        Path("pasted").write_text(wrap.format(text))
        assert edgemeter.explain("clean", "pasted").ratio == 1


@pytest.mark.parametrize("number", ["NaN", "Infinity", "1e999", "-1"])
def test_a_saved_prediction_with_an_impossible_latency(cli, number):
    saved = cli("predict", with_custom_op(), "--predictor", PHONE, "--json").records[0]
    Path("saved.json").write_text(json.dumps(saved | {"latency_ms": "?"}).replace('"?"', number, 1))
    with pytest.raises(edgemeter.EdgemeterError, match=r"finite|no usable"):
        edgemeter.explain("saved.json")


def test_a_row_of_units_that_is_only_a_dash():
    Path("clean.csv").write_text("model,latency_us\na,2000\n")
    Path("units.csv").write_text("model,latency_us\n,-\na,2000\n")
    assert edgemeter.explain("clean.csv", "units.csv").ratio == 1
