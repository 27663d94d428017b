"""Named dimensions: `--dim` and `dims=`."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import LITERT, conv, edit_tflite, info, node, onnx_file, weights
from tf_models import keras

import edgemeter

DIMS = {"sequence": 8, "past": 24}


def decoder():
    inputs = [info("x", ["N", "sequence", 16]), info("cache", ["N", 16, "past"])]
    inputs.append(info("mask", ["N", "past + sequence"], np.float32))
    nodes = [node("MatMul", ["x", "w"], ["q"]), node("MatMul", ["q", "cache"], ["y"]), node("Neg", ["mask"], ["z"])]
    return onnx_file(nodes, inputs, ("y", "z"), {"w": weights(16, 16)})


def shapes(found):
    return [port.shape for port in found.inputs]


def test_a_dimension_holds_in_every_input_and_in_sums(cli):
    (record,) = cli("inspect", decoder(), "--dim", "sequence=8", "--dim", "past=24", "--dim=batch=2", "--json").records
    assert [port["shape"] for port in record["inputs"]] == [[2, 8, 16], [2, 16, 24], [2, 32]]
    assert (record["macs"], record["warnings"]) == (2 * 8 * 16 * (16 + 24), [])
    mixed = edgemeter.inspect(decoder(), input_shapes={"x": (3, 5, 16)}, dims={"past": 2})
    assert shapes(mixed) == [(3, 5, 16), (3, 16, 2), (3, 7)]


def test_every_function_takes_them():
    model, predictor = decoder(), edgemeter.Predictor.load(LITERT)
    stated = {"x": (1, 8, 16), "cache": (1, 16, 24), "mask": (1, 32)}
    expected = predictor.predict(model, input_shapes=stated).latency_ms
    found = [predictor.predict(model, dims=DIMS), edgemeter.predict(model, predictor, dims=DIMS)]
    found += [*predictor.predict_many([model], dims=DIMS), *edgemeter.predict_many(model, LITERT, dims=DIMS, workers=2)]
    assert [each.latency_ms for each in found] == [expected] * 4
    measured = [edgemeter.measure(model, dims=DIMS, duration=0.01)]
    measured += edgemeter.measure_many([model], dims=DIMS, duration=0.01)
    assert [each.input_shapes for each in measured] == [stated] * 2
    assert shapes(edgemeter.convert(model, "ir.json", dims=DIMS)) == list(stated.values())
    assert shapes(edgemeter.quantize(model, "half.onnx", to="fp16", dims=DIMS, duration=0.01)) == list(stated.values())
    Path("times.csv").write_text(f"model,latency_ms\n{model},{expected}\n")
    assert edgemeter.evaluate(predictor, "times.csv", dims=DIMS).median_error == pytest.approx(0, abs=1e-4)


def test_a_loaded_graph_takes_other_sizes_and_keeps_the_rest():
    graph = pickle.loads(pickle.dumps(edgemeter.load(decoder(), dims=DIMS)))
    assert shapes(edgemeter.inspect(graph, dims={"sequence": 1})) == [(1, 1, 16), (1, 16, 24), (1, 25)]
    assert shapes(edgemeter.inspect(graph)) == [(1, 8, 16), (1, 16, 24), (1, 32)]
    assert edgemeter.measure(graph, dims={"past": 2}, duration=0.01).input_shapes["mask"] == (1, 10)


def test_an_onnx_model_is_parsed_once_for_any_number_of_sizes():
    graphs = [edgemeter.load(model, dims=DIMS) for model in (decoder(), onnx.load(decoder()))]
    Path(decoder()).unlink()
    for graph in graphs:
        assert [edgemeter.load(graph, dims={"past": n}).outputs[0].shape for n in (1, 9)] == [(1, 8, 1), (1, 8, 9)]


def test_batch_names_a_batch_that_has_no_name():
    def free(model):
        image = model.subgraphs[0].tensors[model.subgraphs[0].inputs[0]]
        image.shapeSignature = [-1, *image.shape[1:]]

    fixed, model = edgemeter.inspect(conv("tflite")), edit_tflite(conv("tflite"), free)
    assert edgemeter.inspect(model, dims={"batch": 3}).macs == 3 * fixed.macs
    layers = keras.Sequential([keras.Input((4,), name="x"), keras.layers.Dense(2)])
    assert edgemeter.measure(layers, dims={"batch": 5}, duration=0.01).input_shapes.popitem()[1] == (5, 4)


def test_of_several_models_each_takes_the_names_that_it_has(cli):
    result = cli("inspect", decoder(), conv("tflite"), "--dim", "sequence=8", "--dim", "past=24")
    assert result.status == 0 and "model.tflite: it has no dimension called sequence" in result.err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "or in --dim sequence=N --dim past=N"),
        ("--dim seq=8", "no dimension is called 'seq'. Use one of: N, batch, sequence, past"),
        ("--dim sequence=8 --input-shape x=1,9,16", "sequence is given as 8, and as 9 in the shape of x"),
        ("--dim sequence=8 --dim sequence=9", "given twice for sequence"),
        ("--dim sequence=-1", "is not NAME=64"),
        ("--dim 64", "is not NAME=64"),
    ],
)
def test_a_wrong_dimension_is_named(cli, options, cause):
    assert cause in cli("predict", decoder(), "--predictor", LITERT, *options.split()).error


@pytest.mark.parametrize("dims", [{"sequence": 2.5}, {"sequence": -1}, 64, {1: 2}])
def test_a_wrong_argument_is_named(dims):
    with pytest.raises(edgemeter.EdgemeterError, match=r"^dims: "):
        edgemeter.load(decoder(), dims=dims)
