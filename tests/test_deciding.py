"""Modules, `compare`, `advise`, sweeps and notebooks."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import LITERT, ONNXRUNTIME_2, PHONE, conv, node, onnx_file, weights, with_custom_op
from markdown_it import MarkdownIt
from torch import nn

import edgemeter
from edgemeter.graph.modules import module_in


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.expand, self.project = nn.Conv2d(24, width, 3, padding=1), nn.Conv2d(width, 24, 1)

    def forward(self, x):
        return x + self.project(nn.functional.hardswish(self.expand(x)))


class Net(nn.Module):
    def __init__(self, stages):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 24, 3, 2, 1), nn.Linear(24, 10)
        self.blocks = nn.Sequential(*(nn.Sequential(*map(Block, widths)) for widths in stages))

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


@pytest.fixture(scope="module")
def nets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nets")
    every = {"old": ((48,), (64, 64), (32,)), "added": ((48,), (64, 64, 64), (32,)), "wide": ((48,), (64, 64), (96,))}
    for name, stages in every.items():
        torch.export.save(torch.export.export(Net(stages).eval(), (torch.ones(1, 3, 96, 96),)), folder / f"{name}.pt2")
    return {name: str(folder / f"{name}.pt2") for name in every}


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("/layer1/layer1.0/conv1/Conv", "layer1.0.conv1"),
        ("StatefulPartitionedCall/net/relu/Relu;net/bn/batchnorm/mul_1;net/stem/convolution1", "net.stem"),
        ("net/bn/batchnorm/mul_1", "net.bn"),
        (
            "timm.a.Net/timm.b.Norm_bn1;;timm.a.Net/torch.nn.Sequential_blocks/a._Unit_0/torch.nn.Conv2d_conv_dw;2",
            "blocks.0.conv_dw",
        ),
        ("Conv_7", ""),
    ],
)
def test_modules_in_names(name, module):
    assert module_in(name) == module


def test_kernels_keep_their_modules_through_convert(nets, cli):
    edgemeter.convert(nets["old"], "old.onnx")
    for model in (nets["old"], "old.onnx"):
        kernels = {each.module: each for each in edgemeter.predict(model, PHONE).kernels if each.macs}
        assert sorted(kernels["blocks.1.1.expand"].shape) == [1, 48, 48, 64]
        assert kernels["blocks.1.1.expand"].macs == 48 * 48 * 64 * 24 * 9
        assert sum(each.macs for each in kernels.values()) == edgemeter.inspect(model).macs
    assert "\n    blocks.1 " in cli("predict", "old.onnx", "--predictor", PHONE).out


def test_a_pull_request_that_adds_a_block_fails_its_gate(nets, cli):
    result = cli("compare", nets["old"], nets["added"], "--predictor", PHONE, "--max-slower", "10%", "--json")
    (found,) = result.records
    assert (result.status, found["verdict"], found["passed"]) == (3, "slower", False)
    assert [(each["name"], each["kind"], each["base_ms"]) for each in found["changes"]] == [("blocks.1.2", "added", 0)]
    assert found["changes"][0]["new_ms"] == pytest.approx(found["new_ms"] - found["base_ms"], rel=0.02)
    alone = edgemeter.predict(nets["old"], PHONE)
    assert found["ratio_high"] / found["ratio_low"] < alone.high_ms / alone.low_ms
    assert cli("compare", nets["added"], nets["old"], "--predictor", PHONE, "--max-slower", "10%").status == 0


def test_a_wider_block_and_no_change(nets):
    assert edgemeter.compare(nets["old"], nets["wide"], PHONE).changes[0].name == "blocks.2.0"
    same = edgemeter.compare(nets["old"], nets["old"], PHONE, max_slower=0)
    assert (same.verdict, same.ratio_low, same.ratio_high, same.changes, same.passed) == ("same", 1, 1, (), True)


def test_a_new_op_of_unknown_cost_does_not_pass():
    found = edgemeter.compare(conv("tflite", size=(20, 20), channels=16), with_custom_op(), LITERT, max_slower="10%")
    assert (found.verdict, found.passed) == ("unsure", False)


def test_explain_never_calls_two_predictions_noise(nets):
    found = edgemeter.explain(*(edgemeter.predict(nets[name], PHONE) for name in ("old", "added")))
    assert [(each.cause, each.evidence.split()[:3]) for each in found.findings] == [
        ("model", ["blocks.1.2", "is", "added"])
    ]


def test_measured(cli):
    small, large = conv("onnx", path="a.onnx"), conv("onnx", size=(128, 128), path="b.onnx")
    (found,) = cli("compare", small, large, "--device", "local", "--duration", "0.05", "--json").records
    assert found["predictor"] is None and found["ratio"] == found["new_ms"] / found["base_ms"]
    assert found["ratio_low"] < found["ratio"] < found["ratio_high"] and found["changes"]


@pytest.mark.parametrize("options", ["--max-slower 10", "--max-slower -5%", "--device local", "--cpus 0"])
def test_wrong_options_of_compare(cli, options):
    assert cli("compare", conv("tflite"), "model.tflite", "--predictor", LITERT, *options.split()).status == 2


@pytest.mark.parametrize("name", ["a|b", "`<img src=x>`", "\\|[x](http://a)", "@team **x**\\", "``\n# x"])
def test_names_stay_text_in_markdown(cli, name):
    onnx_file([node("Relu", ["x"], ["y"])], {"x": [1, 64]}, path="a.onnx")
    nodes = [node("MatMul", ["x", "w"], ["h"], name), node("Relu", ["h"], ["y"])]
    onnx_file(nodes, {"x": [1, 64]}, constants={"w": weights(64, 64)}, path=(new := "*b* <i>.onnx"))
    text = cli("compare", "a.onnx", new, "--predictor", ONNXRUNTIME_2, "--format", "markdown").out
    tokens = MarkdownIt("gfm-like", {"linkify": False}).parse(text)
    inline = [child for token in tokens for child in token.children or ()]
    assert {each.type for each in inline} == {"text", "code_inline"}
    assert sum(token.type == "td_open" for token in tokens) % 7 == 0
    assert any(name[:1] in each.content for each in inline if each.type == "code_inline")


def test_a_model_that_is_over_its_budget(nets, cli):
    max_ms = edgemeter.predict(nets["old"], ONNXRUNTIME_2).latency_ms / 1.4
    options = ["--predictor", ONNXRUNTIME_2, "--max-ms", max_ms, "--verify", "--duration", "0.02", "-o", "options"]
    (found,) = (result := cli("advise", nets["old"], *options, "--json")).records
    by_kind = {each["change"].split()[0]: each for each in found["options"]}
    assert result.status == 0 and {"input", "width", "drop"} <= set(by_kind)
    assert [by_kind[kind]["retrain"] for kind in ("input", "width", "drop")] == [False, True, True]
    assert [each["retrain"] for each in found["options"]] == sorted(each["retrain"] for each in found["options"])
    for each in found["options"]:
        assert each["fits"] and each["latency_ms"] <= max_ms and each["measured_ms"] > 0
        if not each["precision"]:
            assert edgemeter.predict(each["file"], ONNXRUNTIME_2).latency_ms == pytest.approx(
                each["latency_ms"], rel=0.01
            )


def test_changes_are_mixed_and_an_impossible_budget_gives_the_nearest(nets, cli):
    ms = edgemeter.predict(nets["old"], PHONE).latency_ms
    mixed = edgemeter.advise(nets["old"], PHONE, max_ms=ms / 15)
    assert mixed.options and all(each.fits for each in mixed.options) and "; " in mixed.options[0].change
    result = cli("advise", nets["old"], "--predictor", PHONE, "--max-ms", ms / 1e4)
    assert result.status == 3 and "these come nearest" in result.out
    fitting = edgemeter.advise(nets["old"], PHONE, max_ms=2 * ms)
    assert fitting.fits and fitting.options == ()


def encoder():
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Relu", ["h"], ["y"])]
    return onnx_file(nodes, {"x": [1, "sequence", 64]}, constants={"w": weights(64, 256)})


def test_a_predicted_sweep_parses_its_model_once(cli, monkeypatch):
    from edgemeter.formats.onnx import reader

    parsed, parse = [], reader._parse
    monkeypatch.setattr(reader, "_parse", lambda data: parsed.append(1) or parse(data))
    records = cli("predict", encoder(), "--predictor", ONNXRUNTIME_2, "--dim", "sequence=16,64,32", "--json").records
    assert ([each["dims"] for each in records], len(parsed)) == ([{"sequence": each} for each in (16, 64, 32)], 1)
    alone = edgemeter.predict("model.onnx", ONNXRUNTIME_2, dims={"sequence": 64})
    assert records[1]["latency_ms"] == alone.latency_ms > records[2]["latency_ms"]
    assert "take a list" in cli("inspect", "model.onnx", "--dim", "sequence=16,64").error


def test_a_sweep_in_a_notebook():
    import pandas

    results = edgemeter.measure(encoder(), dims={"sequence": [8, 32]}, threads=[1, 2], duration=0.02)
    frame = pandas.DataFrame(results.to_rows())
    assert frame[["sequence", "threads"]].values.tolist() == [[8, 1], [8, 2], [32, 1], [32, 2]]
    assert frame.latency_ms.tolist() == [each.latency_ms for each in results]
    assert [each.input_shapes["x"][1] for each in results] == [8, 8, 32, 32]
    assert "<svg" in results._repr_html_() and len(repr(results)) < 500
    edgemeter.report(results, "points.csv", format="csv")
    assert pandas.read_csv("points.csv").sequence.tolist() == [8, 8, 32, 32]


def test_every_result_has_a_short_repr_a_view_and_rows(nets):
    predicted = edgemeter.predict(nets["old"], PHONE)
    Path("t.csv").write_text(f"model,latency_ms\n{conv('tflite')},2\n")
    for found in (
        predicted,
        edgemeter.compare(nets["old"], nets["added"], PHONE),
        edgemeter.advise(nets["old"], PHONE, max_ms=predicted.latency_ms / 1.5),
        edgemeter.explain(predicted, edgemeter.predict(nets["wide"], PHONE)),
        edgemeter.evaluate(PHONE, "t.csv"),
        edgemeter.inspect(nets["old"]),
    ):
        assert len(repr(found)) < 250 and found._repr_html_().lstrip().startswith("<")
        assert json.dumps(found.to_rows()[0]).count("{") == 1


def test_arrays_are_taken_for_data():
    model, x = encoder(), np.ones((1, 4, 64), np.float32)
    assert edgemeter.measure(model, dims={"sequence": 4}, inputs=torch.from_numpy(x), duration=0.02).latency_ms > 0
    with pytest.raises(edgemeter.EdgemeterError, match=r"shape \[1, 2, 64\] is not"):
        edgemeter.measure(model, dims={"sequence": 4}, inputs={"x": x[:, :2]})
    for data in (np.stack([x[0]] * 5), [{"x": x}] * 5, (each for each in [x] * 5)):
        found = edgemeter.quantize(model, "small.onnx", to="fp16", data=data, dims={"sequence": 4}, duration=0.02)
        assert found.check.samples == 5


def chain(widths, path):
    """Named as Keras names its layers, under the model's own name."""
    names, sizes = ["x", *(f"h{i}" for i in range(len(widths))), "y"], [64, *widths, 64]
    nodes = [
        node("MatMul", [names[i], f"w{i}"], [names[i + 1]], f"model_4/dense_{i}/MatMul") for i in range(len(sizes) - 1)
    ]
    constants = {f"w{i}": weights(*sizes[i : i + 2]) for i in range(len(sizes) - 1)}
    return onnx_file(nodes, {"x": [1, 64]}, constants=constants, path=path)


def test_a_change_is_never_named_for_the_whole_model():
    found = edgemeter.compare(chain([512] * 3, "a.onnx"), chain([512, 256, 512], "b.onnx"), ONNXRUNTIME_2)
    assert {each.name for each in found.changes} == {"model_4.dense_1", "model_4.dense_2"}


def test_the_least_change_whose_whole_interval_fits_is_offered():
    ms = edgemeter.predict(model := chain([2048], "a.onnx"), ONNXRUNTIME_2).latency_ms
    *_, option = edgemeter.advise(model, ONNXRUNTIME_2, max_ms=0.7 * ms).options
    assert option.change.startswith("width") and option.fits and 0.55 * ms < option.high_ms <= 0.7 * ms
