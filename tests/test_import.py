import csv
import io
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import SHARED, conv, needs_shared
from replays import ARMNN, PROFILE, RUN

import edgemeter
from edgemeter.runtimes.log_files import read_log

LOGS, CASES = SHARED.parent / "logs", SHARED.parent / "cases"

PERF_TEST = """$ taskset -c 2-3 ./onnxruntime_perf_test -e cpu -x 2 -r 40 -I nets/net.onnx
Session creation time cost: 0.25 s
Total inference requests: 40
Average inference time cost: 3.5 ms
Min Latency: 0.003 s
P99 Latency: 0.0041 s
"""
BENCHMARK_APP = """[Step 1/11] Parsing and validating input arguments
[Step 11/11] Dumping statistics report
[ INFO ] Count:            200 iterations
[ INFO ] Latency:
[ INFO ]    Median:        850.00 us
[ INFO ]    Average:       900.00 us
"""
OURS = RUN + PROFILE + ARMNN + PERF_TEST + BENCHMARK_APP + RUN


def prefixed(prefix):
    return lambda text: "".join(prefix + line for line in text.splitlines(True)).encode()


PASTES = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "adb's line ends": lambda text: text.replace("\n", "\r\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "colour": lambda text: re.sub(r"(?m)^(.+)$", "\x1b[1;32m\\1\x1b[0m", text).encode(),
    "spaces": lambda text: text.expandtabs(4).encode(),
    "one space": lambda text: text.replace("\t", " ").encode(),
    "threadtime": prefixed("03-14 09:26:53.589  4242  4242 I tflite  : "),
    "brief": prefixed("I/tflite  ( 4242): "),
    "time": prefixed("03-14 09:26:53.589 I/tflite  ( 4242): "),
    "fenced": lambda text: f"Here is my log:\n```\n{text}\n```\n".encode(),
}


def read(text):
    return read_log("log", text if isinstance(text, bytes) else text.encode())


def comparable(results):
    return [each.cause if isinstance(each, Exception) else each for each in results]


def test_a_file_of_many_runs_from_many_tools():
    found = read(OURS)
    assert [(each.tool, each.latency_ms, each.runs) for each in found] == [
        ("benchmark_model", 24.2505, 50),
        ("ExecuteNetwork", 11, 4),
        ("onnxruntime_perf_test", 3.5, 40),
        ("benchmark_app", 0.9, 200),
        ("benchmark_model", 24.2505, 50),
    ]
    first, armnn, perf_test = found[:3]
    assert (first.first_run_ms, first.warmup_mean_ms, first.load_ms, first.peak_memory_mb) == (31, 25, 7.5, 12.5)
    assert [(layer.op, layer.latency_ms) for layer in first.layers] == [
        ("Convolution (NHWC, F32) GEMM", 20),
        ("TOPK_V2", 4),
    ]
    assert (armnn.mean_ms, armnn.warmup_ms, armnn.samples_ms) == (30.75, (90,), (12, 10, 11))
    assert (perf_test.model, perf_test.setup.cpus, perf_test.setup.threads) == ("nets/net.onnx", (2, 3), 2)
    assert (perf_test.min_ms, perf_test.percentile(99), perf_test.std_ms) == (3, 4.1, None)


@pytest.mark.parametrize("paste", PASTES)
def test_pasted_logs_read_like_clean_ones(paste):
    assert read(PASTES[paste](OURS)) == read(OURS)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            "adb shell taskset f0 /data/local/tmp/benchmark_model \\\n  --num_threads=4 \\\n  --use_gpu=true",
            (4, (4, 5, 6, 7), "gpu"),
        ),
        (
            "$ taskset -a 0x70 ./android_aarch64_benchmark_model --num_threads=-1 --use_xnnpack=false",
            (None, (4, 5, 6), "none"),
        ),
        ("benchmark_model --graph=m --use_gpu --num_threads 4", (None, None, None)),  # the tool ignores both
    ],
)
def test_a_pasted_command_line(command, expected):
    (found,) = read(command + "\n" + RUN[RUN.index("INFO: Initialized session") :])
    assert (found.setup.threads, found.setup.cpus, found.setup.delegate) == expected


def test_a_log_cut_anywhere_never_gives_the_warm_up():
    lines = RUN.splitlines(True)
    for count in range(1, len(lines) + 1):
        (found,) = read("".join(lines[:count]))
        assert isinstance(found, edgemeter.EdgemeterError) if count < 10 else found.latency_ms == 24.2505


def test_identical_samples():
    text = re.sub(r"count=50 first.*", "count=50 curr=700(all same)", RUN).replace("24250.5", "700")
    (found,) = read(text)
    assert (found.latency_ms, found.min_ms, found.max_ms, found.std_ms, found.runs) == (0.7, 0.7, 0.7, 0, 50)


