"""What a config or a GGUF file says of itself is read rightly, or the answer says what it can't know."""

import http.server
import json
import os
import struct
import subprocess
import sys
import threading
from math import prod
from pathlib import Path

import gguf
import numpy as np
import pytest
from decoders import MAC, SMALL, config, gguf_file, llama_tool, one_billion

import edgemeter
from edgemeter.formats.language.header import TYPE_NUMBERS, stored_bytes
from edgemeter.formats.language.sizes import Sizes

MLX = "m5-mlx-gpu"
SHORT = {"prompt_tokens": 8, "new_tokens": 4}


def with_keys(keys, sizes=SMALL, architecture=None, recipe="F16", path="edited.gguf"):
    """A GGUF file with more or other metadata, written by the `gguf` package."""
    reader, architecture = gguf.GGUFReader(gguf_file(sizes, recipe)), architecture or sizes.architecture
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("none")
    own = {name.partition(".")[2]: x.contents() for name, x in reader.fields.items() if name.startswith(sizes[0])}
    for key, value in (own | keys).items():
        add = {list: writer.add_array, float: writer.add_float32, int: writer.add_uint32}[type(value)]
        add(f"{architecture}.{key}", value)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, np.asarray(tensor.data), raw_dtype=tensor.tensor_type)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return path


