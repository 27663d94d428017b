import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import (
    PHONE,
    SHARED,
    built,
    conv,
    kernels_of,
    needs_shared,
    node,
    onnx_file,
    random_net,
    refusal_allowed,
    weights,
    with_custom_op,
)

import edgemeter
from edgemeter.formats.nn_meter.exporting import to_ir


def entry(kind, inbounds, inputs, outputs, **attr):
    described = {"type": kind, "input_shape": inputs, "output_shape": outputs, "attr": attr}
    return json.loads(json.dumps({"inbounds": inbounds, "attr": described}))


IMAGE, HIDDEN = [1, 16, 16, 3], [1, 8, 8, 12]


def quirky():
    """Out of order, with a dangling inbound, zero pads on a SAME window, a wrong input shape and a free batch."""
    window = {"strides": [2, 2], "padding": "SAME", "pads": [0] * 4, "kernel_shape": [3, 3]}
    return {
        "fc": entry("MatMul", ["flat"], [[-1, 12]], [[-1, 5]]),
        "flat": entry("Reshape", ["mean"], [[1, 12]], [[-1, 12]], shape=[-1, 12]),
        "mean": entry("Mean", ["gate"], [[1, 12]], [[1, 12]], reduction_indices=[1, 2]),
        "gate": entry("Mul", ["bn", "sixth"], [HIDDEN, HIDDEN], [HIDDEN]),
        "sixth": entry("Mul", ["clamp", "k2"], [HIDDEN, []], [HIDDEN]),
        "clamp": entry("Relu6", ["plus"], [HIDDEN], [HIDDEN]),
        "plus": entry("Add", ["bn", "k1"], [HIDDEN, []], [HIDDEN]),
        "k1": entry("Const", [], [], [[]], constant=[3.0]),
        "k2": entry("Const", [], [], [[]], constant=[0.16667]),
        "bn": entry("FusedBatchNorm", ["conv", "bn/moving_variance/read"], [HIDDEN], [HIDDEN]),
        "conv": entry("Conv2D", ["x"], [IMAGE], [HIDDEN], weight_shape=[3, 3, 3, 12], **window),
        "x": entry("Placeholder", [], [], [IMAGE], shape=IMAGE),
    }


def plain(net):
    x = net.op("hard_swish", [net.conv(net.input(net.image(3, (16, 16))), 12, 3, 2)])
    net.dense(net.reshape(net.global_pool(x), (1, 12)), 5)


def test_quirks_read_as_the_plain_network():
    assert kernels_of(quirky()) == kernels_of(built("tflite", plain))
    assert edgemeter.inspect(quirky()).macs == 8 * 8 * 27 * 12 + 60


def test_another_constant_is_no_hard_swish():
    ir = quirky()
    ir["k1"]["attr"]["attr"]["constant"] = [2.0]
    assert not any(kind.startswith("hard_swish") for kind, *_ in kernels_of(ir))


def test_the_onnx_flavour():
    window = {"strides": [2, 2], "auto_pad": "b'SAME_UPPER'", "kernel_shape": [3, 3], "group": 1}
    ir = {
        "conv": entry("Conv", [], [[0, 16, 16, 3], [12, 3, 3, 3]], [[0, 8, 8, 12]], **window),
        "swish": entry("HardSwish", ["conv"], [HIDDEN], [HIDDEN]),
        "pool": entry("GlobalAveragePool", ["swish"], [HIDDEN], [[1, 1, 1, 12]]),
        "size": {"inbounds": [], "outbounds": ["flat"], "attr": {}},
        "flat": entry("Reshape", ["pool", "size"], [[1, 1, 1, 12], [2]], [[1, 12]]),
        "fc": entry("Gemm", ["flat"], [[1, 12]], [[1, 5]], transB=1),
    }
    assert kernels_of(ir) == kernels_of(built("tflite", plain))
    ir["squeeze"] = {"inbounds": ["fc"], "outbounds": [], "attr": {}}
    assert edgemeter.predict(ir, PHONE).unsupported == ("(untyped)",)


def test_an_unknown_type_is_named():
    ir = quirky() | {"nms": entry("NonMaxSuppressionV5", ["fc"], [[1, 5]], [[1, 5]])}
    assert edgemeter.predict(ir, PHONE).unsupported == ("NonMaxSuppressionV5",)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda ir: ir["conv"]["inbounds"].append("gate"), "depends on itself"),
        (lambda ir: ir["x"]["attr"].update(output_shape=[[1, -1, -1, 3]]), "leaves the size of x open"),
        (lambda ir: ir["conv"]["attr"]["attr"].update(strides=[0, 0]), "impossible window"),
        (lambda ir: ir.update(conv=7), "damaged"),
        (lambda ir: ir["conv"]["attr"]["attr"].update(padding="FULL"), "padding is 'FULL'"),
        (lambda ir: ir.update({"": ir.pop("fc")}), "wrote them over one another"),
    ],
)
def test_bad_ir(cli, change, cause):
    change(ir := quirky())
    Path("m.json").write_text(json.dumps(ir))
    assert cause in cli("inspect", "m.json").error


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_ir_as_an_editor_saves_it(encoding):
    Path("m.JSON").write_bytes(json.dumps(quirky(), indent=4).replace("\n", "\r\n").encode(encoding))
    assert kernels_of("m.JSON") == kernels_of(quirky())


