"""A file that its runtime runs is read as what it is. One in a format that we don't read is named."""

import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import ONNXRUNTIME_2, PHONE, info, node, onnx_file, weights
from test_ncnn import param, shape_by_ncnn
from torch.utils.flop_counter import FlopCounterMode

import edgemeter
from edgemeter.formats.extras import need


def drawn_size(draw, depth=2):
    if not depth or draw.random() < 0.3:
        return draw.choice(("0w", "0h", "0c", "2", "3"))
    left, right = drawn_size(draw, depth - 1), drawn_size(draw, depth - 1)
    return draw.choice(("+({},{})", "max({},{})", "min({},{})", "+(//({},{}),1)", "ceil(/({},{}))")).format(left, right)


def test_sizes_in_expressions_are_those_that_ncnn_computes():
    for seed in range(60):
        draw = random.Random(seed)
        resize = f'Interp l 1 1 x y 0=1 9="{drawn_size(draw)},{drawn_size(draw)}"'
        reshape = f'Reshape l 1 1 x y 6="{draw.choice(("*(0w,0h),0c", "0w,-1", "0h,0w,2,//(0c,2)", "-1,0w,0h"))}"'
        crop = f'Crop l 1 1 x y 19="1" 20="-(0w,{draw.randint(1, 5)})" 21="2"'
        for layer in (resize, reshape, crop):
            graph = edgemeter.load(path := param(layer))
            assert graph.outputs[0].shape == shape_by_ncnn(path, (8, 10, 13)) and not graph.notes, layer


@pytest.mark.parametrize("layer", [*(f"UnaryOp l 1 1 x y 0={i}" for i in range(20, 28)), "BinaryOp l 1 1 x y 0=17 1=1"])
def test_newer_elementwise_layers_are_priced(layer):
    assert not edgemeter.predict(param(layer), PHONE).unsupported


def test_a_layer_from_a_later_ncnn_is_unknown_and_not_damaged():
    found = edgemeter.predict(param("ReLU r 1 1 x h", "UnaryOp l 1 1 h y 0=99"), PHONE)
    assert found.unsupported == ("UnaryOp",)


@pytest.mark.parametrize("shape", ["4,8,10,13", "1,10,13,8"])
def test_a_wrong_shape_is_blamed_and_not_the_file(cli, shape):
    error = cli("inspect", param("Convolution l 1 1 x y 0=4 1=3 6=288"), "--input-shape", shape).error
    assert "damaged" not in error and "shape" in error


def test_a_streaming_model_keeps_its_state_in_a_variable():
    import tensorflow as tf

    holder = tf.Module()
    holder.frames = tf.Variable(tf.zeros([1, 4, 1, 40]))

    @tf.function(input_signature=[tf.TensorSpec([1, 1, 1, 40])])
    def step(x):
        window = tf.concat([holder.frames, x], 1)
        holder.frames.assign(window[:, 1:])
        return tf.nn.conv2d(window, weights(5, 1, 40, 32), 1, "VALID")

    converter = tf.lite.TFLiteConverter.from_concrete_functions([step.get_concrete_function()], holder)
    Path("stream.tflite").write_bytes(converter.convert())
    found = edgemeter.predict("stream.tflite", PHONE, max_ms=100)
    assert (found.verdict, sum(each.macs or 0 for each in found.kernels)) == ("fits", 5 * 40 * 32)
    assert not edgemeter.advise("stream.tflite", PHONE, max_ms=1e-6).fits


def test_what_the_runtime_runs_is_read_though_the_schema_forbids_it():
    nodes = [node("STFT", ["x", "step", "window", "length"], ["s"]), node("MatMul", ["s", "w"], ["y"])]
    constants = {"step": np.int64(4), "window": weights(16), "length": np.int64(16), "w": weights(2, 8)}
    found = edgemeter.inspect(model := onnx_file(nodes, {"x": [1, 400]}, constants=constants))
    assert (found.outputs[0].shape, found.macs) == ((1, 97, 9, 8), 97 * 9 * 16)
    assert edgemeter.measure(model, duration=0.02).latency_ms > 0


def test_a_length_that_follows_an_inputs_value_is_named_and_unproven(cli):
    nodes = [
        node("Squeeze", ["lengths"], ["count"]),
        node("Range", ["zero", "count", "one"], ["frames"]),
        node("Gather", ["x", "frames"], ["kept"]),
        node("MatMul", ["kept", "w"], ["y"]),
    ]
    constants = {"zero": np.int64(0), "one": np.int64(1), "w": weights(16, 256)}
    model = onnx_file(nodes, [info("x", [50, 16]), info("lengths", [1], np.int64)], constants=constants)
    assert "the input lengths" in cli("inspect", model).err
    found = edgemeter.predict(model, PHONE, max_ms=1000)
    assert found.verdict == "unproven" and "the input lengths" in found.verdict_reason
    assert edgemeter.measure(model, max_ms=1000, duration=0.02).verdict == "unproven"
    assert edgemeter.measure(model, max_ms=1000, duration=0.02, inputs={"lengths": np.array([50])}).verdict == "fits"


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_packed_weights_have_their_own_bits(bits):
    product = node(
        "MatMulNBits", ["x", "b", "s"], ["y"], domain="com.microsoft", K=512, N=2048, bits=bits, block_size=32
    )
    constants = {"b": np.zeros((2048, 16, 4 * bits), np.uint8), "s": np.ones(2048 * 16, np.float32)}
    model = onnx_file([product], {"x": [1, 1, 512]}, constants=constants)
    (kernel,) = (each for each in edgemeter.predict(model, ONNXRUNTIME_2).kernels if each.macs)
    assert f"int{bits}" in kernel.kind and edgemeter.inspect(model).macs == 512 * 2048


