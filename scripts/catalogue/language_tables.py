"""The published speeds of language models in `../shared/data`, each device's as one table."""

from collections import defaultdict
from functools import cache
from statistics import median
from typing import NamedTuple

import networks

from edgemeter import Setup
from edgemeter.formats.language.forward import Batch, graph_of
from edgemeter.formats.language.sizes import Sizes
from edgemeter.records.hardware import known_hardware
from edgemeter.records.tokens import Tokens
from edgemeter.training.fit.dataset import Kernels
from edgemeter.training.journal import Peak
from edgemeter.training.language_probing import reply_rows

MIN_MODELS = 5  # of distinct sizes, each with both speeds
CREDITS = {
    "mac-llm-bench": "Speeds from enescingoz and contributors, github.com/enescingoz/mac-llm-bench. MIT licence.",
    "rknn-llm": "Speeds from Rockchip, github.com/airockchip/rknn-llm. Rockchip's BSD-style licence.",
    "llm-bench": "Speeds from sensura-san, github.com/sensura-san/llm-bench. Figures only: it has no licence.",
    "pi5-llm": "Speeds from Jiaming Liu and contributors, github.com/Jiaming-Liuu/Pi5-LLM. MIT licence.",
    "edge-llm-bench": "Speeds from Kris Dcosta, github.com/KrisDcosta/edge-llm-bench. CC BY 4.0 licence.",
}
_SHORT_PROMPT = 48  # tokens, where a source says only that it asked a question
_NOT_LISTED = {"Gemma-3-270M": Sizes("gemma3", 18, 640, 2048, 4, 1, 256, 262144, True, window=512)}
_LIKE_LLAMA = ("chatglm", "internlm2")  # but for their biases
_RECIPES = ("Q4_K_M", "4BIT", "W8A8", "W4A16")
ONLY_ON_CPUS = {"four_bit_weights": 0.0, "widened_weights": 0.0}


class Row(NamedTuple):
    model: str
    recipe: str
    tokens: Tokens  # a prompt or new tokens, and never both
    ms: float


class Table(NamedTuple):
    name: str
    setup: Setup
    credit: str
    rows: list[Row]
    peaks: list[Peak]
    date: str = "2026"
    note: str | None = None


@cache
def sizes():
    """By name, for the architectures that edgemeter reads."""
    keys = "layers", "hidden", "ffn", "heads", "kv_heads", "head_dim", "vocab", "tied", "experts", "active_experts"
    return _NOT_LISTED | {
        row["arch"]: Sizes(
            "llama" if row["family"] in _LIKE_LLAMA else row["family"],
            *(int(row[key]) for key in keys),
            window=int(row["sliding_window"] or 0),
        )
        for row in networks.records("llm-edge/architectures.csv")
        if row["family"] != "gpt_oss"
    }


@cache
def priced(model, recipe, tokens):
    rows, amounts = reply_rows(graph_of(model, sizes()[model].decoder(recipe), Batch(1)), tokens)
    return Kernels.of(rows), amounts


def _rows(given):
    """llama-bench starts its new tokens with an empty cache, and the others go on from the prompt."""
    model, recipe, prompt = given["arch"], given["weights"].upper(), int(given["prompt_tokens"])
    if given["first_token_ms"] or given["prefill_tokens_per_s"]:
        ms = float(given["first_token_ms"] or 1000 * prompt / float(given["prefill_tokens_per_s"]))
        yield Row(model, recipe, Tokens(prompt, 0), ms)
    if given["decode_tokens_per_s"]:
        tokens = Tokens(0, int(given["new_tokens"]), 0, 0 if given["runtime"] == "llama.cpp" else prompt)
        yield Row(model, recipe, tokens, 1000 * tokens.new / float(given["decode_tokens_per_s"]))


def _peak(given):
    tokens = Tokens(0, 32) if given["runtime"] == "llama.cpp" else Tokens(int(given["prompt_tokens"]), 64)
    amounts = priced(given["arch"], given["weights"].upper(), tokens)[1]
    return Peak(float(given["memory_mb"]), amounts | ONLY_ON_CPUS)


def accelerators():
    grouped = defaultdict(list)
    for row in networks.records("llm-edge/throughput.csv.xz"):
        if row["source"] in CREDITS and row["arch"] in sizes() and row["weights"].upper() in _RECIPES:
            grouped[row["device"], row["runtime"]].append(row)
    for (product, runtime), given in grouped.items():
        if len({row["arch"] for row in given}) >= MIN_MODELS:
            first = given[0]
            device = first["soc"].removeprefix("Apple").replace(" ", "").lower()
            known = {"runtime_version": first["runtime_version"], "delegate": first["unit"]}
            known["cpu"] = None if first["soc"] == product else first["soc"]
            known["ram_bytes"] = known_hardware()[device].ram_bytes
            known["flash_attention"] = True if runtime == "llama.cpp" else None
            yield Table(
                f"{device}-{runtime.removesuffix('-lm').replace('.', '')}-{first['unit']}",
                Setup(device=device, product=product, runtime=runtime, **known),
                CREDITS[first["source"]],
                [each for row in given for each in _rows(row)],
                [_peak(row) for row in given if row["memory_mb"]],
            )


def _on_four_cores(device, given, rows, date, note=None):
    hardware = known_hardware()[device]
    setup = Setup(
        device=device,
        product=hardware.product,
        cpu=hardware.cores,
        runtime="llama.cpp",
        runtime_version=given[0]["runtime_version"] or None,
        delegate="none",
        threads=4,
        ram_bytes=hardware.ram_bytes,
    )
    return Table(f"{device}-llamacpp-4threads", setup, CREDITS[given[0]["source"]], rows, [], date, note)


def pi4():
    """Its Qwen files hold their output matrix twice, which costs no time."""
    given = [row for row in networks.records("llm-pi4/throughput.csv.xz") if row["series"] == "extended"]
    rows = [each for row in given for each in _rows(row | {"first_token_ms": ""})]
    return _on_four_cores("pi4", given, rows, "2025", "with a fan")


def pi5():
    given = [row for row in networks.records("llm-pi5/throughput.csv.xz") if row["arch"] in sizes()]
    rows = []
    for row in given:
        tokens = Tokens(0, int(row["new_tokens"]) - 1, 0, _SHORT_PROMPT)  # the source counts the first token too
        ms = 1000 * int(row["new_tokens"]) / float(row["decode_tokens_per_s"])
        rows.append(Row(row["arch"], row["weights"], tokens, ms))
    return _on_four_cores("pi5", given, rows, "2026", "no prompt was timed, so its speed is the Pi 4's, scaled")


def pixel6a():
    """Of the one experiment that has every format. Its speeds ignore the context, so the cache was not filled."""
    given = networks.records("llm-pixel6a/throughput.csv.xz")
    trials = defaultdict(list)
    for row in (row for row in given if row["experiment"] == "standard_sweep"):
        trials[row["arch"], row["weights"]].append(row)
    rows = []
    for (model, recipe), own in trials.items():
        prefill, decode = (median(float(row[f"{x}_tokens_per_s"]) for row in own) for x in ("prefill", "decode"))
        rows.append(Row(model, recipe, Tokens(_SHORT_PROMPT, 0), 1000 * _SHORT_PROMPT / prefill))
        rows.append(Row(model, recipe, Tokens(0, 128, 0, _SHORT_PROMPT), 1000 * 128 / decode))
    return _on_four_cores("pixel6a", given, rows, "2026", "its prompts were short")
