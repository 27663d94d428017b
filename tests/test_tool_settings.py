"""What llama-bench, benchncnn and trtexec were set to travels with each of their figures."""

import json
import random
import subprocess
from pathlib import Path

import pytest
from decoders import gguf_file, llama_tool
from test_import import read

import edgemeter
from edgemeter.runtimes.ncnn import log as benchncnn

NCNN_ROW = "          squeezenet  min =    9.00  max =   11.00  avg = {:7.2f}\n".format


def table(*rows, **columns):
    """Each row is a model, a test and a speed, and then the values of `columns`."""
    names = ["model", "test", "t/s", *columns]
    cells = [[model, test, f"{speed:.2f} ± 0.10", *more] for model, test, speed, *more in rows]
    cells = [[*row, *list(columns.values())[len(row) - 3 :]] for row in cells]
    lines = [[row[0], *row[3:], row[1], row[2]] for row in (names, ["---"] * len(names), *cells)]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines) + "\nbuild: abc1234 (6000)\n"


def both_tests(model, speed):
    return (model, "pp512", 5 * speed), (model, "tg128", speed)


def json_row(**fields):
    return json.dumps({"build_commit": "abc", "n_prompt": 0, "n_gen": 16, "avg_ts": 20.0} | fields) + "\n"


@pytest.mark.parametrize("seed", range(20))
def test_each_run_keeps_its_own_command(seed):
    draw, log, wanted = random.Random(seed), "", []
    for index in range(draw.randint(2, 5)):
        threads, first = draw.randint(1, 8), draw.randrange(5)
        log += f"$ taskset -c {first}-7 "
        if draw.random() < 0.5:
            log += f"llama-bench -m {index}.gguf -t {threads}\n" + table(
                *both_tests("llama", 10 + index), backend="CPU"
            )
            wanted += [(f"{index}.gguf", threads, tuple(range(first, 8)))] * 2
        else:
            log += f"./benchncnn 4 {threads} 0 -1\n" + f"loop_count = 4\nnum_threads = {threads}\n" * draw.randrange(2)
            log += NCNN_ROW(10)
            wanted += [("squeezenet", threads, tuple(range(first, 8)))]
    assert [(each.model, each.setup.threads, each.setup.cpus) for each in read(log)] == wanted


@pytest.mark.parametrize("files", ["-m q4.gguf -m f16.gguf", "-m q4.gguf,f16.gguf"])
def test_rows_are_matched_to_files_in_order_or_to_none(files):
    rows = *both_tests("llama Q4_0", 40), *both_tests("llama F16", 12)
    command = f"$ llama-bench {files}\n"
    assert [each.model for each in read(command + table(*rows))] == ["q4.gguf"] * 2 + ["f16.gguf"] * 2
    assert [each.model for each in read(command + table(*rows[:3]))] == ["llama Q4_0"] * 2 + ["llama F16"]


@pytest.mark.parametrize(
    ("column", "values"),
    [("type_k", ("f16", "q4_0")), ("fa", (0, 1)), ("ngl", (99, 1)), ("n_ubatch", (512, 1)), ("embd", (0, 1))],
)
def test_rows_that_differ_in_a_setting_have_two_setups(column, values):
    rows = [("llama", "tg128", speed, value) for speed, value in zip((40, 20), values, strict=True)]
    usual, other = read(table(*rows, **{column: None}, backend="CUDA"))
    assert usual.setup.differences(other.setup) and not usual.warnings
    assert any("a prediction does not price" in each for each in other.warnings) == (column not in ("type_k", "fa"))


def test_the_type_of_the_cache_is_named_as_the_difference(cli):
    Path("a.jsonl").write_text(json_row(type_k="f16", type_v="f16", model_filename="m.gguf"))
    Path("b.jsonl").write_text(json_row(type_k="q8_0", type_v="q8_0", model_filename="m.gguf", avg_ts=12.0))
    first = edgemeter.explain("a.jsonl", "b.jsonl").findings[0]
    assert first.cause == "settings" and "q8_0" in first.evidence


@pytest.mark.parametrize(
    ("fields", "delegate"),
    [
        ({"backends": "CUDA", "gpu_info": "RTX"}, "gpu"),
        ({"backends": "CUDA", "gpu_info": ""}, "none"),
        ({"backends": "Vulkan", "gpu_info": "Mali", "devices": "none"}, "none"),
        ({"backends": "ZenDNN"}, "none"),
        ({"backends": "cpu"}, "none"),
        ({"backends": "CANN"}, "npu"),
        ({"backends": "Novel"}, None),
    ],
)
def test_a_registered_backend_is_not_one_that_ran(fields, delegate):
    assert read(json_row(**fields))[0].setup.delegate == delegate