def test_an_ort_file_for_arm_costs_what_its_onnx_file_does():
    nodes = [node("Conv", ["x", "w"], ["c"], pads=[1] * 4), node("MaxPool", ["c"], ["p"], kernel_shape=[2, 2])]
    nodes += [node("Conv", ["p", "v"], ["y"], pads=[1] * 4)]
    model = onnx_file(nodes, {"x": [1, 16, 32, 32]}, constants={"w": weights(64, 16, 3, 3), "v": weights(64, 64, 3, 3)})
    edgemeter.quantize(model, "int8.onnx", duration=0.02)
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath = "int8.ort"
    settings.add_session_config_entry("session.qdqisint8allowed", "1")
    onnxruntime.InferenceSession("int8.onnx", settings, disabled_optimizers=["NchwcTransformer"])
    assert "NhwcMaxPool" in edgemeter.inspect("int8.ort").op_types
    packed, plain = (edgemeter.predict(f"int8.{each}", ONNXRUNTIME_2) for each in ("ort", "onnx"))
    assert not packed.unsupported and packed.latency_ms == pytest.approx(plain.latency_ms, rel=0.15)


class Quantized(torch.nn.Module):
    """As a quantizer for ExecuTorch leaves a convolution."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.ones(64, 32, 3, 3, dtype=torch.int8))

    def forward(self, x):
        ops, scale = torch.ops.quantized_decomposed, (0.1, 0, -128, 127, torch.int8)
        x = ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *scale), *scale)
        x = torch.conv2d(x, ops.dequantize_per_tensor(self.weight, *scale)).relu()
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *scale), *scale)


def test_a_quantized_program_is_priced_in_int8():
    import torch.ao.quantization.fx._decomposed

    x, plain = torch.zeros(1, 32, 64, 64), torch.nn.Sequential(torch.nn.Conv2d(32, 64, 3), torch.nn.ReLU())
    torch.export.save(torch.export.export(Quantized(), (x,)), "int8.pt2")
    found = edgemeter.predict("int8.pt2", PHONE)
    as_if = edgemeter.predict(torch.export.export(plain, (x,)), PHONE, precision="int8")
    assert not found.unsupported and found.latency_ms == pytest.approx(as_if.latency_ms, rel=0.1)


def hugging_face(**keys):
    Path("config.json").write_text(json.dumps(keys))
    return "hf:."


def test_experts_are_counted():
    transformers = need("transformers", "the test")
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {
        "head_dim": 32,
        "vocab_size": 100,
        "moe_intermediate_size": 48,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    }
    config = transformers.Qwen3MoeConfig(**sizes, attn_implementation="eager", experts_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        transformers.Qwen3MoeForCausalLM(config)(torch.zeros(1, 16, dtype=torch.int64))
    model = hugging_face(architectures=["Qwen3MoeForCausalLM"], model_type="qwen3_moe", **sizes)
    assert edgemeter.inspect(model, dims={"sequence": 16}).macs == pytest.approx(counter.get_total_flops() / 2, 0.002)


def test_whisper_has_no_op_without_a_time():
    layers = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    sizes = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in layers.items()}
    keys = {"architectures": ["WhisperForConditionalGeneration"], "model_type": "whisper", "max_source_positions": 50}
    found = edgemeter.predict(hugging_face(d_model=32, **keys, **sizes), PHONE, max_ms=1e6)
    assert (found.verdict, found.unsupported) == ("fits", ())


@pytest.mark.parametrize(
    ("name", "head", "told"),
    [
        ("renamed.bin", b"\x1c\0\0\0ET13", "ExecuTorch"),
        ("net.mlmodel", b"\x08\x04\x12\x20\n\x0a", "Core ML"),
        ("net.engine", b"ftrt", "TensorRT"),
        ("net.xml", b'<?xml version="1.0"?>\n<net name="a">', "OpenVINO"),
        ("net.rknn", b"RKNN", "Rockchip"),
    ],
)
def test_a_format_that_is_not_read_is_named_with_what_to_give(cli, name, head, told):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(head + bytes(200))
    error = cli("inspect", Path(name).parts[0]).error
    assert told in error and "ive the" in error and "damaged" not in error


def test_a_core_ml_package_is_named(cli):
    Path("net.mlpackage/Data/com.apple.CoreML").mkdir(parents=True)
    Path("net.mlpackage/Manifest.json").write_text("{}")
    assert "Core ML" in cli("inspect", "net.mlpackage").error


def test_loading_a_named_model_leaves_the_callers_logging_as_it_was():
    program = "import edgemeter, logging; edgemeter.load('torchvision:squeezenet1_1')"
    program += "; logging.getLogger('torch._dynamo').warning('still heard')"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "still heard" in done.stderr and "closed file" not in done.stderr
