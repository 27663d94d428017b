"""Gates and messages are true: verdicts, the names of arguments, suggested commands, and names that stay text."""

import ast
import multiprocessing
import os
import pickle
import re
import shlex
import shutil
import signal
import subprocess
import sys
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from helpers import FIXTURES, LITERT, ONNXRUNTIME, PHONE, built, conv, node, onnx_file, weights, with_custom_op
from msgspec.structs import replace
from replays import ARMNN, PROFILE, RUN, benchmark_model, execute_network, sysfs
from test_import import BENCHMARK_APP
from test_log_conditions import partitioned, perf_test

import edgemeter
from edgemeter import EdgemeterError
from edgemeter.cli import commands
from edgemeter.records.budget import judge_predicted
from edgemeter.records.doubts import Doubt
from edgemeter.records.quantities import TIME, Estimate
from edgemeter.timing.steady import noise_cause

EDGEMETER = [sys.executable, "-m", "edgemeter"]


@pytest.mark.parametrize(
    ("latency", "high", "untimed", "unsupported", "verdict"),
    [
        (5, 6, 0.1, [], "fits"),
        (9, 11, 0, [], "close"),
        (11, 12, 0.1, [], "over"),
        (1, 2, 0.3, [], "fits"),
        (5, 20, 0.3, [], "unproven"),
        (12, 20, 0.9, [], "unproven"),
        (200, 300, 0.9, [], "over"),
        (5, 6, 0, ["MyOp"], "unproven"),
    ],
)
def test_verdicts_against_10_ms(latency, high, untimed, unsupported, verdict):
    ms = untimed * latency
    doubts = [Doubt("untimed_op", "rough", "bounded", "", ms, ms / 10, ms + high - latency)] if untimed else []
    doubts += [Doubt("unsupported_op", "unknown", "unbounded") for _ in unsupported]
    assert judge_predicted(TIME, 10, Estimate(latency, latency, high), latency, doubts).verdict == verdict


def test_time_that_was_never_timed_proves_no_budget(cli):
    scales = {"scales": np.array([1, 1, 2, 2], np.float32)}
    path = onnx_file(
        [node("Resize", ["x", "", "scales"], ["y"], mode="cubic")], {"x": [1, 16, 64, 64]}, constants=scales
    )
    result = cli("predict", path, conv("onnx", path="conv.onnx"), "--predictor", ONNXRUNTIME, "--max-ms", 10, "--json")
    assert (result.status, [each["verdict"] for each in result.records]) == (3, ["unproven", "fits"])
    assert "unproven" in cli("predict", path, "conv.onnx", "--predictor", ONNXRUNTIME, "--max-ms", 10).out
    found = edgemeter.predict(path, ONNXRUNTIME, max_ms=10)
    assert (found.verdict, found.untimed_share > 0.9) == ("unproven", True)
    assert found.verdict_reason == result.records[0]["verdict_reason"]
    assert [each.verdict for each in edgemeter.predict_many([path, "conv.onnx"], ONNXRUNTIME, max_ms=1e-5)][1] == "over"
    assert edgemeter.predict(path, ONNXRUNTIME).verdict is None


def test_a_measurement_has_a_verdict_too(cli):
    tool = benchmark_model()
    result = cli("measure", conv("tflite"), "--binary", tool, "--max-ms", 25, "--json")
    assert (result.status, result.records[0]["verdict"]) == (3, "over")
    assert edgemeter.measure("model.tflite", binary=tool, max_ms=30, percentile=50).verdict == "fits"


def test_an_int8_model_has_one_verdict_in_both_formats():
    def build(net):
        net.conv(net.activation(net.conv(net.input(net.image(16, (20, 20))), 16, 3), "relu"), 16, 3)

    for path in (built("tflite", build, "int8"), built("onnx", build, "qdq")):
        found = edgemeter.predict(path, PHONE, max_ms=1.5 * edgemeter.predict(path, PHONE).latency_ms)
        assert (found.verdict, any("in int8 layers" in each for each in found.warnings)) == ("unproven", True)


def test_steady_contention_is_noise():
    steady = [10.0] * 8
    assert noise_cause(steady, steady, 10, 0.01) is None
    assert noise_cause(steady, steady, 10, 0.83).startswith("contention: for 83% of the time")