@pytest.mark.parametrize(
    "stated",
    [
        {"quantization": {"bits": 4, "group_size": 64}},
        {"quantization_config": {"quant_method": "awq", "bits": 4}},
        {"quantization_config": {"quant_method": "gptq", "bits": 4}},
        {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
        {"quantization_config": {"config_groups": {"group_0": {"weights": {"num_bits": 4}}}}},
    ],
)
def test_a_configs_own_quantization_is_priced(stated):
    found = edgemeter.predict(config("quantized", dtype="bfloat16", **stated), MLX)
    asked = edgemeter.predict(config("plain", dtype="bfloat16"), MLX, weights="4BIT")
    assert (found.latency_ms, found.memory_mb) == (asked.latency_ms, asked.memory_mb)
    assert any("read as 4BIT" in each for each in found.warnings)


def test_a_quantization_of_unknown_size_asks_for_the_weights(cli):
    model = config(quantization_config={"quant_method": "novel"})
    assert "--weights" in cli("predict", model, "--predictor", MLX).error
    assert edgemeter.predict(model, MLX, weights="4BIT").latency_ms > 0


@pytest.mark.parametrize(
    "keys",
    [
        {"model_type": "gemma3_text", "architectures": ["Gemma3TextModel"], "use_bidirectional_attention": True},
        {"model_type": "mistral", "architectures": ["MistralModel"]},
        {"model_type": "qwen3", "architectures": ["Qwen3Model"]},
    ],
)
def test_an_embedding_model_makes_one_pass_and_has_no_output_layer(keys):
    found = edgemeter.predict(config(**keys), MAC)
    assert (found.new_tokens, found.decode_tokens_per_s) == (0, None) and found.latency_ms == found.first_token_ms
    generating = config("tied", model_type=keys["model_type"], tie_word_embeddings=True)
    assert edgemeter.inspect("hf:hf").parameters == edgemeter.inspect(generating).parameters
    widths = [{each.shape[-1] for each in x.kernels if each.macs} for x in (found, edgemeter.predict(generating, MAC))]
    assert [SMALL.vocabulary in each for each in widths] == [False, True]


def test_a_gguf_file_that_pools_makes_one_pass():
    assert edgemeter.predict(with_keys({"pooling_type": 3}), MAC).new_tokens == 0


def test_a_context_past_the_models_limit_is_unproven():
    model, options = config(max_position_embeddings=2048), {"weights": "Q4_K_M", "min_tokens_per_s": 1}
    within, past = (edgemeter.predict(model, MAC, prompt_tokens=each, **options) for each in (1900, 2000))
    assert (within.verdict, past.verdict) == ("fits", "unproven") and "past the 2,048" in past.warnings[0]


def test_a_sequence_is_used_or_refused(cli):
    result = cli("predict", gguf_file(), "--dim", "sequence=16,4096", "--predictor", MAC, "--json")
    assert "--prompt-tokens" in result.err or [each["prompt_tokens"] for each in result.records] == [16, 4096]


def test_a_stated_pattern_of_windows_sizes_the_cache():
    def grown(model):
        short, long = (edgemeter.predict(model, MAC, context=each) for each in (2048, 32768))
        return long.memory_mb - short.memory_mb

    keys = {"model_type": "gemma3_text", "num_hidden_layers": 6, "sliding_window": 512}
    usual = grown(config(**keys))
    assert grown(config(**keys, layer_types=["sliding_attention", "full_attention"] * 3)) == pytest.approx(3 * usual)
    sizes = SMALL._replace(architecture="gemma3", layers=6, window=512)
    usual = grown(with_keys({}, sizes))
    assert grown(with_keys({"attention.sliding_window_pattern": 2}, sizes)) == pytest.approx(3 * usual)


def test_a_multimodal_config_takes_its_text_models_defaults_and_the_outer_tie():
    def parameters(**whole):
        Path("config.json").write_text(json.dumps({"architectures": ["LlavaForConditionalGeneration"]} | whole))
        return edgemeter.inspect("hf:.").parameters

    text = {"model_type": "llama", "vocab_size": 32064}
    assert parameters(text_config=text) == 6_738_939_904
    assert parameters(text_config=text, tie_word_embeddings=True) == 6_738_939_904 - 32064 * 4096


def test_head_counts_for_each_layer(cli):
    equal = with_keys({"attention.head_count": [8] * 3, "attention.head_count_kv": [2] * 3})
    assert edgemeter.load(equal).decoder == edgemeter.load(with_keys({}, path="plain.gguf")).decoder
    assert "do not fit" in cli("inspect", with_keys({"attention.head_count_kv": [2, 4, 2]})).error
    varied = gguf_file(SMALL._replace(kv_heads=(2, 4, 2), ffn=(512, 256, 768)), path="varied.gguf")
    assert edgemeter.inspect(varied).parameters == edgemeter.inspect("plain.gguf").parameters + 2 * 64 * 256


@pytest.mark.parametrize("name", ["NVFP4", "Q1_0"])
def test_newer_types_have_the_sizes_that_the_gguf_package_gives(name):
    kind, matrix = gguf.GGMLQuantizationType[name], SMALL.decoder("F16").weights["output.weight"]
    block, size = gguf.GGML_QUANT_SIZES[kind]
    assert TYPE_NUMBERS[name.lower()] == kind
    assert stored_bytes(matrix._replace(dtype=name.lower())) == prod(matrix.shape) // block * size


def test_a_llama_of_80_layers_gets_finer_values():
    types = {each: Sizes("llama", each, 256, 256, 8, 1, 32, 256).decoder("Q4_K_M").weights for each in (79, 80)}
    assert [types[each]["blk.40.attn_v.weight"].dtype for each in (79, 80)] == ["q4_k", "q5_k"]


def test_an_architecture_with_no_graph_is_still_measured(cli):
    model = with_keys({}, SMALL._replace(kv_heads=8), "xverse")
    assert "xverse" in cli("predict", model, "--predictor", MAC).error
    found = edgemeter.measure(model, binary=llama_tool("llama-bench"), duration=0.05, **SHORT)
    assert found.decode_tokens_per_s > 0 and (found.setup.delegate, found.setup.flash_attention) == ("none", False)


def test_a_limit_is_named_and_met_quickly(cli):
    assert "1,024 layers" in cli("inspect", config(num_hidden_layers=1025)).error
    deep = config("deep", model_type="bert", architectures=["BertModel"], num_hidden_layers=200_000)
    assert "limit of 1,024" in cli("inspect", deep).error
    data = Path(gguf_file()).read_bytes()
    Path("many.gguf").write_bytes(data[:8] + struct.pack("<Q", 70_000) + data[16:] + bytes(1 << 22))
    error = cli("inspect", "many.gguf").error
    assert "65,536 tensors" in error and "damaged" not in error


def test_a_language_model_on_a_predictor_for_cnns_is_unproven():
    found = edgemeter.predict(one_billion(), "pi5-ncnn-4threads", weights="Q4_K_M", min_tokens_per_s=0.01)
    assert found.verdict == "unproven" and "timed no language model" in found.verdict_reason


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("name", "offline", "told"),
    [("gated", "0", "Accept its licence"), ("absent", "0", "has no repository"), ("gated", "1", "offline mode")],
)
def test_the_hubs_refusals_are_told_apart(name, offline, told):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        plain = {key: x for key, x in os.environ.items() if "proxy" not in key.lower() and not key.startswith("HF_")}
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": "cache", "HF_HUB_OFFLINE": offline}
        command = [sys.executable, "-m", "edgemeter", "inspect", f"hf:acme/{name}"]
        done = subprocess.run(command, env=plain | own, capture_output=True, text=True)
        server.shutdown()
    assert done.returncode == 1 and told in done.stderr and len(done.stderr.splitlines()) == 1
