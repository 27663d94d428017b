"""How well a quantized model agrees with its float form, and the layers that must stay in float."""

import numpy as np
import pytest
from helpers import built, edit_tflite, node, onnx_file
from PIL import Image

import edgemeter
from edgemeter.prepare.images import read_image
from edgemeter.prepare.quantization.agreement import agreement, expected_agreement, share_of
from edgemeter.prepare.quantization.calibration import clipped
from edgemeter.prepare.repair.observing import observe

WIDTH, LAYERS, PLANTED = 32, 6, 3
RANDOM = np.random.default_rng(0)
SAMPLES = RANDOM.normal(size=(120, 1, WIDTH)).astype(np.float32)
QUICK = {"duration": 0.02}


def matrices(outlier):
    """Rotations, as output by input. In the planted one, huge weights read a channel that is always 0."""
    found = [
        np.linalg.qr(np.random.default_rng(i).normal(size=(WIDTH, WIDTH)))[0].astype(np.float32) for i in range(LAYERS)
    ]
    if outlier:
        found[PLANTED - 1][0], found[PLANTED][:, 0] = 0, 60
    return found


def stack(model_format, outlier=False):
    weights = matrices(outlier)
    if model_format == "onnx":
        names = ["x", *(f"h{i}" for i in range(LAYERS - 1)), "y"]
        nodes = [node("MatMul", [names[i], f"w{i}"], [names[i + 1]], f"layer{i}") for i in range(LAYERS)]
        return onnx_file(nodes, {"x": [1, WIDTH]}, constants={f"w{i}": each.T for i, each in enumerate(weights)})

    def build(net):
        x = net.input((1, WIDTH))
        for _ in weights:
            x = net.dense(x, WIDTH)

    def fill(model):
        (graph,) = model.subgraphs
        for i, (op, matrix) in enumerate(zip(graph.operators, weights, strict=True)):
            for slot, values in zip(op.inputs[1:], (matrix, np.zeros(WIDTH, np.float32)), strict=True):
                model.buffers.append(type(model.buffers[0])())
                model.buffers[-1].data = np.frombuffer(values.tobytes(), np.uint8)
                graph.tensors[slot].buffer = len(model.buffers) - 1
            graph.tensors[op.outputs[0]].name = f"layer{i}"

    return edit_tflite(built("tflite", build), fill)


@pytest.mark.parametrize("model_format", ["onnx", "tflite"])
def test_the_search_finds_a_planted_layer_and_leaves_the_rest_in_8_bits(cli, model_format):
    np.save("samples.npy", SAMPLES)
    model, output = stack(model_format, outlier=True), f"small.{model_format}"
    options = "--to", "int8", "--data", "samples.npy", "--task", "embedding", "--duration", 0.02, "-o", output
    options += ("--no-repair",)
    assert "agrees with its float form on only" in cli("quantize", model, *options, "--tolerance", "inf").err
    found = edgemeter.quantize(model, output, data=SAMPLES, task="embedding", min_agreement=0.99, repair=False, **QUICK)
    assert [(each.name, each.layers) for each in found.layer_errors if each.in_float] == [(f"layer{PLANTED}", 1)]
    assert found.layer_errors[0].in_float and found.check.agreement >= 0.99 and found.check.held_out
    stored = [
        each.dtype
        for op in edgemeter.load(output).nodes
        for each in op.inputs
        if each.constant and each.size == WIDTH**2
    ]
    assert sorted(stored) == ["float32", *["int8"] * (LAYERS - 1)]
    assert "error alone" in cli("quantize", model, *options, "--min-agreement", 0.99).out


@pytest.mark.parametrize("model_format", ["onnx", "tflite"])
def test_a_repair_mends_the_planted_layer_in_8_bits(model_format):
    found = edgemeter.quantize(
        stack(model_format, True), f"small.{model_format}", data=SAMPLES, task="embedding", **QUICK
    )
    assert found.check.agreement > 0.99 and any("equalized" in note for note in found.notes)


