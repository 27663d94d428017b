"""Each run, shape, signature, delegate, partition and percentile is read as what it is, or the log is refused."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import LITERT, node, onnx_file, weights
from replays import ARMNN, RUN
from test_import import PASTES, read

import edgemeter
from edgemeter.formats.table import read_table
from edgemeter.records.results.measurement import Delegation
from edgemeter.runtimes.logs import vlab


def stats(mean_us, runs=50):
    return (
        f"count={runs} first={mean_us + 9} curr={mean_us} min={mean_us - 90} max={mean_us + 200} avg={mean_us} std=40"
    )


OPTIONS = {
    "cpu w/ 4 threads": (4, "none", 12000),
    "cpu w/ 2 threads (xnnpack)": (2, "xnnpack", 15500),
    "gpu-fp16": (None, "gpu", 17250),
    "gpu-default": (None, "gpu", 21000),
    "nnapi(qti-gpu)": (None, "nnapi", 30000),
    "dsp w/ hexagon": (None, "hexagon", 31000),
    "cpu w/ 1 threads": (1, "none", 44100),
}
SUMMARY = "=====Summary of All Runs w/ Different Performance Options=====\n" + "".join(
    f"INFO: {option:>26}: {stats(us)}\n" for option, (*_, us) in OPTIONS.items()
)


def conditions(results):
    return [(each.setup.threads, each.setup.delegate, 1000 * each.latency_ms) for each in results]


def full_run(mean_us):
    return (
        f"STARTING!\nLoaded model m.tflite\nRunning benchmark for at least 1\n{stats(mean_us + 500, 5)}\n"
        f"Running benchmark for at least 50\n{stats(mean_us)}\n"
        f"Inference timings in us: Init: 9, Inference (avg): {mean_us}\n"
    )


@pytest.mark.parametrize(
    "text",
    [SUMMARY, SUMMARY.partition("\n")[2], "".join(full_run(us) for *_, us in OPTIONS.values()) + SUMMARY],
    ids=["the summary", "its rows", "the whole output"],
)
def test_each_performance_option_is_one_result(text):
    found = read(text)
    assert conditions(found) == list(OPTIONS.values())
    assert [each.warnings for each in found[2:4]] == [("it ran with the option gpu-fp16",), ()]


def test_a_failed_option_is_an_error_and_the_command_holds_for_all():
    command = "$ taskset f0 ./benchmark_model_performance_options --graph=net.tflite\n"
    *good, failed = read(command + SUMMARY + "INFO:   coreml:  failed!\n")
    assert {(each.model, each.setup.cpus) for each in good} == {("net.tflite", (4, 5, 6, 7))}
    assert "`coreml` has no timing" in failed.cause


def with_messages(*messages):
    return re.sub("INFO: Explicitly applied.*", "\n".join(messages), RUN)


XNNPACK = (
    "INFO: Created TensorFlow Lite XNNPACK delegate for CPU.",
    "VERBOSE: Replacing 21 out of 21 node(s) with delegate (TfLiteXNNPackDelegate) node, yielding 1 partitions.",
)
UNUSED = "INFO: Though {} delegate is explicitly applied, the model graph will not be executed by the delegate."
GPU_REFUSES = (
    "ERROR: Following operations are not supported by GPU delegate:\nGATHER: Operation is not supported.\n"
    "No operations will run on the GPU, and all 21 operations will run on the CPU."
)


@pytest.mark.parametrize(
    ("messages", "delegate", "delegation", "warning"),
    [
        ((UNUSED.format("NNAPI"), *XNNPACK), "xnnpack", Delegation(1, {}, {}, 21, 0), "NNAPI delegate was asked for"),
        ((GPU_REFUSES, UNUSED.format("GPU"), *XNNPACK), "xnnpack", Delegation(1, {}, {}, 21, 0), "GPU delegate was"),
        ((XNNPACK[0], UNUSED.format("XNNPACK")), "none", Delegation(0, {}, {}, 0), "XNNPACK delegate was"),
        (
            ("Replacing 40 out of 61 node(s) with delegate (LITERT_CL) node, yielding 2 partitions.", *XNNPACK),
            "gpu",
            Delegation(None, {}, {}, 40, 21),
            "went to the xnnpack delegate",
        ),
    ],
)
def test_the_delegate_is_the_one_that_took_ops(messages, delegate, delegation, warning):
    (found,) = read(with_messages(*messages))
    assert (found.setup.delegate, found.delegation) == (delegate, delegation)
    assert warning in found.warnings[0]


def test_a_flag_that_the_tool_ignored_is_no_condition():
    (found,) = read("benchmark_model --use_npu=true\n" + with_messages("Unconsumed cmdline flags: --use_npu=true"))
    assert found.setup.delegate is None


def test_arm_nn_as_benchmark_models_delegate_is_one_run():
    messages = (
        "Info: ArmNN v33.1.0",
        "WARNING: GATHER: not supported by armnn: rank",
        "Explicitly applied EXTERNAL delegate, and the model graph will be partially executed w/ 2 delegate kernels.",
    )
    (found,) = read(with_messages(*messages) + "Info: Execution time: 9.00 ms.\nInfo: Shutdown time: 1.00 ms.\n")
    assert (found.latency_ms, found.setup.delegate, found.delegation.fallback) == (24.2505, "external", {"GATHER": 1})


@pytest.mark.parametrize(
    "stated",
    [
        "benchmark_model --signature_to_run_for=decode --input_layer=a,b --input_layer_shape=1,8:2 --run_delay=0.05\n"
        + RUN,
        with_messages(
            "Signature to run: [decode]",
            "Input layers: [a,b]",
            "Input shapes: [1,8:2]",
            "Inter-run delay (seconds): [0.05]",
        ),
    ],
)
def test_signature_shapes_and_pace(stated):
    (found,) = read(stated)
    assert (found.signature, found.input_shapes, found.pace_ms) == ("decode", {"a": (1, 8), "b": (2,)}, 50)


def partitioned(parts_ms, command="$ ExecuteNetwork -c CpuAcc -m m.tflite -T delegate\n"):
    refusals = "WARNING: GATHER: not supported by armnn: rank\nWARNING: TRANSPOSE: not supported by armnn: shape\n"
    runs = (
        "".join(f"Info: Execution time: {ms}.00 ms.\n" for ms in parts_ms) + f"Info: Inference time: {total} ms\n"
        for total in ("95.00", "70.20", "70.00", "69.80")
    )
    return f"{command}Info: ArmNN v33.1.0\n{refusals}{''.join(runs)}Info: Shutdown time: 3.00 ms.\n"


@pytest.mark.parametrize("text", [partitioned((30, 4, 12)), partitioned((30, 4, 12), ""), partitioned((46,))])
def test_arm_nns_partitions_are_not_runs(text):
    (found,) = read(text)
    assert (found.latency_ms, found.runs, found.first_run_ms) == (70, 4, 95)
    assert found.delegation == Delegation(text.count("Execution") // 4, {}, {"GATHER": 1, "TRANSPOSE": 1})


OLD_PERF_TEST = """Total time cost:12.5
Total iterations:500
Average time cost:25 ms
Total run time: 12.51 s
Min Latency is 0.024sec
Max Latency is 0.031 sec
P50 Latency is 0.0249 sec
P99 Latency is 0.0295 sec
P999 Latency is 0.031 sec
"""


def test_the_old_perf_test():
    first, second = read(OLD_PERF_TEST * 2)
    assert (first.latency_ms, first.runs, first.min_ms, first.percentile(99), first.warnings) == (25, 500, 24, 29.5, ())
    assert first == second


def perf_test(command="", wall_s=3.01):
    return (
        f"{command}\nTotal inference time cost: 9 s\nTotal inference requests: 300\n"
        f"Average inference time cost: 30 ms\nTotal inference run time: {wall_s} s\n"
    )


@pytest.mark.parametrize(
    ("text", "warnings"),
    [
        (perf_test("onnxruntime_perf_test -c 3 -x 1 m.onnx"), ["3 requests ran at once"]),
        (perf_test(), ["3 requests ran at once"]),
        (perf_test("taskset -c 3 onnxruntime_perf_test -x 1 m.onnx", 9.01), []),
        (ARMNN.replace("Info: ArmNN", "ExecuteNetwork -c CpuAcc -n\nInfo: ArmNN"), ["requests ran at once"]),
    ],
)
def test_requests_that_ran_at_once(text, warnings):
    (found,) = read(text)
    assert [each.partition(",")[0] for each in found.warnings if "at once" in each] == warnings


def latencies(ms, middle="Median", mean="Average"):
    rows = ((middle, 0.98), (mean, 1), ("Min", 0.9), ("Max", 1.2))
    return "".join(f"[ INFO ]    {label}:    {ms * factor:.2f} ms\n" for label, factor in rows)


def shape_groups(headings=("1. x: [1,8]", "2. x: [64,8]"), **labels):
    start = "[Step 11/11] Dumping statistics report\n[ INFO ] Count:   200 iterations\n[ INFO ] Latency:\n"
    groups = "".join(f"[ INFO ] {each}\n{latencies(ms, **labels)}" for each, ms in zip(headings, (4, 60), strict=True))
    return f"{start}{latencies(32, **labels)}[ INFO ] Latency for each data shape group:\n{groups}Throughput: 31 FPS\n"


@pytest.mark.parametrize(
    ("text", "percentile"),
    [
        (shape_groups(), "p50"),
        (shape_groups(("1. x : [1, 8]", "2. x : [64, 8]"), mean="Avg"), "p50"),
        (shape_groups(("x: {1, 8}", "x: {64, 8}"), middle="(90 percentile)", mean="AVG"), "p90"),
        (shape_groups(middle="90 percentile"), "p90"),
    ],
)
def test_each_shape_is_one_result(text, percentile):
    assert [(each.input_shapes, each.latency_ms, each.percentiles_ms) for each in read(text)] == [
        ({"x": (1, 8)}, 4, {percentile: 3.92}),
        ({"x": (64, 8)}, 60, {percentile: 58.8}),
    ]


def test_a_latency_over_several_shapes_is_refused():
    mixed = "benchmark_app -m m.onnx -data_shape [1,8][64,8]\n" + shape_groups().partition("[ INFO ] Latency for")[0]
    assert "over 2 input shapes" in read(mixed)[0].cause
    assert "each of its input shapes" in read(shape_groups().partition("[ INFO ] 2.")[0])[0].cause


def test_a_logs_shapes_reach_predictions_and_explanations():
    onnx_file([node("MatMul", ["x", "w"], ["y"])], {"x": ["n", 8]}, constants={"w": weights(8, 4096)})
    Path("a.log").write_text("benchmark_app -m model.onnx -pcseq\n" + shape_groups())
    expected = [edgemeter.predict("model.onnx", LITERT, input_shapes={"x": (n, 8)}).latency_ms for n in (1, 64)]
    assert [each.latency_ms for each in edgemeter.evaluate(LITERT, edgemeter.import_logs("a.log")).models] == expected
    assert edgemeter.explain("model.onnx", "a.log", predictor=LITERT).a.latency_ms == expected[1]
    assert edgemeter.explain("a.log").findings[0].evidence == "the inputs are [1, 8] in A and [64, 8] in B"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (RUN.partition("24250.5\nINFO: Memory")[0] + "242", "line 12: the summary gives a mean of 0.242 ms"),
        (RUN.partition("250.5 std")[0], "line 10: the minimum (23.9 ms) is above the mean (0.024 ms)"),
        (RUN.replace("max=26000", "max=2600"), "the mean (24.2505 ms) is above the maximum"),
        ("".join(f"{stats(us)}\n" for us in (900, 800, 700, 600)), "line 4: 4 lines of statistics"),
        (SUMMARY.replace("min=11910", "min=19910"), "line 2: the minimum"),
        (OLD_PERF_TEST.replace("0.0295", "0.0095"), "line 3: p50 (24.9 ms) is above p99"),
        (perf_test().replace("30 ms", "3 ms"), "line 4: a mean of 3 ms does not fit 300 runs"),
        (shape_groups().replace("3.60", "36.0"), "line 11: the minimum (36 ms)"),
        (ARMNN.replace("Inference time: 12.10", "Inference time: 1.10"), "line 6: a run of 1.10 ms is shorter"),
    ],
    ids=lambda value: value[:20] if value.startswith(("line", "the")) else "",
)
def test_figures_that_contradict_each_other_are_refused(text, cause):
    assert cause in read(text)[0].cause


def test_a_vlab_report_is_held_to_the_same():
    Path("report.json").write_text('{"inference_latency": {"mean": 900, "min": 9000, "max": 9900}}')
    with pytest.raises(edgemeter.EdgemeterError, match="is above the mean"):
        edgemeter.import_logs("report.json")
    assert vlab.read("r", {"inference_latency": {"mean": 900}}).latency_ms == 0.9


EVERY_LOG = (RUN, SUMMARY, partitioned((30, 4, 12)), OLD_PERF_TEST, perf_test(), shape_groups())


@pytest.mark.parametrize("text", EVERY_LOG, ids=range(len(EVERY_LOG)))
def test_a_log_cut_at_any_character_gives_no_wrong_latency(text):
    """Arm NN prints each run, so a cut log has the median of fewer."""
    right = [each.latency_ms for each in read(text)] + [95, 70.2, 70.1] * ("ArmNN" in text)
    if "shape group" in text:  # cut before that heading, nothing shows that there were several shapes
        right += [32, 31.36]
    for end in random.Random(0).sample(range(len(text) // 3, len(text)), min(150, len(text) // 2)):
        for found in read(text[:end]):
            assert isinstance(found, Exception) or np.isclose(found.latency_ms, right, 1e-3).any(), text[:end]


@pytest.mark.parametrize("paste", PASTES)
def test_pasted_logs_read_like_clean_ones(paste):
    for text in EVERY_LOG:
        assert read(PASTES[paste](text)) == read(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('model,latency_ms,note\na,10,ok\nb,20,"7 inch\nc,30,ok\n', "line 3 opens a quote"),
        ('model,latency_ms,note\na,10,"big\nb,20,small"\nc,30,ok\n', "line 2 opens a quote"),
        ('note,model,latency_ms\n"x,a,10\n"y,b,20\n', "line 2 opens a quote"),
        ("model,latency_ms\na,10 11\nb,20\n", "line 2: '10 11' is not a latency"),
        ("model,latency_ms\na,1'5\n", "is not a latency"),
        ("model\tlatency_us\na\t10.000\nb\t20.000\n", "line 2: '10.000' could have a decimal mark"),
        ("|model|latency_us|\n|a|10.000|\n", "line 2: '10.000' could have a decimal mark"),
    ],
)
def test_cells_that_can_be_read_two_ways_are_refused(cli, text, cause):
    Path("t.csv").write_text(text)
    assert cause in cli("evaluate", "--predictor", LITERT, "t.csv").error


def test_a_cell_may_span_lines_and_a_column_may_name_its_unit():
    Path("t.csv").write_text('note,model,time (us)\n"two\nlines",a,1500\n')
    assert [row[:2] for row in read_table("t.csv", "time (us)")] == [("a", 1.5)]


def test_rows_that_look_like_comments_or_totals_are_read_or_named(capsys):
    Path("t.csv").write_text("model,latency_ms\na,10\n#4,40\nmean,50\n# a remark\n")
    assert [row[:2] for row in read_table("t.csv")] == [("a", 10)]
    assert capsys.readouterr().err == "note: t.csv: left out as a comment or a total: #4 on line 3, mean on line 4\n"
    Path("#4").touch()
    assert [row[:2] for row in read_table("t.csv")] == [("a", 10), ("#4", 40)]