@pytest.mark.skipif(not Path("/proc/thread-self/schedstat").exists(), reason="the kernel does not count waits")
def test_a_busy_core_draws_a_warning_that_names_contention():
    core = min(os.sched_getaffinity(0))
    spin = f"import os, time\nos.sched_setaffinity(0, [{core}])\nwhile time.process_time() < 60: pass"
    rivals = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(2)]
    try:
        found = edgemeter.measure(conv("onnx", channels=64, size=(64, 64)), cpus=[core], duration=0.3)
    finally:
        for each in rivals:
            each.kill()
            each.wait()
    assert found.noisy and any("contention" in each for each in found.warnings)


def test_a_bare_shape_is_that_of_the_only_input():
    path = onnx_file([node("MatMul", ["x", "w"], ["y"])], {"x": ["n", "rows", 8]}, constants={"w": weights(8, 8)})
    expected = edgemeter.predict(path, LITERT, input_shapes={"x": (1, 50, 8)})
    for shape in ((1, 50, 8), [1, 50, 8], np.array([1, 50, 8])):
        assert edgemeter.predict(path, LITERT, input_shapes=shape) == expected
    assert edgemeter.measure(path, input_shapes=(1, 5, 8), duration=0.01).input_shapes == {"x": (1, 5, 8)}


@pytest.mark.parametrize(
    ("function", "argument", "value"),
    [
        ("inspect", "input_shapes", "1,3,8,8"),
        ("inspect", "input_shapes", {"x": 8}),
        ("inspect", "input_shapes", [(1, 8), (1, 8)]),
        ("inspect", "input_shapes", {"x": (1, 2.5)}),
        ("inspect", "input_shapes", {"x": (None, 8)}),
        ("inspect", "signature", 0),
        ("predict", "predictor", 5),
        ("predict", "op_costs", ["Conv"]),
        ("predict", "op_costs", {"Conv": "fast"}),
        ("predict", "op_costs", {"Conv": -1}),
        ("predict", "max_ms", "10"),
        ("predict", "max_ms", -1),
        ("measure", "threads", "2"),
        ("measure", "threads", 1.5),
        ("measure", "pace_ms", -1),
        ("measure", "inputs", {"image": object()}),
        ("measure", "cpus", 0),
        ("measure", "profile", "no"),
        ("measure", "duration", "soon"),
        ("measure_many", "runtime", ["litert"]),
        ("measure_many", "tune_trials", 3),
        ("quantize", "skip", [1]),
        ("quantize", "to", "int3"),
        ("quantize", "on_progress", True),
    ],
)
def test_a_wrong_argument_is_named(examples, function, argument, value):
    more = {"predict": {"predictor": LITERT}, "quantize": {"output": "q.tflite"}}.get(function, {})
    with pytest.raises(EdgemeterError, match=f"^{argument}: ") as caught:
        getattr(edgemeter, function)(examples["tflite"], **more | {argument: value})
    assert "damaged" not in str(caught.value)


def test_a_sound_model_past_a_limit_is_not_called_damaged(cli):
    grown = node("Expand", ["x", "shape"], ["y"])
    error = cli("inspect", onnx_file([grown], {"x": [1]}, constants={"shape": np.array([2**30] * 2)})).error
    assert "which is the limit" in error and "damaged" not in error


@pytest.mark.parametrize(
    "more",
    [
        "measure --runtime litert --runtime tvm",
        "measure --threads=1 --threads 2",
        "measure -o a.json --output b.json",
        "inspect --input-shape 1,8,8,32 --input-shape 1,9,9,32",
        "inspect --input-shape 1,8,8,32 --input-shape {input}=1,9,9,32",
        "measure --input a.npy --input b.npy",
        "predict --op-cost Op=1 --op-cost op=2",
        "fit -o p --setup threads=1 --setup threads=2",
        "graph list --signature a --signature b",
    ],
)
def test_two_values_for_one_thing_are_a_usage_error(cli, more):
    name = edgemeter.inspect(path := conv("tflite")).inputs[0].name
    result = cli(*more.format(input=name).split(), path)
    assert (result.status, bool(re.search("takes one value|twice|two shapes", result.error))) == (2, True)