def test_no_layers_on_a_gpu_may_still_use_it():
    assert "--device none" in read(json_row(backends="CUDA", gpu_info="RTX", n_gpu_layers=0))[0].warnings[0]


def test_measure_turns_the_gpu_and_flash_attention_off():
    Path("spy").write_text(f'#!/bin/sh\necho "$@" >> {Path.cwd()}/words\nexec {llama_tool("llama-bench")} "$@"\n')
    Path("spy").chmod(0o755)
    options = {"runtime": "llama.cpp", "delegate": "none", "prompt_tokens": 4, "new_tokens": 2, "duration": 0.02}
    edgemeter.measure(gguf_file(), binary="./spy", **options)
    timed = [each for each in Path("words").read_text().splitlines() if "-m " in each]
    assert timed and all("-dev none" in each and "-fa 0" in each for each in timed)


def test_both_streams_give_each_test_once():
    words = "-m", gguf_file(), "-p", "4", "-n", "2", "-r", "1", "-t", "1", "-oe", "jsonl"
    done = subprocess.run([llama_tool("llama-bench"), *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert [(each.prompt_tokens, each.new_tokens) for each in read(done.stdout)] == [(4, 0), (0, 2)]


def test_a_spreadsheets_numbers_read_like_the_tools_own():
    head = "model_size;embeddings;tensor_split;n_prompt;n_gen;avg_ns;avg_ts\n"
    plain = read(head + "1234567;0;0.00;2048;0;1000000000;2048.00\n")
    assert read(head + "1.234.567;0,0;0,00;2.048;0;1 000 000 000;2.048,00\n") == plain
    assert (plain[0].latency_ms, plain[0].setup.options) == (1000, "")


def test_another_table_is_passed_over():
    found = read(table(*both_tests("llama", 40)) + "\nMy machine:\n\n| part | value |\n| --- | --- |\n| RAM | 8 GB |\n")
    assert [each.latency_ms for each in found] == [2560, 3200]


def test_benchncnns_settings_are_looked_up_once_for_all_rows(monkeypatch):
    def lookups(rows):
        calls.clear()
        assert len(read("num_threads = 4\n" + NCNN_ROW(10) * rows)) == rows
        return len(calls)

    calls, word = [], benchncnn.word
    monkeypatch.setattr(benchncnn, "word", lambda *given: calls.append(1) or word(*given))
    assert 0 < lookups(500) == lookups(5)


def trtexec(version, flags="", *lines):
    head = f"&&&& RUNNING TensorRT.trtexec [TensorRT v{version}] # trtexec --onnx=net.onnx {flags}"
    body = *lines, "=== Performance summary ===", "Latency: min = 15 ms, max = 40 ms, mean = 20 ms, median = 18 ms"
    (found,) = read("\n".join((head, *(f"[01/02/2026-10:00:00] [I] {each}" for each in body), "&&&& PASSED\n")))
    return found


@pytest.mark.parametrize(
    ("log", "copies"),
    [
        ((100300,), True),
        ((100300, "--noDataTransfers"), False),
        ((110100,), False),
        ((110100, "", "Data transfers: Enabled"), True),
        ((8201, "", "H2D Latency: min = 0 ms, max = 0 ms, mean = 0 ms"), False),
    ],
)
def test_trtexec_says_whether_it_copied(log, copies):
    assert ("with copies" in trtexec(*log).statistic) == copies


def test_an_export_whose_copies_took_no_time_had_none():
    for h2d_ms, words in ((0, "without copies"), (0.2, "with copies")):
        assert words in read(json.dumps([{"startComputeMs": 300, "h2dMs": h2d_ms, "latencyMs": 2}]))[0].statistic


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        ("", "Created input binding for images with dimensions 8x3x64x64"),
        ("", "Input binding for images with dimensions 8x3x64x64 is created."),
        ("", "Input binding for images with dimensions 8x3x64x64 and type fp32 is created."),
        ("--batch=8", "Created input binding for images with dimensions 3x64x64"),
    ],
)
def test_trtexecs_batch_is_kept_in_every_wording(flags, line):
    assert trtexec(8201, flags, line).input_shapes == {"images": (8, 3, 64, 64)}


def test_trtexecs_precision_and_its_unsteady_runs():
    assert trtexec(100300, "--fp16").setup.differences(trtexec(100300, "--int8").setup)
    assert trtexec(110100, "", "* GPU compute time is unstable, with coefficient of variance = 25%.").noisy


def test_qualcomms_runner_for_executorch():
    (found,) = read("I 00:00:01.5 executorch:qnn_executor_runner.cpp:300] 20 inference took 240.0 ms, avg 12.0 ms\n")
    assert (found.latency_ms, found.runs) == (12, 20)