def test_a_failed_run_among_good_ones(cli):
    Path("log").write_text(RUN + RUN + "ERROR: Node number 3 (RANGE) failed to invoke.\nBenchmarking failed.\n" + RUN)
    result = cli("import", "log", "--json", "-o", "m.json")
    assert result.status == 1 and ["error" in record for record in result.records] == [False, True, False]
    assert "line 14: benchmark_model failed: Node number 3" in result.err
    assert len(edgemeter.Measurement.load("m.json")) == 2
    assert "overwrite an input" in cli("import", "log", "-o", "log").error
    with pytest.raises(edgemeter.EdgemeterError, match="RANGE"):
        edgemeter.import_logs("log")


def test_arm_nn_falling_back_and_failing():
    (found,) = read("Error: Operator PACK [83] is not supported by armnn_delegate.\n" + ARMNN)
    assert (found.latency_ms, found.delegation.fallback) == (11, {"PACK": 1})
    (failed,) = read("Info: ArmNN v33.0.0\nFatal: Armnn Error: Buffer #5 has 0 bytes\n")
    assert "Buffer #5 has 0 bytes" in failed.cause


def test_an_old_arm_nn_profile_repeats_its_keys():
    layer = '"NeonAdditionWorkload_Execute": {"Wall clock time": {"raw": [%d], "unit": "us"}}'
    (found,) = read(
        ARMNN + '{\n"ArmNN": {"inference_measurements": {"Execute": {' + f"{layer % 500}, {layer % 250}" + "}}}\n}\n"
    )
    assert [(each.op, each.latency_ms) for each in found.layers] == [("NeonAddition", 0.5), ("NeonAddition", 0.25)]


@pytest.mark.parametrize("number", ["1e999", "Infinity", "NaN"])
def test_a_layers_time_that_is_no_finite_number_is_damage(cli, number):
    layer = f'"NeonAdditionWorkload_Execute": {{"Wall clock time": {{"raw": [{number}], "unit": "us"}}}}'
    Path("arm.log").write_text(ARMNN + '{\n"ArmNN": {"inference_measurements": {"Execute": {' + layer + "}}}\n}\n")
    assert "profile is cut short or damaged" in cli("import", "arm.log").error
    stored = json.loads((Path(__file__).parent / "fixtures" / "measurement_v1.json").read_text().splitlines()[0])
    stored["layers"] = [{"name": "add", "op": None, "latency_ms": "?"}]
    Path("stored.json").write_text(json.dumps(stored).replace('"?"', number))
    assert "damaged" in cli("explain", "stored.json").error


def test_a_delegates_own_table_is_not_counted_twice():
    table = "=== Run Order ===\nnode type, first, avg_ms, %, cdf%, mem KB, times called, name\n"
    text = f"{table}TfLiteXNNPackDelegate, 5, 5, 100%, 100%, 0, 1, [a\tb]:9\n\nDelegate internal:\n"
    (found,) = read(text + f"{table}DelegateOpInvoke, 5, 5, 100%, 100%, 0, 1, Delegate/Add (ND\tF32):0\n")
    assert [(each.op, each.latency_ms) for each in found.layers] == [("TfLiteXNNPackDelegate", 5)]
    assert (found.latency_ms, found.setup.delegate) == (None, "xnnpack")


WRITE_PROTO = """
import sys
from ai_edge_litert.profiling_info_pb2 import BenchmarkProfilingData
message = BenchmarkProfilingData(model_name="net")
message.init_profile.subgraph_profiles.add().per_op_profiles.add(node_type="AllocateTensors")
stat = {"avg": 1500, "min": 1000, "max": 2000, "sum": 6001, "count": 4, "stddev": 250}
ops = message.runtime_profile.subgraph_profiles.add().per_op_profiles
ops.add(node_type="CONV_2D", name="[c]:0", times_called=2, inference_microseconds=stat)
sys.stdout.buffer.write(message.SerializeToString())
"""


def test_a_proto_profile():
    (found,) = read(subprocess.check_output([sys.executable, "-c", WRITE_PROTO]))
    (layer,) = found.layers
    assert (found.model, found.latency_ms, layer.op) == ("net", None, "CONV_2D")
    assert (layer.latency_ms, layer.max_ms, layer.std_ms) == pytest.approx((3.0005, 4, 0.5))


def test_standard_input_and_other_files(cli, monkeypatch, examples):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(RUN.encode())))
    assert "24.25 ms" in cli("import", "-").out
    assert "no benchmark's output" in cli("import", examples["tflite"]).error


def test_mutated_logs_give_results_or_errors():
    draw, answered = random.Random(0), 0
    for _ in range(600):
        text = list(OURS)
        for _ in range(draw.randint(1, 12)):
            text[draw.randrange(len(text))] = draw.choice(("", "0", "\n", "e99", ",", "-", "\0", "{", "9" * 30))
        for found in read("".join(text)):
            if isinstance(found, edgemeter.Measurement):
                assert found.latency_ms > 0 if found.latency_ms is not None else found.layers
                answered += 1
    assert 0 < answered < 3000