def test_mutated_ir_gives_a_result_or_an_error():
    draw, answered, predictor = random.Random(0), 0, edgemeter.Predictor.load(PHONE)
    for _ in range(1500):
        ir = holder = quirky()
        while True:
            key = draw.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (isinstance(holder[key], dict | list) and holder[key]) or draw.random() < 0.15:
                break
            holder = holder[key]
        holder[key] = draw.choice((None, -1, 0, 2.5, 10**30, "conv", "Split", [], [[]], {}, [0], True, float("nan")))
        with refusal_allowed():
            assert 0 < predictor.predict(ir).latency_ms < float("inf")
            answered += 1
    assert 0 < answered < 1500


@pytest.mark.parametrize("seed", range(25))
def test_every_format_and_its_ir_give_the_same_kernels(seed):
    expected, onnx = kernels_of(random_net(seed)), random_net(seed, "onnx")
    assert kernels_of(onnx) == expected
    assert kernels_of(to_ir(onnx)[0]) == kernels_of(to_ir(random_net(seed))[0]) == expected


def test_what_ir_cannot_hold_is_said(cli):
    assert "quantized" in cli("get_ir", conv("tflite", precision="int8")).err
    assert "MyDecoder" in cli("get_ir", with_custom_op()).err
    assert edgemeter.predict("custom_tflite_ir.json", PHONE).unsupported == ("MyDecoder",)


DETECT = """
import json, sys
from nn_meter.kernel_detector import KernelDetector
from nn_meter.predictor.prediction.extract_feature import get_predict_features
for ir in json.load(sys.stdin):
    detector = KernelDetector("rules.json")
    detector.load_graph(ir)
    kernels = detector.get_kernels()
    get_predict_features(kernels)
    print(json.dumps([kernel["op"] for kernel in kernels]))
"""


def test_nn_meters_own_detector_accepts_our_ir(tmp_path):
    graphs = [edgemeter.load(built("onnx", plain)), *(random_net(s, f) for s in range(6) for f in ("tflite", "onnx"))]
    rules = {f"BF_{a}_{b}": {"obey": True} for a in ("conv", "dwconv", "add") for b in ("bn", "relu")}
    Path("rules.json").write_text(json.dumps(rules))
    done = subprocess.run(
        [sys.executable, "-c", DETECT],
        input=json.dumps([to_ir(graph)[0] for graph in graphs]),
        env=os.environ | {"HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    found = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("[")]
    assert found[0] == ["conv", "hswish", "gap", "fc"]
    for graph, kernels in zip(graphs, found, strict=True):
        assert sum("conv" in kernel for kernel in kernels) == sum("conv" in node.op for node in graph.nodes)


@needs_shared
def test_nn_meters_own_sample():
    found = edgemeter.predict(SHARED / "ir" / "mobilenetv3small_0.json", PHONE)
    kinds = [kind.split("/")[0] for kind, *_ in kernels_of(SHARED / "ir" / "mobilenetv3small_0.json")]
    assert (kinds.count("conv"), kinds.count("depthwise_conv"), kinds.count("hard_swish")) == (42, 11, 18)
    assert not found.unsupported


def test_constants_that_python_writes_and_json_lacks():
    ir = quirky() | {"floor": entry("Const", [], [], [[]], constant=[float("-inf")])}
    Path("m.json").write_text(json.dumps(ir))
    Path("m.jsonl").write_text(
        json.dumps({"graph": ir, "latency_ms": 2}) + "\n" + json.dumps({"latency_ms": float("nan")})
    )
    assert kernels_of("m.json") == kernels_of(quirky())
    assert edgemeter.evaluate(PHONE, "m.jsonl").count == 1


def test_weights_listed_as_inputs_are_folded_as_a_converter_would():
    names = ["scale", "bias", "mean", "variance"]
    constants = {"w": weights(4, 4, 1, 1)} | {name: weights(4) for name in names}
    nodes = [node("Conv", ["x", "w"], ["c"]), node("BatchNormalization", ["c", *names], ["y"])]
    path = onnx_file(nodes, {"x": [1, 4, 8, 8]} | {k: v.shape for k, v in constants.items()}, constants=constants)
    assert [kind for kind, *_ in kernels_of(path)] == ["conv/float32/pointwise", "run/any/"]
