import re

import pytest
from helpers import LITERT, node, onnx_file

import edgemeter
from edgemeter.cli import commands
from edgemeter.cli.graphs import graph
from edgemeter.records.durations import seconds


@pytest.mark.parametrize(
    "name",
    [name for name, each in commands.commands.items() if not each.hidden]
    + [f"graph {name}" for name in graph.commands],
)
def test_help_has_an_example(cli, name):
    result = cli(*name.split(), "--help")
    assert result.status == 0
    assert f"Example:\n    edgemeter {name}" in result.out


@pytest.mark.parametrize(
    "arguments",
    [
        "measure MODEL --num-runs 3",
        "measure MODEL --threads 0",
        "measure MODEL --cpus 4000",
        "measure MODEL --delegate gpu",
        "measure MODEL --runtime tflite2",
        "measure MODEL --device usb://1",
        "measure MODEL --duration soon",
        "measure MODEL --pace-ms nan",
        "measure MODEL --percentile 50",
        "measure MODEL --input-shape x=1,a",
        "measure MODEL -o absent/m.json",
        "predict MODEL --op-cost Loop",
        "predict MODEL --max-ms nan",
        "predict",
        "build --budget 1s",
        "fly",
    ],
)
def test_usage_errors_exit_with_2(cli, examples, arguments):
    result = cli(*(examples["tflite"] if word == "MODEL" else word for word in arguments.split()))
    assert (result.status, result.out) == (2, "")
    assert result.error.endswith(".")


def test_a_typographic_dash_is_not_ignored(cli, examples):
    assert cli("predict", examples["tflite"], "--predictor", LITERT, "\u2013max-ms=1").status == 1


def test_the_wrong_runtime_for_a_format(cli, examples):
    assert "Use the runtime onnxruntime" in cli("measure", examples["onnx"], "--runtime", "litert").error


def test_json_has_one_line_for_each_input(cli, examples):
    result = cli("inspect", examples["tflite"], "absent", examples["onnx"], "--json", "--input-shape", "other=1,2")
    first, bad, second = result.records
    assert (result.status, set(bad)) == (1, {"model", "error"})
    assert {"model", "format", "ops", "macs", "parameters", "inputs", "outputs"} <= set(first)
    assert (first["macs"], first["inputs"][0]["name"]) == (second["macs"], "image")
    assert first["warnings"] == ["it has no input called other"]


def test_lengths_of_time():
    assert [seconds(text, "") for text in ("90", "200ms", "10m", "1m30s", "1.5 h", 2)] == [
        90,
        0.2,
        600,
        90,
        5400,
        2,
    ]


def test_every_public_name_resolves():
    assert all(getattr(edgemeter, name) for name in edgemeter.__all__)


def test_help_groups_every_command_and_cuts_no_summary_short(cli):
    text = cli("--help").out
    listed = re.findall(r"(?m)^  (\w+)  ", text)
    assert sorted(listed) == sorted(name for name, each in commands.commands.items() if not each.hidden)
    assert "Predict and decide:" in text and not re.search(r"\w\.\.\.$", text + cli("graph", "--help").out, re.M)


def test_pythons_errors_name_pythons_arguments(cli):
    model = onnx_file([node("Relu", ["x"], ["y"])], {"x": [1, "length"]})
    with pytest.raises(edgemeter.EdgemeterError) as raised:
        edgemeter.predict(model, LITERT)
    assert raised.value.fix == 'Give each N in input_shapes={"x": (1, N)}, or in dims={"length": N}'
    assert "--input-shape x=1,N" in cli("predict", model, "--predictor", LITERT).error
