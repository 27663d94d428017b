"""Our own rules for ONNX shapes and computed values, held to ONNX Runtime's results on drawn ops."""

import random
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from helpers import LITERT, SHARED, needs_shared, node, onnx_file
from onnx import numpy_helper

import edgemeter
from edgemeter.formats.reading import read_model


def draws(draw):
    """Each op with its attributes and operands. Some are invalid, as a file's may be."""
    shape = [draw.randint(1, 3) for _ in range(draw.randint(1, 3))]

    def ints(count, low=-3, high=3):
        return np.array([draw.randint(low, high) for _ in range(count)])

    def like(sizes):
        return ints(int(np.prod(sizes)), -9, 9).reshape(sizes)

    x, other = like(shape), like([draw.choice((1, size, size)) for size in shape[draw.randrange(len(shape)) :]])
    axis, axes, divisor = draw.randint(-3, 2), ints(draw.randint(1, 2), -3, 2), np.where(other == 0, 2, other)
    axes = axes[: len(set(axes % len(shape)))]  # no axis twice
    real, keep = np.abs(x / 4).astype(np.float32), {"keepdims": draw.randrange(2)}
    for op in ("Add", "Sub", "Mul", "Max", "Min", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"):
        yield op, {}, [x, other]
    for op in ("Abs", "Ceil", "Floor", "Neg", "Round", "Sqrt", "Identity", "Reciprocal"):
        yield op, {}, [real + 1]
    yield from ((op, {}, [x > 0, other > 0]) for op in ("And", "Or"))
    yield from ((op, {"axes": axes.tolist(), **keep}, [x]) for op in ("ReduceMax", "ReduceMin"))
    yield from ((op, {}, [x, axes]) for op in ("Squeeze", "Unsqueeze"))
    yield "Squeeze", {}, [x]
    yield "Not", {}, [x > 0]
    yield "Div", {}, [x, divisor]
    yield "Mod", {"fmod": draw.randrange(2)}, [x, divisor]
    yield "Where", {}, [other > 0, x, other]
    yield "Cast", {"to": draw.choice((1, 6, 7, 9))}, [real]
    yield "ReduceSum", keep, [x, axes]
    yield "Reshape", {}, [x, ints(draw.randint(1, 3), -1, 3)]
    yield "Flatten", {"axis": axis}, [x]
    yield "Transpose", {"perm": draw.sample(range(len(shape)), len(shape))} if axis else {}, [x]
    yield "Concat", {"axis": axis}, [x, x, draw.choice((x, other))]
    yield "Gather", {"axis": axis}, [x, draw.choice((ints(2, -1, 0), np.array(0)))]
    yield "Slice", {}, [x, ints(len(axes), -5, 5), ints(len(axes), -5, 5), axes, ints(len(axes)) | 1]
    yield "Expand", {}, [other, np.array([2, *shape])]
    yield "Tile", {}, [x, ints(len(shape), 1, 2)]
    yield "Shape", {"start": axis}, [x]
    yield "ConstantOfShape", {"value": numpy_helper.from_array(ints(1))} if axis else {}, [np.array(shape)]
    yield "Range", {}, [*ints(2, -9, 9), ints(1)[0] | 1]


def test_shapes_types_and_values_are_the_runtimes():
    settings, compared = onnxruntime.SessionOptions(), set()
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    for seed in range(40):
        for op, attrs, operands in draws(random.Random(seed)):
            stored = {f"x{index}": each for index, each in enumerate(operands)}
            path = onnx_file([node(op, list(stored), ["y"], **attrs)], {}, constants=stored)
            try:
                (right,) = onnxruntime.InferenceSession(path, settings, enable_fallback=0).run(None, {})
            except Exception:  # the runtime refuses these operands
                continue
            (found,) = read_model(path).outputs
            assert (found.shape, found.dtype) == (right.shape, right.dtype.name), (op, attrs, operands)
            np.testing.assert_allclose(found.value * 1.0, right * 1.0, 1e-6, err_msg=f"{op} {attrs} {operands}")
            compared.add(op)
    assert compared == {op for op, _, _ in draws(random.Random(0))}


@needs_shared
def test_common_models_are_predicted_without_importing_onnx():
    names = ("mobilenet_v2_035_128", "light_resnet50", "micro_kws_qdq", "micro_kws_qoperator", "ultraface_rfb_320")
    script = "import sys, edgemeter; [edgemeter.predict(m, sys.argv[1]) for m in sys.argv[2:]]; print(*sys.modules)"
    models = [SHARED / "onnx" / f"{name}.onnx" for name in names]
    loaded = subprocess.check_output([sys.executable, "-c", script, LITERT, *models], text=True).split()
    assert "google.protobuf" in loaded and "onnx" not in loaded


def test_an_op_without_a_rule_is_left_to_the_onnx_package():
    model = onnx_file([node("DepthToSpace", ["x"], ["y"], blocksize=2)], {"x": [1, 8, 3, 3]})
    assert read_model(model).outputs[0].shape == (1, 2, 6, 6)
    with pytest.raises(edgemeter.EdgemeterError, match="shapes do not fit at Add"):
        edgemeter.load(onnx_file([node("Add", ["x", "z"], ["y"])], {"x": [2, 3], "z": [2, 4]}))
