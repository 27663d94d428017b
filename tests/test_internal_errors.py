"""A fault of ours is never blamed on the user's file, and damage is never taken for a fault of ours."""

import json
import random
import zipfile
from pathlib import Path

import msgspec
import numpy as np
import onnx
import pytest
import torch
from helpers import LITERT, ONNXRUNTIME_2, conv, refusal_allowed
from onnx.backend.test.case.node import collect_testcases
from tf_models import keras

import edgemeter
from edgemeter.formats.input_shapes import FreeDimensions
from edgemeter.formats.reading import read_bytes, reading
from edgemeter.formats.torch.reader import read_program
from edgemeter.formats.writing import new_builder
from edgemeter.graph.verify import verify
from edgemeter.lowering import loops, sizing
from edgemeter.lowering.rows import SIZE_FIELDS
from edgemeter.predicting.predictor import engine_of
from edgemeter.predictor.features import Features
from edgemeter.records.errors import InternalError
from edgemeter.training.probes.specs import draw_net, runnable, specs_for


def planted(*_, **__):
    raise AttributeError("planted")


@pytest.mark.parametrize(
    ("ending", "where"),
    [
        ("tflite", "formats.tflite.reader.describe"),
        ("onnx", "formats.onnx.reader.describe"),
        ("json", "formats.tensorflow.ops.describe"),
        ("onnx", "predictor.engine.estimate_many"),
    ],
)
def test_a_planted_fault_is_one_line_and_debug_shows_where(cli, monkeypatch, ending, where):
    if ending == "json":
        cli("get_ir", conv("tflite"), "-o", "model.json")
    command = ["predict", "model.json" if ending == "json" else conv(ending), "--predictor", LITERT]
    monkeypatch.setattr(f"edgemeter.{where}", planted)
    result = cli(*command, is_our_fault=True)
    assert result.status == 1 and "internal error (AttributeError: planted)" in result.error
    lines = cli("--debug", *command, is_our_fault=True).err.splitlines()
    assert lines[0].startswith("Traceback") and any("in planted" in line for line in lines)
    assert lines[-1] == result.error


@pytest.mark.parametrize("where", ["tensorflow.ops.describe", "torch.ops.describe"])
def test_a_fault_in_a_frameworks_reader_is_ours_too(monkeypatch, where):
    monkeypatch.setattr(f"edgemeter.formats.{where}", planted)
    layers = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    with pytest.raises(InternalError, match="planted"):
        edgemeter.load(layers if "tensorflow" in where else torch.nn.Linear(4, 2), input_shapes={"": (1, 4)})


def test_mutants_of_a_pytorch_export_are_read_or_refused():
    layers = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 3), torch.nn.MaxPool2d(2), torch.nn.Linear(3, 2))
    torch.export.save(torch.export.export(layers, (torch.ones(1, 2, 8, 8),)), "model.pt2")
    with zipfile.ZipFile("model.pt2") as archive:
        document = archive.read(next(name for name in archive.namelist() if name.endswith("models/model.json")))
    predictor, draws, refused = edgemeter.Predictor.load(LITERT), random.Random(0), 0
    for _ in range(1500):
        inner = mutant = json.loads(document)["graph_module"]
        while True:
            key = draws.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
            if not (isinstance(inner[key], dict | list) and inner[key]) or draws.random() < 0.1:
                break
            inner = inner[key]
        inner[key] = draws.choice((None, 0, -1, 2.5, "", "x", [], [1], {}))
        try:
            with reading("mutant", "PyTorch"):
                predictor.predict(read_program("mutant", json.dumps({"graph_module": mutant}).encode(), {}))
        except edgemeter.EdgemeterError as error:
            assert not isinstance(error, InternalError), error
            refused += 1
    assert 100 < refused < 1400


def test_a_fault_in_a_sizer_is_not_blamed_on_the_model(cli, monkeypatch):
    monkeypatch.setattr(sizing, "_sized", {})
    monkeypatch.setitem(loops.SIZERS, "conv", lambda *_: {}["planted"])
    assert "internal error (KeyError" in cli("predict", conv("tflite"), "--predictor", LITERT, is_our_fault=True).error


def test_a_graph_that_breaks_its_schema_is_blamed_by_the_op():
    graph = edgemeter.load(conv("tflite"))
    graph.nodes[0].attrs = None
    with pytest.raises(
        edgemeter.EdgemeterError, match=r"do not fit together: the CONV_2D \S+ needs attributes of the type Window"
    ):
        edgemeter.predict(graph, LITERT)