def test_no_sample_that_calibrates_also_checks(monkeypatch):
    from edgemeter.prepare.onnx.float_model import OnnxFloatModel
    from edgemeter.prepare.quantization import judging

    seen, checked, runs, check = [], [], OnnxFloatModel.runs, judging.check_file
    monkeypatch.setattr(OnnxFloatModel, "runs", lambda self, rows: (seen.extend(rows), runs(self, rows))[1])
    monkeypatch.setattr(judging, "check_file", lambda first, *more: (checked.append(first), check(first, *more))[1])
    found = edgemeter.quantize(stack("onnx"), "small.onnx", data=SAMPLES, **QUICK)
    assert (len(seen), found.check.samples) == (60, 60)
    assert {x.tobytes() for (x,) in seen}.isdisjoint(x.tobytes() for (x,) in checked[-1].samples)


def test_an_agreement_that_cannot_be_had_writes_nothing():
    with pytest.raises(edgemeter.NoGain, match=r"the best reaches 99\.9%"):
        edgemeter.quantize(stack("onnx"), "small.onnx", data=SAMPLES, task="embedding", min_agreement=1, **QUICK)


@pytest.mark.parametrize("model_format", ["onnx", "tflite"])
def test_four_bits_and_each_calibration(model_format):
    model, output = stack(model_format), f"small.{model_format}"
    found = edgemeter.quantize(model, output, to="int4", task="embedding", tolerance=2, **QUICK)
    assert 0.8 < found.check.agreement < 0.999 and edgemeter.inspect(output).macs == LAYERS * WIDTH**2
    for method in ("minmax", "error", "percentile", "average", "entropy"):
        found = edgemeter.quantize(
            model, output, data=SAMPLES, calibration=method, task="embedding", tolerance=2, **QUICK
        )
        assert found.calibration == method and found.check.agreement > (0.9 if method == "average" else 0.99)


def test_clipping_gives_up_rare_values():
    values = RANDOM.normal(size=(32, 400_000)).astype(np.float32)
    values[0, 0] = 50
    seen = observe([{"t": each} for each in values], len(values), {})["t"]
    assert clipped(seen, "minmax")[1] == 50
    for method in ("error", "percentile", "average", "entropy"):
        assert 2 < clipped(seen, method)[1] < 43


def test_a_range_stops_where_the_activation_saturates():
    seen = observe([{"t": 30 * RANDOM.normal(size=4096).astype(np.float32)}], 1, {})["t"]
    low, high = clipped(seen, "error", (-6, np.inf))
    assert low == -6 and high > 60


@pytest.mark.parametrize(("bits", "largest"), [(7, 64), (8, 127)])
def test_weight_bits(bits, largest):
    import onnx

    edgemeter.quantize(stack("onnx"), "small.onnx", data=SAMPLES, weight_bits=bits, **QUICK)
    stored = [onnx.numpy_helper.to_array(each) for each in onnx.load("small.onnx").graph.initializer]
    assert max(np.abs(each).max() for each in stored if each.size == WIDTH**2) == largest


@pytest.mark.parametrize(
    "options",
    [
        "--to int8 --min-agreement 0.9",
        "--to fp16 --calibration entropy",
        "--to int8 --weight-bits 3",
        "--to int8 --min-agreement 98 --data .",
    ],
)
def test_wrong_options(cli, options):
    assert cli("quantize", stack("onnx"), *options.split(), "-o", "small.onnx").status == 2


