"""Encoder-decoders, and models whose length follows their input."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ONNXRUNTIME, node, onnx_file, weights
from speech import HOP, WIDTH, exported, voice, whisper_config
from torch.utils.flop_counter import FlopCounterMode

import edgemeter
from edgemeter.formats.extras import need

LENGTHS = "--input", "input_lengths=lengths.npy"


def macs(found):
    return sum(kernel.macs or 0 for kernel in found.kernels)


def macs_of_a_real_run(model, heard, new_tokens):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        encoded, cache = model.get_encoder()(heard), None
        for _ in range(new_tokens):
            step = model(encoder_outputs=encoded, decoder_input_ids=torch.tensor([[1]]), past_key_values=cache)
            cache = step.past_key_values
    return counter.get_total_flops() / 2


def test_whisper_by_name_does_the_work_of_transformers():
    transformers = need("transformers", "test")
    sizes = {"d_model": 96, "encoder_layers": 2, "decoder_layers": 3, "max_source_positions": 50}
    config = transformers.WhisperConfig(**sizes, attn_implementation="eager")
    config.save_pretrained("whisper")
    real = macs_of_a_real_run(transformers.WhisperForConditionalGeneration(config).eval(), torch.ones(1, 80, 100), 9)
    assert macs(edgemeter.predict("hf:whisper", ONNXRUNTIME, new_tokens=9)) == pytest.approx(real, rel=0.002)


@pytest.mark.parametrize("ffn", ["relu", "gated-gelu"])
def test_t5_by_name_does_the_work_of_transformers(ffn):
    transformers = need("transformers", "test")
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_decoder_layers": 3, "vocab_size": 100}
    config = transformers.T5Config(**sizes, feed_forward_proj=ffn, attn_implementation="eager")
    config.save_pretrained("t5")
    model = transformers.T5ForConditionalGeneration(config).eval()
    real = macs_of_a_real_run(model, torch.ones(1, 20, dtype=torch.int64), 9)
    assert macs(edgemeter.predict("hf:t5", ONNXRUNTIME, prompt_tokens=20, new_tokens=9)) == pytest.approx(
        real, rel=0.002
    )


def test_exported_files_make_the_keys_once():
    found = edgemeter.predict(exported(), ONNXRUNTIME, new_tokens=10)
    assert [(step.name, step.calls) for step in found.steps] == [("encoder", 1), ("first token", 1), ("decode", 9)]
    assert macs(found) == 3000 * WIDTH * (80 + WIDTH + 10)
    by_file = edgemeter.predict("exported/decoder_model.onnx", ONNXRUNTIME, new_tokens=10)
    assert by_file.latency_ms == found.latency_ms


def test_an_encoder_alone_is_one_model():
    assert edgemeter.predict(f"{exported()}/encoder_model.onnx", ONNXRUNTIME).new_tokens is None


def test_an_export_with_no_cache_is_refused(cli):
    os.remove(f"{exported()}/decoder_with_past_model.onnx")
    assert "-with-past" in cli("predict", "exported", "--predictor", ONNXRUNTIME).error


def test_long_audio_is_encoded_once_for_each_window():
    model = whisper_config()
    short, long = (edgemeter.predict(model, ONNXRUNTIME, audio_seconds=seconds, new_tokens=30) for seconds in (5, 61))
    assert [step.calls for step in long.steps] == [3, 3, 27]
    assert long.steps[0].latency_ms == pytest.approx(3 * short.steps[0].latency_ms)
    assert short.real_time_factor == pytest.approx(short.latency_ms / 5000)


def test_exported_files_are_measured(cli):
    result = cli("measure", exported(), "--new-tokens", "10", "--audio-seconds", "4", "--duration", "0.02", "--json")
    (record,) = result.records
    assert [step["calls"] for step in record["steps"]] == [1, 1, 9]
    assert record["latency_ms"] == pytest.approx(sum(step["latency_ms"] for step in record["steps"]))
    assert record["real_time_factor"] == pytest.approx(record["latency_ms"] / 4000)


def test_an_input_settles_the_length_of_a_voice(cli):
    command = "predict", voice(), "--predictor", ONNXRUNTIME, "--max-ms", "1000", "--json"
    (guessed,), (known,) = cli(*command).records, cli(*command, *LENGTHS).records
    assert (guessed["verdict"], guessed["real_time_factor"]) == ("unproven", None)
    assert "data_dependent_size" not in [doubt["code"] for doubt in known["doubts"]]
    assert known["audio_seconds"] == 400 * HOP / 16000
    assert known["real_time_factor"] == pytest.approx(known["latency_ms"] / 1000 / known["audio_seconds"])
    (faster,) = cli(*command, *LENGTHS, "--sample-rate", "32000").records
    assert faster["audio_seconds"] == known["audio_seconds"] / 2


def test_inspect_and_measure_take_that_input_too(cli):
    (record,) = cli("inspect", voice(), *LENGTHS, "--json").records
    assert (record["macs"], record["outputs"][0]["shape"], record["warnings"]) == (400 * HOP, [1, 400 * HOP], [])
    inputs = {"input_lengths": "lengths.npy"}
    assert edgemeter.inspect("voice.onnx", inputs=inputs).macs == 400 * HOP
    assert edgemeter.measure("voice.onnx", inputs=inputs, duration=0.02).audio_seconds == 400 * HOP / 16000


def test_speech_leads_with_its_real_time_factor_and_warns_once_of_each_cause(cli):
    found = edgemeter.predict(model := whisper_config(), on="pi5", audio_seconds=10)[0]
    headline = cli("predict", model, "--audio-seconds", "10", "--on", "pi5").out.splitlines()[0]
    assert headline.endswith(f"a real-time factor of {found.real_time_factor:.3g}")
    warned = [doubt.code for doubt in found.doubts if doubt.message in found.warnings]
    assert len(found.doubts) > len(warned) == len(set(warned)) > 0


def test_listening_and_speaking_on_a_pi_is_one_command(cli):
    models = whisper_config(), voice()
    arguments = "--pipeline", "--audio-seconds", "5", "--input", "2:input_lengths=lengths.npy", "--on", "pi5"
    record = cli("predict", *models, *arguments, "--json").records[0]
    heard = edgemeter.predict(models[0], record["steps"][0]["unit"], audio_seconds=5)
    assert record["steps"][0]["latency_ms"] == pytest.approx(heard.latency_ms)
    assert record["real_time_factor"] == pytest.approx(record["latency_ms"] / 5000)
    assert not record["lower_bound"] and record["memory_mb"] > heard.memory_mb


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--audio-seconds 0", "--audio-seconds"),
        ("--audio-seconds 3 --sample-rate 8000", "one or the other"),
        ("--input other=lengths.npy", "other"),
        ("--input input_lengths=voice.onnx", "voice.onnx"),
    ],
)
def test_refusals(cli, arguments, words):
    assert words in cli("predict", voice(), "--predictor", ONNXRUNTIME, *arguments.split()).error


@pytest.mark.parametrize("asked", [("--on", "pi5"), ("--predictor", ONNXRUNTIME)])
def test_an_input_fixes_its_free_dimensions(cli, asked):
    model = onnx_file([node("MatMul", ["x", "w"], ["y"])], {"x": [1, "phonemes", 8]}, constants={"w": weights(8, 8)})
    np.save("x.npy", weights(1, 70, 8))
    record = cli("predict", model, "--input", "x=x.npy", *asked, "--json").records[0]
    assert sum(kernel["macs"] or 0 for kernel in record["kernels"]) == 70 * 8 * 8


def test_a_voices_damaged_settings_are_named(cli):
    command = "predict", voice(), *LENGTHS, "--predictor", ONNXRUNTIME
    Path("voice.onnx.json").write_text('{"audio": {"sample_rate": 16000,}}')
    assert "voice.onnx.json" in cli(*command).error
    Path("voice.onnx.json").write_text('{"latency_ms": 1}')
    assert cli(*command, "--json").records[0]["audio_seconds"] is None


def test_a_model_that_hears_audio_takes_no_length_from_the_file_beside_it(cli):
    model = onnx_file([node("MatMul", ["x", "w"], ["y"])], {"x": [1, 160]}, constants={"w": weights(160, 12)})
    Path(f"{model}.json").write_text('{"audio": {"sample_rate": 16000}}')
    assert cli("predict", model, "--predictor", ONNXRUNTIME, "--json").records[0]["audio_seconds"] is None