def test_the_same_value_twice_is_no_error(cli):
    assert cli("predict", conv("tflite"), "--predictor", LITERT, "--top", 3, "--top", 3).status == 0


@pytest.mark.parametrize("redirection", [">&-", "2>&-", "<&- >&- 2>&-", ">/dev/full"])
def test_closed_streams_give_no_traceback(redirection):
    command = shlex.join([*EDGEMETER, "measure", conv("tflite"), "--duration", "10ms", "-o", "m.json"])
    done = subprocess.run(f"{command} {redirection}", shell=True, capture_output=True, text=True)
    assert (done.returncode, "Error" in done.stderr) == ("full" in redirection, False)
    assert edgemeter.Measurement.load("m.json")[0].latency_ms > 0


_SIGNAL_ON_IMPORT = """
import os, runpy, signal, sys
class Finder:
    def find_spec(self, name, *_):
        if name == module:
            try:
                os.kill(os.getpid(), signal.SIGINT)
            except KeyboardInterrupt:
                raise ImportError("as a compiled module reports it") from None
module = sys.argv.pop(1)
sys.meta_path.insert(0, Finder())
runpy.run_module("edgemeter", run_name="__main__")
"""


@pytest.mark.parametrize("module", ["click", "edgemeter.cli.output", "numpy"])
def test_ctrl_c_during_imports_gives_no_traceback(module):
    command = [sys.executable, "-c", _SIGNAL_ON_IMPORT, module, "inspect", conv("tflite")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (128 + signal.SIGINT, "error: interrupted\n")


@pytest.mark.parametrize("ending", ["tflite", "onnx"])
def test_a_file_name_that_is_not_utf_8(cli, examples, ending):
    (folder := Path(os.fsdecode(b"mod\xe8les"))).mkdir()
    model = str(shutil.copy(examples[ending], folder / os.fsdecode(b"caf\xe9." + ending.encode())))
    for command in (
        ("measure", model, "--duration", "10ms", "--profile", "-o", "m.json"),
        ("evaluate", "m.json", "--predictor", LITERT),
        ("calibrate", "m.json", "--predictor", LITERT, "-o", "p.predictor"),
        ("report", "m.json", "--format", "html", "-o", "page.html"),
        ("quantize", model, "--to", "dynamic", "--duration", "10ms", "-o", folder / f"q.{ending}"),
        ("predict", model, model, "--predictor", "p.predictor", "--workers", 2),
    ):
        result = cli(*command)
        assert result.status == 0, result.err
    assert edgemeter.Measurement.load("m.json")[0].model == model


def test_a_predictor_goes_to_another_process(predictors, examples):
    predictor, path = predictors["tflite"], str(examples["tflite"])
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        found = [pool.apply(predictor.predict, (path,)), pool.apply(edgemeter.predict, (path, predictor))]
    assert found == [predictor.predict(path)] * 2
    assert pickle.loads(pickle.dumps(predictor)).setup == predictor.setup


def test_control_characters_in_names_are_escaped(cli):
    name = "a\x1b[2Jb\u202ec"
    model = onnx_file([node("Relu", [name], ["y"], name)], {name: [1, 64]}, path=f"{name}.onnx")
    results = [cli("inspect", model), cli("measure", model, "--profile", "--duration", "10ms", "-o", "m.json")]
    results += [cli("predict", model, "--predictor", LITERT), cli("explain", "m.json", "m.json"), cli("import", name)]
    for form in ("html", "csv", "vlab"):
        assert cli("report", "m.json", "--format", form, "-o", form).status == 0
    texts = [each.out + each.err for each in results] + [Path(p).read_text() for p in ("html", "csv", "vlab/user.log")]
    assert [(r"a\x1b[2Jb\u202ec" in text, bool(re.search("[\x1b\u202e]", text))) for text in texts] == [
        (True, False)
    ] * 8


def suggestions(text):
    return [shlex.split(each)[1:] for each in re.findall("`(edgemeter [^`]+)`", text)]


def test_every_command_in_the_source_is_one_that_edgemeter_parses():
    source = Path(edgemeter.__file__).parent
    nodes = (each for path in source.rglob("*.py") for each in ast.walk(ast.parse(path.read_text())))
    texts = [each.value for each in nodes if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    found = [words for text in texts for words in suggestions(text.replace("--{} {}", "--cpus big"))]
    assert len(found) > 25
    for words in (words for words in found if "--help" not in words):
        command = commands
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(command.name, words)


def test_every_command_that_explain_suggests_runs(cli, monkeypatch):
    """On logs of every tool, our own measurements and predictions, alone and in pairs."""
    os.mkdir("bin")
    benchmark_model("bin/benchmark_model"), execute_network(path="bin/ExecuteNetwork")
    monkeypatch.setenv("PATH", f"{os.getcwd()}/bin:{os.environ['PATH']}")
    tflite, ort = conv("tflite"), onnx_file([node("Relu", ["x"], ["y"])], {"x": [1, "n"]})
    logs = {
        "gpu": RUN.replace("XNNPACK", "GPU").replace("/data/local/tmp/net.tflite", tflite) + PROFILE,
        "hexagon": RUN.replace("XNNPACK", "Hexagon").replace("24250.5", "25900"),
        "armnn": ARMNN,
        "partitioned": partitioned((30, 4, 12)),
        "acl": perf_test("onnxruntime_perf_test -e acl -x 2 absent.onnx"),
        "cpu": perf_test("onnxruntime_perf_test -x 1 absent.onnx").replace("30 ms", "10 ms").replace("9 s", "3 s"),
        "openvino": "benchmark_app -m absent.xml -d AUTO\n" + BENCHMARK_APP,
    }
    results = {}
    for name, text in logs.items():
        Path(name).write_text(text)
        (results[name],) = edgemeter.import_logs(name)
    ours = edgemeter.measure(ort, input_shapes=(1, 64), duration=0.01)
    results["ours"] = replace(ours, noisy=True, waiting_share=0.0)
    shutil.copy(LITERT, "mine.predictor")
    results["predicted"] = edgemeter.predict(with_custom_op(), "mine.predictor")
    sides = [(each,) for each in results.values()] + list(permutations(results.values(), 2))
    advice = " ".join(finding.advice for given in sides for finding in edgemeter.explain(*given).findings)
    found = {tuple(words) for words in suggestions(advice)}
    assert len(found) > 20 and "--delegate acl" not in advice
    assert ("predict", "custom.tflite", "--predictor", "mine.predictor", "--op-cost", "MyDecoder=MS") in found

    Path("table.csv").write_text(f"model,latency_ms\n{tflite},1\n")
    filled = {"DEVICE": f"local?sysfs={sysfs(clusters=[('0 1 2 3', 2419200)])}", "N": "1", "PREDICTOR": LITERT}
    filled |= {"TABLE": "table.csv", "MEASUREMENTS": "table.csv", "FILE": "out", "MyDecoder=MS": "MyDecoder=1"}
    filled |= {"A": "cpu", "B": "gpu", "MODEL_A": tflite, "MODEL_B": tflite, "30s": "10ms"}
    for words in sorted(found):
        is_onnx = "onnxruntime" in words or ort in words or ("MODEL" in words and "--runtime" not in words)
        runtime = words[words.index("--runtime") + 1] if "--runtime" in words else ""
        own = {"MODEL": conv("onnx", path="fixed.onnx") if is_onnx else tflite, "custom.tflite": tflite}
        own["NAME"] = {"armnn": "CpuRef", "openvino": "cpu", "NAME": "openvino"}.get(runtime, "none")
        own["BUILD_FOR_THE_DEVICE"] = "bin/ExecuteNetwork" if runtime == "armnn" else "bin/benchmark_model"
        more = ["--duration", "10ms"] * (words[0] in ("measure", "explain"))
        result = cli(*((filled | own).get(word, word) for word in words), *more)
        lacks_gpu = "gpu" in words and re.search(
            "even a small test model fails|the gpu delegate took no op", result.err
        )
        assert result.status == 0 or lacks_gpu, (words, result.err)


def test_the_first_measurement_file_has_no_verdict():
    assert edgemeter.Measurement.load(FIXTURES / "measurement_v1.json")[0].verdict is None