def test_our_report_has_what_vlab_leaves_null(cli):
    assert cli("measure", conv("tflite"), "--profile", "--duration", "50ms", "-o", "m.json").status == 0
    assert cli("report", "m.json", "--format", "vlab", "-o", "out").status == 0
    report, (measured,) = json.loads(Path("out/report.json").read_text()), edgemeter.Measurement.load("m.json")
    times = report["inference_latency"]
    assert (len(report), report["nb_parameters_model"], report["GFLOPs"]) == (26, 9248, 2 * 1024 * 9216 / 1e9)
    assert (times["mean"], times["troughput"]) == pytest.approx((1000 * measured.mean_ms, 1000 / measured.mean_ms))
    assert all(each["min"] <= each["mean"] <= each["max"] and each["std"] >= 0 for each in times["latency_per_layers"])
    assert re.fullmatch(r"[\d-]+T[\d:]+\.", report["date"]) and report["power_consumption"] is None
    assert "model.tflite" in Path("out/user.log").read_text() and Path("out/error.log").read_text() == ""
    assert edgemeter.import_logs("out/report.json")[0].latency_ms == pytest.approx(measured.mean_ms)
    assert "overwrite an input" in cli("report", "out/report.json", "--format", "vlab", "-o", "out").error


def test_several_results_get_a_folder_each():
    Path("log").write_text(RUN.replace("net.tflite", "../../$(x) y") + RUN)
    assert edgemeter.report("log", "out", format="vlab") == [
        Path(f"out/{name}/report.json") for name in ("1-__x__y", "2-net")
    ]


def real_logs():
    return sorted([*LOGS.glob("*.log"), *CASES.glob("*/*.log")])


@needs_shared
def test_real_logs_have_their_listed_figures():
    with open(LOGS / "SOURCES.tsv") as table:
        rows = list(csv.DictReader(table, delimiter="\t"))
    assert len(rows) == len(list(LOGS.glob("*.log")))
    for row in rows:
        found = read((LOGS / row["file"]).read_bytes())
        if row["notes"].startswith("failure"):
            assert [" failed: " in each.cause for each in found] == [True]
            continue
        for key, values in (
            ("expected_mean_ms", [each.mean_ms for each in found]),
            ("run_count", [each.runs for each in found]),
            ("threads", [each.setup.threads for each in found]),
        ):
            assert values == pytest.approx([float(v) if v else None for v in row[key].split(";")]), (row["file"], key)
        assert len(found[0].layers) == int(row["op_rows"])
        word = row["delegate"].split()[0].lower()
        expected = None if word == "not" else "none" if "not used" in row["delegate"] else word
        assert (found[0].setup.delegate and found[0].setup.delegate.lower()) == expected, row["file"]


@needs_shared
@pytest.mark.parametrize("paste", PASTES)
def test_real_logs_pasted(paste):
    for path in real_logs():
        assert comparable(read(PASTES[paste](path.read_text()))) == comparable(read(path.read_bytes())), path.name


@needs_shared
def test_the_cases():
    plain, pinned, gpu = edgemeter.import_logs(sorted((CASES / "pixel4").glob("*.log")))
    assert (plain.latency_ms, pinned.latency_ms, pinned.setup.cpus) == (119.41, 137.144, (4, 5, 6))
    assert (gpu.latency_ms, gpu.delegation.fallback, gpu.delegation.fallback_ops) == (58.3509, {"MEAN": None}, 2)
    (armnn,) = edgemeter.import_logs(CASES / "armnn" / "mobilenet_v2_quant.log")
    assert 23.5 <= armnn.latency_ms <= 24 and (armnn.first_run_ms, armnn.setup.delegate) == (72.84, "CpuAcc")
    with pytest.raises(edgemeter.EdgemeterError, match="holds no timing"):
        edgemeter.import_logs(CASES / "vlab" / "user.log")
    (layers,) = edgemeter.import_logs(LOGS / "09_tflite_xnnpack_opprofile.log")
    assert sum(layer.latency_ms for layer in layers.layers) == pytest.approx(15.31, abs=0.01)


def leaves(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else None
    return (
        {path: value} if items is None else {k: v for key, each in items for k, v in leaves(each, (*path, key)).items()}
    )


@needs_shared
def test_a_vlab_report_comes_back_whole():
    original = leaves(json.loads((CASES / "vlab" / "report.json").read_text()))
    edgemeter.import_logs(CASES / "vlab" / "report.json", "m.json")
    again = leaves(json.loads(edgemeter.report("m.json", "again", format="vlab")[0].read_text()))
    known = {key: value for key, value in original.items() if value is not None}
    assert again.keys() == original.keys()
    for key, value in known.items():
        assert again[key] == (pytest.approx(value, rel=1e-15) if isinstance(value, float) else value), key

    measured = edgemeter.measure(SHARED / "tflite" / "movenet_lightning_int8.tflite", profile=True, duration=0.1)
    ours = leaves(json.loads(edgemeter.report(measured, "ours.json", format="vlab")[0].read_text()))
    assert {key[:2] + key[3:] for key in ours} == {key[:2] + key[3:] for key in original}
    assert ours["model_size",] == original["model_size",]
