"""Predicting and measuring a language model's reply. llama-bench is the real one."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from decoders import MAC, MIXTURE, SMALL, config, gguf_file, llama_tool, one_billion
from helpers import LITERT, ONNXRUNTIME_2, SHARED, edit_tflite, info, need_part, needs_shared, node, onnx_file
from servers import SSHD, Sshd

import edgemeter
from edgemeter.records.tokens import Tokens
from edgemeter.runtimes.replies import steps

SHORT = {"prompt_tokens": 8, "new_tokens": 4}
TABLE = """\
| model | size | params | backend | threads | test | t/s |
| --- | ---: | ---: | --- | ---: | ---: | ---: |
| llama 1B Q4_0 | 600.00 MiB | 1.10 B | CPU | 4 | pp512 | 128.00 ± 1.00 |
| llama 1B Q4_0 | 600.00 MiB | 1.10 B | CPU | 4 | tg128 @ d1024 | 20.00 ± 0.50 |
"""


def test_will_a_1b_model_reach_10_tokens_a_second_and_fit(cli):
    command = "predict", one_billion(), "--weights", "W8A8", "--predictor", "rk3588-rkllm-npu", "--json"
    (found,) = (result := cli(*command, "--min-tokens-per-s", 10, "--max-mb", 2000)).records
    assert (result.status, found["verdict"]) == (0, "fits")
    assert (found["prefill_limit"], found["decode_limit"]) == ("compute", "bandwidth")
    assert found["decode_tokens_per_s_low"] < found["decode_tokens_per_s"] < found["decode_tokens_per_s_high"]
    assert found["latency_ms"] == pytest.approx(found["first_token_ms"] + 128_000 / found["decode_tokens_per_s"])
    assert cli(*command, "--min-tokens-per-s", 40).status == cli(*command, "--max-mb", 1000).status == 3


def test_a_longer_context_takes_memory_and_speed():
    short, long = (edgemeter.predict(one_billion(), MAC, weights="Q4_K_M", context=each) for each in (1024, 33792))
    assert long.memory_mb - short.memory_mb == pytest.approx(16 * 2 * 512 * 2 * 32768 / 2**20, rel=0.01)
    contexts, speeds = zip(*long.decode_by_context, strict=True)
    assert contexts[-1] == 33792 and speeds[0] > speeds[-1]


def test_a_sliding_window_keeps_a_smaller_cache():
    def grown(**keys):
        short, long = (edgemeter.predict(config(**keys), MAC, context=each) for each in (2048, 65536))
        return long.memory_mb - short.memory_mb

    keys = {"num_hidden_layers": 6, "head_dim": 64, "sliding_window": 512}
    assert grown(model_type="gemma3_text", **keys) == pytest.approx(grown(model_type="qwen3", **keys) / 6, rel=0.01)


def test_a_token_runs_only_its_experts():
    few, every = (edgemeter.inspect(gguf_file(MIXTURE._replace(active_experts=count))) for count in (2, 8))
    assert few.parameters == every.parameters and every.macs - few.macs == 3 * 6 * 3 * 256 * 512


@pytest.mark.parametrize("tokens", [Tokens(1, 1), Tokens(512, 0), Tokens(513, 300), Tokens(9000, 5000, 0, 77)])
def test_the_steps_of_a_reply_hold_every_token(tokens):
    found = steps(edgemeter.load(config()), tokens)
    counts = [sum(s.calls * s.graph.inputs[0].size for s in found if s.name == each) for each in ("prefill", "decode")]
    assert counts == [tokens.prompt, tokens.new] and len(found) <= 12


def test_worker_processes_get_the_tokens_and_the_weights(cli):
    command = "predict", config(), gguf_file(), "--predictor", MAC, "--weights", "Q8_0", "--new-tokens", 7, "--json"
    records = cli(*command).records
    assert cli(*command, "--workers", 2).records == records and records[0]["new_tokens"] == 7


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--context", 10, "--prompt-tokens", 8, "--new-tokens", 8), "10 is too few for 16 tokens"),
        (("--weights", "Q9"), "is not a type of weights"),
        (("--min-tokens-per-s", 0), "is not a speed"),
    ],
)
def test_wrong_options(cli, options, cause):
    assert cause in cli("predict", config(), "--predictor", MAC, *options).error


def test_a_cnn_has_no_tokens(cli, examples):
    assert "no decoder with a cache" in cli("predict", examples["onnx"], "--predictor", LITERT, "--new-tokens", 3).error


def test_an_onnx_decoder_with_grouped_heads_and_4_bit_weights():
    packing = {"domain": "com.microsoft", "K": 64, "N": 128, "bits": 4, "block_size": 32}
    attention = ["qkv", "", "", "past_key", "past_value", "lengths", "total"], ["y", "key", "value"]
    nodes = [
        node("Gather", ["table", "input_ids"], ["x"]),
        node("MatMulNBits", ["x", "w", "scales"], ["qkv"], **packing),
        node("GroupQueryAttention", *attention, domain="com.microsoft", num_heads=4, kv_num_heads=2),
    ]
    inputs = [info("input_ids", [1, "sequence_length"], np.int64), info("lengths", [1], np.int32)]
    inputs += [info("total", [], np.int32)]
    inputs += [info(name, [1, 2, "past_sequence_length", 16]) for name in ("past_key", "past_value")]
    constants = {"table": np.ones((9, 64), "f"), "w": np.ones((128, 2, 16), np.uint8), "scales": np.ones(256, "f")}
    path = onnx_file(nodes, inputs, attention[1], constants)
    short, long = (edgemeter.predict(path, ONNXRUNTIME_2, prompt_tokens=each, new_tokens=4) for each in (8, 2000))
    assert not long.unsupported and long.decode_tokens_per_s < short.decode_tokens_per_s
    assert long.first_token_ms > 20 * short.first_token_ms


@needs_shared
def test_an_onnx_decoder_is_measured_in_both_phases():
    found = edgemeter.measure(SHARED / "onnx/tiny_gpt2_past.onnx", duration=0.02, **SHORT)
    assert found.latency_ms == pytest.approx(found.first_token_ms + 4000 / found.decode_tokens_per_s)


@needs_shared
def test_a_tflite_file_with_prefill_and_decode_signatures():
    def rename(model):
        for signature, name in zip(model.signatureDefs, ("prefill", "decode"), strict=True):
            signature.signatureKey = name

    Path("m.tflite").write_bytes((SHARED / "tflite/kv_cache_multi_signature.tflite").read_bytes())
    found = edgemeter.predict(edit_tflite("m.tflite", rename), LITERT, prompt_tokens=150, new_tokens=5)
    prefill, decode = (edgemeter.predict("m.tflite", LITERT, signature=each) for each in ("prefill", "decode"))
    assert found.latency_ms == pytest.approx(2 * prefill.latency_ms + 5 * decode.latency_ms)


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gemma3", "phi3", "qwen3moe"])
def test_llama_bench_runs_the_files_that_we_write(architecture):
    sizes = MIXTURE if "moe" in architecture else SMALL._replace(architecture=architecture)
    found = edgemeter.measure(gguf_file(sizes), binary=llama_tool("llama-bench"), **SHORT)
    assert found.setup.runtime == "llama.cpp" and found.parameters == edgemeter.inspect("model.gguf").parameters
    assert found.latency_ms == pytest.approx(found.first_token_ms + 4000 / found.decode_tokens_per_s)


def test_over_ssh(tmp_path_factory, monkeypatch, request):
    need_part(None if SSHD else "sshd is missing")
    binary = f"device:{llama_tool('llama-bench')}"
    request.addfinalizer((sshd := Sshd(tmp_path_factory.mktemp("sshd"))).kill)
    monkeypatch.setenv("PATH", sshd.path)
    found = edgemeter.measure(gguf_file(path="a, b;c.gguf"), device=sshd.device, binary=binary, **SHORT)
    assert found.model == "a, b;c.gguf" and found.decode_tokens_per_s > 0


@pytest.mark.parametrize("form", ["md", "csv", "json", "jsonl"])
def test_each_of_llama_benchs_formats(cli, form):
    command = [llama_tool("llama-bench"), "-m", gguf_file(), *["-p", "8", "-n", "4", "-r", "2", "-t", "1", "-o"], form]
    Path("bench.log").write_bytes(subprocess.run(command, check=True, capture_output=True).stdout)
    prompt, reply = edgemeter.import_logs(["bench.log"])
    assert (prompt.prompt_tokens, prompt.new_tokens, reply.prompt_tokens, reply.new_tokens) == (8, 0, 0, 4)
    assert prompt.prefill_tokens_per_s > 0 and reply.decode_tokens_per_s > 0 and reply.setup.threads == 1


def test_a_table_and_one_that_is_cut(cli):
    Path("bench.log").write_text(TABLE, encoding="utf-8-sig", newline="\r\n")
    prompt, reply = edgemeter.import_logs(["bench.log"])
    assert (prompt.first_token_ms, reply.latency_ms, reply.cached_tokens) == (4000, 6400, 1024)
    Path("bench.log").write_text(TABLE[:-12])
    assert "test 2 of llama-bench is cut short" in cli("import", "bench.log").error


@pytest.mark.parametrize(
    "text",
    [
        " Build; N_Prompt; N_Gen; N_Depth; N_Threads; Avg_TS\n7; 0; 128; 0; 4; 20,0\n;;;;;\nTotal;0;128;0;4;20\n",
        '[{"n_gen": 128, "avg_ts": 20, "n_prompt": 0}]',
    ],
)
def test_output_that_another_program_saved_again(text):
    Path("bench.log").write_text(text)
    assert [each.latency_ms for each in edgemeter.import_logs(["bench.log"])] == [6400]


def test_calibrating_and_explaining_from_llama_benchs_output(cli):
    gguf_file(SMALL._replace(layers=8), "Q4_0")
    Path("bench.log").write_text(f"$ llama-bench -m model.gguf\n{TABLE}")
    assert cli("import", "bench.log", "-o", "bench.json").status == 0
    assert cli("calibrate", "bench.json", "-o", "board.predictor").status == 0
    found = edgemeter.predict("model.gguf", "board.predictor", prompt_tokens=512, new_tokens=0)
    assert found.setup.threads == 4 and found.latency_ms > 10 * edgemeter.predict("model.gguf", MAC).first_token_ms
    assert cli("explain", "--predictor", MAC, "model.gguf", "bench.log", "--json").records[0]["ratio"] > 10


def test_the_page_plots_speed_against_context(cli):
    Path("found.json").write_text(cli("predict", one_billion(), "--predictor", MAC, "--json").out)
    assert cli("report", "found.json", "--format", "html", "-o", "page.html").status == 0
    assert "<svg" in Path("page.html").read_text().partition("Speed against context")[2]


def test_a_build():
    predictor = edgemeter.build("l.predictor", runtime="llama.cpp", binary=llama_tool("llama-bench"), budget="10s")
    found = predictor.predict(gguf_file(), **SHORT)
    assert found.decode_tokens_per_s > 0 and found.memory_mb > 0 and found.untimed_share < 0.25