def test_what_agreement_means():
    scores = [[np.array([[1.0, 2, 3]])], [np.array([[3.0, 2, 1]])]]
    assert agreement("classifier", scores, [scores[0], scores[0]]) == 0.5
    assert agreement("embedding", [[np.array([1.0, 0])]], [[np.array([1.0, 1])]]) == pytest.approx(0.5**0.5)
    boxes = np.array([[[0, 0, 10, 10], [50, 50, 90, 90], [0, 0, 100, 100.0]]])
    classes = np.array([[[0.9, 0.2], [0.3, 0.8], [0.01, 0.02]]])
    old = [[boxes, classes]]
    assert agreement("detector", old, [[boxes[:, ::-1] + 1, classes[:, ::-1]]]) == 1
    assert agreement("detector", old, [[boxes + np.array([[[20], [0], [0]]]), classes]]) == 0.5
    assert agreement("detector", old, [[boxes, classes[..., ::-1]]]) == 0


def test_a_shares_interval_comes_from_the_number_of_samples():
    """The figures are Wilson's at 90%, and Student's."""
    few, many = (share_of(np.r_[np.ones(49 * times), np.zeros(times)]) for times in (1, 10))
    assert (few.low, few.high, many.low, many.high) == pytest.approx((0.9152, 0.9955, 0.9668, 0.9880), abs=2e-4)
    assert share_of(np.ones(50)).low == pytest.approx(50 / (50 + 1.645**2), abs=1e-4)
    similar = share_of(np.array([0.90, 0.92, 0.94, 0.96]))
    assert (similar.low, similar.high) == pytest.approx((0.8996, 0.9604), abs=2e-4)


def test_lucky_near_ties_do_not_pass_for_agreement():
    """Each error is as large as the closest leads, and only happens to point the right way there."""
    leads = np.linspace(0.01, 3, 100)
    errors = np.where(leads < 0.3, 0.3, -0.3)
    old, new = ([[np.array([[x, 0.0]])] for x in each] for each in (leads, leads + errors))
    assert agreement("classifier", old, new) == 1 and expected_agreement("classifier", old, new) < 0.98
    assert expected_agreement("classifier", old, old) == 1


def test_pixels_take_a_mean_and_a_deviation(tmp_path):
    Image.new("RGB", (2, 2), (255, 0, 51)).save(path := tmp_path / "a.png")
    found = read_image(path, "x", (1, 3, 2, 2), "float32", "0.5,0.5,0.1/0.5,0.25,0.1", [])
    assert found[0, :, 0, 0].tolist() == pytest.approx([1, -2, 1])


def test_a_float_layer_between_quantized_ones_stays_float_in_the_runtime():
    """One scale for all its weights would round the small ones to nothing."""
    kernels = {f"w{i}": each[:, :, None, None] for i, each in enumerate(matrices(outlier=True))}
    names = ["x", *(f"h{i}" for i in range(LAYERS - 1)), "y"]
    nodes = [node("Conv", [names[i], f"w{i}"], [names[i + 1]], f"layer{i}") for i in range(LAYERS)]
    model, data = onnx_file(nodes, {"x": [1, WIDTH, 1, 1]}, constants=kernels), SAMPLES[..., None, None]
    found = edgemeter.quantize(model, "small.onnx", data=data, task="embedding", skip=f"layer{PLANTED}", **QUICK)
    assert found.check.agreement > 0.99


def test_float_ops_read_values_that_were_never_rounded():
    """The product's result has one channel that is a thousand times the others, as a transformer's has."""
    weights = matrices(outlier=False)[0] * np.r_[1000, np.ones(WIDTH - 1)].astype(np.float32)
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node("Add", ["h", "b"], ["biased"]),
        node("Add", ["biased", "x"], ["sum"], "residual"),
    ]
    nodes.append(node("Mul", ["sum", "scale"], ["y"], "norm"))
    constants = {
        "w": weights,
        "b": np.ones(WIDTH, np.float32),
        "scale": np.r_[0.001, np.ones(WIDTH - 1)].astype(np.float32),
    }
    model = onnx_file(nodes, {"x": [1, WIDTH]}, constants=constants)
    found = edgemeter.quantize(model, "small.onnx", data=SAMPLES, task="embedding", skip=["residual", "norm"], **QUICK)
    assert found.check.agreement > 0.999 and found.bytes_after < found.bytes_before - WIDTH**2
