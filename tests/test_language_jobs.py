"""A language model's cache, its image and its bundle, and its answer by device."""

import shlex
import subprocess
import zipfile
from pathlib import Path

import pytest
from decoders import MAC, config, gguf_file, llama_tool, one_billion
from helpers import LITERT, SHARED, conv, edit_tflite, needs_shared
from litert_lm_builder import litertlm_builder as builder

import edgemeter

PI = "pi4-llamacpp-4threads"
SHORT = {"prompt_tokens": 8, "new_tokens": 4, "duration": 0.01}
TOWER = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 14, "image_size": 224}


def test_will_it_chat_on_a_pi_is_one_command(cli):
    command = "predict", one_billion(), "--weights", "Q4_K_M", "--on", "pi4,pi5", "--max-mb", "4000"
    by_device = {each["device"]: each for each in cli(*command, "--json").records}
    slow, fast = sorted(by_device.values(), key=lambda each: each["decode_tokens_per_s"])
    assert "pi4" in slow["predictor"] and "pi5" in fast["predictor"]
    assert fast["decode_limit"] == "bandwidth"
    result = cli(*command, "--min-tokens-per-s", 0.95 * fast["decode_tokens_per_s_low"])
    assert "tokens/s" in result.out and "llama-bench" in result.out
    assert "fits" in result.out


def test_the_printed_command_runs_the_reply_that_was_predicted():
    asked = {"prompt_tokens": 8, "new_tokens": 4, "cache_type": "q8_0"}
    _, *words = shlex.split(edgemeter.predict(gguf_file(path="a b.gguf"), PI, **asked).check_command)
    run = subprocess.run([llama_tool("llama-bench"), *words, "-r", "1", "-t", "1", "-o", "json"], capture_output=True)
    Path("bench.json").write_bytes(run.stdout)
    found = edgemeter.import_logs(["bench.json"])
    assert {(each.prompt_tokens, each.new_tokens) for each in found} == {(8, 0), (0, 4)}
    assert {(each.setup.cache_type, each.setup.flash_attention) for each in found} == {("q8_0", True)}


def test_a_quantized_cache_takes_less_memory():
    asked = {"weights": "Q4_0", "context": 32768, "flash_attention": True}
    plain, small = (edgemeter.predict(one_billion(), MAC, cache_type=each, **asked) for each in ("f16", "q8_0"))
    values = 16 * 2 * 8 * 64 * 32768
    assert plain.memory_mb - small.memory_mb == pytest.approx(values * (2 - 34 / 32) / 2**20, rel=0.1)
    assert (small.setup.cache_type, small.setup.flash_attention) == ("q8_0", True)


def test_measure_sets_the_cache():
    binary = llama_tool("llama-bench")
    found = edgemeter.measure(gguf_file(), binary=binary, cache_type="q8_0/f16", **SHORT)
    assert found.setup.cache_type == "q8_0/f16" and not found.setup.flash_attention
    assert edgemeter.measure("model.gguf", binary=binary, flash_attention=True, **SHORT).setup.flash_attention


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--cache-type q3", "q8_0"),
        ("--cache-type q8_0 --no-flash-attention", "q8_0/f16"),
        ("--images 1", "no vision tower"),
    ],
)
def test_refusals(cli, arguments, words):
    assert words in cli("predict", gguf_file(), "--predictor", MAC, *arguments.split()).error


def test_an_image_adds_its_tower_and_its_tokens():
    seeing, reading = config("vlm", vision_config=TOWER), config("text")
    assert edgemeter.predict(seeing, MAC, images=0).latency_ms == edgemeter.predict(reading, MAC).latency_ms
    one, two = (edgemeter.predict(seeing, MAC, prompt_tokens=20, images=count) for count in (None, 2))
    longer = edgemeter.predict(reading, MAC, prompt_tokens=20 + (224 // 14) ** 2)
    assert one.steps[0].name == "image"
    assert one.first_token_ms == pytest.approx(one.steps[0].latency_ms + longer.first_token_ms)
    assert two.steps[0].latency_ms == pytest.approx(2 * one.steps[0].latency_ms)


def litertlm(model, path="model.litertlm"):
    bundle = builder.LitertLmFileBuilder()
    bundle.add_system_metadata(builder.Metadata(key="Purpose", value="test", dtype=builder.DType.STRING))
    bundle.add_tflite_model(conv("tflite", channels=4, path="embedder.tflite"), builder.TfLiteModelType.EMBEDDER)
    bundle.add_tflite_model(model, builder.TfLiteModelType.PREFILL_DECODE)
    with open(path, "wb") as file:
        bundle.build(file)
    return path


def task(model, path="model.task"):
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(model, "TF_LITE_PREFILL_DECODE")
        archive.writestr("METADATA", "")
    return path


@pytest.mark.parametrize("bundled", [litertlm, task])
def test_a_bundle_is_its_model(bundled):
    path = bundled(model := conv("tflite"))
    assert edgemeter.predict(path, LITERT).latency_ms == edgemeter.predict(model, LITERT).latency_ms
    assert edgemeter.measure(path, duration=0.02).macs == edgemeter.inspect(model).macs


@needs_shared
@pytest.mark.parametrize("bundled", [litertlm, task])
def test_a_bundle_gives_a_reply(bundled):
    def rename(model):
        for signature, name in zip(model.signatureDefs, ("prefill", "decode"), strict=True):
            signature.signatureKey = name

    Path("m.tflite").write_bytes((SHARED / "tflite/kv_cache_multi_signature.tflite").read_bytes())
    path = bundled(edit_tflite("m.tflite", rename))
    found, plain = (edgemeter.predict(each, LITERT, prompt_tokens=150, new_tokens=5) for each in (path, "m.tflite"))
    assert (found.latency_ms, found.first_token_ms) == (plain.latency_ms, plain.first_token_ms)


def test_a_bundle_that_is_cut_short_is_refused(cli):
    whole = Path(litertlm(conv("tflite"))).read_bytes()
    for length in (9, 30, 60, 200, len(whole) // 2):
        Path("cut.litertlm").write_bytes(whole[:length])
        assert "cut short" in cli("inspect", "cut.litertlm").error
