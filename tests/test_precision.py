"""`predict --precision`, held to the files that each runtime's own quantizer writes."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import LITERT, ONNXRUNTIME_2, PHONE, conv, random_net

import edgemeter
from edgemeter.formats.writing import write_model
from edgemeter.lowering.buffers import buffers
from edgemeter.lowering.quantizers import PRECISIONS
from edgemeter.predicting.predictor import stored_of
from edgemeter.predictor.lowering import lower_for
from edgemeter.training.probes.specs import draw_net, specs_for

PREDICTORS = {"tflite": LITERT, "onnx": ONNXRUNTIME_2}


def network(family, model_format, seed=0):
    spec = next(each for each in specs_for(model_format) if each.name == f"{family}_network/float32")
    Path(path := f"float.{model_format}").write_bytes(write_model(draw_net(spec, model_format, seed, 0.1)))
    return path


def lowered(path, model_format, precision=None):
    rules = frozenset(stored_of(edgemeter.Predictor.load(PREDICTORS[model_format])).rules)
    return lower_for(edgemeter.load(path), rules, model_format, precision=precision)


def by_onnx_runtime(path, precision):
    import onnx
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    if precision == "int8":
        feeds = iter([{each.name: np.ones(each.shape, "f") for each in edgemeter.inspect(path).inputs}])
        reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(path, "small.onnx", reader, activation_type=unsigned, per_channel=True)
    elif precision == "dynamic":
        floats = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantization.quantize_dynamic(path, "small.onnx", op_types_to_quantize=["MatMul"], extra_options=floats)
    else:
        quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=32, is_symmetric=True, accuracy_level=4)
        quantizer.process()
        onnx.save(quantizer.model.model, "small.onnx")
    return "small.onnx"


@pytest.mark.parametrize(
    ("model_format", "family", "precision"),
    [
        ("tflite", "mobile", "int8"),
        ("tflite", "pyramid", "int8"),
        ("tflite", "encoder", "dynamic"),
        ("onnx", "mobile", "int8"),
        ("onnx", "branching", "int8"),
        ("onnx", "encoder", "dynamic"),
        ("onnx", "decoder", "int4"),
    ],
)
def test_it_prices_what_the_quantizer_writes(model_format, family, precision):
    path, real = network(family, model_format), "small.tflite"
    if model_format == "onnx":
        real = by_onnx_runtime(path, precision)
    else:
        edgemeter.quantize(path, real, to=precision, tolerance=float("inf"))
    both = lowered(path, model_format, precision), lowered(real, model_format)
    ours, theirs = (Counter(k.key for k in each.kernels if k.family in ("conv", "matmul")) for each in both)
    assert ours == theirs and any("float32" not in key for key in ours)
    found = edgemeter.predict(path, PREDICTORS[model_format], precision=precision)
    assert found.precision == precision
    assert found.latency_ms == pytest.approx(edgemeter.predict(real, PREDICTORS[model_format]).latency_ms, rel=0.1)


@pytest.mark.parametrize("runtime_format", PREDICTORS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_op_is_still_in_one_place_and_every_tensor_is_written_before_it_is_read(runtime_format, precision):
    for seed in range(8):
        graph = edgemeter.load(random_net(seed, ("tflite", "onnx")[seed % 2]))
        found = lowered(graph, runtime_format, precision)
        placed = [*found.free, *(node for each in found.kernels for node in (each.node, *each.merged))]
        assert Counter(node for node in placed if not node.source_op.startswith("(")) == Counter(graph.nodes), seed
        for tensor, first, last in buffers(found):
            assert first <= last and (first >= 0 or tensor in found.inputs), (seed, tensor.name)


def test_a_quantized_model_and_an_unknown_precision_are_refused(cli):
    error = cli("predict", conv("tflite", precision="int8"), "--predictor", LITERT, "--precision", "int4").error
    assert "it is quantized already. Leave out --precision" in error
    with pytest.raises(edgemeter.EdgemeterError, match="precision: 'int3' is not a precision"):
        edgemeter.predict(conv("tflite"), LITERT, precision="int3")


def test_a_predictor_that_never_timed_the_precision_proves_only_a_distant_budget():
    ms = edgemeter.predict(conv("onnx"), PHONE, precision="int8").latency_ms
    found = [edgemeter.predict("model.onnx", PHONE, precision="int8", max_ms=times * ms) for times in (1.5, 100)]
    assert [each.verdict for each in found] == ["unproven", "fits"]