def test_debug_shows_the_cause_of_an_ordinary_error(cli):
    Path("cut.tflite").write_bytes(Path(conv("tflite")).read_bytes()[:60])
    assert "DamagedModel" in cli("--debug", "inspect", "cut.tflite").err
    assert "cut short or damaged" in cli("inspect", "cut.tflite").error


@pytest.mark.parametrize(("model_format", "stored"), [("tflite", LITERT), ("onnx", LITERT), ("onnx", ONNXRUNTIME_2)])
def test_probes_verify_and_their_mutants_are_predicted_or_refused(model_format, stored):
    predictor = edgemeter.Predictor.load(stored)
    draws, outcomes = random.Random(0), set()
    for spec in (spec for spec in specs_for(model_format) if not spec.generator.whole):
        graph, data = runnable(draw_net(spec, model_format, 0, 0.01), spec.name)
        verify(graph)
        for _ in range(20 if len(data) < 5000 else 0):
            mutant = bytearray(data)
            mutant[draws.randrange(len(data))] = draws.choice((0, 1, 2, 3, 255, draws.randrange(256)))
            try:
                outcomes.add(type(predictor.predict(read_bytes("mutant", bytes(mutant)))))
            except edgemeter.EdgemeterError as error:
                assert not isinstance(error, InternalError), (spec.name, error)
                outcomes.add(type(error))
    assert outcomes - {FreeDimensions} == {edgemeter.Prediction, edgemeter.EdgemeterError}


@pytest.mark.filterwarnings("ignore")
def test_an_onnx_attribute_of_any_other_type_is_predicted_or_refused():
    predictor = edgemeter.Predictor.load(ONNXRUNTIME_2)
    models = (case.model for case in collect_testcases() if len(case.model.graph.node) == 1)
    by_attribute = {(x.graph.node[0].op_type, each.name): x for x in models for each in x.graph.node[0].attribute}
    assert ("Conv", "auto_pad") in by_attribute
    for (_, name), model in by_attribute.items():
        others = [onnx.helper.make_attribute(name, value) for value in (1, 1.5, "x", [1, 2], [1.5], ["x"])]
        for other in (onnx.AttributeProto(name=name), *others):
            mutant = onnx.load_from_string(model.SerializeToString())
            next(each for each in mutant.graph.node[0].attribute if each.name == name).CopyFrom(other)
            with refusal_allowed():
                predictor.predict(mutant.SerializeToString())


def test_an_op_whose_first_result_is_empty_and_second_is_not_is_damage():
    net = new_builder("tflite")
    net.reduce(net.input((4, 8)), "mean", [1]).shape = (4, 0)
    net.nodes[-1].outputs += (net.tensor((4, 1)),)
    with pytest.raises(edgemeter.EdgemeterError, match=r"do not fit together.*empty first result"):
        edgemeter.predict(net.graph(), "cortexA76cpu_tflite21")


@pytest.mark.filterwarnings("error")
def test_sizes_past_float32_raise_no_warning():
    models = engine_of(edgemeter.Predictor.load("cortexA76cpu_tflite21")).cost_models
    huge = Features(np.full((len(models.own_keys), len(SIZE_FIELDS)), 1e15), [np.ones(len(models.own_keys))] * 2)
    factors = models.correction(np.arange(len(models.own_keys)), huge)
    assert np.isfinite(factors).all() and (factors != 1).any()


def test_a_sum_with_an_empty_operand_and_a_result_is_damage():
    net = new_builder("tflite")
    operands = [net.input((1, 4)), net.input((4,))]
    net.op("add", operands).shape, operands[1].shape = (), (0,)
    with pytest.raises(edgemeter.EdgemeterError, match=r"do not fit together.*from an empty tensor"):
        edgemeter.predict(net.graph(), "cortexA76cpu_tflite21")


def test_a_window_of_negative_size_is_damage():
    net = new_builder("tflite")
    net.pool(net.input((1, 8, 8, 4)), "max_pool", 2, 2)
    net.nodes[-1].attrs = msgspec.structs.replace(net.nodes[-1].attrs, kernel=(1, -2))
    with pytest.raises(edgemeter.EdgemeterError, match=r"do not fit together.*a kernel.*below 1"):
        edgemeter.predict(net.graph(), "cortexA76cpu_tflite21")
